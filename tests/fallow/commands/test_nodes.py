"""`fallow nodes`, on a real API server and on recordings."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from common.errors import FallowError
from fallow.cli import app
from fallow.options import parse_selector
from schemas.records.scheduling import selects
from tests.connectors.kubernetes.dra import objects as dra
from tests.support import stacks
from tests.support.command import fallow, write_config
from tests.support.objects import GPU, node, pod
from tests.support.scene import at

A100, STRATEGY = "NVIDIA-A100-SXM4-40GB", "nvidia.com/mig.strategy"
MIG = {f"nvidia.com/mig-{profile}": 1 for profile in ("1g.5gb", "2g.10gb", "3g.20gb")}


def gfd(product=A100, **more):
    return {f"{GPU}.{key.replace('_', '-')}": text for key, text in ({"product": product} | more).items()}


def fleet():
    finished = pod("default/finished", "plain") | {"status": {"phase": "Succeeded"}}
    down = node("down", 2)
    down["status"]["conditions"][0]["status"] = "False"
    return [
        node("cpu", labels=dra.UNLABELLED, resources={"cpu": 8}),
        node("plain", 4, labels=gfd("Tesla-P4") | {STRATEGY: "mixed"}),
        node("mixed", labels=gfd(replicas="0") | {STRATEGY: "mixed"}, resources=MIG),
        node("single", 7, labels=gfd(f"{A100}-MIG-1g.5gb") | {STRATEGY: "single"}),
        node("sliced", 2, labels=gfd("Tesla-T4-SHARED", replicas="4"), resources={GPU: 8}),
        node("mps", labels=gfd("L4", replicas="2", sharing_strategy="mps"), resources={f"{GPU}.shared": 2}),
        node("cordoned", 2, spec={"unschedulable": True}),
        down,
        pod("default/three", "plain", {GPU: 3}),
        finished,
        pod("default/waiting", ""),
        pod("default/instance", "mixed", {"nvidia.com/mig-2g.10gb": 1}),
        pod("default/instances", "single", {GPU: 2}),
        pod("default/replicas", "sliced", {GPU: 3}),
        pod("default/stays", "cordoned"),
    ]


# Status, product, MIG strategy and instances, sharing and replicas; then cards: all, held, free, unavailable.
EXPECTED = {
    "cordoned": ("Ready,SchedulingDisabled", "NVIDIA-A10G", None, {}, [], 1, 2, 1, 0, 1),
    "down": ("NotReady", "NVIDIA-A10G", None, {}, [], 1, 2, 0, 0, 2),
    "mixed": (
        "Ready",
        A100,
        "mixed",
        {"1g.5gb": 1, "2g.10gb": 1, "3g.20gb": 1},
        [],
        1,
        1,
        2 / 7,
        4 / 7,
        1 / 7,
    ),
    "mps": ("Ready", "L4", None, {}, ["mps"], 2, 1, 0, 1, 0),
    "n1": ("Ready", A100, None, {"3g.20gb": 2}, ["dra"], 1, 3, 10 / 7, 10 / 7, 1 / 7),
    "plain": ("Ready", "Tesla-P4", "mixed", {}, [], 1, 4, 3, 1, 0),
    "single": ("Ready", A100, "single", {"1g.5gb": 7}, [], 1, 1, 2 / 7, 5 / 7, 0),
    "sliced": ("Ready", "Tesla-T4", None, {}, ["time-slicing"], 4, 2, 0.75, 1.25, 0),
}
KEYS = ["status", "product", "mig_strategy", "mig_instances", "sharing", "replicas", "gpus"]
KEYS += ["held_gpus", "free_gpus", "unavailable_gpus"]
DRA_HELD = ["gpu-0", dra.mig_name(2, "3g.20gb", 0)]


def dra_slice():
    return dra.resource_slice(
        dra.card(0), dra.card(1), dra.instance(2, "3g.20gb", 0), dra.instance(2, "3g.20gb", 4)
    )


def nodes(*arguments):
    return CliRunner().invoke(app, ["nodes", *map(str, arguments)], catch_exceptions=False)


def rows(*arguments):
    answer = json.loads(nodes(*arguments, "-o", "json").stdout)
    assert answer["notes"] == []
    return {row["name"]: row for row in answer["nodes"]}


def figures(found):
    return {name: tuple(row[key] for key in KEYS) for name, row in found.items()}


@pytest.fixture
def recording(scene):
    for obj in (*fleet(), dra.bare_node(), dra_slice()):
        scene.add(obj)
    sharers = [scene.add(dra.claimant(f"default/{name}", "shared")) for name in "ab"]
    scene.add(dra.claim("default/shared", DRA_HELD, sharers))
    scene.pod("default/brief", "plain", start=10, end=20)
    scene.node("late", start=5, end=25)
    scene.node("cpu-2", labels=dra.UNLABELLED, resources={}, start=30)
    scene.write()
    return scene.recording


def test_a_live_cluster_with_only_the_right_to_list(cluster, tmp_path):
    for obj in (*fleet(), dra.bare_node(), dra_slice()):
        cluster.create(obj)
    sharers = [cluster.create(dra.claimant(f"default/{name}", "shared")) for name in "ab"]
    claim = cluster.create(dra.claim("default/shared", requests=[dra.request(count=2)]))
    cluster.patch(claim, {"status": dra.allocation(DRA_HELD, sharers)}, "status")
    config = write_config(tmp_path, kubernetes={"kubeconfig": cluster.kubeconfig_for("fallow")})
    with pytest.raises(FallowError, match=r"HTTP 403.*fallow doctor"):
        nodes("-c", config)

    kinds = ["nodes", "pods", "resourceslices", "resourceclaims", "resourceclaimtemplates"]
    cluster.grant("fallow", [{"apiGroups": ["", "resource.k8s.io"], "resources": kinds, "verbs": ["list"]}])
    assert figures(rows("-c", config)) == EXPECTED


def test_the_end_of_a_recording(recording):
    found = rows(recording)
    assert figures(found) == EXPECTED
    assert {name: units["held"] for name, units in found["mixed"]["resources"].items()} == dict.fromkeys(
        MIG, 0
    ) | {"nvidia.com/mig-2g.10gb": 1}
    assert found["single"]["resources"] == {GPU: {"allocatable": 7, "held": 2}}
    assert found["sliced"]["resources"] == {GPU: {"allocatable": 8, "held": 3}}
    assert (found["n1"]["pods"], found["n1"]["resources"][dra.CARD]) == (2, {"allocatable": 2, "held": 1})


def test_an_instant_of_a_recording(recording):
    found = rows(recording, "--at", at(15))
    assert (found["plain"]["held_gpus"], found["plain"]["free_gpus"], found["late"]["gpus"]) == (4, 0, 1)


def test_the_table_has_a_line_for_each_node_and_a_total(recording):
    done = fallow(
        "nodes", recording, "-l", f"{STRATEGY} in (mixed,single)", "-l", "kubernetes.io/hostname!=plain"
    )
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (0, "")
    assert lines[-4:] == [
        f"mixed Ready {A100} mixed: 1x1g.5gb, 1x2g.10gb, 1x3g.20gb 1 0.29 0.57 0.14",
        f"single Ready {A100} single: 7x1g.5gb 1 0.29 0.71 0",
        "",
        "2 GPUs on 2 nodes: 0.57 held, 1.29 free, 0.14 unavailable.",
    ]


def test_no_match_is_an_empty_list(recording):
    assert rows(recording, "-l", "zone=none") == {}
    assert nodes(recording, "-l", "zone=none").stdout == "No GPU node matches the selector.\n"


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        *((text, True) for text in ("a", "!c", "a=1", "a==1, b != y", "c!=1", "b in (x, y),a>0", "a<2", "")),
        *((text, False) for text in ("c", "!a", "a=", "a=1,b=y", "b notin (x)", "a>1", "b>0")),
    ],
)
def test_selectors_are_kubectls(text, matches):
    assert selects(parse_selector(text), {"a": "1", "b": "x"}) == matches


@pytest.mark.parametrize("text", ["a in (x", "a=b=c", "=x", "a,,b", "a>x"])
def test_a_bad_selector_is_refused(text, tmp_path):
    done = nodes(tmp_path, "-l", text)
    assert done.exit_code == 2
    assert "is not LABEL" in done.stderr


def test_real_captures_of_mig_and_dra(scene, test_data):
    captures = test_data / "dcgm"
    scene.add(yaml.safe_load((captures / "runai-a100-mig-node.yaml").read_text()))
    labels = json.loads((captures / "cncf-vks-node-labels.json").read_text())
    for each in yaml.safe_load((captures / "cncf-vks-dra-resourceslices.yaml").read_text())["items"]:
        scene.add(node(each["spec"]["nodeName"], labels=labels, resources={}))
        scene.add(each)
    scene.node("cpu", labels=dra.UNLABELLED, resources={}, start=5)
    scene.write()
    assert sorted(figures(rows(scene.recording)).values()) == [
        *[("Ready", "GRID-A100-10C", "single", {}, ["dra"], 1, 1, 0, 1, 0)] * 2,
        ("Ready", A100, "mixed", {"1g.5gb": 3, "2g.10gb": 1}, [], 1, 1, 0, 5 / 7, 2 / 7),
    ]


def test_fractions_and_counts_that_only_the_exporter_gives(scene):
    scene.add(stacks.layered_node("hami", 2))
    scene.add(stacks.layered_pod("ml/quarter", "hami", [1], 10_000))
    scene.node("kai")
    scene.add(stacks.reservation("kai", 0)[1])
    scene.add(stacks.sharer("ml/half", "kai", [0], {"gpu-fraction": "0.5"}))
    for name in "sliced", "silent":
        scene.node(name, labels=stacks.UNDISCOVERED, resources={GPU: 4})
    scene.gpu("sliced", 0, None, 0, end=3)
    scene.write()
    answer = json.loads(nodes(scene.recording, "-o", "json").stdout)
    assert {row["name"]: (row["sharing"], row["gpus"], row["held_gpus"]) for row in answer["nodes"]} == {
        "hami": (["HAMi"], 2, 0.25),
        "kai": (["KAI or Run:ai"], 1, 0.5),
        "silent": ([], 4, 0),
        "sliced": (["time-slicing"], 1, 0),
    }
    assert [note.partition(": ")[2] for note in answer["notes"]] == ["4 cards on silent."]
