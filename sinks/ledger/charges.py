"""Who bears what in a part of the ledger. Every report, page and export takes its figures from here."""

from collections.abc import Iterator, Sequence
from itertools import chain

import sqlalchemy as sql

from common.billing import Calendar, Month
from schemas.events.ledger import Overhead
from sinks.ledger.cells import Cell, read_cells
from sinks.ledger.dimensions import Dimension
from sinks.ledger.months import closed_months
from sinks.ledger.overhead import GRAIN, transfers
from sinks.ledger.selection import Selection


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
        closed_with = min((each for each in self.closes if each >= usage_month), default=None)
        return self.closes[closed_with].overhead if closed_with else self._overhead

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
