"""Sums the savings. The two kinds are never added to each other, or to any cost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import sqlalchemy as sql

from common.billing import Calendar, Month, add_months
from common.times import HOUR_MS, floor_to, format_time
from schemas.events.ledger import Close, ClosedSavings
from sinks.ledger.amounts import NANOS, instant_ms
from sinks.ledger.dimensions import UNATTRIBUTED
from sinks.ledger.months import closed_months
from sinks.ledger.rows import in_cents
from sinks.ledger.selection import Selection
from sinks.ledger.store import is_among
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
_HOUR_MS = savings.c.start_ms - savings.c.start_ms % HOUR_MS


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
    """A saving belongs to the month of its hour or, if it came after that was closed, to the open one."""
    query = _query(_COLUMNS[by]).where(*_conditions(connection, calendar, selection))
    sums = connection.execute(query).all()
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


def hours_with_savings(connection: sql.Connection, calendar: Calendar, selection: Selection) -> list[int]:
    """Their starts, in order."""
    query = sql.select(_HOUR_MS).distinct().where(*_conditions(connection, calendar, selection))
    return sorted(connection.scalars(query))


def booked_savings(connection: sql.Connection, calendar: Calendar, month: Month) -> dict[str, ClosedSavings]:
    """Names those that an open month has, so that its close can tell a late one, however old that is."""
    row, found, end_ms = savings.c, {}, calendar.month_end_ms(month)
    latest = sql.select(row.cluster, sql.func.max(row.start_ms)).group_by(row.cluster)
    closes = closed_months(connection)
    is_new = ~_is_billed_by(max(closes), closes, calendar) if closes else sql.true()
    for cluster, last_ms in connection.execute(latest.order_by(row.cluster)).all():
        hour_ms, is_own = min(floor_to(last_ms, HOUR_MS), end_ms), row.cluster == cluster
        ids = sql.select(row.id).where(is_own, row.start_ms >= hour_ms, row.start_ms < end_ms)
        earlier = sql.select(_HOUR_MS).distinct().where(is_own, is_new, row.start_ms < hour_ms)
        found[cluster] = ClosedSavings(
            format_time(hour_ms),
            sorted(connection.scalars(ids)),
            sorted((hour_ms - each_ms) // HOUR_MS for each_ms in connection.scalars(earlier)),
        )
    return found


def _query(columns: tuple[str, ...]) -> sql.Select[*tuple[Any, ...]]:
    row = savings.c
    keys = [*(row[name] for name in columns), row.kind, row.currency, row.list_price]
    # In two parts, since a sum of nanos may not fit 64 bits.
    sums = map(sql.func.sum, (row.gpu_microseconds, row.amount_nanos // NANOS, row.amount_nanos % NANOS))
    return sql.select(*keys, *sums).group_by(*keys)


def _conditions(
    connection: sql.Connection, calendar: Calendar, selection: Selection
) -> Iterator[sql.ColumnElement[bool]]:
    start_ms, end_ms = replace(selection, month=None).hours_ms(calendar)
    if month := selection.month:
        closes = closed_months(connection)
        yield _is_billed_by(month, closes, calendar)
        yield ~_is_billed_by(add_months(month, -1), closes, calendar)
    if start_ms is not None:
        yield savings.c.start_ms >= start_ms
    if end_ms is not None:
        yield savings.c.start_ms < end_ms
    if selection.clusters:
        yield savings.c.cluster.in_(selection.clusters)


def _is_billed_by(month: Month, closes: dict[Month, Close], calendar: Calendar) -> sql.ColumnElement[bool]:
    """In that month, or in an earlier one. Closing a month closes all before it."""
    row = savings.c
    is_due = row.start_ms < calendar.month_end_ms(month)
    close = next((close for close in closes.values() if close.month >= month), None)
    if close is None or close.savings is None:
        return is_due
    by_cluster = defaultdict(list)
    for each in closes.values():
        for cluster, own in (each.savings or {}).items() if each.month <= close.month else ():
            by_cluster[cluster].append(own)
    held: list[sql.ColumnElement[bool]] = [
        (row.cluster == cluster) & _is_held(own) for cluster, own in by_cluster.items()
    ]
    # An older close holds all of its month's, also those that this one has not seen.
    if older := [each.month for each in closes.values() if each.savings is None and each.month < month]:
        held.append(row.start_ms < calendar.month_end_ms(older[-1]))
    return is_due & sql.or_(sql.false(), *held)


def _is_held(closed: list[ClosedSavings]) -> sql.ColumnElement[bool]:
    """By any of these closes of one cluster."""
    all_before_ms = max((instant_ms(each.hour) for each in closed if each.earlier_hours is None), default=0)
    hours_ms = [
        instant_ms(each.hour) - count * HOUR_MS for each in closed for count in each.earlier_hours or ()
    ]
    is_named = is_among(_HOUR_MS.self_group(), hours_ms) if hours_ms else sql.false()  # and never null
    ids = [own for each in closed for own in each.ids]
    return (savings.c.start_ms < all_before_ms) | is_named | savings.c.id.in_(ids)
