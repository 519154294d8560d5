"""Counts for how long each workload has been idle under a snooze or an exemption.

The count is the workload's, by name, so neither a renewal nor a new pod starts it over. Work does.
"""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from common.times import DAY_MS, HOUR_MS
from schemas.records.protections import Cap, Protection, Protections
from streams.cluster.registers import Register
from streams.folds.fleet.reclaim.workloads import OwnedPods

# A longer time without an idle finding may hide work, as of a new pod that began by working.
_LONGEST_BREAK_MS = HOUR_MS
_KEPT_MS = _LONGEST_BREAK_MS + DAY_MS  # the next finding may reach back by the longest window


class Clock(Struct, frozen=True):
    since_ms: dict[Protection, int]
    paused_ms: int = 0


class CapClocks(Struct):
    """Both are by workload."""

    running: Register[Clock] = {}
    paused: Register[Clock] = {}  # while its pods are unmeasured, or being replaced

    def __contains__(self, key: str) -> bool:
        return key in self.running or key in self.paused

    def capped(self, workload: OwnedPods, lengths_ms: dict[Protection, int]) -> Protections:
        since_ms = self.running[workload.key].since_ms if workload.key in self.running else {}
        return replace(
            workload.protections,
            caps={kind: Cap(length_ms, since_ms.get(kind)) for kind, length_ms in lengths_ms.items()},
            exempt_until_ms=workload.exempt_until_ms() if "exemption" in lengths_ms else 0,
        )

    def follow(self, workload: OwnedPods, woken: Collection[str], warned_ms: int, end_ms: int) -> None:
        """`woken` has the pods whose findings work has just closed. `warned_ms` is of its oldest warning."""
        key, start_ms, protections = workload.key, workload.quiet_since_ms(), workload.protections
        has_worked = any(each.pod.uid in woken for each in workload.members)
        if start_ms is None:
            self.pause(key, end_ms)
            if has_worked:
                self.paused.pop(key, None)
            return
        clock = self.running.pop(key, None) or self.paused.pop(key, Clock({}))
        is_unknown = start_ms > (clock.paused_ms or end_ms) + _LONGEST_BREAK_MS
        worked_ms = max(workload.active_ms, start_ms if has_worked or is_unknown else 0)
        since_ms = {kind: ms for kind, ms in clock.since_ms.items() if worked_ms <= ms}
        # A snooze that is over already has still voided the warning.
        since_ms = {
            kind: since_ms.get(kind, max(end_ms, worked_ms))
            for kind in protections.caps
            if kind in since_ms
            or protections.asked_until_ms(kind) > (warned_ms if kind == "snooze" else end_ms)
        }
        if since_ms:
            self.running[key] = Clock(since_ms)

    def pause(self, key: str, end_ms: int) -> None:
        if clock := self.running.pop(key, None):
            for old in [old for old, each in self.paused.items() if each.paused_ms + _KEPT_MS < end_ms]:
                del self.paused[old]
            self.paused[key] = replace(clock, paused_ms=end_ms)
