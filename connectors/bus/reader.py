"""Reads a single-partition topic from either bus."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

import msgspec

from common.bus import Bus, LocalBus, Stored, WakingBus
from schemas.records.batches import Batch


async def read_topic(
    bus: Bus, topic: str, offset: int = 0, *, follow: bool = False, poll_seconds: float = 1
) -> AsyncIterator[list[Stored]]:
    """Yields messages a few at a time: those that are there and, with `follow`, those that come.

    With no broker, it looks every `poll_seconds` for what another process writes.
    """
    if follow and isinstance(bus, WakingBus):
        async with aclosing(bus.follow(topic, offset)) as coming:
            async for messages in coming:
                yield messages
    pause = bus.wait if follow and isinstance(bus, LocalBus) else asyncio.sleep
    while True:
        if messages := await bus.fetch(topic, 0, offset):
            offset = messages[-1].offset + 1
            yield messages
        elif not follow:
            return
        await (asyncio.sleep(0) if messages else pause(poll_seconds))


async def read_backwards(bus: Bus, topic: str, partition: int) -> AsyncGenerator[Stored, None]:
    end, count = await bus.end_offset(topic, partition), 1
    while end > 0:
        offset = start = max(0, end - count)
        found: list[Stored] = []
        while offset < end and (messages := await bus.fetch(topic, partition, offset)):
            offset = messages[-1].offset + 1
            found += [message for message in messages if message.offset < end]
        for message in reversed(found):
            yield message
        if not found or found[0].offset > start:
            return  # the rest has been discarded
        end, count = start, min(4 * count, 64)
        await asyncio.sleep(0)


async def last_watermark_ms(bus: Bus, topic: str) -> int:
    """0 if there is none. That of the relay topic is how far the decisions have got."""
    async for message in read_backwards(bus, topic, 0):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(message.value, type=Batch[msgspec.Raw]).watermark_ms
    return 0
