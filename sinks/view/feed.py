"""Reads a topic outwards from its end, so that the present is known long before the past has been read."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from common.bus import Bus, Stored
from common.times import LATEST_MS, MINUTE_MS
from schemas.records.batches import Batch

log = logging.getLogger(__name__)

_FIRST_STEP = 16
_TURN_BYTES = 64 * 1024  # read between two turns of the event loop


class Feed:
    """Gives each message of a single-partition topic to `take`, decoded as `kind`."""

    def __init__(
        self, bus: Bus, topic: str, kind: Any, take: Callable[[Any], None], *, in_order: bool = False
    ) -> None:
        """With `in_order` it reads the whole topic at once, from its start."""
        self._bus, self.topic, self._take, self._in_order = bus, topic, take, in_order
        self._step = _FIRST_STEP  # messages to go back at a time. It grows to what one fetch brings.
        self._decode = msgspec.json.Decoder(kind).decode
        self._start = self._end = 0  # the offsets between them have been read
        self._has_warned = False
        self.has_older = False
        self.is_whole = True  # all has been read that the topic ever had

    async def read_newer(self) -> bool:
        """Returns whether there was anything new. The first time, all that there is counts as older."""
        end = await self._bus.end_offset(self.topic, 0)
        if end == self._end:
            return False
        is_made_anew = end < self._end
        if self._in_order:
            await self._read(0 if is_made_anew else self._end, end)
        elif is_made_anew or not self._end:
            self._start = end
            await self.read_older()
        else:
            await self._read(self._end, end)
        self._end = end  # only now, so that a read that fails is made again
        return True

    async def read_older(self) -> None:
        start = max(0, self._start - self._step)
        is_kept = await self._read(start, self._start)
        self._start = start
        self.has_older, self.is_whole = is_kept and start > 0, is_kept and start == 0

    async def _read(self, start: int, end: int) -> bool:
        """Returns whether the topic still had the first of these."""
        offset, unpaused_bytes, is_kept = start, 0, False
        while offset < end and (messages := await self._bus.fetch(self.topic, 0, offset)):
            is_kept |= messages[0].offset == start
            self._step = max(self._step, len(messages))
            for message in messages:
                if message.offset < end:
                    self._pass_on(message)
                    unpaused_bytes += len(message.value)
                if unpaused_bytes >= _TURN_BYTES:
                    unpaused_bytes = 0
                    await asyncio.sleep(0)
            offset = messages[-1].offset + 1
        return is_kept

    def _pass_on(self, message: Stored) -> None:
        try:
            self._take(self._decode(message.value))
        except (ValueError, RecursionError) as error:
            if not self._has_warned:
                log.warning("the dashboard skips %s at offset %d: %s", self.topic, message.offset, error)
            self._has_warned = True


class Reach:
    """How far back a topic with several writers has been read for all of them."""

    def __init__(self, writers: int) -> None:
        self._oldest_ms = dict.fromkeys(range(writers), LATEST_MS)

    def see(self, batch: Batch[Any]) -> None:
        # A minute's records may begin in the batch before.
        whole_from_ms = batch.records[0].time_ms + MINUTE_MS if batch.records else batch.watermark_ms
        if batch.writer not in self._oldest_ms:
            raise ValueError(f"there is no writer {batch.writer}")
        self._oldest_ms[batch.writer] = min(self._oldest_ms[batch.writer], whole_from_ms)

    @property
    def from_ms(self) -> int:
        return max(self._oldest_ms.values())
