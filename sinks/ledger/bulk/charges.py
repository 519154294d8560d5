"""Who bears what in a large part of the ledger."""

from collections.abc import Iterator, Sequence

import polars as pl
import sqlalchemy as sql

from common.billing import Calendar, Month
from schemas.events.ledger import HELD_STATES, Overhead
from sinks.ledger.bulk.shares import split_shares
from sinks.ledger.bulk.sums import AMOUNTS, MARKS, narrowed, read_sums, to_cells
from sinks.ledger.cells import Cell
from sinks.ledger.charges import Charges, is_spread
from sinks.ledger.dimensions import Dimension
from sinks.ledger.overhead import GRAIN
from sinks.ledger.selection import Selection

_PAYERS = {Dimension.TEAM, Dimension.COST_CENTRE}
_ONLY_FOR_OVERHEAD = {Dimension.NODE_POOL, *_PAYERS}
_IS_HELD = pl.col("state").is_in(HELD_STATES)


class BulkCharges(Charges):
    """Its cells are no finer than overhead needs, and do not tell the held states apart. `sums` has all."""

    def __init__(
        self,
        connection: sql.Connection,
        calendar: Calendar,
        selection: Selection,
        by: Sequence[Dimension],
        overhead: Overhead,
    ) -> None:
        # Overhead moves only between holders, so a report that names none needs neither it nor them.
        self._spreads = any(each.is_of_holder for each in by) and is_spread(connection, selection, overhead)
        # Each needs the other: a cost centre for its cents, and a cell with no team for its name.
        asked = set(by) if _PAYERS.isdisjoint(by) else {*by, *_PAYERS}
        self._unread = set() if self._spreads else _ONLY_FOR_OVERHEAD - asked
        super().__init__(connection, calendar, selection, by, overhead)

    def sums(self) -> pl.DataFrame:
        sums = self._sums.with_columns(is_share=False)
        if not (cells := list(self.transfers())):
            return sums
        sums = sums.select(*(each.field for each in self._by), *MARKS, *AMOUNTS, "is_share", "has_payer")
        rows = [
            (*(cell.names.get(each, "") for each in self._by), *cell[1:], cell.has_payer) for cell in cells
        ]
        moved = pl.DataFrame(rows, sums.schema | dict.fromkeys(AMOUNTS, pl.Int128), orient="row")
        is_coarse = pl.col("is_share") & pl.col("usage_month").is_in(self._plain_months)
        levels = [
            each.field for each in Dimension if each in self._by and each.is_of_holder and each not in GRAIN
        ]
        split = split_shares(moved.filter(is_coarse), sums.lazy().filter(_IS_HELD), levels)
        moved = narrowed(pl.concat([moved.filter(~is_coarse), split]))
        return narrowed(pl.concat([sums, moved], how="vertical_relaxed"))

    def transfers(self) -> Iterator[Cell]:
        return super().transfers() if self._spreads else iter(())

    def _read(self, selection: Selection) -> list[Cell]:
        by = [each for each in self._by if each not in self._unread]
        sums = read_sums(self._connection, selection, by)
        months = sums["usage_month"].unique().to_list()
        spread = [each for each in months if self._spreads and self.rule_of(each) != "platform"]
        if selection is self._selection:
            self._sums, self._plain_months = sums, [each for each in spread if self._is_plain(sums, each)]
            spread = [each for each in spread if each not in self._plain_months]
        coarse = [each for each in GRAIN if each in by]
        if not spread:
            return to_cells(sums, coarse)
        is_fine = pl.col("usage_month").is_in(spread)
        state = pl.when(_IS_HELD).then(pl.lit("busy", pl.Categorical)).otherwise("state")
        return to_cells(sums.filter(~is_fine), coarse) + to_cells(
            sums.filter(is_fine).with_columns(state=state), by
        )

    def _is_plain(self, sums: pl.DataFrame, month: Month) -> bool:
        """Whether its shares can be split in polars: each lot is one cell, and has one set of users."""
        own = sums.lazy().filter(usage_month=month).select("month", *AMOUNTS).collect()
        microseconds, nanos = (own[name].abs().sum() for name in AMOUNTS)
        return (
            all(each.is_of_holder or each in GRAIN for each in self._by)
            and bool(self._selection.month or self._covers(self._selection.used_in(month, self._calendar)))
            and (own["month"] == month).all()
            and int(microseconds) * int(max(microseconds, nanos)) < 2**126
        )
