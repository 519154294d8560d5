"""The lines of each team's statement: its workloads, then its share of the GPUs that no pod held."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import polars as pl
import sqlalchemy as sql

from sinks.ledger.bulk.frames import overlapped
from sinks.ledger.bulk.rows import part_of, shown
from sinks.ledger.bulk.sums import AMOUNTS, PageRead, queries_for, read_pages, summed
from sinks.ledger.dimensions import OVERHEAD_STATES, Dimension
from sinks.ledger.report import Report
from sinks.ledger.rows import Figures
from sinks.ledger.tables import tenants

_KEY = "team", "currency", "cost_centre", "cluster", "namespace", "workload"
_FIGURES = (
    *AMOUNTS,
    *("unmeasured_microseconds", "unpriced_microseconds"),
    *("idle_nanos", "unmeasured_nanos", "list_price_nanos", "adjusted_nanos"),
)
_WORKLOAD = sql.func.coalesce(sql.func.nullif(tenants.c.workload, ""), "Pod/" + tenants.c.pod, type_=sql.Text)
_QUERIES = queries_for(
    [Dimension.TEAM, Dimension.COST_CENTRE, Dimension.CLUSTER, Dimension.NAMESPACE, Dimension.KIND],
    _WORKLOAD.label("workload"),
)


class ReportBy(Protocol):
    """Of one period, by one overhead rule."""

    def __call__(self, by: Sequence[Dimension], *, team: str | None = None) -> Report: ...


class Item(NamedTuple):
    team: str
    currency: str
    cost_centre: str
    names: tuple[str, ...]  # cluster, namespace and what it is
    figures: Figures


def read_items(
    connection: sql.Connection, report: Report, report_by: ReportBy, team: str | None
) -> Iterator[Item]:
    """By team, currency and cost centre. They add up to the rows of `report`, which is by team."""
    unheld = sorted(_unheld(report_by, team), key=_whose)
    return heapq.merge(_workloads(connection, report, team), unheld, key=_whose)


def _whose(item: Item) -> tuple[str, str, str]:
    return item.team, item.currency, item.cost_centre


def _unheld(report_by: ReportBy, only: str | None) -> Iterator[Item]:
    by = Dimension.TEAM, Dimension.COST_CENTRE, Dimension.CLUSTER, Dimension.NODE_POOL, Dimension.STATE
    split = report_by(by, team=only)
    for row in (*split.rows, *split.emptied):
        team, cost_centre, cluster, pool, state = row.names
        if state in OVERHEAD_STATES and row.figures != Figures():
            what = f"{state.capitalize()} GPUs" + (f" in pool {pool}" if pool else "")
            yield Item(team, row.currency, cost_centre, (cluster, "", what), row.figures)


def _workloads(connection: sql.Connection, report: Report, only: str | None) -> Iterator[Item]:
    """Dearest first. They stay in a frame until they are written, since a month can have a million."""

    def by_workload(page: PageRead) -> pl.DataFrame:
        lines, shared = page
        # The order decides which line gets a spare cent, and so must stay that of closed months' statements.
        micros = pl.col("nanos").abs() // 1000 * pl.col("nanos").sign()
        sums = summed(lines.with_columns(micros=micros), shared, "micros")
        payers = (shown(each, sums.schema[each.field]) for each in (Dimension.TEAM, Dimension.COST_CENTRE))
        usual = pl.col("currency").cast(pl.String).replace("", report.usual_currency)
        return (
            sums.lazy()
            .filter(~pl.col("state").is_in(OVERHEAD_STATES))
            .with_columns(is_share=False)
            .with_columns(*payers, usual, *map(part_of, _FIGURES[2:]))
            .filter(pl.col("team") == only if only else True)
            .group_by(_KEY)
            .agg(pl.col(*_FIGURES, "micros").sum())
            .cast({pl.Categorical: pl.String, pl.Int64: pl.Int128})
            .collect()
        )

    pages = overlapped(by_workload, read_pages(connection, report.selection, _QUERIES))
    items = pl.concat(pages).lazy().group_by(_KEY).sum().collect()
    items = items.filter(pl.any_horizontal(pl.col(_FIGURES) != 0))  # else an adjustment has taken it all back
    for row in items.sort(*_KEY[:3], 0 - pl.col("micros"), *_KEY[3:]).select(*_KEY, *_FIGURES).iter_rows():
        figures = Figures(**dict(zip(_FIGURES, row[len(_KEY) :], strict=True)))
        yield Item(row[0], row[1], row[2], row[3 : len(_KEY)], figures)
