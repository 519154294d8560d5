"""A fold with its inputs: all that both runners share of running one partition, and of declaring its gaps.

A minute is folded once every input's watermark has passed it. That is why the output depends on
the records alone, and not on how they were batched, interleaved or repeated.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from common import metrics
from common.bus import Bus, Message
from common.times import HOUR_MS, MINUTE_MS, floor_to, format_time
from schemas.events.cloudevents import envelope
from schemas.events.idle import Event
from schemas.events.ledger import Gap, LedgerEvent, LedgerGap, ledger_key
from schemas.records.batches import encode_timed, pack
from schemas.records.fleet import FleetRecord, Outage, RelayRecord, Repeat
from schemas.records.karpenter import KarpenterLine
from schemas.records.lifecycle import Change, LifecycleRecord
from schemas.records.objects import ObjectRecord
from schemas.records.samples import Scrape
from schemas.records.usage import Census, NodeUsage
from schemas.topics import Topics
from streams.folds import Fold
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.fleet.fold import AbridgedFleetFold, FleetFold
from streams.folds.node.fold import NodeFold, NodeOutput
from streams.runtime import checkpoints
from streams.runtime.inbox import Cursor, Inbox

AHEAD_LIMIT_BYTES = 1024 * 1024
# So that catching up never keeps a runner from its other duties for long, or fills its memory.
MINUTES_AT_ONCE = 30
OUTPUTS_AT_ONCE = 5000

F = TypeVar("F")
_WATERMARK_MS = attrgetter("watermark_ms")


class Snapshot(msgspec.Struct, Generic[F]):
    folded_until_ms: int
    cursors: list[Cursor]
    fold: F


class Wiring(NamedTuple):
    inputs: list[tuple[str, Any, int]]  # each one's topic, record type and number of writers
    checkpoint_topic: str
    partitions: int = 1


class Stage(ABC):
    fold_type: ClassVar[Any]
    minutes_between_checkpoints: ClassVar[int] = 1

    def __init__(self, topics: Topics, partition: int, table: Mapping[bytes, bytes]) -> None:
        """Takes up from the newest checkpoint in `table`, or from the start of the inputs."""
        self.topics = topics
        self.partition = partition
        inputs, self.checkpoint_topic, _ = self.wiring(topics)
        fresh = Snapshot(0, [Cursor(0, [0] * writers) for _, _, writers in inputs], self.fold_type())
        saved = checkpoints.load(table, partition, Snapshot[self.fold_type]) or fresh  # type: ignore[name-defined]
        self.fold: Fold = saved.fold
        self._chain: checkpoints.Chain = []
        self.is_in_thread = False  # and so nobody else may read the fold
        self.folded_until_ms = self.saved_until_ms = saved.folded_until_ms
        self.inboxes = {
            topic: Inbox(topic, partition, record_type, cursor.of(writers))
            for (topic, record_type, writers), cursor in zip(inputs, saved.cursors, strict=True)
        }

    @classmethod
    @abstractmethod
    def wiring(cls, topics: Topics) -> Wiring: ...

    @abstractmethod
    def _messages(self, outputs: list[Any]) -> list[Message]: ...

    @classmethod
    async def saved(cls, bus: Bus, topics: Topics, partition: int) -> Snapshot[Any] | None:
        """The newest checkpoint, for a command that only looks."""
        table = await checkpoints.read_table(bus, cls.wiring(topics).checkpoint_topic, [partition])
        snapshot: Snapshot[Any] | None = checkpoints.load(table, partition, Snapshot[cls.fold_type])  # type: ignore[name-defined]
        return snapshot

    async def catch_up(self, bus: Bus, until_ms: int) -> None:
        """Folds on to at least that time, as far as the inputs allow. It sends nothing."""
        while self.folded_until_ms < until_ms:
            if self.can_advance():
                self.advance()
                continue
            inbox = self.slowest()
            if not (messages := await bus.fetch(inbox.topic, self.partition, inbox.next_offset)):
                return
            for offset, _, value in messages:
                inbox.offer(offset, value, self.folded_until_ms)

    def offer(self, topic: str, offset: int, message: bytes) -> list[Message]:
        """Takes in a message. Returns dead letters to send."""
        letters = self.inboxes[topic].offer(offset, message, self.folded_until_ms)
        if letters:
            metrics.DEAD_LETTERS.add("worker", count=len(letters))
        return [letter.message(self.topics) for letter in letters]

    def slowest(self) -> Inbox:
        return min(self.inboxes.values(), key=_WATERMARK_MS)

    def wants(self, topic: str) -> bool:
        """False while an input has run ahead, so that it waits in its topic and not in memory."""
        inbox = self.inboxes[topic]
        return inbox.held_bytes < AHEAD_LIMIT_BYTES or inbox.watermark_ms < self._closed_ms() + MINUTE_MS

    def can_advance(self) -> bool:
        return self.folded_until_ms < self._closed_ms()

    def advance(self) -> list[Message]:
        """Folds the next few closed minutes. Returns what must be sent before the next checkpoint."""
        closed_ms, outputs = self._closed_ms(), []
        for _ in range(MINUTES_AT_ONCE):
            start_ms = self._next_minute_ms()
            if start_ms >= closed_ms:
                self.folded_until_ms = closed_ms
                break
            records = [record for inbox in self.inboxes.values() for record in inbox.take(start_ms)]
            outputs += self._step(start_ms, records)
            self.folded_until_ms = start_ms + MINUTE_MS
            if len(outputs) >= OUTPUTS_AT_ONCE:
                break
        for inbox in self.inboxes.values():
            inbox.release(self.folded_until_ms)
        return self._messages(outputs)

    async def advance_without_blocking(self) -> list[Message]:
        """For a runner that shares its event loop. If it is cancelled, the stage must not be saved."""
        if not self._may_take_seconds():
            return self.advance()
        self.is_in_thread = True
        messages = await asyncio.to_thread(self.advance)
        self.is_in_thread = False
        return messages

    def is_due_a_checkpoint(self) -> bool:
        """Partitions take turns, so that no minute has to save them all."""
        saved, folded = (
            (time_ms // MINUTE_MS + self.partition) // self.minutes_between_checkpoints
            for time_ms in (self.saved_until_ms, self.folded_until_ms)
        )
        return saved < folded

    def checkpoint(self, table: Mapping[bytes, bytes]) -> list[Message]:
        """The writes, in order, that save the stage and then clear older checkpoints from `table`."""
        snapshot = Snapshot(
            self.folded_until_ms, [inbox.cursor for inbox in self.inboxes.values()], self.fold
        )
        self.saved_until_ms = self.folded_until_ms
        writes = checkpoints.save(table, self.partition, self.folded_until_ms, snapshot, self._chain)
        return [Message(self.checkpoint_topic, self.partition, key, value) for key, value in writes]

    def _step(self, start_ms: int, records: list[Any]) -> list[Any]:
        """An outage changes no fold's state. It is passed on to one that has the whole cluster."""
        if not (missed := [each for each in records if type(each) is Outage]):
            return self.fold.step(start_ms, records)
        outputs = self.fold.step(start_ms, [each for each in records if type(each) is not Outage])
        if not isinstance(self.fold, FleetFold | ConsolidationFold):
            return [*missed, *outputs]
        rules = self.fold.cluster.rules  # None before accounting has begun
        return [*(gap_events(missed, rules.cluster, start_ms) if rules else []), *outputs]

    def _batches(self, topic: str, records: Sequence[Change]) -> list[Message]:
        batches = pack(encode_timed(records), self.folded_until_ms, writer=self.partition)
        return [Message(topic, 0, None, batch) for batch in batches]

    def _event(self, event: Event) -> Message:
        key = ledger_key(event) if isinstance(event, LedgerEvent) else event.subject
        return Message(self.topics.of_event(event.type_name()), 0, key.encode(), msgspec.json.encode(event))

    def _may_take_seconds(self) -> bool:
        return False

    def _closed_ms(self) -> int:
        return floor_to(self.slowest().watermark_ms, MINUTE_MS)

    def _next_minute_ms(self) -> int:
        needed_ms = max(self.folded_until_ms, self.fold.next_minute_ms(self.folded_until_ms))
        return min(needed_ms, *(inbox.first_minute_ms() for inbox in self.inboxes.values()))


class NodeStage(Stage):
    fold_type = NodeFold
    # Most of its state changes each minute, and saving it costs half of what folding that minute again does.
    # What it then repeats goes no further than the fleet fold and the dashboard.
    minutes_between_checkpoints = 5

    @classmethod
    def wiring(cls, topics: Topics) -> Wiring:
        inputs = [(topics.samples, Scrape, 1), (topics.lifecycle, LifecycleRecord, 1)]
        return Wiring(inputs, topics.node_checkpoints, topics.partitions)

    def _messages(self, outputs: list[NodeOutput]) -> list[Message]:
        messages = []
        # These go first, so that the dashboard has a minute's usage by the time the fleet fold has passed it.
        if isinstance(self.fold, NodeFold) and self.fold.is_metered():
            for topic, kind in (self.topics.usage, NodeUsage), (self.topics.census, Census):
                messages += self._batches(topic, [each for each in outputs if isinstance(each, kind)])
        for_fleet = [each for each in outputs if not isinstance(each, NodeUsage | Census)]
        return messages + self._batches(self.topics.fleet, for_fleet)


class FleetStage(Stage):
    fold_type = FleetFold

    @classmethod
    def wiring(cls, topics: Topics) -> Wiring:
        inputs = [(topics.fleet, FleetRecord, topics.partitions), (topics.objects, ObjectRecord, 1)]
        return Wiring(inputs, topics.fleet_checkpoints)

    def _messages(self, outputs: list[Event | Repeat | Change]) -> list[Message]:
        events = [
            Message(self.topics.ledger, 0, None, msgspec.json.encode(each))
            if isinstance(each, Repeat)
            else self._event(each)
            for each in outputs
            if not isinstance(each, Change)
        ]
        return events + self._batches(
            self.topics.relay, [each for each in outputs if isinstance(each, Change)]
        )


class AbridgedFleetStage(FleetStage):
    fold_type = AbridgedFleetFold


class ConsolidationStage(Stage):
    """It comes last, so that nothing else ever waits for Karpenter's log."""

    fold_type = ConsolidationFold

    @classmethod
    def wiring(cls, topics: Topics) -> Wiring:
        inputs = [(topics.relay, RelayRecord, 1), (topics.karpenter, KarpenterLine, 1)]
        return Wiring(inputs, topics.consolidation_checkpoints)

    def _messages(self, outputs: list[Event]) -> list[Message]:
        return [self._event(event) for event in outputs]

    def _may_take_seconds(self) -> bool:
        """A running Fallow reviews its advice at each hour's end, and proves that for pools once a day."""
        rules = self.fold.cluster.rules if isinstance(self.fold, ConsolidationFold) else None
        ends_hour = self.folded_until_ms < floor_to(self._closed_ms(), HOUR_MS)
        return bool(rules and rules.advice_period_ms and ends_hour)


STAGES: tuple[type[Stage], ...] = (NodeStage, FleetStage, ConsolidationStage)
ABRIDGED_STAGES: tuple[type[Stage], ...] = (NodeStage, AbridgedFleetStage, ConsolidationStage)


def gap_events(missed: Iterable[Outage], cluster: str, start_ms: int) -> list[LedgerGap]:
    """In the minute in which each began, so before any hour that it touches is closed.

    The partitions of one connector mostly miss the same time, which is then declared once.
    """
    events = []
    for source, since_ms, until_ms in sorted(
        {(each.source, each.since_ms, each.until_ms) for each in missed}
    ):
        start, end = format_time(since_ms), format_time(until_ms)
        summary = f"The {source} connector of {cluster} was out from {start} to {end}."
        head = envelope(LedgerGap, (source, start, end), source, start_ms + MINUTE_MS, cluster)
        events.append(LedgerGap(**head, data=Gap(summary, cluster, source, start, end)))
    return events
