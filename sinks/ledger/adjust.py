"""Corrects the ledger by appending: an hour's wrong entries are reversed, and the right ones booked.

A command says what each hour should be, so running it again books nothing, and one that was cut short
is finished by running it again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql
from msgspec.structs import astuple, replace

from schemas.apportion import split
from schemas.billing import Calendar, Month
from schemas.errors import FallowError
from schemas.ids import derive_id
from schemas.ledger import Adjustment, Capacity, Correction, Entry
from schemas.ledger_events import LedgerCorrection
from schemas.prices import Price
from schemas.times import format_time
from sinks.ledger.amounts import Sums, microseconds_of, money_text, nanos_of, seconds_text
from sinks.ledger.months import Months
from sinks.ledger.outbox import book_and_post
from sinks.ledger.postings import described_by
from sinks.ledger.selection import LINES, Selection
from sinks.ledger.store import Ledger
from sinks.ledger.tables import adjustments, entries, machines, postings, prices, tenants

_HOURS_AT_ONCE = 500  # to a transaction, so that the ledger role never waits long
_DESCRIPTION = [
    *(table.c[name] for table in (machines, tenants, prices) for name in described_by(table)),
    entries.c.state,
    entries.c.estimated,
]
_FIELDS = [str(column.name) for column in _DESCRIPTION]
_description_of = attrgetter(*_FIELDS)


@dataclass
class Stated:
    """A final statement, with its entries as its corrections have left them. They have no ids."""

    id: str
    cluster: str
    node: str
    start_ms: int
    end_ms: int
    usage_month: Month
    billing_month: Month
    capacity: list[Capacity]  # as it was first stated; empty if that was before the ledger kept it
    entries: list[Entry]
    corrections: int


class Rate(NamedTuple):
    """What a part of one machine's hour should cost."""

    node_uid: str
    price: Price | None
    weight: int  # that part's size, beside the machine's other rates
    nanos: int | None


@dataclass
class Change:
    """What an adjustment has booked, or would book."""

    looked_at: int = 0
    corrected: int = 0
    microseconds: int = 0
    reversed_nanos: Counter[str] = field(default_factory=Counter)  # by currency
    booked_nanos: Counter[str] = field(default_factory=Counter)
    landed: Counter[tuple[Month, Month]] = field(
        default_factory=Counter
    )  # node-hours, by usage and billing month


Restate = Callable[[Stated], list[Entry] | None]


def adjust(
    ledger: Ledger, selection: Selection, adjustment: Adjustment, restate: Restate, *, dry_run: bool = False
) -> Change:
    """`restate` gives all the entries that an hour should have, or None. A month means the hours in it."""
    change, after = Change(), (0, 0)
    while True:
        with ledger.reading() if dry_run else ledger.writing() as connection:
            page, after = _page(connection, ledger.calendar, selection, after)
            if not page:
                return change
            months, events = Months(connection), []
            for hour in page:
                change.looked_at += 1
                wanted = restate(hour)
                month = months.open_from(hour.billing_month)
                if wanted is not None and (correction := _correction(hour, wanted, adjustment, month)):
                    _count(change, correction, hour.usage_month, month)
                    events.append(_event(correction))
            if events and not dry_run and (refusals := book_and_post(connection, ledger.calendar, events)):
                index, why = refusals.popitem()
                raise FallowError(
                    f"cannot correct {events[index].subject} at {events[index].data.period_start}: {why}"
                )


def stated_hours(connection: sql.Connection, calendar: Calendar, selection: Selection) -> Iterator[Stated]:
    """Oldest first. A month means the hours in it."""
    page, after = _page(connection, calendar, selection, (0, 0))
    while page:
        yield from page
        page, after = _page(connection, calendar, selection, after)


def adjustments_made(connection: sql.Connection) -> list[Adjustment]:
    rows = connection.execute(adjustments.select().order_by(adjustments.c.made_ms))
    return [Adjustment(row.id, row.kind, format_time(row.made_ms), row.made_by, row.reason) for row in rows]


def at_rates(old: Sequence[Entry], rates: Sequence[Rate]) -> list[Entry]:
    """The ledger does not know when in the hour a pod ran, so each gets its share of each rate.

    The entries of a machine that has no rate stay as they are.
    """
    machine_uids = {rate.node_uid for rate in rates}
    new = [entry for entry in old if entry.node_uid not in machine_uids]
    for uid in sorted(machine_uids):
        own = [rate for rate in rates if rate.node_uid == uid]
        holders = _merged(
            [_priced(entry, None, microseconds_of(entry), None) for entry in old if entry.node_uid == uid]
        )
        times = [split(microseconds_of(holder), [rate.weight for rate in own]) for holder in holders]
        for rate, parts in zip(own, zip(*times, strict=True), strict=True):
            costs = [None] * len(parts) if rate.nanos is None else split(rate.nanos, parts)
            new += [
                _priced(holder, rate.price, microseconds, nanos)
                for holder, microseconds, nanos in zip(holders, parts, costs, strict=True)
            ]
    return new


def _priced(entry: Entry, price: Price | None, microseconds: int, nanos: int | None) -> Entry:
    return replace(
        entry,
        gpu_seconds=seconds_text(microseconds),
        cost=None if nanos is None else money_text(nanos),
        currency=price and price.currency,
        node_hour_price=price and price.node_hour,
        price_source=price and price.source,
        price_name=price and price.name,
        purchase=price and price.purchase,
        list_price=bool(price and price.list_price),
    )


class _Net:
    """Adds up entries that have the same description."""

    def __init__(self) -> None:
        self._sums: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, description: tuple[Any, ...], microseconds: int, nanos: int | None) -> None:
        sums = self._sums[description]
        sums[0] += microseconds
        sums[1] += nanos or 0

    def entries(self) -> list[Entry]:
        """In an order that does not depend on the database."""
        found = []
        for description, (microseconds, nanos) in sorted(self._sums.items(), key=lambda item: repr(item[0])):
            fields = dict(zip(_FIELDS, description, strict=True))
            cost = money_text(nanos) if fields["currency"] else None
            if microseconds or nanos:
                found.append(Entry(id="", gpu_seconds=seconds_text(microseconds), cost=cost, **fields))
        return found


def _merged(lines: Sequence[Entry]) -> list[Entry]:
    net = _Net()
    for entry in lines:
        net.add(_description_of(entry), microseconds_of(entry), nanos_of(entry))
    return net.entries()


def _page(
    connection: sql.Connection, calendar: Calendar, selection: Selection, after: tuple[int, int]
) -> tuple[list[Stated], tuple[int, int]]:
    """The next statements, and the place to go on from."""
    start_ms, end_ms = selection.hours_ms(calendar)
    hours = Selection(None, None, end_ms, selection.clusters)
    heads = connection.execute(
        postings.select()
        .where(*hours.where(), postings.c.start_ms >= max(after[0], start_ms or 0))
        .where(sql.tuple_(postings.c.start_ms, postings.c.key) > after)
        .where(postings.c.kind == "usage", ~postings.c.provisional)
        .order_by(postings.c.start_ms, postings.c.key)
        .limit(_HOURS_AT_ONCE)
    ).all()
    if not heads:
        return [], after
    nets: dict[str, _Net] = defaultdict(_Net)
    posted: dict[str, set[int]] = defaultdict(set)
    amounts = entries.c.gpu_microseconds, entries.c.cost_nanos
    lines = (
        sql.select(postings.c.statement_id, postings.c.key, *amounts, *_DESCRIPTION)
        .select_from(LINES)
        .where(postings.c.start_ms.between(heads[0].start_ms, heads[-1].start_ms))
        .where(postings.c.statement_id.in_([head.id for head in heads]))
    )
    for statement_id, key, microseconds, nanos, *description in connection.execute(lines):
        nets[statement_id].add(tuple(description), microseconds, nanos)
        posted[statement_id].add(key)
    page = [
        Stated(
            *(
                head.id,
                head.cluster,
                head.node,
                head.start_ms,
                head.end_ms,
                head.usage_month,
                head.billing_month,
            ),
            capacity=msgspec.json.decode(head.capacity or "[]", type=list[Capacity]),
            entries=nets[head.id].entries(),
            corrections=len(posted[head.id]) - 1,
        )
        for head in heads
    ]
    return page, (heads[-1].start_ms, heads[-1].key)


def _correction(hour: Stated, wanted: list[Entry], adjustment: Adjustment, month: Month) -> Correction | None:
    old, new = ({astuple(entry): entry for entry in each} for each in (hour.entries, _merged(wanted)))
    reverses = [entry for key, entry in old.items() if key not in new]
    books = [entry for key, entry in new.items() if key not in old]
    if not (reverses or books):
        return None
    own_id = derive_id(hour.id, hour.corrections, reverses, books)
    period_start = format_time(hour.start_ms)
    return Correction(
        summary=f"{hour.node}'s hour from {period_start} was corrected by {adjustment.kind}.",
        id=own_id,
        adjustment=adjustment,
        statement_id=hour.id,
        cluster=hour.cluster,
        node=hour.node,
        period_start=period_start,
        period_end=format_time(hour.end_ms),
        billing_month=None if month == hour.usage_month else month,
        reverses=[
            replace(entry, id=derive_id(own_id, "reverses", index)) for index, entry in enumerate(reverses)
        ],
        books=[replace(entry, id=derive_id(own_id, "books", index)) for index, entry in enumerate(books)],
    )


def _event(correction: Correction) -> LedgerCorrection:
    return LedgerCorrection(
        id=correction.id,
        source=f"/fallow/{correction.cluster}",
        subject=correction.node,
        time=correction.adjustment.made,
        data=correction,
    )


def _count(change: Change, correction: Correction, usage_month: Month, billing_month: Month) -> None:
    booked = Sums.of_entries(correction.books)
    change.corrected += 1
    change.microseconds += booked.microseconds
    change.reversed_nanos.update(Sums.of_entries(correction.reverses).nanos)
    change.booked_nanos.update(booked.nanos)
    change.landed[usage_month, billing_month] += 1
