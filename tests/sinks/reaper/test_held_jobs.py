"""The reaper checks again that a reclaim on demand would start its job."""

import pytest
from msgspec.structs import replace

from common import metrics
from schemas.events.actions import ActionMissed, WaitingJob
from tests.sinks.reaper.bench import pod_spec
from tests.support.queues import V1BETA1, pod_set, refused


@pytest.mark.parametrize(
    ("status", "why"),
    [
        (
            refused("ClusterQueue main is inactive", "Inadmissible"),
            "Kueue says: ClusterQueue main is inactive",
        ),
        (refused(admissionChecks=[{"name": "budget", "state": "Pending"}]), "admission check budget"),
        ({}, "Kueue has not tried it yet"),
    ],
)
async def test_nothing_is_stopped_for_a_workload_that_room_would_not_start(bench, status, why):
    bench.create(V1BETA1, "Workload", "held", spec={"podSets": [pod_set(1)]}, status=status)
    job = WaitingJob("workload", bench.namespace, "held", 9000)
    await bench.plan(pod := bench.pod("idle"), [pod], trigger="demand", for_job=job)
    assert await bench.turn() == ["refused: not_needed"]
    assert why in bench.last["summary"]
    assert bench.plane.get(pod) == pod


async def test_a_pod_is_stopped_for_a_workload_that_lacks_only_room(bench):
    bench.create(V1BETA1, "Workload", "next", spec={"podSets": [pod_set(1)]}, status=refused())
    job = WaitingJob("workload", bench.namespace, "next", 9000)
    await bench.plan(pod := bench.pod("idle"), [pod], trigger="demand", for_job=job)
    assert await bench.turn() == ["applied: evicted"]


def urgent(bench):
    bench.create("v1", "Pod", "waits", spec=pod_spec(1000))
    return {"trigger": "demand", "for_job": WaitingJob("pod", bench.namespace, "waits", 9000)}


@pytest.mark.parametrize(("priority", "answer"), [(8999, "applied: evicted"), (9000, "refused: priority")])
async def test_a_victim_whose_kueue_priority_was_raised_is_spared(bench, priority, answer):
    pod = bench.pod("idle")
    bench.create(V1BETA1, "Workload", "own", spec={"priority": priority}, owner=pod)
    await bench.plan(pod, [pod], **urgent(bench))
    assert await bench.turn() == [answer]


@pytest.mark.parametrize("obstacle", ["none", "cpu", "cap"])
async def test_all_of_a_jobs_victims_are_stopped_or_none(bench, obstacle):
    bench.configure({"actions_per_hour": 1 if obstacle == "cap" else 10})
    pods, demand = [bench.pod("first"), bench.pod("second")], urgent(bench)
    bench.cpu["second"] = "1" if obstacle == "cpu" else "0"
    for pod in pods:
        await bench.plan(pod, [pod], **demand)
    answers = await bench.turn() + await bench.turn(2)
    assert [bench.plane.get(pod) is None for pod in pods] == [obstacle == "none"] * 2
    assert ("refused: others_stay" in answers) is (obstacle != "none")


async def test_an_outcome_is_counted_once_whatever_is_repeated_or_restarted(bench):
    action = await bench.plan(pod := bench.pod("idle"), [pod], **urgent(bench))
    await bench.turn()
    before = metrics.DEMAND_OUTCOMES.values["missed", "no_room"]
    for _ in range(2):
        await bench.tell(ActionMissed, replace(action, reason="no_room"))
    await bench.turn()
    bench.restart()
    await bench.turn()
    assert metrics.DEMAND_OUTCOMES.values["missed", "no_room"] == before + 1
