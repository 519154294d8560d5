"""Sums the savings. The two kinds are never added to each other, or to any cost."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import sqlalchemy as sql

from common.billing import Calendar
from sinks.ledger.amounts import NANOS
from sinks.ledger.dimensions import UNATTRIBUTED
from sinks.ledger.rows import in_cents
from sinks.ledger.selection import Selection
from sinks.ledger.tables import savings

KINDS = ("released", "realised")
# A name is unique only within those before it.
_COLUMNS = {
    "team": ("team",),
    "namespace": ("namespace",),
    "workload": ("namespace", "workload"),
    "node": ("cluster", "node"),
    "action": ("namespace", "workload", "spell"),
}


@dataclass
class Saved:
    """Of one kind. Exact, in microseconds and nanos, but for `amount`."""

    microseconds: int = 0
    nanos: int = 0
    amount: Decimal = Decimal("0.00")  # to the cent
    unpriced_microseconds: int = 0
    has_prices: bool = False
    has_unpriced: bool = False
    has_list_prices: bool = False

    @property
    def is_unpriced(self) -> bool:
        return self.has_unpriced and not self.has_prices

    def add(self, microseconds: int, nanos: int | None, *, list_price: bool) -> None:
        self.microseconds += microseconds
        if nanos is None:
            self.unpriced_microseconds += microseconds
            self.has_unpriced = True
        else:
            self.nanos += nanos
            self.has_prices = True
            self.has_list_prices |= list_price


@dataclass
class Row:
    names: tuple[str, ...]  # none in a total
    currency: str  # empty for unpriced time that has no one currency to stand beside
    kinds: dict[str, Saved] = field(default_factory=lambda: {kind: Saved() for kind in KINDS})


@dataclass
class SavingsReport:
    selection: Selection
    columns: tuple[str, ...]
    rows: list[Row]  # most realised first, then most released
    totals: list[Row]  # one for each currency
    time_zone: str


def savings_report(
    connection: sql.Connection, calendar: Calendar, selection: Selection, by: str
) -> SavingsReport:
    """A saving belongs to the month of its hour, also if that has been closed."""
    sums = connection.execute(_query(calendar, selection, _COLUMNS[by])).all()
    currencies = {each.currency for each in sums} - {None}
    usual = currencies.pop() if len(currencies) == 1 else ""
    groups: dict[str, dict[tuple[str, ...], Row]] = defaultdict(dict)
    for *given, kind, currency, list_price, microseconds, units, nanos in sums:
        group = groups[currency or usual]
        for names in (), tuple(name or UNATTRIBUTED for name in given):
            saved = group.setdefault(names, Row(names, currency or usual)).kinds[kind]
            exact = None if units is None else int(units) * NANOS + int(nanos)
            saved.add(int(microseconds), exact, list_price=list_price)

    rows, totals = [], []
    for _, group in sorted(groups.items()):
        totals.append(group.pop(()))
        for kind in KINDS:
            for names, amount in in_cents({key: row.kinds[kind].nanos for key, row in group.items()}).items():
                group[names].kinds[kind].amount = amount
                totals[-1].kinds[kind].amount += amount
        rows += sorted(
            group.values(), key=lambda row: ([-row.kinds[it].nanos for it in KINDS[::-1]], row.names)
        )
    return SavingsReport(selection, _COLUMNS[by], rows, totals, calendar.name)


def _query(
    calendar: Calendar, selection: Selection, columns: tuple[str, ...]
) -> sql.Select[*tuple[Any, ...]]:
    row = savings.c
    keys = [*(row[name] for name in columns), row.kind, row.currency, row.list_price]
    # In two parts, since a sum of nanos may not fit 64 bits.
    sums = map(sql.func.sum, (row.gpu_microseconds, row.amount_nanos // NANOS, row.amount_nanos % NANOS))
    query = sql.select(*keys, *sums).group_by(*keys)
    start_ms, end_ms = selection.hours_ms(calendar)
    if start_ms is not None:
        query = query.where(row.start_ms >= start_ms)
    if end_ms is not None:
        query = query.where(row.start_ms < end_ms)
    return query.where(row.cluster.in_(selection.clusters)) if selection.clusters else query
