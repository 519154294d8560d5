"""The snoozes and exemptions that the config's caps will cut short, and those that nothing ends."""

from collections.abc import Sequence

from common.times import LATEST_MS, MINUTE_MS, floor_to, format_time
from common.words import counted
from fallow.doctor.checks import Check, few
from schemas.records.control import snoozes_of
from schemas.records.lifecycle import Pod
from schemas.records.ownership import workload_key
from schemas.records.protections import Cap, Protection, Protections
from schemas.settings.config import Settings
from streams.folds.fleet.reclaim.fold import Reclaim

NAME = "policies.caps"
_KINDS: tuple[Protection, ...] = ("exemption", "snooze")


def check_caps(pods: Sequence[Pod], settings: Settings, reclaim: Reclaim, now_ms: int) -> list[Check]:
    """`reclaim` has the counts so far. One that is not running yet could begin now."""
    cut, endless, caps = {}, set(), settings.caps()
    for pod in pods:
        if not (pod.rule and (ownership := pod.ownership)):
            continue
        key = workload_key(pod.namespace, ownership.owner)
        since_ms = clock.since_ms if (clock := reclaim.cap_clocks.running.get(key)) else {}
        protections = Protections(
            exempt_until_ms=ownership.exempt_until_ms,
            caps={
                kind: Cap(length_ms, since_ms.get(kind, floor_to(now_ms, MINUTE_MS)))
                for kind, length_ms in caps.of(pod.namespace).items()
            },
        ).with_snoozes([*ownership.snoozes, *snoozes_of(key, reclaim.snoozes)])
        for kind, end_ms in protections.cut_short().items():
            when = "at" if kind in since_ms else "no sooner than"
            cut[key, kind] = f"{key} ({kind}, {when} {format_time(end_ms)})"
        if any(
            protections.asked_until_ms(kind) == LATEST_MS - 1
            for kind in _KINDS
            if kind not in protections.caps
        ):
            endless.add(key)
    sentences = []
    if caps.lengths_ms:
        listed = f": {few(sorted(cut.values()))}" * bool(cut)
        sentences.append(
            f"The caps cut short {counted(len(cut), 'protection')} of workloads that stay idle{listed}."
        )
    if endless:
        sentences.append(
            f"No cap or date ends the exemption or snooze of {counted(len(endless), 'workload')} "
            f"({few(sorted(endless))}). See max_exemption and max_snooze."
        )
    subjects = sorted({*(key for key, _ in cut), *endless})
    return [Check(NAME, "ok", " ".join(sentences), subjects=subjects)] if sentences else []
