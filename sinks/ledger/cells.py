"""Exact sums of the ledger, from the rollups wherever they will do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sql

from common.billing import Calendar
from common.times import format_time
from schemas.events.ledger import HELD_STATES
from sinks.ledger.amounts import NANOS
from sinks.ledger.dimensions import (
    LINES_WITH_ENDINGS,
    OF_ENTRIES,
    OF_ROLLUPS,
    PLATFORM,
    UNATTRIBUTED,
    Dimension,
)
from sinks.ledger.selection import LINES, Selection
from sinks.ledger.tables import entries, postings, prices, rollups


class Cell(NamedTuple):
    """Two cells may have the same description."""

    names: dict[Dimension, str]
    currency: str  # empty if unpriced
    list_price: bool
    estimated: bool
    provisional: bool
    microseconds: int
    nanos: int
    is_share: bool = False  # of overhead, which somebody bears in the platform's place

    @property
    def marks(self) -> tuple[str, bool, bool, bool]:
        return self.currency, self.list_price, self.estimated, self.provisional

    @property
    def has_payer(self) -> bool:
        return bool(self.names[Dimension.TEAM] or self.names[Dimension.COST_CENTRE])

    def shown(self, dimension: Dimension) -> str:
        """Its name in a report. The cell must be split by state, team and cost centre."""
        names = self.names
        if names[dimension] or not dimension.is_of_holder:
            return names[dimension]
        is_borne = self.is_share or self.has_payer or names[Dimension.STATE] in HELD_STATES
        return UNATTRIBUTED if is_borne else PLATFORM


def read_cells(
    connection: sql.Connection, calendar: Calendar, selection: Selection, by: Sequence[Dimension]
) -> Iterator[Cell]:
    if not OF_ROLLUPS.keys() >= set(by):
        yield from sum_entries(connection, selection, by)
        return
    # Whole days come from the rollups, and the odd hours at either end from the entries.
    first, end = selection.whole_days(calendar)
    if first and end and end < first:
        yield from sum_entries(connection, selection, by)
        return
    if first:
        yield from sum_entries(connection, replace(selection, end_ms=calendar.day_start_ms(first)), by)
    if end:
        yield from sum_entries(connection, replace(selection, start_ms=calendar.day_start_ms(end)), by)
    yield from _sum_rollups(connection, selection.rolled_up(first, end), by)


def sum_entries(connection: sql.Connection, selection: Selection, by: Sequence[Dimension]) -> Iterator[Cell]:
    cost = entries.c.cost_nanos
    marks = prices.c.currency, prices.c.list_price, entries.c.estimated, postings.c.provisional
    query = _grouped(
        [*(OF_ENTRIES[each] for each in by), *marks],
        [entries.c.gpu_microseconds, cost // NANOS, cost % NANOS],
    )
    source = LINES_WITH_ENDINGS if Dimension.OUTCOME in by else LINES
    return _cells(connection, query.select_from(source).where(*selection.where()), by)


def _sum_rollups(
    connection: sql.Connection, conditions: Sequence[sql.ColumnElement[bool]], by: Sequence[Dimension]
) -> Iterator[Cell]:
    marks = rollups.c["currency", "list_price", "estimated", "provisional"]
    amounts = rollups.c["gpu_microseconds", "cost_units", "cost_nanos"]
    return _cells(
        connection, _grouped([*(OF_ROLLUPS[each] for each in by), *marks], amounts).where(*conditions), by
    )


def _grouped(keys: Sequence[Any], amounts: Any) -> sql.Select[Any]:
    # By position, since PostgreSQL cannot tell that two copies of an expression with parameters are one.
    places = (sql.text(str(place)) for place in range(1, len(keys) + 1))
    labelled = (key.label(f"key_{index}") for index, key in enumerate(keys))
    return sql.select(*labelled, *map(sql.func.sum, amounts)).group_by(*places)


def _cells(connection: sql.Connection, query: sql.Select[Any], by: Sequence[Dimension]) -> Iterator[Cell]:
    for row in connection.execute(query):
        *names, currency, list_price, estimated, provisional, microseconds, units, nanos = list(row)
        named = dict(zip(by, names, strict=True))
        if Dimension.HOUR in named:
            named[Dimension.HOUR] = format_time(int(named[Dimension.HOUR]))
        yield Cell(
            named,
            currency or "",
            list_price,
            estimated,
            provisional,
            int(microseconds),
            int(units or 0) * NANOS + int(nanos or 0),
        )
