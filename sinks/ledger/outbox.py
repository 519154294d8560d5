"""Puts what a command books on its cluster's topic too, so that the ledger can be rebuilt from the topics.

The message is stored in the transaction that books it, and is deleted only once it has been sent.
"""

import asyncio
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import cramjam
import msgspec
import sqlalchemy as sql

from common.billing import Calendar
from common.bus import Bus, Message
from common.ids import derive_id
from common.times import Timestamp
from schemas.events.cloudevents import event_source
from schemas.events.ledger import Close, ClosePart, LedgerClose, LedgerEvent, LedgerStatement, ledger_key
from schemas.topics import Topics
from sinks.ledger.booking import book
from sinks.ledger.store import Ledger
from sinks.ledger.tables import closes, outbox, told

_AT_ONCE = 1000
_BYTES_AT_ONCE = 16_000_000  # the correction of a node that a hundred pods share has 100 kB
_NEWCOMERS_PART = -1  # so that compaction never takes it for a part that names statements


class _Unsent(NamedTuple):
    key: int
    message_key: str
    message: bytes


def book_and_post(
    connection: sql.Connection, calendar: Calendar, events: Sequence[LedgerEvent]
) -> dict[int, str]:
    """As `book`. Those that are not refused wait in the outbox."""
    refusals = book(connection, calendar, events)
    rows = [  # cramjam deflates in under half of zlib's time
        {
            "cluster": event.data.cluster,
            "message_key": ledger_key(event),
            "message": bytes(cramjam.zlib.compress(msgspec.json.encode(event), level=1)),
        }
        for index, event in enumerate(events)
        if index not in refusals
    ]
    if rows:
        connection.execute(outbox.insert(), rows)
    tell_newcomers(connection, calendar, events)
    return refusals


def tell_newcomers(connection: sql.Connection, calendar: Calendar, events: Sequence[LedgerEvent]) -> None:
    """A cluster that joins after a close needs it on its own topic, in case that is rebuilt first."""
    for cluster in sorted({each.data.cluster for each in events if isinstance(each, LedgerStatement)}):
        known = sql.select(told.c.month).where(told.c.cluster == cluster)
        untold = sql.select(closes.c.record).where(closes.c.month.not_in(known))
        for record in connection.scalars(untold).all():
            close = msgspec.json.decode(record, type=Close)
            book_and_post(connection, calendar, [close_event(close, cluster, _NEWCOMERS_PART, [])])


def close_event(
    close: Close, cluster: str, part: int, covered: list[tuple[str, Timestamp, Timestamp]]
) -> LedgerClose:
    return LedgerClose(
        id=derive_id(cluster, LedgerClose.type_name(), close.month, close.closed, part),
        source=event_source(cluster),
        subject=close.month,
        time=close.closed,
        data=ClosePart(f"{close.by} has closed {close.month}.", close, cluster, part, covered),
    )


def waiting(connection: sql.Connection) -> dict[str, int]:
    """How many messages each cluster's topic still lacks."""
    query = (
        sql.select(outbox.c.cluster, sql.func.count()).group_by(outbox.c.cluster).order_by(outbox.c.cluster)
    )
    return dict(connection.execute(query).all())


async def publish(ledger: Ledger, cluster: str, bus: Bus, topics: Topics) -> None:
    while rows := await asyncio.to_thread(_oldest, ledger, cluster):
        await bus.send([Message(topics.ledger, 0, row.message_key.encode(), row.message) for row in rows])
        await asyncio.to_thread(_forget, ledger, rows)


def _oldest(ledger: Ledger, cluster: str) -> list[_Unsent]:
    query = sql.select(*outbox.c[_Unsent._fields]).where(outbox.c.cluster == cluster)
    with ledger.reading() as connection:
        rows = connection.execute(query.order_by(outbox.c.key).limit(_AT_ONCE)).all()
    found, size_bytes = [], 0
    for key, message_key, deflated in rows:
        found.append(_Unsent(key, message_key, message := zlib.decompress(deflated)))
        if (size_bytes := size_bytes + len(message)) >= _BYTES_AT_ONCE:
            break
    return found


def _forget(ledger: Ledger, rows: list[_Unsent]) -> None:
    # Another process may have sent these too, and SQLite may then have given their keys to others.
    sent = sql.tuple_(outbox.c.key, outbox.c.message_key).in_([(row.key, row.message_key) for row in rows])
    with ledger.writing() as connection:
        connection.execute(outbox.delete().where(outbox.c.key.between(rows[0].key, rows[-1].key), sent))
