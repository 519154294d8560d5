"""Writes a connector's records to the partitions it owns, in time order and with watermarks."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from common import metrics
from common.bus import Bus, Message
from common.errors import FallowError
from connectors.bus.fencing import PartitionLease
from connectors.clock import now_ms
from schemas.records.batches import MAX_RECORD_BYTES, Timed, encode_timed, pack
from schemas.records.dead_letters import DeadLetter
from schemas.topics import Topics, source_of

log = logging.getLogger(__name__)

# Only to stop working in vain: what a run writes after it was replaced is void, whether it knows or not.
LOOK_EVERY_SECONDS = 15
QUIET_LOOKS = 4  # after which the run that took over is taken to be gone
_LOGGED_SOURCES = 10_000

CheckClock = Callable[[], Awaitable[None]]


class Writer:
    """`check_clock` raises if the wall clock is wrong. There is none where time is simulated."""

    def __init__(
        self,
        bus: Bus,
        topics: Topics,
        topic: str,
        partitions: Iterable[int],
        check_clock: CheckClock | None = None,
    ) -> None:
        self._bus = bus
        self._topics = topics
        self._topic = topic
        self._check_clock = check_clock
        # By partition, the oldest time that a record may still have.
        self._floors_ms = dict.fromkeys(partitions, 0)
        self._leases = {each: PartitionLease(bus, topic, each, topics.partitions) for each in self._floors_ms}
        self._looked_at = time.monotonic()
        self._lost: list[str] = []
        self._missed_from_ms = self._missed_until_ms = 0
        self._letters: list[DeadLetter] = []
        self._logged_sources: set[str] = set()

    def beside(self, topic: str) -> "Writer":
        """A writer of a topic that has one partition, on the same bus."""
        return Writer(self._bus, self._topics, topic, [0], self._check_clock)

    async def resume(self, first_ms: int) -> int:
        """Takes up after the last watermarks, or at `first_ms` on an empty topic. Returns the lowest.

        From here on, nothing that an earlier run still writes to these partitions counts.
        """
        if self._check_clock:
            await self._check_clock()
        # All are surveyed first, so that a run that must refuse displaces nobody.
        for lease in self._leases.values():
            await lease.survey(first_ms, now_ms() if self._check_clock else None)
        for partition, lease in self._leases.items():
            await lease.claim()
            # One later, so that no record ties with one from the last run, whose numbering is forgotten.
            self._floors_ms[partition] = lease.passed_ms + 1 if lease.passed_ms else first_ms
        return min(self._floors_ms.values())

    @property
    def promised_ms(self) -> int:
        """A record at this time or later is in time for every partition."""
        return max(self._floors_ms.values())

    @property
    def is_replaced(self) -> bool:
        return all(lease.is_lost for lease in self._leases.values())

    def owns(self, node: str) -> bool:
        lease = self._leases.get(self._topics.partition_of(node))
        return lease is not None and not lease.is_lost

    def floor_ms(self, node: str) -> int:
        return self._floors_ms[self._topics.partition_of(node)]

    def reject(self, letter: DeadLetter) -> None:
        """Queues a dead letter for the next write. Only the first from each source is logged."""
        self._letters.append(letter)
        if letter.source not in self._logged_sources and len(self._logged_sources) < _LOGGED_SOURCES:
            self._logged_sources.add(letter.source)
            log.warning("dead letter from %s (see %s for more)", letter, self._topics.dead_letters)

    def declare_gap(self, until_ms: int, from_ms: int = 0) -> None:
        """The next write says that it was out until then, since its last watermark or `from_ms`."""
        self._missed_from_ms, self._missed_until_ms = from_ms, until_ms

    async def write(self, records: Sequence[Timed], watermark_ms: int) -> None:
        """Sends records, and the promise that nothing older than `watermark_ms` will follow.

        A record that is older than an earlier promise is moved up to it.
        """
        if self._check_clock:
            await self._check_clock()
        if time.monotonic() - self._looked_at >= LOOK_EVERY_SECONDS:
            await self.look_for_rivals()
        by_node = self._topic in (self._topics.samples, self._topics.lifecycle)
        shares = route(records, self._topics, self._floors_ms) if by_node else {0: list(records)}
        messages = [
            Message(self._topic, partition, None, batch)
            for partition, share in shares.items()
            if not self._leases[partition].is_lost
            for batch in self._batches(partition, share, watermark_ms)
        ]
        letters, self._letters = self._letters, []
        self._missed_from_ms = self._missed_until_ms = 0
        await self._bus.send([*(letter.message(self._topics) for letter in letters), *messages])
        if letters:
            metrics.DEAD_LETTERS.add(source_of(self._topic), count=len(letters))
        metrics.CONNECTOR_LAG.set(watermark_ms, self._topics.short_name(self._topic))

    async def look_for_rivals(self) -> None:
        """A run that was replaced stands by. If it ended, it would be started again and take over in turn."""
        self._looked_at = time.monotonic()
        await asyncio.gather(*(lease.look_for_rival() for lease in self._leases.values() if lease.epoch))
        role, lost = source_of(self._topic), [each for each in self._leases.values() if each.is_lost]
        if left := [str(each) for each in lost if each.quiet_looks >= QUIET_LOOKS]:
            raise FallowError(
                f"the {role} connector that took over {', '.join(left)} has fallen silent. "
                "Start this one again, and it takes its place."
            )
        if (names := list(map(str, lost))) != self._lost:
            self._lost = names
            log.warning(
                "a %s connector that started later has taken over %s, and this one stands by there. "
                "Outside an update, stop one of them, or make each --shard differ in its index alone.",
                role,
                ", ".join(names),
            )

    def _batches(self, partition: int, records: list[Timed], watermark_ms: int) -> list[bytes]:
        lease, floor_ms = self._leases[partition], self._floors_ms[partition]
        if lease.epoch:
            lease.check_leap(watermark_ms)
        promised_ms = self._floors_ms[partition] = max(floor_ms, watermark_ms)
        batches = list(
            pack(
                self._not_too_large(encode_timed(clamp(records, floor_ms, promised_ms))),
                promised_ms,
                epoch=lease.epoch,
                partitions=self._topics.partitions,
                missed_until_ms=self._missed_until_ms,
                held=lease.held,
                missed_from_ms=self._missed_from_ms,
            )
        )
        lease.note_sent(len(batches), promised_ms)
        return batches

    def _not_too_large(self, encoded: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Kafka would refuse the whole batch, at this start and at every other."""
        for time_ms, record in encoded:
            if len(record) <= MAX_RECORD_BYTES:
                yield time_ms, record
            else:
                reason = f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB"
                self.reject(DeadLetter.of(self._topic, None, reason, record))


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
