"""Checks a decision against the live objects. Each check raises a Refusal."""

from dataclasses import dataclass

from common.times import MINUTE_MS, SECOND_MS, format_time
from connectors.kubernetes.api.client import ApiError
from connectors.kubernetes.kueue.objects import WorkloadObject
from connectors.kubernetes.kueue.reasons import why_no_release_helps
from connectors.kubernetes.objects import PodObject
from connectors.kubernetes.owners.chain import Owners
from connectors.kubernetes.owners.obstacles import unknown_owner
from connectors.kubernetes.owners.ownership import OwnershipResolver
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.sharing.fractions import may_hold_gpus
from schemas.events.actions import Action, WaitingJob
from sinks.reaper.gangs import check_gang_waits
from sinks.reaper.live import PODS, WORKLOADS, LiveNamespace, LiveObject
from sinks.reaper.refusal import Refusal
from streams.rules.obstacles import firm_obstacles, lacking_consents, snoozed, under_caps


@dataclass
class LiveWorkload:
    """What an action would stop."""

    top: LiveObject
    pods: list[PodObject]  # with those that hold no GPU
    neighbours: list[PodObject]  # all of the namespace
    owners: Owners


async def find_workload(action: Action, namespace: LiveNamespace) -> LiveWorkload:
    """The workload, if it is still the one that was judged."""
    owner = action.owner
    if owner.kind not in ("Pod", *namespace.kinds) or not namespace.resource_of(
        owner.kind, owner.api_version
    ):
        raise Refusal("unknown_owner", f"{unknown_owner(owner).words}. Add it to owner_kinds", final=True)
    neighbours = await namespace.pods()
    by_uid = {pod.metadata.uid: pod for pod in neighbours if not pod.metadata.deletion_timestamp}
    for pod in action.pods:
        if pod.uid not in by_uid:
            raise Refusal(
                "gone", f"the pod {pod.name} that was judged has ended or been replaced", final=True
            )
    top = await namespace.owner(owner)
    if top is None or top.at("metadata", "deletionTimestamp") or not action.pods:
        raise Refusal("gone", f"the {owner.kind} that was judged has been deleted or replaced", final=True)

    owners = await namespace.owners(neighbours)
    resolver = OwnershipResolver(namespace.settings, owners)  # to name the owner just as the fold was told it
    judged = {pod.uid for pod in action.pods}
    for uid in sorted(judged):
        if (now := resolver.ownership(by_uid[uid]).owner).uid != top.uid:
            name = by_uid[uid].metadata.name
            raise Refusal("owner_changed", f"the top owner of {name} is {now.kind} {now.name}", final=True)
    pods = [
        pod for pod in neighbours if pod.metadata.uid in judged or (top.kind, top.name) in owners.chain(pod)
    ]
    for each in pods:
        if each.metadata.uid not in judged and may_hold_gpus(each):
            raise Refusal("other_pods", f"its GPU pod {each.metadata.name} has not been found idle")
    lineages = [obj for pod in pods for obj in owners.lineage(pod) if obj.kind != "Namespace"]
    for obj in [*await namespace.surroundings(), *await namespace.releases(lineages)]:
        owners.update(obj, deleted=False)
    return LiveWorkload(top, pods, neighbours, owners)


def check_ownership(action: Action, workload: LiveWorkload, namespace: LiveNamespace, now_ms: int) -> None:
    """Of every pod that would go, since a launcher's scratch space is as lost as a worker's."""
    resolver = OwnershipResolver(namespace.settings, workload.owners)
    pods = [resolver.ownership(pod) for pod in workload.pods]
    for pod, ownership in zip(workload.pods, pods, strict=True):
        if ownership.system:
            raise Refusal("system", f"{pod.metadata.name} is a system pod", final=True)
    protections = action.protections.with_snoozes(snooze for each in pods for snooze in each.snoozes)
    protections = protections.under(namespace.settings.caps().of(action.namespace))
    if (snooze := protections.snooze()) and now_ms < snooze.until_ms:
        raise Refusal("snoozed", snoozed(snooze, protections).words)
    if snooze and now_ms < snooze.until_ms + action.lead_seconds * SECOND_MS:
        raise Refusal("snoozed", "its snooze has only just ended, so its owner gets a new warning first")
    for obstacle in under_caps(firm_obstacles(pods, action.action, now_ms), protections, now_ms):
        reason = "standby" if obstacle.reason == "exempt" else obstacle.reason
        raise Refusal(reason, obstacle.words, final=reason in ("unknown_owner", "not_shareable"))
    for obstacle in lacking_consents(pods, action.action, action.rule.consents, now_ms):
        raise Refusal("no_consent", f"{obstacle.words}, and the rule does not have {obstacle.consent}")
    if now_ms < (until_ms := max(each.active_ms for each in pods) + _quiet_ms(action)):
        raise Refusal(
            "in_use", f"Kubeflow has seen the notebook in use, so it has until {format_time(until_ms)}"
        )


def _quiet_ms(action: Action) -> int:
    """For how long the workload must have been left alone."""
    rule = action.rule
    after_ms = rule.share_after_ms if action.action == "share" else rule.reclaim_after_ms
    return after_ms if after_ms and action.trigger == "time" else rule.window_minutes * MINUTE_MS


async def check_outranked(
    action: Action, job: WaitingJob, workload: LiveWorkload, namespace: LiveNamespace
) -> None:
    """A pod's priority is fixed, but its Kueue Workload's can be raised while it runs."""
    try:
        queued = await namespace.all(WORKLOADS)
    except ApiError as error:
        if error.status != 403:  # else Fallow knows of no Workload at all
            raise
        return
    owners = {each.metadata.uid for pod in workload.pods for each in workload.owners.lineage(pod)}
    for each in queued:
        is_own = any(owner["uid"] in owners for owner in each.at("metadata", "ownerReferences") or ())
        if (
            is_own
            and (priority := each.at("spec", "priority") or 0) >= job.priority + action.rule.equal_priority
        ):
            raise Refusal("priority", f"its {each} has priority {priority}, and the job has {job.priority}")


async def check_still_waiting(job: WaitingJob, namespace: LiveNamespace) -> None:
    """`namespace` is the job's."""
    if job.kind == "podgroup":
        await check_gang_waits(job, namespace)
    if (resource := {"pod": PODS, "workload": WORKLOADS}.get(job.kind.lower())) is None:
        return
    found = await namespace.named(resource, job.name)
    if (
        found is None
        or job.uid not in ("", found.uid)
        or found.at("metadata", "deletionTimestamp")
        or found.at("spec", "nodeName")
        or found.at("status", "admission")
    ):
        raise Refusal("not_needed", f"{job.namespace}/{job.name} no longer waits for GPUs")
    if isinstance(live := parse_object(found.document), WorkloadObject) and (
        why := why_no_release_helps(live)
    ):
        raise Refusal("not_needed", f"no release of GPUs would start {job.namespace}/{job.name} ({why})")
