"""Sums of ledger entries, which always say how much of them is an estimate or has no price."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

from schemas.errors import FallowError
from schemas.ledger import Entry, State, Statement

_HOUR_SECONDS = 3600


@dataclass
class Total:
    gpu_seconds: Decimal = Decimal(0)
    cost: Decimal = Decimal(0)
    list_price_cost: Decimal = Decimal(0)  # the part of the cost that is an estimate
    unpriced_gpu_seconds: Decimal = Decimal(0)

    def add(self, entry: Entry) -> None:
        seconds = Decimal(entry.gpu_seconds)
        self.gpu_seconds += seconds
        if entry.cost is None:
            self.unpriced_gpu_seconds += seconds
            return
        self.cost += Decimal(entry.cost)
        if entry.list_price:
            self.list_price_cost += Decimal(entry.cost)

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

    def add(self, entry: Entry) -> None:
        self.total.add(entry)
        self.states[entry.state].add(entry)


class Totals:
    def __init__(self) -> None:
        self.overall = Breakdown()
        self.teams: dict[str | None, Breakdown] = defaultdict(Breakdown)  # None: held by no pod
        self.hours: dict[str, Breakdown] = defaultdict(Breakdown)  # by "2026-09-17T14"
        self.idle_pods: dict[tuple[str, str], Total] = defaultdict(Total)  # by namespace and pod
        self.provisional = Total()
        self.estimated = Total()
        self.currency: str | None = None

    def add(self, statement: Statement) -> None:
        for entry in statement.entries:
            if entry.currency and self.currency not in (None, entry.currency):
                raise FallowError(
                    f"the period has costs in {self.currency} and in {entry.currency}. Narrow it."
                )
            self.currency = entry.currency or self.currency
            self.overall.add(entry)
            self.teams[entry.team if entry.pod else None].add(entry)
            self.hours[statement.period_start.partition(":")[0]].add(entry)
            if entry.state == "idle":
                self.idle_pods[entry.namespace, entry.pod].add(entry)
            if statement.provisional:
                self.provisional.add(entry)
            if entry.estimated:
                self.estimated.add(entry)
