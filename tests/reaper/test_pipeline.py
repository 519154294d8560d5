"""The live connectors, the folds and the reaper together, on a clock that the test moves minute by minute."""

import asyncio
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from connectors import clock
from connectors.kubernetes.connector import WRITE_EVERY_MS
from connectors.kubernetes.owners import LEADER_WORKER_SET
from fallow.roles import Role
from fallow.run import run_worker
from fallow.sources import run_sources
from schemas.control import Delivered
from schemas.settings import KubernetesSettings
from schemas.times import HOUR_MS, MINUTE_MS, ceil_to, floor_to, parse_time
from sinks.ledger.savings import savings_report
from sinks.ledger.selection import Selection
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from sinks.reaper.activity import folded_until_ms
from streams import local_runner
from streams.folds.savings.fold import BEHIND_MS
from tests.reaper.bench import gpu_node, pod_spec, template, wait_for
from tests.support.exporter import run_exporter
from tests.support.kubernetes import Refused
from tests.support.objects import card_labels, dcgm_lines, kube


class Pipeline:
    def __init__(self, bench, port):
        self.bench, self.port = bench, port
        self.node = f"{bench.namespace}-node"
        self.now_ms = ceil_to(clock.now_ms(), MINUTE_MS) + MINUTE_MS
        self.task = self.chat = None

    def start(self, policy, chat=None, **more):
        """Without `chat`, a Kubernetes Event is the warning."""
        bench, self.chat = self.bench, chat
        (chat or bench).configure(
            reaper={"warn_by_event": True},
            policies=[{"match": {"namespace": bench.namespace}} | policy],
            dcgm={"urls": [f"http://127.0.0.1:{self.port}/metrics"], "interval": "1m"},
            **more,
        )
        # The connectors have a role of their own. The reaper keeps to its two.
        settings = replace(
            bench.settings, kubernetes=KubernetesSettings(kubeconfig=str(bench.plane.kubeconfig))
        )
        sources = run_sources(settings, bench.bus, [Role.KUBERNETES, Role.DCGM], [0])
        self.task = asyncio.gather(sources, run_worker(settings, bench.bus))

    async def run(self, minutes):
        """Returns the reaper's answers."""
        bench, answers = self.bench, []
        while not await bench.bus.end_offset(bench.topics.samples, 0):
            await self.let_it_work()
        for _ in range(minutes):
            self.now_ms += MINUTE_MS
            async with asyncio.timeout(90):
                while await folded_until_ms(bench.bus, bench.settings) < self.now_ms:
                    await self.let_it_work()
            answers += await bench.turn(feed=False)
            if self.chat:
                await self.chat.run(1)
                bench.ahead_ms = 0  # only the minutes move the clock
        return answers

    async def story(self):
        """Each action event as (minutes into its spell, type, owner)."""
        return [
            (
                (parse_time(event["time"]) - parse_time(event["data"]["since"])) // MINUTE_MS,
                event["type"].rpartition(".")[2],
                event["data"]["owner"]["name"],
            )
            for event in await self.bench.read(self.bench.topics.action_events)
        ]

    async def removal_ms(self, pod):
        """Moves the clock slowly, so that even a watch that lags does not date the pod's end much later."""
        async with asyncio.timeout(90):
            while True:
                self.now_ms += WRITE_EVERY_MS
                await self.let_it_work(0.3)
                for batch in await self.bench.read(self.bench.topics.objects):
                    for record in batch["records"]:
                        if (record["type"], record.get("uid")) == ("removed", pod["metadata"]["uid"]):
                            return record["time_ms"]

    async def let_it_work(self, seconds=0.002):
        await asyncio.sleep(seconds)
        assert not self.task.done(), self.task.result()


@pytest.fixture
async def pipeline(bench, monkeypatch):
    """`load` has the utilisation of each pod's card."""

    def metrics():
        for index, (pod, percent) in enumerate(it.load.items()):
            labels = card_labels(it.node, index, f"{bench.namespace}/{pod}")
            yield from dcgm_lines(
                labels, {"DEV_GPU_UTIL": percent, "DEV_TOTAL_ENERGY_CONSUMPTION": it.now_ms}
            )

    with run_exporter(metrics) as port:
        it = Pipeline(bench, port)
        monkeypatch.setattr(clock, "time", SimpleNamespace(time_ns=lambda: it.now_ms * 1_000_000))
        monkeypatch.setattr(clock, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0.002)))
        monkeypatch.setattr(local_runner, "POLL_SECONDS", 0.002)
        taints = [{"key": "own", "effect": "NoSchedule"}]
        bench.plane.create(gpu_node(it.node, 3, spec={"taints": taints}))
        it.here = {
            "nodeSelector": {"kubernetes.io/hostname": it.node},
            "tolerations": [{"operator": "Exists"}],
        }
        yield it
        it.task.cancel()
        await asyncio.gather(it.task, return_exceptions=True)


async def test_the_lab_from_notice_to_eviction(bench, pipeline, chat):
    """Chat takes one step a minute here, so its warning is a little late, and the eviction waits for it."""
    bench.pod("forgotten-notebook", spec={"nodeName": pipeline.node}, annotations={"fallow/owner": "owner"})
    bench.pod("training", spec={"nodeName": pipeline.node})
    bench.scaled("vllm", pod=pipeline.here)
    scaling = {"scaleTargetRef": {"name": "vllm"}, "minReplicaCount": 1}
    bench.create("keda.sh/v1alpha1", "ScaledObject", "vllm", spec=scaling)
    serving = bench.pods("vllm")[0]["metadata"]["name"]
    pipeline.load = {"forgotten-notebook": 0, "training": 90, serving: 0}
    pipeline.start({"reclaim_after": "1h", "evict_bare_pods": True, "apply_to_running": True}, chat)

    assert await pipeline.run(59) == []
    assert bench.kube_events() == [("GpuIdle", "Pod")]
    (message,) = chat.slack.messages
    assert message.channel == "DUOWNER" and "It will be reclaimed" in message.text
    await chat.press(message, "Reclaim now", "USTRANGER")
    assert await pipeline.run(7) == ["applied: evicted"]
    (receipt,) = await chat.control(Delivered)
    assert (receipt.by, receipt.spell) == ("chat", bench.last["spell"])
    assert receipt.sent_ms // 1000 == int(float(message.ts))
    assert "Fallow evicted Pod forgotten-notebook" in message.text and not message.buttons
    assert (len(chat.slack.messages), len(chat.slack.whispers)) == (1, 1)
    assert [pod["metadata"]["name"] for pod in bench.pods()] == ["training", serving]
    story = await pipeline.story()
    assert [each for each in story if each[2] == "forgotten-notebook"][:3] == [
        (30, "warned", "forgotten-notebook"),
        (60, "planned", "forgotten-notebook"),
        (62, "applied", "forgotten-notebook"),
    ]
    assert [each[1:] for each in story if each[2] != "forgotten-notebook"] == [("withheld", "vllm")]


async def test_an_on_demand_reclaim_gets_the_waiting_pod_bound(bench, pipeline):
    """The reaper declines the first choice, whose CPU is at work, and the fold makes another."""
    owners = {name: bench.scaled(name, pod=pipeline.here) for name in ("a", "b", "busy")}
    names = {name: bench.pods(name)[0]["metadata"]["name"] for name in owners}
    pipeline.load = {names["a"]: 0, names["b"]: 0, names["busy"]: 90}
    pipeline.start({"on_demand": {"idle_threshold": "2m"}, "apply_to_running": True})
    assert await pipeline.run(6) == []
    assert await pipeline.story() == []

    urgent = bench.plane.create(kube("scheduling.k8s.io/v1", "PriorityClass", bench.namespace, value=9000))
    spec = pod_spec(priorityClassName=urgent["metadata"]["name"], **pipeline.here)

    def submit():
        with suppress(Refused):  # until admission has heard of the class
            return bench.create("v1", "Pod", "urgent", spec=spec)

    waiting = wait_for(submit, "the pod to be let in")
    wait_for(lambda: bench.plane.get(waiting)["status"].get("conditions"), "the scheduler's refusal")
    for _ in range(10):
        assert await pipeline.run(1) == []
        if story := await pipeline.story():
            break
    ((_, _, first),) = story
    bench.cpu[names[first]] = "1"

    assert await pipeline.run(8) == ["refused: cpu_busy", "applied: stopped"]
    assert bench.last["for_job"]["name"] == "urgent"
    assert wait_for(lambda: bench.plane.get(waiting)["spec"].get("nodeName"), "the binding") == pipeline.node
    replicas = {name: bench.plane.get(owner)["spec"]["replicas"] for name, owner in owners.items()}
    assert replicas == {first: 1, "b" if first == "a" else "a": 0, "busy": 1}


async def test_a_leader_worker_set_goes_down_whole_once_every_pod_is_idle(bench, pipeline):
    """As its controller builds it: the workers' StatefulSet belongs to the leader pod."""
    top = bench.create("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "llm", spec={"replicas": 1})

    def group(name, replicas, owner):
        pods = template(name, **pipeline.here)
        pods["metadata"]["labels"][LEADER_WORKER_SET] = "llm"
        bench.scaled(name, replicas, kind="StatefulSet", spec={"template": pods}, owner=owner)

    group("llm", 1, top)
    group("llm-0", 2, bench.pods()[0] | {"apiVersion": "v1", "kind": "Pod"})
    pipeline.load = {"llm-0": 0, "llm-0-0": 0, "llm-0-1": 90}
    pipeline.start({"window": "2m", "reclaim_after": "4m", "apply_to_running": True})
    assert await pipeline.run(7) == []
    assert [each[1:] for each in await pipeline.story()] == [("withheld", "llm")]

    pipeline.load["llm-0-1"] = 0
    assert await pipeline.run(8) == ["applied: stopped"]
    assert sorted(pod["name"] for pod in bench.last["pods"]) == sorted(pipeline.load)
    assert bench.plane.get(top)["spec"] == {"replicas": 0}
    assert bench.kube_events() == [("GpuIdle", "LeaderWorkerSet"), ("Reclaimed", "LeaderWorkerSet")]


async def test_a_reclaim_ends_in_the_ledgers_savings(bench, pipeline):
    pod = bench.pod("forgotten", spec={"nodeName": pipeline.node})
    pipeline.load = {"forgotten": 0}
    policy = {"window": "2m", "reclaim_after": "4m", "evict_bare_pods": True, "apply_to_running": True}
    pipeline.start(policy, prices=[{"gpu_hour": 2}])
    for _ in range(12):
        if answers := await pipeline.run(1):
            break
    assert answers == ["applied: evicted"]
    freed_ms = await pipeline.removal_ms(pod)

    hour_end_ms = floor_to(freed_ms, HOUR_MS) + HOUR_MS
    pipeline.now_ms = hour_end_ms + BEHIND_MS + MINUTE_MS
    with closing(Ledger(bench.folder / "savings.db")) as ledger:
        rows = []
        async with asyncio.timeout(90):
            while not rows:
                await pipeline.let_it_work(0.05)
                await book_topic(bench.bus, bench.topics, ledger)
                with ledger.reading() as connection:
                    rows = savings_report(connection, ledger.calendar, Selection(), "action").rows
    (row,) = rows
    released, length_ms = row.kinds["released"], hour_end_ms - freed_ms
    assert row.names == (bench.namespace, "Pod/forgotten", bench.last["spell"])
    assert (released.microseconds, released.nanos) == (length_ms * 1000, round(length_ms * 2e9 / HOUR_MS))
    assert row.kinds["realised"].microseconds == 0
