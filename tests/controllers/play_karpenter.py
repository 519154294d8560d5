"""A forgotten notebook, a warm replica and an empty node: real Karpenter, and Fallow with its reaper on.

Three more NodePools show what keeps Karpenter from removing a node, and what does not.
"""

import asyncio
import time
from contextlib import closing

import msgspec
import pytest

from connectors.bus.reader import read_topic
from connectors.bus.sqlite import SqliteBus
from schemas.records.control import Acted, ControlRecord
from tests.controllers.cluster import Fallow, run_cluster, wait_for
from tests.controllers.karpenter import PRICES, node_pool, run_karpenter
from tests.controllers.karpenter_scenes import check_savings, check_stories
from tests.controllers.kubelet import IDLE
from tests.support.objects import GPU, container, kube

_RULE = {"reclaim_after": "4m", "warn_after": "3m", "evict_bare_pods": True, "skip_cpu_check": True}
_SETTINGS = {"window": "2m", "prices": PRICES, "policies": [_RULE | {"apply_to_running": True}]}
_ONE_GPU, _CPU = {GPU: 1, "cpu": 1}, {"cpu": 1}


class Scene:
    """A NodePool and a namespace of one name."""

    def __init__(self, cluster, name, after, policy="WhenEmpty", types=("g5.xlarge",), budget=None):
        self.cluster, self.name = cluster, name
        cluster.create(kube("v1", "Namespace", name))
        budgets = [{"nodes": "1"} | (budget or {})]
        pool = node_pool(name, types, consolidationPolicy=policy, consolidateAfter=after, budgets=budgets)
        self.pool = cluster.create(pool)

    def run(self, kind, name, resources, labels=None, **more):
        labels = {"app": name} | (labels or {})
        spec = {"containers": [container(resources)], "nodeSelector": {"scene": self.name}}
        if kind == "Pod":
            return self.cluster.create(kube("v1", kind, f"{self.name}/{name}", labels=labels, spec=spec))
        more |= {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        }
        return self.cluster.create(kube("apps/v1", kind, f"{self.name}/{name}", spec=more))

    def pods(self, app):
        return self.cluster.running_pods(self.name, f"app={app}")

    def gpu_nodes(self):
        nodes = self.cluster.items("v1", "Node", selector=f"scene={self.name}")
        return [each["metadata"]["name"] for each in nodes if GPU in each["status"]["allocatable"]]


def play(cluster):
    """Returns the scenes once Karpenter has removed all that it will."""
    weekends = {"schedule": "0 0 * * sat-sun", "duration": "24h"}
    scenes = lab, daemon, weekend, cpu = [
        Scene(cluster, "lab", "2h"),
        Scene(cluster, "daemon", "30s"),
        Scene(cluster, "weekend", "30s", budget=weekends),
        Scene(cluster, "cpu", "3m", "WhenEmptyOrUnderutilized", ("g5.xlarge", "m5.xlarge")),
    ]
    vllm = lab.run("Deployment", "vllm", _ONE_GPU, IDLE, replicas=2)
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "vllm"}
    scaler = {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 2}
    cluster.create(kube("autoscaling/v2", "HorizontalPodAutoscaler", "lab/vllm", spec=scaler))
    lab.run("Pod", "forgotten-notebook", _ONE_GPU, IDLE | {"team": "data-science"})
    daemon.run("DaemonSet", "agent", _CPU)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "agent"}}}
    budget = cluster.create(kube("policy/v1", "PodDisruptionBudget", "daemon/agent", spec=spec))
    passing = {scene: scene.run("Pod", "passing", _ONE_GPU) for scene in (daemon, weekend, cpu)}
    wait_for(lambda: len(lab.pods("vllm")) == 2 and lab.pods("forgotten-notebook"), "the lab's pods")
    wait_for(lambda: all(scene.pods("passing") for scene in passing) and daemon.pods("agent"), "the others")
    cpu.run("Deployment", "web", _CPU)
    wait_for(lambda: cpu.pods("web"), "the CPU pod")
    for pod in passing.values():
        cluster.delete(pod)
    cluster.patch(vllm, {"spec": {"replicas": 1}})

    wait_for(lambda: not lab.pods("forgotten-notebook"), "the reaper", seconds=900, every=5)
    assert [len(scene.gpu_nodes()) for scene in (lab, daemon)] == [3, 1]
    cluster.delete(budget)
    cluster.patch(lab.pool, {"spec": {"disruption": {"consolidateAfter": "90s"}}})
    wait_for(lambda: [len(scene.gpu_nodes()) for scene in scenes] == [1, 0, 1, 0], "Karpenter", every=5)
    return {scene.name: scene for scene in scenes}


async def _keep_reapers_record(state, scene):
    """Savings count from it, and a recording lacks it."""
    with closing(SqliteBus(state / "topics.db")) as bus:
        stored = [each.value async for some in read_topic(bus, "fallow.default.control") for each in some]
    (acted,) = (each for each in stored if isinstance(msgspec.json.decode(each, type=ControlRecord), Acted))
    (scene / "acted.json").write_bytes(acted + b"\n")


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Takes about 10 minutes. Fallow runs on, for the saving."""
    with (
        run_cluster(tmp_path_factory.mktemp("karpenter", numbered=False)) as cluster,
        run_karpenter(cluster) as log,
    ):
        reaper = {"namespaces": ["lab"], "warn_by_event": True}
        fallow = Fallow(cluster, _SETTINGS, reaper=reaper, karpenter={"file": log})
        with fallow.running():
            scenes = play(cluster)
            time.sleep(150)  # until the last minute has been folded
            asyncio.run(_keep_reapers_record(cluster.folder / "state", fallow.scene))
            yield scenes, fallow


def test_only_the_notebook_is_reclaimed(live):
    scenes, fallow = live
    actions = fallow.told("action")
    print(*(f"{each['time']} {each['type']}: {each['summary']}" for each in actions), sep="\n")
    steps = [(each["type"], each["pod"]) for each in actions if each["type"] not in ("withheld", "closed")]
    assert steps == [(step, "forgotten-notebook") for step in ("warned", "planned", "applied")]
    assert len(scenes["lab"].pods("vllm")) == 1


def test_fallow_says_what_karpenter_does(live):
    told = live[1].told("consolidation")
    print(*(f"{each['time']} {each['type']}: {each['summary']}" for each in told), sep="\n")
    check_stories(told)


def test_the_saving_is_booked(live):
    """That happens 16 minutes after the hour in which the node went. `-k "not booked"` spares the wait."""
    fallow = live[1]

    def is_realised():
        return any(each["kind"] == "realised" for each in fallow.told("ledger.saving"))

    wait_for(is_realised, "the saving", seconds=80 * 60, every=120)
    check_savings(fallow.told("ledger.saving"), fallow.told("consolidation"))
    report = "ledger", "savings", "--by", "workload"
    wait_for(lambda: "forgotten-notebook" in fallow.do(*report), "the ledger", every=20)
    print(fallow.do(*report))
