"""Folds one node's long history from columns, with the same outputs as minute by minute.

In most minutes no pod comes or goes, and every card is measured as in the minute before. A run of those is
attributed and booked once. Every other minute goes through the node fold as it would in a live cluster.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from common.times import HOUR_MS, MINUTE_MS
from schemas.records.columns import Column, scrapes_of
from schemas.records.fleet import FindingRecord, FleetRecord
from schemas.records.lifecycle import LifecycleRecord, Rules
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Track
from streams.folds.node.devices import Device
from streams.folds.node.fast.device_minutes import DeviceColumn, contradicted_minutes
from streams.folds.node.fast.steady_node import settled_tracks, steady_until_ms
from streams.folds.node.fold import NodeFold, NodeOutput
from streams.folds.node.occupancy import Holding, Stretch
from streams.folds.node.open_hour import Books
from streams.folds.node.state import NodeState
from streams.folds.node.utilisation_window import are_stalled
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
    minute = 0
    while True:
        due = (fold.next_minute_ms(start_ms + minute * MINUTE_MS) - start_ms) // MINUTE_MS
        if (minute := min(max(minute, due), with_records[bisect_left(with_records, minute)])) == count:
            return out
        now_ms = start_ms + minute * MINUTE_MS
        if not is_odd[minute] and (state := fold.nodes.get(node)):
            until_ms = steady_until_ms(state.occupancy, now_ms)
            stop = min(breaks[bisect_right(breaks, minute)], (until_ms - start_ms) // MINUTE_MS)
            plain = {each.device: each for each in devices if each.is_plain[minute]}
            if (records := _fold_run(fold, node, plain, slice(minute, stop), now_ms)) is not None:
                out += records
                minute = stop
                continue
        scrapes = scrapes_of(
            node, ((each.column, range(*each.firsts[minute : minute + 2].tolist())) for each in devices)
        )
        out += fold.step(now_ms, [*changes.get(now_ms, ()), *scrapes])
        minute += 1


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
    fold: NodeFold, node: str, plain: dict[str, DeviceColumn], run: slice, start_ms: int
) -> list[FleetRecord] | None:
    """None, with nothing changed, if these minutes must be taken one at a time. They lie within an hour."""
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
        out += _findings(holding, tracks[uid], plain, run, stretch, state.devices, rules)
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
    stretch: Stretch,
    labelled: Mapping[str, Device],
    rules: Rules,
) -> list[FindingRecord]:
    """The window gets every minute, and decides in those in which anything can come of it."""
    rules = holding.applied_rule.applied_to(rules)
    devices = [plain[track.device] for track in tracks if track.spans]
    judged = {each.device: each.judged(rules) for each in devices}
    is_measured = 0 < len(devices) == len(tracks)
    deciding = _deciding_minutes(holding, devices, run, rules) if is_measured else [run.start]

    records = []
    for low, high in pairwise(sorted({run.start, *(minute + 1 for minute in deciding), run.stop})):
        minutes = {device: own.packed(low, high) for device, own in judged.items()}
        end_ms = stretch.start_ms + (high - run.start) * MINUTE_MS
        holding.window.take(minutes, tracks, end_ms, rules, is_measured=is_measured)
        if high - 1 in deciding:
            worked = any(each.summaries.marks[high - 1] & WORKED for each in devices)
            for event in findings.decide(holding, stretch.node, {}, worked, end_ms, rules, labelled):
                records.append(FindingRecord(time_ms=end_ms - MINUTE_MS, event=event))
    return records


def _deciding_minutes(holding: Holding, devices: list[DeviceColumn], run: slice, rules: Rules) -> list[int]:
    """Of a pod whose devices are all measured, in the columns' count."""
    window, judged = holding.window, {each.device: each.judged(rules) for each in devices}
    may_change = np.zeros(run.stop - run.start, bool)
    for each in judged.values():
        may_change |= each.may_change[run]
    spinning = [each.spinning_watts[run] for each in judged.values() if each.spinning_watts is not None]
    if len(spinning) == len(devices):
        watts = np.max([each.summaries.peak_power_watts[run] for each in devices], axis=0)
        peak_watts = np.maximum.accumulate(np.maximum(watts, window.peak_power_watts))
        was_stalled = holding.finding is not None and holding.finding.finding == "stalled"
        may_change |= np.diff(are_stalled(np.max(spinning, axis=0), peak_watts), prepend=was_stalled)

    # The columns speak for a window only where it has the minutes that they have.
    held = window.minutes()
    earlier = {device: each.packed(run.start - held, run.start) for device, each in judged.items()}
    if held and (held > min(run.start, rules.window_minutes) or window.devices != earlier):
        may_change[: rules.window_minutes] = True
    elif lacking := rules.window_minutes - held:
        may_change[: lacking - 1] = holding.finding is not None
        may_change[lacking - 1 : lacking] = True
    may_change[-1] |= holding.pod.standby is not None  # it may run out just then
    return [run.start + minute for minute in may_change.nonzero()[0].tolist()]
