"""Writes a connector's records to the partitions it owns, in time order and with watermarks."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Sequence

import msgspec

from schemas import metrics
from schemas.batches import Batch, Timed, encode_timed, pack
from schemas.bus import Bus, Message
from schemas.dead_letters import DeadLetter
from schemas.topics import Topics

log = logging.getLogger(__name__)

_LOOK_BACK_MESSAGES = 16
_LOGGED_SOURCES = 10_000


class Writer:
    def __init__(self, bus: Bus, topics: Topics, topic: str, partitions: Iterable[int]) -> None:
        self._bus = bus
        self._topics = topics
        self._topic = topic
        # By partition, the oldest time that a record may still have.
        self._floors_ms = dict.fromkeys(partitions, 0)
        self._letters: list[DeadLetter] = []
        self._logged_sources: set[str] = set()

    def beside(self, topic: str) -> "Writer":
        """A writer of a topic that has one partition, on the same bus."""
        return Writer(self._bus, self._topics, topic, [0])

    async def resume(self, first_ms: int) -> int:
        """Takes up after the last watermarks, or at `first_ms` on an empty topic. Returns the lowest."""
        for partition in self._floors_ms:
            watermark_ms = await self._last_watermark_ms(partition)
            # One later, so that no record ties with one from the last run, whose numbering is forgotten.
            self._floors_ms[partition] = first_ms if watermark_ms is None else watermark_ms + 1
        return min(self._floors_ms.values())

    @property
    def promised_ms(self) -> int:
        """A record at this time or later is in time for every partition."""
        return max(self._floors_ms.values())

    def owns(self, node: str) -> bool:
        return self._topics.partition_of(node) in self._floors_ms

    def floor_ms(self, node: str) -> int:
        return self._floors_ms[self._topics.partition_of(node)]

    def reject(self, letter: DeadLetter) -> None:
        """Queues a dead letter for the next write. Only the first from each source is logged."""
        self._letters.append(letter)
        if letter.source not in self._logged_sources and len(self._logged_sources) < _LOGGED_SOURCES:
            self._logged_sources.add(letter.source)
            log.warning("dead letter from %s (see %s for more)", letter, self._topics.dead_letters)

    async def write(self, records: Sequence[Timed], watermark_ms: int) -> None:
        """Sends records, and the promise that nothing older than `watermark_ms` will follow.

        A record that is older than an earlier promise is moved up to it.
        """
        letters, self._letters = self._letters, []
        messages = [letter.message(self._topics) for letter in letters]
        by_node = self._topic in (self._topics.samples, self._topics.lifecycle)
        shares = route(records, self._topics, self._floors_ms) if by_node else {0: list(records)}
        for partition, share in shares.items():
            floor_ms = self._floors_ms[partition]
            promised_ms = self._floors_ms[partition] = max(floor_ms, watermark_ms)
            encoded = encode_timed(clamp(share, floor_ms, promised_ms))
            messages += [Message(self._topic, partition, None, batch) for batch in pack(encoded, promised_ms)]
        await self._bus.send(messages)
        roles = {self._topics.samples: "dcgm", self._topics.karpenter: "karpenter"}
        if letters:
            metrics.DEAD_LETTERS.add(roles.get(self._topic, "kubernetes"), count=len(letters))
        metrics.CONNECTOR_LAG.set(watermark_ms, self._topics.short_name(self._topic))

    async def _last_watermark_ms(self, partition: int) -> int | None:
        end = await self._bus.end_offset(self._topic, partition)
        offset = max(0, end - _LOOK_BACK_MESSAGES)
        watermarks_ms = []
        while offset < end and (messages := await self._bus.fetch(self._topic, partition, offset)):
            offset = messages[-1].offset + 1
            for message in messages:
                # A stranger's message is for the worker to dead-letter.
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    batch = msgspec.json.decode(message.value, type=Batch[msgspec.Raw])
                    watermarks_ms.append(batch.watermark_ms)
        return max(watermarks_ms, default=None)


def route(records: Iterable[Timed], topics: Topics, partitions: Iterable[int]) -> dict[int, list[Timed]]:
    """A record about a node goes to that node's partition, and any other to every partition."""
    shares: dict[int, list[Timed]] = {partition: [] for partition in partitions}
    for record in records:
        node = getattr(record, "node", None)
        for partition in shares if node is None else [topics.partition_of(node)]:
            shares[partition].append(record)
    return shares


def clamp(records: Iterable[Timed], lowest_ms: int, highest_ms: int) -> list[Timed]:
    """Copies of the records with their times in range, oldest first."""
    clamped = []
    for record in records:
        time_ms = min(max(record.time_ms, lowest_ms), highest_ms)
        if time_ms != record.time_ms:
            record = copy.copy(record)
            record.time_ms = time_ms
        clamped.append(record)
    return sorted(clamped, key=lambda record: record.time_ms)
