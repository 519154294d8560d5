"""Sums of ledger entries, which always say how much of them is an estimate or has no price."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from typing import cast

from common.amounts import MONEY_DIGITS, SECOND_DIGITS
from common.billing import Month
from common.errors import FallowError
from common.times import HOUR_MS, floor_to, format_time, parse_time
from schemas.events.ledger import Entry, State, Statement
from schemas.settings.ledger import LedgerSettings
from sinks.ledger.amounts import money
from sinks.ledger.cells import Cell
from sinks.ledger.dimensions import Dimension
from sinks.ledger.overhead import transfers

_HOUR_SECONDS = 3600

PodName = tuple[str, str]  # its namespace and name, which several pods may have had in turn
_NAMED = Dimension.CLUSTER, Dimension.NODE_POOL, Dimension.STATE, Dimension.TEAM, Dimension.COST_CENTRE
_Lot = tuple[Month, tuple[str, ...], tuple[str, bool, bool, bool]]  # with those names, and a cell's marks


@dataclass(slots=True)
class Total:
    gpu_seconds: Decimal = Decimal(0)
    cost: Decimal = Decimal(0)
    list_price_cost: Decimal = Decimal(0)  # the part of the cost that is an estimate
    unpriced_gpu_seconds: Decimal = Decimal(0)

    @classmethod
    def of(cls, entry: Entry) -> "Total":
        seconds = Decimal(entry.gpu_seconds)
        if entry.cost is None:
            return cls(seconds, unpriced_gpu_seconds=seconds)
        cost = Decimal(entry.cost)
        return cls(seconds, cost, cost if entry.list_price else Decimal(0))

    @classmethod
    def of_cell(cls, cell: Cell) -> "Total":
        seconds, cost = Decimal(cell.microseconds).scaleb(-SECOND_DIGITS), money(cell.nanos)
        return cls(seconds, cost, cost * cell.list_price, seconds * (not cell.currency))

    def times(self, count: int) -> "Total":
        if count == 1:
            return self
        return Total(
            self.gpu_seconds * count,
            self.cost * count,
            self.list_price_cost * count,
            self.unpriced_gpu_seconds * count,
        )

    def add(self, other: "Total") -> None:
        self.gpu_seconds += other.gpu_seconds
        self.cost += other.cost
        self.list_price_cost += other.list_price_cost
        self.unpriced_gpu_seconds += other.unpriced_gpu_seconds

    @property
    def gpu_hours(self) -> Decimal:
        return self.gpu_seconds / _HOUR_SECONDS

    @property
    def unpriced_gpu_hours(self) -> Decimal:
        return self.unpriced_gpu_seconds / _HOUR_SECONDS


@dataclass
class Breakdown:
    """A total, and its parts by state."""

    total: Total = field(default_factory=Total)
    states: dict[State, Total] = field(default_factory=lambda: defaultdict(Total))

    def add(self, state: State, part: Total) -> None:
        self.total.add(part)
        self.states[state].add(part)


@dataclass(slots=True)
class Held:
    """All of a pod's time."""

    team: str = ""  # its last
    gpu_seconds: Decimal = Decimal(0)


class Totals:
    def __init__(self, settings: LedgerSettings | None = None) -> None:
        settings = settings or LedgerSettings()
        self.overhead = settings.overhead
        self._calendar = settings.calendar()
        self.overall = Breakdown()
        self.idle_pods: dict[PodName, Total] = defaultdict(Total)
        self.pods: dict[PodName, Held] = defaultdict(Held)
        self.nodes: dict[str, Breakdown] = defaultdict(Breakdown)
        self.node_spans_ms: dict[str, tuple[int, int]] = {}  # from its first booked time to its last
        self.provisional = Total()
        self.estimated = Total()
        self.currency: str | None = None
        # By its start, how each hour differs from the one before, so that a run of hours is two changes.
        self._changes: dict[int, Breakdown] = defaultdict(Breakdown)
        self._payers: dict[_Lot, Total] = defaultdict(Total)

    def teams(self) -> dict[str, Breakdown]:
        """With the overhead that each bears, just as the stored ledger would give them."""
        cells = [_cell(lot, total) for lot, total in self._payers.items()]
        teams: dict[str, Breakdown] = defaultdict(Breakdown)
        for cell in (*cells, *transfers(cells, cells, lambda _: self.overhead)):
            teams[cell.shown(Dimension.TEAM)].add(
                cast(State, cell.names[Dimension.STATE]), Total.of_cell(cell)
            )
        return {team: each for team, each in teams.items() if each.total != Total()}

    @property
    def hours(self) -> dict[str, Breakdown]:
        """Those that have any GPU time, by "2026-09-17T14"."""
        hours, level = {}, Breakdown()
        for start_ms, end_ms in pairwise(sorted(self._changes)):
            level = _sum(level, self._changes[start_ms])
            for hour_ms in range(start_ms, end_ms, HOUR_MS) if level.total.gpu_seconds else ():
                hours[format_time(hour_ms).partition(":")[0]] = level
        return hours

    def add(self, statement: Statement) -> None:
        self._add(statement, floor_to(parse_time(statement.period_start), HOUR_MS), 1)
        if statement.capacity:
            self._extend(statement.node, statement.capacity[0].start, parse_time(statement.capacity[-1].end))

    def add_again(self, statement: Statement, hours: int) -> None:
        """For so many hours after a whole one that has been added, each just like it."""
        if hours:
            start_ms = parse_time(statement.period_end)
            self._add(statement, start_ms, hours)
            self._extend(statement.node, statement.period_end, start_ms + hours * HOUR_MS)

    def _extend(self, node: str, start: str, end_ms: int) -> None:
        since_ms, until_ms = self.node_spans_ms.get(node) or (parse_time(start), end_ms)
        self.node_spans_ms[node] = since_ms, max(until_ms, end_ms)

    def _add(self, statement: Statement, start_ms: int, hours: int) -> None:
        months = list(self._by_month(start_ms, hours))
        an_hour: dict[State, Total] = defaultdict(Total)
        for entry in statement.entries:
            if entry.currency and self.currency not in (None, entry.currency):
                raise FallowError(
                    f"the period has costs in {self.currency} and in {entry.currency}. Narrow it."
                )
            self.currency = entry.currency or self.currency
            state = cast(State, entry.state)  # a charge comes only in a correction
            an_hour[state].add(one := Total.of(entry))
            part = one.times(hours)
            names = statement.cluster, entry.node_pool, entry.state, entry.team, entry.cost_centre
            marks = entry.currency or "", entry.list_price, entry.estimated, statement.provisional
            for month, count in months:
                self._payers[month, names, marks].add(one.times(count))
            if entry.pod:
                held = self.pods[entry.namespace, entry.pod]
                held.team, held.gpu_seconds = entry.team, held.gpu_seconds + part.gpu_seconds
            if entry.state == "idle":
                self.idle_pods[entry.namespace, entry.pod].add(part)
            if statement.provisional:
                self.provisional.add(part)
            if entry.estimated:
                self.estimated.add(part)
        for state, one in an_hour.items():
            self.overall.add(state, part := one.times(hours))
            self.nodes[statement.node].add(state, part)
            self._changes[start_ms].add(state, one)
            self._changes[start_ms + hours * HOUR_MS].add(state, one.times(-1))

    def _by_month(self, start_ms: int, hours: int) -> Iterator[tuple[Month, int]]:
        while hours:
            month = self._calendar.month_of(start_ms)
            count = (
                1 if hours == 1 else min(hours, (self._calendar.month_end_ms(month) - start_ms) // HOUR_MS)
            )
            yield month, count
            start_ms, hours = start_ms + count * HOUR_MS, hours - count


def _cell(lot: _Lot, total: Total) -> Cell:
    month, names, marks = lot
    dated = {Dimension.MONTH: month, Dimension.USAGE_MONTH: month, Dimension.KIND: "usage"}
    amounts = int(total.gpu_seconds.scaleb(SECOND_DIGITS)), int(total.cost.scaleb(MONEY_DIGITS))
    return Cell(dated | dict(zip(_NAMED, names, strict=True)), *marks, *amounts)


def _sum(*parts: Breakdown) -> Breakdown:
    whole = Breakdown()
    for part in parts:
        for state, total in part.states.items():
            whole.add(state, total)
    return whole
