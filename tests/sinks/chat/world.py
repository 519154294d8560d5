"""The chat role with a real bus, the stand-in for Slack, and a clock that the test moves."""

import asyncio
import itertools
import os
import shutil
from contextlib import AsyncExitStack, closing

import msgspec

from common.bus import Message
from common.times import MINUTE_MS, SECOND_MS, format_time, parse_time
from fallow.config import load_settings
from schemas.events.idle import Event
from schemas.records.control import ControlRecord
from sinks.chat.clock import Clock
from sinks.chat.sink import open_chat
from sinks.chat.store import Store
from tests.support.command import write_config
from tests.support.slack import APP_TOKEN, BOT_TOKEN

NOON_MS = parse_time("2026-09-17T12:00:00Z")
CHAT = {
    "people": {"owner": "UOWNER"},
    "teams": {"vision": {"channel": "CVISION", "members": ["UMATE", "SVISION"]}},
    "namespaces": {"research-*": {"channel": "CRESEARCH", "members": ["URESEARCH"]}},
    "default_channel": "CDEFAULT",
    "sre_channel": "CSRE",
    "admins": ["UADMIN"],
}


def drop_proxies(monkeypatch):
    """slack-sdk would use one even for loopback."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


class SetClock(Clock):
    def __init__(self):
        self.time_ms = NOON_MS

    def now_ms(self):
        return self.time_ms

    async def sleep(self, seconds):
        until_ms = self.time_ms + seconds * SECOND_MS
        while self.time_ms < until_ms:
            await asyncio.sleep(0.001)


class World:
    def __init__(self, folder, clock, bus, slack):
        self.folder, self.clock, self.bus, self.slack = folder, clock, bus, slack
        slack.channels |= {"CVISION", "CRESEARCH", "CDEFAULT", "CSRE"}
        slack.groups["SVISION"] = ["UGROUPED"]
        self.chat = None
        self._stack = AsyncExitStack()
        self._numbers = itertools.count()
        self.configure()

    def configure(self, *, switched_on=("*",), buttons=True, reaper=(), budgets=(), dashboard=(), **chat):
        slack = {"bot_token": BOT_TOKEN, "api_url": f"{self.slack.url}/api/"}
        config = write_config(
            self.folder,
            cluster="lab",
            budgets=budgets,
            dashboard=dict(dashboard),
            state_dir=self.folder / "state",
            reaper={"namespaces": list(switched_on), **dict(reaper)},
            chat={"slack": slack | {"app_token": APP_TOKEN if buttons else None}, **CHAT, **chat},
        )
        self.settings = load_settings(config, {})
        self.topics = self.settings.topics()

    async def start(self):
        store = self._stack.enter_context(closing(Store(self.folder / "state" / "chat.db")))
        self.chat = await self._stack.enter_async_context(
            open_chat(self.settings, self.bus, store, self.clock)
        )

    async def stop(self, *, lose_state=False):
        await self._stack.aclose()
        self.chat = None
        if lose_state:
            shutil.rmtree(self.folder / "state")

    async def run(self, seconds=6):
        """Runs the role second by second, each time until its requests are answered."""
        if self.chat is None:
            await self.start()
        for _ in range(seconds):
            await self.chat.tick()
            await self.chat.lanes.finish()
            self.clock.time_ms += SECOND_MS

    async def later(self, minutes):
        self.clock.time_ms += minutes * MINUTE_MS
        await self.run()

    async def until(self, look, step_ms=0):
        """For what happens in the background. The limit only keeps a failure from hanging."""
        async with asyncio.timeout(20):
            while not look():
                self.clock.time_ms += step_ms
                await asyncio.sleep(0.002)

    def time(self, minutes=0):
        return format_time(self.clock.time_ms + minutes * MINUTE_MS)

    async def emit(self, type_name, data):
        """Writes an event, checked against the schema. Returns its message."""
        envelope = {"id": f"event-{next(self._numbers)}", "source": "lab", "subject": "", "time": self.time()}
        event = msgspec.convert({"type": f"fallow.{type_name}", "data": data, **envelope}, Event)
        message = Message(self.topics.of_event(event.type_name()), 0, None, msgspec.json.encode(event))
        await self.bus.send([message])
        return message

    def action(self, name="web", *, kind="Deployment", spell=None, **more):
        pod = {
            "name": f"{name}-0",
            "uid": f"uid-{name}",
            "node": "gpu-1",
            "finding": "idle",
            "devices": ["0"],
        }
        return {
            "summary": "The fold's own words.",
            "namespace": "shop",
            "pod": pod["name"],
            "action": "reclaim",
            "reason": "idle",
            "spell": spell or f"spell-{name}",
            "trigger": "time",
            "owner": {"kind": kind, "name": name, "api_version": "apps/v1", "uid": f"owner-{name}"},
            "pods": [pod | {"since": self.time(-30)}],
            "team": None,
            "person": None,
            "framework": None,
            "rule": {"id": "rule", "name": "policies[0]", "threshold": 0.05, "window_minutes": 10},
            "since": self.time(-30),
            "due": self.time(45),
            "lead_seconds": 1800,
            "gpus": 2,
            "cost_per_hour": "2.012",
            "currency": "USD",
            "list_price": False,
            "losses": ["what is in memory"],
        } | more

    def finding(self, name="web", **more):
        return {
            "summary": f"{name} does little.",
            "namespace": "shop",
            "pod": f"{name}-0",
            "pod_uid": f"uid-{name}",
            "node": "gpu-1",
            "team": None,
            "workload": f"Deployment/{name}",
            "finding": "idle",
            "since": self.time(-10),
            "standby": False,
            "standby_reason": None,
            "gpus": 1,
            "cost_per_hour": "1.006",
            "currency": "USD",
            "list_price": False,
            "evidence": {"window_minutes": 10, "threshold_percent": 5, "devices": []},
        } | more

    async def warn(self, name="web", **more):
        await self.emit("action.warned", action := self.action(name, **more))
        return action

    async def control(self, kind):
        messages = await self.bus.fetch(self.topics.control, 0, 0)
        records = [msgspec.json.decode(each.value, type=ControlRecord) for each in messages]
        return [record for record in records if isinstance(record, kind)]

    async def push(self, payload):
        """Sends a press, and waits until it has been acknowledged, and passed on or answered."""
        await self.until(lambda: self.slack.sockets)
        before = await self._outcomes()
        envelope_id = await self.slack.push(payload)
        await self.until(lambda: envelope_id in self.slack.acknowledged)
        async with asyncio.timeout(20):
            while await self._outcomes() == before:
                await asyncio.sleep(0.002)

    async def press(self, message, label, user):
        await self.push(self.slack.press_of(message, label, user))

    async def _outcomes(self):
        return await self.bus.end_offset(self.topics.control, 0), len(self.slack.whispers)
