"""Reads the topics into the chat state, and knows whether the state is up to date."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from common import metrics
from common.bus import Bus, Position, Stored
from common.times import DAY_MS, LATEST_MS, MINUTE_MS, SECOND_MS, parse_time
from connectors.bus.reader import last_watermark_ms, read_topic
from schemas.events.actions import ActionEvent, ActionRefused
from schemas.events.advice import AdviceEvent
from schemas.events.budgets import BudgetEvent
from schemas.events.cloudevents import CloudEvent
from schemas.events.consolidation import ConsolidationEvent
from schemas.events.idle import IdleEvent
from schemas.events.stranded import StrandedEvent
from schemas.records.control import ControlRecord, Paused
from schemas.records.dead_letters import DeadLetter
from schemas.topics import Topics
from sinks.chat.clock import Clock
from sinks.chat.state import ChatState
from sinks.chat.store import Store

log = logging.getLogger(__name__)

_OLD_MS = 10 * MINUTE_MS
_SETTLE_MS = 30 * SECOND_MS
_LONGEST_WAIT_MS = 30 * MINUTE_MS  # a pipeline that always lags must not silence chat
_IDS_KEPT_MS = 7 * DAY_MS


class ChatFeed:
    def __init__(self, bus: Bus, topics: Topics, store: Store, state: ChatState, clock: Clock) -> None:
        self._bus = bus
        self._topics = topics
        self._store = store
        self._state = state
        self._clock = clock
        self._positions = store.shelf("positions", Position)
        self._readers: dict[str, tuple[msgspec.json.Decoder[Any], Callable[[Any], None]]] = {
            topics.idle_events: (msgspec.json.Decoder(IdleEvent), state.take_finding),
            topics.stranded_events: (msgspec.json.Decoder(StrandedEvent), state.take_stranded),
            topics.consolidation_events: (msgspec.json.Decoder(ConsolidationEvent), state.take_consolidation),
            topics.action_events: (msgspec.json.Decoder(ActionEvent), state.take_action),
            topics.advice_events: (msgspec.json.Decoder(AdviceEvent), state.take_advice),
            topics.budget_events: (msgspec.json.Decoder(BudgetEvent), state.take_budget),
            topics.control: (msgspec.json.Decoder(ControlRecord), state.take_control),
        }
        self._reading = asyncio.Lock()
        self._backlog_from_ms = self._backlog_until_ms = 0
        self._is_worker_behind = False  # since an old event came
        self.batches = 0  # read so far

    async def resume(self) -> None:
        """Starts over if a topic was replaced or has lost unread messages, since an end may be missing."""
        for topic, position in self._positions.items():
            if topic not in self._readers or not await self._continues(topic, position):
                log.warning("%s does not go on from where chat left it, so all is read again", topic)
                with self._store.transaction():
                    self._positions.clear()
                    self._state.clear()
                    self._store.forget_ids(LATEST_MS)
                return

    async def read_to_end(self) -> None:
        async with self._reading:
            if self._is_worker_behind:
                await self._follow_worker()
            for topic in self._readers:
                offset = self._positions[topic].offset + 1 if topic in self._positions else 0
                # On Kafka, fetching nothing makes the other roles of this process wait.
                if offset < (end := await self._bus.end_offset(topic, 0)):
                    async for messages in read_topic(self._bus, topic, offset):
                        await self._take_all(topic, messages)
                        metrics.READ_OFFSETS["chat", topic] = messages[-1].offset + 1
                metrics.READ_OFFSETS["chat", topic] = end

    def is_current(self) -> bool:
        """Not while the worker is catching up, since it will soon void most of its old events."""
        now_ms = self._clock.now_ms()
        return now_ms >= min(self._backlog_until_ms, self._backlog_from_ms + _LONGEST_WAIT_MS)

    def expire(self) -> None:
        with self._store.transaction():
            self._state.expire(self._clock.now_ms())
            self._store.forget_ids(self._clock.now_ms() - _IDS_KEPT_MS)

    async def _continues(self, topic: str, position: Position) -> bool:
        end = await self._bus.end_offset(topic, 0)
        messages = await self._bus.fetch(topic, 0, position.offset) if position.offset < end else []
        if messages and messages[0].offset == position.offset:
            return Position.of(messages[0]) == position
        return (messages[0].offset if messages else end) == position.offset + 1

    async def _take_all(self, topic: str, messages: list[Stored]) -> None:
        decoder, take = self._readers[topic]
        now_ms, letters = self._clock.now_ms(), []
        with self._store.transaction():
            for offset, _, value in messages:
                try:
                    record = decoder.decode(value)
                    is_new = self._store.is_new(f"{type(record).__name__}/{record.id}", now_ms)
                    # A refusal keeps its id when it turns final, and so do the daily copies of a pause.
                    if is_new or isinstance(record, ActionRefused | Paused):
                        take(record)
                    # A budget's event is as old as the last booking, which says nothing about the workers.
                    is_folded = isinstance(record, CloudEvent) and topic != self._topics.budget_events
                    if is_folded and parse_time(record.time) < now_ms - _OLD_MS:
                        self._note_backlog(now_ms)
                except (ValueError, RecursionError) as error:
                    letters.append(DeadLetter.of(f"{topic}/0", offset, str(error), value))
            self._positions[topic] = Position.of(messages[-1])
        self.batches += 1
        metrics.DEAD_LETTERS.add("chat", count=len(letters))
        for letter in letters:
            log.error("not told: %s", letter)
        await self._bus.send([letter.message(self._topics) for letter in letters])

    def _note_backlog(self, now_ms: int) -> None:
        if now_ms >= self._backlog_until_ms and not self._is_worker_behind:
            self._backlog_from_ms = now_ms
        self._backlog_until_ms, self._is_worker_behind = now_ms + _SETTLE_MS, True

    async def _follow_worker(self) -> None:
        """It may fold for a long time with no event, or be started again, so silence proves nothing."""
        watermark_ms, now_ms = await last_watermark_ms(self._bus, self._topics.relay), self._clock.now_ms()
        self._is_worker_behind = 0 < watermark_ms < now_ms - _OLD_MS
        if self._is_worker_behind:
            self._note_backlog(now_ms)
