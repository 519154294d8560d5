"""The nodes that a pool could give back. Unless a test says otherwise, a node has 2 cards and costs 10."""

from collections import Counter
from fractions import Fraction

import msgspec
import pytest

from fallow.report.advice import cost_of
from schemas.events.advice import AdviceClosed, AdviceOpened, AdviceReviewed
from schemas.records.control import Dismissed
from schemas.records.fleet import NodeReport
from schemas.records.node_groups import NodeGroup, Pin
from schemas.records.objects import NodePool, PendingPod, Workload
from schemas.records.ownership import Bar
from schemas.records.prices import Price
from schemas.records.scheduling import GPU, Needs, PodSet, Taint
from streams.advice import history, packing, proof
from streams.advice.target import reach
from tests.streams.advice.periods import Period, ms
from tests.streams.advice.random_pools import nodes_missed

NEEDS = Needs({GPU: 1, "pods": 1})


def half_full(count=2, period=None, pod=(), **node):
    """A pod of one card on each node."""
    period = period or Period()
    for number in range(count):
        period.node(name := f"n{number}", **node)
        period.pod(name, name, **dict(pod))
    return period


def test_random_pools_leave_no_pod_unplaced_and_are_within_a_node_of_the_solver():
    missed = Counter(nodes_missed(seed, most_nodes=7) for seed in range(200))
    assert missed[0] >= 180
    assert missed[0] + missed[1] >= 198


def test_a_short_job_keeps_its_node_and_the_item_has_the_evidence():
    period = half_full()
    period.node("n2"), period.node("n3")
    period.pod("hourly", "n3", 2, start=10, end=11)
    advice = period.advice()
    (item,), (use,) = advice.items, advice.review.pools
    assert (item.nodes, item.gpus, item.per_month, item.saving_per_month) == (2, 4, "14600", "14600")
    assert (item.evidence.node_names, item.evidence.is_exact, item.evidence.peak_held_gpus) == (
        ["n2", "n3"],
        True,
        4,
    )
    assert (use.size_gpus, use.held_gpus) == ([8] * 24, [2] * 10 + [4] + [2] * 13)
    assert use.busy_gpus == use.held_gpus
    assert (use.floor_gpus, use.floor_per_month, advice.review.bill_per_month) == (2, "7300", "29200")


@pytest.mark.parametrize(
    ("node", "pod"),
    [
        ({"do_not_disrupt": True}, {}),
        ({"schedulable": False, "taints": (Taint("node.kubernetes.io/unschedulable"),)}, {}),
        ({"taints": (Taint("own"),)}, {}),
        ({"start": 1}, {"start": 1}),
        ({}, {"cpu": 33}),
        ({}, {"needs": {"unmodelled": ("pod anti-affinity",)}}),
        ({}, {"pins": (Pin("do_not_disrupt"),)}),
    ],
)
def test_what_keeps_two_half_full_nodes(node, pod):
    assert half_full().item().nodes == 1
    assert half_full(pod=pod, **node).item() is None


def test_a_node_stays_that_had_work_which_no_pod_asked_for():
    period = half_full(1)
    period.node("shell"), period.node("empty")
    for hour, cards in (3, ("GPU-1",)), (4, ()):
        period.add(NodeReport(time_ms=ms(hour), node="shell", uid="shell", unrequested=cards))
    assert period.item().evidence.node_names == ["empty"]


def test_the_most_nodes_go_and_then_the_dearest():
    period = half_full(2, price=3)
    period.node("large", 8, 40), period.node("committed", 2, 99, purchase="committed")
    item = period.item()
    assert (item.evidence.node_names, item.saving_per_month) == (["large", "n0", "n1"], str(46 * 730))


@pytest.mark.parametrize(
    ("node", "money"), [({"purchase": "committed"}, ("7300", "0")), ({"price": None}, (None, None))]
)
def test_a_saving_needs_a_price_that_would_not_be_paid_anyway(node, money):
    item = half_full(**node).item()
    assert (item.per_month, item.saving_per_month) == money


def test_only_what_an_autoscaler_left_standing_counts():
    period = half_full(group=None)
    period.node("burst", start=3, end=9, group=None), period.node("new", start=20, group=None)
    period.pod("burst", "burst", 2, start=3, end=9)
    period.add(NodePool(time_ms=ms(0), uid="p", name="train", policy="WhenEmpty", consolidate_after_ms=0))
    item = period.item()
    assert (item.nodes, item.evidence.autoscaler, item.evidence.pool_nodes) == (1, "Karpenter", 3)
    drain, delete, _, patch = item.change.splitlines()
    assert (drain, delete) == ("kubectl drain n1 --ignore-daemonsets &&", "kubectl delete node n1")
    assert patch.endswith("""'{"spec":{"disruption":{"consolidationPolicy":"WhenEmptyOrUnderutilized"}}}'""")


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({}, "delete node n1\n# Then give those machines back, which leaves the pool with 1."),
        (
            {"provider_id": "aws:///us-east-1a/i-0abc"},
            "--should-decrement-desired-capacity --instance-id i-0abc",
        ),
        ({"group": NodeGroup("train", 0, 50, "cluster-autoscaler")}, "minimum size to 1 or less"),
        ({"group": None}, """kubectl patch nodepool train --type=merge -p '{"spec":{"replicas":1}}'"""),
    ],
)
def test_the_commands_suit_the_pool(node, words):
    period = half_full(**node)
    period.add(NodePool(time_ms=ms(0), uid="p", name="train", policy="", consolidate_after_ms=0, static=True))
    assert words in period.item().change


def test_a_fixed_pool_does_not_give_back_the_same_room_twice():
    period = half_full()
    period.node("lost", end=30)
    period.pod("peak", "lost", 2, start=10, end=11)
    assert period.item(48) is None


def test_an_old_node_that_was_lost_on_the_first_day_counts_too():
    period = half_full()
    period.node("lost", end=12, created_ms=ms(-100))
    period.pod("peak", "lost", 2, start=10, end=11)
    assert period.item() is None


def test_a_replaced_node_answers_for_the_pods_of_the_one_before():
    period = half_full()
    period.node("old", end=30), period.node("new", start=30)
    period.pod("peak", "old", 2, start=10, end=11)
    assert period.item(60).nodes == 1


def test_the_risk_follows_the_evidence():
    risks = [half_full(1, pod={"end": 0}).item(hours).risk for hours in (2, 24, 168)]
    assert risks == ["high", "medium", "low"]
    assert "only 2 hours" in half_full().item(2).risk_reason
    named = {"time_ms": ms(5), "uid": "w", "name": "w"}
    queued = Workload(**named, queue="q", pod_sets=(PodSet("main", 1, NEEDS),), state="pending")
    for waiting in PendingPod(**named, needs=NEEDS), queued:
        (period := half_full()).add(waiting)
        assert "1 waiting job could use this pool" in period.item().risk_reason
    period = half_full(1, gpu_model="H100", price=99)
    period.node("small", gpu_model="T4")
    assert "another kind of GPU" in period.item().risk_reason


def test_merged_slots_and_cells_err_towards_more_nodes(monkeypatch):
    def item():
        period = Period()
        for number in range(8):
            period.node(name := f"n{number}")
            period.pod(name, name, 2, start=number, end=number + 1)
        return period.item()

    assert (item().nodes, item().evidence.is_exact) == (7, True)
    monkeypatch.setattr(packing, "_MOST_ENTRIES", 8 * 3 * 4)
    assert (item().nodes, item().evidence.is_exact) == (6, False)
    monkeypatch.undo()
    monkeypatch.setattr(proof, "MOST_CELL_NODES", 4)
    assert (item().nodes, item().evidence.is_exact) == (6, False)


@pytest.fixture
def wasteful():
    """Five nodes: one empty, one at work, two with an idle pod, and one whose pod works on one card."""
    period = Period()
    for name in "empty", "busy", "idle", "woke", "greedy":
        period.node(name)
    period.pod("busy", "busy", 1)
    period.pod("idle", "idle", 2, working=0)
    period.pod("woke", "woke", 2)
    period.pod("greedy", "greedy", 2, working=1)
    period.run(2).working["woke"] = 0
    return period


def test_freed_cards_are_counted_once(wasteful):
    items = {item.name: item for item in wasteful.advice(168).items}
    assert {name: item.gpus for name, item in items.items()} == {
        "train": 2,
        "idle": 2,
        "woke": 2,
        "greedy": 1,
    }
    pool = items["train"]
    assert (pool.nodes, pool.nodes_with_advice, pool.saving_with_advice_per_month) == (1, 4, "29200")


def test_a_target_takes_the_least_risky_items_and_no_more(wasteful):
    advice = wasteful.advice(168)
    assert [item.risk for item in advice.items if item.name in ("idle", "woke")] == ["low", "medium"]
    targets = [reach(advice, Fraction(percent, 100)) for percent in (10, 40, 60, 80, 90)]
    assert [(each.is_reached, each.saving_percent) for each in targets] == [
        (True, 20), (True, 40), (True, 60), (True, 80), (False, 80),
    ]  # fmt: skip
    names = [{item.name for item in each.items} for each in targets]
    assert [len(each) for each in names] == [0, 1, 2, 3, 3]
    assert "woke" not in names[2]
    assert "stops short of 90%" in targets[-1].summary


def test_list_prices_are_marked_in_a_target_and_in_a_pools_cost():
    period = Period()
    for name in "n0", "n1":
        period.add(
            msgspec.structs.replace(period.node(name), price=Price("10", "USD", "config", list_price=True))
        )
    advice = period.advice()
    assert "saves ≈14,600 USD" in reach(advice, Fraction(1, 5)).summary
    assert cost_of(advice.review.pools[0], "USD").startswith("≈14,600")


def test_a_target_without_a_saving_or_a_bill_says_so():
    committed, unpriced = (
        reach(half_full(**node).advice(), Fraction(1, 5))
        for node in ({"purchase": "committed"}, {"price": None})
    )
    assert (committed.is_reached, committed.steps, committed.wanted_per_month) == (False, [], "2920")
    assert (unpriced.is_reached, unpriced.wanted_per_month) == (False, None)


def test_an_item_that_waits_for_others_names_only_those_it_needs():
    period = Period()
    period.node("n0", 4), period.node("n1", 4)
    (
        period.pod("busy", "n0", 3),
        period.pod("small", "n0", 1, working=0),
        period.pod("large", "n1", 4, working=0),
    )
    item = period.item()
    assert (item.nodes, item.gpus, item.per_month, item.nodes_with_advice) == (0, 0, "0", 1)
    assert item.change.startswith("# First take reclaim/ml/Deployment/large.\n")


def test_an_item_that_waits_for_others_has_their_risk():
    period = Period()
    period.node("n0"), period.node("n1")
    period.pod("busy", "n0", 2)
    period.pod("idle", "n1", 2, working=0, bars=(Bar("unsafe", "it would lose data"),))
    item = period.item(168)
    assert (item.nodes, item.nodes_with_advice, item.risk) == (0, 1, "high")


def test_a_running_fallow_proves_pools_daily_and_follows_what_is_taken():
    period = half_full(period=Period(running=True))
    period.node("n2"), period.pod("idle", "n2", 2, working=0)

    def told(until):
        period.events.clear()
        events = period.run(until).events
        return [(type(each), each.data) for each in events if each.subject == "remove_nodes/train"]

    assert told(23) == []
    ((kind, item),) = told(24)
    assert (kind, item.nodes, item.nodes_with_advice) == (AdviceOpened, 1, 2)
    said = Dismissed(id="1", sent_ms=ms(24), by="ops", item="reclaim/ml/Deployment/idle", reason="a demo")
    list(period.advisor.follow_up.dismiss(said, "lab", ms(24)))
    assert told(47) == []
    ((_, item),) = told(48)
    assert item.nodes_with_advice == 1
    period.remove(period.cluster.hosts[item.evidence.node_names[0]], 48.5)
    ((kind, closed),) = told(73)
    assert (kind, closed.reason) == (AdviceClosed, "taken")


def test_state_and_reviews_stay_bounded(monkeypatch):
    monkeypatch.setattr(history, "MOST_STAYS", 20)
    period, sizes = half_full(period=Period(running=True)), []
    for hour in range(90):
        period.node(name := f"spot-{hour:02}", start=hour, end=hour + 1, pool=name)
        period.pod(name, name, cpu=1 + hour, start=hour, end=hour + 1)
    for until in 45, 89:
        advisor = period.run(until).advisor
        review = next(each for each in reversed(period.events) if isinstance(each, AdviceReviewed))
        sizes.append(
            [len(msgspec.msgpack.encode(each)) for each in (advisor.history, advisor.pool_items, review)]
        )
    assert all(later <= 1.02 * earlier for earlier, later in zip(*sizes, strict=True)), sizes
