"""One run's hold on one partition: how it takes it over, and how it learns that another run has."""

import contextlib
from typing import Any

import msgspec

from schemas.batches import VERSION, Batch
from schemas.bus import Bus, Message
from schemas.errors import FallowError
from schemas.succession import is_superseded, new_epoch, objection
from schemas.times import MINUTE_MS, format_time

_LOOK_BACK_MESSAGES = 16
# A scraper promises up to its next round, which is at most 10 minutes away, by a clock that may be ahead.
_FURTHEST_PROMISE_MS = 12 * MINUTE_MS


class Tenure:
    def __init__(self, bus: Bus, topic: str, partition: int, partitions: int) -> None:
        self._bus = bus
        self._topic = topic
        self._partition = partition
        self._partitions = partitions
        self.epoch = 0  # of this run, once it has claimed the partition
        self.passed_ms = 0  # the last watermark that counts
        self.quiet_looks = 0  # in a row, that found nothing from anybody else
        self._newest_epoch = 0
        self._end_offset = 0  # if nobody else has written

    def __str__(self) -> str:
        return f"{self._topic}/{self._partition}"

    @property
    def is_lost(self) -> bool:
        return self.epoch < self._newest_epoch

    async def survey(self, first_ms: int, now_ms: int | None) -> None:
        """Refuses a partition that this run cannot go on with. `now_ms` is None if time is simulated."""
        await self._read_from(0, await self._bus.end_offset(self._topic, self._partition))
        self.check_leap(first_ms)
        if now_ms and self.passed_ms > now_ms + _FURTHEST_PROMISE_MS:
            raise FallowError(
                f"{self} has got to {format_time(self.passed_ms)}, but it is only {format_time(now_ms)}. "
                "If the clock is right now, wait until then or see 'Lost input' in docs/operations.md."
            )

    async def claim(self) -> None:
        """What an earlier run writes before the claim lands still counts, so that is read as well."""
        surveyed_offset = self._end_offset
        self.epoch = new_epoch(surveyed_offset)
        claim = msgspec.json.encode(self._batch(self.passed_ms))
        await self._bus.send([Message(self._topic, self._partition, None, claim)])
        self._end_offset = await self._bus.end_offset(self._topic, self._partition)
        if self._end_offset > surveyed_offset + 1:
            await self._read_from(surveyed_offset, self._end_offset)
        self._newest_epoch = max(self._newest_epoch, self.epoch)

    def check_leap(self, watermark_ms: int) -> None:
        batch = Batch[Any](VERSION, 0, watermark_ms, [], epoch=1)
        if why := objection(batch, self._end_offset, 0, self.passed_ms):
            raise FallowError(f"{self}: {why}")

    def note_sent(self, messages: int, watermark_ms: int) -> None:
        self._end_offset += messages
        self.passed_ms = watermark_ms

    async def look_for_rival(self) -> None:
        end = await self._bus.end_offset(self._topic, self._partition)
        self.quiet_looks = self.quiet_looks + 1 if end == self._end_offset else 0
        if self.is_lost:
            self._end_offset = end
        elif end != self._end_offset:
            await self._read_from(0, end)

    def _batch(self, watermark_ms: int) -> Batch[Any]:
        return Batch(VERSION, 0, watermark_ms, [], self.epoch, self._partitions)

    async def _read_from(self, offset: int, end: int) -> None:
        self._end_offset = end
        batches = await self._batches(max(offset, end - _LOOK_BACK_MESSAGES), end)
        # The first may be a stranger's, or dated next year. The lowest of each is safe to judge by.
        self._newest_epoch = self._newest_epoch or min((b.epoch for _, b in batches if b.epoch), default=0)
        self.passed_ms = self.passed_ms or min(
            (b.watermark_ms for _, b in batches if b.watermark_ms and (b.epoch or not self._newest_epoch)),
            default=0,
        )
        for at, batch in batches:
            if is_superseded(batch, self._newest_epoch) or objection(
                batch, at, self._newest_epoch, self.passed_ms
            ):
                continue
            if batch.partitions not in (0, self._partitions):
                raise FallowError(
                    f"{self._topic} was written with kafka.partitions: {batch.partitions}, and the config "
                    f"now has {self._partitions}. See 'Changing the partitions' in docs/operations.md."
                )
            self._newest_epoch, self.passed_ms = batch.epoch, max(self.passed_ms, batch.watermark_ms)

    async def _batches(self, offset: int, end: int) -> list[tuple[int, Batch[Any]]]:
        found: list[tuple[int, Batch[Any]]] = []
        while offset < end and (messages := await self._bus.fetch(self._topic, self._partition, offset)):
            offset = messages[-1].offset + 1
            for message in messages:
                # A message that is no batch is for the worker to dead-letter.
                with contextlib.suppress(ValueError, RecursionError):
                    batch = msgspec.json.decode(message.value, type=Batch[msgspec.Raw])
                    found += [(message.offset, batch)] if batch.writer == 0 else []
        return found
