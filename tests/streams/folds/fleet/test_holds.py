"""Workloads that wait for something that no release of GPUs can give. The messages are Kueue's."""

import pytest
from msgspec import yaml

from connectors.kubernetes.kueue.reasons import why_no_release_helps
from connectors.kubernetes.parsing import parse_object
from streams.placement.demand import waiting_jobs
from tests.streams.folds.fleet.reclaim.cast import BARE, running
from tests.support.objects import GPU, node
from tests.support.queues import (
    HOST,
    NO_ROOM,
    cluster_queue,
    condition,
    flavor,
    local_queue,
    no_flavor,
    pod_set,
    queues,
    refused,
    topology,
    waiting_pod,
    workload,
)
from tests.support.scene import at
from tests.support.surveys import cluster_of, verdict

NODES = [node("n1", 2), node("n2", 2)]
IN_USE = f"insufficient unused quota for {GPU} in flavor gpu, 2 more needed"
UNCOVERED = "resource ephemeral-storage unavailable in ClusterQueue"
NONE_FIT = 'topology "fabric" doesn\'t allow to fit any of 1 pod(s). Total nodes: 2; excluded: '
BYPASSED = "Bypassed scheduling evaluation because an equivalent workload recently failed"
PREEMPTED = (
    "Preempted to accommodate a workload (UID: 1, JobUID: 2) due to prioritization in the ClusterQueue"
)


def requeued(status, minute):
    return condition("Requeued", at(minute), status=status)


LACKS_ROOM = [
    refused(),
    refused(no_flavor(IN_USE)),
    refused(no_flavor(IN_USE, NO_ROOM)),
    refused(no_flavor(f"flavor cpu doesn't match node affinity, {IN_USE}")),
    refused(no_flavor(f'{NONE_FIT}resource "{GPU}": 1, taint "team=a:NoSchedule": 1')),
    refused(no_flavor('topology "fabric" doesn\'t allow to fit; 1/2 slice(s) fit on level rack')),
    refused(reason="WaitingForQuota"),
    refused(BYPASSED, "TopologyPlacementFailed"),
    refused(None, "Pending", requeued("True", -1), requeueState={"count": 1, "requeueAt": at(-1)}),
    refused(admissionChecks=[{"name": "budget", "state": "Ready"}]),
]
UNDECIDED = [
    {},
    refused(f"{no_flavor(IN_USE)}. Pending the preemption of 1 workload(s)"),
    refused("Workload no longer fits after processing another workload"),
    refused(BYPASSED, "WaitingForQuota"),
    refused(PREEMPTED, "Pending", condition("Evicted", reason="Preempted", message=PREEMPTED)),
]
HELD = [
    refused("ClusterQueue main is inactive", "Inadmissible"),
    refused("ClusterQueue main is inactive", "Suspended"),
    refused("ClusterQueue main not found"),
    refused("LocalQueue main doesn't exist", "Misconfigured"),
    refused("Workload namespace doesn't match ClusterQueue selector"),
    refused("resources didn't satisfy LimitRange constraints: requests must not be above the limitRange max"),
    refused("waiting for all admitted workloads to be in PodsReady condition", "Waiting"),
    refused("", "OnHold"),
    refused("a cause that a later release has brought"),
    refused(BYPASSED, "NoMatchingFlavor"),
    refused(no_flavor(UNCOVERED)),
    refused(no_flavor(IN_USE, UNCOVERED)),
    refused(no_flavor('Flavor "plain" does not support TopologyAwareScheduling')),
    refused(no_flavor("untolerated taint {spot true NoSchedule <nil>} in flavor gpu")),
    refused(no_flavor(f"no topology domains at level: {HOST}"), "TopologyPlacementFailed"),
    refused(no_flavor(f'{NONE_FIT}nodeSelector: 1, taint "team=a:NoSchedule": 1')),
    refused(None, "Pending", requeued("False", -1)),
    refused(None, "Pending", requeued("True", -9), requeueState={"count": 2, "requeueAt": at(30)}),
    refused(None, "Pending", condition("WaitingForReplacementPods")),
    refused(None, "Pending", condition("DeactivationTarget")),
    refused(admissionChecks=[{"name": "budget", "state": "Pending"}]),
    refused(admissionChecks=[{"name": "budget", "state": "Retry"}]),
]


def wide(name="wide", status=None, *, minute=-5, gpus=3, **spec):
    made = workload(f"lab/{name}", pod_set(1, {GPU: gpus}), status=status, **spec)
    made["metadata"]["creationTimestamp"] = at(minute)
    return made


def held(*objects):
    """Those that take no room from the jobs behind them."""
    return {job.name for job in waiting_jobs(cluster_of([*NODES, *objects]), held_too=True) if job.held}


@pytest.mark.parametrize("status", [*LACKS_ROOM, *UNDECIDED, *HELD])
def test_a_workload_goes_by_kueues_word(status):
    job = wide(status=status)
    found = verdict(*NODES, *queues([HOST]), job)
    assert found.cause == "topology" if status in LACKS_ROOM else found == "held"
    assert bool(why_no_release_helps(parse_object(job))) == (status not in LACKS_ROOM)


def test_a_gated_workload_is_held():
    job = wide(status=refused())
    job["metadata"]["annotations"] = {"kueue.x-k8s.io/admission-gated-by": "example.com/approval"}
    assert held(*queues([HOST]), job) == {"wide"}


@pytest.mark.parametrize("kind", ["ClusterQueue", "LocalQueue"])
@pytest.mark.parametrize(
    ("policy", "active", "is_held"),
    [
        ("None", "True", False),
        ("Hold", "True", True),
        ("HoldAndDrain", "True", True),
        ("Novel", "True", True),
        ("None", "False", True),
    ],
)
def test_a_stopped_queue_holds_a_workload_whose_message_is_stale(kind, policy, active, is_held):
    objects = queues([HOST])
    queue = next(each for each in objects if each["kind"] == kind)
    queue["spec"]["stopPolicy"] = policy
    queue["status"] = {"conditions": [condition("Active", status=active)]}
    assert bool(held(*objects, wide(status=refused()))) is is_held


def evicted(reason):
    return refused(None, "Pending", condition("Evicted", at(-1), reason=reason))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (wide("other", refused(), minute=-9), {"wide"}),
        (wide("other", refused(), minute=-1), {"other"}),
        (wide("other", refused(), minute=-1, priority=1), {"wide"}),
        (wide("other", {}), {"other"}),
        (wide("other", refused(no_flavor(UNCOVERED)), minute=-9), {"other", "wide"}),
        (wide("other", refused(no_flavor(IN_USE)), minute=-9, gpus=0), {"wide"}),
        (wide("other", refused(None, "Pending", requeued("False", -1)), minute=-9), {"other"}),
        (wide("other", evicted("Preempted"), minute=-9), {"wide"}),
        (wide("other", evicted("PodsReadyTimeout"), minute=-9), {"other"}),
        (wide("other", refused(), minute=-9, active=False), set()),
    ],
)
def test_under_strict_fifo_only_the_head_can_be_stranded(other, expected):
    assert held(*queues([HOST], queueingStrategy="StrictFIFO"), other, wide(status=refused())) == expected
    assert "wide" not in held(*queues([HOST]), other, wide(status=refused()))


def test_a_workload_that_kueue_passes_over_shares_the_fate_of_its_like():
    jobs = wide("tried", refused(no_flavor(UNCOVERED))), wide("like", {}), wide("unlike", {}, gpus=4)
    assert held(*queues([HOST]), *jobs) == {"tried", "like"}


@pytest.mark.parametrize(("cpu_quota", "blocked"), [(1, True), (2, False)])
def test_quota_in_another_resource_group_counts(cpu_quota, blocked):
    queue = cluster_queue()
    other = cluster_queue(quotas={"plain": cpu_quota}, resource="cpu")
    queue["spec"]["resourceGroups"] += other["spec"]["resourceGroups"]
    nodes = [node(name, 2, resources={GPU: 2, "cpu": 8}) for name in ("n1", "n2")]
    job = workload("lab/wide", pod_set(1, {GPU: 3, "cpu": 2}))
    assert verdict(*nodes, topology([HOST]), flavor(), queue, local_queue(), job).quota_blocked is blocked


@pytest.fixture
def split(scene):
    """An idle pod on each node keeps a whole one from being free."""
    scene.config["policies"] = [{"match": {"namespace": "lab"}, "on_demand": True} | BARE]
    for name in ("n1", "n2"):
        scene.node(name, 2)
        running(scene, f"lab/on-{name}", node=name)
    for each in queues([HOST]):
        scene.add(each)
    return scene


@pytest.mark.parametrize(
    ("status", "strands", "reclaims"), [(refused(), True, True), ({}, False, False), (HELD[0], False, False)]
)
def test_only_kueues_word_for_room_leads_to_a_reclaim(split, status, strands, reclaims):
    split.add(wide(status=status, gpus=2, priority=9000))
    result = split.replay(end=10)
    assert [each["type"] for each in result.told("action.")] == ["warned", "planned"] * reclaims
    assert (bool(result.told("stranded.")), "stranded" in result.minutes()) == (strands, strands)


def test_a_hold_ends_the_stranding_and_withdraws_the_warning(split):
    split.config["policies"][0]["lead_time"] = "10m"
    job = split.add(wide(status=refused(), gpus=2, priority=9000))
    split.see(8, "MODIFIED", job | {"status": HELD[0]})
    result = split.replay(end=20)
    assert [each["type"] for each in result.told("action.")] == ["warned", "closed"]
    assert [each["reason"] for each in result.told("stranded.closed")] == ["held"]
    assert result.minutes()["stranded"] == 2 * 8


def test_a_held_workload_does_not_stand_in_the_way_of_the_next_job(split):
    split.add(wide(status=HELD[0], gpus=2, priority=9500))
    split.add(waiting_pod("prod/next", {GPU: 2}, spec={"priority": 9000}))
    assert [each["for_job"]["name"] for each in split.replay(end=10).told("action.planned")] == ["next"]


def replayed(scene, folder):
    scene.recording, scene.config = folder / "recording", yaml.decode((folder / "fallow.yaml").read_bytes())
    return scene.replay(None, None)


def test_real_workloads_that_kueue_never_admitted(scene, test_data):
    result = replayed(scene, test_data / "controllers/kueue-never-admitted")
    assert len(result.told("idle.opened")) >= 8
    assert result.told("action.") == result.told("stranded.") == []
    assert "stranded" not in result.minutes()


def test_real_workloads_that_lacked_room(scene, test_data):
    result = replayed(scene, test_data / "controllers/kueue-seed-004")
    blocked = {each["namespace"]: each["quota_blocked"] for each in result.told("stranded.opened")}
    assert blocked == {"seed": False, "borrow": False, "quota": True, "nontas": None}
