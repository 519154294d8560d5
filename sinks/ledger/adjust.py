"""Corrects the ledger by appending: an hour's wrong entries are reversed, and the right ones booked.

A command says what each hour should be, so running it again books nothing, and one that was cut short
is finished by running it again.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import sqlalchemy as sql
from msgspec.structs import astuple, replace

from common.billing import Calendar, Month
from common.errors import FallowError
from common.ids import derive_id
from common.times import Timestamp, format_time
from schemas.events.cloudevents import event_source
from schemas.events.ledger import Adjustment, Correction, Entry, LedgerCorrection
from sinks.ledger.amounts import Sums
from sinks.ledger.months import Months
from sinks.ledger.outbox import book_and_post
from sinks.ledger.packs import is_bulk
from sinks.ledger.selection import Selection
from sinks.ledger.stated import (
    Final,
    Outline,
    Stated,
    count_hours,
    hour_pages,
    in_batches,
    netted,
    read_finals,
    read_hours,
)
from sinks.ledger.store import Ledger
from sinks.ledger.tables import adjustments, postings


@dataclass
class Change:
    """What an adjustment has booked, or would book."""

    looked_at: int = 0
    corrected: int = 0
    charges: int = 0
    is_stored: bool = False  # a bill, or a tie-out
    microseconds: int = 0
    removed_microseconds: int = 0  # of nodes that had left
    reversed_nanos: Counter[str] = field(default_factory=Counter)  # by currency
    booked_nanos: Counter[str] = field(default_factory=Counter)
    landed: Counter[tuple[Month, Month]] = field(
        default_factory=Counter
    )  # corrections, by usage and billing month

    @property
    def is_any(self) -> bool:
        return bool(self.corrected or self.charges or self.is_stored)


Restate = Callable[[Stated], list[Entry] | None]
Advance = Callable[[float], None]  # takes the further share of all the hours that is under way


@runtime_checkable
class Skims(Protocol):
    """A `Restate` that can tell most hours that are right by their outlines."""

    def settles(self, hour: Outline) -> bool:
        """True only if the hour is right. It has then done all that it would with the hour in full."""


def adjust(
    ledger: Ledger,
    selection: Selection,
    adjustment: Adjustment,
    restate: Restate,
    *,
    dry_run: bool = False,
    change: Change | None = None,
    check: Callable[[sql.Connection], None] = lambda _: None,
    advance: Advance | None = None,
) -> Change:
    """`restate` gives all the entries that an hour should have, or None. A month means the hours in it.

    What is booked is added to `change`, if there is one. `check` opens each transaction, and may raise.
    """
    change, calendar = change or Change(), ledger.calendar
    with ledger.reading() as connection:
        pages = hour_pages(connection, calendar, selection)
        total = count_hours(connection, calendar, selection) if advance else 0

    def count(hours: int) -> None:
        change.looked_at += hours
        if advance and hours:
            advance(hours / max(total, hours))

    for page in pages:
        with ledger.reading() as connection:
            check(connection)
            finals = read_finals(connection, page)
            left = (
                unsettled(connection, page, finals, restate.settles) if isinstance(restate, Skims) else finals
            )
        count(len(finals) - len(left))
        for batch in in_batches(left):
            with ledger.reading() if dry_run else ledger.writing() as connection:
                check(connection)
                count(len(batch))
                wanted = [(hour, restate(hour)) for hour in read_hours(connection, batch)]
                correct(connection, calendar, wanted, adjustment, change, dry_run=dry_run)
    return change


def unsettled(
    connection: sql.Connection, page: Selection, finals: list[Final], settles: Callable[[Outline], bool]
) -> list[Final]:
    """Those of a page's hours that must be read in full. On a small page that is quicker for all."""
    if not (finals and is_bulk(connection, page)):
        return finals
    from sinks.ledger.bulk.outlines import read_outlines  # which loads polars

    outlines = read_outlines(connection, page, finals)
    return [final for final, outline in zip(finals, outlines, strict=True) if not settles(outline)]


def correct(
    connection: sql.Connection,
    calendar: Calendar,
    wanted: Sequence[tuple[Stated, list[Entry] | None]],
    adjustment: Adjustment,
    change: Change,
    *,
    dry_run: bool,
) -> None:
    """Gives hours, or charges, the entries that they should have."""
    months, events = Months(connection), []
    for hour, entries in wanted:
        month = months.open_from(hour.billing_month)
        if entries is not None and (correction := _correction(hour, entries, adjustment, month)):
            _count(change, correction, hour.usage_month, month)
            events.append(_event(correction))
    if events and not dry_run and (refusals := book_and_post(connection, calendar, events)):
        index, why = refusals.popitem()
        raise FallowError(
            f"cannot correct {events[index].subject} at {events[index].data.period_start}: {why}"
        )


def short_id(adjustment_id: str) -> str:
    return adjustment_id[:8]


class Made(Adjustment, frozen=True, kw_only=True):
    """An adjustment, with the hours that it corrected. One that only stored a bill has no period."""

    node_hours: int
    charges: int
    period_start: Timestamp | None
    period_end: Timestamp | None


def adjustments_made(connection: sql.Connection) -> list[Made]:
    own = postings.c.adjustment_id
    reach = (
        sql.select(
            own,
            sql.func.count(sql.func.nullif(postings.c.node, "")).label("node_hours"),
            sql.func.count().label("postings"),
            sql.func.min(postings.c.start_ms).label("start_ms"),
            sql.func.max(postings.c.end_ms).label("end_ms"),
        )
        .where(own.is_not(None))
        .group_by(own)
        .subquery()
    )
    query = sql.select(adjustments, reach).outerjoin(reach, reach.c.adjustment_id == adjustments.c.id)
    return [
        Made(
            row.id,
            row.kind,
            format_time(row.made_ms),
            row.made_by,
            row.reason,
            row.undoes,
            row.follows_bills,
            node_hours=row.node_hours or 0,
            charges=(row.postings or 0) - (row.node_hours or 0),
            period_start=row.start_ms and format_time(row.start_ms),
            period_end=row.end_ms and format_time(row.end_ms),
        )
        for row in connection.execute(query.order_by(adjustments.c.made_ms))
    ]


def _correction(hour: Stated, wanted: list[Entry], adjustment: Adjustment, month: Month) -> Correction | None:
    old, new = ({astuple(entry): entry for entry in each} for each in (hour.entries, netted(wanted)))
    reverses = [entry for key, entry in old.items() if key not in new]
    books = [entry for key, entry in new.items() if key not in old]
    if not (reverses or books):
        return None
    # No entry of an event is negative, so a credit is booked as a reversal.
    reverses, books = _debits(reverses) + _credits(books), _debits(books) + _credits(reverses)
    own_id = derive_id(hour.id, hour.corrections, reverses, books)
    period_start, what = format_time(hour.start_ms), f"{hour.node}'s hour" if hour.node else "A charge"
    return Correction(
        summary=f"{what} from {period_start} was corrected by {adjustment.kind}.",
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


def _debits(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not (entry.cost or "").startswith("-")]


def _credits(entries: list[Entry]) -> list[Entry]:
    return [replace(entry, cost=entry.cost[1:]) for entry in entries if entry.cost and entry.cost[0] == "-"]


def _event(correction: Correction) -> LedgerCorrection:
    return LedgerCorrection(
        id=correction.id,
        source=event_source(correction.cluster),
        subject=correction.node or correction.cluster,
        time=correction.adjustment.made,
        data=correction,
    )


def _count(change: Change, correction: Correction, usage_month: Month, billing_month: Month) -> None:
    booked, reversed_ = Sums.of_entries(correction.books), Sums.of_entries(correction.reverses)
    change.corrected += bool(correction.node)
    change.charges += not correction.node
    change.removed_microseconds += reversed_.microseconds - booked.microseconds
    change.microseconds += booked.microseconds
    change.reversed_nanos.update(reversed_.nanos)
    change.booked_nanos.update(booked.nanos)
    change.landed[usage_month, billing_month] += 1
