"""Freezes a month. From then on, whatever concerns it is booked in the open month."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import sqlalchemy as sql

from common.billing import Calendar, Month
from common.errors import FallowError
from common.times import Timestamp, format_time, parse_time
from schemas.events.ledger import Close, Doubt, LedgerClose, Overhead
from sinks.ledger.gaps import Span, in_words
from sinks.ledger.months import closed_months
from sinks.ledger.outbox import book_and_post, close_event
from sinks.ledger.savings import booked_savings
from sinks.ledger.selection import Selection, known_clusters
from sinks.ledger.store import Ledger
from sinks.ledger.tables import hours, postings, rollups
from sinks.ledger.verify import Verdict, month_totals, verify

DOUBTS = tuple(each.value for each in Doubt)
_SPANS_AT_ONCE = 1000  # to a message, which must stay well under Kafka's limit
_MOST_ACCEPTED = 100  # of each kind, for the same reason


@dataclass
class Request:
    month: Month
    by: str
    now_ms: int
    overhead: Overhead = "platform"
    accept: Collection[str] = ()  # of DOUBTS
    retired: Collection[str] = ()


class NotAccepted(FallowError):
    def __init__(self, month: Month, verdict: Verdict, kinds: list[str]) -> None:
        flags = " ".join(f"--accept {kind}" for kind in kinds)
        super().__init__(f"{month} stays open. Mend what is listed above, or close it as it is with {flags}.")
        self.verdict = verdict


def close_month(ledger: Ledger, request: Request, *, dry_run: bool = False) -> Close:
    month, calendar = request.month, ledger.calendar
    with ledger.reading() if dry_run else ledger.writing() as connection:
        closes, passed_ms = closed_months(connection), known_clusters(connection)
        _check_turn(connection, calendar, request, closes)
        retired = _check_passed(calendar, request, closes, passed_ms)
        verdict = verify(connection, calendar, Selection(month))
        if verdict.faults:
            raise FallowError(
                f"the ledger is damaged, so {month} cannot be closed: {verdict.faults[0]}. "
                "`fallow ledger verify` lists all faults, and `fallow ledger rebuild` makes a sound copy."
            )
        verdict.gaps += _after_retirement(calendar, month, retired)
        if kinds := [kind for kind in DOUBTS if getattr(verdict, kind) and kind not in request.accept]:
            raise NotAccepted(month, verdict, kinds)
        close = Close(
            month=month,
            time_zone=calendar.name,
            closed=format_time(request.now_ms),
            by=request.by,
            overhead=request.overhead,
            accepted=list(_accepted(verdict)),
            retired=retired,
            totals=month_totals(connection, calendar, month),
            tie_outs=verdict.tie_outs,
            savings=booked_savings(connection, calendar, month),
        )
        if dry_run:
            return close
        spans = _covered(connection, month)
        events = [event for cluster in passed_ms for event in _events(close, cluster, spans[cluster])]
        if refusals := book_and_post(connection, calendar, events):
            raise FallowError(f"cannot close {month}: {refusals.popitem()[1]}")
    return close


def _check_turn(
    connection: sql.Connection, calendar: Calendar, request: Request, closes: dict[Month, Close]
) -> None:
    month, last = request.month, max(closes, default="")
    if close := closes.get(month):
        raise FallowError(f"{month} is closed already: {close.by} closed it at {close.closed}.")
    if month < last:
        raise FallowError(f"{month} is closed already, since {last} is.")
    if request.now_ms < (end_ms := calendar.month_end_ms(month)):
        raise FallowError(f"{month} is not over. It ends at {format_time(end_ms)}.")
    billed = rollups.c.billing_month
    first = connection.scalar(sql.select(sql.func.min(billed)).where(billed > last))
    if first and first < month:
        raise FallowError(f"{first} is still open. Months are closed in order.")
    watched = sql.exists().where(
        hours.c.start_ms >= calendar.month_start_ms(month), hours.c.start_ms < end_ms
    )
    if first != month and not connection.scalar(sql.select(watched)):
        raise FallowError(f"the ledger has nothing for {month}.")


def _check_passed(
    calendar: Calendar, request: Request, closes: dict[Month, Close], passed_ms: dict[str, int]
) -> dict[str, Timestamp]:
    """Returns the clusters that are not waited for. One stays retired until it is heard from again."""
    if unknown := sorted(set(request.retired) - passed_ms.keys()):
        raise FallowError(f"the ledger has no cluster {unknown[0]}. It has: {', '.join(passed_ms)}.")
    end_ms, retired = calendar.month_end_ms(request.month), set(request.retired)
    for month, close in closes.items():
        retired.update(
            name for name in close.retired if passed_ms.get(name, 0) < calendar.month_end_ms(month)
        )
    behind = [name for name, time_ms in passed_ms.items() if time_ms < end_ms]
    if awaited := [name for name in behind if name not in retired]:
        places = ", ".join(
            f"{name} is at {format_time(passed_ms[name])}" for name in awaited if passed_ms[name]
        )
        raise FallowError(
            f"waiting for {', '.join(awaited)} to pass the end of {request.month}, {format_time(end_ms)}"
            f"{f' ({places})' if places else ''}. For a cluster that is gone for good, add --retired NAME."
        )
    return {name: format_time(passed_ms[name]) for name in behind}


def _after_retirement(calendar: Calendar, month: Month, retired: dict[str, Timestamp]) -> Iterator[str]:
    """Its nodes may have been paid for a while longer. That is said once, in the month in which it went."""
    for cluster, passed in retired.items():
        if calendar.month_start_ms(month) < (passed_ms := parse_time(passed)):
            yield f"{cluster} was not watched {in_words((passed_ms, calendar.month_end_ms(month)))}"


def _accepted(verdict: Verdict) -> Iterator[str]:
    for kind in DOUBTS:
        items = getattr(verdict, kind)
        yield from (f"{kind}: {item}" for item in items[:_MOST_ACCEPTED])
        if len(items) > _MOST_ACCEPTED:
            yield f"{kind}: and {len(items) - _MOST_ACCEPTED:,} more"


def _covered(connection: sql.Connection, month: Month) -> dict[str, dict[str, list[Span]]]:
    """By cluster and node."""
    spans: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    query = (
        sql.select(*postings.c["cluster", "node", "start_ms", "end_ms"])
        .where(postings.c.billing_month == month, postings.c.kind == "usage", ~postings.c.provisional)
        .order_by(postings.c.start_ms)
    )
    for cluster, node, start_ms, end_ms in connection.execute(query.execution_options(yield_per=10_000)):
        own = spans[cluster][node]
        own.append((own.pop()[0] if own and own[-1][1] == start_ms else start_ms, end_ms))
    return spans


def _events(close: Close, cluster: str, spans: dict[str, list[Span]]) -> Iterator[LedgerClose]:
    covered = [
        (node, format_time(start), format_time(end)) for node in sorted(spans) for start, end in spans[node]
    ]
    for part, start in enumerate(range(0, max(1, len(covered)), _SPANS_AT_ONCE)):
        yield close_event(close, cluster, part, covered[start : start + _SPANS_AT_ONCE])
