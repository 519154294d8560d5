"""What action events say."""

from decimal import Decimal

from msgspec.structs import replace

from common.ids import derive_id
from common.times import SECOND_MS, format_time
from schemas.events.actions import Action, ActionPod, Miss, Step, Trigger, WaitingJob
from schemas.records.control import ReclaimNow
from schemas.settings.policies import Rule
from streams.folds.fleet.reclaim.workloads import MOST_PODS, OwnedPods
from streams.rules.obstacles import Obstacle

_DONE: dict[Step, str] = {"notify": "reported", "share": "moved to the shared pool", "reclaim": "reclaimed"}
_WHY_CLOSED = {
    "active": "it is at work",
    "changed": "it is no longer idle",
    "unmeasured": "its GPUs are not being measured",
    "gone": "it has ended",
    "policy": "its rule has changed",
    "not_needed": "no waiting job needs its GPUs any more",
    "declined": "the reaper will not act on it for now",
    "snoozed": "it has been snoozed since, so a new warning comes first",
    "renewed": "a newer request takes its place",
    "lapsed": "it was held up for too long",
    "switched": "the reaper has been switched on or off for its namespace",
}
_WHY_MISSED: dict[Miss, str] = {
    "not_retried": "there was room for it, but its scheduler did not use it",
    "no_room": "the room has been taken or lost",
    "quota": "there is room for it, but no quota",
    "not_released": "other pods that were to make room are still there",
    "held": "its queue holds it back for something other than room",
    "unschedulable": "it was admitted, but some of its pods find no node",
    "gone": "it is no longer waiting",
}
_WAKE_KUEUE = (
    "Kueue before v0.18.5, and v0.19.0, does not try again when a pod from outside Kueue ends. "
    "To make it look again, change a node: kubectl annotate node {node} fallow/retry={spell} --overwrite"
)


def describe(workload: OwnedPods, step: Step, trigger: Trigger, rule: Rule, lead_ms: int) -> Action:
    """The facts that all events of a spell share. At least one of its pods must call for the step."""
    members = workload.quiet_members(step)
    findings = [member.quiet.finding for member in members if member.quiet]
    first, costs = findings[0], [finding.cost_per_hour for finding in findings]
    return Action(
        summary="",
        namespace=workload.namespace,
        pod=first.pod,
        action=step,
        reason="idle" if all(finding.finding == "idle" for finding in findings) else "underused",
        spell="",
        trigger=trigger,
        owner=workload.owner,
        pods=[
            ActionPod(
                each.pod,
                each.pod_uid,
                each.node,
                each.finding,
                each.since,
                each.evidence.devices_to_check(),
            )
            for each in findings[:MOST_PODS]
        ],
        team=first.team,
        person=members[0].ownership.person or None,
        framework=members[0].ownership.framework or None,
        rule=rule,
        since=format_time(max(workload.start_ms(member, step) or 0 for member in members)),
        due=None,
        lead_seconds=lead_ms // SECOND_MS,
        gpus=sum(finding.gpus for finding in findings),
        cost_per_hour=None
        if None in costs
        else f"{sum(map(Decimal, filter(None, costs)), Decimal(0)).normalize():f}",
        currency=first.currency,
        list_price=any(finding.list_price for finding in findings),
        losses=losses_of(workload) if step != "notify" else [],
        protections=workload.protections,
        spawner=members[0].ownership.spawner or None,
    )


def warning(action: Action) -> Action:
    caps = action.protections.caps
    state = _state(action) + "".join(
        f", its {kind} has reached {caps[kind]}" for kind in action.protections.cut_short()
    )
    if action.action == "notify":
        return replace(action, summary=f"{state}.")
    step = f"is to be {_DONE[action.action]}{for_whom(action)} at {action.due}"
    return replace(action, summary=f"{state}, and {'it ' * (state != _state(action))}{step}.")


def decision(action: Action) -> Action:
    return replace(
        action, summary=f"{_state(action)}, and is to be {_DONE[action.action]}{for_whom(action)} now."
    )


def withholding(action: Action, obstacle: Obstacle) -> Action:
    summary = f"{_name(action)} will not be {_DONE[action.action]}: {obstacle.words}."
    return replace(action, summary=summary, reason=obstacle.reason, advice=obstacle.advice)


def turning_down(workload: OwnedPods, rule: Rule, request: ReclaimNow) -> Action:
    """Answers a request for a workload that is not idle, or was not when it was made. It lists no pods."""
    pod, ownership, *_ = workload.members[0]
    action = Action(
        summary="",
        namespace=workload.namespace,
        pod=pod.name,
        action="reclaim",
        reason="",
        spell=derive_id(workload.key, request.id),
        trigger="request",
        owner=workload.owner,
        pods=[],
        team=pod.team or None,
        person=ownership.person or None,
        framework=ownership.framework or None,
        rule=rule,
        since=format_time(request.sent_ms),
        due=None,
        lead_seconds=0,
        gpus=0,
        cost_per_hour=None,
        currency=None,
        list_price=False,
        losses=[],
        by=request.by,
    )
    words = "it has not been measured idle all the time since the request"
    return withholding(action, Obstacle("not_idle", words))


def closing(action: Action, why: Obstacle | str) -> Action:
    reason, words = (why, _WHY_CLOSED[why]) if isinstance(why, str) else why[:2]
    what = "notice" if action.action == "notify" else f"plan to {action.action}"
    about = f"The {what} {'about ' * (action.action == 'notify')}{_name(action)}"
    return replace(action, summary=f"{about} no longer holds: {words}.", reason=reason)


def service(action: Action, job: WaitingJob) -> Action:
    summary = f"{job.namespace}/{job.name} has started, now that {_name(action)} has made room."
    return replace(action, summary=summary, reason="started")


def miss(action: Action, job: WaitingJob, why: Miss, node: str) -> Action:
    """`node` is one where the job had room."""
    summary = (
        f"{job.namespace}/{job.name} has not started, though {_name(action)} has gone: {_WHY_MISSED[why]}."
    )
    advice = None
    if why == "not_retried" and job.kind == "workload":
        advice = _WAKE_KUEUE.format(node=node, spell=action.spell)
    elif why in ("not_retried", "held", "unschedulable"):
        advice = f"To see what holds it back: kubectl describe {job.kind} {job.name} -n {job.namespace}"
    return replace(action, summary=summary, reason=why, advice=advice)


def _name(action: Action) -> str:
    owner = action.owner
    return f"{owner.kind} " * (owner.kind != "Pod") + f"{action.namespace}/{owner.name}"


def _state(action: Action) -> str:
    cost = (
        f", at {Decimal(action.cost_per_hour):,.2f} {action.currency} an hour" if action.cost_per_hour else ""
    )
    return f"{_name(action)} has been {action.reason} since {action.since}{cost}"


def for_whom(action: Action) -> str:
    if job := action.for_job:
        return f" for {job.namespace}/{job.name}"
    return f" at the request of {action.by}" if action.by else ""


def losses_of(workload: OwnedPods) -> list[str]:
    volumes = sorted({name for member in workload.members for name in member.ownership.empty_dirs})
    return [
        "what is in memory, and files outside persistent volumes",
        *(f"the data in the emptyDir volume {name}" for name in volumes),
        *(["the pod itself, which nothing will start again"] if workload.owner.kind == "Pod" else []),
    ]
