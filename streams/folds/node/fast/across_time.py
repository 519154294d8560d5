"""Folds one node's long history from columns, with the same outputs as minute by minute.

In most minutes no pod comes or goes, and every card is measured as in the minute before. A run of those is
attributed and booked once. Every other minute goes through the node fold as it would in a live cluster: with
spans that are cut from the columns, or sample by sample if a card is in doubt.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from common.times import HOUR_MS, MINUTE_MS
from schemas.records.columns import Bools, Column, scrapes_of
from schemas.records.fleet import FindingRecord, FleetRecord
from schemas.records.lifecycle import LifecycleRecord, Rules
from streams.folds import Fold
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Track
from streams.folds.node.devices import Device, Measured, Spans
from streams.folds.node.fast.device_minutes import DeviceColumn, contradicted_minutes
from streams.folds.node.fast.steady_node import Settled, settled_tracks, steady_until_ms
from streams.folds.node.fold import NodeFold, NodeOutput
from streams.folds.node.occupancy import Holding, Occupancy, Stretch
from streams.folds.node.utilisation_window import are_stalled
from streams.rules.work import WORKED


class Run(NamedTuple):
    """Minutes in which these devices are measured, and no others are read.

    Those that a fold takes at once are of one hour, have no record but samples, and are plain.
    """

    columns: dict[str, DeviceColumn]
    minutes: slice  # in the columns' count
    start_ms: int

    @property
    def end_ms(self) -> int:
        return int(self.start_ms + (self.minutes.stop - self.minutes.start) * MINUTE_MS)

    def settled(self, occupancy: Occupancy, devices: dict[str, Device], rules: Rules) -> Settled | None:
        """None if these minutes must be taken one at a time."""
        has_claims = any(each.pod.devices for each in occupancy.holdings.values())
        if has_claims or not self.goes_on_from(devices):
            return None
        return settled_tracks(occupancy, devices, self.start_ms, self.end_ms, rules)

    def goes_on_from(self, devices: dict[str, Device]) -> bool:
        return self.columns.keys() == devices.keys() and all(
            self.columns[key].goes_on_from(device, self.minutes.start) for key, device in devices.items()
        )

    def measure(self, minute: int, devices: dict[str, Device]) -> Spans:
        """The devices take in its labels, and leave its values to `catch_up`."""
        spans = {}
        for key in sorted(devices):
            spans[key] = own = self.columns[key].spans(minute)
            devices[key].holders, devices[key].read_ms = own[-1].holders, own[-1].read_ms
        return spans

    def catch_up(self, devices: dict[str, Device]) -> None:
        for key, device in devices.items():
            devices[key] = self.columns[key].caught_up(device, self.minutes)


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


class _Calendar:
    """What kind each minute of a node's history is. Minutes are in the columns' count."""

    def __init__(self, stored: Stored, rules: Rules) -> None:
        edges_ms = np.arange(stored.start_ms, stored.end_ms + 1, MINUTE_MS)
        self.starts_ms: list[int] = edges_ms[:-1].tolist()
        self._columns = columns = [DeviceColumn(column, edges_ms, rules) for column in stored.columns]

        def by_device(rows: Sequence[Bools] | Bools) -> Bools:
            return np.array(rows, bool).reshape(-1, len(self.starts_ms))

        def firsts(is_first: Bools) -> list[int]:
            return [*np.flatnonzero(is_first).tolist(), len(self.starts_ms)]

        self._is_measured = is_measured = by_device([each.is_measured for each in columns])
        is_plain = by_device([each.is_plain for each in columns])
        is_read = by_device([np.diff(each.firsts) > 0 for each in columns])
        has_change = np.array([start_ms in stored.changes for start_ms in self.starts_ms], bool)
        is_contradicted = by_device(contradicted_minutes(columns, rules.threshold))
        self.is_in_doubt: Bools = np.logical_or.reduce(is_contradicted | is_read & ~is_measured)
        self.is_odd = has_change | self.is_in_doubt | (is_read & ~is_plain).any(axis=0)
        starts_anew = np.diff(is_plain, prepend=False).any(axis=0) | (edges_ms[:-1] % HOUR_MS == 0)
        self._plain_stops = firsts(self.is_odd | starts_anew)
        self._odd_stops = firsts(
            ~self.is_odd | self.is_in_doubt | np.diff(is_measured, prepend=False).any(axis=0)
        )
        self._with_records = firsts(has_change | is_read.any(axis=0))

    def next_with_records(self, minute: int) -> int:
        return self._with_records[bisect_left(self._with_records, minute)]

    def plain_stop(self, minute: int) -> int:
        """Of the run from a minute that is not odd."""
        return self._plain_stops[bisect_right(self._plain_stops, minute)]

    def odd_stop(self, minute: int) -> int:
        """Of this minute and the odd ones that follow, as long as the same devices are measured."""
        return self._odd_stops[bisect_right(self._odd_stops, minute)]

    def run(self, minute: int, stop: int) -> Run:
        measured = compress(self._columns, self._is_measured[:, minute].tolist())
        return Run({each.device: each for each in measured}, slice(minute, stop), self.starts_ms[minute])


def fold_in_runs(fold: RunFold, stored: Stored, rules: Rules) -> list[Any]:
    node, changes, columns, start_ms, _ = stored
    calendar, minute = _Calendar(stored, rules), 0
    out: list[Any] = []
    while True:
        due = (fold.next_minute_ms(start_ms + minute * MINUTE_MS) - start_ms) // MINUTE_MS
        if (minute := min(max(minute, due), calendar.next_with_records(minute))) == len(calendar.starts_ms):
            return out
        now_ms = calendar.starts_ms[minute]
        if not calendar.is_odd[minute]:
            stop = min(calendar.plain_stop(minute), (fold.steady_until_ms(now_ms) - start_ms) // MINUTE_MS)
            if minute < stop and (taken := fold.take(calendar.run(minute, stop))) is not None:
                out += taken
                minute = stop
                continue
        run, devices = calendar.run(minute, calendar.odd_stop(minute)), fold.devices
        has_one_reading = {len(each.standing) for each in devices.values()} == {1}
        if calendar.is_in_doubt[minute] or not (has_one_reading and run.goes_on_from(devices)):
            scrapes = scrapes_of(node, columns, now_ms, now_ms + MINUTE_MS)
            out += fold.step(now_ms, [*changes.get(now_ms, ()), *scrapes])
            minute += 1
            continue
        for own, now_ms in enumerate(calendar.starts_ms[run.minutes], minute):
            out += fold.step(now_ms, [*changes.get(now_ms, ()), Measured(node, run.measure(own, devices))])
        run.catch_up(devices)
        minute = run.minutes.stop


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
    is_constant = all(own.all() for own in found.values())
    if not (is_constant and state.reporter.carries_on(found, start_ms, end_ms, rules)):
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
