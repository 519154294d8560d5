"""Keeps the database level with one cluster's ledger topic."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec
import sqlalchemy as sql

from common import liveness, metrics, readiness
from common.bus import Bus, Position, Stored
from common.errors import FallowError
from common.times import SECOND_MS
from connectors.bus.reader import read_topic
from schemas.events.ledger import CLOSE_KEY_PREFIX, LedgerEvent, LedgerRemark
from schemas.records.dead_letters import DeadLetter
from schemas.topics import Topics
from sinks.ledger.booking import book
from sinks.ledger.outbox import publish, tell_newcomers, waiting
from sinks.ledger.store import Ledger, LedgerUnavailable
from sinks.ledger.tables import hours, positions

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 5.0
_POLL_SECONDS = 15
_SILENCE_SECONDS = 60
_GATHERED_BYTES = 8_000_000
_DECODER = msgspec.json.Decoder(LedgerEvent)


class _Version(msgspec.Struct):
    schemaversion: int = 1


async def run_ledger_sink(bus: Bus, cluster: str, topics: Topics, ledger: Ledger) -> None:
    """Runs until cancelled. While the database is away, the topic is the buffer."""

    async def keep_publishing() -> None:
        while True:
            if await patiently(lambda: asyncio.to_thread(_measure, ledger, cluster)):
                await patiently(lambda: publish(ledger, cluster, bus, topics))
            await asyncio.sleep(_POLL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_publishing())
        with liveness.watched("ledger", pause_seconds=_SILENCE_SECONDS):
            await patiently(lambda: book_topic(bus, topics, ledger, follow=True))


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    metrics.DATABASE_ERRORS.expect()
    while True:
        try:
            return await work()
        except LedgerUnavailable as error:
            log.warning("%s. Trying again.", error)
            metrics.DATABASE_ERRORS.add()
            liveness.beat()
            readiness.fail("ledger", str(error), for_seconds=2 * RETRY_SECONDS)  # a full disk still reads
            await asyncio.sleep(RETRY_SECONDS)


async def book_topic(
    bus: Bus, topics: Topics, ledger: Ledger, *, follow: bool = False, from_start: bool = False
) -> int:
    """Returns how many messages were refused."""
    topic, refused = topics.ledger, 0
    offset = 0 if from_start else await _resume(bus, topic, ledger)
    metrics.READ_OFFSETS["ledger", topic] = offset
    # A late statement may lie before its month's close, and a repeat of a timely one after it.
    async for messages in read_topic(bus, topic, offset):
        if closes := [each for each in messages if (each.key or b"").startswith(CLOSE_KEY_PREFIX.encode())]:
            await asyncio.to_thread(_book_all, ledger, topic, closes, None)
    coming = read_topic(bus, topic, offset, follow=follow, poll_seconds=_POLL_SECONDS)
    async for messages in coming if follow else _gathered(coming):
        # In a thread, so that a slow disk does not hold up the roles that share this process.
        position = Position.of(messages[-1])
        letters = await asyncio.to_thread(_book_all, ledger, topic, messages, position)
        for letter in letters:
            log.error("not booked: %s", letter)
        if letters:  # the position waits for them, so that a crash loses none
            await bus.send([letter.message(topics) for letter in letters])
            await asyncio.to_thread(_book_all, ledger, topic, [], position)
        refused += len(letters)
        metrics.DEAD_LETTERS.add("ledger", count=len(letters))
        metrics.READ_OFFSETS["ledger", topic] = messages[-1].offset + 1
        liveness.beat()
    return refused


async def _gathered(batches: AsyncIterator[list[Stored]]) -> AsyncIterator[list[Stored]]:
    """Statements that are booked together share their rollups' rows, their pods' and one commit."""
    messages, size_bytes = list[Stored](), 0
    async for batch in batches:
        messages += batch
        if (size_bytes := size_bytes + sum(len(each.value) for each in batch)) >= _GATHERED_BYTES:
            yield messages
            messages, size_bytes = [], 0
    if messages:
        yield messages


def _measure(ledger: Ledger, cluster: str) -> int:
    """Returns how many messages wait in the outbox."""
    last_hour = sql.select(hours.c.end_ms).where(hours.c.cluster == cluster).order_by(hours.c.start_ms.desc())
    with ledger.reading() as connection:
        metrics.OUTBOX.set(unsent := waiting(connection).get(cluster, 0))
        if booked_until_ms := connection.scalar(last_hour.limit(1)):
            metrics.BOOKED_UNTIL.set(booked_until_ms / SECOND_MS)
    readiness.confirm("ledger", for_seconds=_SILENCE_SECONDS, then=f"no answer from {ledger.name}")
    return unsent


async def _resume(bus: Bus, topic: str, ledger: Ledger) -> int:
    """Booking again is harmless, so any doubt that this is still the same topic means starting over."""
    last = await asyncio.to_thread(_position, ledger, topic)
    if last is None or last.offset >= await bus.end_offset(topic, 0):
        return 0
    messages = await bus.fetch(topic, 0, last.offset)
    # A message that has been compacted away can no longer be compared.
    if messages and messages[0].offset == last.offset and Position.of(messages[0]) != last:
        return 0
    return last.offset + 1


def _position(ledger: Ledger, topic: str) -> Position | None:
    query = sql.select(positions.c.last_offset, positions.c.last_digest).where(positions.c.topic == topic)
    with ledger.reading() as connection:
        row = connection.execute(query).first()
    return Position(*row) if row else None


def _book_all(
    ledger: Ledger, topic: str, messages: list[Stored], position: Position | None
) -> list[DeadLetter]:
    refused: list[tuple[Stored, str]] = []
    decoded, events = [], []
    for message in messages:
        try:
            events.append(_decode(topic, message.value))
            decoded.append(message)
        except (ValueError, RecursionError) as error:
            refused.append((message, str(error)))
    with ledger.writing() as connection:
        refused += [(decoded[index], why) for index, why in book(connection, ledger.calendar, events).items()]
        tell_newcomers(connection, ledger.calendar, events)
        if position and not refused:
            _save_position(connection, topic, position)
    for remark in (each.data for each in events if isinstance(each, LedgerRemark) and not each.data.until):
        # A node that has just joined is a guess until its exporter starts.
        log.log(logging.INFO if remark.kind == "guessed_count" else logging.WARNING, "%s", remark.summary)
    refused.sort(key=lambda pair: pair[0].offset)
    return [DeadLetter.of(f"{topic}/0", message.offset, why, message.value) for message, why in refused]


def _decode(topic: str, value: bytes) -> LedgerEvent:
    try:
        event: LedgerEvent = _DECODER.decode(value)
    except msgspec.ValidationError:
        if msgspec.json.decode(value, type=_Version).schemaversion > 1:
            raise FallowError(f"{topic} holds events from a newer Fallow. Upgrade the ledger role.") from None
        raise
    return event


def _save_position(connection: sql.Connection, topic: str, position: Position) -> None:
    connection.execute(positions.delete().where(positions.c.topic == topic))
    connection.execute(
        positions.insert(), {"topic": topic, "last_offset": position.offset, "last_digest": position.digest}
    )
