"""Keeps every part of the view level with its topic."""

from collections.abc import Callable

from common.bus import Bus
from schemas.events.advice import AdviceEvent
from schemas.events.jobs import JobEvent
from schemas.records.batches import Batch
from schemas.records.control import ControlRecord, Dismissed
from schemas.records.usage import Census, Consumption, NodeUsage
from schemas.topics import Topics
from sinks.view.advice import StandingAdvice
from sinks.view.feed import Feed
from sinks.view.jobs import JobHistory
from sinks.view.reclaims import Reclaims
from sinks.view.trend import Steps, Trend, TrendSpan
from sinks.view.usage import Resources, Usage


class ReadModel:
    def __init__(self, bus: Bus, topics: Topics, *listeners: Callable[[ControlRecord], None]) -> None:
        self.usage, self.trend = Usage(topics.partitions), Trend(topics.partitions)
        self.resources, self.jobs, self.advice = Resources(), JobHistory(), StandingAdvice()
        self.reclaims = Reclaims(bus, topics, self._take_record, *listeners)
        self.log, self.standing = self.reclaims.log, self.reclaims.standing
        self._usage = Feed(bus, topics.usage, Batch[NodeUsage], self.usage.take)
        self._census = Feed(bus, topics.census, Batch[Census], self.trend.take)
        self._resources = Feed(bus, topics.resources, Batch[Consumption], self.resources.take)
        self._jobs = Feed(bus, topics.jobs, JobEvent, self.jobs.take)
        self._advice = Feed(bus, topics.advice_events, AdviceEvent, self.advice.take_event)
        self._events = self._advice, self.reclaims.actions, self._jobs
        feeds = self._usage, self._census, self._resources, self.reclaims.control, *self._events
        self.topics = [feed.topic for feed in feeds]

    @property
    def has_older(self) -> bool:
        return bool(self._unfinished())

    async def read_newer(self, minute_ms: int) -> bool:
        """Reads all that a picture of that minute needs. Returns whether more than usage has changed."""
        if await self._usage.read_newer():
            self.usage.forget_what_has_gone()
        while minute_ms and self._usage.has_older and self.usage.reach.from_ms > minute_ms:
            await self._usage.read_older()
        for feed in self._census, self._advice, self._jobs:
            await feed.read_newer()
        has_changed = await self.reclaims.read_newer()
        return await self._resources.read_newer() or has_changed

    async def read_older(self) -> None:
        """A little more of each history."""
        for feed in self._unfinished():
            await feed.read_older()

    def trend_over(self, steps: Steps) -> TrendSpan:
        return self.trend.over(steps, is_whole=self._census.is_whole)

    def _unfinished(self) -> list[Feed]:
        # Kafka drops only whole segments, so it may have a week of usage, where a day is shown.
        usage = [] if self.usage.has_whole_history else [self._usage]
        return [feed for feed in (self._census, *usage, *self._events) if feed.has_older]

    def _take_record(self, record: ControlRecord) -> None:
        if isinstance(record, Dismissed):
            self.advice.take_request(record)
