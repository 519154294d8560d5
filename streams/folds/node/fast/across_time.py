"""Folds one node's long history from columns, with the same outputs as minute by minute.

In most minutes no pod comes or goes, and every card is measured as in the minute before. A run of those is
attributed and booked once. Every other minute goes through the node fold as it would in a live cluster.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from common.times import HOUR_MS, MINUTE_MS
from schemas.records.columns import Column
from schemas.records.fleet import FindingRecord, FleetRecord
from schemas.records.lifecycle import LifecycleRecord, Rules
from schemas.records.samples import Scrape
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Track
from streams.folds.node.devices import Device
from streams.folds.node.fast.device_minutes import DeviceColumn, contradicted_minutes
from streams.folds.node.fast.steady_node import settled_tracks, steady_until_ms
from streams.folds.node.fold import NodeFold, NodeOutput
from streams.folds.node.occupancy import Holding, Stretch
from streams.folds.node.open_hour import Books
from streams.folds.node.state import NodeState
from streams.folds.node.utilisation_window import MINUTE_BYTES, unpack
from streams.rules.work import WORKED


def fold_columns(
    fold: NodeFold,
    node: str,
    changes: Mapping[int, Sequence[LifecycleRecord]],
    columns: list[Column],
    start_ms: int,
    end_ms: int,
) -> list[NodeOutput]:
    """Folds whole minutes. `fold` holds this node alone, and has its rules. `changes` are by minute."""
    assert fold.rules
    edges_ms = np.arange(start_ms, end_ms + 1, MINUTE_MS)
    devices = [DeviceColumn(column, edges_ms, fold.rules) for column in columns]
    count = len(edges_ms) - 1
    is_plain = np.array([each.is_plain for each in devices], bool).reshape(-1, count)
    is_read = np.array([np.diff(each.firsts) > 0 for each in devices], bool).reshape(-1, count)
    has_change = np.isin(edges_ms[:-1], list(changes))
    is_odd = has_change | (is_read & ~is_plain).any(axis=0)
    is_odd |= contradicted_minutes(devices, fold.rules.threshold).reshape(-1, count).any(axis=0)
    starts_anew = is_odd | np.diff(is_plain, prepend=False).any(axis=0) | (edges_ms[:-1] % HOUR_MS == 0)
    breaks = [*np.flatnonzero(starts_anew).tolist(), count]
    with_records = [*np.flatnonzero(has_change | is_read.any(axis=0)).tolist(), count]

    out: list[NodeOutput] = []
    minute = runs_since = 0
    while True:
        due = (fold.next_minute_ms(start_ms + minute * MINUTE_MS) - start_ms) // MINUTE_MS
        if (minute := min(max(minute, due), with_records[bisect_left(with_records, minute)])) == count:
            return out
        now_ms = start_ms + minute * MINUTE_MS
        if not is_odd[minute] and (state := fold.nodes.get(node)):
            until_ms = steady_until_ms(state.occupancy, now_ms)
            stop = min(breaks[bisect_right(breaks, minute)], (until_ms - start_ms) // MINUTE_MS)
            plain = {each.device: each for each in devices if each.is_plain[minute]}
            if (records := _fold_run(fold, node, plain, slice(minute, stop), now_ms, runs_since)) is not None:
                out += records
                minute = stop
                continue
        scrapes = [
            Scrape.of(time_ms, node, [reading])
            for each in devices
            for time_ms, reading in each.column.readings(range(each.firsts[minute], each.firsts[minute + 1]))
        ]
        out += fold.step(now_ms, [*changes.get(now_ms, ()), *scrapes])
        minute = runs_since = minute + 1


class _RunTrack(Track):
    """It is busy in some minutes and not in others."""

    busy_minutes: int = 0

    def busy_ms(self, measured_ms: int, threshold: float) -> int:
        return self.busy_minutes * MINUTE_MS


def _is_simple(state: NodeState, plain: dict[str, DeviceColumn], run: slice) -> bool:
    if plain.keys() != state.devices.keys():
        return False
    for key, device in state.devices.items():
        ((_, last),) = plain[key].column.readings([int(plain[key].firsts[run.start]) - 1])
        if not device.has_pulse_of(last.values):
            return False
    return not any(each.pod.devices for each in state.occupancy.holdings.values())


def _fold_run(
    fold: NodeFold, node: str, plain: dict[str, DeviceColumn], run: slice, start_ms: int, runs_since: int
) -> list[FleetRecord] | None:
    """None, with nothing changed, if these minutes must be taken one at a time. They lie within an hour.

    No minute has been taken by itself from `runs_since` on.
    """
    state, rules = fold.nodes[node], fold.rules
    assert rules
    if run.stop <= run.start or rules.usage or rules.provisional_minutes or not _is_simple(state, plain, run):
        return None
    end_ms = start_ms + (run.stop - run.start) * MINUTE_MS
    if not (settled := settled_tracks(state.occupancy, state.devices, start_ms, end_ms, rules)):
        return None
    stretch, tracks = settled
    left = unrequested.unclaimed(plain, [stretch], tracks)
    worked = {key: plain[key].summaries.marks[run] & WORKED > 0 for key in left.devices}
    is_unexplained = sum(worked.values()) > left.allowance
    found = {key: own for key in worked if (own := worked[key] & is_unexplained).any()}
    if not (all(own.all() for own in found.values()) and state.reporter.carries_on(found, end_ms, rules)):
        return None

    def counted(track: Track) -> Track:
        busy = plain[track.device].busy_minutes(run, rules.threshold) if track.spans else 0
        return _RunTrack(track.resource, track.units, track.device, track.spans, busy_minutes=busy)

    state.books = state.books or Books(start_ms)
    gpu_states.book(
        state.books, stretch, {uid: list(map(counted, own)) for uid, own in tracks.items()}, rules
    )
    out: list[FleetRecord] = []
    for uid, holding in state.occupancy.holdings.items():
        out += _findings(holding, tracks[uid], plain, run, runs_since, stretch, state.devices, rules)
    out.sort(key=lambda record: record.time_ms)
    if end_ms % HOUR_MS == 0:
        out.append(state.books.tally(end_ms - MINUTE_MS, rules.cluster, node, provisional=False))
        out += state.close_hour(node, end_ms - MINUTE_MS, end_ms, rules)
        state.books = None
    for key, device in state.devices.items():
        plain[key].catch_up(device, run)
    state.asleep_since_ms = fold.due_ms[node] = end_ms
    return out


def _findings(
    holding: Holding,
    tracks: list[Track],
    plain: dict[str, DeviceColumn],
    run: slice,
    runs_since: int,
    stretch: Stretch,
    labelled: Mapping[str, Device],
    rules: Rules,
) -> list[FindingRecord]:
    """The window gets every minute, and decides in those in which anything can come of it."""
    rules = holding.applied_rule.applied_to(rules)
    devices = [plain[track.device] for track in tracks if track.spans]
    summaries = {each.device: each.packed(run, rules.threshold) for each in devices}
    may_change = np.arange(run.start, run.stop) < runs_since + rules.window_minutes
    for each in devices:
        may_change |= each.changing_minutes(rules.threshold, rules.window_minutes)[run]
    may_change[-1] = True

    records = []
    for low, high in pairwise([0, *(np.flatnonzero(may_change) + 1).tolist()]):
        minutes = {device: own[low * MINUTE_BYTES : high * MINUTE_BYTES] for device, own in summaries.items()}
        end_ms = stretch.start_ms + high * MINUTE_MS
        holding.window.take(minutes, tracks, end_ms, rules, is_measured=len(devices) == len(tracks))
        worked = any(unpack(own[-MINUTE_BYTES:]).marks[0] & WORKED for own in minutes.values())
        for event in findings.decide(holding, stretch.node, {}, worked, end_ms, rules, labelled):
            records.append(FindingRecord(time_ms=end_ms - MINUTE_MS, event=event))
    return records
