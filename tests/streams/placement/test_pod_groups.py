"""The PodGroups of Volcano and KAI as waiting jobs, from their objects to a verdict."""

import pytest

from connectors.kubernetes.parsing import parse_object
from schemas.events.stranded import Stranded
from tests.support.gangs import (
    hypernode,
    join,
    kai_group,
    kai_queue,
    kai_topology,
    members,
    volcano_group,
    volcano_job,
    volcano_queue,
)
from tests.support.objects import GPU, kube, node, pod
from tests.support.queues import HOST, RACK, topology
from tests.support.surveys import cluster_of, verdict, verdicts

TIER_1, TIER_2 = (f"topology.volcano.sh/tier-{tier}" for tier in (1, 2))
IN_A_RACK = {"topology": "fabric", "requiredTopologyLevel": RACK}
TASK, SUBGROUP = "volcano.sh/task-spec", "kai.scheduler/subgroup-name"


def nodes(*free):
    """Of eight cards each, two to a rack."""
    for index, cards in enumerate(free):
        name, labels = f"n{index}", {RACK: f"r{index // 2}"}
        yield node(name, 8, labels=labels, resources={GPU: 8, "cpu": 8})
        if cards < 8:
            yield pod(f"lab/on-{name}", name, {GPU: 8 - cards})


def gang(group, count, gpus, **more):
    return [group, *members(group, count, gpus, **more)]


def figures(job):
    assert isinstance(job, Stranded), job
    return job.requested_gpus, job.free_gpus, job.level


@pytest.mark.parametrize("group_first", [True, False])
@pytest.mark.parametrize("make", [volcano_group, kai_group])
def test_a_gang_is_one_job_though_each_of_its_pods_would_fit(make, group_first):
    group, *pods = gang(make("lab/train", 3), 3, 3)
    cluster = [*nodes(5, 5), volcano_queue(), kai_queue()]
    job = verdict(*cluster, *([group, *pods] if group_first else [*pods, group]))
    assert (job.kind, job.name, job.shape, job.unmodelled) == ("podgroup", "train", "3 x 3 GPUs", [])
    assert (figures(job), job.quota_blocked) == ((9, 10, HOST), False)


@pytest.mark.parametrize("make", [volcano_group, kai_group])
def test_only_the_minimum_must_fit_and_without_it_the_gang_is_held(make):
    assert verdict(*nodes(5, 5), *gang(make("lab/train", 2), 3, 3)) == "fits"
    assert verdict(*nodes(5, 5), *gang(make("lab/train", 4), 3, 3)) == "held"
    assert verdicts([*nodes(5, 5), *gang(make("lab/train", 3), 3, 3, reason="SchedulingGated")]) == {}


def test_a_pod_beyond_the_minimum_of_a_running_gang_waits_alone():
    group = kai_group("lab/train", 1)
    running = join(pod("lab/first", "n0", {GPU: 4}), group)
    job = verdict(*nodes(8, 4), running, *gang(group, 1, 6))
    assert (job.kind, job.name) == ("pod", "train-pod-0")


def test_each_task_of_a_volcano_group_has_its_own_minimum_and_a_launcher_needs_room_too():
    group = volcano_group("lab/mpi", 3, minTaskMember={"launcher": 1, "worker": 2})
    workers = members(group, 4, 4, "worker", labels={TASK: "worker"})
    for cpus, expected in (8, "fits"), (9, "cpu"):
        launcher = members(group, 1, {"cpu": cpus}, "launcher", labels={TASK: "launcher"})
        job = verdict(*nodes(4, 4), group, *workers, *launcher)
        assert (job if job == "fits" else job.cause) == expected


def test_a_volcano_job_that_has_no_pods_yet_is_known_by_its_tasks():
    job = volcano_job("lab/train", {"worker": (3, {GPU: 3})})
    group = volcano_group("lab/train-1", 3, "Pending", job, minResources={GPU: "9"})
    found = verdict(*nodes(5, 5), volcano_queue(), group, job)
    assert (figures(found), found.unmodelled) == ((9, 10, HOST), [])


@pytest.mark.parametrize("pods", [3, 4])
def test_with_only_a_total_the_shape_is_a_guess_that_is_flagged(pods):
    group = volcano_group("lab/train", pods, "Pending", minResources={GPU: "9", "cpu": "3"})
    found = verdict(*nodes(5, 5), volcano_queue(), group)
    assert (found.shape, found.unmodelled) == ("3 x 3 GPUs", ["its pods, which do not exist yet"])
    group["status"]["phase"] = "Inqueue"  # its operator could have made pods, so it wants none
    assert verdicts([*nodes(5, 5), group]) == {}


TREE = [
    hypernode("spine", 2, "leaf-0", "leaf-1", of="HyperNode", tierName="spine"),
    hypernode("leaf-0", 1, "n0", {"regexMatch": {"pattern": "^n1$"}}, tierName="leaf"),
    hypernode("leaf-1", 1, {"labelMatch": {"matchLabels": {RACK: "r1"}}}, tierName="leaf"),
    hypernode("leaf-2", 1, "n4", "n5", {"labelMatch": {}}, tierName="leaf"),
]


@pytest.mark.parametrize("tree_first", [True, False])
@pytest.mark.parametrize(
    ("pods", "constraint", "level"),
    [
        (2, {"highestTierAllowed": 1}, None),
        (3, {"highestTierAllowed": 1}, TIER_1),
        (3, {"highestTierName": "leaf"}, TIER_1),
        (3, {"highestTierAllowed": 1, "mode": "soft"}, None),
        (4, {"highestTierAllowed": 2}, None),
        (5, {"highestTierAllowed": 2}, TIER_2),
        (6, {"highestTierAllowed": 3}, None),
    ],
)
def test_a_hard_network_topology_keeps_a_gang_in_one_hypernode(pods, constraint, level, tree_first):
    rest = [*gang(volcano_group("lab/train", pods, networkTopology=constraint), pods, 8), *nodes(*[8] * 6)]
    job = verdict(*(TREE + rest if tree_first else rest + TREE[::-1]))
    assert (job.level if level else job) == (level or "fits")


def test_a_hypernode_that_changes_or_goes_takes_its_nodes_along(scene):
    for each in (*nodes(8, 8, 8), hypernode("other", 1, "n2")):
        scene.add(each)
    leaf = scene.add(hypernode("leaf", 1, "n0"))
    for each in gang(volcano_group("lab/train", 2, networkTopology={"highestTierAllowed": 1}), 2, 8):
        scene.add(each)
    leaf["spec"] = hypernode("leaf", 1, "n0", "n1")["spec"]
    scene.see(3, "MODIFIED", leaf)
    scene.add(hypernode("third", 1, "n0"), start=6)
    scene.see(6, "DELETED", leaf)
    told = [(job["minute"], job["type"]) for job in scene.replay(end=9).told("stranded.")]
    assert told == [(1, "opened"), (4, "closed"), (7, "opened")]


def test_a_pattern_that_cannot_be_read_is_named():
    with pytest.raises(ValueError, match=r"regexMatch\.pattern"):
        parse_object(hypernode("leaf", 1, {"regexMatch": {"pattern": "("}}))


def test_each_subgroup_of_a_volcano_policy_stays_in_one_hypernode():
    policy = {"name": "tp", "subGroupSize": 2, "matchLabelKeys": ["part"]}
    policy["networkTopology"] = {"highestTierAllowed": 1}
    job = gang(volcano_group("lab/train", 4, subGroupPolicy=[policy]), 4, 8, labels={"part": "0"})
    assert verdict(*TREE, *nodes(8, 8, 0, 0, 8, 8), *job) == "fits"
    assert figures(verdict(*TREE, *nodes(8, 8, 8, 0, 8, 0), *job)) == (32, 32, TIER_1)


@pytest.mark.parametrize(
    ("known", "level"),
    [(kai_topology([RACK, HOST]), RACK), (kai_topology([RACK]), "rack"), (topology([RACK, HOST]), RACK)],
)
def test_a_kai_gang_keeps_to_its_required_level(known, level):
    job = gang(
        kai_group("lab/train", 2, topologyConstraint=IN_A_RACK | {"requiredTopologyLevel": level}), 2, 8
    )
    assert verdict(known, *nodes(0, 0, 8, 8), *job) == "fits"
    found = verdict(*job, kai_queue(), known, *nodes(0, 8, 8, 0))
    assert (figures(found), found.unmodelled) == ((16, 16, RACK), [])


def test_kais_topology_does_not_replace_kueues_of_the_same_name():
    cluster = cluster_of([topology(["a"]), kai_topology(["b"]), volcano_queue(), kai_queue("default")])
    assert (cluster.topologies["fabric"].levels, len(cluster.group_queues)) == (("a",), 2)


def test_kai_subgroups_that_are_alike_are_slices():
    subgroups = [{"name": name, "minMember": 2, "topologyConstraint": IN_A_RACK} for name in "ab"]
    group = kai_group("lab/train", None, subGroups=subgroups)
    job = [group, kai_topology([RACK, HOST])]
    job += [each for name in "ab" for each in members(group, 2, 8, name, labels={SUBGROUP: name})]
    assert verdict(*nodes(8, 8, 0, 0, 8, 8), *job) == "fits"
    assert figures(verdict(*nodes(8, 8, 8, 0, 8, 0), *job)) == (32, 32, RACK)


def test_the_rest_of_a_gang_must_join_its_bound_pods_and_no_plan_names_those():
    group = kai_group("lab/train", 2, topologyConstraint=IN_A_RACK)
    first = join(pod("lab/first", "n0", {GPU: 6}), group)
    cluster = [kai_topology([RACK, HOST]), *nodes(8, 4, 8, 8), first, *gang(group, 1, 6)]
    job = verdict(*cluster, idle=["lab/first"])
    assert (job.requested_gpus, job.unblock, [each.pod for each in job.awaits]) == (6, [], ["on-n1"])


@pytest.mark.parametrize(
    ("queues", "blocked"),
    [
        ([], None),
        ([volcano_queue(capability={GPU: 9, "cpu": 0})], False),
        ([volcano_queue(capability={GPU: 8})], True),
        ([volcano_queue(capability={GPU: 10}, allocated={GPU: "2"})], True),
        ([volcano_queue(parent="root"), volcano_queue("root", capability={GPU: 8}, parent="default")], True),
    ],
)
def test_volcanos_quota_is_the_capability_of_the_queue_and_those_above(queues, blocked):
    job = gang(volcano_group("lab/train", 3), 3, {GPU: 3, "cpu": 1})
    assert verdict(*nodes(5, 5), *queues, *job).quota_blocked is blocked


@pytest.mark.parametrize(
    ("queues", "spec", "blocked"),
    [
        ([kai_queue(quota=0, limit=9)], {}, False),
        ([kai_queue(limit=8.5)], {}, True),
        ([kai_queue(limit=9, allocated={GPU: "500m"})], {}, True),
        ([kai_queue(parent="top"), kai_queue("top", limit=0)], {}, True),
        ([kai_queue(quota=8)], {"priorityClassName": "inference"}, True),
        ([kai_queue(quota=8)], {"priorityClassName": "inference", "preemptibility": "preemptible"}, False),
        ([kai_queue(quota=8)], {"preemptibility": "non-preemptible"}, True),
        ([kai_queue(quota=9, allocated={GPU: "4"})], {"priorityClassName": "build"}, False),
        ([kai_queue()], {"said": [("OverLimit", "")]}, True),
    ],
)
def test_kais_limit_holds_for_all_and_its_quota_for_those_that_cannot_be_preempted(queues, spec, blocked):
    job = gang(kai_group("lab/train", 3, **spec), 3, 3)
    assert verdict(*nodes(5, 5), *queues, *job).quota_blocked is blocked


def test_the_pods_of_a_queue_count_before_its_status_shows_them():
    other = kai_group("lab/other", 1)
    cluster = [*nodes(8, 5), kai_queue(limit=11), other, join(pod("lab/x", "n0", {GPU: 3}), other)]
    assert verdict(*cluster, *gang(kai_group("lab/train", 3), 3, 3)).quota_blocked is True


def test_a_queues_use_follows_its_pods_and_groups(scene):
    other = kai_group("lab/other", 1)
    for each in (*nodes(5, 5), node("small", 2), kai_queue(limit=10), other):
        scene.add(each)
    for each in gang(kai_group("lab/train", 3), 3, 3):
        scene.add(each)
    scene.add(join(pod("lab/x", "small", {GPU: 2}), other), start=2, end=8)
    for minute, queue in (4, "elsewhere"), (6, "team"):
        other["spec"]["queue"] = queue
        scene.see(minute, "MODIFIED", other)
    told = [(job["minute"], job["quota_blocked"]) for job in scene.replay(end=10).told("stranded.")]
    assert told == [(1, False), (3, True), (5, False), (7, True), (9, False)]


@pytest.mark.parametrize(
    "job",
    [
        [volcano_queue(state="Closed"), *gang(volcano_group("lab/train", 3), 3, 3)],
        gang(kai_group("lab/train", 3, [("QueueDoesNotExist", "")]), 3, 3),
        gang(
            kai_group("lab/train", 3, [("PodSchedulingErrors", "Requested topology x does not exist")]), 3, 3
        ),
    ],
)
def test_a_gang_that_no_room_would_start_is_held(job):
    assert verdict(*nodes(5, 5), *job) == "held"


def test_a_priority_class_gives_the_gang_its_priority():
    urgent = kube("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=700)
    for make, spec, priority in (
        (kai_group, {"priorityClassName": "urgent"}, 700),
        (volcano_group, {"priorityClassName": "urgent"}, 700),
        (kai_group, {}, 50),
        (volcano_group, {}, 0),
    ):
        assert verdict(*nodes(5, 5), *gang(make("lab/train", 3, **spec), 3, 3), urgent).priority == priority


def test_a_gang_strands_what_it_asks_for_until_it_is_placed(scene):
    for each in nodes(5, 5):
        scene.add(each, end=10 if each["metadata"]["name"] == "on-n0" else None)
    group = scene.add(volcano_group("lab/train", 3))
    for each, home in zip(members(group, 3, 3, reason="Schedulable"), ("n0", "n0", "n1"), strict=True):
        scene.add(each)
        each["spec"]["nodeName"], each["status"] = home, {"phase": "Running"}
        scene.see(10, "MODIFIED", each)
    result = scene.replay(end=15)
    told = [(job["minute"], job["name"], job.get("reason")) for job in result.told("stranded.")]
    assert told == [(1, "train", None), (11, "train", "placed")]
    assert result.minutes()["stranded"] == 9 * 10
    waits = [job["wait_seconds"] for job in result.told("job.started") if job["name"].startswith("train")]
    assert [each["fragmentation"] for each in waits] == [600] * 3


@pytest.mark.parametrize(("minimum", "idle", "plan"), [(2, "a", ""), (2, "ab", "ab"), (1, "a", "a")])
def test_a_plan_releases_all_of_a_gang_or_none_of_it(minimum, idle, plan):
    group = kai_group("lab/old", minimum)
    pods = [join(pod(f"lab/{name}", f"n{index}", {GPU: 4}), group) for index, name in enumerate("ab")]
    job = verdict(
        *nodes(8, 8), group, *pods, *gang(kai_group("lab/new", 1), 1, 8), idle=[f"lab/{x}" for x in idle]
    )
    assert "".join(step.pod for step in job.unblock) == plan


@pytest.mark.parametrize(
    ("retries", "spec", "named"), [(0, {}, True), (1, {}, True), (2, {}, False), (2, {"maxRetry": 4}, True)]
)
def test_no_plan_costs_a_volcano_job_its_last_retry(retries, spec, named):
    owner = volcano_job("lab/old", {"main": (1, {GPU: 4})}, retries, **spec)
    group = volcano_group("lab/old-1", 1, "Running", owner)
    cluster = [*nodes(8, 4), owner, group, join(pod("lab/a", "n0", {GPU: 4}, owner=owner), group)]
    cluster += gang(volcano_group("lab/new", 1), 1, 8)
    assert bool(verdict(*cluster, idle=["lab/a"]).unblock) is bool(verdict(*cluster).moves) is named
