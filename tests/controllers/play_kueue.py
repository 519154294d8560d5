"""Eight free GPUs in two racks, and a job that needs eight in one: real Kueue, and Fallow with its reaper on.

Each scene has a namespace, a flavor and a queue of its own, and two racks of one 8-GPU node. Four GPUs work
in rack b, and four are held idle in rack a. The job asks for 2 x 4 in one rack. A scene changes one thing.
"""

import time

import pytest

from tests.controllers.cluster import Fallow, run_cluster, wait_for
from tests.controllers.kubelet import IDLE, STOP_SECONDS
from tests.controllers.kueue import gpu_node, gpu_queue, kueues_word, run_kueue
from tests.controllers.kueue_scenes import OUTCOMES, outcomes
from tests.support.objects import GPU, container, kube
from tests.support.queues import HOST, RACK, V1BETA2, flavor, local_queue, topology

_PRIORITIES = {"low": 100, "high": 9000, "vip": 1_000_000}
_SETTINGS = {
    "window": "2m",
    "prices": [{"gpu_hour": 2}],
    "policies": [{"on_demand": {"idle_threshold": "120s"}, "skip_cpu_check": True, "apply_to_running": True}],
}
_REAPER = {
    "namespaces": list(OUTCOMES),
    "warn_by_event": True,
    "actions_per_hour": 100,
    "breaker_min_pods": 1000,
}


class Scene:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        cluster.create(kube("v1", "Namespace", name))
        for rack in "ab":
            cluster.create(gpu_node(f"{name}-{rack}", {"scene": name, RACK: rack}))
        self.run("worker", "Deployment", rack="b")

    def queue(self, gpus=16, levels="racks", **spec):
        self.cluster.create(flavor(self.name, topologyName=levels, nodeLabels={"scene": self.name}))
        self.cluster.create(gpu_queue(self.name, {self.name: gpus}, **spec))
        self.cluster.create(local_queue(f"{self.name}/main", self.name))

    def run(self, name, kind, *, pods=1, gpus=4, rack=None, priority=None, labels=None):
        """With a `priority` it goes through Kueue."""
        queued = {"kueue.x-k8s.io/queue-name": "main", "kueue.x-k8s.io/priority-class": priority}
        selector = {"scene": self.name} | ({RACK: rack} if rack else {})
        template = {
            "metadata": {"labels": {"app": name} | (labels or {})},
            "spec": {"containers": [container({GPU: gpus, "cpu": 1})], "nodeSelector": selector},
        }
        if rack is None:
            template["metadata"]["annotations"] = {"kueue.x-k8s.io/podset-required-topology": RACK}
        if kind == "Job":
            template["spec"]["restartPolicy"] = "Never"
            api, spec = "batch/v1", {"parallelism": pods, "completions": pods}
        else:
            api, spec = "apps/v1", {"replicas": pods, "selector": {"matchLabels": {"app": name}}}
        labels = queued if priority else {}
        self.cluster.create(
            kube(api, kind, f"{self.name}/{name}", labels=labels, spec=spec | {"template": template})
        )

    def idler(self, kind="Job", name="idler", *, gpus=4, priority="low", labels=None):
        self.run(name, kind, gpus=gpus, rack="a", priority=priority, labels=IDLE | (labels or {}))

    def pods(self, app):
        return self.cluster.running_pods(self.name, f"app={app}")


def set_up(scene):
    match scene.name:
        case "borrow":  # quota is borrowed, and the idler's is needed too
            scene.queue(4, cohortName="shared")
            scene.cluster.create(gpu_queue("lender", {"borrow": 4}, cohortName="shared"))
        case "quota-alone":  # a third rack is empty
            scene.cluster.create(gpu_node("quota-alone-c", {"scene": scene.name, RACK: "c"}))
            scene.queue(8)
        case "over-quota":
            scene.queue(4)
        case "no-host-level":
            scene.queue(levels="racks-only")
        case "strict":
            scene.queue(queueingStrategy="StrictFIFO")
        case _:
            scene.queue()
    match scene.name:
        case "deployment":
            scene.idler("Deployment")
        case "no-retry":  # from outside Kueue, whose end v0.17 does not notice
            scene.idler("Deployment", priority=None)
        case "no-host-level":  # where Kueue would not heed its selector
            scene.idler(priority=None)
        case "vip":
            scene.idler(priority="vip")
        case "two-victims" | "rival":
            scene.idler(gpus=2)
            scene.idler("Deployment", "slow-idler", gpus=2, labels={STOP_SECONDS: "30"})
        case _:
            scene.idler()


def submit(scene):
    match scene.name:
        case "hold":
            scene.cluster.patch(kube(V1BETA2, "ClusterQueue", "hold"), {"spec": {"stopPolicy": "Hold"}})
        case "strict":
            scene.run("head", "Job", pods=4, priority="high")
            wait_for(lambda: len(scene.cluster.items(V1BETA2, "Workload", "strict")) == 2, "the head")
            time.sleep(2)  # a queue's order goes by whole seconds
        case "rival":
            scene.run("small", "Job", gpus=6, priority="low")
    scene.run("train", "Job", pods=2, priority="high")


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Takes about 13 minutes: until the last reclaim has been served or missed."""
    with (
        run_cluster(tmp_path_factory.mktemp("kueue", numbered=False)) as cluster,
        run_kueue(cluster, ["batch/job", "pod", "deployment"]),
    ):
        cluster.create(topology([RACK, HOST], "racks"))
        cluster.create(topology([RACK], "racks-only"))
        for name, value in _PRIORITIES.items():
            cluster.create(kube(V1BETA2, "WorkloadPriorityClass", name, value=value))
        scenes = {name: Scene(cluster, name) for name in OUTCOMES}
        for scene in scenes.values():
            set_up(scene)
        for scene in scenes.values():
            _wait_until_running(scene)
        for scene in scenes.values():
            submit(scene)
        with Fallow(cluster, _SETTINGS, reaper=_REAPER).running() as fallow:
            wait_for(lambda: _all_have_ended(fallow.told("action")), "the outcomes", seconds=1500, every=60)
            time.sleep(60)  # so that the recording has the last minute whole
        yield scenes, fallow, fallow.told("action")


def _wait_until_running(scene):
    def held():
        pods = scene.cluster.running_pods(scene.name)
        return sum(int(pod["spec"]["containers"][0]["resources"]["limits"][GPU]) for pod in pods)

    wait_for(lambda: held() == 8, f"the pods of {scene.name}")


def _all_have_ended(actions):
    begun = {each["spell"] for each in actions if each["type"] == "warned"}
    return begun and begun <= {each["spell"] for each in actions if each["type"] in ("served", "missed")}


def test_every_reclaim_starts_its_job_or_reports_the_miss(live):
    _, _, actions = live
    print(*(f"{each['time']} {each['type']}: {each['summary']}" for each in actions), sep="\n")
    assert outcomes(actions) == OUTCOMES
    applied = sorted(each["spell"] for each in actions if each["type"] == "applied")
    assert applied == sorted(each["spell"] for each in actions if each["type"] in ("served", "missed"))


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_cluster_shows_the_same(live, name):
    scene, told = live[0][name], OUTCOMES[name]
    assert len(scene.pods("worker")) == 1
    assert len(scene.pods("train")) == 2 * ("served" in told)
    assert len(scene.pods("idler")) == (not {"served", "missed: not_retried"} & set(told))


def test_the_job_is_told_as_stranded_with_its_plan(live):
    told = [each for each in live[1].told("stranded") if each["namespace"] == "plain"]
    assert (told[0]["requested_gpus"], told[0]["free_gpus"], told[0]["largest_fit_gpus"]) == (8, 8, 4)
    assert [step["pod"].partition("-")[0] for step in told[-1]["unblock"]] == ["idler"]
    assert told[-1]["reason"] == "placed"


def test_the_advice_after_a_miss_starts_the_job(live):
    scenes, _, actions = live
    (advice,) = (each["advice"] for each in actions if each["type"] == "missed")
    node, annotation, _ = advice.partition("kubectl annotate node ")[2].split()
    key, _, value = annotation.partition("=")
    scene = scenes["no-retry"]
    (workload,) = scene.cluster.items(V1BETA2, "Workload", scene.name)
    assert kueues_word(workload)["status"] == "False"
    scene.cluster.patch(kube("v1", "Node", node), {"metadata": {"annotations": {key: value}}})
    wait_for(lambda: len(scene.pods("train")) == 2, "the job to start", seconds=120)
