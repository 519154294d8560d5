"""Reclaim for a job that waits."""

import pytest

from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running, story
from tests.support.objects import GPU, kube
from tests.support.queues import (
    HOST,
    RACK,
    admitted,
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

URGENT = {"priority": 9000}
IN_USE = f"insufficient unused quota for {GPU} in flavor gpu, 1 more needed"


@pytest.fixture(autouse=True)
def rules(scene):
    scene.config["policies"] = [
        {"match": {"labels": {"tier": "gold"}}, "priority": 8500, "on_demand": True} | BARE,
        {"match": {"namespace": "lab"}, "on_demand": True} | BARE,
        {"match": {"namespace": "prod"}, "priority": 9000},
    ]


def planned(result):
    return {each["pod"]: each["for_job"]["name"] for each in result.told("action.planned")}


def test_an_idle_pod_is_warned_and_then_planned_only_once_a_job_waits(scene):
    running(scene, "lab/a")
    scene.add(waiting_pod("prod/next", {GPU: 1}), start=20, end=30)
    result = scene.replay()
    assert result.story()[0] == (5, "a", "opened idle")
    assert story(result, "reason") == [
        (21, "warned", "idle"),
        (22, "planned", "idle"),
        (31, "closed", "not_needed"),
    ]


@pytest.mark.parametrize(
    ("name", "spec", "equal", "reclaims"),
    [
        ("other/next", {}, False, False),
        ("other/next", URGENT, False, True),
        ("lab/next", {}, False, False),
        ("lab/next", {}, True, True),
    ],
)
def test_the_job_must_outrank_the_idle_pod(scene, name, spec, equal, reclaims):
    scene.config["policies"][1]["on_demand"] = {"equal_priority": equal, "idle_threshold": "60s"}
    running(scene, "lab/a")
    scene.add(waiting_pod(name, {GPU: 1}, spec=spec))
    assert story(scene.replay(end=9)) == [(1, "warned"), (4, "planned")] * reclaims


def test_a_high_priority_class_protects_a_pod_and_draws_advice(scene):
    running(scene, "lab/a", spec={"priority": 100_000})
    scene.add(waiting_pod("prod/next", {GPU: 1}))
    (event,) = scene.replay(end=9).told("action.")
    assert (event["type"], event["reason"], "lower PriorityClass" in event["advice"]) == (
        "withheld",
        "priority",
        True,
    )


@pytest.mark.parametrize(
    "why", ["too small", "no cpu", "other nodes", "unmodelled", "launching", "fits", "somebody is ahead"]
)
def test_nothing_is_reclaimed_unless_the_job_would_then_start(scene, why):
    running(scene, "lab/a")
    resources = {"too small": {GPU: 2}, "no cpu": {GPU: 1, "cpu": 1}}.get(why, {GPU: 1})
    specs = {
        "other nodes": {"nodeSelector": {HOST: "n9"}},
        "unmodelled": {"volumes": [{"name": "v", "ephemeral": {}}]},
    }
    scene.add(waiting_pod("prod/next", resources, spec=specs.get(why)), start=1)
    if why == "launching":
        scene.add(kube("karpenter.sh/v1", "NodeClaim", "new", status={"allocatable": {GPU: 1}}))
    elif why == "fits":
        scene.node("n2")
    elif why == "somebody is ahead":
        scene.add(waiting_pod("other/first", {GPU: 1}))
    assert story(scene.replay(end=20)) == []


def test_the_lowest_priority_goes_first_even_where_that_takes_more_pods(scene):
    running(scene, "lab/gold", gpus=2, labels={"tier": "gold"})
    scene.node("n1", 3)
    for index, name in enumerate("abc"):
        running(scene, f"lab/{name}", 90 * (name == "c"), node="n1", first_card=index)
    scene.add(waiting_pod("prod/first", {GPU: 2}))
    scene.add(waiting_pod("prod/second", {GPU: 2}), start=10)
    scene.add(waiting_pod("prod/third", {GPU: 2}), start=11)
    assert planned(scene.replay(end=20)) == {"a": "first", "b": "first", "gold": "second"}


def test_no_second_pod_is_taken_while_the_first_is_leaving(scene):
    first = running(scene, "lab/a", until=8)
    running(scene, "lab/b")
    scene.add(waiting_pod("prod/next", {GPU: 1}))
    first["metadata"]["deletionTimestamp"] = first["metadata"]["creationTimestamp"]
    scene.see(7, "MODIFIED", first)
    assert planned(scene.replay(end=20)) == {"a": "next"}


def test_a_pod_that_wakes_is_let_go_and_the_next_gets_its_own_warning(scene):
    scene.config["policies"][1]["lead_time"] = "5m"
    running(scene, "lab/a", lambda minute: 90 * (minute >= 8))
    running(scene, "lab/b")
    scene.add(waiting_pod("prod/next", {GPU: 1}))
    assert story(scene.replay(end=20), "pod") == [
        (5, "warned", "a"),
        (9, "closed", "a"),
        (9, "warned", "b"),
        (14, "planned", "b"),
    ]


@pytest.mark.parametrize(
    ("quota", "holds_quota", "reclaims"),
    [(1, False, True), (0, False, False), (1, True, True), (0, True, False)],
)
def test_not_for_a_job_that_quota_would_still_block(scene, quota, holds_quota, reclaims):
    for each in queues([HOST], quotas={"gpu": quota}):
        scene.add(each)
    if holds_quota:
        scene.add(workload("lab/old", pod_set(1), status=admitted({"n-a": 1})))
    running(scene, "lab/a", annotations={"kueue.x-k8s.io/workload": "old"} if holds_quota else {})
    scene.add(workload("lab/next", pod_set(1), status=refused(), **URGENT))
    assert planned(scene.replay(end=9)) == ({"a": "next"} if reclaims else {})


def test_a_pod_that_is_no_longer_needed_is_let_go(scene):
    scene.config["policies"][1]["lead_time"] = "10m"
    scene.node("n1", 3)
    for index, name in enumerate("abc"):
        running(
            scene,
            f"lab/{name}",
            90 * (name == "c"),
            node="n1",
            first_card=index,
            end=8 if name == "c" else None,
        )
    scene.add(waiting_pod("prod/next", {GPU: 2}))
    assert len(planned(scene.replay(end=20))) == 1


def test_why_a_pod_is_spared_is_said_once_however_jobs_come_and_go(scene):
    running(scene, "lab/a", spec={"priority": 100_000})
    for start in (10, 20, 30):
        scene.add(waiting_pod(f"prod/at-{start}", {GPU: 1}), start=start, end=start + 3)
    assert story(scene.replay(end=40)) == [(11, "withheld")]


def test_a_job_does_not_count_on_a_namespace_that_is_in_a_dry_run(scene):
    scene.config["policies"][1]["match"] = {"namespace": "lab*"}
    scene.config["reaper"] = {"namespaces": ["lab-2"]}
    running(scene, "lab-1/a")
    running(scene, "lab-2/b")
    scene.add(waiting_pod("prod/next", {GPU: 1}))
    assert planned(scene.replay(end=9)) == {"b": "next"}


def test_an_exporter_that_froze_is_found_out_before_any_plan(scene):
    scene.config["policies"][1]["on_demand"] = {"idle_threshold": "60s"}
    scene.node("n1")
    scene.pod("lab/a", "n1")
    scene.gpu("n1", 0, "lab/a", 0, fields={"DEV_TOTAL_ENERGY_CONSUMPTION": 5})
    scene.add(waiting_pod("prod/next", {GPU: 1}))
    assert story(scene.replay(end=9), "reason") == [(1, "warned", "idle"), (4, "closed", "unmeasured")]


def test_a_jobs_victims_are_planned_together(scene):
    scene.config["policies"][1]["lead_time"] = "5m"
    scene.node("n1", 3)
    for index, name in enumerate("abc"):
        running(
            scene,
            f"lab/{name}",
            lambda minute, name=name: 90 * (name == "a" and minute >= 8),
            node="n1",
            first_card=index,
        )
    scene.add(waiting_pod("prod/next", {GPU: 2}))
    assert [(each["minute"], each["pod"]) for each in scene.replay(end=20).told("action.planned")] == [
        (14, "b"),
        (14, "c"),
    ]


def queued(scene, name, *, node, gpus=1, priority=0, **more):
    """An idle pod that Kueue has admitted."""
    scene.add(workload(f"lab/{name}", pod_set(gpus), status=admitted({node: gpus}), priority=priority))
    for index in range(gpus):
        marks = {"kueue.x-k8s.io/workload": name}
        running(scene, f"lab/{name}-{index}", node=node, first_card=index, annotations=marks, until=9, **more)


@pytest.mark.parametrize(
    ("priority", "told"), [(8999, ["warned", "planned"]), (9000, []), (10**6, ["withheld"])]
)
def test_a_victims_kueue_priority_counts_as_the_jobs_does(scene, priority, told):
    for each in queues([HOST]):
        scene.add(each)
    scene.node("n1")
    queued(scene, "old", node="n1", priority=priority)
    scene.add(workload("lab/next", pod_set(1), **URGENT))
    assert [each["type"] for each in scene.replay(end=9).told("action.")] == told


def two_idle_on_one_node(scene, **metadata):
    scene.node("n1", 2)
    for index, name in enumerate("ab"):
        running(scene, f"lab/{name}", node="n1", first_card=index, until=9, **metadata)


@pytest.mark.parametrize(
    ("resources", "victims"), [({GPU: 1}, ""), ({GPU: 2}, "ab"), ({GPU: 1, "cpu": 1}, "ab")], ids=str
)
def test_no_plan_whose_first_part_would_admit_another_job(scene, resources, victims):
    two_idle_on_one_node(scene)
    scene.add(waiting_pod("prod/next", {GPU: 2}))
    scene.add(waiting_pod("other/small", resources), start=1)
    assert planned(scene.replay(end=9)) == dict.fromkeys(victims, "next")


@pytest.mark.parametrize(("gpus", "reclaims"), [(1, True), (2, False)])
def test_one_owners_pods_end_one_by_one_too(scene, gpus, reclaims):
    two_idle_on_one_node(scene, owner=deployment(scene))
    scene.add(waiting_pod("prod/next", {GPU: gpus}))
    scene.add(waiting_pod("other/small", {GPU: 1}, spec={"nodeSelector": {HOST: "n1"}}), start=1)
    assert bool(planned(scene.replay(end=9))) is reclaims


@pytest.mark.parametrize(
    ("rival", "reclaims"),
    [(workload("lab/small", pod_set(1)), True), (waiting_pod("other/small", {GPU: 1}), False)],
    ids=["workload", "pod"],
)
def test_kueue_gives_a_workloads_places_back_at_once(scene, rival, reclaims):
    for each in queues([HOST]):
        scene.add(each)
    scene.node("n1", 2)
    queued(scene, "old", node="n1", gpus=2, owner=scene.add(kube("batch/v1", "Job", "lab/old")))
    scene.add(workload("lab/next", pod_set(2), **URGENT))
    scene.add(rival)
    assert bool(planned(scene.replay(end=9))) is reclaims


def test_a_lone_pod_is_bound_before_kueue_can_admit_a_job_of_any_priority(scene):
    for each in queues([HOST]):
        scene.add(each)
    running(scene, "lab/a", until=9)
    scene.add(workload("lab/next", pod_set(1), **URGENT))
    scene.add(waiting_pod("other/small", {GPU: 1}))
    assert planned(scene.replay(end=9)) == {}


def test_two_jobs_do_not_count_on_the_same_quota(scene):
    for each in queues([HOST], quotas={"gpu": 1}):
        scene.add(each)
    two_idle_on_one_node(scene)
    for start, name in enumerate(["first", "second"]):
        scene.add(workload(f"lab/{name}", pod_set(1), **URGENT), start=start)
    assert list(planned(scene.replay(end=9)).values()) == ["first"]


def test_room_is_made_on_a_flavor_that_has_the_quota(scene):
    for name in "ab":
        running(scene, f"lab/{name}", until=9)
        scene.add(flavor(name, nodeLabels={HOST: f"n-{name}"}))
    for each in (topology([HOST]), cluster_queue(quotas={"a": 0, "b": 1}), local_queue()):
        scene.add(each)
    scene.add(workload("lab/next", pod_set(1), **URGENT))
    assert planned(scene.replay(end=9)) == {"b": "next"}


@pytest.mark.parametrize(("levels", "reclaims"), [([RACK, HOST], True), ([RACK], False)])
def test_nothing_is_stopped_where_kueue_pools_a_racks_nodes(scene, levels, reclaims):
    for each in queues(levels):
        scene.add(each)
    scene.node("n1", labels={RACK: "a"})
    running(scene, "lab/a", node="n1", until=9)
    scene.add(workload("lab/next", pod_set(1), **URGENT))
    assert bool(planned(scene.replay(end=9))) is reclaims


def test_a_job_ahead_that_kueue_alone_would_admit_takes_the_room(scene):
    """One pod of two GPUs, in a rack that has one on each node."""
    pooled = [
        topology([RACK], "racks"),
        flavor("pool", topologyName="racks"),
        local_queue("lab/pool", "pool"),
    ]
    for each in [*queues(), *pooled, cluster_queue("pool", {"pool": 9})]:
        scene.add(each)
    for name in ("n1", "n2"):
        scene.node(name, labels={RACK: "a"})
    running(scene, "lab/a", node="n1", until=9)
    scene.add(workload("lab/next", pod_set(2), **URGENT))
    scene.add(workload("lab/ahead", pod_set(1, {GPU: 2}), queueName="pool", priority=9500), end=8)
    assert story(scene.replay(end=9)) == [(9, "warned")]


@pytest.fixture
def out_of_quota(scene):
    """A queue of three GPUs, an empty node, and an idle pod that holds no quota."""
    for each in queues([HOST], quotas={"gpu": 3}):
        scene.add(each)
    scene.node("spare", 4)
    running(scene, "lab/a-stranger", until=9)
    return scene


@pytest.mark.parametrize(("pods", "victims"), [(1, {"x-0"}), (2, {"x-0", "y-0"}), (4, set())])
def test_for_quota_alone_only_those_go_whose_quota_is_needed(out_of_quota, pods, victims):
    for name in "xyz":
        out_of_quota.node(f"n{name}")
        queued(out_of_quota, name, node=f"n{name}")
    out_of_quota.add(workload("lab/next", pod_set(pods), status=refused(no_flavor(IN_USE)), **URGENT))
    assert planned(out_of_quota.replay(end=9)).keys() == victims


def test_no_second_victim_while_the_first_ones_workload_keeps_its_quota(out_of_quota):
    for name in "xyz":
        out_of_quota.node(f"n{name}")
        queued(out_of_quota, name, node=f"n{name}", end=6.1 if name == "x" else None)
    out_of_quota.add(workload("lab/next", pod_set(1), status=refused(no_flavor(IN_USE)), **URGENT))
    assert [each["pod"] for each in out_of_quota.replay(end=9).told("action.warned")] == ["x-0"]


def test_a_workload_that_was_preempted_keeps_its_place_ahead(scene):
    for each in queues([HOST]):
        scene.add(each)
    running(scene, "lab/a", until=9)
    preempted = refused(None, "Pending", condition("Evicted", at(2), reason="Preempted"))
    scene.add(workload("lab/older", pod_set(1), status=preempted, **URGENT))
    scene.add(workload("lab/newer", pod_set(1), **URGENT), start=1)
    assert planned(scene.replay(end=9)) == {"a": "older"}


@pytest.mark.parametrize("why", ["", "borrows", "is not first in its queue", "is not woken"])
def test_priority_does_not_settle_which_of_two_queues_gets_the_room(scene, why):
    own = cluster_queue(
        "own", {"gpu": 9 * (why != "borrows")}, cohortName="x" + "y" * (why == "is not woken")
    )
    for each in (*queues([HOST], cohortName="x"), own, local_queue("lab/own", "own")):
        scene.add(each)
    scene.node("n1")
    queued(scene, "old", node="n1")
    scene.add(workload("lab/small", pod_set(1)))
    scene.add(workload("lab/next", pod_set(1), queueName="own", **URGENT))
    if why == "is not first in its queue":
        scene.add(workload("lab/huge", pod_set(9), queueName="own", priority=9500))
    assert planned(scene.replay(end=9)) == ({} if why else {"old-0": "next"})


@pytest.mark.parametrize("is_leaving", [False, True])
@pytest.mark.parametrize("is_confined", [False, True])
def test_a_job_whose_own_room_has_yet_to_come_may_take_anothers(scene, is_leaving, is_confined):
    """If lab/a ended before lab/0, the small job would split n1."""
    slow = running(scene, "lab/0", until=9)
    if is_leaving:
        slow["metadata"]["deletionTimestamp"] = at(20)
        scene.see(1, "MODIFIED", slow)
    two_idle_on_one_node(scene)
    confined = {"nodeSelector": {HOST: "n-0"}} if is_confined else {}
    scene.add(waiting_pod("prod/small", {GPU: 1}, spec={"priority": 9500} | confined))
    scene.add(waiting_pod("prod/wide", {GPU: 2}))
    assert ("wide" in planned(scene.replay(end=9)).values()) is is_confined


@pytest.mark.parametrize(("priority", "victims"), [(9500, {"0"}), (8999, {"0", "a", "b"})])
def test_such_a_job_takes_a_whole_plan_only_if_it_is_ahead(scene, priority, victims):
    slow = running(scene, "lab/0", gpus=2, until=9)
    slow["metadata"]["deletionTimestamp"] = at(20)
    scene.see(6.5, "MODIFIED", slow)
    two_idle_on_one_node(scene)
    scene.add(waiting_pod("other/anywhere", {GPU: 2}, spec={"priority": priority}))
    scene.add(waiting_pod("prod/next", {GPU: 2}, spec=URGENT | {"nodeSelector": {HOST: "n1"}}), start=7)
    assert planned(scene.replay(end=9)).keys() == victims


def test_unlike_jobs_that_could_swap_their_rooms_are_served_at_once(scene):
    for name in "ab":
        running(scene, f"lab/{name}", until=9)
    scene.add(waiting_pod("prod/first", {GPU: 1}, spec={"tolerations": [{"key": "x", "operator": "Exists"}]}))
    scene.add(waiting_pod("prod/second", {GPU: 1}))
    assert planned(scene.replay(end=9)) == {"a": "first", "b": "second"}


def test_a_job_with_a_volume_may_take_the_room_of_a_pod_that_is_ending(scene):
    scene.node("n1", 2)
    running(scene, "lab/a", node="n1", until=9)
    slow = running(scene, "lab/b", node="n1", first_card=1, until=9)
    slow["metadata"]["deletionTimestamp"] = at(20)
    scene.see(1, "MODIFIED", slow)
    scene.add(waiting_pod("other/small", {GPU: 1}, spec={"volumes": [{"name": "v", "ephemeral": {}}]}))
    scene.add(waiting_pod("prod/wide", {GPU: 2}, spec=URGENT))
    assert planned(scene.replay(end=9)) == {}
