"""A small cluster that changes all the time, on a real API server, with a record of what really happened."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from common.times import format_time
from connectors.clock import now_ms
from tests.support import objects
from tests.support.exporter import run_exporter
from tests.support.kubernetes import Refused, run_control_plane

NAMESPACE, HOOKED_NAMESPACE = "lab", "hooked"  # the second is told through a webhook, where there is one
_NODES, _CARDS = 6, 8
_MOST_JOBS = 8
_SCRAPE_SECONDS = 0.1


@dataclass
class Life:
    name: str
    pod: dict = field(repr=False)
    card: tuple
    percent: int
    born_ms: int
    ended_ms: int | None = None  # if the lab itself has ended it


class Lab:
    """Busy jobs come and go, one pod works throughout, and Karpenter logs a line every second."""

    def __init__(self, run, plane):
        self.plane = plane
        self.lives = []
        self.logged = []  # the node of each line of Karpenter's
        self.log_file = run.folder / "karpenter-controller.log"
        self.on_line = lambda _: None
        self.changing = asyncio.Lock()  # whoever stops the API server holds it
        self.scraping = set()  # the exporters that are answering now
        self._run = run
        self._free = [(f"gpu-{node}", card) for card in range(_CARDS) for node in range(_NODES)]
        self._numbers = count()

    @classmethod
    async def start(cls, run):
        (run.folder / "kubernetes").mkdir()
        lab = cls(run, await run.enter(run_control_plane(run.folder / "kubernetes")))
        for namespace in NAMESPACE, HOOKED_NAMESPACE:
            lab.plane.create(objects.kube("v1", "Namespace", namespace, labels={"team": "vision"}))
        for number in range(_NODES):
            lab.plane.create(objects.node(f"gpu-{number}", _CARDS))
        lab.log_file.touch()
        await lab.add_pod("steady", 95)
        return lab

    def exporter(self, name):
        """Returns its URL. It is slow, so that a fault can fall inside a scrape."""

        def metrics():
            self.scraping.add(name)
            time.sleep(_SCRAPE_SECONDS)
            self.scraping.discard(name)
            for life in [life for life in self.lives if not life.ended_ms]:
                fields = {"DEV_GPU_UTIL": life.percent, "DEV_TOTAL_ENERGY_CONSUMPTION": now_ms()}
                yield from objects.dcgm_lines(
                    objects.card_labels(*life.card, f"{life.pod['metadata']['namespace']}/{life.name}"),
                    fields,
                )

        # Not by its address, which is that of any node with a stand-in kubelet.
        return f"http://localhost:{self._run.stack.enter_context(run_exporter(metrics))}/metrics"

    def named(self, kind):
        return [life for life in self.lives if life.name.startswith(kind)]

    async def add_pod(self, kind, percent, namespace=NAMESPACE):
        async with self.changing:
            name, card = f"{kind}-{next(self._numbers)}", self._free.pop(0)
            pod = objects.pod(f"{namespace}/{name}", card[0])
            pod["spec"]["terminationGracePeriodSeconds"] = 0  # no kubelet would confirm its end
            born_ms = now_ms()
            self.lives.append(
                life := Life(name, await asyncio.to_thread(self.plane.create, pod), card, percent, born_ms)
            )
            return life

    async def end_pod(self, life):
        async with self.changing:
            try:
                await asyncio.to_thread(self.plane.delete, life.pod)
            except Refused as error:
                raise AssertionError(f"{life.name} was at work, and somebody has removed it") from error
            life.ended_ms = now_ms()
            self._free.append(life.card)

    async def present(self):
        """The names of the pods that the API server has."""
        async with self.changing:
            pods = await asyncio.to_thread(self.plane.request, "GET", "/api/v1/pods")
        return {pod["metadata"]["name"] for pod in pods["items"]}

    async def run_jobs(self, ending):
        """Until the event is set, and then ends them all."""
        running = []
        while running or not ending.is_set():
            if ending.is_set() or self._run.chance.random() < len(running) / _MOST_JOBS:
                await self.end_pod(running.pop(self._run.chance.randrange(len(running))))
            else:
                running.append(await self.add_pod("job", 90))
            with suppress(TimeoutError):
                await asyncio.wait_for(ending.wait(), 3)

    async def write_log(self, ending):
        while not ending.is_set():
            self.logged.append(f"gone-{len(self.logged)}")
            line = {"level": "INFO", "time": format_time(now_ms()), "message": "deleted node"}
            with self.log_file.open("a") as log:
                print(text := json.dumps(line | {"Node": {"name": self.logged[-1]}}), file=log)
            self.on_line(text)
            await asyncio.sleep(1)
