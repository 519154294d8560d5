"""Moves, against a search of every way to move the pods by a model that shares no code with the planner."""

import os
import random
from collections import Counter
from itertools import combinations, product

import pytest
from msgspec.structs import replace

from schemas.records.objects import Removed
from schemas.records.scheduling import GPU, HOSTNAME, Needs, selector_of, selects
from streams.cluster.state import Cluster
from streams.placement import clearing, moves
from streams.placement.gangs import Gang
from streams.placement.survey import Survey
from tests.streams.placement.test_plans import LEVELS, fits, random_case, without
from tests.support.gangs import join, kai_group
from tests.support.objects import kube, node, pod
from tests.support.queues import waiting_pod
from tests.support.surveys import verdict

CASES = int(os.environ.get("FALLOW_TEST_MOVES", 150))  # `make moves` tries more
MOST_MOVES = 4  # that the brute force tries


def small_cases(count):
    """Jobs that do not fit, in clusters of which most pods can move and some only within their block."""
    seeds = iter(range(10**9))
    while count:
        seed = next(seeds)
        chance, (hosts, pods, _, wanted) = random.Random(seed), random_case(seed, nodes=4)
        if chance.random() < 0.4:
            needs = Needs({GPU: chance.randint(2, 8), "cpu": chance.randint(1, 12), "pods": 1})
            wanted = replace(wanted, count=1, needs=needs, required="", slices=())
        blocks = {host.name: host.labels["block"] for host in hosts}
        for each in pods:
            each.recreated = chance.random() < 0.9
            if chance.random() < 0.15:
                each.needs = replace(each.needs, selector=selector_of({"block": blocks[each.node]}))
        free = sum(host.cards for host in hosts) - sum(each.needs.gpus for each in pods)
        if len(pods) <= 9 and free >= wanted.count * wanted.needs.gpus and not fits(hosts, pods, wanted):
            count -= 1
            yield seed, hosts, pods, wanted


def cluster_with(*records):
    cluster = Cluster()
    for record in records:
        cluster.apply(record)
    return cluster


def remedy_in(cluster, wanted, earlier=()):
    return Survey(cluster, 0).remedy([[Gang(wanted, LEVELS)]], earlier)


def works(hosts, pods, wanted, destinations):
    """`destinations` has a node by pod name."""
    after = [replace(each, node=destinations.get(each.name, each.node)) for each in pods]
    by_name, used = {host.name: host for host in hosts}, Counter()
    for each in after:
        used.update({(each.node, resource): amount for resource, amount in each.needs.requests.items()})
    for each in (each for each in after if each.name in destinations):
        host = by_name[each.node]
        if not (
            each.recreated and not each.do_not_disrupt_until_ms and selects(each.needs.selector, host.labels)
        ):
            return False
        if any(used[each.node, resource] > host.allocatable[resource] for resource in each.needs.requests):
            return False
    return fits(hosts, after, wanted)


def fewest_moves(hosts, pods, wanted):
    for count in range(1, MOST_MOVES + 1):
        for chosen in combinations([p for p in pods if p.recreated and not p.do_not_disrupt_until_ms], count):
            others = [[host.name for host in hosts if host.name != each.node] for each in chosen]
            ways = product(*others) if fits(hosts, without(pods, chosen), wanted) else ()
            names = [each.name for each in chosen]
            if any(works(hosts, pods, wanted, dict(zip(names, way, strict=True))) for way in ways):
                return count
    return None


def test_moves_work_and_none_are_fewer_and_failing_those_the_ends_are_the_fewest():
    seen = Counter()
    for seed, hosts, pods, wanted in small_cases(CASES):
        remedy, fewest = remedy_in(cluster_with(*hosts, *pods), wanted), fewest_moves(hosts, pods, wanted)
        assert remedy.never_fits == (not fits(hosts, [], wanted)), seed
        assert fewest == (len(remedy.moves) if 0 < len(remedy.moves) <= MOST_MOVES else None), seed
        if remedy.moves:
            assert works(hosts, pods, wanted, {each.pod: each.to_node for each in remedy.moves}), seed
        elif not remedy.never_fits:
            ending = [each for each in pods if each.name in {step.pod for step in remedy.awaits}]
            assert fits(hosts, without(pods, ending), wanted), seed
            fewer = combinations(pods, len(ending) - 1)
            assert not any(fits(hosts, without(pods, some), wanted) for some in fewer), seed
        seen["never" if remedy.never_fits else min(len(remedy.moves), 3)] += 1
        seen["cut short"] += not remedy.moves_exact
    print(dict(seen))
    assert min(seen[kind] for kind in ("never", 0, 1, 2)) >= CASES / 30
    assert seen["cut short"] <= CASES / 100


def test_a_search_that_is_cut_short_says_so_and_its_moves_still_work(monkeypatch):
    monkeypatch.setattr(moves, "MOST_STEPS_IN_ALL", 0)
    found = Counter()
    for seed in range(12):
        hosts, pods, _, wanted = random_case(seed, nodes=60)
        pods = [replace(each, recreated=True) for each in pods]
        wanted = replace(wanted, count=5, needs=Needs({GPU: 8, "pods": 1}), required="block", slices=())
        if not fits(hosts, pods, wanted) and (remedy := remedy_in(cluster_with(*hosts, *pods), wanted)).moves:
            assert works(hosts, pods, wanted, {each.pod: each.to_node for each in remedy.moves}), seed
            found[remedy.moves_exact] += 1
    assert found[False] and found.total() >= 6


def test_a_search_gets_as_far_whether_or_not_like_pods_share_one_copy_of_their_needs(monkeypatch):
    """That depends on what else the process has read, and so changes with a restart."""
    monkeypatch.setattr(moves, "MOST_STEPS", 1)
    monkeypatch.setattr(clearing, "_NODES_IN_A_STEP", 1)
    for seed, hosts, pods, wanted in small_cases(CASES):
        for each in pods:
            each.needs = each.needs.gpus_alone
        remedy = remedy_in(cluster_with(*hosts, *pods), wanted)
        for each in pods:
            each.needs = replace(each.needs)
        assert remedy_in(cluster_with(*hosts, *pods), wanted) == remedy, seed


def test_a_cluster_that_is_followed_gives_what_one_that_is_read_anew_does():
    for seed, hosts, pods, wanted in small_cases(20):
        cluster = cluster_with(*hosts, *pods)
        remedy_in(cluster, wanted)
        gone = Removed(time_ms=0, of="resident", uid=pods[0].uid, name=pods[0].name)
        other = replace(pods[0], uid="new", name="new", needs=Needs(pods[0].needs.requests | {"efa": 1}))
        changes = [gone, other, replace(pods[-1], recreated=not pods[-1].recreated)]
        for change in changes:
            cluster.apply(change)
        assert remedy_in(cluster, wanted) == remedy_in(cluster_with(*hosts, *pods, *changes), wanted), seed


def owner(kind="ReplicaSet", api="apps/v1", **body):
    made = kube(api, kind, "lab/owner", **body)
    made["metadata"]["uid"] = "owner"
    return made


def two_nodes(mover, *more):
    """Only if `mover` leaves n1 does the job fit."""
    nodes = [node(name, 8, resources={GPU: 8, "cpu": 8}) for name in ("n1", "n2")]
    fixed = [pod("lab/four", "n1", {GPU: 4}), pod("lab/six", "n2", {GPU: 6})]
    return [*nodes, *fixed, mover, *more, waiting_pod("lab/wide", {GPU: 4})]


def mover(of=None, spec=None, **metadata):
    made = pod("lab/two", "n1", {GPU: 2}, owner=of or owner(), **metadata)
    made["spec"] |= spec or {}
    return made


def test_a_move_names_its_pod_both_nodes_and_the_place_of_the_job():
    job = verdict(*two_nodes(mover()))
    assert [(each.pod, each.node, each.to_node, each.gpus) for each in job.moves] == [("two", "n1", "n2", 2)]
    assert (job.unblock, job.awaits, job.moves_exact, job.placement.seats[0].node) == ([], [], True, "n1")
    assert job.summary.endswith("no release of idle pods would make room, but moving lab/two to n2 would.")
    assert verdict(*two_nodes(mover()), idle=["lab/six"]).moves == []


def job_with(**spec):
    return owner("Job", "batch/v1", spec=spec)


def budget(allowed):
    spec, status = {"selector": {"matchLabels": {"app": "a"}}}, {"disruptionsAllowed": allowed}
    return kube("policy/v1", "PodDisruptionBudget", "lab/budget", spec=spec, status=status)


PINNED = owner("StatefulSet", spec={"template": {"spec": {"nodeName": "n1"}}})
ALONE, TIED = kai_group("lab/group", 1), kai_group("lab/group", 2)
CLAIM = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


@pytest.mark.parametrize(
    ("objects", "moved"),
    [
        ([pod("lab/two", "n1", {GPU: 2})], False),
        ([mover(owner("Workflow", "argoproj.io/v1alpha1"))], False),
        ([mover(job_with()), job_with()], True),
        ([mover(job_with()), job_with(backoffLimit=0)], False),
        ([mover(PINNED), PINNED], False),
        ([mover(spec={"nodeSelector": {HOSTNAME: "n1"}})], False),
        ([mover(spec=CLAIM)], False),
        ([mover(spec={"schedulerName": "other"})], False),
        ([mover(spec={"priority": 2_000_000_000})], False),
        ([mover(annotations={"karpenter.sh/do-not-disrupt": "true"})], False),
        ([mover(annotations={"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"})], False),
        ([mover(labels={"app": "a"}), budget(1)], True),
        ([mover(labels={"app": "a"}), budget(0)], False),
        ([join(mover(), ALONE), ALONE], True),
        ([join(mover(), ALONE)], False),
        ([join(mover(), TIED), TIED, join(pod("lab/peer", "n2", {"cpu": 1}), TIED)], False),
    ],
)
def test_only_a_pod_that_would_come_back_alone_and_unharmed_is_moved(objects, moved):
    job = verdict(*two_nodes(*objects))
    assert ([each.pod for each in job.moves], len(job.awaits)) == ((["two"], 0) if moved else ([], 1))


def test_nothing_is_moved_to_a_node_that_is_cordoned_or_for_room_that_is_coming():
    cordoned = node("n3", 8, spec={"unschedulable": True})
    tolerant = mover(spec={"tolerations": [{"operator": "Exists"}], "nodeSelector": {HOSTNAME: "n3"}})
    assert verdict(*two_nodes(tolerant, cordoned)).moves == []
    cluster = two_nodes(mover())
    cluster[3]["metadata"]["deletionTimestamp"] = "2026-09-17T14:00:00Z"
    job = verdict(*cluster)
    assert (job.moves, [each.pod for each in job.awaits]) == ([], ["six"])


def test_a_pod_without_gpus_is_moved_where_its_cpus_are_in_the_way():
    cluster = [node("n1", 1, resources={GPU: 1, "cpu": 8}), node("cpus", 0, resources={"cpu": 8})]
    job = verdict(
        *cluster, pod("lab/web", "n1", {"cpu": 6}, owner=owner()), waiting_pod("lab/a", {GPU: 1, "cpu": 4})
    )
    assert (job.cause, [(each.pod, each.to_node, each.gpus) for each in job.moves]) == (
        "cpu",
        [("web", "cpus", 0)],
    )


def test_a_job_that_no_empty_node_could_hold_can_never_fit():
    job = verdict(node("n1", 4), node("n2", 4), waiting_pod("lab/wide", {GPU: 8}))
    assert (job.never_fits, job.moves, job.awaits) == (True, [], [])
    assert "it can never fit" in job.summary


@pytest.mark.parametrize(
    ("metadata", "moved"),
    [
        ({}, True),
        ({"annotations": {"gpu-fraction": "0.5"}}, False),
        ({"annotations": {"run.ai/reserve_for_gpu_index": "GPU-0"}}, False),
    ],
)
def test_a_fraction_and_its_placeholder_are_never_moved(metadata, moved):
    nodes = [node(name, 2, resources={GPU: 2, "cpu": 8}) for name in ("n1", "n2")]
    other = join(pod("lab/other", "n1", {"cpu": 6}, owner=owner(), **metadata), ALONE)
    job = waiting_pod("lab/a", {GPU: 1, "cpu": 4}, spec={"nodeSelector": {HOSTNAME: "n1"}})
    assert bool(verdict(*nodes, ALONE, other, job).moves) is moved
