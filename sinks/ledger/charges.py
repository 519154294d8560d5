"""Who bears what in a part of the ledger. Every report, page and export takes its figures from here."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import sqlalchemy as sql

from common.billing import Calendar, Month
from schemas.events.ledger import Close, Overhead
from sinks.ledger.cells import Cell, read_cells
from sinks.ledger.dimensions import Dimension
from sinks.ledger.months import closed_months
from sinks.ledger.overhead import GRAIN, transfers
from sinks.ledger.selection import Selection
from sinks.ledger.tables import packs


class Charges:
    """`overhead` is the rule for open months. A closed month keeps the rule that it was closed with."""

    def __init__(
        self,
        connection: sql.Connection,
        calendar: Calendar,
        selection: Selection,
        by: Sequence[Dimension],
        overhead: Overhead,
    ) -> None:
        self._connection, self._calendar, self._selection = connection, calendar, selection
        self._by = list(dict.fromkeys([*by, *GRAIN]))
        self._overhead = overhead
        self.closes = closed_months(connection)
        self.booked = self._read(selection)
        self.usage_months = sorted({cell.names[Dimension.USAGE_MONTH] for cell in self.booked})

    def __iter__(self) -> Iterator[Cell]:
        return chain(self.booked, self.transfers())

    def rule_of(self, usage_month: Month) -> Overhead:
        return _rule_of(usage_month, self.closes, self._overhead)

    def transfers(self) -> Iterator[Cell]:
        """Of overhead, from the platform to the teams. They add up to nothing."""
        selection, cells, usage = self._selection, list[Cell](), list[Cell]()
        for month in (each for each in self.usage_months if self.rule_of(each) != "platform"):
            whole = selection.used_in(month, self._calendar)
            own = [cell for cell in self.booked if cell.names[Dimension.USAGE_MONTH] == month]
            if selection.month and month < selection.month:
                own += [cell for cell in self._read(whole) if cell.names[Dimension.MONTH] < selection.month]
            cells += own
            usage += own if selection.month or self._covers(whole) else self._read(whole)
        return transfers(cells, usage, self.rule_of, selection.month)

    def _covers(self, whole: Selection) -> bool:
        start_ms, end_ms = self._selection.hours_ms(self._calendar)
        return (start_ms or 0) <= (whole.start_ms or 0) and (end_ms is None or end_ms >= (whole.end_ms or 0))

    def _read(self, selection: Selection) -> list[Cell]:
        return list(read_cells(self._connection, self._calendar, selection, self._by))


def remembering() -> Callable[..., Charges]:
    """As `Charges`, but it reads the same cells only once. It serves one transaction."""
    found: dict[object, Charges] = {}

    def read(
        connection: sql.Connection,
        calendar: Calendar,
        selection: Selection,
        by: Sequence[Dimension],
        overhead: Overhead,
    ) -> Charges:
        if (key := (selection, frozenset((*by, *GRAIN)), overhead)) not in found:
            found[key] = Charges(connection, calendar, selection, by, overhead)
        return found[key]

    return read


def is_spread(connection: sql.Connection, selection: Selection, overhead: Overhead) -> bool:
    """Whether there may be any transfers. It costs far less than to look for them."""
    days = connection.scalars(sql.select(packs.c.usage_day).distinct().where(*selection.where(packs)))
    months, closes = {day[:7] for day in days}, closed_months(connection)
    return any(_rule_of(month, closes, overhead) != "platform" for month in months)


def _rule_of(usage_month: Month, closes: dict[Month, Close], overhead: Overhead) -> Overhead:
    closed_with = min((each for each in closes if each >= usage_month), default=None)
    return closes[closed_with].overhead if closed_with else overhead
