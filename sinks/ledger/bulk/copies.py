"""Checks that the rollups and the packs, which reports read, say what the entries say."""

import polars as pl
import sqlalchemy as sql

from common.billing import Calendar
from common.times import HOUR_MS
from sinks.ledger.amounts import NANOS
from sinks.ledger.bulk.arrays import read_frame
from sinks.ledger.bulk.frames import STATUS_NAMES, places
from sinks.ledger.bulk.page import HEAD, Page
from sinks.ledger.bulk.sums import AMOUNTS, MARKS, regrouped, summed
from sinks.ledger.packs import COLUMNS
from sinks.ledger.selection import Selection
from sinks.ledger.tables import rollups

_KEY = [column.name for column in rollups.primary_key]


class Copies:
    """Takes the selection's entries a page at a time."""

    def __init__(self) -> None:
        self._sums: list[pl.DataFrame] = []
        self.days_of_wrong_packs: set[str] = set()

    def add(self, page: Page) -> None:
        states = STATUS_NAMES["state"].unique(maintain_order=True)
        # A state that there is not has no place, and so its entry is in neither copy.
        state = pl.col("state").cast(pl.Enum(states), strict=False).to_physical().cast(pl.Int64)
        lines = page.lines.with_columns(pl.col("nanos").fill_null(0), status=2 * state + pl.col("estimated"))
        described = {"posting": page.heads.select("key", *HEAD), "status": STATUS_NAMES}
        self._sums.append(summed(lines, page.shared | described).cast(dict.fromkeys(AMOUNTS, pl.Int128)))
        self._compare_packs(page, lines)

    def sums(self) -> pl.DataFrame:
        """Of the entries, with the columns of the rollups' key."""
        self._sums = [regrouped(pl.concat(self._sums), (name for name in _KEY if name not in MARKS))]
        return self._sums[0]

    def days_of_wrong_rollups(
        self, connection: sql.Connection, calendar: Calendar, selection: Selection
    ) -> set[str]:
        """A part of a day has no rollups of its own."""
        first, end = selection.whole_days(calendar)
        day = pl.col("usage_day").cast(pl.String)
        own = self.sums().filter(day >= str(first or ""), day < str(end) if end else True)
        query = sql.select(
            *rollups.c[tuple(_KEY)], *rollups.c["gpu_microseconds", "cost_units", "cost_nanos"]
        )
        kept = read_frame(connection, query.where(*selection.rolled_up(first, end))).select(
            *(pl.col(name).cast(own.schema[name]) for name in _KEY),
            microseconds=0 - pl.col("gpu_microseconds").cast(pl.Int128),
            nanos=0 - (pl.col("cost_units").cast(pl.Int128) * NANOS + pl.col("cost_nanos")),
        )
        left = pl.concat([own.select(kept.columns), kept]).lazy().group_by(_KEY).agg(pl.sum(*AMOUNTS))
        return set(left.filter(pl.any_horizontal(pl.col(AMOUNTS) != 0)).collect()["usage_day"])

    def _compare_packs(self, page: Page, lines: pl.DataFrame) -> None:
        heads, own, packed = page.heads, page.packs, page.packed
        hours = heads.select("key", *HEAD, pl.col("start_ms") - pl.col("start_ms") % HOUR_MS)
        both = (
            pl.concat([hours, own])
            .with_row_index("head")
            .select(pl.first("head").over(*HEAD, "start_ms"), "usage_day")
        )
        sides = [
            lines.select(*COLUMNS, both["head"].gather(places(lines["posting"], hours))),
            packed.select(*COLUMNS, both["head"].gather(places(packed["pack"], own) + len(hours))),
        ]
        # Within a posting both are in the order of booking, as a rule.
        booked, copied = (
            each if each["posting"].is_sorted() else each.sort("posting", maintain_order=True)
            for each in sides
        )
        if not booked.equals(copied):
            signed = pl.concat([booked.with_columns(count=1), copied.with_columns(count=-1)])
            left = signed.group_by(booked.columns).agg(pl.sum("count")).filter(pl.col("count") != 0)
            self.days_of_wrong_packs.update(both["usage_day"].gather(left["head"]))
