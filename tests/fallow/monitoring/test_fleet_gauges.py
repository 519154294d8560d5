"""What the fleet gauges say of a simulated past."""

import asyncio
from collections import Counter

import pytest

from common import metrics
from fallow.monitoring import worker
from fallow.monitoring.gauges import MOST_GROUPS
from fallow.monitoring.worker import WorkerGauges
from fallow.run import run_worker
from fallow.storage import open_bus
from schemas.events.ledger import STATES
from tests.fallow.monitoring import history
from tests.support.objects import GPU, kube
from tests.support.queues import waiting_pod
from tests.support.scene import ms


def count(scene, start, end):
    """Folds the scene, and sets this process's gauges."""
    _, settings = history.send(scene, start, end)

    async def go():
        async with open_bus(settings) as bus:
            gauges = WorkerGauges(settings, bus)
            await run_worker(settings, bus, until_ms=ms(end), watch=gauges.show)
            await gauges.count()
            return gauges

    return asyncio.run(go())


def sums(metric, by):
    totals = Counter()
    for labels, value in metric.values.items():
        totals[labels[metric.labels.index(by)]] += value
    return dict(+totals)


def test_cards_and_costs_are_what_the_ledger_books_for_the_last_minute(scene):
    history.add_lab(scene, *(period := history.last_minutes(15)))
    scene.config["prices"] = [{"match": {"karpenter.sh/nodepool": "training"}, "gpu_hour": 2}]
    count(scene, *period)
    booked = scene.replay(start=period[1] - 1, end=period[1])

    assert sums(metrics.CARDS, "state") == booked.minutes() == history.LAB_CARDS
    assert sums(metrics.CARDS, "node_pool") == {"training": 9, "none": 2}
    assert sums(metrics.COST, "state") == {"busy": 2, "idle": 2, "unmeasured": 2, "stranded": 4, "free": 8}
    assert metrics.UNPRICED.values == {(): 2}
    assert sums(metrics.FINDINGS, "finding") == {"idle": 1}
    assert sums(metrics.STRANDED_JOBS, "cause") == {"cpu": 1}
    # Every pod wants two cores, and none of the six free cards has them beside it.
    assert metrics.FRAGMENTATION.values == {(): pytest.approx(6 / 11)}


def test_an_empty_node_could_go(scene):
    start, end = history.last_minutes(30)
    scene.add(kube("karpenter.sh/v1", "NodePool", "training", spec={}), start)
    labels = {"karpenter.sh/nodepool": "training", "karpenter.sh/initialized": "true"}
    scene.node("gpu-1", 4, labels=labels, start=start)
    count(scene, start, end)
    assert metrics.CONSOLIDATION.values == {("candidate",): 1, ("blocked",): 0}
    assert metrics.CONSOLIDATION_SAVING.values == {("candidate", "USD"): 4, ("blocked", "USD"): 0}
    assert metrics.ADVICE_WORTH.values["reclaim", "USD"] == metrics.ADVICE_SAVING.values["USD",] == 0


def test_open_advice_is_counted_and_priced(scene):
    start, end = history.last_minutes(25 * 60)
    scene.node("gpu-1", 1, start=start)
    scene.pod("lab/notebook", "gpu-1", start=start)
    scene.gpu("gpu-1", 0, "lab/notebook", 0, start=start, end=end, every=1)
    count(scene, start, end)
    assert sums(metrics.ADVICE, "kind")["reclaim"] == 1
    assert metrics.ADVICE_WORTH.values["reclaim", "USD"] == 730
    assert metrics.ADVICE_SAVING.values == {("USD",): 0}


def test_series_are_bounded_whatever_things_are_named(scene):
    start, end = history.last_minutes(2)
    for number in range(nodes := 2 * MOST_GROUPS):
        labels = {"karpenter.sh/nodepool": f"pool-{number}", f"{GPU}.product": f"model-{number}"}
        scene.node(
            f"theirs-{number}",
            2,
            labels=labels,
            resources={GPU: 2, f"theirs.example/{number}": 1},
            start=start,
        )
        scene.pod(
            f"theirs-{number}/theirs",
            f"theirs-{number}",
            {GPU: 1, f"theirs.example/{number}": 1},
            start=start,
        )
        scene.add(waiting_pod(f"theirs-{number}/next", {GPU: 1, f"theirs.example/{number}": 1}), start)
    count(scene, start, end)

    assert len(metrics.CARDS.values) == len(metrics.COST.values) == (MOST_GROUPS + 1) * len(STATES)
    assert sum(metrics.CARDS.values.values()) == 2 * nodes
    assert sums(metrics.CARDS, "gpu_model")["other"] == 2 * (nodes - MOST_GROUPS)
    assert sums(metrics.STRANDED_JOBS, "cause") == {"other": nodes}
    assert "theirs" not in str([metric.values for metric in metrics.ALL])


def test_a_stalled_pipeline_has_a_lag_and_no_fleet_gauges(scene, monkeypatch):
    history.add_lab(scene, *(period := history.last_minutes(5)))
    gauges = count(scene, *period)
    assert metrics.CARDS.values
    monkeypatch.setattr(worker, "now_ms", lambda: ms(period[1] + 12))
    asyncio.run(gauges.count())
    assert [metric.name for metric in metrics.FLEET if metric.values] == []
    assert metrics.STAGE_LAG.values["fleet", "0"] == ms(period[1])


def test_a_count_that_fails_leaves_no_figure_and_stops_nothing(scene, monkeypatch, caplog):
    history.add_lab(scene, *(period := history.last_minutes(2)))
    monkeypatch.setattr(worker, "fleet_gauges", lambda _: 1 / 0)
    count(scene, *period)
    assert (metrics.CARDS.values, caplog.messages) == ({}, ["the fleet could not be counted"])
