"""Fallow's verdicts and plans against kube-scheduler, on simulated clusters that share one API server.

The scheduler is started anew for each round of questions, after all has been written. It has then seen
all of it, and its first word on a pod is final.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from schemas.events.stranded import Stranded
from schemas.settings.config import Settings
from streams.cluster.state import Cluster, Idleness
from streams.folds.fleet.waiting import assess
from streams.placement.demand import waiting_jobs
from streams.placement.launches import BOOT_MS
from streams.placement.survey import Survey
from tests.streams.placement.fragmented_clusters import fragmented_cluster
from tests.streams.placement.random_clusters import CLUSTER_LABEL, RUNTIME_CLASSES, random_cluster
from tests.streams.placement.test_moves import CASES
from tests.support.kubernetes import run_control_plane
from tests.support.objects import kube

SEEDS = range(320)
LARGEST_PLAN_TO_CUT = 4  # each pod of it costs a round
WAITING, MOVED = (f"/api/v1/namespaces/{name}/pods" for name in ("waiting", "moved"))
# Fallow looks only at pods that were refused once. The scheduler replaces this with its own message.
NOT_YET = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "not yet asked"}


def in_parallel(function, items):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(function, items))


class Trial:
    """The clusters in an API server. Each is known by its name, and so are its pods."""

    def __init__(self, plane, clusters):
        self.clusters = {cluster.name: cluster for cluster in clusters}
        self._plane = plane
        self._released = {name: set() for name in self.clusters}
        self._rounds = count()
        in_parallel(self._create, clusters)

    def submit(self, releases, status=None):
        """Gives each cluster that is named a new waiting pod, and leaves out just these of its other pods."""
        number = next(self._rounds)

        def submit_to(name):
            cluster, released = self.clusters[name], set(releases[name])
            for pod in released - self._released[name]:
                self._plane.delete(cluster.pods[pod])
            for pod in self._released[name] - released:
                self._create_pod(cluster, pod)
            self._released[name] = released
            metadata = {
                "name": f"{name}-round-{number}",
                "namespace": "waiting",
                "labels": {CLUSTER_LABEL: name},
            }
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": cluster.waiting}
            self._plane.create(pod | ({"status": status} if status else {}))

        in_parallel(submit_to, releases)

    def schedule(self):
        """The node that each cluster's waiting pod is bound to, or None. Those pods are then deleted."""
        pods = self._judged(WAITING)
        self._plane.request("DELETE", WAITING, {"gracePeriodSeconds": 0})
        return {pod["metadata"]["labels"][CLUSTER_LABEL]: pod["spec"].get("nodeName") for pod in pods}

    def move(self, moves):
        """Deletes the pods, and makes each again for its new node. Returns where the scheduler puts them."""
        for name, each in ((name, each) for name, own in moves.items() for each in own):
            self._plane.delete(pod := self.clusters[name].pods[each.pod])
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [each.to_node]}]}
            there = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            spec = pod["spec"] | {"nodeName": "", "affinity": {"nodeAffinity": there}}
            self._plane.create(pod | {"metadata": pod["metadata"] | {"namespace": "moved"}, "spec": spec})
        return {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in self._judged(MOVED)}

    def _judged(self, path):
        unjudged = [pod["metadata"]["name"] for pod in self._plane.request("GET", path)["items"]]

        def all_are_judged():
            while unjudged and is_judged(self._plane.request("GET", f"{path}/{unjudged[-1]}")):
                unjudged.pop()
            return not unjudged

        with self._plane.scheduler(until=all_are_judged):
            pods = self._plane.request("GET", path)["items"]
        assert not any("nominatedNodeName" in pod["status"] for pod in pods), "the scheduler has preempted"
        return pods

    def bound_without(self, releases):
        """The clusters whose pod is bound."""
        self.submit(releases)
        nodes = self.schedule()
        assert nodes.keys() == releases.keys()
        return {name for name, node in nodes.items() if node}

    def as_fallow_sees_it(self, now_ms):
        records, seen = Records(Settings()), Cluster()
        idle = {pod: pod in each.standby for each in self.clusters.values() for pod in each.idle}
        for kind in ("Node", "Pod"):
            for document in self._plane.request("GET", f"/api/v1/{kind.lower()}s")["items"]:
                obj = parse_object(document, kind)
                records.see(Observation(obj, now_ms))
                if obj.metadata.name in idle:
                    seen.idle[obj.metadata.uid] = Idleness(obj.created_ms, idle[obj.metadata.name])
        for record in records.drain()[1]:
            seen.apply(record)
        return seen

    def _create(self, cluster):
        for node in cluster.nodes:
            self._plane.create(node)
        for pod in cluster.pods:
            self._create_pod(cluster, pod)

    def _create_pod(self, cluster, name):
        self._plane.create(cluster.pods[name])
        if name in cluster.terminating:
            self._plane.delete(cluster.pods[name], grace_seconds=3600)


def is_judged(pod):
    return "nodeName" in pod["spec"] or any(
        condition.get("reason") == "Unschedulable" and condition["message"] != NOT_YET["message"]
        for condition in pod["status"].get("conditions", ())
    )


class Answers:
    """What Fallow says of each cluster's waiting pod, before the scheduler has seen it."""

    def __init__(self, seen, now_ms):
        verdicts, survey = assess(seen, (), now_ms, now_ms).verdicts, Survey(seen, now_ms)
        self.room = {}  # the nodes that could take the pod
        self.fits, self.stranded, self.remedies = set(), set(), {}
        for job in waiting_jobs(seen):
            name, verdict = job.name.partition("-round-")[0], verdicts[job.uid]
            slots = job.parts[0][0].slots(survey.capacity)
            self.room[name] = {survey.layout.hosts[node].name for node in slots.nonzero()[0]}
            if verdict == "fits":
                self.fits.add(name)
                continue
            self.remedies[name] = survey.remedy(job.parts)  # which a shortage may have too
            if isinstance(verdict, Stranded):
                assert verdict.unblock == self.remedies[name].unblock
                self.stranded.add(name)
        self.plans = {
            name: [step.pod for step in remedy.unblock]
            for name, remedy in self.remedies.items()
            if remedy.unblock
        }


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """A control plane of its own, which no other test can meet a scheduler in, and needs no clearing."""
    with run_control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        for obj in (kube("v1", "Namespace", "waiting"), kube("v1", "Namespace", "moved"), *RUNTIME_CLASSES):
            plane.create(obj)
        yield plane


@pytest.fixture(scope="module")
def trial(plane):
    return Trial(plane, [random_cluster(seed) for seed in SEEDS])


@pytest.fixture(scope="module")
def first_round(trial):
    trial.submit(dict.fromkeys(trial.clusters, ()), {"conditions": [NOT_YET]})
    now_ms = int(time.time() * 1000) + 2 * BOOT_MS  # so that no unready node is taken for one that boots
    return Answers(trial.as_fallow_sees_it(now_ms), now_ms), trial.schedule()


@pytest.fixture
def answers(first_round):
    return first_round[0]


def may_go(cluster):
    return {
        pod
        for pod in cluster.idle - cluster.standby
        if "ownerReferences" not in cluster.pods[pod]["metadata"]
    }


def test_a_pod_fits_just_when_the_scheduler_binds_it(trial, first_round):
    answers, nodes = first_round
    assert nodes.keys() == answers.room.keys() == trial.clusters.keys()
    assert answers.fits == {name for name, node in nodes.items() if node}
    assert {name for name in answers.fits if nodes[name] not in answers.room[name]} == set()
    assert min(len(answers.fits), len(answers.remedies)) >= len(SEEDS) / 5


def test_carrying_out_a_plan_gets_the_pod_bound(trial, answers):
    assert {name for name, plan in answers.plans.items() if set(plan) - may_go(trial.clusters[name])} == set()
    assert trial.bound_without(answers.plans) == answers.plans.keys()
    assert len(answers.plans) >= len(SEEDS) / 5
    assert len(answers.plans.keys() & answers.stranded) >= len(SEEDS) / 10


def test_no_pod_of_an_exact_plan_can_be_spared(trial, answers):
    """For a plan of one pod, that is the first round."""
    plans = {
        name: plan
        for name, plan in answers.plans.items()
        if answers.remedies[name].exact and 1 < len(plan) <= LARGEST_PLAN_TO_CUT
    }
    assert len(plans) >= len(SEEDS) / 20
    for spared in range(max(map(len, plans.values()))):
        cut = {name: plan[:spared] + plan[spared + 1 :] for name, plan in plans.items() if spared < len(plan)}
        assert trial.bound_without(cut) == set()


def test_where_there_is_no_plan_releasing_every_idle_pod_does_not_help(trial, answers):
    hopeless = {name: may_go(trial.clusters[name]) for name in answers.remedies.keys() - answers.plans.keys()}
    assert len(hopeless) >= len(SEEDS) / 10
    assert trial.bound_without(hopeless) == set()


def test_carrying_out_the_moves_gets_the_pod_bound(plane):
    trial = Trial(plane, [fragmented_cluster(seed) for seed in range(CASES // 10)])
    trial.submit(dict.fromkeys(trial.clusters, ()), {"conditions": [NOT_YET]})
    now_ms = int(time.time() * 1000) + 2 * BOOT_MS
    answers = Answers(trial.as_fallow_sees_it(now_ms), now_ms)
    assert answers.stranded == trial.clusters.keys() and not any(trial.schedule().values())
    moves = {name: remedy.moves for name, remedy in answers.remedies.items() if remedy.moves}
    assert trial.move(moves) == {each.pod: each.to_node for own in moves.values() for each in own}
    assert trial.bound_without(dict.fromkeys(moves, ())) == moves.keys()
    print(len(trial.clusters), "clusters; by their moves:", Counter(map(len, moves.values())))
    assert len(moves) >= len(trial.clusters) / 3
