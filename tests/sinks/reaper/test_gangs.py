"""The reaper checks again that it ends no gang, and that a gang which it makes room for still waits."""

import pytest

from schemas.events.actions import WaitingJob
from tests.sinks.reaper.bench import pod_spec
from tests.support.gangs import KAI

REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


@pytest.mark.parametrize(
    ("minimum", "answer"),
    [(1, "applied: evicted"), (2, "refused: other_pods"), (None, "refused: other_pods")],
)
async def test_a_pod_is_not_taken_from_a_gang(bench, minimum, answer):
    if minimum:
        bench.create(KAI, "PodGroup", "gang", spec={"minMember": minimum})
    idle, _ = (bench.pod(name, annotations={"pod-group-name": "gang"}) for name in ("idle", "works"))
    await bench.plan(idle, [idle])
    assert await bench.turn() == [answer]


@pytest.mark.parametrize("state", ["waits", "started", "has no queue"])
async def test_a_pod_is_stopped_only_for_a_gang_that_lacks_room(bench, state):
    said = [{"reasons": [{"reason": "QueueDoesNotExist"}]}] * (state == "has no queue")
    bench.create(KAI, "PodGroup", "next", spec={"minMember": 1}, status={"schedulingConditions": said})
    spec = pod_spec(schedulerName="kai-scheduler", nodeName="gpu-1" * (state == "started"))
    bench.create("v1", "Pod", "member", spec=spec, status=REFUSED, annotations={"pod-group-name": "next"})
    job = WaitingJob("podgroup", bench.namespace, "next", 9000)
    await bench.plan(pod := bench.pod("idle"), [pod], trigger="demand", for_job=job)
    assert await bench.turn() == ["applied: evicted" if state == "waits" else "refused: not_needed"]
