"""Folding steady nodes together gives what folding sample by sample gives: in outputs and in state."""

import random
from collections import Counter, defaultdict
from itertools import islice
from math import inf
from unittest import mock

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from msgspec.structs import replace

from benchmarks.fleet import Fleet, minutes, settings_of
from common.times import MINUTE_MS, floor_to
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Claimed, Ended, LifecycleRecord, Pod, Rules
from schemas.records.samples import Holder, Reading, Scrape
from schemas.records.scheduling import GPU
from streams.folds.node.fast import across_nodes
from streams.folds.node.fold import NodeFold
from tests.streams.folds.histories import histories
from tests.streams.folds.node.long_histories import simulated_node, with_low_limits
from tests.support.scene import ms


def by_minute(changes, scrapes):
    """As a connector would send them, with one scrape for each node and instant, and with usage on."""
    readings, records = defaultdict(list), defaultdict(list)
    for each in scrapes:
        readings[each.time_ms, each.node] += each.readings()
    for each in (*changes, *(Scrape.of(*place, own) for place, own in readings.items())):
        own = replace(each, usage=True, provisional_minutes=7) if isinstance(each, Rules) else each
        records[floor_to(each.time_ms, MINUTE_MS)].append(own)
    return {start_ms: records[start_ms] for start_ms in range(min(records), max(records) + 1, MINUTE_MS)}


def both_ways(records, seed=0):
    """Returns the findings, and the shares of node-minutes that were steady, and measured as columns."""
    fast, slow, chance = NodeFold(), NodeFold(), random.Random(seed)
    findings, went, sent = set(), Counter(), []
    for start_ms, own in records.items():
        if chance.random() < 0.03:  # a restart
            fast = restarted(fast)
        outputs = fast.step(start_ms, copy_of(chance.sample(own, len(own))))
        with mock.patch.object(across_nodes, "steady_exporter_of", return_value=None):
            sent.append((outputs, msgspec.json.encode(slow.step(start_ms, copy_of(own)))))
        assert msgspec.json.encode(outputs) == sent[-1][1]
        spelled_out = restarted(fast)
        for state in spelled_out.nodes.values():
            state.sensed = state.devices
        assert spelled_out == slow
        findings |= {each.event.data.finding for each in outputs if isinstance(each, FindingRecord)}
        for state in fast.nodes.values():
            went.update(all=1, steady=bool(state.steady_node), as_columns=bool(state.steady_exporter))
    # A stage encodes the outputs of many minutes at once, so a later minute must not change them.
    assert all(msgspec.json.encode(outputs) == encoded for outputs, encoded in sent)
    return findings, *(went[way] / max(1, went["all"]) for way in ("steady", "as_columns"))


def restarted(fold):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fold), type=NodeFold)


def copy_of(records):
    return [
        each if isinstance(each, Scrape) else msgspec.convert(msgspec.to_builtins(each), LifecycleRecord)
        for each in records
    ]


def changes_of(minute):
    """As a writer sends them. Without a sequence, those of one instant would be taken for repeats."""
    return [
        replace(each, time_ms=max(each.time_ms, minute.start_ms), sequence=sequence)
        for sequence, each in enumerate(minute.lifecycle)
    ]


def with_claims(pod):
    """The same cards through DRA. Pod b shares a's first."""
    (resource,) = pod.requests
    numbers = [0] if pod.name == "a" else [0, 1]
    devices = tuple(Claimed(f"n/gpu-{each}", resource, pod.name, f"GPU-{each}") for each in numbers)
    return replace(pod, requests={resource: len(devices)}, devices=devices)


@pytest.mark.parametrize("seed", range(12))
def test_nodes_whose_exporters_have_every_kind_of_trouble(seed):
    changes, scrapes = simulated_node(seed, phases_ms=[seed % 2 * 7_123])
    if seed % 4 == 1:
        changes = [with_claims(each) if isinstance(each, Pod) else each for each in changes]
    if seed % 6 == 2:
        scrapes = with_low_limits(scrapes)
    findings, share, _ = both_ways(by_minute(changes, scrapes), seed)
    assert findings
    assert share > 0.1


def test_a_fleet_with_churn_mostly_takes_the_fast_path():
    changes, scrapes = [], []
    for minute in islice(minutes(Fleet(160, churn=0.03), settings_of()), 25):
        changes += changes_of(minute)
        # Some nodes miss a round, so that not all have as many scrapes.
        scrapes += [each for each in minute.scrapes if each.time_ms % 11]
    findings, steady, as_columns = both_ways(by_minute(changes, scrapes))
    assert "idle" in findings
    assert 0.6 < steady < as_columns - 0.1


def test_a_fleet_of_short_jobs_is_still_measured_as_columns():
    changes, scrapes = [], []
    for minute in islice(minutes(Fleet(40, churn=0.5), settings_of()), 20):
        changes += changes_of(minute)
        scrapes += minute.scrapes
    _, steady, as_columns = both_ways(by_minute(changes, scrapes))
    assert steady < 0.5
    assert as_columns > 0.8


def test_a_stall_that_shows_only_once_the_high_power_has_left_the_window():
    """All minutes are of one mood, and the pod is sent again while its power falls."""
    (rules, machine, *others), _ = simulated_node(1)
    pod = replace(
        next(each for each in others if isinstance(each, Pod)), requests={GPU: 1}, rule=None, standby=None
    )
    changes, scrapes = [rules, machine, pod, replace(pod, time_ms=ms(10))], []
    for time_ms in range(ms(0), ms(20), 30_000):
        values = {
            "graphics": 1.0,
            "tensor": 0.0,
            "dram": 0.0,
            "power_watts": 400.0 if time_ms < ms(9) else 100.0,
        }
        scrapes.append(Scrape.of(time_ms, "n", [Reading("GPU-0", values, holders=(Holder("ml", pod.name),))]))
    findings, steady, _ = both_ways(by_minute(changes, scrapes))
    assert findings == {"stalled"}
    assert steady > 0.8


@pytest.mark.parametrize("again_minute", range(6, 10))
def test_unrequested_work_that_comes_again_just_after_a_pod_has_left(again_minute):
    """In one of these minutes, the note of its earlier work runs out."""
    (rules, machine, *others), _ = simulated_node(1)
    pod = replace(next(each for each in others if isinstance(each, Pod)), requests={GPU: 1}, standby=None)
    ended = Ended(time_ms=ms(again_minute) - 10_000, node="n", uid=pod.uid)
    scrapes = []
    for time_ms in range(ms(0), ms(14), 30_000):
        works = floor_to(time_ms, MINUTE_MS) in (ms(3), ms(again_minute))
        own = Reading("GPU-0", {"graphics": 0.0}, holders=(Holder("ml", pod.name),))
        scrapes.append(Scrape.of(time_ms, "n", [own, Reading("GPU-1", {"graphics": 0.5 * works})]))
    both_ways(by_minute([rules, machine, pod, ended], scrapes))


def test_a_count_of_cards_that_settles_only_in_its_second_minute():
    (rules, machine, *_), _ = simulated_node(1)
    two_of_three = [Reading(f"GPU-{number}", {"graphics": 0.0}) for number in range(2)]
    scrapes = [Scrape.of(time_ms, "n", two_of_three) for time_ms in range(ms(0), ms(10), 30_000)]
    _, steady, _ = both_ways(by_minute([rules, replace(machine, is_open=True)], scrapes))
    assert steady > 0.5


@pytest.mark.parametrize("value", [-1, -0.0, 1e15, 2e15, inf])
@pytest.mark.parametrize("signal", ["graphics", "power_watts", "energy_mj"])
def test_values_at_and_past_their_limits(signal, value):
    def spoiled(scrape):
        readings = [replace(each, values=each.values | {signal: value}) for each in scrape.readings()]
        return Scrape.of(scrape.time_ms, scrape.node, readings)

    changes, scrapes = [], []
    for number, minute in enumerate(islice(minutes(Fleet(16, churn=0), settings_of()), 16)):
        changes += changes_of(minute)
        scrapes += map(spoiled, minute.scrapes) if 3 < number < 12 else minute.scrapes
    _, share, _ = both_ways(by_minute(changes, scrapes))
    assert share > 0.3


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(history=histories())
def test_any_history(history):
    both_ways(by_minute(*history[:2]))
