"""Unblocking plans, against a search of every subset by a model that shares no code with the planner."""

import random
from collections import Counter
from itertools import combinations

from schemas.records.lifecycle import Pool
from schemas.records.objects import BoundPod, NodeInfo
from schemas.records.scheduling import GPU, HOSTNAME, Needs, PodSet, Slice
from streams.cluster.state import Cluster
from streams.placement import plans
from streams.placement.capacity import Capacity
from streams.placement.gangs import Gang
from streams.placement.layout import Layout
from streams.placement.releases import Releases, groups_of

LEVELS = ("block", "rack", HOSTNAME)


def random_case(seed, nodes=6, most_idle=9):
    chance = random.Random(seed)
    hosts, pods = [], []
    for index in range(nodes):
        name, cards = f"n{index:03}", chance.choice([2, 4, 8])
        labels = {"block": chance.choice("ab"), "rack": chance.choice("xy"), HOSTNAME: name}
        room = {GPU: cards, "cpu": 16, "pods": 110}
        hosts.append(
            NodeInfo(
                time_ms=0,
                uid=name,
                name=name,
                labels=labels,
                allocatable=room,
                cards=cards,
                pools={GPU: Pool(cards, cards)},
            )
        )
        while cards and chance.random() < 0.85:
            needs = Needs({GPU: chance.randint(1, min(3, cards)), "cpu": chance.randint(1, 5), "pods": 1})
            cards -= needs.gpus
            key = f"p{len(pods)}"
            protected_ms = chance.choice([0, 0, 0, 0, 9])
            pods.append(
                BoundPod(
                    time_ms=0,
                    uid=key,
                    name=key,
                    node=name,
                    needs=needs,
                    priority=chance.randint(0, 1),
                    do_not_disrupt_until_ms=protected_ms,
                )
            )
    required, slices = chance.choice(
        [
            ("", ()),
            ("block", ()),
            ("rack", ()),
            (HOSTNAME, ()),
            ("block", (Slice("rack", 2),)),
            ("", (Slice(HOSTNAME, 2),)),
            ("", (Slice("block", 4), Slice(HOSTNAME, 2))),
        ]
    )
    count = chance.randint(1, max(3, nodes // 4)) * (slices[0].size if slices else chance.randint(1, 2))
    needs = Needs({GPU: chance.randint(1, 3), "cpu": chance.randint(1, 4), "pods": 1})
    idle = chance.sample(pods, min(len(pods), most_idle))
    return hosts, pods, idle, PodSet("main", count, needs, required, slices=slices)


def fits(hosts, pods, wanted):
    used = Counter()
    for pod in pods:
        for resource, amount in pod.needs.requests.items():
            used[pod.node, resource] += amount
    room = {
        tuple(host.labels[level] for level in LEVELS): max(
            0, min((host.allocatable[r] - used[host.name, r]) // n for r, n in wanted.needs.requests.items())
        )
        for host in hosts
    }
    for level in reversed(LEVELS):
        size = next((each.size for each in wanted.slices if each.level == level), 1)
        room = {path: pods // size * size for path, pods in room.items()}
        if level == wanted.required:
            break
        wider = Counter()
        for path, pods in room.items():
            wider[path[:-1]] += pods
        room = wider
    return max(room.values()) >= wanted.count


def disruption(pods):
    protected = sum(bool(pod.do_not_disrupt_until_ms) for pod in pods)
    return protected, len(pods), sum(pod.needs.gpus for pod in pods), sum(pod.priority for pod in pods)


def plan_for(hosts, pods, idle, wanted):
    layout = Layout(hosts)
    return plans.unblock(
        Capacity.of(layout, pods), [[Gang(wanted, LEVELS)]], Releases.of(layout, [(pod,) for pod in idle], 0)
    )


def without(pods, gone):
    uids = {pod.uid for pod in gone}
    return [pod for pod in pods if pod.uid not in uids]


def test_in_a_small_cluster_no_set_of_idle_pods_is_less_disruptive():
    sizes = Counter()
    for seed in range(300):
        hosts, pods, idle, wanted = case = random_case(seed, most_idle=8)
        plan = plan_for(*case)
        assert plan.exact, seed
        if not fits(hosts, without(pods, idle), wanted):
            assert (plan.attempt, plan.pods) == (None, []), seed
            sizes["none"] += 1
            continue
        subsets = sorted(
            (some for n in range(len(idle) + 1) for some in combinations(idle, n)), key=disruption
        )
        least = next(some for some in subsets if fits(hosts, without(pods, some), wanted))
        assert disruption(plan.pods) == disruption(least), seed
        assert fits(hosts, without(pods, plan.pods), wanted), seed
        sizes[min(len(least), 3)] += 1
    assert min(sizes[key] for key in ("none", 0, 1, 2, 3)) >= 15, sizes


def test_a_search_that_runs_out_of_steps_says_so_and_still_unblocks(monkeypatch):
    monkeypatch.setattr(plans, "MOST_STEPS", 100)
    cut_short = 0
    for seed in range(60):
        hosts, pods, idle, wanted = case = random_case(seed, nodes=120, most_idle=150)
        plan = plan_for(*case)
        assert bool(plan.attempt) == fits(hosts, without(pods, idle), wanted), seed
        assert not plan.attempt or fits(hosts, without(pods, plan.pods), wanted), seed
        assert len(plan.pods) < len(idle)
        cut_short += bool(plan.attempt and not plan.exact)
    assert cut_short >= 10


def test_pods_that_share_a_dra_device_go_together_or_not_at_all():
    def sharer(name, *devices):
        return BoundPod(time_ms=0, uid=name, name=name, node="n1", needs=Needs({}), devices=devices)

    pods = [sharer("a", "x"), sharer("b", "y"), sharer("c", "x", "y"), sharer("d", "z"), sharer("no-gpu")]
    groups = groups_of(Cluster(bound_pods={pod.name: pod for pod in pods}))
    assert [sorted(pod.name for pod in group) for group in groups] == [["a", "b", "c"], ["d"]]
