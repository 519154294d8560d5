"""The live connectors, the folds and the reaper together, on a clock that the test moves minute by minute."""

import asyncio
from contextlib import closing, suppress

from common.times import HOUR_MS, MINUTE_MS, floor_to
from connectors.kubernetes.owners.chain import LEADER_WORKER_SET
from schemas.records.control import Delivered
from sinks.ledger.savings import savings_report
from sinks.ledger.selection import Selection
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from streams.folds.consolidation.savings.fold import BEHIND_MS
from tests.sinks.reaper.bench import pod_spec, template, wait_for
from tests.support.kubernetes import Refused
from tests.support.objects import kube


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
    _, stop = chat.slack.messages
    assert "Fallow evicted Pod forgotten-notebook" in stop.text and not stop.buttons
    assert len(chat.slack.whispers) == 1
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
