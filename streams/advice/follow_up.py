"""Opens and closes items, keeps dismissed ones away, and follows those that were taken."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from common.amounts import to_money
from common.times import DAY_MS, format_time
from common.words import counted
from schemas.events.advice import (
    AdviceClosed,
    AdviceEvent,
    AdviceOpened,
    AdviceUpdated,
    ClosedItem,
    Item,
    Taken,
    WorkloadEvidence,
)
from schemas.events.cloudevents import envelope
from schemas.records.control import Dismissed
from streams.cluster.registers import Register

FOLLOWED_MS = 30 * DAY_MS
_TOLD_AGAIN_MS = 7 * DAY_MS  # so that a reader of the topic's last weeks has every open or dismissed item
_AWAITED_MS = 7 * DAY_MS  # a dismissed item that a restart or a gap in the samples has made lapse
_SAME_WORTH = 0.25  # a smaller change in the cards that an item frees is no news

Holds = Callable[[Item], float]  # the cards that an item's workload or pool has now


class _Open(Struct):
    item: Item
    told_ms: int
    held_gpus: float


class _Dismissal(Struct):
    said: Dismissed
    item: Item | None  # as it was then; None once the evidence has changed, or it was asked back
    told_ms: int = 0
    lapsed_ms: int = 0  # since when the item has not held


class _Followed(Struct):
    item: Item
    since_ms: int
    held_gpus: float  # before it was taken
    hours: int = 0
    freed_gpu_hours: float = 0


class FollowUp(Struct):
    open: Register[_Open] = {}  # each of these is by the item's id
    dismissals: Register[_Dismissal] = {}
    followed: Register[_Followed] = {}

    def dismiss(self, said: Dismissed, cluster: str, end_ms: int) -> Iterator[AdviceEvent]:
        """It is relayed again at each start, and then changes nothing."""
        earlier = self.dismissals.get(said.item)
        if earlier and (earlier.said.sent_ms, earlier.said.id) >= (said.sent_ms, said.id):
            return
        standing = self.open.pop(said.item, None) if said.reason else None
        item = standing.item if standing else earlier.item if earlier and said.reason else None
        self.dismissals[said.item] = dismissal = _Dismissal(said, item, end_ms)
        if standing:
            yield _event(AdviceClosed, _closed(dismissal), cluster, end_ms)

    def is_dismissed(self, item: Item) -> bool:
        dismissal = self.dismissals.get(item.id)
        if not (dismissal and dismissal.item and _is_same_change(dismissal.item, item)):
            return False
        return not (dismissal.lapsed_ms and _is_new_spell(dismissal.item, item))

    def dismissed(self) -> list[ClosedItem]:
        every = sorted(self.dismissals.items())
        return [_closed(each) for _, each in every if each.item and not each.lapsed_ms]

    def update(self, items: Sequence[Item], holds: Holds, cluster: str, end_ms: int) -> Iterator[AdviceEvent]:
        """Once an hour, with all that holds."""
        now = {item.id: item for item in items}
        for key, dismissal in list(self.dismissals.items()):
            if dismissal.item is None:
                if dismissal.said.sent_ms + 2 * FOLLOWED_MS < end_ms:
                    del self.dismissals[key]  # the control topic has long forgotten it
            elif key in now and self.is_dismissed(now[key]):
                if dismissal.lapsed_ms or dismissal.told_ms + _TOLD_AGAIN_MS <= end_ms:
                    self.dismissals[key] = _Dismissal(dismissal.said, dismissal.item, end_ms)
                    yield _event(AdviceClosed, _closed(dismissal), cluster, end_ms)
            elif key in now or 0 < dismissal.lapsed_ms <= end_ms - _AWAITED_MS:
                self.dismissals[key] = _Dismissal(dismissal.said, None)
            elif not dismissal.lapsed_ms:
                self.dismissals[key] = replace(dismissal, lapsed_ms=end_ms)
                lapsed = ClosedItem(**asdict(dismissal.item), reason="lapsed")
                yield _event(AdviceClosed, lapsed, cluster, end_ms)
        for key, standing in sorted(self.open.items()):
            if key not in now:
                del self.open[key]
                if is_taken := holds(standing.item) < standing.held_gpus:
                    self.followed[key] = _Followed(standing.item, end_ms, standing.held_gpus)
                closed = ClosedItem(**asdict(standing.item), reason="taken" if is_taken else "lapsed")
                yield _event(AdviceClosed, closed, cluster, end_ms)
        for key, item in now.items():
            earlier = self.open.get(key)
            is_recent = earlier and end_ms < earlier.told_ms + _TOLD_AGAIN_MS
            is_told = (
                earlier
                and is_recent
                and earlier.item.risk == item.risk
                and _is_same_change(earlier.item, item)
            )
            if not (is_told or self.is_dismissed(item)):
                self.open[key] = _Open(item, end_ms, holds(item))
                yield _event(AdviceUpdated if earlier else AdviceOpened, item, cluster, end_ms)
        for key, each in list(self.followed.items()):
            if each.hours == 1 and key in now and holds(each.item) >= each.held_gpus:
                del self.followed[key]  # it only restarted over the end of an hour
                continue
            each.hours += 1
            each.freed_gpu_hours += max(0.0, each.held_gpus - holds(each.item))
            self.followed[key] = each
            if each.since_ms + FOLLOWED_MS <= end_ms:
                del self.followed[key]

    def taken(self) -> list[Taken]:
        """The latest first."""
        return [
            _taken(each) for _, each in sorted(self.followed.items(), key=lambda it: (-it[1].since_ms, it[0]))
        ]


def _is_same_change(earlier: Item, item: Item) -> bool:
    said = [(each.to, each.nodes, each.nodes_with_advice) for each in (earlier, item)]
    return said[0] == said[1] and abs(item.gpus - earlier.gpus) <= _SAME_WORTH * earlier.gpus


def _is_new_spell(earlier: Item, item: Item) -> bool:
    """It has worked in between, and is idle or hung anew."""
    works = {
        each.evidence.last_work for each in (earlier, item) if isinstance(each.evidence, WorkloadEvidence)
    }
    return item.kind in ("reclaim", "scale_to_zero", "stalled") and len(works) > 1


def _closed(dismissal: _Dismissal) -> ClosedItem:
    assert dismissal.item
    note = f"{dismissal.said.by}: {dismissal.said.reason}" if dismissal.said.by else dismissal.said.reason
    return ClosedItem(**asdict(dismissal.item), reason="dismissed", note=note)


def _taken(followed: _Followed) -> Taken:
    item, freed = followed.item, round(followed.freed_gpu_hours / followed.hours, 3)
    worth = (
        to_money(Fraction(item.per_month) * Fraction(freed / item.gpus))
        if item.per_month and item.gpus
        else None
    )
    name = f"{item.namespace}/{item.name}" if item.namespace else f"The pool {item.name}"
    summary = f"{name} has freed {counted(freed, 'GPU')} on average, of {item.gpus:,.3g} promised."
    since = format_time(followed.since_ms)
    return Taken(item=item, summary=summary, since=since, freed_gpus=freed, freed_per_month=worth)


def _event(kind: type[AdviceEvent], item: Item, cluster: str, end_ms: int) -> AdviceEvent:
    fields: dict[str, Any] = envelope(kind, item.id, item.id, end_ms, cluster) | {"data": item}
    return kind(**fields)
