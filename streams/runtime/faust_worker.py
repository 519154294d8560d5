"""Runs the stages inside the agents of streams/agents.py, and keeps their checkpoints in the tables.

It leans on internals of the pinned Faust:

- Faust's committed offsets are not in step with its tables, so it would count twice after a
  rebalance. Here a stage's offsets are part of its checkpoint, and the consumer seeks to those.
- Pausing a partition drops what was already fetched. An input that runs ahead is left out of
  each fetch instead.
- Faust only warns when a table write fails. Checkpoints go to the changelog through the bus,
  which waits for the broker.
- Faust skips the record on which an agent raises. Here any error ends the run.
- Faust asks for records in a loop, and a long request could take some across a rebalance and drop them.
  Here a request never waits. The wait is between requests, until the consumer's thread has something.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from common import liveness, readiness
from common.bus import Bus
from schemas.topics import Topics
from streams.runtime import checkpoints
from streams.runtime.stage import STAGES, Stage

# The broker answers a fetch as soon as it has a record. Until then, nothing else can be asked of it.
_SHORT_FETCH_MS, _LONG_FETCH_MS = 100, 2000
_LONE_FETCH_MS = 5000  # for a worker that has every partition, and so has no other's to take over
_CHECKPOINT_PHASE_SECONDS = 15  # into the minute: after the last one was folded, and before the next scrape


class _Bell(asyncio.Event):
    async def wait_at_most(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.set)
        try:
            await self.wait()
        finally:
            timer.cancel()
        self.clear()


@contextmanager
def _uncollected() -> Iterator[None]:
    """Searching checkpoints for cycles, of which they have none, would double the time to load them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves all of it in the oldest generation, unsearched
        gc.enable()


class Worker:
    """The stages of the partitions that this process owns."""

    def __init__(self, app: Any, bus: Bus, topics: Topics, checkpoint_seconds: float) -> None:
        self._app = app
        self._bus = bus
        self._topics = topics
        self._checkpoint_seconds = checkpoint_seconds
        self._checkpoint_period = self._period()
        self._tables = {each.changelog_topic.get_topic_name(): each for each in app.tables.values()}
        # Held from folding until the outputs are sent, so that no checkpoint gets ahead of them.
        self._busy = asyncio.Lock()
        self.stages: dict[TP, Stage] = {}  # by each of their inputs
        wirings = [kind.wiring(topics) for kind in STAGES]
        self._all_inputs = sum(len(each.inputs) * each.partitions for each in wirings)
        self._set_aside: dict[TP, Stage] = {}  # during a rebalance, after which most come back
        self.error: Exception | None = None
        self.moved = _Bell()  # a stage has come, gone, advanced or failed
        self.may_read = _Bell()  # there may be records now that a stage wants

        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_rebalance_complete.connect(self._on_recovered)
        app.transport.Consumer = _Consumer
        app.consumer.worker = self

    @property
    def fetch_wait_ms(self) -> int:
        return _LONE_FETCH_MS if len(self.stages) == self._all_inputs else _LONG_FETCH_MS

    async def fold(self, stream: Any) -> None:
        """An agent's body. Each message goes to the stage of its partition."""
        async for event in stream.events():
            try:
                await self._on_message(event.message)
            except Exception as error:
                self.error = self.error or error
                self.moved.set()

    async def _on_message(self, message: Any) -> None:
        async with self._busy:
            stage = self.stages.get(TP(message.topic, message.partition))
            if stage is None or self.error:
                return
            try:
                await self._bus.send(stage.offer(message.topic, message.offset, message.value or b""))
                while stage.can_advance():
                    # The reaper takes the relay's watermark as proof that the minute's events are out.
                    for _, messages in groupby(
                        await stage.advance_without_blocking(), lambda each: each.topic == self._topics.relay
                    ):
                        await self._bus.send(list(messages))
                    self.moved.set()
                    self.may_read.set()
            except BaseException:
                self.stages = {}  # their state may be ahead of what was sent, so it must not be saved
                raise

    async def checkpoint(self, *, now: bool = False) -> None:
        if not now and self._period() == self._checkpoint_period:
            return
        self._checkpoint_period = self._period()
        async with self._busy:
            for stage in dict.fromkeys(self.stages.values()):
                if stage.is_due_a_checkpoint() or (now and stage.saved_until_ms < stage.folded_until_ms):
                    table = self._tables[stage.checkpoint_topic].data.data
                    writes = stage.checkpoint(table)
                    await self._bus.send(writes)
                    for write in writes:
                        checkpoints.apply(table, write.key, write.value)

    def _period(self) -> float:
        """By the wall clock, so that a checkpoint does not hold up the events of a minute that is closing."""
        seconds = time.time() - _CHECKPOINT_PHASE_SECONDS
        return seconds // self._checkpoint_seconds if self._checkpoint_seconds else seconds

    async def _on_revoked(self, app: Any, *args: Any, **kwargs: Any) -> None:
        readiness.fail("worker", "waiting for its partitions and their checkpoints")
        await self.checkpoint(now=True)
        self._set_aside, self.stages = self.stages, {}
        self.moved.set()

    async def _on_recovered(self, app: Any, **kwargs: Any) -> None:
        # Faust resumes the inputs before it seeks them, and then clears its queues.
        app.consumer.stop_flow()
        try:
            with _uncollected():
                self.stages = self._load(app.consumer.assignment())
            for (topic, partition), stage in self.stages.items():
                inbox, end = stage.inboxes[topic], await self._bus.end_offset(topic, partition)
                if end < inbox.next_offset:
                    raise inbox.lost(f"ends at offset {end}, but was read up to {inbox.next_offset}")
            readiness.confirm("worker")
        except Exception as error:  # recovery would swallow it
            self.error = self.error or error
        self.moved.set()

    def _load(self, assigned: set[TP]) -> dict[TP, Stage]:
        stages: dict[TP, Stage] = {}
        set_aside, self._set_aside = self._set_aside, {}
        for kind in STAGES:
            inputs, changelog, _ = kind.wiring(self._topics)
            # Faust gives one worker the same partition of all topics that have equally many.
            for tp in (tp for tp in assigned if tp.topic == inputs[0][0]):
                stage, table = set_aside.get(tp), self._tables[changelog].data.data
                if stage is None or stage.saved_until_ms != checkpoints.newest_minute_ms(table, tp.partition):
                    stage = kind(self._topics, tp.partition, table)
                stages |= {TP(name, tp.partition): stage for name in stage.inboxes}
        return stages


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    logger = logging.getLogger("faust.consumer")

    def _create_worker_consumer(self, transport: Any) -> Any:
        consumer = super()._create_worker_consumer(transport)
        consumer._fetch_max_wait_ms = _SHORT_FETCH_MS
        consumer._consumer_timeout = _LONE_FETCH_MS / 1000
        return consumer

    async def on_start(self) -> None:
        await super().on_start()
        owner: Any = self.consumer
        fetcher = self._ensure_consumer()._fetcher
        plan_fetches = fetcher._get_actions_per_node

        def after_each_fetch(assignment: Any) -> Any:
            # Once they have been recovered, the changelogs are paused, and their records stay unread.
            if unread := fetcher._records.keys() - owner._paused_partitions:
                self.parent_loop.call_soon_threadsafe(owner.worker.may_read.set)
            # A partition with unread records is left out of the fetch, and must not wait long for the next.
            is_level = not unread and owner.worker.stages and not self.app.rebalancing
            fetcher._fetch_max_wait_ms = owner.worker.fetch_wait_ms if is_level else _SHORT_FETCH_MS
            return plan_fetches(assignment)

        fetcher._get_actions_per_node = after_each_fetch

    async def _fetch_records(self, consumer: Any, *args: Any, **kwargs: Any) -> Any:
        consumer._coordinator.check_errors()  # else only a request that waits would hear of them
        return await super()._fetch_records(consumer, *args, **kwargs)


class _Consumer(driver.Consumer):
    logger = _ConsumerThread.logger
    worker: Worker

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        assigned = self.assignment()
        # One back, so that the stage can check that this is still the topic that it was reading.
        offsets = {
            tp: max(0, stage.inboxes[tp.topic].next_offset - 1)
            for tp, stage in self.worker.stages.items()
            if tp in assigned
        }
        if offsets:
            await self.seek_wait({driver.ensure_aiokafka_TP(tp): offset for tp, offset in offsets.items()})
        return offsets

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        stages = self.worker.stages
        wanted = {
            tp
            for tp in active_partitions or ()
            if self._is_changelog_tp(tp) or (tp in stages and stages[tp].wants(tp.topic))
        }
        # To aiokafka, no partitions means all of them.
        records = await super()._getmany(wanted, 0) if wanted else {}
        if records and not stages:
            liveness.beat("worker")  # it is reading its checkpoints
        if not records:
            await self.worker.may_read.wait_at_most(self.worker.fetch_wait_ms / 1000)
        return records

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust takes a partition that was just assigned for one that is stuck. `StallNotices` does not."""

    def resume_flow(self) -> None:
        super().resume_flow()
        self.worker.may_read.set()
