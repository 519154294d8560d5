"""The lines of each team's statement: its workloads, then its share of the GPUs that no pod held."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import sqlalchemy as sql

from schemas.events.ledger import HELD_STATES
from sinks.ledger.amounts import NANOS
from sinks.ledger.dimensions import OF_ENTRIES, OVERHEAD_STATES, PLATFORM, UNATTRIBUTED, Dimension
from sinks.ledger.report import Report
from sinks.ledger.rows import Figures
from sinks.ledger.selection import LINES
from sinks.ledger.tables import entries, postings, prices, tenants

_BATCH_ROWS = 5000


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
    """Dearest first. A report would hold them all in memory, and a month can have a million."""
    state, cost, time = entries.c["state", "cost_nanos", "gpu_microseconds"]
    is_borne = state.in_(HELD_STATES) | (tenants.c.team != "") | (tenants.c.cost_centre != "")
    nameless = sql.case((is_borne, UNATTRIBUTED), else_=PLATFORM)
    keys = (
        sql.func.coalesce(sql.func.nullif(tenants.c.team, ""), nameless),
        sql.func.coalesce(prices.c.currency, report.usual_currency),
        sql.func.coalesce(sql.func.nullif(tenants.c.cost_centre, ""), nameless),
        postings.c.cluster,
        tenants.c.namespace,
        sql.func.coalesce(sql.func.nullif(tenants.c.workload, ""), "Pod/" + tenants.c.pod),
    )
    times = {
        "microseconds": time,
        "unmeasured_microseconds": sql.case((state == "unmeasured", time)),
        "unpriced_microseconds": sql.case((cost.is_(None), time)),
    }
    costs = {
        "nanos": cost,
        "idle_nanos": sql.case((state == "idle", cost)),
        "unmeasured_nanos": sql.case((state == "unmeasured", cost)),
        "list_price_nanos": sql.case((prices.c.list_price, cost)),
        "adjusted_nanos": sql.case((OF_ENTRIES[Dimension.KIND] != "usage", cost)),
    }
    # Whole units and nanos are summed apart, so that neither outgrows 64 bits.
    amounts = *times.values(), *(part for each in costs.values() for part in _parts(each))
    labels = [_bytewise(connection, key).label(f"key_{at}") for at, key in enumerate(keys)]
    query = (
        sql.select(*labels, *(sql.func.coalesce(sql.func.sum(each), 0) for each in amounts))
        .select_from(LINES)
        .where(*report.selection.where(), state.not_in(OVERHEAD_STATES), *[keys[0] == only] * bool(only))
        .group_by(*(sql.text(str(at + 1)) for at in range(len(keys))))
        .order_by(*labels[:3], sql.func.coalesce(sql.func.sum(cost // 1000), 0).desc(), *labels[3:])
    )
    with connection.execute(query, execution_options={"yield_per": _BATCH_ROWS}) as result:
        for row in result:
            sums = list(map(int, row[len(keys) :]))
            parts = sums[len(times) :]
            nanos = (units * NANOS + rest for units, rest in zip(parts[::2], parts[1::2], strict=True))
            figures = Figures(**dict(zip([*times, *costs], [*sums[: len(times)], *nanos], strict=True)))
            if figures != Figures():  # else an adjustment has taken it all back
                yield Item(row[0], row[1], row[2], row[3 : len(keys)], figures)


def _bytewise(connection: sql.Connection, text: sql.ColumnElement[str]) -> sql.ColumnElement[str]:
    """As Python sorts, whatever the database's locale."""
    return text.collate("C" if connection.dialect.name == "postgresql" else "BINARY")


def _parts(nanos: Any) -> tuple[Any, Any]:
    return nanos // NANOS, nanos % NANOS
