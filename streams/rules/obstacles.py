"""What stands against stopping or moving a workload. The fold and the reaper both go by this."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from common.times import SECOND_MS, floor_to, format_time
from schemas.events.actions import Step
from schemas.records.ownership import Bar, Ownership
from schemas.records.protections import Protections, Snooze
from schemas.settings.policies import Consent

LOWER_PRIORITY = (
    "Give it a lower PriorityClass than the jobs that should come first, and the scheduler will preempt it."
)
MINIMUM_ADVICE = "If nobody needs it warm, as in development, set that minimum to 0."
_ADVICE = {
    "standby": MINIMUM_ADVICE,
    "unknown_owner": "If its controller can stop it and start it again, add it to owner_kinds.",
}
_GITOPS_ADVICE = {
    "Argo CD": (
        "In its Argo CD Application, list the field under ignoreDifferences and add the sync option "
        "RespectIgnoreDifferences=true. Then set override_gitops in the rule."
    ),
    "Flux": "Leave the field out of the manifest that Flux applies. Then set override_gitops in the rule.",
}


class Obstacle(NamedTuple):
    reason: str
    words: str
    advice: str | None = None
    consent: Consent | None = None  # that would lift it


def firm_obstacles(pods: Sequence[Ownership], step: Step, now_ms: int) -> Iterator[Obstacle]:
    """Those that no rule can lift."""
    for bar in _in_force(pods, step, now_ms):
        if bar.reason != "do_not_disrupt":
            yield Obstacle(bar.reason, bar.words, _ADVICE.get(bar.reason))


def under_caps(obstacles: Iterable[Obstacle], protections: Protections, now_ms: int) -> Iterator[Obstacle]:
    """The same, with an exemption as its cap leaves it."""
    for each in obstacles:
        if each.reason != "exempt":
            yield each
        elif not protections.is_used_up("exemption", now_ms):
            end_ms = protections.cut_short().get("exemption")
            cut = (
                f", until {protections.caps['exemption']} ends that at {format_time(end_ms)}"
                if end_ms
                else ""
            )
            yield each._replace(words=each.words + cut)


def snoozed(snooze: Snooze, protections: Protections) -> Obstacle:
    is_cut = snooze.until_ms == protections.cut_short().get("snooze")
    cut = f", when it reaches {protections.caps['snooze']}" if is_cut else ""
    until = format_time(floor_to(snooze.until_ms, SECOND_MS))
    return Obstacle(
        "snoozed", f"it is snoozed until {until}{cut}" + f": {snooze.reason}" * bool(snooze.reason)
    )


def lacking_consents(
    pods: Sequence[Ownership], step: Step, consents: Collection[Consent], now_ms: int
) -> Iterator[Obstacle]:
    return (each for each in _needing_consent(pods, step, now_ms) if each.consent not in consents)


def _needing_consent(pods: Sequence[Ownership], step: Step, now_ms: int) -> Iterator[Obstacle]:
    if any(each.owner.kind == "Pod" for each in pods):
        advice = f"{LOWER_PRIORITY} Or set evict_bare_pods in the rule."
        words = "it has no owner, so it could not be brought back"
        yield Obstacle("bare_pod", words, advice, "evict_bare_pods")
    if names := [name for each in pods for name in each.empty_dirs]:
        advice = "Keep its data on a persistent volume, or set discard_empty_dirs in the rule."
        words = f"the data in its emptyDir volume {names[0]} would be lost"
        yield Obstacle("empty_dir", words, advice, "discard_empty_dirs")
    if marks := [bar for bar in _in_force(pods, step, now_ms) if bar.reason == "do_not_disrupt"]:
        yield Obstacle("do_not_disrupt", marks[0].words, None, "override_do_not_disrupt")
    if tools := [each.gitops for each in pods if each.gitops]:
        words = f"{tools[0]} would put it straight back"
        yield Obstacle("gitops", words, _GITOPS_ADVICE.get(tools[0]), "override_gitops")


def _in_force(pods: Sequence[Ownership], step: Step, now_ms: int) -> list[Bar]:
    bars = dict.fromkeys(bar for each in pods for bar in each.bars)
    return [bar for bar in bars if bar.step in ("", step) and (bar.until_ms is None or now_ms < bar.until_ms)]
