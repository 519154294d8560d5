"""Folds one node's long history from columns, with the same outputs as minute by minute.

In most minutes no pod comes or goes, and every card is measured as in the minute before. A run of those is
attributed and booked once. Every other minute goes through the node fold as it would in a live cluster.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from common.times import HOUR_MS, MINUTE_MS
from schemas.records.columns import Column, scrapes_of
from schemas.records.fleet import FindingRecord, FleetRecord
from schemas.records.lifecycle import LifecycleRecord, Rules
from streams.folds import Fold
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Track
from streams.folds.node.devices import Device, Measured
from streams.folds.node.fast.device_minutes import DeviceColumn, contradicted_minutes
from streams.folds.node.fast.steady_node import Settled, settled_tracks, steady_until_ms
from streams.folds.node.fold import NodeFold, NodeOutput
from streams.folds.node.occupancy import Holding, Occupancy, Stretch
from streams.folds.node.utilisation_window import are_stalled
from streams.rules.work import WORKED


class Run(NamedTuple):
    """Minutes of one hour that have no record but samples, and in which these devices are plain."""

    plain: dict[str, DeviceColumn]
    minutes: slice  # in the columns' count
    start_ms: int

    @property
    def end_ms(self) -> int:
        return int(self.start_ms + (self.minutes.stop - self.minutes.start) * MINUTE_MS)

    def settled(self, occupancy: Occupancy, devices: dict[str, Device], rules: Rules) -> Settled | None:
        """None if these minutes must be taken one at a time."""
        has_claims = any(each.pod.devices for each in occupancy.holdings.values())
        if has_claims or not _go_on_from(self.plain, devices, self.minutes.start):
            return None
        return settled_tracks(occupancy, devices, self.start_ms, self.end_ms, rules)

    def catch_up(self, devices: dict[str, Device]) -> None:
        for key, device in devices.items():
            devices[key] = self.plain[key].caught_up(device, self.minutes)


class RunFold(Fold, Protocol):
    """A fold of one node that can also take a run, and a minute that is `Measured`."""

    @property
    def devices(self) -> dict[str, Device]: ...

    def steady_until_ms(self, from_ms: int) -> int: ...

    def take(self, run: Run) -> list[Any] | None:
        """None, with nothing changed, if its minutes must be taken one at a time."""


class Stored(NamedTuple):
    """Some whole minutes of one node's history."""

    node: str
    changes: Mapping[int, Sequence[LifecycleRecord]]  # by minute
    columns: list[Column]
    start_ms: int
    end_ms: int


def fold_columns(fold: NodeFold, stored: Stored) -> list[NodeOutput]:
    """`fold` holds this node alone, and has its rules."""
    assert fold.rules
    return fold_in_runs(_NodeRuns(fold, stored.node), stored, fold.rules)


def fold_in_runs(fold: RunFold, stored: Stored, rules: Rules) -> list[Any]:
    node, changes, columns, start_ms, end_ms = stored
    edges_ms = np.arange(start_ms, end_ms + 1, MINUTE_MS)
    devices = [DeviceColumn(column, edges_ms, rules) for column in columns]
    count = len(edges_ms) - 1
    is_plain = np.array([each.is_plain for each in devices], bool).reshape(-1, count)
    is_read = np.array([np.diff(each.firsts) > 0 for each in devices], bool).reshape(-1, count)
    is_measured = np.array([each.is_measured for each in devices], bool).reshape(-1, count)
    has_change = np.array([edge_ms in changes for edge_ms in range(start_ms, end_ms, MINUTE_MS)], bool)
    is_in_doubt = (is_read & ~is_measured).any(axis=0)
    is_in_doubt |= contradicted_minutes(devices, rules.threshold).reshape(-1, count).any(axis=0)
    is_odd = has_change | is_in_doubt | (is_read & ~is_plain).any(axis=0)
    starts_anew = is_odd | np.diff(is_plain, prepend=False).any(axis=0) | (edges_ms[:-1] % HOUR_MS == 0)
    breaks = [*np.flatnonzero(starts_anew).tolist(), count]
    with_records = [*np.flatnonzero(has_change | is_read.any(axis=0)).tolist(), count]

    out: list[Any] = []
    minute = 0
    while True:
        due = (fold.next_minute_ms(start_ms + minute * MINUTE_MS) - start_ms) // MINUTE_MS
        if (minute := min(max(minute, due), with_records[bisect_left(with_records, minute)])) == count:
            return out
        now_ms = start_ms + minute * MINUTE_MS
        if not is_odd[minute]:
            steady = (fold.steady_until_ms(now_ms) - start_ms) // MINUTE_MS
            stop = min(breaks[bisect_right(breaks, minute)], steady)
            plain = {each.device: each for each in devices if each.is_plain[minute]}
            if minute < stop and (taken := fold.take(Run(plain, slice(minute, stop), now_ms))) is not None:
                out += taken
                minute = stop
                continue
        own = [] if is_in_doubt[minute] else list(compress(devices, is_measured[:, minute].tolist()))
        measured = _measured(node, own, minute, fold.devices)
        samples = [measured] if measured else scrapes_of(node, columns, now_ms, now_ms + MINUTE_MS)
        out += fold.step(now_ms, [*changes.get(now_ms, ()), *samples])
        minute += 1


def _measured(
    node: str, columns: list[DeviceColumn], minute: int, devices: dict[str, Device]
) -> Measured | None:
    """Of one minute, in which these are measured. None, with the devices unchanged, unless they are all."""
    by_key = {each.device: each for each in columns}
    if not (devices and _go_on_from(by_key, devices, minute)):
        return None
    if any(len(each.standing) > 1 for each in devices.values()):
        return None
    run = slice(minute, minute + 1)
    for key, device in devices.items():
        devices[key] = by_key[key].caught_up(device, run)
    return Measured(node, {key: by_key[key].spans(minute) for key in sorted(by_key)})


def _go_on_from(columns: dict[str, DeviceColumn], devices: dict[str, Device], minute: int) -> bool:
    return columns.keys() == devices.keys() and all(
        columns[key].goes_on_from(device, minute) for key, device in devices.items()
    )


class _NodeRuns:
    def __init__(self, fold: NodeFold, node: str) -> None:
        self._fold, self._node = fold, node

    @property
    def devices(self) -> dict[str, Device]:
        state = self._fold.nodes.get(self._node)
        return state.devices if state else {}

    def next_minute_ms(self, from_ms: int) -> int:
        return self._fold.next_minute_ms(from_ms)

    def step(self, start_ms: int, records: Sequence[Any]) -> list[NodeOutput]:
        return self._fold.step(start_ms, records)

    def steady_until_ms(self, from_ms: int) -> int:
        state = self._fold.nodes.get(self._node)
        return steady_until_ms(state.occupancy, from_ms) if state else from_ms

    def take(self, run: Run) -> list[FleetRecord] | None:
        return _fold_run(self._fold, self._node, run)


class _RunTrack(Track):
    """It is busy in some minutes and not in others."""

    busy_minutes: int = 0

    def busy_ms(self, measured_ms: int, threshold: float) -> int:
        return self.busy_minutes * MINUTE_MS


def _fold_run(fold: NodeFold, node: str, whole: Run) -> list[FleetRecord] | None:
    state, rules = fold.nodes[node], fold.rules
    assert rules
    if rules.usage or rules.provisional_minutes:
        return None
    if not (settled := whole.settled(state.occupancy, state.devices, rules)):
        return None
    (plain, run, start_ms), end_ms, (stretch, tracks) = whole, whole.end_ms, settled
    left = unrequested.unclaimed(plain, [stretch], tracks)
    worked = {key: plain[key].summaries.marks[run] & WORKED > 0 for key in left.devices}
    is_unexplained = sum(worked.values()) > left.allowance
    found = {key: own for key in worked if (own := worked[key] & is_unexplained).any()}
    if not (all(own.all() for own in found.values()) and state.reporter.carries_on(found, end_ms, rules)):
        return None

    def counted(track: Track) -> Track:
        busy = plain[track.device].busy_minutes(run, rules.threshold) if track.spans else 0
        return _RunTrack(track.resource, track.units, track.device, track.spans, busy_minutes=busy)

    books = state.hour(start_ms)
    gpu_states.book(books, stretch, {uid: list(map(counted, own)) for uid, own in tracks.items()}, rules)
    out: list[FleetRecord] = []
    for uid, holding in state.occupancy.holdings.items():
        out += _findings(holding, tracks[uid], plain, run, stretch, state.devices, rules)
    out.sort(key=lambda record: record.time_ms)
    if end_ms % HOUR_MS == 0:
        out.append(books.tally(end_ms - MINUTE_MS, rules.cluster, node, provisional=False))
        out += state.close_hour(node, end_ms - MINUTE_MS, end_ms, rules)
        state.books = None
    whole.catch_up(state.devices)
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
