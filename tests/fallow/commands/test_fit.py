"""`fallow fit` on recordings. tests/test_live.py asks a live cluster."""

import json

import pytest

from tests.support.command import fallow
from tests.support.objects import GPU, kube, node, pod
from tests.support.queues import RACK
from tests.support.scene import at

GANG = ["--pods", 2, "--gpus", 4, "--within", RACK]


@pytest.fixture
def recording(scene):
    taint = {"key": GPU, "effect": "NoSchedule"}
    for name, rack in (("n1", "a"), ("n2", "a"), ("n3", "b")):
        scene.node(
            name, 4, labels={RACK: rack}, resources={GPU: 4, "memory": "64Gi"}, spec={"taints": [taint]}
        )
    scene.pod("lab/notebook", "n1", start=10)
    scene.gpu("n1", 0, "lab/notebook", 0, start=10, end=40)
    scene.write()
    return scene.recording


def fit(folder, *arguments):
    done = fallow("fit", folder, *arguments, "-o", "json", cwd=folder.parent)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_says_where_a_job_fits_and_later_what_would_unblock_it(recording):
    early = fit(recording, *GANG, "--at", at(9.5))
    assert (early["fits"], early["placement"]["domain"]) == (True, {RACK: "a"})
    assert early["placement"]["fabric"]["status"] == "untested"
    assert fit(recording, *GANG, "--at", at(10))["unblock"] == []

    late = fit(recording, *GANG)
    assert (late["verdict"], late["level"], late["unblock"][0]["pod"]) == ("stranded", RACK, "notebook")
    assert [(each["labels"][RACK], each["free_gpus"]) for each in late["domains"]] == [("a", 7), ("b", 4)]
    assert (
        "releasing idle lab/notebook would make room"
        in fallow("fit", recording, *GANG, cwd=recording.parent).stdout
    )


def test_requests_and_selectors_count(recording):
    assert fit(recording, "--gpus", 1, "--request", "memory=65Gi")["cause"] == "memory"
    assert fit(recording, "--gpus", 4, "--pods", 2, "-l", f"{RACK}=b")["verdict"] == "shortage"


def test_the_output_of_kubectl_get_is_enough(tmp_path):
    old = node("n1", 8, spec={"taints": [{"key": "team", "value": "red", "effect": "NoSchedule"}]})
    old["metadata"]["creationTimestamp"] = "2021-01-01T00:00:00Z"
    new = pod("lab/a", "n1", {GPU: 3})
    new["metadata"]["creationTimestamp"] = at(0)
    (folder := tmp_path / "now").mkdir()
    (folder / "all.json").write_text(json.dumps({"kind": "List", "items": [old, new]}))
    assert fit(folder, "--gpus", 6)["free_gpus"] == 0
    answer = fit(folder, "--gpus", 6, "--tolerate", "team=red")
    assert (answer["free_gpus"], answer["notes"]) == (
        5,
        ["The recording has no GPU samples, so no pod is known to be idle."],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--within", "rack"], f"no node has the label rack. Did you mean {RACK}?"),
        (["--request", "memory=64GB"], "memory must be a quantity"),
        (["--request", "memory"], "NAME=AMOUNT"),
        (["--resource", "cpu"], "must be a GPU resource"),
        (["--at", at(-60)], "there is no Node as of"),
    ],
)
def test_a_mistake_is_named(recording, arguments, message):
    done = fallow("fit", recording, "--gpus", 1, *arguments, cwd=recording.parent)
    assert done.returncode != 0
    assert message in done.stderr


def test_with_no_idle_pod_it_names_moves_or_ends_or_says_never(scene):
    owner = scene.add(kube("apps/v1", "ReplicaSet", "lab/web"))
    for name in ("n1", "n2"):
        scene.node(name, 4)
        scene.pod(f"lab/on-{name}", name, {GPU: 2}, owner=owner if name == "n1" else None)
    scene.write()
    printed = fallow("fit", scene.recording, "--gpus", 4, cwd=scene.folder).stdout
    assert "but moving lab/on-n1 to n2 would" in printed and "Pods to move" in printed
    ends = fit(scene.recording, "--gpus", 4, "--pods", 2)
    assert (ends["moves"], [each["pod"] for each in ends["awaits"]]) == ([], ["on-n1", "on-n2"])
    assert fit(scene.recording, "--gpus", 5)["never_fits"]
