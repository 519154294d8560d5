"""Folding columns gives what folding each minute gives."""

import heapq
from collections import defaultdict
from itertools import islice
from operator import attrgetter
from unittest import mock

import msgspec
import numpy as np
from hypothesis import HealthCheck, given, settings

from benchmarks.fleet import Fleet, minutes, settings_of
from common.times import MINUTE_MS, floor_to
from connectors.dcgm.series import Series
from connectors.recording.columns import Piece, column_of
from schemas.records.fleet import FindingRecord, HourTally
from schemas.records.lifecycle import Node, Stop
from schemas.records.samples import SIGNALS
from streams.folds.node.devices import Measured
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold
from streams.offline import steps
from tests.streams.folds.histories import histories
from tests.streams.folds.node.long_histories import MINUTES, simulated_node, with_low_limits
from tests.streams.folds.node.test_steady_node import changes_of


def columns_of(scrapes):
    rows = defaultdict(lambda: defaultdict(list))
    for scrape in scrapes:
        for each in scrape.readings():
            for holder in each.holders or [None]:
                series = Series(
                    each.uuid, each.instance, each.slices, holder, (), "", None, "", each.limit_watts
                )
                row = [each.values.get(signal, np.nan) for signal in SIGNALS]
                rows[each.device][series].append((scrape.time_ms, row))
    return [
        column_of(
            [
                Piece(series, np.array([time for time, _ in own]), np.array([row for _, row in own]).T)
                for series, own in device.items()
            ]
        )
        for device in rows.values()
    ]


def both_ways(node, changes, scrapes, chunk_minutes):
    """The outputs of each, in a form to compare."""
    rules, *changes = [each for each in changes if getattr(each, "node", node) == node]
    scrapes = [each for each in scrapes if each.node == node]
    start_ms, end_ms = rules.time_ms, floor_to(changes[-1].time_ms, MINUTE_MS) + MINUTE_MS
    by_minute, fold, in_runs = defaultdict(list), NodeFold(), []
    for change in changes:
        by_minute[floor_to(change.time_ms, MINUTE_MS)].append(change)
    fold.step(0, [rules])
    for low in range(start_ms, end_ms, chunk_minutes * MINUTE_MS):
        high = min(low + chunk_minutes * MINUTE_MS, end_ms)
        columns = columns_of(each for each in scrapes if low <= each.time_ms < high)
        in_runs += fold_columns(fold, Stored(node, by_minute, columns, low, high))
    records = heapq.merge([rules, *changes], scrapes, key=attrgetter("time_ms"))
    one_by_one = [each for outputs in steps(NodeFold(), records, end_ms) for each in outputs]
    for each in (*in_runs, *one_by_one):
        if isinstance(each, HourTally):
            each.part_ms.sort(key=msgspec.json.encode)
    return in_runs, one_by_one


def test_long_histories(monkeypatch):
    stepped, step, findings = [], NodeFold.step, set()
    monkeypatch.setattr(
        NodeFold, "step", lambda *arguments: stepped.append(arguments[-1]) or step(*arguments)
    )
    seeds = range(12)
    for seed in seeds:
        in_runs, one_by_one = both_ways("n", *simulated_node(seed), [1000, 97][seed % 2])
        assert in_runs == one_by_one, f"seed {seed}"
        findings |= {each.event.data.finding for each in in_runs if isinstance(each, FindingRecord)}
    assert findings == {"idle", "underused", "stalled"}
    # All the minutes one way, and only some of them the other.
    assert len(stepped) < 1.7 * len(seeds) * MINUTES
    assert sum(isinstance(each, Measured) for records in stepped for each in records) > 5 * len(seeds)


def test_labels_that_change_in_more_than_their_holders():
    changes, scrapes = simulated_node(2)
    in_runs, one_by_one = both_ways("n", changes, with_low_limits(scrapes), chunk_minutes=1000)
    assert in_runs == one_by_one


def test_short_jobs():
    changes, scrapes = [], []
    for minute in islice(minutes(Fleet(8, churn=0.4), settings_of()), 70):
        changes += changes_of(minute)
        scrapes += minute.scrapes
    changes[0].usage, changes[0].provisional_minutes = False, 0
    changes.append(Stop(time_ms=minute.start_ms + 50_000, sequence=len(changes)))
    with mock.patch.object(NodeFold, "step", autospec=True, side_effect=NodeFold.step) as step:
        in_runs, one_by_one = both_ways(scrapes[0].node, changes, scrapes, chunk_minutes=45)
    assert in_runs == one_by_one
    assert sum(isinstance(each, Measured) for call in step.call_args_list for each in call.args[2]) > 30


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(history=histories())
def test_any_history(history):
    changes, scrapes, _ = history
    changes[0].provisional_minutes = 0
    for node in {each.node for each in changes if isinstance(each, Node)}:
        in_runs, one_by_one = both_ways(node, changes, scrapes, chunk_minutes=100)
        assert in_runs == one_by_one
