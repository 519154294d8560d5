"""Who bears what in a large part of the ledger."""

from collections.abc import Iterator, Sequence

import polars as pl
import sqlalchemy as sql

from common.billing import Calendar
from schemas.events.ledger import HELD_STATES, Overhead
from sinks.ledger.bulk.sums import AMOUNTS, MARKS, read_sums, to_cells
from sinks.ledger.cells import Cell
from sinks.ledger.charges import Charges
from sinks.ledger.dimensions import Dimension
from sinks.ledger.overhead import GRAIN
from sinks.ledger.selection import Selection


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
        self._names_holders = any(each.is_of_holder for each in by)
        super().__init__(connection, calendar, selection, by, overhead)

    def sums(self) -> pl.DataFrame:
        sums = self._sums.with_columns(is_share=False)
        if not (moved := [(*map(each.names.get, self._by), *each[1:]) for each in self.transfers()]):
            return sums
        columns = *(each.field for each in self._by), *MARKS, *AMOUNTS, "is_share"
        sums = sums.select(columns)
        return pl.concat([sums, pl.DataFrame(moved, sums.schema, orient="row")])

    def transfers(self) -> Iterator[Cell]:
        return super().transfers() if self._names_holders else iter(())

    def _read(self, selection: Selection) -> list[Cell]:
        by = [each for each in self._by if self._names_holders or not each.is_of_holder]
        sums = read_sums(self._connection, selection, by)
        if selection is self._selection:
            self._sums = sums
        if not self._names_holders or all(
            self.rule_of(each) == "platform" for each in sums["usage_month"].unique()
        ):
            return to_cells(sums, [each for each in GRAIN if each in by])
        is_held = pl.col("state").is_in(HELD_STATES)
        return to_cells(
            sums.with_columns(state=pl.when(is_held).then(pl.lit("busy", pl.Categorical)).otherwise("state")),
            by,
        )
