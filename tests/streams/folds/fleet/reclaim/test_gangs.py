"""Reclaim beside the gangs of Volcano and KAI."""

import pytest

from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running, story
from tests.support.gangs import kai_group, kai_queue, members, volcano_group, volcano_job, volcano_queue
from tests.support.objects import GPU, kube
from tests.support.queues import waiting_pod

IN_GROUP = {"pod-group-name": "old"}
ON_DEMAND = [{"match": {"namespace": "lab"}, "on_demand": True} | BARE, {"match": {}, "priority": 9000}]


@pytest.mark.parametrize(("minimum", "told"), [(2, "withheld"), (None, "withheld"), (1, "planned")])
def test_an_idle_pod_is_not_taken_from_a_gang_that_works(scene, minimum, told):
    scene.config["policies"] = [{"reclaim_after": "10m"} | BARE]
    running(scene, "lab/a", annotations=IN_GROUP)
    running(scene, "lab/b", 90, annotations=IN_GROUP)
    if minimum:
        scene.add(kai_group("lab/old", minimum))
    _, kind, reason = story(scene.replay(end=12), "reason")[-1]
    assert (kind, reason) == (told, "idle" if told == "planned" else "shared_workload")


def test_a_group_that_becomes_a_gang_takes_back_the_warning(scene):
    scene.config["policies"] = [{"reclaim_after": "30m"} | BARE]
    running(scene, "lab/a", annotations=IN_GROUP)
    running(scene, "lab/b", 90, annotations=IN_GROUP)
    group = scene.add(kai_group("lab/old", 1))
    group["spec"]["minMember"] = 2
    scene.see(20, "MODIFIED", group)
    assert story(scene.replay(end=35))[:2] == [(15, "warned"), (21, "closed")]


def test_a_gang_of_one_owner_goes_whole(scene):
    scene.config["policies"] = [{"reclaim_after": "10m"}]
    scene.add(kai_group("lab/old", 2))
    owner = deployment(scene)
    for name in "ab":
        running(scene, f"lab/{name}", annotations=IN_GROUP, owner=owner)
    (planned,) = scene.replay(end=12).told("action.planned")
    assert len(planned["pods"]) == 2


def test_a_volcano_job_at_its_last_retry_is_withheld_for_that(scene):
    scene.config["policies"] = [{"reclaim_after": "10m"}]
    running(scene, "lab/a", owner=scene.add(volcano_job("lab/old", {}, retries=2)))
    assert story(scene.replay(end=12), "reason") == [(10, "withheld", "no_retries")]


def test_a_volcano_job_does_not_hide_the_marks_of_a_job_with_its_name(scene):
    scene.config["policies"] = [{"reclaim_after": "10m"}]
    running(
        scene,
        "lab/a",
        owner=scene.add(kube("batch/v1", "Job", "lab/x", annotations={"fallow/exempt": "ours"})),
    )
    scene.add(volcano_job("lab/x", {}), start=1)
    assert story(scene.replay(end=12), "reason") == [(10, "withheld", "exempt")]


def two_idle_pods_and(scene, group, *more):
    scene.config["policies"] = ON_DEMAND
    for name in "ab":
        running(scene, f"lab/{name}", end=6.5)
    return [scene.add(each) for each in (group, *more, *members(group, 2, 1))][-2:]


@pytest.mark.parametrize("starts", [True, False])
def test_a_reclaim_for_a_gang_frees_all_its_room_and_is_followed_up(scene, starts):
    pods = two_idle_pods_and(scene, volcano_group("prod/next", 2), volcano_queue())
    for pod, node in zip(pods, ("n-a", "n-b") if starts else (), strict=False):
        pod["spec"]["nodeName"], pod["status"] = node, {"phase": "Running"}
        scene.see(7, "MODIFIED", pod)
    result = scene.replay(end=15)
    assert [(each["pod"], each["for_job"]["kind"]) for each in result.told("action.planned")] == [
        ("a", "podgroup"),
        ("b", "podgroup"),
    ]
    ends = result.told("action.served") + result.told("action.missed")
    assert [each["type"] for each in ends] == ["served" if starts else "missed"] * 2


RIVAL = volcano_group("prod/rival", 1, queue="other")


@pytest.mark.parametrize(
    "more",
    [
        [],
        [volcano_queue(state="Closed")],
        [volcano_queue(capability={GPU: 1})],
        [volcano_queue(), volcano_queue("other", guarantee={"resource": {GPU: 1}})],
        [volcano_queue(), volcano_queue("other"), RIVAL, *members(RIVAL, 1, 4)],
    ],
)
def test_nothing_is_reclaimed_for_a_gang_that_its_queue_may_keep_waiting(scene, more):
    two_idle_pods_and(scene, volcano_group("prod/next", 2), *more)
    assert scene.replay(end=6).told("action.warned") == []


@pytest.mark.parametrize(("queue", "reclaims"), [("team", True), ("other", False)])
def test_a_victim_gives_its_quota_back_to_its_own_queue(scene, queue, reclaims):
    scene.config["policies"] = ON_DEMAND
    running(scene, "lab/a", annotations=IN_GROUP)
    group = kai_group("prod/next", 1, [("OverLimit", "")])
    for each in (
        kai_queue(limit=1, allocated={GPU: 1}),
        kai_queue("other"),
        kai_group("lab/old", 1, queue=queue),
    ):
        scene.add(each)
    for each in group, *members(group, 1, 1):
        scene.add(each)
    assert bool(scene.replay(end=7).told("action.planned")) is reclaims


@pytest.mark.parametrize(("priority", "told"), [(8999, "planned"), (9001, "withheld")])
def test_a_victim_has_the_priority_of_its_group(scene, priority, told):
    scene.config["policies"] = ON_DEMAND[:1]
    running(scene, "lab/a", annotations=IN_GROUP)
    scene.add(kube("scheduling.k8s.io/v1", "PriorityClass", "own", value=priority))
    scene.add(kai_group("lab/old", 1, priorityClassName="own"))
    scene.add(waiting_pod("prod/next", {GPU: 1}, spec={"priority": 9000}))
    assert story(scene.replay(end=7))[-1][1] == told
