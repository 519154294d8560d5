"""Times every page and API route of `fallow run --role dashboard`, on Kafka, with a simulated fleet.

The present goes through the real connector code and folds. The history repeats one of its minutes: a day of
each pod's use and 30 days of the fleet's, with 30 days of jobs, actions and advice, and two months of the
ledger.

With --shared, most cards are cut into MIG instances or time-sliced replicas, each with a pod of its own.
--waiting sets the length of the queue, of which a fifth are Kueue's gangs.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import aiohttp
import msgspec

from benchmarks import ledger as month
from common.bus import Message
from common.ids import derive_id
from common.times import DAY_MS, HOUR_MS, MINUTE_MS, format_time
from connectors.bus.kafka import kafka_bus
from connectors.bus.kafka_topics import ensure_topics
from connectors.bus.sqlite import SqliteBus
from connectors.bus.writer import Writer
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from fallow.config import load_settings
from fallow.storage import ledger_location, topic_specs
from schemas.events.jobs import Finished, JobEnded, JobStarted, Started, Wait
from schemas.records.batches import Batch, encode_timed, pack
from schemas.records.samples import Holder, Reading, Scrape
from schemas.records.usage import Census, Consumption, NodeUsage
from sinks.ledger.booking import book
from sinks.ledger.store import Ledger
from streams.runtime.local_runner import run_local
from streams.runtime.stage import FleetStage, NodeStage
from tests.support import advice, objects, queues
from tests.support.command import running, write_config
from tests.support.kafka import run_kafka

CARDS, RACK_NODES, RACK = 8, 16, "example.com/rack"
MIG, SLICES, REPLICAS = "nvidia.com/mig-1g.10gb", 7, 4
OTHER_PODS_A_NODE, PEOPLE = 10, 500
GPUS_A_WAITING_JOB, GPUS_AN_ITEM, GPUS_A_POOL = 50, 2, 500
JOBS_A_GPU_DAY, ACTIONS_A_GPU_DAY, SHAPES = 1, 0.25, 30
FIRST_MINUTES, NEW_MINUTES = 6, 5
START_MS = month.END_MS - 6 * HOUR_MS
RANGES = "24h", "30d"
LARGEST = "namespace=namespace-0&kind=PyTorchJob&name=pretrain"
TOKEN = "simulated-" * 4  # of a person who is a member of every namespace, so that all of it is theirs
SEARCHES = "namespace-0/pretrain-7", "person-7", "e"  # a pod, an owner, and nearly everything
SEARCHED = "nodes", "workloads", "pods", "topology", "waiting", "advice", "actions", "me"
ROUTES = [
    *(f"{page}?range={each}" for page in ("/", "/control", "/topology") for each in RANGES),
    "/control?search=train&sort=gpu_percent",
    "/me",
    "/topology?page=6",
    "/topology?page=9",
    "/topology?job=pod/namespace-1/next-1",
    "/topology?job=workload/namespace-0/next-0",
    "/topology?jobs.page=1000000",
    *(f"/?nodes.search={each}&workloads.search={each}" for each in SEARCHES),
    *(f"/topology?search={each}&jobs.search={each}" for each in SEARCHES),
    *(f"/{page}?search={each}" for page in ("me", "pods", "advice", "actions") for each in SEARCHES),
    f"/workload?{LARGEST}",
    "/pods",
    "/pod?namespace=namespace-0&name=pretrain-0",
    "/advice",
    "/advice?search=train-4&risk=low",
    "/costs",
    "/costs?month=2026-08",
    "/actions",
    "/actions?search=team-7",
    *(f"/api/v1/{name}?range={each}" for name in ("overview", "frameworks", "shapes") for each in RANGES),
    *(f"/api/v1/{name}?page_size=500" for name in ("nodes", "workloads", "pods", "topology", "waiting")),
    *(f"/api/v1/{name}?page_size=500&search=e" for name in SEARCHED),
    "/api/v1/topology?page_size=500&page=2",
    "/api/v1/workloads/namespace-0/PyTorchJob/pretrain",
    "/api/v1/pods/namespace-0/pretrain-0",
    "/api/v1/advice?page_size=500",
    "/api/v1/costs",
    "/api/v1/actions?page_size=500&search=team-7",
    "/api/v1/freshness",
    "/api/v1/policies",
]


class Fleet:
    """A tenth of its nodes run one job. Of the other cards about 85% are held, and a fifth of those idle."""

    def __init__(self, gpus, waiting, shared):
        self.rng, self.objects = random.Random(1), []
        self.units = {}  # by node: the holder of each card or part of one, and whether it works
        self._cuts = {}  # by node: the units in each card
        for number in range(month.NAMESPACES):
            self._add(
                objects.kube("v1", "Namespace", f"namespace-{number}", labels={"team": f"team-{number % 50}"})
            )
        nodes, names = gpus // CARDS, count()
        pretrain = self._add(objects.kube("kubeflow.org/v1", "PyTorchJob", "namespace-0/pretrain"))
        for number in range(nodes):
            cut = (1, SLICES, REPLICAS)[3 * number // nodes] if shared else 1
            node = self._node(number, cut)
            if number < max(1, nodes // 10):
                self._pod(f"namespace-0/pretrain-{number}", node, CARDS, owner=pretrain)
            while (left := CARDS * cut - len(self.units[node])) and self.rng.random() > 0.06 / cut**1.5:
                size = min(left, self.rng.choice([1, 1, 1, 1, 2, 2, 4])) if cut == 1 else 1
                labels = {"fallow/framework": self.rng.choice(["notebook", "serving", "training"])}
                self._pod(f"{self._namespace()}/train-{next(names)}", node, size, labels=labels)
            for index in range(OTHER_PODS_A_NODE):
                self._add(objects.pod(f"{self._namespace()}/agent-{number}-{index}", node, {"cpu": "100m"}))
        quota = queues.cluster_queue(quotas={"gpu": gpus})
        for each in queues.topology([RACK, queues.HOST]), queues.flavor(), quota:
            self._add(each)
        self._add(queues.local_queue("namespace-0/main"))
        for number in range(waiting):
            self._add(self._waiting_job(number))

    def scrapes(self, time_ms):
        def reading(uuid, held, signal="gpu", **part):
            activity = self.rng.uniform(0.3, 1) * any(works for _, works in held)
            values = {signal: activity, "memory_mib": 8000.0 * bool(held)}
            return Reading(uuid, values, holders=tuple(holder for holder, _ in held), **part)

        def readings(node, card):
            uuid, cut = f"GPU-{node}-{card}", self._cuts[node]
            held = self.units[node][card * cut : (card + 1) * cut]
            if cut != SLICES:
                return [reading(uuid, held)]
            return [reading(uuid, held[i : i + 1], "graphics", instance=str(i), slices=1) for i in range(cut)]

        return [
            Scrape.of(
                time_ms,
                node,
                [each for card in range(CARDS) for each in readings(node, card)],
            )
            for node in self.units
        ]

    def consumptions(self, time_ms):
        pods = {(holder.namespace, holder.pod) for held in self.units.values() for holder, _ in held}
        return [
            Consumption(
                time_ms=time_ms, namespace=namespace, name=name, cpu_millicores=900, memory_bytes=2**34
            )
            for namespace, name in [*(("", node) for node in self.units), *sorted(pods)]
        ]

    def _namespace(self):
        return f"namespace-{self.rng.randrange(month.NAMESPACES)}"

    def _add(self, obj):
        obj["metadata"] |= {
            "uid": derive_id(len(self.objects)),
            "creationTimestamp": format_time(START_MS - DAY_MS),
        }
        self.objects.append(obj)
        return obj

    def _waiting_job(self, number):
        """One in ten asks for what no node has, and one in ten for more than is free."""
        asked = {objects.GPU: 8, "cpu": 100 + number % 80}
        if number % 5 == 0:
            pods = queues.pod_set(2 + number % 7, asked, required=RACK) if number % 10 == 0 else None
            return queues.workload(f"namespace-0/next-{number}", pods or queues.pod_set(200 + number, asked))
        spec = {"nodeSelector": {RACK: "none"}} if number % 10 == 9 else None
        return queues.waiting_pod(f"namespace-{number % month.NAMESPACES}/next-{number}", asked, spec=spec)

    def _node(self, number, cut):
        name, model = f"node-{number:04d}", list(month.POOLS)[number % len(month.POOLS)]
        labels = {
            RACK: f"rack-{number // RACK_NODES}",
            "nvidia.com/gpu.product": model,
            "nvidia.com/gpu.memory": "81920",
        }
        if cut == REPLICAS:
            labels |= {"nvidia.com/gpu.replicas": str(cut), "nvidia.com/gpu.sharing-strategy": "time-slicing"}
        resources = {MIG if cut == SLICES else objects.GPU: CARDS * cut, "cpu": 192, "memory": "2Ti"}
        spec = {"taints": [{"key": "dedicated", "effect": "NoSchedule"}]} if number % 20 == 19 else None
        self._add(objects.node(name, CARDS, labels=labels, resources=resources, spec=spec))
        self.units[name], self._cuts[name] = [], cut
        return name

    def _pod(self, name, node, units, **metadata):
        cut, person = self._cuts[node], {"fallow/owner": f"person-{self.rng.randrange(PEOPLE)}"}
        asked = {MIG if cut == SLICES else objects.GPU: units, "cpu": 8 * units // cut, "memory": "16Gi"}
        self._add(objects.pod(name, node, asked, annotations=person, **metadata))
        works = "owner" in metadata or self.rng.random() > 0.2
        self.units[node] += [(Holder(*name.split("/")), works)] * units


class Pipeline:
    """The folds run here, on a scratch bus, and what they write is passed on."""

    def __init__(self, fleet, settings, scratch):
        self.fleet, self.topics, self.scratch = fleet, settings.topics(), scratch
        self.until_ms, self._offsets = START_MS, defaultdict(int)
        self._partitions = {each.name: each.partitions for each in topic_specs(settings)}
        self._records = Records(settings)
        self._records.enforce(settings.reclaim_rules(), START_MS, START_MS - 2 * DAY_MS)
        self._records.view.add(settings.fleet_rules(START_MS))
        for obj in fleet.objects:
            self._records.see(Observation(parse_object(obj), START_MS))

    async def minutes(self, minutes):
        """The messages of the next minutes, by topic."""
        topics, start_ms = self.topics, self.until_ms
        self.until_ms += minutes * MINUTE_MS
        scrapes = [
            each for ms in range(start_ms, self.until_ms, MINUTE_MS) for each in self.fleet.scrapes(ms)
        ]
        lifecycle, things = self._records.drain()
        for topic, partitions, records in [
            (topics.samples, topics.partitions, scrapes),
            (topics.lifecycle, topics.partitions, lifecycle),
            (topics.objects, 1, things),
            (topics.resources, 1, self.fleet.consumptions(self.until_ms)),
        ]:
            writer = Writer(self.scratch, topics, topic, range(partitions))
            await writer.resume(START_MS)
            await writer.write(records, self.until_ms)
        await run_local(self.scratch, topics, kinds=[NodeStage, FleetStage], until_ms=self.until_ms)
        found = defaultdict(list)
        for topic in (
            topics.samples,  # these three have the evidence on a workload's and a pod's page
            topics.lifecycle,
            topics.node_checkpoints,
            topics.usage,
            topics.census,
            topics.resources,
            topics.action_events,
            topics.fleet_checkpoints,
        ):
            for partition in range(self._partitions[topic]):
                while stored := await self.scratch.fetch(topic, partition, self._offsets[topic, partition]):
                    found[topic] += [Message(topic, partition, each.key, each.value) for each in stored]
                    self._offsets[topic, partition] = stored[-1].offset + 1
        return found


def earlier_minutes(messages, kind, length_ms):
    """The first minute of each writer, again for each minute before it."""
    minutes = defaultdict(list)
    for batch in (msgspec.json.decode(each.value, type=Batch[kind]) for each in messages):
        minutes[batch.writer] += [record for record in batch.records if record.time_ms == START_MS]
    drafts = [each for writer, own in minutes.items() for each in pack(encode_timed(own), 0, writer)]
    for time_ms in range(START_MS - length_ms, START_MS, MINUTE_MS):
        for draft in drafts:
            dated = draft.replace(b"%d" % START_MS, b"%d" % time_ms)
            dated = dated.replace(b'"watermark_ms":0', b'"watermark_ms":%d' % (time_ms + MINUTE_MS))
            yield Message(messages[0].topic, 0, None, dated)


def earlier_actions(messages, gpus):
    drafts = [json.loads(each.value) for each in messages]
    for index, time_ms in enumerate(spread(gpus * ACTIONS_A_GPU_DAY)):
        event = drafts[index % len(drafts)] | {"id": derive_id("action", index), "time": format_time(time_ms)}
        yield Message(messages[0].topic, 0, None, msgspec.json.encode(event))


def earlier_jobs(topic, gpus, length_ms):
    rng = random.Random(2)
    for index, time_ms in enumerate(spread(gpus * JOBS_A_GPU_DAY, length_ms)):
        job = "", "pod", "namespace-1", f"job-{index}", str(index), "team-1", f"{index % SHAPES + 1} x 8 GPUs"
        head, seconds = {"source": "", "subject": "", "time": format_time(time_ms)}, rng.expovariate(1 / 600)
        for event in (
            JobStarted(
                id=derive_id("started", index), **head, data=Started(*job, Wait(seconds, seconds, 0, 0, 0))
            ),
            JobEnded(
                id=derive_id("ended", index), **head, data=Finished(*job, "succeeded", head["time"], 8, 0)
            ),
        ):
            yield Message(topic, 0, None, msgspec.json.encode(event))


def earlier_advice(topics, gpus):
    """Each item once a week, and a review each hour."""
    use = {name: [0.5 * hour for hour in range(7 * 24)] for name in ("size_gpus", "held_gpus", "busy_gpus")}
    use |= {"step_minutes": 60, "cost_per_month": "730", "floor_gpus": 8, "floor_per_month": "73"}
    for hour, time_ms in enumerate(spread(24)):
        for number in range(hour % (7 * 24), gpus // GPUS_AN_ITEM, 7 * 24):
            yield advice.message(topics, time_ms, "updated", advice.item(f"train-{number}", str(number)))
        since = format_time(time_ms - 7 * DAY_MS)
        pools = [use | {"name": f"pool-{number}", "since": since} for number in range(gpus // GPUS_A_POOL)]
        yield advice.message(topics, time_ms, "reviewed", advice.review(time_ms, pools=pools))


def spread(a_day, length_ms=30 * DAY_MS):
    return range(START_MS - length_ms, START_MS, round(DAY_MS / a_day))


def book_hours(settings, gpus, hours_ms):
    events = month.events(gpus // CARDS, hours_ms)
    with closing(Ledger(ledger_location(settings))) as ledger:
        while batch := list(islice(events, month.STATEMENTS_AT_ONCE)):
            with ledger.writing() as connection:
                assert not book(connection, ledger.calendar, batch)


async def write_history(bus, pipeline, gpus, most_ms):
    topics, present = pipeline.topics, await pipeline.minutes(FIRST_MINUTES)
    for history in (
        earlier_minutes(present[topics.usage], NodeUsage, min(most_ms, DAY_MS)),
        earlier_minutes(present[topics.census], Census, min(most_ms, 30 * DAY_MS)),
        earlier_actions(present[topics.action_events], gpus),
        earlier_jobs(topics.jobs, gpus, min(most_ms, 30 * DAY_MS)),
        earlier_advice(topics, gpus),
    ):
        # About a minute at a time, since larger batches would compress better than live ones do.
        while messages := list(islice(history, topics.partitions)):
            await bus.send(messages)
    for messages in present.values():
        await bus.send(messages)


class Visitor:
    def __init__(self, http, process):
        self.http, self.seconds, self.cpu_seconds = http, defaultdict(list), defaultdict(list)
        self._schedule = Path(f"/proc/{process.pid}/schedstat")

    def loop_seconds(self):
        """The CPU time of the dashboard's main thread."""
        return int(self._schedule.read_text().split()[0]) / 1e9

    async def freshness(self):
        async with self.http.get("/api/v1/freshness") as response:
            return await response.json()

    async def until(self, holds):
        """Asks for everything, one request after another, until the freshness `holds`, and then once more."""
        is_last = False
        while not is_last:
            is_last = holds(await self.freshness())
            for route in ROUTES:
                is_own = route.partition("?")[0].endswith("/me")
                headers = {"Authorization": f"Bearer {TOKEN}"} if is_own else None
                began, cpu_before = time.perf_counter(), self.loop_seconds()
                async with self.http.get(route, headers=headers) as response:
                    await response.read()
                assert response.status == 200, route
                self.seconds[route].append(time.perf_counter() - began)
                self.cpu_seconds[route].append(self.loop_seconds() - cpu_before)

    def take_seconds(self):
        seconds, self.seconds = self.seconds, defaultdict(list)
        return seconds


def as_of(freshness, source):
    return next(each["as_of"] for each in freshness["sources"] if each["name"] == source)


def usage_of(process):
    """Its CPU seconds so far, and its peak memory in MB."""
    ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return sum(map(int, ticks)) / 100, int(peak_kib) * 1024 / 1e6


async def measure(process, log, bus, pipeline, settings, gpus):
    began = time.perf_counter()
    while not (url := re.search(r"dashboard is at (http://[\d.:]+)", log.read_text())):
        assert process.poll() is None
        await asyncio.sleep(0.05)
    async with aiohttp.ClientSession(url[1]) as http:
        visitor = Visitor(http, process)
        for what, holds in {
            "the present": lambda it: as_of(it, "objects"),
            "the costs": lambda it: as_of(it, "ledger"),
            "all history": lambda it: not it["reading_history"],
        }.items():
            while not holds(await visitor.freshness()):
                await asyncio.sleep(0.1)
            seconds, cpu_seconds = time.perf_counter() - began, usage_of(process)[0]
            print(f"  from the start to {what}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU", flush=True)
            await visitor.until(lambda _: True)
            if what == "the present":
                starting = visitor.take_seconds()
        overview = await (await http.get("/api/v1/overview?range=30d")).json()
        assert set(overview["chart"]["total_cards"]) - {None} == {gpus // CARDS * CARDS}

        for minute in range(NEW_MINUTES):
            hour_ms = START_MS + minute * HOUR_MS
            for messages in (new := await pipeline.minutes(1)).values():
                if messages is new[pipeline.topics.fleet_checkpoints]:
                    book_hours(settings, gpus, [hour_ms])
                await bus.send(messages)
            await visitor.until(lambda it: as_of(it, "objects") == format_time(pipeline.until_ms))
        booked_until = format_time(START_MS + NEW_MINUTES * HOUR_MS)
        await visitor.until(lambda it: as_of(it, "ledger") == booked_until)
    print(f"  peak memory: {usage_of(process)[1]:,.0f} MB")
    print(f"  {'ms':<58}  at start    median   slowest  CPU, med  CPU, max")
    for route, seconds in visitor.seconds.items():
        figures, cpu = [starting[route][0]], visitor.cpu_seconds[route]
        figures += [statistics.median(seconds), max(seconds), statistics.median(cpu), max(cpu)]
        print(f"  {route[:57]:<58}" + "".join(f"{each * 1000:10.0f}" for each in figures))
    every = [each for seconds in (*starting.values(), *visitor.seconds.values()) for each in seconds]
    print(f"  slowest of {len(every):,} requests: {max(every) * 1000:.0f} ms")


def config_in(folder, brokers):
    return write_config(
        folder,
        cluster="bench",
        state_dir=str(folder),
        window="2m",
        topology=[RACK],
        prices=[{"gpu_hour": 2}],
        policies=[{"reclaim_after": "8m", "evict_bare_pods": True}],
        kafka={"brokers": brokers},
        dashboard={
            "tokens": {"own": {"token": TOKEN, "role": "owner", "person": "person-7"}},
            "namespaces": {"*": {"users": ["person-7"]}},
        },
    )


async def run(folder, brokers, options):
    config, gpus = config_in(folder, brokers), options.gpus
    waiting = options.waiting or gpus // GPUS_A_WAITING_JOB
    settings, fleet = load_settings(config, {}), Fleet(gpus, waiting, options.shared)
    await ensure_topics(settings.kafka, topic_specs(settings))
    # Three hours of each day are enough to give a month most of its rollups, which are all that is read.
    book_hours(settings, gpus, range(month.START_MS - 31 * DAY_MS, START_MS, 8 * HOUR_MS))
    with closing(SqliteBus(folder / "scratch.db", topic_specs(settings), durable=False)) as scratch:
        async with kafka_bus(settings.kafka) as bus:
            await write_history(
                bus, pipeline := Pipeline(fleet, settings, scratch), gpus, options.chart_hours * HOUR_MS
            )
            pods = len({holder for held in fleet.units.values() for holder, _ in held})
            print(f"{gpus:,} GPUs, {pods:,} GPU pods and {waiting:,} waiting jobs", flush=True)
            with running(
                log := folder / "dashboard.log", "run", "-c", config, "--role", "dashboard"
            ) as process:
                await measure(process, log, bus, pipeline, settings, gpus)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_000)
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--waiting", type=int, help=f"jobs; by default one for {GPUS_A_WAITING_JOB} GPUs")
    parser.add_argument("--chart-hours", type=int, default=720, help="the most history of charts and jobs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kafka").mkdir()
        with run_kafka(Path(folder) / "kafka") as broker:
            asyncio.run(run(Path(folder), broker.brokers, options))


if __name__ == "__main__":
    main()
