"""Measures a minute of all the nodes with steady exporters at once, as columns, and folds the steady nodes.

Python then spends a few steps on each of those nodes and its held cards, and none on a sample.
"""

from array import array
from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import accumulate, compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from common.times import MINUTE_MS
from schemas.records.columns import Bools, Floats, Ints
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Rules
from schemas.records.samples import HIGHEST_VALUE, SIGNALS, DeviceLabels, Scrape
from streams.folds.node.devices import Spans
from streams.folds.node.fast.steady_exporter import SteadyExporter, steady_exporter_of
from streams.folds.node.fast.steady_node import BUSY, TRACK_COLUMNS, SteadyNode, steady_node_of
from streams.folds.node.minute_summary import Levels, MinuteSummaries, summarise_columns
from streams.folds.node.state import NodeState
from streams.folds.node.usage import UsageMeter
from streams.folds.node.utilisation_window import moods_of, pack
from streams.rules.work import ABSENT, WORKED, has_moved, pulse_of

_TIME_MS = attrgetter("time_ms")


class Folded(NamedTuple):
    """By node. One that is in neither has something unusual in its scrapes, and is left as it was."""

    events: dict[str, list[FindingRecord]]  # of those that are steady, and done with
    spans: dict[str, Spans]  # of those whose devices have taken in the minute, and nothing else has


class _NodeMinute(Struct, gc=False):
    node: str
    state: NodeState
    exporter: SteadyExporter
    scrapes: list[Scrape]  # oldest first, and such as `exporter` expects
    labels: list[list[DeviceLabels]] | None  # of `labels_in`, unless it `keeps_labels`
    first: int = 0  # of its columns


class _Columns:
    """A minute of nodes that have as many scrapes. Each device has a column, and each scrape a row."""

    def __init__(self, nodes: list[_NodeMinute], start_ms: int, rules: Rules) -> None:
        counts = [len(each.exporter.keys) for each in nodes]
        self.firsts = [0, *accumulate(counts[:-1])]  # each node's first column
        cube = _cube(nodes)
        tables = dict(zip(SIGNALS, cube, strict=True))
        self.levels, self.pulses = Levels.of(tables), pulse_of(tables)

        self.edges_ms = edges_ms = np.empty((len(nodes[0].scrapes) + 2, len(nodes)), np.int64)  # by node
        edges_ms[0], edges_ms[-1] = start_ms, start_ms + MINUTE_MS
        edges_ms[1:-1] = [[each.scrapes[row].time_ms for each in nodes] for row in range(len(edges_ms) - 2)]
        self.summaries = summarise_columns(self.levels, (edges_ms[1:] - edges_ms[:-1]).repeat(counts, axis=1))

        has_signal = cube >= 0
        is_usual = (has_signal[:, 1:] == has_signal[:, :1]).all(axis=(0, 1))
        is_usual &= ~_are_contradicted(
            self.summaries, _joined([each.exporter.cards for each in nodes]), rules
        )
        moves = has_moved(self.pulses[:-1], self.pulses[1:], dict(zip(SIGNALS, cube[:, 1:], strict=True)))
        by_node = np.logical_and.reduceat([is_usual, moves.all(axis=0)], self.firsts, axis=1)
        self.are_usual, self.have_moved = by_node.tolist()

    def measure(self, number: int, minute: _NodeMinute) -> Spans:
        """Of that node, whose devices take in the minute."""
        exporter, scrapes = minute.exporter, minute.scrapes
        own = slice(minute.first, minute.first + len(exporter.keys))
        labels = minute.labels or [exporter.labels] * (1 + len(scrapes))
        levels = Levels._make([each[:, own] for each in self.levels])
        spans = exporter.spans(self.edges_ms[:, number].tolist(), labels, levels)
        exporter.relabel(scrapes[-1], labels[-1])
        pulses = self.pulses[-1, own].tolist()
        minute.state.read(exporter, scrapes, has_moved=self.have_moved[number], pulses=pulses)
        return spans


def fold_across_nodes(
    states: Mapping[str, NodeState],
    scrapes: Mapping[str, list[Scrape]],
    changed: Container[str],
    start_ms: int,
    rules: Rules,
    meter: UsageMeter | None,
) -> Folded:
    """`changed` has the nodes that have other records than scrapes."""
    alike: dict[int, list[_NodeMinute]] = defaultdict(list)
    for node, own in scrapes.items():
        state = states.get(node)
        if state and (minute := _minute_of(node, state, own, start_ms, rules, has_changed=node in changed)):
            alike[len(own)].append(minute)
    folded = Folded({}, {})
    for group in alike.values():
        _fold(group, start_ms, rules, meter, folded)
    return folded


def _minute_of(
    node: str, state: NodeState, scrapes: list[Scrape], start_ms: int, rules: Rules, *, has_changed: bool
) -> _NodeMinute | None:
    """None unless its exporter looks steady. The state keeps a steady node only if all else does too."""
    scrapes.sort(key=_TIME_MS)
    end_ms, labels = start_ms + MINUTE_MS, None
    exporter = state.steady_exporter = state.steady_exporter or steady_exporter_of(state.devices, scrapes[0])
    if not (exporter and exporter.expects(scrapes, end_ms, rules)):
        return None
    if not (exporter.keeps_labels(scrapes) or (labels := exporter.labels_in(scrapes))):
        return None
    if has_changed or labels:
        state.steady_node = None
    elif not state.steady_node:
        state.steady_node = steady_node_of(state.occupancy, state.devices, exporter.keys, start_ms, rules)
    if state.steady_node and state.steady_node.until_ms <= end_ms:
        state.steady_node = None
    return _NodeMinute(node, state, exporter, scrapes, labels)


def _fold(
    nodes: list[_NodeMinute], start_ms: int, rules: Rules, meter: UsageMeter | None, folded: Folded
) -> None:
    columns, end_ms = _Columns(nodes, start_ms, rules), start_ms + MINUTE_MS
    works = (columns.summaries.marks & WORKED).tolist()
    steady: list[tuple[_NodeMinute, SteadyNode]] = []
    for number, each in compress(enumerate(nodes), columns.are_usual):
        state, each.first = each.state, columns.firsts[number]
        steady_node = state.steady_node
        if steady_node and state.reporter.carries_on(
            steady_node.unrequested(works, each.first), start_ms, end_ms, rules
        ):
            state.read(each.exporter, each.scrapes, has_moved=columns.have_moved[number])
            steady.append((each, steady_node))
        else:
            folded.spans[each.node] = columns.measure(number, each)
    if steady:
        folded.events.update(_fold_steady(steady, columns.summaries, start_ms, rules, meter))


def _fold_steady(
    nodes: list[tuple[_NodeMinute, SteadyNode]],
    summaries: MinuteSummaries,
    start_ms: int,
    rules: Rules,
    meter: UsageMeter | None,
) -> dict[str, list[FindingRecord]]:
    end_ms, firsts = start_ms + MINUTE_MS, np.array([each.first for each, _ in nodes])
    tables = [steady_node.track_table for _, steady_node in nodes]
    counts = np.array(list(map(len, tables))) // TRACK_COLUMNS
    devices, thresholds, reached_watts = _joined(tables).reshape(-1, TRACK_COLUMNS).T
    columns = devices.astype(np.int64) + firsts.repeat(counts)
    tracks, ends = MinuteSummaries._make([each[columns] for each in summaries]), counts.cumsum()
    for track in np.flatnonzero(tracks.peak_power_watts > reached_watts).tolist():
        owner, watts = ends.searchsorted(track, "right"), tracks.peak_power_watts.item(track)
        nodes[owner][1].note_power(track - ends.item(owner) + counts.item(owner), watts)
    minutes = iter(pack(tracks, thresholds).tolist())
    moods = (moods_of(tracks, thresholds) | BUSY * (tracks.peak >= rules.threshold)).tolist()
    events, low = {}, 0
    for (each, steady_node), high in zip(nodes, ends.tolist(), strict=True):
        events[each.node] = steady_node.take(minutes, moods[low:high], each.state.hour(start_ms), end_ms)
        low = high
    if meter:
        rows = [steady_node.row_devices for _, steady_node in nodes]
        columns = _joined(rows) + firsts.repeat(list(map(len, rows)))
        measured_ms = np.full(len(columns), MINUTE_MS)
        levels = np.array([summaries.activity_ms[columns], measured_ms, summaries.memory_mib[columns]], float)
        meter.read_many([steady_node.weights for _, steady_node in nodes], levels)
    return events


def _are_contradicted(summaries: MinuteSummaries, cards: Ints, rules: Rules) -> Bools:
    """`cards` are those of the exporters."""
    back, limits_watts = cards.reshape(-1, 2).T
    peak, watts = summaries.peak, summaries.peak_power_watts
    if back.any():
        firsts, peak, watts = np.arange(len(back)) - back, peak.copy(), watts.copy()
        np.maximum.at(peak, firsts, summaries.peak)
        np.maximum.at(watts, firsts, summaries.peak_power_watts)
        peak, watts = peak[firsts], watts[firsts]
    return summaries.are_contradicted(peak, watts, limits_watts, rules.threshold)


def _cube(nodes: list[_NodeMinute]) -> Floats:
    """By signal, scrape and device. The first scrape is what stands from the minute before."""
    packed = [each.exporter.last.values for each in nodes]
    for number in range(count := len(nodes[0].scrapes)):
        packed += [each.scrapes[number].values for each in nodes]
    rows = np.frombuffer(b"".join(packed), "<f8").reshape(1 + count, -1, len(SIGNALS))
    cube = rows.transpose(2, 0, 1).copy()
    cube[~((cube >= 0) & (cube <= HIGHEST_VALUE))] = ABSENT
    return cube


def _joined(arrays: "list[array[Any]]") -> NDArray[Any]:
    """Many small arrays are joined several times faster as bytes than by numpy."""
    return np.frombuffer(b"".join(arrays), arrays[0].typecode)
