"""The Kubernetes connector and the stages on one bus, with a stand-in for the watches and the clock."""

import asyncio
from collections import defaultdict

import msgspec

from connectors.bus.reader import read_topic
from connectors.bus.writer import Writer
from connectors.kubernetes import connector
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from fallow.dashboard import sending
from schemas.events.actions import ActionEvent
from schemas.records.samples import Holder, Reading, Scrape
from streams.runtime.local_runner import run_local
from tests.support.objects import node, pod
from tests.support.scene import at, minute_of, ms


class Pipeline:
    """Times are minutes. The connector takes a turn every half minute."""

    def __init__(self, bus, monkeypatch):
        self.bus, self.minute, self.is_watching = bus, 0, True
        self.listeners, self._objects, self._activity = [], [], {}
        self._task, self._slept, self._woken = None, asyncio.Queue(), asyncio.Queue()
        for module in (connector, sending):
            monkeypatch.setattr(module, "now_ms", lambda: ms(self.minute))
        monkeypatch.setattr(connector, "sleep_until", self._sleep)

    async def until_listed(self):
        for each in self._objects:
            self._show(each)

    def is_healthy(self):
        return self.is_watching

    def lists_of_places(self):
        return 1

    def take_silence_ms(self):
        return 0

    def trouble(self):
        return "a watch is down"

    async def start(self, settings):
        """Or starts again."""
        await self.stop()
        self.settings, self.listeners, topics = settings, [], settings.topics()
        self._samples = Writer(self.bus, topics, topics.samples, [0])
        lifecycle = Writer(self.bus, topics, topics.lifecycle, [0])
        self._task = asyncio.create_task(
            connector.KubernetesConnector(settings, self.bus, self, lifecycle).run()
        )
        self._task.add_done_callback(self._slept.put_nowait)
        await self._end_of_turn()

    async def stop(self):
        if self._task:
            self._task.cancel()
            await self._slept.get()
            self._task = None

    def add(self, obj):
        obj["metadata"]["creationTimestamp"] = at(self.minute)
        self._objects.append(obj)
        self._show(obj)
        return obj

    def add_pod(self, name, activity=0.0, **more):
        """With an activity of None it is not measured."""
        self.add(node(f"n-{name}"))
        self.add(pod(f"lab/{name}", f"n-{name}", **more))
        self.set_activity(name, activity)

    def delete_pod(self, name):
        (obj,) = [each for each in self._objects if (each["kind"], each["metadata"]["name"]) == ("Pod", name)]
        self._objects.remove(obj)
        self._show(obj, deleted=True)
        self.set_activity(name, None)

    def set_activity(self, name, activity):
        self._activity[name] = activity

    async def run_to(self, minute):
        while self.minute < minute:
            scrapes = [
                Scrape.of(
                    ms(self.minute),
                    f"n-{name}",
                    [Reading("GPU-0", {"gpu": value}, holders=(Holder("lab", name),))],
                )
                for name, value in self._activity.items()
                if value is not None
            ]
            self.minute += 0.5
            await self._samples.write(scrapes, ms(self.minute))
            self._woken.put_nowait(None)
            await self._end_of_turn()

    async def events(self):
        topics = self.settings.topics()
        await run_local(self.bus, topics, until_ms=ms(int(self.minute)))
        stored = [each async for messages in read_topic(self.bus, topics.action_events) for each in messages]
        events = (msgspec.json.decode(each.value, type=ActionEvent) for each in stored)
        return list({event.id: event for event in events}.values())

    async def stories(self):
        stories = defaultdict(list)
        for event in await self.events():
            stories[event.data.pod].append((minute_of(event.time), event.type_name().rpartition(".")[2]))
        return dict(stories)

    def _show(self, obj, deleted=False):
        for listener in self.listeners:
            listener(Observation(parse_object(obj), ms(self.minute), deleted), obj)

    async def _sleep(self, _time_ms):
        self._slept.put_nowait(None)
        await self._woken.get()

    async def _end_of_turn(self):
        if await self._slept.get():
            ended, self._task = self._task, None
            ended.result()
