"""The three ways to a step: after a time, at somebody's request, and on demand. Each gives the due steps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from common.times import MINUTE_MS, parse_time
from schemas.events.actions import Step, Trigger, WaitingJob
from schemas.records.control import ReclaimNow
from schemas.settings.policies import Rule
from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim import on_demand
from streams.folds.fleet.reclaim.guards import obstacles
from streams.folds.fleet.reclaim.spells import DueStep, Spells
from streams.folds.fleet.reclaim.wording import describe
from streams.folds.fleet.reclaim.workloads import OwnedPods
from streams.placement.demand import waiting_jobs
from streams.rules.obstacles import LOWER_PRIORITY, Obstacle

WithRules = Sequence[tuple[OwnedPods, Rule]]

REQUEST = "/reclaim/request"
_STEPS = "/notify/time", "/share/time", "/reclaim/time", REQUEST, "/reclaim/demand"
_OUTRANKS = Obstacle("priority", "its priority outranks the jobs that wait", LOWER_PRIORITY)


def step_key_of(workload: OwnedPods, step: Step, trigger: Trigger) -> str:
    return f"{workload.key}/{step}/{trigger}"


def step_keys_of(key: str) -> list[str]:
    """All that a workload may have. The last two depend on more than the workload and the time."""
    return [key + step_key for step_key in _STEPS]


def times_ms(workload: OwnedPods, spells: Spells) -> Iterator[int]:
    """Every time that the workload's timed steps compare with the present."""
    for spell in filter(None, map(spells.open.get, step_keys_of(workload.key))):
        if spell.action.due:
            yield parse_time(spell.action.due)
    yield from workload.lapses_ms()
    yield workload.snooze.until_ms if workload.snooze else 0
    if rule := workload.rule:
        for step, after_ms in timed_steps(rule).items():
            if (clock_ms := workload.clock_ms(step, rule)) is not None:
                yield clock_ms + rule.warning_ms(after_ms)


def timed_steps(rule: Rule) -> dict[Step, int]:
    """Each step, and how far into a spell it comes."""
    steps: dict[Step, int | None] = {"share": rule.share_after_ms, "reclaim": rule.reclaim_after_ms}
    if not any(steps.values()):
        steps["notify"] = rule.warn_after_ms
    return {step: after_ms for step, after_ms in steps.items() if after_ms is not None}


def timed(workloads: WithRules, end_ms: int) -> dict[str, DueStep]:
    due_steps = {}
    for workload, rule in workloads:
        for step, after_ms in timed_steps(rule).items():
            clock_ms = workload.clock_ms(step, rule)
            if clock_ms is None or end_ms < clock_ms + rule.warning_ms(after_ms):
                continue
            if step != "share" or workload.can_be_shared():
                lead_ms = 0 if step == "notify" else rule.lead_time_ms(after_ms)
                action, obstacle = (
                    describe(workload, step, "time", rule, lead_ms),
                    _obstacle(workload, step, rule, end_ms),
                )
                due_steps[step_key_of(workload, step, "time")] = DueStep(
                    action, clock_ms + after_ms, obstacle
                )
    return due_steps


def requested(
    workloads: WithRules, requests: Mapping[str, ReclaimNow], spells: Spells, end_ms: int
) -> dict[str, DueStep]:
    """A request is answered once. If it is granted, it stands for as long as the same pods stay idle."""
    due_steps = {}
    for workload, rule in workloads:
        step_key = step_key_of(workload, "reclaim", "request")
        spell, request = spells.open.get(step_key), requests.get(workload.key)
        if not ((request or spell) and workload.quiet_members("reclaim")):
            continue
        action, obstacle = (
            describe(workload, "reclaim", "request", rule, 0),
            _obstacle(workload, "reclaim", rule, end_ms),
        )
        if spell and (obstacle or spell.covers(DueStep(action, end_ms, None))):
            due_steps[step_key] = DueStep(replace(action, by=spell.action.by), end_ms, obstacle)
        elif request and parse_time(action.since) <= request.sent_ms:  # else it has worked since the press
            due_steps[step_key] = DueStep(replace(action, by=request.by), end_ms, obstacle)
    return due_steps


def demanded(
    workloads: WithRules, cluster: Cluster, not_for: Collection[str], spells: Spells, end_ms: int
) -> dict[str, DueStep]:
    """`not_for` has the UIDs of jobs that nothing is reclaimed for. They may still take another's room."""
    offered = {
        step_key_of(workload, "reclaim", "demand"): (workload, rule)
        for workload, rule in workloads
        if rule.on_demand
        and (workload.clock_ms("reclaim", rule) or end_ms) + rule.window_minutes * MINUTE_MS <= end_ms
    }
    jobs = waiting_jobs(cluster) if offered else []
    top = max((job.standing for job in jobs if job.uid not in not_for), default=0)

    def due_step(
        workload: OwnedPods, rule: Rule, obstacle: Obstacle | None, job: WaitingJob | None = None
    ) -> DueStep:
        return DueStep(
            replace(describe(workload, "reclaim", "demand", rule, rule.demand_lead_ms), for_job=job),
            end_ms,
            obstacle,
        )

    # Once the reaper acts anywhere, a job must not count on a workload that is only in a dry run.
    named, selected = (cluster.rules.acting_in, cluster.rules.selected) if cluster.rules else ((), ())

    def acts_in(namespace: str) -> bool:
        is_named = any(fnmatchcase(namespace, each) for each in named)
        return is_named or namespace in selected or not (named or selected)

    due_steps, candidates, chosen_for = {}, [], {}
    for step_key, (workload, rule) in offered.items():
        is_wanted = top >= rule.priority + (not rule.equal_priority)
        # Why a workload is spared is said when a job first wants it, and not again for each later job.
        if not (is_wanted or step_key in spells.withheld):
            continue
        is_protected = workload.standing > max(top, rule.priority)
        if obstacle := _obstacle(workload, "reclaim", rule, end_ms) or (_OUTRANKS if is_protected else None):
            due_steps[step_key] = due_step(workload, rule, obstacle)
        elif is_wanted and acts_in(workload.namespace):
            candidates.append(workload)
            if (spell := spells.open.get(step_key)) and spell.action.for_job:
                chosen_for[workload.key] = spell.action.for_job.uid
    victims = on_demand.choose(cluster, jobs, not_for, candidates, chosen_for, end_ms) if candidates else {}
    for step_key, (workload, rule) in offered.items():
        if job := victims.get(workload.key):
            due_steps[step_key] = due_step(
                workload, rule, None, WaitingJob(job.kind, job.namespace, job.name, job.standing, job.uid)
            )
    return due_steps


def _obstacle(workload: OwnedPods, step: Step, rule: Rule, now_ms: int) -> Obstacle | None:
    return next(obstacles(workload, step, rule, now_ms), None)
