"""What may go wrong if an item is taken, and how likely that is."""

from collections.abc import Sequence

from schemas.events.advice import RISKS, Risk
from schemas.records.ownership import Ownership
from streams.advice.evidence import Record
from streams.advice.smaller import Part
from streams.rules.obstacles import firm_obstacles, lacking_consents

_POINT_READINGS = "Its GPUs give only point readings, which miss most short requests."
# By benchmarks/regret.py.
_SCALING_REGRET = "On a real serving trace, 3 of 3 servers that were advised so had work in its second half."
_SMALLER_REGRET = "On a real serving trace, 0 of 7 that were advised so outgrew their slice's compute."
_MOST_UNSEEN_MINUTES = 15  # restarts cost a few
_LOSSES = ("bare_pod", "empty_dir", "unsafe", "no_retries")

STALLED: tuple[Risk, str] = (
    "high",
    "What it has not saved is lost, and a job that waits for data looks the same. Read its log first.",
)


def of_stopping(record: Record, pods: Sequence[Ownership], now_ms: int) -> tuple[Risk, str]:
    found: list[tuple[Risk, str]] = [("medium", _POINT_READINGS)] * record.point_readings
    if record.worked_ms > record.since_ms:
        found.append(("medium", "It worked earlier in the period, so it may be wanted again."))
    if (unmeasured_minutes := record.last_day(now_ms)[1]) > _MOST_UNSEEN_MINUTES:
        found.append(("medium", f"A pod went unmeasured for {unmeasured_minutes} minutes of the last day."))
    for each in (*firm_obstacles(pods, "reclaim", now_ms), *lacking_consents(pods, "reclaim", (), now_ms)):
        if each.reason != "standby":
            found.append(("high" if each.reason in _LOSSES else "medium", f"Mind that {each.words}."))
    return together(found or [("low", "No work showed in the period, and it can be started again.")])


def of_scaling_to_zero(stopping: tuple[Risk, str]) -> tuple[Risk, str]:
    return together(
        [
            stopping,
            ("medium", f"The next request waits for a pod to start and load its model. {_SCALING_REGRET}"),
        ]
    )


def of_fewer(record: Record) -> tuple[Risk, str]:
    found: list[tuple[Risk, str]] = [("medium", _POINT_READINGS)] * record.point_readings
    return together([*found, ("low", "Its pods restart, and fail if their code asks for a card by number.")])


def of_smaller(record: Record, part: Part, *, is_reserved: bool) -> tuple[Risk, str]:
    found: list[tuple[Risk, str]] = [
        ("medium", f"Its speed on a {'slice' if part.is_mig else 'share'} has not been measured.")
    ]
    found.append(("medium", _SMALLER_REGRET))
    if not part.is_mig:
        found.append(("medium", "Pods that share a card can take each other's memory."))
    if is_reserved:
        found.append(("medium", "Its memory never changed, so it may be only reserved, as vLLM's is."))
    return together(found + [("high", _POINT_READINGS)] * record.point_readings)


def together(found: Sequence[tuple[Risk, str]]) -> tuple[Risk, str]:
    return max((risk for risk, _ in found), key=RISKS.index), " ".join(
        dict.fromkeys(words for _, words in found)
    )
