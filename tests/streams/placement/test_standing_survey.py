"""A survey that is kept from minute to minute, against one that is made anew each time."""

import random
from collections import Counter
from itertools import count

import pytest
from msgspec.structs import replace

from schemas.events.stranded import Stranded
from schemas.records.objects import (
    Assignment,
    DisruptionBudget,
    Fabric,
    Grant,
    PendingPod,
    PodGroup,
    Removed,
    Workload,
)
from schemas.records.scheduling import GPU, HOSTNAME, FabricTest, Needs
from streams.cluster.state import Cluster, Idleness
from streams.folds.fleet.waiting import assess
from streams.placement import moves, survey
from streams.placement.standing_survey import StandingSurvey
from tests.streams.placement.test_plans import random_case

MINUTES = 16  # which are a millisecond long here, so that the cases' protections end among them


def history(seed):
    """Yields the cluster each minute. Jobs come and go in all of them, and now and then something else."""
    chance, names = random.Random(seed), map("job-{}".format, count())
    hosts, pods, idle, gang = random_case(seed, nodes=8, most_idle=2)
    pods = [
        replace(
            pod, recreated=True, workload=chance.choice(("", "", "w")), group=chance.choice(("", "", "", "g"))
        )
        for pod in pods
    ]
    cluster = Cluster(idle={pod.uid: Idleness(0, False) for pod in idle})

    def named(name):
        return {"time_ms": 0, "uid": name, "name": name}

    def job():
        needs = Needs({GPU: chance.randint(2, 8), "cpu": chance.randint(1, 12), "pods": 1})
        if chance.random() < 0.7:
            return PendingPod(**named(next(names)), needs=needs, priority=chance.randint(0, 1))
        pod_sets = (replace(gang, count=2, needs=needs, slices=()),)
        return Workload(**named(next(names)), queue="", pod_sets=pod_sets, state="pending")

    def something_else():
        pod, host = chance.choice(pods), chance.choice(hosts)
        if chance.random() < 0.2:
            cluster.idle[pod.uid] = Idleness(0, chance.random() < 0.3)
            return []
        grant = Grant("main", 1, {}, {}, (Assignment({HOSTNAME: host.name}, 1),))
        changes = (
            Removed(**named(pod.name), of="resident"),
            replace(pod, terminating=True),
            replace(host, schedulable=False),
            Workload(**named("w"), queue="", pod_sets=(), state="pending"),
            Workload(**named("other"), queue="", pod_sets=(gang,), state="admitted", grants=(grant,)),
            PodGroup(**named("g"), queue="", state="running"),
            DisruptionBudget(**named("all"), selector=(), allows_eviction=False),
            Fabric(time_ms=0, tests=(FabricTest(tuple(each.name for each in hosts), "", 8, 1.0, 1, ""),)),
        )
        return [chance.choice(changes)]

    records = [*hosts, *pods, *(job() for _ in range(8))]
    for _ in range(MINUTES):
        for record in records:
            cluster.apply(record)
        yield cluster
        gone = chance.choice([*cluster.pending_pods, "none"])
        records = [job(), Removed(**named(gone), of="pendingpod")]
        records += something_else() if chance.random() < 0.3 else []


def assessments(clusters, *forgotten_views):
    stranded = {}
    for now_ms, cluster in enumerate(clusters):
        for view in forgotten_views:
            cluster.drop_view(view)
        yield (assessment := assess(cluster, (), now_ms, now_ms, stranded))
        stranded = {uid: each for uid, each in assessment.verdicts.items() if isinstance(each, Stranded)}


@pytest.mark.parametrize("steps", [40, moves.MOST_STEPS_IN_ALL])
def test_it_answers_as_a_new_one_would_even_where_the_steps_run_out(steps, monkeypatch):
    monkeypatch.setattr(moves, "MOST_STEPS_IN_ALL", steps)
    seen = Counter()
    for seed in range(20):
        kept = list(assessments(history(seed)))
        assert kept == list(assessments(history(seed), StandingSurvey)), seed
        jobs = [job for each in kept for job in each.verdicts.values() if isinstance(job, Stranded)]
        seen.update(field for job in jobs for field in ("unblock", "moves", "awaits") if getattr(job, field))
    assert len(seen) == 3


def test_a_job_that_joins_the_queue_is_the_only_one_that_is_diagnosed(monkeypatch):
    cluster, asked, diagnose = next(history(0)), [], survey.diagnose
    assess(cluster, (), 0, 0)
    monkeypatch.setattr(survey, "diagnose", lambda *given: asked.append(given) or diagnose(*given))
    cluster.apply(PendingPod(time_ms=0, uid="new", name="new", needs=Needs({GPU: 4})))
    assess(cluster, (), 1, 1)
    assert len(asked) == 1


def test_answers_about_jobs_that_have_gone_do_not_pile_up():
    cluster = next(history(0))
    for number in range(1, 200):
        cluster.apply(PendingPod(time_ms=0, uid="new", name="new", needs=Needs({GPU: 4, "cpu": number})))
        jobs = len(assess(cluster, (), 0, 0).verdicts)
    assert cluster.view(StandingSurvey).at(0, 1000).answers_kept < 10 * jobs


@pytest.mark.parametrize("name", ["w", "g", "other"])
def test_a_waiting_workload_or_group_counts_only_if_it_has_bound_pods(name):
    cluster, named = next(history(0)), {"time_ms": 0, "uid": name, "name": name}
    before = cluster.view(StandingSurvey).at(0, 1)
    if name != "g":
        cluster.apply(Workload(**named, queue="", pod_sets=(), state="pending"))
    if name != "w":
        cluster.apply(PodGroup(**named, queue="", state="pending"))
    assert (cluster.view(StandingSurvey).at(0, 1) is before) == (name == "other")
