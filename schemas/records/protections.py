"""Which of a workload's snoozes counts, and what an admin's caps leave of it and of an exemption.

The fleet fold, the reaper, chat and the dashboard all go by this.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from common.times import DAY_MS, MINUTE_MS, Duration, Instant

Protection = Literal["snooze", "exemption"]

# As long as the control topic keeps a record. What was replaced must have ended before that is forgotten.
REPLACES_FOR_MS = 30 * DAY_MS
_READERS_LAG_MS = 3 * MINUTE_MS  # the dashboard goes by the last minute that was folded and saved


class Snooze(Struct, frozen=True, order=True, omit_defaults=True):
    """One that ends when it is set lifts those that it replaces."""

    until_ms: Instant
    reason: str = ""
    set_ms: Instant = 0  # 0 if nothing can replace it, as with an annotation that was written by hand
    replaces: bool = False  # the earlier ones, also if they are longer
    is_back_off: bool = False  # the reaper's own, which no cap ends

    def ends(self, other: "Snooze") -> bool:
        is_earlier = 0 < other.set_ms < self.set_ms
        return self.replaces and is_earlier and other.until_ms <= self.set_ms + REPLACES_FOR_MS


class Caps(Struct, frozen=True, omit_defaults=True):
    """For how much of a workload's idle time each kind of protection may hold."""

    lengths_ms: dict[Protection, Instant] = {}
    except_in: tuple[str, ...] = ()  # namespaces, with wildcards

    def of(self, namespace: str) -> dict[Protection, int]:
        return {} if any(fnmatchcase(namespace, each) for each in self.except_in) else self.lengths_ms


class Cap(Struct, frozen=True, omit_defaults=True):
    """As it stands for one workload."""

    length_ms: Instant
    since_ms: Instant | None = None  # when the workload was first idle under this protection, if it still is

    @property
    def ends_ms(self) -> int | None:
        return None if self.since_ms is None else self.since_ms + self.length_ms

    def __str__(self) -> str:
        return f"the cap of {Duration(self.length_ms)} of idle time"


class Protections(Struct, frozen=True, omit_defaults=True):
    """All that is known of one workload's."""

    snoozes: tuple[Snooze, ...] = ()  # as they were asked for, with those that are over or replaced
    exempt_until_ms: Instant = 0  # as it was asked for. Only under a cap.
    caps: dict[Protection, Cap] = {}

    def with_snoozes(self, more: Iterable[Snooze | None]) -> "Protections":
        return replace(self, snoozes=tuple(sorted({*self.snoozes, *filter(None, more)})))

    def under(self, lengths_ms: dict[Protection, int]) -> "Protections":
        """With the more lenient of its own caps and these."""
        caps = {
            kind: replace(cap, length_ms=max(cap.length_ms, lengths_ms[kind]))
            for kind, cap in self.caps.items()
            if kind in lengths_ms
        }
        return replace(self, caps=caps)

    def snooze(self) -> Snooze | None:
        """The one that ends last, as the cap leaves it. It may be over."""
        end_ms = self.cap_ends_ms("snooze")
        return max(
            (
                replace(each, until_ms=end_ms)
                if end_ms and end_ms < each.until_ms and not each.is_back_off
                else each
                for each in self._standing()
            ),
            default=None,
        )

    def snooze_at(self, now_ms: int) -> Snooze | None:
        """The one in force. A lift shows at once, also to a reader whose time is behind."""
        snooze = self.snooze()
        if snooze is None or snooze.until_ms <= snooze.set_ms <= now_ms + _READERS_LAG_MS:
            return None
        return snooze if now_ms < snooze.until_ms else None

    def asked_until_ms(self, kind: Protection) -> int:
        """When it would end with no cap."""
        if kind == "exemption":
            return self.exempt_until_ms
        return max((each.until_ms for each in self._standing() if not each.is_back_off), default=0)

    def cap_ends_ms(self, kind: Protection) -> int | None:
        return self.caps[kind].ends_ms if kind in self.caps else None

    def is_used_up(self, kind: Protection, now_ms: int) -> bool:
        end_ms = self.cap_ends_ms(kind)
        return end_ms is not None and end_ms <= now_ms

    def cut_short(self) -> dict[Protection, int]:
        """When the caps end those that were to last longer."""
        ends_ms = ((kind, cap.ends_ms) for kind, cap in sorted(self.caps.items()))
        return {kind: end_ms for kind, end_ms in ends_ms if end_ms and end_ms < self.asked_until_ms(kind)}

    def latest_snooze_ms(self, now_ms: int) -> int | None:
        """The latest end that the cap allows a snooze that is set now."""
        cap = self.caps.get("snooze")
        return (cap.ends_ms or now_ms + cap.length_ms) if cap else None

    def next_set_ms(self, now_ms: int) -> int:
        """The date of a snooze that is set now: after the last, whose clock may have been a little ahead."""
        return max([now_ms, *(each.set_ms + 1 for each in self.snoozes if each.set_ms < now_ms + MINUTE_MS)])

    def outlasting(self, until_ms: int, now_ms: int) -> Snooze | None:
        """What would hold for longer than a snooze that is set now, though that replaces all that it can."""
        left = self.with_snoozes([Snooze(until_ms, set_ms=now_ms, replaces=True)]).snooze()
        return left if left and left.until_ms > until_ms else None

    def _standing(self) -> list[Snooze]:
        return [each for each in self.snoozes if not any(other.ends(each) for other in self.snoozes)]
