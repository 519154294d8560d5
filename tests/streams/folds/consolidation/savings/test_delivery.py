"""Savings depend on the records alone, never exceed what there was, and cost nothing when all is quiet."""

import random
from collections import Counter
from fractions import Fraction

import msgspec
import pytest
from msgspec.structs import replace

from common.times import DAY_MS, HOUR_MS, LATEST_MS, floor_to, parse_time
from schemas.events.ledger import LedgerSaving
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Stop
from streams.folds.consolidation.fold import ConsolidationFold
from tests.streams.folds.consolidation.savings.farm import fold_all
from tests.streams.folds.delivery import deliver
from tests.support.scene import ms

END = 300


def churn(farm, chance):
    """Three names, each of which one node of four cards has at a time."""
    farm.scene.config |= {"prices": [{"node_hour": 7}], "ledger": {"savings_horizon": "70m"}}
    farm.pool()
    for name in "xyz":
        start = chance.uniform(0, 5)
        while start < 120:
            node, last = farm.node(name, "g5.12xlarge", start=start), start
            for index in range(chance.randint(1, 4)):
                pod, acted = f"{name}-{start:.0f}-{index}", start + chance.uniform(5, 25)
                gone = acted + chance.uniform(0, 2)
                if chance.random() < 0.15:
                    farm.pod(pod, name, start=start, end=gone)
                else:
                    farm.reclaimed(
                        pod, name, acted, start=start, gone=gone, told=acted + chance.uniform(0, 12)
                    )
                if chance.random() < 0.2:
                    farm.undo(acted + chance.uniform(13, 60), pod)
                last = max(last, gone)
            farm.remove(last + 5.5, node, chance.choice(["Empty", "Empty", "Empty", "Drifted"]))
            start = last + chance.uniform(7, 50)
    return farm.records(END)


def checkpointed(fold):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fold), type=ConsolidationFold)


@pytest.mark.parametrize("seed", range(4))
def test_batches_repeats_crashes_and_skipped_minutes_change_nothing(farm, seed):
    chance = random.Random(seed)
    records = churn(farm, chance)
    events, fold, _ = fold_all(records, ms(END))
    assert {event.data.kind for event in events} == {"released", "realised"}
    assert len({event.data.id for event in events}) == len(events)
    assert fold_all(records, ms(END), checkpointed, every_minute=True)[0] == events
    savings = fold.savings
    assert not (savings.actions or savings.waiting or savings.credits.meters.running or savings.credits.pods)

    # The connector relays each record again whenever it starts.
    again = [
        replace(each, time_ms=chance.randrange(each.time_ms, ms(END)), sequence=each.sequence + 10**6 * turn)
        for each in farm.reports
        for turn in (1, 2, 3)
    ]
    objects = sorted(
        (each for each in records + again if not isinstance(each, FindingRecord)),
        key=lambda each: each.time_ms,
    )
    for chaos in (None, seed):
        ledger = deliver(([Stop(time_ms=ms(END - 1))], [], objects), chaos)[1]
        assert [event for event in ledger if isinstance(event, LedgerSaving)] == events


@pytest.mark.parametrize("seed", range(4, 10))
def test_a_node_never_releases_more_than_it_had_nor_realises_while_it_is_there(farm, seed):
    savings = [event.data for event in fold_all(churn(farm, random.Random(seed)), ms(END))[0]]
    had, released = Counter(), Counter()
    for row in farm.result.rows:
        had[row["node"], floor_to(parse_time(row["period_start"]), HOUR_MS)] += Fraction(row["gpu_seconds"])
    until = {}
    for each in (each for each in savings if each.kind == "released"):
        released[each.node, floor_to(parse_time(each.period_start), HOUR_MS)] += Fraction(each.gpu_seconds)
        until[each.spell] = parse_time(each.period_end)
    assert released and released <= had
    assert all(
        until[each.spell] <= parse_time(each.period_start) for each in savings if each.kind == "realised"
    )
    for each in savings:
        assert abs(Fraction(each.amount) - Fraction(each.gpu_seconds) * 7 / 4 / 3600) < Fraction(2, 10**9)


def test_a_running_saving_needs_one_minute_an_hour_and_none_once_it_is_over(farm, monkeypatch):
    monkeypatch.setattr(
        "streams.advice.advisor.Advisor.next_minute_ms", lambda *_: LATEST_MS
    )  # it wakes hourly
    farm.scene.config["ledger"] = {}
    farm.node("n", labels={"karpenter.sh/nodepool": None})
    farm.reclaimed("a", "n", 30)
    events, _, steps = fold_all(farm.records(40), ms(0) + 30 * DAY_MS)
    assert sum(int(event.data.gpu_seconds) for event in events) == 24 * 3600
    assert steps < len(events) + 10
