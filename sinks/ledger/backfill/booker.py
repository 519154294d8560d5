"""Books the ledger events of a folded history, a part of the period at a time."""

from collections import Counter
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sql
from msgspec.structs import replace

from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS, floor_to, format_time, parse_time
from schemas.events.ledger import (
    Adjustment,
    Entry,
    LedgerEnding,
    LedgerEvent,
    LedgerHour,
    LedgerNode,
    LedgerStatement,
    Statement,
)
from sinks.ledger.adjust import Change, Restate, adjust
from sinks.ledger.backfill.blind import OTHER_LIFE, Restater
from sinks.ledger.gaps import Span, between, in_words, watched_spans
from sinks.ledger.lost import ended as ended_at
from sinks.ledger.lost import lost_nodes
from sinks.ledger.months import Months
from sinks.ledger.outbox import book_and_post
from sinks.ledger.rates import by_machine
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Stated
from sinks.ledger.store import Ledger
from sinks.ledger.tables import endings, hours, positions, postings


class Part(NamedTuple):
    span: Span
    is_watched: bool


def _end_ms(statement: Statement) -> int:
    return parse_time(statement.capacity[-1].end if statement.capacity else statement.period_end)


def latest_end_ms(connection: sql.Connection, cluster: str, topic: str, now_ms: int) -> int:
    """What comes after is the live run's to state, however far behind it is."""
    open_hour_ms = floor_to(now_ms, HOUR_MS)
    if not connection.scalar(sql.select(sql.exists().where(positions.c.topic == topic))):
        return open_hour_ms
    passed_ms = connection.scalar(sql.select(sql.func.max(hours.c.end_ms)).where(hours.c.cluster == cluster))
    return int(passed_ms or open_hour_ms - HOUR_MS)  # else it is about to state its first hour


def parts_of(connection: sql.Connection, cluster: str, period: Span) -> list[Part]:
    if period[1] <= period[0]:
        return []
    watched = watched_spans(connection, cluster, period)
    unwatched = between(watched, period)
    return sorted([*(Part(span, True) for span in watched), *(Part(span, False) for span in unwatched)])


@dataclass
class Booked:
    """What a backfill has booked, or would book."""

    new: Counter[str] = field(default_factory=Counter)  # node-hours, by billing month
    late: int = 0  # of those, the ones whose own month is closed
    change: Change = field(default_factory=Change)
    left_alone: Counter[str] = field(default_factory=Counter)  # node-hours, by why
    refusals: list[str] = field(default_factory=list)


class Booker:
    def __init__(self, ledger: Ledger, cluster: str, adjustment: Adjustment, *, dry_run: bool) -> None:
        self.booked = Booked()
        self._ledger, self._cluster, self._adjustment, self._dry_run = ledger, cluster, adjustment, dry_run

    async def take(self, part: Part, batches: AsyncIterable[Sequence[LedgerEvent]]) -> None:
        if part.is_watched:
            await self._mend(part.span, batches)
            return
        async for events in batches:
            self._book(events)

    async def _mend(self, span: Span, batches: AsyncIterable[Sequence[LedgerEvent]]) -> None:
        known = self._nodes_near(span)
        seen_until_ms: dict[str, int] = {}  # of those
        other_lives: list[Statement] = []
        hour: list[Statement] = []
        ended: list[LedgerEvent] = []
        missed: list[LedgerEvent] = []  # of nodes that came and went unseen
        async for events in batches:
            for event in events:
                match event:
                    case LedgerStatement() | LedgerNode() if event.data.node not in known:
                        missed.append(event)
                    case LedgerStatement():
                        seen_until_ms[event.data.node] = _end_ms(event.data)
                        hour.append(event.data)
                    case LedgerEnding():
                        ended.append(event)
                    case LedgerHour() if hour:
                        other_lives += self._restate(hour)
                        self._book(ended)
                        hour, ended = [], []
        if missed and known and not seen_until_ms:
            raise FallowError(
                f"the history has none of the nodes that the ledger has for {self._cluster} "
                f"{in_words(span)}. Is it of another cluster?"
            )
        if seen_until_ms:
            self._end_lost_nodes(span, seen_until_ms)
        for statement in other_lives:  # the two may agree now
            self.booked.left_alone.update(OTHER_LIFE for _ in self._restate([statement], is_again=True))
        self._book([*missed, *ended])  # at once, since a second run would take these nodes as known

    def _nodes_near(self, span: Span) -> set[str]:
        """A history may show a node for a few minutes longer than it lived."""
        near = Selection(None, span[0] - 2 * HOUR_MS, span[1] + HOUR_MS, (self._cluster,))
        with self._ledger.reading() as connection:
            return set(connection.scalars(sql.select(postings.c.node).distinct().where(*near.where())))

    def _restate(self, history: list[Statement], *, is_again: bool = False) -> list[Statement]:
        """Returns those that differ from the ledger on when their node came or went."""
        hour_ms, restate = floor_to(parse_time(history[0].period_start), HOUR_MS), Restater(history)
        self._adjust((hour_ms, hour_ms + HOUR_MS), restate, is_again=is_again)
        return restate.other_lives

    def _end_lost_nodes(self, span: Span, seen_until_ms: dict[str, int]) -> None:
        """One that the history never shows had left when it starts."""
        with self._ledger.reading() as connection:
            lost = lost_nodes(connection, self._ledger.calendar, span)
        ends_ms = {
            each.node_uid: end_ms
            for each in lost
            if each.cluster == self._cluster
            and each.start_ms <= (end_ms := seen_until_ms.get(each.node, span[0])) < min(span[1], each.end_ms)
        }

        def restate(hour: Stated) -> list[Entry]:
            wanted = []
            for uid, own in by_machine(hour.entries).items():
                is_billed = any(entry.price_source == "bill" for entry in own)  # so it still ran
                wanted += ended_at(hour, own, ends_ms[uid]) if uid in ends_ms and not is_billed else own
            return wanted

        if ends_ms:
            first_ms, last_ms = floor_to(min(ends_ms.values()), HOUR_MS), max(each.end_ms for each in lost)
            self._adjust((first_ms, last_ms), restate, is_again=True)

    def _adjust(self, span: Span, restate: Restate, *, is_again: bool) -> None:
        change, hours = self.booked.change, Selection(None, *span, (self._cluster,))
        looked_at = change.looked_at
        adjust(self._ledger, hours, self._adjustment, restate, dry_run=self._dry_run, change=change)
        change.looked_at = max(looked_at, change.corrected) if is_again else change.looked_at

    def _book(self, events: Sequence[LedgerEvent]) -> None:
        ledger, booked = self._ledger, self.booked
        if not events:
            return
        with ledger.reading() if self._dry_run else ledger.writing() as connection:
            months = Months(connection)
            new = [self._in_open_month(each, months) for each in self._unknown(connection, events)]
            refused = {} if self._dry_run else book_and_post(connection, ledger.calendar, new)
            for index, event in enumerate(new):
                if index in refused:
                    booked.refusals.append(f"{event.subject} at {event.time}: {refused[index]}")
                elif isinstance(event, LedgerStatement):
                    month = ledger.calendar.month_of(parse_time(event.data.period_start))
                    booked.new[months.open_from(month)] += 1
                    booked.late += month != months.open_from(month)

    def _unknown(self, connection: sql.Connection, events: Sequence[LedgerEvent]) -> list[LedgerEvent]:
        """What the ledger has is never sent again, since compaction might keep the other version."""
        ids = [each.data.id for each in events if isinstance(each, LedgerStatement)]
        finals = sql.select(postings.c.id).where(postings.c.id.in_(ids), ~postings.c.provisional)
        uids = [each.data.pod_uid for each in events if isinstance(each, LedgerEnding)]
        attempts = sql.select(endings.c.pod_uid, endings.c.attempt).where(
            endings.c.cluster == self._cluster, endings.c.pod_uid.in_(uids)
        )
        stated, ended = set(connection.scalars(finals)), set(map(tuple, connection.execute(attempts)))
        return [
            each
            for each in events
            if not (isinstance(each, LedgerStatement) and each.data.id in stated)
            and not (isinstance(each, LedgerEnding) and (each.data.pod_uid, each.data.attempt) in ended)
        ]

    def _in_open_month(self, event: LedgerEvent, months: Months) -> LedgerEvent:
        """An ending counts from the month of its time, and a closed month's outcomes must not change."""
        if not isinstance(event, LedgerEnding):
            return event
        calendar = self._ledger.calendar
        month = calendar.month_of(parse_time(event.time) - 1)
        if (open_month := months.open_from(month)) == month:
            return event
        return replace(event, time=format_time(calendar.month_start_ms(open_month) + MINUTE_MS))
