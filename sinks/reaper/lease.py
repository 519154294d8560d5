"""Of several reapers on one broker, only the one that started last acts. The order of a topic decides."""

import time
from contextlib import suppress
from typing import Self

import msgspec

from common.bus import Bus, Message
from schemas.records.epochs import Heartbeat, new_epoch

BEAT_SECONDS = 15
SILENCE_SECONDS = 60  # after which the reaper that took over is taken to be gone


class Replaced(Exception):
    def __init__(self, lease: "Lease") -> None:
        super().__init__("another reaper has taken over")
        self.lease = lease


class Lease:
    def __init__(self, bus: Bus, topic: str, offset: int) -> None:
        self._bus = bus
        self._topic = topic
        self._epoch = new_epoch(offset)
        self._offset = offset
        self._beaten_at = self._heard_at = 0.0  # the latter of a later reaper

    @classmethod
    async def claim(cls, bus: Bus, topic: str) -> Self:
        lease = cls(bus, topic, await bus.end_offset(topic, 0))
        await lease._beat()
        return lease

    async def confirm(self) -> None:
        """Raises `Replaced` unless this reaper may go on. One that hangs stops beating, and is replaced."""
        if time.monotonic() - self._beaten_at >= BEAT_SECONDS:
            await self._beat()
        if await self._hears_of_later():
            raise Replaced(self)

    async def has_fallen_vacant(self) -> bool:
        await self._hears_of_later()
        return time.monotonic() - self._heard_at >= SILENCE_SECONDS

    async def _beat(self) -> None:
        await self._bus.send([Message(self._topic, 0, None, msgspec.json.encode(Heartbeat(self._epoch)))])
        self._beaten_at = time.monotonic()

    async def _hears_of_later(self) -> bool:
        found, end = False, await self._bus.end_offset(self._topic, 0)
        while self._offset < end and (messages := await self._bus.fetch(self._topic, 0, self._offset)):
            self._offset = messages[-1].offset + 1
            for message in messages:
                with suppress(ValueError, RecursionError):
                    found |= msgspec.json.decode(message.value, type=Heartbeat).epoch > self._epoch
        if found:
            self._heard_at = time.monotonic()
        return found
