"""What a reclaim or a move frees, and for how long that counts."""

import pytest

from schemas.records.ownership import Owner
from tests.streams.folds.consolidation.pools import TYPE
from tests.support import objects
from tests.support.objects import GPU
from tests.support.scene import at

SET = Owner("StatefulSet", "o")


@pytest.fixture
def big(farm):
    """Four cards, at 1.5 an hour each."""
    farm.pool()
    return farm.node("big", "g5.12xlarge")


def test_it_runs_from_the_pods_end_to_the_horizon_in_rows_of_one_clock_hour(farm, big):
    farm.reclaimed("a", "big", 30, cards=2, gone=31)
    rows = farm.run().savings
    assert [
        (each.period_start, each.period_end, each.gpu_seconds, each.amount, each.ended) for each in rows
    ] == [
        (at(31), at(60), "3480", "1.45", None),
        (at(60), at(120), "7200", "3", None),
        (at(120), at(180), "7200", "3", None),
        (at(180), at(210), "3600", "1.5", "horizon"),
    ]
    assert {
        (each.kind, each.spell, each.namespace, each.workload, each.team, each.currency) for each in rows
    } == {("released", "a", "lab", "Pod/a", "red", "USD")}
    assert rows[1].summary == "Reclaiming Pod lab/a released 2.00 GPU-hours (3.00 USD) on big."
    assert [event.time for event in farm.events] == [at(76), at(136), at(196), at(256)]


def test_an_end_on_the_hour_is_told_in_the_hour_before(farm, big):
    farm.reclaimed("a", "big", 60)
    assert farm.run().totals("released") == {("a", "big"): (60, 240, 180, 4.5, "horizon")}


def test_without_the_reapers_record_nothing_is_saved(farm, big):
    farm.pod("a", "big", end=30)
    farm.remove(36, big)
    assert farm.run().savings == []


@pytest.mark.parametrize("how", ["restored", "reverted", "deleted"])
def test_it_ends_when_the_action_is_undone(farm, big, how):
    farm.reclaimed("a", "big", 30)
    farm.undo(70, "a", how, told=80)
    assert farm.run().totals("released") == {("a", "big"): (30, 70, 40, 1, how)}


def test_an_undoing_that_is_told_very_late_restates_nothing(farm, big):
    farm.reclaimed("a", "big", 30)
    farm.undo(40, "a", told=105)
    assert farm.run().totals("released") == {("a", "big"): (30, 90, 60, 1.5, "restored")}


def test_it_ends_when_the_workload_runs_again_anywhere(farm, big):
    farm.node("other")
    farm.act(30, "s", SET, [farm.member(name, "big", end=30) for name in ("o-0", "o-1")])
    farm.member("o-0", "other", start=50)
    assert farm.run().totals("released") == {("s", "big"): (30, 50, 40, 1, "workload_back")}


def test_it_goes_on_while_other_work_uses_the_card_but_no_card_is_released_twice(farm, big):
    farm.reclaimed("a", "big", 30, cards=3)
    farm.reclaimed("beside", "big", 40)
    farm.reclaimed("b", "big", 90, cards=2, start=35)
    farm.reclaimed("c", "big", 150, cards=1, start=36)
    assert farm.run(400).totals("released") == {
        ("a", "big"): (30, 150, 3 * 60 + 60, 6, "released_again"),
        ("beside", "big"): (40, 220, 180, 4.5, "horizon"),
        ("b", "big"): (90, 270, 360, 9, "horizon"),
        ("c", "big"): (150, 330, 180, 4.5, "horizon"),
    }


@pytest.mark.parametrize(
    ("gone", "told"), [(29, 30), (61, 30), (30, 46)], ids=["before", "long after", "late"]
)
def test_a_pod_that_the_action_is_not_known_to_have_ended_saves_nothing(farm, big, gone, told):
    farm.reclaimed("a", "big", 30, gone=gone, told=told)
    farm.remove(gone + 6, big)
    assert farm.run().savings == []


def test_a_slow_termination_counts_from_its_end(farm, big):
    pod = farm.pod("a", "big")
    farm.act(30, "a", Owner("Pod", "a"), [pod])
    farm.delete(30.1, 90, pod)
    assert farm.run().totals("released") == {("a", "big"): (90, 210, 120, 3, "horizon")}


def test_it_follows_the_nodes_price(farm, big):
    farm.reclaimed("a", "big", 30)
    farm.change(90, big, metadata={"labels": big["metadata"]["labels"] | {TYPE: "g5.xlarge"}})
    farm.undo(120, "a")
    assert [each.amount for each in farm.run().savings] == ["0.75", "0.875"]


def test_unpriced_time_and_list_prices_are_marked(farm):
    farm.node("odd", "homemade")
    farm.node("listed", "g4dn.xlarge")
    farm.reclaimed("a", "odd", 30)
    farm.reclaimed("b", "listed", 30)
    assert {
        (each.node, each.amount is None, each.currency, each.list_price) for each in farm.run().savings
    } == {
        ("odd", True, None, False),
        ("listed", False, "USD", True),
    }


def shared_node(farm, **times):
    """One card in four replicas, at 0.8 an hour."""
    labels = {TYPE: "g6.xlarge", f"{GPU}.replicas": "4", "karpenter.sh/nodepool": "shared"}
    return farm.scene.add(objects.node("shared", 1, labels=labels, resources={GPU: 4}), **times)


def test_a_move_is_net_of_its_new_place_and_lasts_while_the_workload_runs_there(farm, big):
    shared_node(farm)
    farm.act(30, "s", SET, [farm.member("o-0", "big", end=31)], "share")
    farm.member("o-0", "shared", start=40, end=100)
    assert farm.run().totals("released") == {
        ("s", "big"): (40, 100, 60, 1.5, "workload_gone"),
        ("s", "shared"): (40, 100, -15, -0.2, "workload_gone"),
    }


def test_a_slow_move_that_is_told_of_once_it_is_complete_still_counts(farm, big):
    shared_node(farm)
    farm.act(30, "s", SET, [farm.member("o-0", "big", end=50)], "share", told=51)
    farm.member("o-1", "shared", start=31, end=110)
    assert farm.run().totals("released")["s", "big"] == (50, 110, 60, 1.5, "workload_gone")


def test_a_move_whose_pod_finds_no_place_saves_nothing(farm, big):
    farm.act(30, "s", SET, [farm.member("o-0", "big", end=31)], "share")
    assert farm.run().savings == []


@pytest.mark.parametrize(("launched", "cost"), [(0, (-15, -0.2)), (32, (-60, -0.8))])
def test_a_move_that_lets_a_node_go_bears_its_new_place_or_a_node_that_came_for_it(farm, big, launched, cost):
    shared_node(farm, start=launched)
    farm.act(30, "s", SET, [farm.member("o-0", "big", end=31)], "share")
    farm.member("o-0", "shared", start=35)
    farm.remove(39, big)
    farm.undo(100, "s")
    assert farm.run().totals("realised") == {
        ("s", "big"): (40, 100, 240, 6, "restored"),
        ("s", "shared"): (40, 100, *cost, "restored"),
    }
    assert [each[:2] for each in farm.totals("released").values()] == [(35, 40), (35, 40)]


@pytest.mark.parametrize("which", [0, 1])
def test_a_fraction_releases_its_share_of_the_card(farm, which):
    farm.node("n")
    half = farm.halves("n")[which]
    farm.scene.see(30, "DELETED", half)
    farm.act(30, "a", Owner("Pod", "half"), [half])
    assert farm.run().totals("released") == {("a", "n"): (30, 210, 90, 1.5, "horizon")}
