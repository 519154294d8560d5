"""A day and an hour of simulated workloads, each on a node of its own whose cards cost 1 an hour."""

import json
import shlex
import subprocess

import pytest

from schemas.records.lifecycle import Pool
from schemas.records.objects import NodeInfo
from streams.advice.smaller import parts_of
from tests.support import objects
from tests.support.objects import GPU
from tests.support.scene import Scene

END = 25 * 60
H100, A10G = "NVIDIA-H100-80GB-HBM3", "NVIDIA-A10G"
MIG_3G = "nvidia.com/mig-3g.40gb"


def deployment(name, cards=1):
    labels = {"app": name.partition("/")[2]}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [objects.container({GPU: cards}), {"name": "proxy", "image": "p"}]},
    }
    return objects.kube(
        "apps/v1",
        "Deployment",
        name,
        spec={"replicas": 1, "selector": {"matchLabels": labels}, "template": template},
    )


class Fleet:
    def __init__(self, scene):
        self.scene, self.owners = scene, {}

    def pod(
        self, name, percents, *, of=None, model=H100, used_mib=4000, start=0, end=None, read=(0, END), **more
    ):
        """One percent for each card, which may be a function of the minute."""
        scene, top = self.scene, of or name
        if top not in self.owners:
            self.owners[top] = scene.add(deployment(f"ml/{top}", len(percents)))
        scene.node(name, len(percents), labels={f"{GPU}.product": model})
        scene.pod(
            f"ml/{name}", name, {GPU: len(percents)}, owner=self.owners[top], start=start, end=end, **more
        )
        fields = used_mib if callable(used_mib) else {"DEV_FB_USED": used_mib}
        for card, percent in enumerate(percents):
            period = {"start": max(start, read[0]), "end": min(end or END, read[1])}
            scene.gpu(name, card, f"ml/{name}", percent, every=1, fields=fields, **period)


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    fleet = Fleet(scene := Scene(tmp_path_factory.mktemp("advice")))
    fleet.pod("idle", [0])
    fleet.pod("woke", [lambda minute: 50 * (minute == 70)], used_mib=70_000)
    fleet.pod("young", [0], start=70)
    fleet.pod("blind", [0], read=(0, END - 150))
    fleet.pod("dim", [0], read=(0, END - 120))
    fleet.pod("exempt", [0], used_mib=70_000, annotations={"fallow/exempt": "a demo"})
    fleet.pod("warm", [0])
    spec = {"scaleTargetRef": {"name": "warm"}, "minReplicaCount": 1}
    scene.add(objects.kube("keda.sh/v1alpha1", "ScaledObject", "ml/keeper", spec=spec))
    fleet.pod("restarted-a", [0], of="restarted", end=720)
    fleet.pod("restarted-b", [0], of="restarted", start=720)
    fleet.pod("uneven-a", [0], of="uneven")
    fleet.pod("uneven-b", [90], of="uneven")
    fleet.pod("greedy-a", [90, 90, 0], of="greedy", end=720)
    fleet.pod("greedy-b", [90, 0, 0], of="greedy", start=720)
    # Neither has shown for a day what it does with the cards that it has now.
    fleet.pod("shrunk-a", [90, 90], of="shrunk", end=END - 20)
    fleet.pod("shrunk-b", [3], of="shrunk", start=END - 20)
    fleet.pod("grown-a", [90], of="grown", end=END - 20)
    fleet.pod("grown-b", [90, 0], of="grown", start=END - 20)
    fleet.pod("edge", [lambda minute: 95 if minute % 200 == 0 else 10], used_mib=8320)
    fleet.pod("over", [10.1], used_mib=lambda minute: {"DEV_FB_USED": 4000 + minute})
    fleet.pod("sliced", [9], model=A10G, used_mib=1800)
    scene.node("cut", labels={f"{GPU}.product": H100}, resources={MIG_3G: 2})
    scene.pod("ml/instance", "cut", {MIG_3G: 1})
    labels = {"GPU_I_ID": 1, "GPU_I_PROFILE": "3g.40gb"}
    scene.gpu("cut", 0, "ml/instance", 20, end=END, every=1, labels=labels, fields={"DEV_FB_USED": 12_000})
    result = scene.replay(END)
    items = json.loads((result.folder / "advice.json").read_text())
    return {item["name"]: item for item in items if item["namespace"]}, result.summary.advice.review


def test_each_workload_has_the_first_item_that_holds(advice):
    found = {name: (item["kind"], item["to"], round(item["gpus"], 3)) for name, item in advice[0].items()}
    assert found == {
        "idle": ("reclaim", None, 1),
        "dim": ("reclaim", None, 1),
        "warm": ("scale_to_zero", None, 1),
        "restarted": ("reclaim", None, 1),
        "greedy": ("fewer_gpus", 2, 1),
        "edge": ("smaller_gpu", "1g.10gb", 0.857),
        "over": ("smaller_gpu", "2g.20gb", 0.714),
        "sliced": ("smaller_gpu", "1/7", 0.857),
        "instance": ("smaller_gpu", "1g.20gb", 0.286),
    }
    assert all(
        float(item["per_month"]) == pytest.approx(730 * item["gpus"], abs=0.01) for item in advice[0].values()
    )


def test_memory_that_never_changes_is_said_to_be_reserved(advice):
    items, review = advice
    assert [items[name]["evidence"]["memory_is_reserved"] for name in ("edge", "over")] == [True, False]
    assert "vLLM" in items["edge"]["risk_reason"] and "has not been measured" in items["over"]["risk_reason"]
    assert [lead.name for lead in review.leads if "vLLM" in lead.summary] == ["woke"]


def test_stopping_is_not_low_in_risk_after_hours_without_samples(advice):
    assert [advice[0][name]["risk"] for name in ("idle", "dim")] == ["low", "medium"]


def test_the_minimum_is_lifted_where_it_is_set(advice):
    assert advice[0]["warm"]["change"] == (
        """kubectl -n ml patch scaledobject keeper --type=merge -p '{"spec":{"minReplicaCount":0}}'"""
    )


def test_a_real_api_server_takes_the_commands(advice, cluster):
    cluster.create(objects.kube("v1", "Namespace", "ml"))
    made = {
        name: cluster.create(deployment(f"ml/{name}", 3 if name == "greedy" else 1))
        for name in ("idle", "greedy", "edge")
    }
    for name in made:
        words = shlex.split(advice[0][name]["change"], comments=True)
        subprocess.run([*words, "--kubeconfig", cluster.kubeconfig], check=True, capture_output=True)
    specs = {name: cluster.get(each)["spec"] for name, each in made.items()}
    limits = {
        name: [each["resources"].get("limits") for each in spec["template"]["spec"]["containers"]]
        for name, spec in specs.items()
    }
    assert specs["idle"]["replicas"] == 0
    assert (limits["greedy"], limits["edge"]) == ([{GPU: "2"}, None], [{"nvidia.com/mig-1g.10gb": "1"}, None])


def test_a_stalled_job_needs_no_day(scene):
    scene.node("n1")
    scene.pod("ml/hung", "n1")

    def fields(minute):
        rest = 0.001 if minute >= 5 else 0.5
        return {
            "PROF_PIPE_TENSOR_ACTIVE": rest,
            "PROF_DRAM_ACTIVE": rest,
            "DEV_POWER_USAGE": 90 if minute >= 5 else 300,
        }

    scene.gpu("n1", 0, "ml/hung", 100, end=20, fields=fields)
    (item,) = (each for each in scene.replay(20).summary.advice.items if each.namespace)
    assert (item.kind, item.change, item.risk) == ("stalled", "kubectl -n ml delete pod hung", "high")


@pytest.mark.parametrize(
    ("model", "memory_mib", "smallest"),
    [
        ("a100", 40_960, "1g.5gb"),
        ("a100", 81_920, "1g.10gb"),
        ("nvidia-tesla-a100", 0, "1g.5gb"),
        ("NVIDIA-GB200", 0, "1g.23gb"),
        ("NVIDIA-A30", 24_576, "1g.6gb"),
        ("Tesla-T4", 0, "1/8"),
        ("NVIDIA-RTX-A1000", 8188, "1/8"),
        ("NVIDIA-A800-40GB-Active", 40_960, "1g.5gb"),
    ],
)
def test_a_cards_parts_go_by_its_model_and_memory(model, memory_mib, smallest):
    named = {
        "time_ms": 0,
        "uid": "n1",
        "name": "n1",
        "labels": {},
        "allocatable": {},
        "pools": {GPU: Pool(1, 1)},
    }
    assert parts_of(NodeInfo(**named, gpu_model=model, card_memory_mib=memory_mib), {})[0].name == smallest


def test_an_exemption_that_has_reached_its_cap_holds_no_item_back(scene):
    scene.config |= {"policies": [{"reclaim_after": "7d"}], "max_exemption": "12h"}
    fleet, exempt = Fleet(scene), {"used_mib": 70_000, "annotations": {"fallow/exempt": "a demo"}}
    fleet.pod("past", [0], **exempt)
    fleet.pod("warm", [0], **exempt)
    spec = {"scaleTargetRef": {"name": "warm"}, "minReplicaCount": 1}
    scene.add(objects.kube("keda.sh/v1alpha1", "ScaledObject", "ml/keeper", spec=spec))
    # It has been idle for as long, but its cap counts from its exemption.
    fleet.pod("within-a", [0], of="within", used_mib=70_000, end=END - 600)
    fleet.pod("within-b", [0], of="within", start=END - 600, **exempt)
    items = json.loads((scene.replay(END).folder / "advice.json").read_text())
    kinds = {item["name"]: item["kind"] for item in items if item["namespace"]}
    assert kinds == {"past": "reclaim", "warm": "scale_to_zero"}
