"""What forbids a step, whatever the clock says."""

from collections.abc import Iterator

from schemas.events.actions import Step
from schemas.settings.policies import Rule
from streams.folds.fleet.reclaim.workloads import MOST_PODS, OwnedPods
from streams.rules.obstacles import (
    MINIMUM_ADVICE,
    Obstacle,
    firm_obstacles,
    lacking_consents,
    snoozed,
    under_caps,
)

_PROFILING_ADVICE = (
    "Set trust_point_readings in the rule, or on NVIDIA cards export DCGM_FI_PROF_GR_ENGINE_ACTIVE."
)


def obstacles(workload: OwnedPods, step: Step, rule: Rule, now_ms: int) -> Iterator[Obstacle]:
    """Those that no rule can lift come first."""
    members = workload.members
    if any(each.ownership.system or each.pod.is_daemon for each in members):
        yield Obstacle("system", "it is part of the cluster itself")
    standby = sorted({each.quiet.finding.standby_reason or "" for each in members if each.quiet} - {""})
    protections = workload.protections
    on_standby = [
        Obstacle("exempt", f"it is {why}")
        if why.startswith("exempt")
        else Obstacle("standby", why, MINIMUM_ADVICE)
        for why in standby
    ]
    yield from under_caps(on_standby, protections, now_ms)
    if snooze := protections.snooze_at(now_ms):
        yield snoozed(snooze, protections)
    if step == "notify":
        return
    pods = [each.ownership for each in members]
    firm = (each for each in firm_obstacles(pods, step, now_ms) if each not in on_standby)
    yield from under_caps(firm, protections, now_ms)
    if len(members) > MOST_PODS:  # the reaper checks each pod, so the event must have them all
        yield Obstacle("too_large", f"it has more than {MOST_PODS} GPU pods")
    if workload.shares_workload:
        yield Obstacle("shared_workload", "its Kueue Workload has other owners' pods, which would stop too")
    if workload.shares_gang:
        yield Obstacle("shared_workload", "its PodGroup has other owners' pods, which could end with it")
    if workload.owner.kind == "Pod" and any(each.pod.name != workload.owner.name for each in members):
        yield Obstacle(
            "owned_by_pod", f"it is run by the pod {workload.owner.name}, which would only start it again"
        )
    restless = [each.pod.name for each in members if workload.start_ms(each, step) is None] + sorted(
        workload.others.values()
    )
    if restless:
        yield Obstacle("replica_not_idle", f"its pod {restless[0]} is not known to be idle")
    if any(each.quiet and each.quiet.finding.evidence.card_is_presumed for each in members):
        words = "the exporter does not name its pod, which may be on a card that the exporter leaves out"
        yield Obstacle("card_presumed", words, "Run GPU feature discovery, whose labels count the cards.")
    if others := [each.pod.name for each in members if each.rule is None]:
        yield Obstacle("replica_has_no_rule", f"no rule applies to its pod {others[0]}")
    if workload.lacks_profiling(step):
        words = "it is a server, and its GPUs give only point readings, which miss most requests"
        yield Obstacle("point_readings", words, _PROFILING_ADVICE)
    yield from lacking_consents(pods, step, rule.consents, now_ms)
    yield from _over_budget(workload, step)


def _over_budget(workload: OwnedPods, step: Step) -> Iterator[Obstacle]:
    """A move takes at least one pod down at a time, and a stop takes them all."""
    allowances = [each for member in workload.members for each in member.ownership.allowances]
    for budget in sorted({each.budget for each in allowances}):
        going = sum(each.covers for each in allowances if each.budget == budget)
        left = min(each.pods for each in allowances if each.budget == budget)
        if left < (min(going, 1) if step == "share" else going):
            yield Obstacle("budget", f"PodDisruptionBudget {budget} does not let its pods go")
