"""The folds keep views and look only at what changed. One that is loaded anew each minute has none."""

import asyncio
import json
from itertools import islice

import pytest

from benchmarks.fleet import Feed, Fleet, minutes, settings_of
from benchmarks.worker import Bench

POLICIES = [
    {"match": {"namespace": "namespace-1"}, "reclaim_after": "6m", "grace": "4m"},
    {"match": {"namespace": "namespace-2"}, "warn_after": "3m"},
    {"on_demand": True},
]


async def events_of(karpenter, *, restarts):
    settings = settings_of(window="2m", policies=POLICIES, ledger={"provisional_every": "10m"})
    bench, events = Bench(settings), []
    fleet = Fleet(160, churn=0.05, waiting=2, karpenter=karpenter, namespaces=3)
    feed = Feed(bench, settings)
    for minute in islice(minutes(fleet, settings), 30):
        await feed.write(minute)
        events += [each for each in bench.turn(save_all=True) if each.key]
        if restarts:
            folds = [stage.fold for stage in bench.stages[-2:]]
            bench.load()
            assert [stage.fold for stage in bench.stages[-2:]] == folds
    return events


@pytest.mark.parametrize("karpenter", [False, True])
def test_folds_that_look_only_at_changes_decide_as_those_that_look_at_everything(karpenter):
    events = asyncio.run(events_of(karpenter, restarts=False))
    assert events == asyncio.run(events_of(karpenter, restarts=True))
    kinds = {json.loads(each.value)["type"].removeprefix("fallow.") for each in events}
    assert kinds >= {
        "action.warned",
        "action.planned",
        "action.closed",
        "action.withheld",
        "stranded.opened",
        "consolidation.candidate",
    }
