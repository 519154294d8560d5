"""Answers that lone pods share, against those that are worked out for each pod on its own."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from schemas.events.stranded import Stranded
from schemas.records.objects import BoundPod, NodeInfo, PendingPod, Removed
from schemas.records.scheduling import GPU, Needs
from streams.cluster.state import Cluster, Idleness
from streams.placement import moves, rivals, survey
from streams.placement.idle_releases import IdleReleases
from streams.placement.standing_survey import StandingSurvey
from tests.streams.placement.test_standing_survey import assessments


def history(seed, minutes=5):
    """Yields a cluster that is short of cards, and here and there of CPU or memory, as its pods turn over."""
    chance, cluster = random.Random(seed), Cluster()
    scale = chance.choice((1, 2, 4, 12))

    def named(name):
        return {"time_ms": 0, "uid": name, "name": name}

    def needs(gpus, most):
        requests = {GPU: gpus, "cpu": chance.randint(0, most), "memory": chance.randint(0, most), "pods": 1}
        return Needs({resource: amount for resource, amount in requests.items() if amount})

    def bind(name, node):
        pod = BoundPod(
            **named(name),
            node=node,
            needs=needs(chance.choice((0, 1, 1, 1, 2)), 8),
            priority=chance.choice((0, 0, 0, 1, 2)),
            recreated=chance.random() < 0.85,
            terminating=chance.random() < 0.04,
            do_not_disrupt_until_ms=chance.choice((0, 0, 0, 0, 2, 4)),
            group=chance.choice(("",) * 6 + ("g", "h")),
        )
        cluster.apply(pod)
        if chance.random() < 0.3:
            cluster.idle[name] = Idleness(0, chance.random() < 0.1)

    for node in map("n{}".format, range(chance.randint(3, 10))):
        room = {
            GPU: 4,
            "cpu": scale * chance.randint(8, 24),
            "memory": scale * chance.randint(8, 24),
            "pods": 9,
        }
        cluster.apply(NodeInfo(**named(node), labels={}, allocatable=room, cards=4))
        for number in range(chance.randint(2, 4)):
            bind(f"{node}-{number}", node)
    for number in range(30):
        cluster.apply(PendingPod(**named(f"job-{number}"), needs=needs(chance.choice((2, 3, 4, 4, 5)), 20)))
    for minute in range(minutes):
        yield cluster
        for pod in chance.sample(list(cluster.bound_pods.values()), 2):
            cluster.apply(Removed(**named(pod.name), of="resident"))
            bind(f"{pod.name}-{minute}", pod.node)
        uid = chance.choice(list(cluster.bound_pods))
        if not cluster.idle.pop(uid, None):
            cluster.idle[uid] = Idleness(0, False)
        cluster.apply(
            replace(chance.choice(list(cluster.bound_pods.values())), priority=chance.randint(0, 3))
        )


@pytest.mark.parametrize("steps", [40, moves.MOST_STEPS_IN_ALL])
def test_each_pod_gets_the_answer_that_it_would_get_with_nothing_kept_or_shared(steps, monkeypatch):
    monkeypatch.setattr(moves, "MOST_STEPS_IN_ALL", steps)
    seen, suits = Counter(), moves.Ways.suits

    def counted(*arguments):
        seen[is_suited := suits(*arguments)] += 1
        return is_suited

    monkeypatch.setattr(moves.Ways, "suits", counted)
    shared = [list(assessments(history(seed))) for seed in range(24)]
    for module in survey, rivals:
        monkeypatch.setattr(module, "by_gpus_alone", lambda _parts: None)
    for seed, own in enumerate(shared):
        assert own == list(assessments(history(seed), IdleReleases, StandingSurvey)), seed
        jobs = [job for each in own for job in each.verdicts.values() if isinstance(job, Stranded)]
        seen.update(field for job in jobs for field in ("unblock", "moves", "awaits") if getattr(job, field))
    assert min(seen[each] for each in (True, False, "unblock", "moves", "awaits")) > 50, seen
