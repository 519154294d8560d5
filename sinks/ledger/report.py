"""A period's cost by any dimensions, in cents that add up, beside the period before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from common.billing import Calendar, Month
from schemas.events.ledger import Close, Overhead
from sinks.ledger.charges import Charges
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import OF_ROLLUPS, Dimension
from sinks.ledger.overhead import RULES
from sinks.ledger.packs import is_bulk
from sinks.ledger.remarks import remarks_in
from sinks.ledger.rows import DATES, Layout, Row, tabulate
from sinks.ledger.selection import Selection
from sinks.ledger.uncertainty import doubts_in_words
from streams.rules.remarks import notes_of

# A name is unique only within these.
_WITHIN = {Dimension.WORKLOAD: Dimension.NAMESPACE, Dimension.POD: Dimension.NAMESPACE}


@dataclass
class Report:
    selection: Selection
    by: tuple[Dimension, ...]
    rows: list[Row]  # dearest first, or by date
    emptied: list[Row]  # all of whose cost was moved away: they count only in what was adjusted
    totals: list[Row]  # one for each currency, of all rows
    left_out: dict[str, int]  # how many rows, by currency
    before: Selection | None  # None if nothing was booked then
    close: Close | None  # if the period is a month that has been closed
    rules: dict[Overhead, list[Month]]  # of overhead, with the months of use that each was applied to
    doubts: list[str]  # what is less than certain, in words
    time_zone: str
    usual_currency: str  # whose rows also hold the unpriced time; empty if that has rows of its own
    converted: list[str]  # the currencies that were turned into that one

    @property
    def overhead(self) -> list[Overhead]:
        return list(self.rules)

    def overhead_in_words(self) -> list[str]:
        if len(self.rules) == 1:
            return [RULES[rule] for rule in self.rules]
        return [f"For hours of {', '.join(months)}: {RULES[rule]}" for rule, months in self.rules.items()]


def build_report(
    connection: sql.Connection,
    calendar: Calendar,
    selection: Selection,
    by: Sequence[Dimension],
    overhead: Overhead = "platform",
    *,
    compare: bool = True,
    team: str | None = None,
    conversion: Conversion | None = None,
    top: int | None = None,
    read: Callable[..., Any] = Charges,
) -> Report:
    """With `team`, it has that team's part of the whole report.

    With `top`, the rows after so many of a currency may be left out. Reports in one transaction
    may share a `read` from `remembering`.
    """
    by = tuple(dict.fromkeys(each for wanted in by for each in (_WITHIN.get(wanted, wanted), wanted)))
    before = selection.before() if compare and DATES.isdisjoint(by) else None
    finest = (*by, Dimension.DAY) if conversion else by
    periods = [selection, before] if before else [selection]
    if is_large := not OF_ROLLUPS.keys() >= set(by) and is_bulk(connection, *periods):
        from sinks.ledger.bulk import rows as bulk
        from sinks.ledger.bulk.charges import BulkCharges

        # The doubts of one team need its cells.
        read, finest = BulkCharges, finest if team is None else (*finest, Dimension.TEAM)
    charges = read(connection, calendar, selection, finest, overhead)
    earlier = read(connection, calendar, before, finest, overhead) if before else None
    earlier_cells = earlier.booked if earlier else []
    # Unpriced time shares a row with priced time, as long as there is no doubt which.
    currencies = {cell.currency for cell in (*charges.booked, *earlier_cells)} - {""}
    usual = conversion.currency if conversion else min(currencies) if len(currencies) == 1 else ""
    layout, earlier = Layout(by, usual, team, conversion), earlier if earlier_cells else None
    found = bulk.tabulate(charges, earlier, layout, top) if is_large else tabulate(charges, earlier, layout)
    rules: dict[Overhead, list[Month]] = {}
    for month in charges.usage_months:
        rules.setdefault(charges.rule_of(month), []).append(month)
    if team is None:
        doubts = [*doubts_in_words(charges.booked), *notes_of(remarks_in(connection, calendar, selection))]
    else:
        doubts = list(doubts_in_words([cell for cell in charges if cell.shown(Dimension.TEAM) == team]))
    return Report(
        selection,
        by,
        *found,
        before if earlier_cells else None,
        charges.closes.get(selection.month or ""),
        rules,
        doubts,
        calendar.name,
        usual,
        sorted(currencies - {usual}) if conversion else [],
    )
