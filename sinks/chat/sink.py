"""Runs the chat role.

Events are never forwarded. They change the state, the state gives the notices that should stand now,
and the delivery makes the chats agree with those. So a backlog says only what is still true.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import aiohttp

from common import liveness, metrics, readiness
from common.bus import Bus
from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS
from schemas.settings.chat import ChatSettings
from schemas.settings.config import Settings
from sinks.chat.advice import AdviceDigest
from sinks.chat.alerts import alert_notices
from sinks.chat.budgets import budget_notices
from sinks.chat.buttons import Buttons
from sinks.chat.clock import Clock
from sinks.chat.delivery import Delivery
from sinks.chat.digest import Digest
from sinks.chat.dry_run import DryRun
from sinks.chat.feed import ChatFeed
from sinks.chat.notice import Link, Notice
from sinks.chat.people import People
from sinks.chat.send_queues import SendQueues, describe
from sinks.chat.slack_api import SlackApi
from sinks.chat.slack_socket import listen
from sinks.chat.state import ChatState
from sinks.chat.store import Store
from sinks.chat.workloads import WorkloadNotices

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_RESTART_SECONDS = 30
_REQUEST_SECONDS = 20


async def run_chat(settings: Settings, bus: Bus, clock: Clock | None = None) -> None:
    clock = clock or Clock()
    with closing(Store(Path(settings.state_dir) / "chat.db")) as store:
        while True:
            try:
                async with open_chat(settings, bus, store, clock) as chat:
                    with liveness.watched("chat"):
                        while True:
                            await chat.tick()
                            readiness.confirm("chat")
                            liveness.beat()
                            await clock.sleep(_TICK_SECONDS)
            except FallowError:
                raise
            except Exception as error:  # the ledger may share this process
                log.error("chat starts again in %d s, after %s", _RESTART_SECONDS, describe(error))
                readiness.fail("chat", "starting again after an error, which is in the log")
                await clock.sleep(_RESTART_SECONDS)


@asynccontextmanager
async def open_chat(settings: Settings, bus: Bus, store: Store, clock: Clock) -> AsyncIterator["Chat"]:
    if settings.chat is None:
        raise FallowError("the chat role needs a chat section in the config.")
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
        chat = Chat(settings, settings.chat, bus, store, session, clock)
        await chat.feed.resume()
        listening = asyncio.create_task(chat.listen())
        try:
            yield chat
        finally:
            listening.cancel()
            await asyncio.gather(listening, chat.lanes.close(), return_exceptions=True)


class Chat:
    def __init__(
        self,
        settings: Settings,
        chat: ChatSettings,
        bus: Bus,
        store: Store,
        session: aiohttp.ClientSession,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._chat = chat
        self._cluster = settings.cluster
        self._topics = settings.topics()
        self._bus = bus
        self._clock = clock
        began_ms = store.shelf("state", int).setdefault("began_ms", clock.now_ms())
        self._api = SlackApi(chat.slack, session, clock) if chat.slack else None
        self._people = People(self._api, chat, clock) if self._api else None
        self._state = ChatState(store)
        self._dry_run = dry_run = DryRun(settings.reaper, chat, self._state)
        self._workloads = WorkloadNotices(settings, chat, self._state, dry_run, began_ms)
        self._digest = Digest(store, self._state, chat, dry_run, self._cluster, began_ms)
        self._advice = AdviceDigest(store, self._state.advice, chat, dry_run, self._cluster, began_ms)
        self._delivery = Delivery(store, chat, self._cluster, session, self._api, self._people, clock)
        self.feed = ChatFeed(bus, self._topics, store, self._state, clock)
        self.lanes = SendQueues(clock)
        self._notices: dict[str, Notice] = {}
        self._notices_as_of = (-1, -1)  # batches read, and the minute
        self._expire_at_ms = 0
        for service in ("slack", *chat.webhooks) if chat.slack else chat.webhooks:
            metrics.DELIVERIES.expect(service)
            metrics.CHAT_FAILURES.expect(service)

    async def tick(self) -> None:
        await self.feed.read_to_end()
        if not self.feed.is_current():
            return
        if self._expire_at_ms <= self._clock.now_ms():
            self._expire_at_ms = self._clock.now_ms() + HOUR_MS
            self.feed.expire()
        notices = self._current_notices()
        self.lanes.offer(self._delivery.jobs(notices))
        if receipts := self._delivery.receipts(notices):
            await self._bus.send([receipt.message(self._topics) for receipt in receipts])

    async def listen(self) -> None:
        if self._api and self._people and self._chat.slack and (app_token := self._chat.slack.app_token):
            buttons = Buttons(self._bus, self._topics, self._api, self._people, self._notice_at, self._clock)
            await listen(self._api, app_token, buttons.take, self._clock)

    async def _notice_at(self, channel: str, ts: str) -> Notice | None:
        """As it is by the very latest events, which its message may not show yet."""
        await self.feed.read_to_end()
        notice_id, now_ms = self._delivery.notice_id_at(channel, ts), self._clock.now_ms()
        keys = (key for key in self._state.workloads if notice_id in self._workloads.ids_of(key))
        if key := next(keys, None):
            notice = self._workloads.notice(key, now_ms)
            return notice if notice.id == notice_id else None
        # While chat catches up, no new edition may be written.
        return next((each for each in self._advice.written(now_ms) if each.id == notice_id), None)

    def _current_notices(self) -> dict[str, Notice]:
        now_ms = self._clock.now_ms()
        if (as_of := (self.feed.batches, now_ms // MINUTE_MS)) != self._notices_as_of:
            notices = [self._workloads.notice(key, now_ms) for key in self._state.workloads]
            others = [
                *alert_notices(self._state, self._chat, self._cluster, now_ms),
                *budget_notices(self._state, self._settings, self._chat),
                *self._digest.notices(now_ms),
                *self._advice.notices(now_ms),
            ]
            dry_run = self._dry_run
            notices += [
                dry_run.diverted(it) if dry_run.covers(it.audience.namespace) else it for it in others
            ]
            if self._chat.help_url:
                link = Link.to("Help", self._chat.help_url)
                for notice in notices:
                    notice.links.append(link)
            self._notices, self._notices_as_of = {notice.id: notice for notice in notices}, as_of
        return self._notices
