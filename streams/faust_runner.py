"""Runs the stages as Faust agents, with their checkpoints in Faust tables.

This is the only module that knows Faust, and it leans on internals of the pinned version:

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
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import faust
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from schemas import readiness
from schemas.bus import Bus
from schemas.settings import KafkaSettings
from schemas.topics import Topics
from streams import checkpoints
from streams.stage import STAGES, Stage
from streams.stalls import StallNotices

_LOOK_SECONDS = 5  # for what wakes nobody, such as a crash inside Faust
# The broker answers a fetch as soon as it has a record. Until then, nothing else can be asked of it.
_SHORT_FETCH_MS, _LONG_FETCH_MS = 100, 2000
_CHECKPOINT_PHASE_SECONDS = 15  # into the minute: after the last one was folded, and before the next scrape
_STOP_SECONDS = 15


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


class _Worker:
    """The stages of the partitions that this process owns."""

    def __init__(self, app: Any, bus: Bus, topics: Topics, checkpoint_seconds: float) -> None:
        self._app = app
        self._bus = bus
        self._topics = topics
        self._checkpoint_seconds = checkpoint_seconds
        self._checkpoint_period = self._period()
        self._tables: dict[str, Any] = {}
        # Held from folding until the outputs are sent, so that no checkpoint gets ahead of them.
        self._busy = asyncio.Lock()
        self.stages: dict[TP, Stage] = {}  # by each of their inputs
        self._set_aside: dict[TP, Stage] = {}  # during a rebalance, after which most come back
        self.error: Exception | None = None
        self.moved = _Bell()  # a stage has come, gone, advanced or failed
        self.may_read = _Bell()  # there may be records now that a stage wants

        for kind in STAGES:
            inputs, changelog, partitions = kind.wiring(topics)
            self._declare(
                changelog.rpartition(".")[2], [topic for topic, _, _ in inputs], changelog, partitions
            )
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_rebalance_complete.connect(self._on_recovered)

    def _declare(self, name: str, inputs: list[str], changelog: str, partitions: int) -> None:
        raw = {"key_type": bytes, "value_type": bytes, "partitions": partitions}
        changelog_topic = self._app.topic(changelog, acks=False, allow_empty=True, **raw)
        self._tables[changelog] = self._app.Table(name, changelog_topic=changelog_topic, **raw)

        async def agent(stream: Any) -> None:
            async for event in stream.events():
                try:
                    await self._on_message(event.message)
                except Exception as error:
                    self.error = self.error or error
                    self.moved.set()

        self._app.agent(self._app.topic(*inputs, allow_empty=True, **raw), name=name)(agent)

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
                        stage.advance(), lambda each: each.topic == self._topics.relay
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
        consumer._consumer_timeout = _LONG_FETCH_MS / 1000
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
            fetcher._fetch_max_wait_ms = _LONG_FETCH_MS if is_level else _SHORT_FETCH_MS
            return plan_fetches(assignment)

        fetcher._get_actions_per_node = after_each_fetch

    async def _fetch_records(self, consumer: Any, *args: Any, **kwargs: Any) -> Any:
        consumer._coordinator.check_errors()  # else only a request that waits would hear of them
        return await super()._fetch_records(consumer, *args, **kwargs)


class _Consumer(driver.Consumer):
    logger = _ConsumerThread.logger
    worker: _Worker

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
        if not records:
            await self.worker.may_read.wait_at_most(_LONG_FETCH_MS / 1000)
        return records

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust takes a partition that was just assigned for one that is stuck. `StallNotices` does not."""

    def resume_flow(self) -> None:
        super().resume_flow()
        self.worker.may_read.set()


async def run_faust(
    bus: Bus,
    topics: Topics,
    settings: KafkaSettings,
    client_options: Mapping[str, Any],
    *,
    until_ms: int | None = None,
    progress: Callable[[int], None] | None = None,
    watch: Callable[[Collection[Stage]], None] | None = None,
) -> None:
    """Runs one worker until cancelled, or until it has published everything before `until_ms`."""
    with tempfile.TemporaryDirectory(prefix="fallow-faust-") as datadir:
        app = _app(topics, settings, client_options, datadir)
        worker = _Worker(app, bus, topics, settings.checkpoint_every.seconds)
        app.transport.Consumer = _Consumer
        app.consumer.worker = worker
        notices = StallNotices()
        starting = asyncio.create_task(app.start())
        try:
            while True:
                if error := worker.error or app.crash_reason or (starting.done() and starting.exception()):
                    raise error
                await worker.checkpoint()
                notices.check(set(worker.stages.values()))
                if watch:
                    watch(set(worker.stages.values()))
                if last := worker.stages.get(TP(topics.relay, 0)):
                    if progress:
                        progress(last.folded_until_ms)
                    if until_ms is not None and last.folded_until_ms >= until_ms:
                        return
                await worker.moved.wait_at_most(min(_LOOK_SECONDS, settings.checkpoint_every.seconds or 1))
        finally:
            starting.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    # Saved now, so that the next version to run does not decide these minutes again.
                    await worker.checkpoint(now=True)
                    await app.stop()


def _app(topics: Topics, settings: KafkaSettings, client_options: Mapping[str, Any], datadir: str) -> Any:
    return faust.App(
        f"{topics.prefix}.workers",
        broker=[f"kafka://{server}" for server in client_options["bootstrap_servers"]],
        broker_credentials=_credentials(client_options),
        broker_session_timeout=settings.session_timeout.seconds,
        broker_heartbeat_interval=min(1.0, settings.session_timeout.seconds / 4),
        broker_commit_interval=10,  # the group's offsets only show its lag
        datadir=datadir,
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        table_standby_replicas=0,
        stream_buffer_maxsize=64,  # messages are large
        stream_recovery_delay=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,  # it would serve the tables to anyone
    )


def _credentials(options: Mapping[str, Any]) -> Any:
    tls = options.get("ssl_context")
    if tokens := options.get("sasl_oauth_token_provider"):
        return faust.auth.OAuthCredentials(oauth_cb=tokens, ssl_context=tls)
    if mechanism := options.get("sasl_mechanism"):
        username, password = options["sasl_plain_username"], options["sasl_plain_password"]
        return faust.auth.SASLCredentials(
            username=username, password=password, ssl_context=tls, mechanism=mechanism
        )
    return faust.auth.SSLCredentials(tls) if tls else None
