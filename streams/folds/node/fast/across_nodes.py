"""Folds a minute of all the steady nodes at once, as columns.

Python then spends a few steps on each node and held card, and none on a sample.
"""

from collections import defaultdict
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from common.times import MINUTE_MS
from schemas.records.columns import Bools, Floats, Ints
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Rules
from schemas.records.samples import HIGHEST_VALUE, SIGNALS, Scrape
from streams.folds.node.fast.steady_node import BUSY, SteadyNode
from streams.folds.node.minute_summary import MinuteSummaries, summarise_columns
from streams.folds.node.state import NodeState
from streams.folds.node.usage import UsageMeter
from streams.folds.node.utilisation_window import MINUTE_BYTES, moods_of, pack
from streams.rules.work import ABSENT, WORKED, has_moved, pulse_of


class NodeMinute(NamedTuple):
    node: str
    state: NodeState
    steady_node: SteadyNode
    scrapes: list[Scrape]  # oldest first, and such as `steady_node` expects


def fold_across_nodes(
    nodes: list[NodeMinute], start_ms: int, rules: Rules, meter: UsageMeter | None
) -> dict[str, list[FindingRecord]]:
    """The events of each node that was folded. One with anything unusual in its values is left as it was."""
    alike: dict[int, list[NodeMinute]] = defaultdict(list)
    for each in nodes:
        alike[len(each.scrapes)].append(each)
    events: dict[str, list[FindingRecord]] = {}
    for group in alike.values():
        events |= _fold(group, start_ms, rules, meter)
    return events


def _fold(
    nodes: list[NodeMinute], start_ms: int, rules: Rules, meter: UsageMeter | None
) -> dict[str, list[FindingRecord]]:
    counts = [each.steady_node.device_count for each in nodes]
    firsts = np.array([0, *accumulate(counts[:-1])])  # each node's first column
    cube = _cube(nodes)
    tables = dict(zip(SIGNALS, cube, strict=True))
    has_same_signals = ((cube >= 0) == (cube[:, :1] >= 0)).all(axis=(0, 1))
    pulses = pulse_of(tables)
    moves = has_moved(np.roll(pulses, 1, axis=0), pulses, tables)[1:]
    is_moving = np.logical_and.reduceat(moves.all(axis=0), firsts)
    edges_ms = [[start_ms, *(one.time_ms for one in each.scrapes), start_ms + MINUTE_MS] for each in nodes]
    summaries = summarise_columns(tables, np.repeat(np.diff(edges_ms).T, counts, axis=1))
    numbers, limits_watts, is_unclaimed = np.concatenate([each.steady_node.cards for each in nodes]).T
    is_believed = ~_are_contradicted(summaries, np.repeat(firsts, counts) + numbers, limits_watts, rules)
    is_fit = np.logical_and.reduceat(has_same_signals & is_believed, firsts)
    works = is_unclaimed * (summaries.marks & WORKED > 0)
    is_unexplained = np.add.reduceat(works, firsts) > [each.steady_node.allowance for each in nodes]
    was_unexplained = [bool(each.state.reporter.unrequested_until_ms) for each in nodes]
    for number in np.flatnonzero(is_fit & (is_unexplained | was_unexplained)):
        _, state, steady_node, _ = nodes[number]
        found = list(compress(steady_node.keys, works[firsts[number] :])) if is_unexplained[number] else []
        is_fit[number] = state.reporter.carries_on(found, start_ms + MINUTE_MS, rules)

    nodes = list(compress(nodes, is_fit))
    firsts, is_moving = firsts[is_fit], is_moving[is_fit]
    if not nodes:
        return {}
    steady_nodes = [each.steady_node for each in nodes]
    columns = _columns([each.track_devices for each in steady_nodes], firsts)
    thresholds = np.concatenate([each.track_thresholds for each in steady_nodes])
    of_tracks = MinuteSummaries._make(each[columns] for each in summaries)
    minutes = pack(of_tracks, thresholds)
    moods = (moods_of(of_tracks, thresholds) | BUSY * (of_tracks.peak >= rules.threshold)).tolist()
    watts, events, high = of_tracks.peak_power_watts.tolist(), {}, 0
    for (node, state, steady_node, scrapes), moved in zip(nodes, is_moving.tolist(), strict=True):
        state.read(steady_node, scrapes, has_moved=moved)
        low, high = high, high + len(steady_node.track_devices)
        own = minutes[low * MINUTE_BYTES : high * MINUTE_BYTES], watts[low:high], moods[low:high]
        events[node] = steady_node.take(*own, start_ms + MINUTE_MS)
    if meter:
        columns = _columns([each.row_devices for each in steady_nodes], firsts)
        levels = [
            summaries.activity_ms[columns],
            np.full(len(columns), MINUTE_MS),
            summaries.memory_mib[columns],
        ]
        meter.read_many([each.weights for each in steady_nodes], np.array(levels, float).T)
    return events


def _are_contradicted(summaries: MinuteSummaries, cards: Ints, limits_watts: Ints, rules: Rules) -> Bools:
    """`cards` has, for each device, the first column that is of the same card."""
    peak, watts = summaries.peak.copy(), summaries.peak_power_watts.copy()
    np.maximum.at(peak, cards, summaries.peak)
    np.maximum.at(watts, cards, summaries.peak_power_watts)
    return summaries.are_contradicted(peak[cards], watts[cards], limits_watts, rules.threshold)


def _cube(nodes: list[NodeMinute]) -> Floats:
    """By signal, scrape and device. The first scrape is what stands from the minute before."""
    packed = [each.steady_node.standing for each in nodes]
    for scrapes in zip(*(each.scrapes for each in nodes), strict=True):
        packed += [scrape.values for scrape in scrapes]
    rows = np.frombuffer(b"".join(packed), "<f8").reshape(1 + len(nodes[0].scrapes), -1, len(SIGNALS))
    cube = np.ascontiguousarray(rows.transpose(2, 0, 1))
    return np.where((cube >= 0) & (cube <= HIGHEST_VALUE), cube, ABSENT)


def _columns(devices: list[Ints], firsts: Ints) -> Ints:
    """From each node's own numbers for its devices."""
    columns: Ints = np.concatenate(devices) + np.repeat(firsts, list(map(len, devices)))
    return columns
