"""What makes a finding, and the rule that a workload has, in sentences."""

from collections.abc import Iterator, Sequence

from common.times import MINUTE_MS, Duration, format_time
from fallow.explain.known import Known
from schemas.settings.config import Settings
from schemas.settings.policies import Rule
from streams.folds.fleet.reclaim.triggers import timed_steps
from streams.folds.fleet.reclaim.workloads import Member, OwnedPods


def criterion_of(rule: Rule | None, settings: Settings) -> Iterator[str]:
    minutes = rule.window_minutes if rule else settings.window.ms // MINUTE_MS
    percent = rule.threshold * 100 if rule else settings.threshold_percent
    yield (
        f"A pod is idle once all its GPUs have been measured for {minutes} min, and no work showed on any. "
        f"It is underused if one of them averaged under {percent:g}%."
    )
    if rule and rule.takes_light_use:
        yield f"Its rule also takes a workload whose every reading stays under {percent:g}%."


def policy_of(known: Known, unit: OwnedPods, members: Sequence[Member], rule: Rule | None) -> Iterator[str]:
    """`members` are those of the unit's pods that the story is of."""
    owner, (pod, ownership, *_) = unit.owner, members[0]
    owned = (
        "It is a bare pod, with no controller"
        if owner.kind == "Pod"
        else f"It belongs to {owner.kind} {owner.name}"
    )
    yield f"{owned}. Team: {pod.team or 'none'}. Framework: {ownership.framework or 'not known'}."
    if rule:
        yield rule_in_words(rule)
    assigned = (known.fleet.reclaim.assigned.get(each.pod.uid) for each in members)
    newer = next((each.newer for each in assigned if each and each.newer), "")
    edits = [*_edits(known, newer or (rule.name if rule else ""))]
    if newer:
        spared = "keeps what was more lenient before" if rule else "is spared"
        advice = "" if edits else " apply_to_running would reach it."
        yield f"It is older than rule {newer}, and {spared}.{advice}"
    elif not rule:
        yield "No rule matches it."
    yield from edits
    for kind, cap in unit.protections.caps.items() if rule else ():
        count = f" It has been idle under one since {format_time(cap.since_ms)}." if cap.since_ms else ""
        yield f"{kind.capitalize()}s keep it for at most {Duration(cap.length_ms)} of idle time.{count}"


def rule_in_words(rule: Rule) -> str:
    steps = [f"{step} after {Duration(after_ms)}" for step, after_ms in timed_steps(rule).items()]
    steps += [f"reclaim on demand, at priority {rule.priority}"] * rule.on_demand
    grace = f" and {Duration(rule.grace_ms)} after its start" * bool(rule.grace_ms)
    consents = f" It allows {', '.join(rule.consents)}." * bool(rule.consents)
    quiet = f"under {rule.threshold * 100:g}%" if rule.takes_light_use else "no work"
    idle = f"{quiet} for {rule.window_minutes} min{grace}"
    return f"Rule {rule.name}: idle is {idle}; {', '.join(steps) or 'no steps'}.{consents}"


def _edits(known: Known, name: str) -> Iterator[str]:
    for rule in known.edits.configured:
        if rule.name == name and (edit := known.edits.on(rule)):
            yield f"At {format_time(edit.sent_ms)}, {edit.summary()} The config has {rule.tuning()}."
