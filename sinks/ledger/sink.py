"""Books the statements of the ledger topic."""

import asyncio
import logging

import msgspec

from connectors.bus.reader import read_topic
from schemas.bus import Bus, Position, Stored
from schemas.dead_letters import DeadLetter
from schemas.errors import FallowError
from schemas.ledger_events import LedgerStatement
from schemas.topics import Topics
from sinks.ledger.store import Ledger, book, save_position

log = logging.getLogger(__name__)


class _Version(msgspec.Struct):
    schemaversion: int = 1


async def run_ledger_sink(bus: Bus, topics: Topics, ledger: Ledger, *, follow: bool = True) -> None:
    async for messages in read_topic(
        bus, topics.ledger, await _resume(bus, topics.ledger, ledger), follow=follow
    ):
        # In a thread, so that a slow disk does not hold up the roles that share this process.
        letters = await asyncio.to_thread(_book_all, ledger, topics.ledger, messages)
        for letter in letters:
            log.error("not booked: %s", letter)
        await bus.send([letter.message(topics) for letter in letters])


async def _resume(bus: Bus, topic: str, ledger: Ledger) -> int:
    """Booking again is harmless, so any doubt that this is still the same topic means starting over."""
    last = ledger.position(topic)
    if last is None or last.offset >= await bus.end_offset(topic, 0):
        return 0
    messages = await bus.fetch(topic, 0, last.offset)
    # A message that has been compacted away can no longer be compared.
    if messages and messages[0].offset == last.offset and Position.of(messages[0]) != last:
        return 0
    return last.offset + 1


def _book_all(ledger: Ledger, topic: str, messages: list[Stored]) -> list[DeadLetter]:
    letters = []
    with ledger.transaction() as connection:
        for offset, _, value in messages:
            try:
                if msgspec.json.decode(value, type=_Version).schemaversion > 1:
                    raise FallowError(
                        f"{topic} holds statements from a newer Fallow. Upgrade the ledger role."
                    )
                book(connection, msgspec.json.decode(value, type=LedgerStatement).data)
            except ValueError as error:
                letters.append(DeadLetter.of(f"{topic}/0", offset, str(error), value))
        save_position(connection, topic, Position.of(messages[-1]))
    return letters
