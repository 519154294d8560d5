"""Fractions of a card under HAMi, Volcano vGPU, KAI and Run:ai."""

import pytest
import yaml

from tests.support import objects
from tests.support.objects import GPU
from tests.support.stacks import UNDISCOVERED, instance, layered_node, layered_pod, reservation, sharer, uuid

HALF = {"gpu-fraction": "0.5"}


@pytest.mark.parametrize("form", ["json", "seven", "nine", "volcano"])
def test_a_fraction_is_the_larger_of_memory_and_cores_on_each_of_its_cards(scene, form):
    scene.add(layered_node("n1", 2, form, labels=UNDISCOVERED))
    scene.add(layered_pod("ml/memory", "n1", [0], 20_000, 10, volcano=form == "volcano"))
    scene.add(layered_pod("ml/cores", "n1", [0, 1], 4_000, 25, volcano=form == "volcano"))
    scene.gpu("n1", 0, None, 80, end=4)
    scene.gpu("n1", 1, "ml/memory", 0, end=4)  # the kubelet's choice of card is not the layer's
    result = scene.replay(4)
    assert result.minutes(pod="memory") == {"busy": 2}
    assert result.minutes(pod="cores") == {"busy": 1, "idle": 1}
    assert result.minutes(pod="") == {"free": 4}
    assert {row["gpu_model"] for row in result.rows} == {"NVIDIA-A10G"}


def test_fractions_that_would_pass_one_are_scaled_down(scene):
    scene.add(layered_node("n1", 1))
    for name, memory_mib, cores in ("a", 30_000, 0), ("b", 4_000, 75), ("c", 4_000, 0):
        scene.add(layered_pod(f"ml/{name}", "n1", [0], memory_mib, cores))
    scene.gpu("n1", 0, None, 0, end=16)
    result = scene.replay(16)
    assert [result.minutes(pod=name) for name in ("a", "b", "c", "")] == [
        {"idle": 7.5},
        {"idle": 7.5},
        {"idle": 1},
        {},
    ]
    assert [each["gpus"] for each in result.told("idle")] == [0.46875, 0.46875, 0.0625]


def test_an_oversubscribed_card_is_shared_by_its_registered_size(scene):
    scene.add(layered_node("n1", 1, scaling=3))
    scene.add(layered_pod("ml/big", "n1", [0], 60_000, 100))
    assert scene.replay(4).minutes() == {"unmeasured": 2, "free": 2}


def test_containers_add_up_but_an_init_container_holds_nothing_more(scene):
    scene.add(layered_node("n1", 1))
    pod = layered_pod("ml/two", "n1", [0], 10_000)
    pod["spec"]["containers"] *= 2
    pod["spec"]["initContainers"] = [objects.container({GPU: 1}, "warm")]
    said = "".join(f"{uuid('n1', 0)},NVIDIA,{memory},0:;" for memory in (40_000, 10_000, 10_000))
    pod["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] = said
    scene.add(pod)
    assert scene.replay(4).minutes(pod="two") == {"unmeasured": 2}


def given(pod, *cards):
    """A segment for each container, with a quarter of that card. A text stands as it is."""
    segments = (each if isinstance(each, str) else f"{uuid('n1', each)},NVIDIA,10000,0:" for each in cards)
    pod["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] = ";".join(segments) + ";"


@pytest.mark.parametrize(
    ("init", "phase", "segments"),
    [
        ({GPU: 1}, "Pending", [1, 0, ""]),  # the init container still runs
        ({"cpu": 1}, "Running", [1, 0, ""]),  # before v2.9, with a segment too many
        ({"cpu": 1}, "Running", [0, ",,0,0:", 1, ",,0,0:"]),
    ],
)
def test_no_card_on_which_a_container_may_work_is_left_out(scene, init, phase, segments):
    scene.add(layered_node("n1", 2))
    pod = layered_pod("ml/two", "n1", [0], 10_000)
    pod["spec"]["containers"] *= 2
    pod["spec"]["initContainers"], pod["status"]["phase"] = [objects.container(init, "warm")], phase
    given(pod, *segments)
    scene.add(pod)
    for card in range(2):
        scene.gpu("n1", card, None, 90 * card, end=4)
    assert scene.replay(4).minutes(pod="two") == {"busy": 1, "idle": 1}


def test_memory_alone_gets_a_pod_a_card(scene):
    scene.add(layered_node("n1", 1, "volcano"))
    pod = layered_pod("ml/small", "n1", [0], 10_000, volcano=True)
    pod["spec"]["containers"] = [objects.container({"volcano.sh/vgpu-memory": 10_000})]
    scene.add(pod)
    scene.gpu("n1", 0, None, 90, end=4)
    assert scene.replay(4).minutes() == {"busy": 1, "free": 3}


@pytest.mark.parametrize("form", ["json", "seven", "nine", "volcano"])
def test_a_card_that_its_register_calls_unhealthy_is_unavailable(scene, form):
    node = layered_node("n1", 2, form)
    ((key, text),) = node["metadata"]["annotations"].items()
    node["metadata"]["annotations"][key] = text.replace(', "health": true', "", 1).replace(
        ",true", ",false", 1
    )
    scene.add(node)
    assert (result := scene.replay(2)).minutes() == {"free": 2, "unavailable": 2}
    assert "marked unhealthy" in " ".join(result.summary.notes)


def test_a_pod_of_which_the_layer_has_no_record_is_not_joined_by_a_label(scene):
    scene.add(layered_node("n1", 1))
    scene.pod("ml/lost", "n1", {GPU: 1, "nvidia.com/gpumem-percentage": 50})
    scene.gpu("n1", 0, "ml/lost", 0, end=12)
    result = scene.replay(12)
    assert (result.minutes(pod="lost"), result.story()) == ({"unmeasured": 6}, [])


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_register_that_outlives_its_layer_is_ignored(scene, replicas):
    node = layered_node("n1", 2, labels={f"{GPU}.replicas": str(replicas)})
    node["status"]["capacity"] = node["status"]["allocatable"] = {GPU: str(2 * replicas)}
    scene.add(node)
    scene.pod("ml/train", "n1")
    scene.gpu("n1", 0, "ml/train", 90, end=2)
    assert scene.replay(2).minutes() == {"busy": 2 / replicas, "free": 4 - 2 / replicas}


def test_a_register_that_cannot_be_read_is_named(scene):
    node = layered_node("n1", 1)
    node["metadata"]["annotations"]["hami.io/node-nvidia-register"] = "GPU-1,ten:"
    scene.add(node)
    assert "hami.io/node-nvidia-register on n1" in " ".join(scene.replay(2).summary.notes)


def test_a_fraction_of_a_card_under_mig_is_quiet_only_if_every_instance_is(scene):
    scene.add(layered_node("n1", 1))
    pod = layered_pod("ml/small", "n1", [0], 20_000)
    pod["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] = (
        f"{uuid('n1', 0)}[1-0],NVIDIA,20000,0:;"
    )
    scene.add(pod)
    instance(scene, "n1", 0, 1, "3g.20gb", "ml/small", 0, end=2)
    instance(scene, "n1", 0, 2, "3g.20gb", None, 60, end=2)
    assert scene.replay(2).minutes(pod="small") == {"busy": 1}


def test_sharers_pay_and_their_reservation_is_never_a_finding(scene):
    scene.config["policies"] = [{"reclaim_after": "10m", "evict_bare_pods": True}]
    scene.node("n1", 2, labels={f"{GPU}.memory": "40000"})
    scene.add(sharer("a/half", "n1", [0], HALF))
    scene.add(sharer("b/both", "n1", [0, 1], {"gpu-memory": "10000", "gpu-fraction-num-devices": "2"}))
    for card, percent in enumerate((0, 90)):
        name, pod = reservation("n1", card)
        scene.add(pod)
        scene.gpu("n1", card, name, percent, end=12)
    result = scene.replay(12)
    assert result.minutes(pod="half") == {"idle": 6}
    assert result.minutes(pod="both") == {"idle": 3, "busy": 3}
    assert result.minutes(pod="") == {"free": 12}
    assert result.story() == [(10, "half", "opened idle"), (10, "both", "opened underused")]
    assert [each["pod"] for each in result.told("action.planned")] == ["half"]


def test_a_sharer_is_unmeasured_until_its_reservation_names_the_card(scene):
    scene.node("n1")
    name, pod = reservation("n1", 0)
    said, pod["metadata"]["annotations"] = pod["metadata"]["annotations"], {}
    scene.add(pod)
    scene.add(sharer("a/half", "n1", [0], HALF))
    scene.gpu("n1", 0, name, 0, end=4)
    assert scene.replay(4).minutes(pod="half") == {"unmeasured": 2}
    pod["metadata"]["annotations"] = said
    scene.see(2, "MODIFIED", pod)
    scene.see(3, "DELETED", pod)
    assert scene.replay(4).minutes(pod="half") == {"idle": 2}


def test_a_reservation_in_any_namespace_is_known_before_it_names_the_card(scene):
    scene.node("n1")
    scene.pod("ops/gpu-reservation-0123456789abcdef", "n1", labels={"runai-gpu-group": "n1-0"})
    assert scene.replay(2).minutes() == {"free": 2}


def test_every_sharer_is_a_job_of_its_own_size(scene):
    scene.node("n1")
    scene.add(reservation("n1", 0)[1])
    scene.add(sharer("a/first", "n1", [0], HALF), 1, 7)
    scene.add(sharer("a/second", "n1", [0], {"gpu-fraction": "0.25"}), 2, 14)
    ended = [each for each in scene.replay(15).told("job") if "gpu_hours" in each]
    assert [(each["shape"], each["gpu_hours"]) for each in ended] == [
        ("1 x 0.5 GPUs", 0.05),
        ("1 x 0.25 GPUs", 0.05),
    ]


def pending(name, resources):
    pod = objects.pod(name, "", resources)
    pod["status"] = {
        "phase": "Pending",
        "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}],
    }
    return pod


def test_a_shared_card_is_freed_only_by_all_its_sharers(scene):
    scene.node("n1", 2)
    scene.node("n2", 1)
    name, pod = reservation("n1", 0)
    scene.add(pod)
    scene.add(sharer("a/first", "n1", [0], HALF), end=2)
    scene.add(sharer("a/second", "n1", [0], HALF), start=1)
    scene.add(sharer("b/third", "n1", [0], HALF), start=2)
    scene.gpu("n1", 0, name, 0, end=14)
    scene.add(pending("ml/wide", {GPU: 2}))
    told = scene.replay(14).told("stranded")
    assert {each["free_gpus"] for each in told} == {2}
    assert sorted((each["pod"], each["gpus"]) for each in told[-1]["unblock"]) == [
        ("second", 0.5),
        ("third", 0.5),
    ]


def test_nothing_is_stranded_where_a_layer_decides_the_fit(scene):
    scene.add(layered_node("n1", 1))
    scene.add(layered_node("n2", 1))
    scene.node("n3")
    scene.add(pending("ml/share", {GPU: 1, "nvidia.com/gpumem": 50_000}))
    scene.add(pending("ml/wide", {GPU: 12}))
    result = scene.replay(3)
    assert (result.told("stranded"), result.minutes()) == ([], {"free": 9})


def test_run_ai_as_captured(scene, test_data):
    """The pods are of one cluster and the node of another, so the pods are put on that node."""
    node, share, holder = (
        yaml.safe_load((test_data / "stacks" / f"runai-{name}.yaml").read_text())
        for name in ("t4-fraction-node", "2.17-fraction-pod", "2.17-reservation-pod")
    )
    name = share["spec"]["nodeName"] = holder["spec"]["nodeName"] = node["metadata"]["name"]
    (scene.recording / "cluster.yaml").write_text(yaml.safe_dump_all([node, share, holder]))
    card = {"UUID": holder["metadata"]["annotations"]["run.ai/reserve_for_gpu_index"]}
    scene.gpu(name, 0, f"runai-reservation/{holder['metadata']['name']}", 0, end=12, labels=card)
    scene.gpu(name, 1, None, 90, end=12)
    result = scene.replay(12)
    assert result.minutes() == {"idle": 6, "free": 18}
    assert result.story() == [(10, "frac-1-0-0", "opened idle")]
