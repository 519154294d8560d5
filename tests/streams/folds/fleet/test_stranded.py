"""Stranded jobs from a recording to their events and the ledger."""

from decimal import Decimal

import pytest

from connectors.fabric.store import add_tests
from schemas.records.scheduling import FabricTest
from tests.connectors.kubernetes.dra import objects as dra
from tests.support.objects import GPU, kube
from tests.support.queues import RACK, admitted, pod_set, queues, waiting_pod, workload
from tests.support.scene import at


def half_full(scene, *names, percent=90, **pod):
    """Nodes of eight cards, each with a pod on four."""
    for name in names:
        scene.node(name, 8)
        scene.pod(f"lab/on-{name}", name, {GPU: 4}, **pod)
        for index in range(4):
            scene.gpu(name, index, f"lab/on-{name}", percent, end=90, every=1)


def story(result):
    return [(job["minute"], job["type"], job.get("reason")) for job in result.told("stranded.")]


def plans(result):
    return [[step["pod"] for step in job["unblock"]] for job in result.told("stranded.")]


def test_stranded_time_starts_with_the_job_and_is_booked_hour_by_hour(scene):
    half_full(scene, "n1", "n2")
    scene.add(waiting_pod("lab/wide", {GPU: 8}, labels={"team": "red"}), start=50.25, end=70)
    result = scene.replay(end=90)
    assert story(result) == [(51, "opened", None), (71, "closed", "gone")]
    opened = result.told("stranded.")[0]
    assert (opened["since"], opened["cost_per_hour"], opened["team"]) == (at(50.25), "8", "red")
    assert result.minutes(node="n1", period_start=at(0)) == {"busy": 240, "free": 201, "stranded": 39}
    assert result.minutes(node="n2", period_start=at(60)) == {"busy": 120, "free": 80, "stranded": 40}
    assert result.cost() == 24


def test_each_card_is_stranded_once_in_name_order_and_no_more_than_jobs_ask_for(scene):
    half_full(scene, "n3", "n1", "n2")
    scene.add(waiting_pod("lab/a", {GPU: 5}))
    scene.add(waiting_pod("lab/b", {GPU: 5}), start=10)
    scene.add(waiting_pod("lab/c", {GPU: 5}), start=20)
    result = scene.replay(end=30)
    stranded = [result.minutes(node=name)["stranded"] for name in ("n1", "n2", "n3")]
    assert stranded == [4 * 30, 1 * 10 + 4 * 20, 2 * 10 + 4 * 10]
    assert [job["cost_per_hour"] for job in result.told("stranded.")] == ["5"] * 3


@pytest.mark.parametrize("picky", ["lab/a", "lab/z"])
def test_the_total_does_not_depend_on_the_jobs_names(scene, picky):
    for index in range(4):
        scene.node(f"n{index}", 4, labels={"pool": "ab"[index // 2]})
    scene.add(waiting_pod("lab/m", {GPU: 8}))
    scene.add(waiting_pod(picky, {GPU: 8}, spec={"nodeSelector": {"pool": "a"}}))
    assert scene.replay(end=10).minutes() == {"stranded": 160}


def test_a_price_that_changes_while_cards_are_stranded_applies_from_then(scene):
    scene.config["prices"].insert(0, {"match": {"dear": "yes"}, "gpu_hour": 3})
    first = scene.node("n1", 4)
    scene.node("n2", 4)
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    first["metadata"]["labels"]["dear"] = "yes"
    scene.see(30, "MODIFIED", first)
    result = scene.replay(end=45.5)
    assert [job["cost_per_hour"] for job in result.told("stranded.")] == ["8", "16"]
    assert result.minutes() == {"stranded": 8 * 45.5}
    assert result.cost(node="n1") == Decimal("5.1")


def test_an_unpriced_node_makes_the_cost_unknown(scene):
    scene.config["prices"] = [{"match": {"kubernetes.io/hostname": "n1"}, "gpu_hour": 1}]
    half_full(scene, "n1", "n2")
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    assert scene.replay(end=2).told("stranded.")[0]["cost_per_hour"] is None


def test_only_the_slices_that_the_job_asks_for_are_stranded_by_mig(scene):
    scene.node("n1", labels={f"{GPU}.replicas": "0"}, resources={"nvidia.com/mig-2g.10gb": 3})
    scene.add(waiting_pod("lab/a", {"nvidia.com/mig-3g.20gb": 1}))
    assert scene.replay(end=7).minutes() == {"stranded": 3, "free": 3, "unavailable": 1}


def test_time_sliced_replicas_are_stranded_as_their_share_of_a_card(scene):
    scene.node("n1", labels={f"{GPU}.replicas": "4"}, resources={GPU: 4})
    scene.add(waiting_pod("lab/a", {GPU: 1, "cpu": 1}))
    assert scene.replay(end=8).minutes() == {"stranded": 2, "free": 6}


def test_dra_cards_are_stranded_for_a_pod_whose_template_comes_after_it(scene):
    for name in ("n1", "n2"):
        scene.add(dra.bare_node(name))
        offer = dra.resource_slice(dra.card(0, uuid=f"GPU-{name}"), name=f"{name}-gpus")
        offer["spec"] |= {"nodeName": name, "pool": offer["spec"]["pool"] | {"name": name}}
        scene.add(offer)
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "two"}]}
    scene.add(waiting_pod("lab/wide", {}, spec=claims))
    scene.add(dra.template("lab/two", dra.request(count=2)), start=0.1)
    result = scene.replay(end=10)
    (job,) = result.told("stranded.")
    assert (job["resource"], job["free_gpus"], job["largest_fit_gpus"]) == (dra.CARD, 2, 1)
    assert result.minutes() == {"stranded": 20}


def test_a_standing_shape_raises_events_and_books_nothing(scene):
    scene.config["shapes"] = [{"name": "whole-node", "gpus": 8}]
    half_full(scene, "n1")
    half_full(scene, "n2", end=20)
    result = scene.replay(end=30)
    assert story(result) == [(1, "opened", None), (21, "closed", "fits")]
    assert {(job["kind"], job["name"]) for job in result.told("stranded.")} == {("shape", "whole-node")}
    assert "stranded" not in result.minutes()


def test_a_pod_is_in_the_plan_only_while_it_is_idle(scene):
    half_full(scene, "n1")
    half_full(scene, "n2", percent=lambda minute: 0 if minute < 20 else 80)
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    result = scene.replay(end=30)
    assert story(result) == [(1, "opened", None), (10, "updated", None), (21, "updated", None)]
    assert plans(result) == [[], ["on-n2"], []]


@pytest.mark.parametrize("kind", ["standby", "underused", "unmeasured", "daemon"])
def test_no_other_pod_is_ever_in_a_plan(scene, kind):
    daemons = scene.add(kube("apps/v1", "DaemonSet", "lab/agent"))
    half_full(scene, "n1")
    half_full(
        scene,
        "n2",
        percent={"underused": lambda minute: 20 * (minute % 8 == 0), "unmeasured": None}.get(kind, 0),
        annotations={"fallow/exempt": "kept warm"} if kind == "standby" else {},
        owner=daemons if kind == "daemon" else None,
    )
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    assert plans(scene.replay(end=30)) == [[]]


def test_the_event_says_how_the_stranding_ended(scene):
    half_full(scene, "n1", "n2")
    wide = scene.add(waiting_pod("lab/wide", {GPU: 8}))
    scene.pod("lab/small", "n1", start=5, end=10)
    scene.add(kube("karpenter.sh/v1", "NodeClaim", "new", status={"allocatable": {GPU: 8}}), start=15, end=20)
    scene.node("n3", 8, start=25)
    scene.see(
        25.5, "MODIFIED", wide | {"spec": wide["spec"] | {"nodeName": "n3"}, "status": {"phase": "Running"}}
    )
    result = scene.replay(end=30)
    assert [reason for _, _, reason in story(result)] == [None, "shortage", None, "launching", None, "placed"]
    assert result.minutes()["stranded"] == 8 * 15


@pytest.mark.parametrize(
    ("reason", "message", "excused"),
    [
        ("TriggeredScaleUp", "pod triggered scale-up: [{gpu 2->3 (max: 9)}]", True),
        ("Nominated", "Pod should schedule on: nodeclaim/gpu-x", True),
        ("Nominated", "Pod should schedule on: nodeclaim/gpu-x, node/n1", False),
        ("NotTriggerScaleUp", "pod didn't trigger scale-up", False),
    ],
)
def test_an_autoscalers_promise_counts_for_ten_minutes(scene, reason, message, excused):
    half_full(scene, "n1", "n2")
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    about = {"kind": "Pod", "namespace": "lab", "name": "wide"}
    scene.add(
        kube("v1", "Event", "lab/wide.1", reason=reason, message=message, involvedObject=about), start=0.5
    )
    assert story(scene.replay(end=30)) == [(11 if excused else 1, "opened", None)]


def test_the_placement_after_the_plan_shows_its_fabric_test(scene, tmp_path):
    scene.config["fabric_file"] = str(tmp_path / "fabric.json")
    add_tests(
        tmp_path / "fabric.json", [FabricTest(("n1", "n2"), "all_reduce", 8, 310.5, 2**30, "rack-a.txt")]
    )
    for name, rack in (("n1", "a"), ("n2", "a"), ("n3", "b")):
        scene.node(name, 4, labels={RACK: rack})
    scene.pod("lab/idle", "n1")
    scene.gpu("n1", 0, "lab/idle", 0)
    for each in queues():
        scene.add(each)
    gang = scene.add(workload("lab/gang", pod_set(2, {GPU: 4}, required=RACK)))
    scene.see(20, "MODIFIED", gang | {"status": admitted({"n1": 1, "n2": 1}, at(20))})
    _, planned, closed = scene.replay(end=30).told("stranded.")
    placement = planned["placement"]
    assert (placement["domain"], placement["fabric"]["bus_gb_per_second"]) == ({RACK: "a"}, 310.5)
    assert closed["reason"] == "placed"


def test_an_object_that_cannot_be_read_is_a_dead_letter_and_costs_no_other(scene):
    half_full(scene, "n1", "n2")
    scene.add(workload("lab/odd", pod_set(1, {"memory": "lots"})))
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    result = scene.replay(end=2)
    assert "odd: memory must be a quantity" in result.dead_letters[0]["reason"]
    assert story(result) == [(1, "opened", None)]


def test_changed_figures_are_told_at_most_every_15_minutes_and_a_changed_plan_at_once(scene):
    for name in ("n1", "n2", "n3"):
        scene.node(name, 8)
        scene.pod(f"lab/on-{name}", name, {GPU: 4})
    for minute in (2, 4, 17):
        scene.pod(f"lab/small-{minute}", "n3", start=minute)
    for index in range(4):
        scene.gpu("n1", index, "lab/on-n1", 0, start=25, end=90, every=1)
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    told = [
        (job["minute"], job["free_gpus"], len(job["unblock"])) for job in scene.replay().told("stranded.")
    ]
    assert told == [(1, 12, 0), (16, 10, 0), (31, 9, 0), (35, 9, 1)]


def test_a_shapes_figures_are_told_though_nothing_else_happens_and_not_if_they_change_back(scene):
    scene.config["shapes"] = [{"name": "wide", "pods": 1, "gpus": 8}]
    for name in ("n1", "n2", "n3"):
        scene.node(name, 4)
    scene.pod("lab/stays", "n1", start=2)
    scene.pod("lab/brief", "n1", start=18, end=20)
    assert [(job["minute"], job["free_gpus"]) for job in scene.replay().told("stranded.")] == [
        (1, 12),
        (16, 11),
    ]


def test_moves_stand_while_they_work_and_are_in_the_report(scene):
    owner = scene.add(kube("apps/v1", "ReplicaSet", "lab/web"))
    for name, gpus in ("n1", 2), ("n2", 3), ("n3", 2):
        scene.node(name, 8)
        scene.pod(f"lab/on-{name}", name, {GPU: gpus}, owner=owner if name == "n1" else None)
    scene.pod("lab/tighter", "n3", {GPU: 4}, start=3)  # which would now be the better fit
    scene.pod("lab/in-the-way", "n2", {GPU: 4}, start=6)
    scene.add(waiting_pod("lab/wide", {GPU: 8}))
    result = scene.replay(end=10)
    told = [(job["minute"], [move["to_node"] for move in job["moves"]]) for job in result.told("stranded.")]
    assert told == [(1, ["n2"]), (7, ["n3"])]
    assert "Moving lab/on-n1 to n3" in (result.folder / "report.html").read_text()
