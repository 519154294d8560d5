"""Nodes of cluster-autoscaler and of fixed pools. Its objects are simulated, after its source."""

import pytest

from tests.streams.folds.consolidation.pools import DO_NOT_DISRUPT, TAINT
from tests.support.objects import GPU
from tests.support.scene import at, ms

FIXED = {"karpenter.sh/nodepool": None, "karpenter.sh/initialized": None}
GROUP = FIXED | {"eks.amazonaws.com/nodegroup": "a10"}
BIG, CPU = "g5.12xlarge", {"cpu": 1}
MARK = "cluster-autoscaler.kubernetes.io/"
UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
MARKED = "marked the node as toBeDeleted/unschedulable"


def unneeded(minute):
    key = "DeletionCandidateOfClusterAutoscaler"
    return {"key": key, "value": str(ms(minute) // 1000), "effect": "PreferNoSchedule"}


def draining(minute):
    return unneeded(minute) | {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}


def test_an_empty_node_is_a_candidate_and_has_a_time_once_it_is_marked(lab):
    node = lab.node("a", BIG, labels=GROUP)
    lab.node("fixed", labels=FIXED)
    lab.pod("exporter", "a", CPU, controller="DaemonSet", annotations={f"{MARK}safe-to-evict": "false"})
    lab.pod("filler", "a", CPU, spec={"priority": -11})
    lab.change(2.5, node, spec={"taints": [unneeded(2.5)]})
    fields = ("minute", "node", "reason", "saving_per_hour", "node_pool", "autoscaler", "expected_at")
    assert [tuple(map(each.get, fields)) for each in lab.replay(20).told("candidate", "blocked")] == [
        (1, "a", "empty", "6", "a10", None, None),
        (1, "fixed", "empty", "1", None, None, None),
        (3, "a", "empty", "6", "a10", "cluster-autoscaler", at(12.5)),
    ]
    assert not lab.told("advice")
    assert not [each for each in lab.told("candidate") if "Karpenter" in each["summary"]]


def test_no_candidate_of_a_group_is_promised_since_the_group_may_be_at_its_minimum(lab):
    lab.node("marked", labels=GROUP, taints=[unneeded(0)])
    lab.node("unmarked", labels=GROUP)
    lab.node("karpenters")
    said = {each["node"]: each["summary"] for each in lab.replay(2).told("candidate")}
    assert said["marked"].endswith(f"can act from {at(10)}, unless its group is then at its minimum size.")
    assert said["unmarked"].endswith("nor will one if its group is fixed or at its minimum size.")
    assert "minimum" not in said["karpenters"]
    assert "stays if the group is at its minimum size" in (lab.scene.folder / "out/report.html").read_text()


def test_what_keeps_a_pod_from_being_moved(lab):
    def volume(**kind):
        return {"spec": {"volumes": [{"name": "v", **kind}]}}

    def marked(value, key="safe-to-evict"):
        return {"annotations": {MARK + key: value}}

    cases = {
        "plain": ({}, None),
        "bare": ({"controller": None}, "no_controller"),
        "custom": ({"controller": "RayCluster"}, "no_controller"),
        "bare-but-safe": ({"controller": None} | marked("true"), None),
        "not-safe": (marked("false"), "do_not_disrupt"),
        "finishing": (marked("on-completion"), "on_completion"),
        "scratch": (volume(emptyDir={}), "local_storage"),
        "host": (volume(hostPath={"path": "/data"}), "local_storage"),
        "memory": (volume(emptyDir={"medium": "Memory"}), None),
        "disposable": (volume(emptyDir={}) | marked("u,v", "safe-to-evict-local-volumes"), None),
        "karpenters-mark": ({"annotations": {DO_NOT_DISRUPT: "true"}}, None),
        "budgeted": (
            {"labels": {"app": "db"}, "spec": {"tolerations": [{"operator": "Exists"}]}},
            "no_disruptions_allowed",
        ),
    }
    lab.node("cpu", "m5.large", labels=GROUP)
    lab.pod_budget("budgeted", {"app": "db"})
    for name, (more, _) in cases.items():
        lab.node(name, labels=GROUP)
        lab.pod(name, name, {"cpu": "100m"}, **{"controller": "ReplicaSet"} | more)
    lab.node("disabled", labels=GROUP, annotations={f"{MARK}scale-down-disabled": "true"})
    told = {
        each["node"]: (each["type"], each["reason"]) for each in lab.replay(2).told("candidate", "blocked")
    }
    assert told == {
        name: ("blocked", why) if why else ("candidate", "underutilized") for name, (_, why) in cases.items()
    } | {"disabled": ("blocked", "do_not_disrupt")}
    assert all(blockers[0][1] == node for node, blockers in lab.blockers().items())


def test_a_system_pod_blocks_for_an_hour_unless_it_has_a_budget(lab):
    lab.node("cpu", "m5.large", labels=GROUP)
    for name in ("dns", "proxy"):
        lab.node(name, labels=GROUP, start=-57)
        lab.pod(name, name, CPU, controller="ReplicaSet", start=-57, labels={"app": name})
    lab.pod_budget("proxy", {"app": "proxy"}, allowed=1)
    for event in lab.scene.events:
        if "namespace" in event["object"]["metadata"]:
            event["object"]["metadata"]["namespace"] = "kube-system"
    assert lab.replay(5).verdicts() == [
        (1, "dns", "blocked", "system_pod"),
        (1, "proxy", "candidate", "underutilized"),
        (3, "dns", "candidate", "underutilized"),
    ]


def test_an_idle_pod_need_not_be_movable_but_may_be_protected(lab):
    for name in ("bare", "protected"):
        lab.node(name, labels=GROUP)
    lab.idle_pod("notebook", "bare")
    lab.idle_pod("pinned", "protected", annotations={f"{MARK}safe-to-evict": "false"})
    assert lab.replay(11).verdicts() == [
        (10, "bare", "candidate", "idle"),
        (10, "protected", "blocked", "do_not_disrupt"),
    ]


@pytest.mark.parametrize(
    ("gpus", "is_marked", "is_candidate"), [(2, False, True), (3, False, False), (3, True, True)]
)
def test_pods_are_moved_off_a_node_that_is_at_most_half_requested(lab, gpus, is_marked, is_candidate):
    lab.node("a", BIG, labels=GROUP, taints=[unneeded(0)] * is_marked)
    lab.node("b", BIG, labels=GROUP)
    lab.pod("train", "a", {GPU: gpus}, controller="Job")
    lab.pod("bare", "b")
    assert lab.replay(2).verdicts() == [(1, "a", "candidate", "underutilized")] * is_candidate


def test_a_group_never_swaps_a_node_for_a_cheaper_one(lab):
    lab.node("a", labels=GROUP)
    lab.pod("web", "a", CPU, controller="ReplicaSet")
    assert lab.replay(2).verdicts() == [(1, "a", "blocked", "cpu_only")]


@pytest.mark.parametrize("sources", ["taint", "events", "taint events status", "status"])
@pytest.mark.parametrize("reason", ["empty", "underutilized"])
def test_a_removal_is_told_once_whichever_sources_saw_it(lab, reason, sources):
    node = lab.node("a", BIG, labels=GROUP, end=6.5)
    lab.node("new", labels=GROUP, start=4)
    if reason == "underutilized":
        lab.pod("train", "a", controller="Job", end=3.5)
    if "taint" in sources:
        lab.change(3.2, node, spec={"taints": [draining(3.2)], "unschedulable": True})
    if "events" in sources:
        lab.event(3.2, "Node", "a", "ScaleDown", MARKED)
        lab.event(5, "Node", "a", "ScaleDown", "nodes removed by cluster autoscaler")
        lab.event(3.3, "Pod", "new", "ScaleDown", "deleting pod for node scale down")
    if "status" in sources:
        said = {
            "empty": ("ScaleDownEmpty", 'Scale-down: removing empty node "a"'),
            "underutilized": (
                "ScaleDown",
                "Scale-down: removing node a, utilization: {0}, pods to reschedule: train",
            ),
        }
        lab.event(3.3, "ConfigMap", "cluster-autoscaler-status", *said[reason])
    assert [each[1:] for each in lab.replay(9).attempts()] == [
        ("a", "started", reason, "6"),
        ("a", "completed", reason, "6"),
    ]
    assert lab.told("started")[0]["summary"].startswith("cluster-autoscaler has set out to remove node a")


def test_a_failed_drain_is_told_with_its_error_and_may_be_tried_again(lab):
    node = lab.node("a", labels=GROUP, end=12)
    error = "failed to delete empty node: throttled"
    lab.change(2, node, spec={"taints": [draining(2)]})
    lab.change(5.21, node, spec={"taints": []})
    lab.event(5.2, "Node", "a", "ScaleDownFailed", error)
    lab.change(9, node, spec={"taints": [draining(9)]})
    told = [(kind, saving) for _, _, kind, _, saving in lab.replay(14).attempts()]
    assert told == [("started", "1"), ("failed", "0"), ("started", "1"), ("completed", "1")]
    assert lab.told("failed")[0]["error"] == error
    assert lab.result.minutes(node="a") == {"free": 5.79, "unavailable": 6.21}


def test_a_dead_node_and_one_deleted_by_hand_save_nothing(lab):
    lab.change(2, lab.node("dead", labels=GROUP, end=5), spec={"taints": [draining(2), UNREACHABLE]})
    lab.node("by-hand", labels=GROUP, end=5)
    assert [each[1:] for each in lab.replay(7).attempts()] == [
        ("dead", "started", "unready", "0"),
        ("dead", "completed", "unready", "0"),
    ]


def test_a_node_that_is_first_seen_draining_was_free_until_then(lab):
    node = lab.node("a", labels=GROUP, taints=[draining(20)], end=25)
    lab.scene.events[0]["time"] = at(22)
    for event in lab.scene.events:
        event["object"]["status"]["conditions"][0]["lastTransitionTime"] = at(2)
    assert [each[1:3] for each in lab.replay().attempts()] == [("a", "started"), ("a", "completed")]
    assert lab.result.minutes(node=node["metadata"]["name"]) == {"free": 18, "unavailable": 7}


def test_a_groups_node_bears_no_part_of_karpenters_replacement(lab):
    lab.pool()
    lab.change(2, lab.node("theirs", BIG, end=6), spec={"taints": [TAINT]})
    lab.pod("train", "theirs")
    lab.change(2, lab.node("ours", labels=GROUP, end=6), spec={"taints": [draining(2)]})
    lab.node("small", start=3)
    savings = {each["node"]: each["saving_per_hour"] for each in lab.replay(9).told("completed")}
    assert savings == {"theirs": "5", "ours": "1"}
