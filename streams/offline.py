"""Folds a history that is all at hand, for backtests and reports, with parts of the live folds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from common.times import LATEST_MS, MINUTE_MS, floor_to
from schemas.events.idle import Event
from schemas.records.fleet import FindingRecord, RuleAssigned
from schemas.records.lifecycle import Change, LifecycleRecord, Rules, Stop
from streams.cluster.state import Cluster, in_order
from streams.folds import Fold
from streams.folds.fleet.reclaim.fold import Reclaim
from streams.folds.fleet.reclaim.timers import Timers
from streams.folds.node.devices import Device
from streams.folds.node.occupancy import Occupancy, Stretch


def steps(fold: Fold, records: Iterable[Any], end_ms: int) -> Iterator[list[Any]]:
    """Folds the minutes that a stage would: those with records, and those that the fold asks for.

    The records are oldest first, and all before `end_ms`.
    """
    minutes, from_ms = groupby(records, lambda record: floor_to(record.time_ms, MINUTE_MS)), 0
    while from_ms < end_ms:
        start_ms, batch = next(minutes, (end_ms, ()))
        while (due_ms := max(from_ms, fold.next_minute_ms(from_ms))) < start_ms:
            yield fold.step(due_ms, [])
            from_ms = due_ms + MINUTE_MS
        if start_ms < end_ms:
            yield fold.step(start_ms, list(batch))
        from_ms = start_ms + MINUTE_MS


def walk_minute(
    occupancy: Occupancy,
    start_ms: int,
    records: Sequence[LifecycleRecord],
    shown: Mapping[str, Device] | None = None,
) -> list[Stretch]:
    end_ms = next((each.time_ms for each in records if isinstance(each, Stop)), start_ms + MINUTE_MS)
    changes = [each for each in records if not isinstance(each, Rules | Stop)]
    return occupancy.walk(
        sorted(changes, key=lambda each: (each.time_ms, each.sequence)), start_ms, end_ms, shown
    )


class RuleFold:
    """The part of the node fold that needs no samples: who is on one node, and under which rule."""

    def __init__(self, rules: Rules) -> None:
        self._in_force_ms = dict.fromkeys(rules.policies, rules.policies_from_ms)
        self._occupancy = Occupancy()

    def next_minute_ms(self, from_ms: int) -> int:
        return self._occupancy.next_ending_minute_ms()

    def step(self, start_ms: int, records: Sequence[LifecycleRecord]) -> list[RuleAssigned]:
        walk_minute(self._occupancy, start_ms, records)
        return self._occupancy.close_minute(start_ms, self._in_force_ms)


class ReclaimFold:
    """The fleet fold's findings and actions, if no rule is on demand. It places no waiting job."""

    def __init__(self) -> None:
        self._cluster, self._reclaim = Cluster(), Reclaim()

    def next_minute_ms(self, from_ms: int) -> int:
        return self._cluster.view(Timers).next_minute_ms() if self._reclaim.is_busy() else LATEST_MS

    def step(self, start_ms: int, records: Sequence[Change]) -> list[Event]:
        changes = in_order(records)
        for change in changes:
            self._cluster.apply(change)
        events: list[Event] = [change.event for change in changes if isinstance(change, FindingRecord)]
        if any(isinstance(change, Stop) for change in changes):  # a minute that is cut short decides nothing
            return events
        return [*events, *self._reclaim.step(changes, self._cluster, (), start_ms + MINUTE_MS)]
