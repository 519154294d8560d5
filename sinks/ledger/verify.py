"""Proves that the ledger adds up, and lists what in it is less than certain."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec
import sqlalchemy as sql

from common.billing import Calendar, Month
from common.times import format_time
from schemas.events.invoices import TieOut
from schemas.events.ledger import Capacity, ClosedTotal
from sinks.ledger.amounts import Sums, instant_ms, money_text, seconds_text
from sinks.ledger.booking import keeps_known_time
from sinks.ledger.cells import Cell, read_cells, sum_entries
from sinks.ledger.dimensions import OF_ROLLUPS, Dimension
from sinks.ledger.gaps import Span, cluster_gaps, declared_gaps, in_words
from sinks.ledger.months import closed_months
from sinks.ledger.outbox import waiting
from sinks.ledger.selection import Selection, known_clusters
from sinks.ledger.tables import entries, postings, prices
from sinks.ledger.tie_outs import checked_tie_outs
from sinks.ledger.uncertainty import estimates_by_pool, unpriced_by_pool

_MOST_FAULTS = 1000
_AT_THE_SAME_COST = ("reattribute", "backfill")
_CAPACITY = msgspec.json.Decoder(list[Capacity])


@dataclass
class Verdict:
    """A fault means that the ledger is damaged. The other four lists can be accepted."""

    statements: int = 0
    corrections: int = 0
    unproved: int = 0  # statements from before the ledger kept what their nodes were
    faults: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    estimates: list[str] = field(default_factory=list)
    unpriced: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)
    tie_outs: list[TieOut] = field(default_factory=list)
    passed_ms: dict[str, int] = field(default_factory=dict)  # by cluster
    unpublished: dict[str, int] = field(default_factory=dict)  # messages, by cluster

    def fault(self, text: str) -> None:
        if len(self.faults) < _MOST_FAULTS:
            self.faults.append(text)


def verify(connection: sql.Connection, calendar: Calendar, selection: Selection) -> Verdict:
    def is_chosen(cluster: str) -> bool:
        return not selection.clusters or cluster in selection.clusters

    verdict = Verdict(
        passed_ms={name: ms for name, ms in known_clusters(connection).items() if is_chosen(name)},
        unpublished={name: count for name, count in waiting(connection).items() if is_chosen(name)},
    )
    holes = _check_postings(connection, selection, verdict)
    for head in _overdrawn(connection, selection):
        verdict.fault(f"{_place(head)}: a correction reverses time that is not booked")
    for cluster, passed_ms in verdict.passed_ms.items():
        gaps = sorted(cluster_gaps(connection, calendar, selection, cluster, passed_ms))
        declared = declared_gaps(connection, calendar, selection, cluster)
        verdict.gaps += [f"{cluster} {what} {in_words(span)}" for span, what in sorted([*gaps, *declared])]
        verdict.gaps += [
            f"{cluster}: node {node} is not booked {in_words(hole)}"
            for node, hole in sorted(holes[cluster])
            if not any(span[0] < hole[1] and hole[0] < span[1] for span, _ in gaps)
        ]

    cells = list(sum_entries(connection, selection, list(OF_ROLLUPS)))
    own, rolled_up = _summed(cells), _summed(read_cells(connection, calendar, selection, list(OF_ROLLUPS)))
    for day in sorted({key[0] for key in own.keys() | rolled_up.keys() if own[key] != rolled_up[key]}):
        verdict.fault(f"the rollups of {day} are not the sums of its entries")
    for month, close in closed_months(connection).items():
        now, then = month_totals(connection, calendar, month), close.totals
        for cluster in sorted({total.cluster for total in set(now) ^ set(then) if is_chosen(total.cluster)}):
            verdict.fault(f"{cluster}'s total for {month} is not the one that the month was closed with")
    verdict.estimates, verdict.unpriced = list(estimates_by_pool(cells)), list(unpriced_by_pool(cells))
    verdict.tie_outs, verdict.unexplained = checked_tie_outs(connection, calendar, selection)
    return verdict


def month_totals(connection: sql.Connection, calendar: Calendar, month: Month) -> list[ClosedTotal]:
    sums: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    for cell in read_cells(connection, calendar, Selection(month), [Dimension.CLUSTER]):
        if not cell.provisional:
            own = sums[cell.names[Dimension.CLUSTER], cell.currency]
            own[:] = own[0] + cell.microseconds, own[1] + cell.nanos
    return [
        ClosedTotal(cluster, currency or None, seconds_text(microseconds), money_text(nanos))
        for (cluster, currency), (microseconds, nanos) in sorted(sums.items())
    ]


def _check_postings(
    connection: sql.Connection, selection: Selection, verdict: Verdict
) -> dict[str, list[tuple[str, Span]]]:
    """Returns, by cluster, the times in which a machine was not booked between two in which it was."""
    holes = defaultdict(list)
    latest: dict[tuple[str, str], tuple[str, int]] = {}  # by cluster and node: its UID, and booked until
    for head, sums, estimated in _sums(connection, selection):
        if head.kind != "usage":
            verdict.corrections += 1
            is_repriced = not sums.microseconds and any(sums.nanos.values())
            if not keeps_known_time(sums.microseconds, estimated) or (
                is_repriced and head.kind in _AT_THE_SAME_COST
            ):
                verdict.fault(f"{_place(head)}: a correction by {head.kind} does not book what it reverses")
            continue
        verdict.statements += 1
        if head.capacity is None:
            verdict.unproved += 1
            continue
        try:
            due = Sums.of_capacity(capacity := _CAPACITY.decode(head.capacity))
        except ValueError as error:
            verdict.fault(f"{_place(head)}: its cards and prices cannot be read ({error})")
            continue
        if sums != due:
            verdict.fault(f"{_place(head)}: the entries have {_words(sums)}, but the node had {_words(due)}")
        for each in capacity:
            start_ms = instant_ms(each.start)
            uid, until_ms = latest.get((head.cluster, head.node), ("", 0))
            if start_ms < until_ms:
                verdict.fault(f"{_place(head)}: the time up to {format_time(until_ms)} is booked twice")
            elif uid == each.node_uid and until_ms < start_ms and head.usage_month == head.billing_month:
                holes[head.cluster].append((head.node, (until_ms, start_ms)))
            # Late statements lie scattered, so they say nothing of the time between them.
            is_late = selection.month and head.usage_month != head.billing_month
            latest[head.cluster, head.node] = "" if is_late else each.node_uid, instant_ms(each.end)
    return holes


def _sums(connection: sql.Connection, selection: Selection) -> Iterator[tuple[Any, Sums, int]]:
    """Oldest first, with the estimated microseconds. A posting whose entries are gone is there too."""
    head = postings.c[
        "key", "kind", "cluster", "node", "start_ms", "usage_month", "billing_month", "capacity"
    ]
    source = postings.outerjoin(entries, entries.c.posting == postings.c.key).outerjoin(
        prices, prices.c.key == entries.c.price
    )
    time = entries.c.gpu_microseconds
    amounts = map(sql.func.sum, (sql.case((entries.c.estimated, time)), time, entries.c.cost_nanos))
    query = (
        sql.select(*head, prices.c.currency, *amounts)
        .select_from(source)
        .where(*selection.where())
        .group_by(postings.c.start_ms, postings.c.key, prices.c.currency)
        .order_by(postings.c.start_ms, postings.c.key)
    )
    for _, group in groupby(
        connection.execute(query.execution_options(yield_per=10_000)), lambda row: row[0]
    ):
        rows = list(group)
        nanos = {row.currency: int(row[-1]) for row in rows if row[-1] is not None}
        yield (
            rows[0],
            Sums(sum(int(row[-2] or 0) for row in rows), nanos),
            sum(int(row[-3] or 0) for row in rows),
        )


def _overdrawn(connection: sql.Connection, selection: Selection) -> Iterable[Any]:
    """The hours in which somebody is left with less than no time, as when a statement has gone."""
    ends_ms = sql.func.min(postings.c.start_ms), sql.func.max(postings.c.start_ms)
    first_ms, last_ms = connection.execute(
        sql.select(*ends_ms).where(*selection.where(), postings.c.kind != "usage")
    ).one()
    if first_ms is None:
        return []
    place = postings.c["cluster", "node", "start_ms"]
    return connection.execute(
        sql.select(*place)
        .distinct()
        .join(entries, entries.c.posting == postings.c.key)
        .where(
            *Selection(clusters=selection.clusters).where(), postings.c.start_ms.between(first_ms, last_ms)
        )
        .group_by(*place, *entries.c["machine", "tenant", "price", "state", "estimated"])
        .having(sql.func.sum(entries.c.gpu_microseconds) < 0)
        .order_by(*place)
    )


def _summed(cells: Iterable[Cell]) -> dict[tuple[Any, ...], tuple[int, int]]:
    sums: dict[tuple[Any, ...], tuple[int, int]] = defaultdict(lambda: (0, 0))
    for names, *marks, microseconds, nanos in cells:
        key = names[Dimension.DAY], *names.values(), *marks
        sums[key] = sums[key][0] + microseconds, sums[key][1] + nanos
    return sums


def _place(head: Any) -> str:
    return f"{head.cluster}: node {head.node} at {format_time(head.start_ms)}"


def _words(sums: Sums) -> str:
    costs = (f" and {money_text(nanos)} {currency}" for currency, nanos in sorted(sums.nanos.items()))
    return f"{seconds_text(sums.microseconds)} GPU-seconds{''.join(costs)}"
