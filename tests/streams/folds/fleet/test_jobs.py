"""Waits and outcomes, by job and by shape."""

import pytest

from tests.support.objects import GPU, kube
from tests.support.queues import RACK, admitted, condition, pod_set, queues, waiting_pod, workload
from tests.support.scene import at


def ran(start, end=None, restarts=0):
    state = (
        {"terminated": {"startedAt": at(start), "finishedAt": at(end)}}
        if end
        else {"running": {"startedAt": at(start)}}
    )
    return {"containerStatuses": [{"state": state, "restartCount": restarts}]}


def test_a_wait_is_split_by_what_the_job_was_waiting_for(scene):
    for name in ("n1", "n2"):
        scene.node(name, 8, labels={RACK: name})
    scene.pod("lab/a", "n1", {GPU: 4}, end=30)
    scene.pod("lab/b", "n2", {GPU: 4})
    scene.pod("lab/c", "n2", {GPU: 1}, end=10)
    _, _, queue, _ = [scene.add(each) for each in queues(quotas={"gpu": 4})]
    gang = scene.add(workload("lab/gang", pod_set(8, required=RACK)), start=2.5)
    queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["nominalQuota"] = 8
    scene.see(35, "MODIFIED", queue)
    scene.see(36, "MODIFIED", gang | {"status": {"conditions": [condition("QuotaReserved", at(36))]}})
    scene.see(38, "MODIFIED", gang | {"status": admitted({"n1": 8}, at(38))})
    (job,) = [job for job in scene.replay().told("job.started") if job["kind"] == "workload"]
    minutes = {cause: seconds / 60 for cause, seconds in job["wait_seconds"].items()}
    assert minutes == {"total": 35.5, "shortage": 7.5, "fragmentation": 20, "quota": 5, "other": 3}
    assert job["shape"] == f"8 x 1 GPU within {RACK}"


def test_percentiles_are_over_all_jobs_of_a_shape(scene):
    scene.node("n1", 1)
    scene.pod("lab/first", "n1", {GPU: 1}, start=-60)
    for minutes in range(1, 21):
        pod = scene.add(waiting_pod(f"lab/p{minutes}", {GPU: 2}))
        scene.see(minutes, "MODIFIED", pod | {"spec": pod["spec"] | {"nodeName": "elsewhere"}, "status": {}})
    (shape,) = scene.replay().summary.shapes.figures()
    assert (shape.started, shape.wait_p50_seconds, shape.wait_p95_seconds) == (20, 600, 1140)
    assert shape.wait_seconds["shortage"] == 60 * 210


@pytest.mark.parametrize(
    ("status", "deleted", "hours"),
    [
        ({"phase": "Succeeded"} | ran(0, 30), False, {"succeeded": 1}),
        ({"phase": "Succeeded"} | ran(15, 30, restarts=2), False, {"succeeded": 0.5, "retried": 0.5}),
        ({"phase": "Failed"} | ran(0, 30), False, {"failed": 1}),
        ({"phase": "Failed", "reason": "Evicted"}, False, {"preempted": 1}),
        (
            {"phase": "Failed", "conditions": [condition("DisruptionTarget")]} | ran(0, 30),
            True,
            {"preempted": 1},
        ),
        ({"phase": "Failed"} | ran(0, 30), True, {"stopped": 1}),
        ({"phase": "Succeeded"} | ran(0, 30), True, {"stopped": 1}),
    ],
)
def test_what_came_of_a_pods_gpu_hours(scene, status, deleted, hours):
    scene.node("n1", 2)
    pod = scene.pod("lab/a", "n1", {GPU: 2})
    pod["metadata"] |= {"deletionTimestamp": at(30)} if deleted else {}
    scene.see(30, "MODIFIED", pod | {"status": status})
    (shape,) = scene.replay().summary.shapes.figures()
    assert {outcome: each for outcome, each in shape.gpu_hours.items() if each} == hours


def test_each_admission_of_a_workload_counts_and_its_pods_do_not(scene):
    scene.node("n1", 4, labels={RACK: "a"})
    job = scene.add(kube("batch/v1", "Job", "lab/train"))
    gang = scene.add(workload("lab/job-train", pod_set(4), owner=job))
    scene.pod("lab/train-0", "n1", owner=job, start=1, end=50)

    def now(minute, status):
        scene.see(minute, "MODIFIED", gang | {"status": status})

    now(1, admitted({"n1": 4}, at(1)))
    now(16, {"conditions": [condition("Evicted", at(16), reason="Preempted")]})
    again = admitted({"n1": 4}, at(18))
    again["conditions"] += [condition("Evicted", at(18), status="False"), condition("Requeued", at(16))]
    now(18, again)
    now(48, again | {"conditions": [*again["conditions"], condition("Finished", at(48), reason="Succeeded")]})
    result = scene.replay()
    assert [job["wait_seconds"]["total"] for job in result.told("job.started")] == [60, 120]
    assert [(job["outcome"], job["gpu_hours"]) for job in result.told("job.ended")] == [
        ("preempted", 1),
        ("succeeded", 2),
    ]


@pytest.mark.parametrize("pod_minute", [0, 2])
def test_a_workloads_replicas_count_as_their_part_of_a_card(scene, pod_minute):
    scene.node("n1", 1, resources={GPU: 4}, labels={RACK: "a", f"{GPU}.replicas": "4"})
    job = scene.add(kube("batch/v1", "Job", "lab/train"))
    gang = scene.add(workload("lab/job-train", pod_set(2), owner=job))
    scene.pod("lab/train-0", "n1", owner=job, start=pod_minute, end=31)
    status = admitted({"n1": 2}, at(1))
    scene.see(1, "MODIFIED", gang | {"status": status})
    finished = [*status["conditions"], condition("Finished", at(31), reason="Succeeded")]
    scene.see(31, "MODIFIED", gang | {"status": status | {"conditions": finished}})
    assert [job["gpu_hours"] for job in scene.replay().told("job.ended")] == [0.25]


def test_what_started_or_ended_before_the_period_is_not_news(scene):
    scene.node("n1", 2, start=-90)
    scene.pod("lab/old", "n1", start=-60, end=-30)
    scene.pod("lab/running", "n1", start=-60, end=30)
    assert [(job["type"], job["name"], job["gpu_hours"]) for job in scene.replay().told("job.")] == [
        ("ended", "running", 1.5)
    ]
