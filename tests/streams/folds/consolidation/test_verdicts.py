"""Which nodes are candidates, which are blocked, and when Karpenter is expected to act."""

import pytest

from tests.streams.folds.consolidation.pools import DO_NOT_DISRUPT, TYPE
from tests.support.objects import GPU, kube
from tests.support.scene import at

CPU = {"cpu": 1}
MOVES = "WhenEmptyOrUnderutilized"


def test_an_empty_node_is_told_of_once_and_cleared_when_it_is_used(lab):
    lab.pool(after="5m")
    lab.node("a")
    lab.pod("job", "a", end=3.5)
    lab.pod("exporter", "a", CPU, controller="DaemonSet", start=6)
    lab.pod("next", "a", start=20)
    assert lab.replay().verdicts() == [(4, "a", "candidate", "empty"), (21, "a", "cleared", "occupied")]
    (told,) = lab.told("candidate")
    assert (told["saving_per_hour"], told["expected_at"], told["blockers"]) == ("1", at(8.5), [])


def test_the_wait_runs_from_the_claims_last_pod_event(lab):
    lab.pool(after="1h")
    lab.node("a", start=-50, providerID="aws:///i-1")
    lab.claim("c", None, start=-50, providerID="aws:///i-1", lastPodEventTime=at(-20))
    (told,) = lab.replay(2).told("candidate")
    assert (told["node_claim"], told["expected_at"]) == ("c", at(40))


def test_only_gpu_nodes_are_judged(lab):
    lab.node("cpu", "m5.large")
    lab.node("unpriced", "x.large")
    (told,) = lab.replay(2).told("candidate", "blocked")
    assert (told["node"], told["saving_per_hour"], told["expected_at"]) == ("unpriced", None, None)
    assert "NodePool was not seen" in told["summary"]


def test_only_pods_that_are_found_idle_make_a_node_idle(lab):
    lab.pool()
    for name in ("idle", "unmeasured", "working", "mixed"):
        lab.node(name, "g5.12xlarge")
    lab.idle_pod("notebook", "idle", percent=lambda minute: 90 * (minute >= 20))
    lab.pod("unseen", "unmeasured")
    lab.idle_pod("train", "working", percent=90)
    lab.idle_pod("shell", "mixed")
    lab.pod("unseen-too", "mixed")
    assert lab.replay().verdicts() == [(10, "idle", "candidate", "idle"), (21, "idle", "cleared", "occupied")]
    assert lab.told("candidate")[0]["blockers"] == [
        {"kind": "Pod", "name": "notebook", "why": "idle", "namespace": "lab"}
    ]


def test_every_blocker_is_named(lab):
    lab.pool()
    lab.pool(name="never", after="Never")
    lab.pool(name="static", replicas=1)
    lab.pool(name="zero", budgets=[{"nodes": "0"}])
    for pool in ("never", "static", "zero"):
        lab.node(pool, labels={"karpenter.sh/nodepool": pool})
    lab.node("pinned", annotations={DO_NOT_DISRUPT: "true"})
    for name in ("cpu", "standby", "guarded", "daemon", "twice", "working"):
        lab.node(name)
    lab.pod("web", "cpu", CPU)
    lab.pod("web2", "pinned", CPU)
    lab.idle_pod("warm", "standby", annotations={"fallow/exempt": "kept warm"})
    lab.idle_pod("db", "guarded", labels={"app": "db"})
    lab.pod_budget("db", {"app": "db"})
    lab.pod("agent", "daemon", CPU, controller="DaemonSet", annotations={DO_NOT_DISRUPT: "true"})
    lab.idle_pod("both", "twice", labels={"x": "1", "y": "1"})
    lab.pod_budget("x", {"x": "1"}, allowed=1)
    lab.pod_budget("y", {"y": "1"}, allowed=1)
    lab.idle_pod("train", "working", percent=90, annotations={DO_NOT_DISRUPT: "true"})
    budget = "PodDisruptionBudget"
    assert lab.replay(12).blockers() == {
        "never": [("NodePool", "never", "never")],
        "static": [("NodePool", "static", "static")],
        "zero": [("NodePool", "zero", "zero_budget")],
        "pinned": [("Node", "pinned", "do_not_disrupt"), ("Pod", "web2", "cpu_only")],
        "cpu": [("Pod", "web", "cpu_only")],
        "standby": [("Pod", "warm", "standby")],
        "guarded": [(budget, "db", "no_disruptions_allowed"), ("Pod", "db", "idle")],
        "daemon": [("Pod", "agent", "do_not_disrupt")],
        "twice": [(budget, "x", "overlapping"), (budget, "y", "overlapping"), ("Pod", "both", "idle")],
    }
    assert not lab.told("candidate")
    for blocker in (one for each in lab.told("blocked") for one in each["blockers"]):
        assert ("namespace" in blocker) == blocker["kind"].startswith("Pod")


def test_karpenter_does_not_honour_the_cluster_autoscalers_mark(lab):
    lab.pool()
    lab.node("a")
    lab.idle_pod("notebook", "a", annotations={"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"})
    assert lab.replay().verdicts() == [(10, "a", "candidate", "idle")]


def test_do_not_disrupt_with_a_duration_lapses(lab):
    lab.pool()
    lab.node("a")
    lab.idle_pod("notebook", "a", annotations={DO_NOT_DISRUPT: "20m"})
    assert lab.replay().verdicts() == [(10, "a", "blocked", "do_not_disrupt"), (20, "a", "candidate", "idle")]
    assert lab.told("blocked")[0]["blockers"][0]["until"] == at(20)


def test_a_new_node_has_time_to_boot(lab):
    lab.pool()
    booting = {"karpenter.sh/initialized": None}
    lab.node("stuck", start=2, labels=booting)
    slow = lab.node("slow", start=2, labels=booting)
    slow["metadata"]["labels"]["karpenter.sh/initialized"] = "true"
    lab.change(11, slow)
    assert lab.replay().verdicts() == [
        (12, "slow", "candidate", "empty"),
        (17, "stuck", "blocked", "uninitialized"),
    ]


def test_a_scheduled_budget_puts_off_and_then_blocks(lab):
    lab.pool(after="15m", budgets=[{"nodes": "0", "schedule": "10 14 * * thu", "duration": "10m"}])
    lab.node("a")
    assert [each[::2] for each in lab.replay().verdicts()] == [
        (1, "candidate"),
        (10, "blocked"),
        (20, "candidate"),
    ]
    assert lab.told("candidate")[0]["expected_at"] == lab.told("blocked")[0]["blockers"][0]["until"] == at(20)


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"nodes": "1%"}, "empty"),
        ({"nodes": "0%"}, "zero_budget"),
        ({"nodes": "0", "reasons": ["Drifted", "Underutilized"]}, "empty"),
        ({"nodes": "0", "reasons": ["Empty"]}, "zero_budget"),
        ({"nodes": "0", "schedule": "@daily", "duration": "15h"}, "zero_budget"),
        ({"nodes": "0", "schedule": "@daily", "duration": "14h"}, "empty"),
        ({"nodes": "0", "schedule": "* * * * *", "duration": "1m"}, "zero_budget"),
        ({"nodes": "5", "schedule": "61 * * * *", "duration": "1h"}, "invalid_budget"),
        ({"nodes": "5", "schedule": "0 0 * * sat-sun", "duration": "1h"}, "invalid_budget"),
        ({"nodes": "5", "schedule": "0 0 30 2 *", "duration": "1h"}, "empty"),
        ({"nodes": "0", "schedule": "0 0 30 2 *", "duration": "1h"}, "zero_budget"),
    ],
)
def test_budgets(lab, budget, reason):
    lab.pool(budgets=[{"nodes": "3"}, budget])
    lab.node("a")
    assert [each[3] for each in lab.replay(2).verdicts()] == [reason]


def test_an_unready_node_uses_the_budget_up(lab):
    lab.pool(budgets=[{"nodes": "1"}])
    lab.node("a")
    lab.node(
        "down", "m5.large", end=5, taints=[{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]
    )
    assert lab.replay(8).verdicts() == [(1, "a", "blocked", "budget_used"), (6, "a", "candidate", "empty")]


def test_two_nodes_do_not_count_on_each_other_or_on_the_same_room(lab):
    lab.pool(MOVES)
    for name in "abc":
        lab.node(name, "g5.12xlarge")
        lab.pod(name, name, {GPU: 2})
    lab.pod("passing", "a", CPU, start=3, end=5)
    assert {each[1:] for each in lab.replay(8).verdicts()} == {("a", "candidate", "underutilized")}
    assert lab.told("candidate")[0]["destinations"] == ["c"]


def test_pods_are_not_moved_to_a_node_that_may_go_itself(lab):
    lab.pool(MOVES)
    lab.node("a")
    lab.node("b")
    lab.pod("train", "a")
    assert lab.replay(2).verdicts() == [(1, "b", "candidate", "empty")]


@pytest.mark.parametrize(
    ("policy", "pod", "other", "verdict"),
    [
        (MOVES, {}, {}, "underutilized"),
        ("WhenUnderutilized", {}, {}, "underutilized"),
        ("WhenEmpty", {}, {}, "cpu_only"),
        (MOVES, {"spec": {"nodeSelector": {TYPE: "g5.xlarge"}}}, {}, "cpu_only"),
        (
            MOVES,
            {"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]}},
            {},
            "replaced",
        ),
        (MOVES, {"resources": {"cpu": 9}}, {}, "replaced"),
        (MOVES, {}, {"unschedulable": True}, "replaced"),
        (MOVES, {}, {"taints": [{"key": "db", "effect": "NoSchedule"}]}, "replaced"),
        (MOVES, {"annotations": {DO_NOT_DISRUPT: "true"}}, {}, "do_not_disrupt"),
        ("Balanced", {"spec": {"priority": -(2**25)}}, {}, "empty"),
    ],
)
def test_whether_a_cpu_pod_can_move(lab, policy, pod, other, verdict):
    lab.pool(policy)
    lab.node("a")
    lab.node("cpu", "m5.large", **other)
    lab.pod("web", "a", **{"resources": CPU} | pod)
    (told,) = lab.replay(2).told("candidate", "blocked")
    if verdict == "replaced":
        assert (told["reason"], told["destinations"], told["saving_per_hour"]) == ("underutilized", [], None)
    else:
        assert (told["reason"], told["saving_per_hour"]) == (verdict, "1")


def test_a_node_that_takes_anothers_pods_is_not_offered_for_replacement_too(lab):
    lab.pool(MOVES)
    for name in "ab":
        lab.node(name)
        lab.pod(name, name, CPU)
    assert lab.replay(2).verdicts() == [(1, "a", "candidate", "underutilized")]


@pytest.mark.parametrize(
    ("tolerations", "reason"), [([], "no_disruptions_allowed"), ([{"operator": "Exists"}], "empty")]
)
@pytest.mark.parametrize("selected", [{"app": "agent"}, {}])
def test_a_budget_on_a_daemon_blocks_if_karpenter_would_evict_it(lab, selected, tolerations, reason):
    lab.pool()
    lab.node("a")
    spec = {"tolerations": tolerations}
    lab.pod("agent", "a", CPU, controller="DaemonSet", labels={"app": "agent"}, spec=spec)
    lab.pod_budget("agent", selected)
    assert [each[3] for each in lab.replay(2).verdicts()] == [reason]


def test_a_deleted_budget_does_not_block_whatever_an_event_said(lab):
    lab.pool()
    lab.node("a")
    lab.pod("agent", "a", CPU, controller="DaemonSet", labels={"app": "agent"})
    lab.scene.see(4.5, "DELETED", lab.pod_budget("agent", {"app": "agent"}))
    for minute in (2, 6):  # Events come late
        said = "Pdb prevents pod evictions (PodDisruptionBudget=[lab/agent])"
        lab.event(minute, "Node", "a", "DisruptionBlocked", said)
    assert [each[::2] for each in lab.replay(9).verdicts()] == [(1, "blocked"), (5, "candidate")]
    assert lab.told("candidate")[0]["karpenter_says"] is None


def test_an_event_about_a_setting_that_has_changed_does_not_block(lab):
    pool = lab.pool()
    lab.node("a")
    lab.pod("web", "a", CPU)
    said = 'NodePool "gpu" has consolidation policy WhenEmpty, but node is not empty'
    lab.event(1, "Node", "a", "Unconsolidatable", said)
    pool["spec"]["disruption"]["consolidationPolicy"] = MOVES
    lab.change(3, pool)
    assert [each[::2] for each in lab.replay(5).verdicts()] == [(1, "blocked"), (4, "candidate")]


@pytest.mark.parametrize(
    ("has_quiet_node", "told"), [(False, [(1, 5), (5, 8.5), (9, 12.5)]), (True, [(1, 1)])]
)
def test_pods_wait_for_their_destination_and_each_new_time_is_told(lab, has_quiet_node, told):
    lab.pool(MOVES)
    lab.node("a", start=-10)
    lab.pod("web", "a", CPU, start=-10)
    lab.node("busy", "m5.large")
    for minute in (3, 7):
        lab.pod(f"cron-{minute}", "busy", CPU, start=minute, end=minute + 0.5)
    if has_quiet_node:
        lab.node("quiet", "m5.large", start=-10)
    sent = [(each["minute"], each["expected_at"]) for each in lab.replay(20).told("candidate")]
    assert sent == [(minute, at(expected)) for minute, expected in told]


def test_karpenters_own_word_is_taken_while_it_is_fresh(lab):
    lab.pool(MOVES)
    lab.node("a")
    lab.node("b")
    lab.node("cpu", "m5.large")
    lab.pod("web", "a", CPU)
    lab.pod("api", "b", CPU)
    lab.event(2, "Node", "a", "Unconsolidatable", "Can't replace with a cheaper node")
    lab.event(
        2, "Node", "b", "DisruptionBlocked", "Pdb prevents pod evictions (PodDisruptionBudget=[lab/api])"
    )
    assert [each[::2] for each in lab.replay().verdicts() if each[1] == "a"] == [
        (1, "candidate"),
        (3, "blocked"),
        (22, "candidate"),
    ]
    assert lab.told("blocked")[0]["karpenter_says"] == "Can't replace with a cheaper node"
    assert lab.blockers()["b"][0] == ("PodDisruptionBudget", "api", "no_disruptions_allowed")


def test_a_minute_that_is_cut_short_decides_nothing(lab):
    lab.pool()
    lab.node("a")
    lab.pod("job", "a", end=3.1)
    assert not lab.replay(3.5).verdicts()


def test_a_change_to_the_pool_that_moves_the_expected_time_is_told(lab):
    pool = lab.pool(after="2h", budgets=[{"nodes": "0", "schedule": "0 15 * * *", "duration": "2h"}])
    lab.node("a")
    disruption = pool["spec"]["disruption"]
    for minute, change in ((3, {"budgets": []}), (5, {"consolidateAfter": "1m"}), (8, {"budgets": [{}]})):
        disruption |= change
        lab.change(minute, pool)
    told = lab.replay().told("candidate")
    assert [(each["minute"], each["expected_at"]) for each in told] == [
        (1, at(180)),
        (4, at(120)),
        (6, at(6)),
    ]


def test_pods_that_keep_putting_karpenter_off_are_told_of_seldom(lab):
    lab.pool(MOVES, after="20m")
    lab.node("a")
    lab.node("cpu", "m5.large")
    lab.pod("web", "a", CPU)
    for minute in range(1, 20):
        lab.pod(f"cron-{minute}", "a", CPU, start=minute, end=minute + 0.5)
    told = [(each["minute"], each["expected_at"]) for each in lab.replay(60).told("candidate")]
    assert told == [(1, at(20)), (16, at(35.5)), (31, at(39.5))]


def test_a_new_price_is_told(lab):
    node = lab.node("a", "x.large")
    node["metadata"]["labels"][TYPE] = "g6.xlarge"
    lab.change(2, node)
    assert [each["saving_per_hour"] for each in lab.replay(5).told("candidate")] == [None, "0.8"]


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"minAvailable": 1}, "no_disruptions_allowed"),
        ({"maxUnavailable": "0%"}, "no_disruptions_allowed"),
        ({"minAvailable": 0}, "idle"),
        ({"maxUnavailable": 1}, "idle"),
    ],
)
def test_a_pod_budget_with_no_status(lab, limit, reason):
    lab.node("a")
    lab.idle_pod("db", "a")
    lab.scene.add(kube("policy/v1", "PodDisruptionBudget", "lab/db", spec={"selector": {}} | limit))
    assert [each[3] for each in lab.replay(11).verdicts()] == [reason]


def test_a_duration_of_any_length_survives_a_checkpoint(lab):
    ages = "999999999h" * 9000
    lab.pool(after=ages, budgets=[{"nodes": "0", "schedule": "@daily", "duration": ages}])
    lab.node("a")
    assert lab.replay(2).verdicts() == [(1, "a", "blocked", "zero_budget")]


@pytest.mark.parametrize("labels", [{}, {"karpenter.sh/nodepool": None}])
def test_a_node_that_works_with_no_request_is_not_offered(lab, labels):
    lab.pool(MOVES)
    lab.node("a", labels=labels)
    lab.node("cpu", "m5.large")
    lab.pod("train", "a", CPU, controller="Job")
    lab.scene.gpu("a", 0, None, lambda minute: 95 * (minute < 3), end=20, fields={"DEV_FB_USED": 9000})
    told = lab.replay(20).told("candidate", "blocked")
    assert [(each["type"], each["reason"], each["saving_per_hour"]) for each in told[:2]] == [
        ("blocked", "unrequested_work", "0"),
        ("candidate", "underutilized", "1"),
    ]
    assert told[1]["minute"] >= 13


@pytest.mark.parametrize("percent", [0, 80])
def test_fractions_keep_their_node_and_are_not_repacked(lab, percent):
    lab.pool(MOVES)
    lab.node("a")
    lab.node("roomy", "g5.12xlarge", annotations={DO_NOT_DISRUPT: "true"})
    lab.halves("a")
    lab.scene.gpu("a", 0, "lab/reservation", percent, end=12, fields={"DEV_FB_USED": 9000})
    told = [each for each in lab.replay(12).told("candidate", "blocked") if each["node"] == "a"]
    kept_by = [(each["reason"], [one["name"] for one in each["blockers"]]) for each in told]
    assert kept_by == ([] if percent else [("idle", ["half-1", "half-2"])])
