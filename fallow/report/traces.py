"""How hard a few pods' GPUs worked over time, for their charts.

Their nodes' samples go through the node fold's own measuring and attribution, so a chart shows what the
ledger was booked from, and has a gap wherever that says `unmeasured`.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from common.times import MINUTE_MS, floor_to
from connectors.recording.period import Period
from fallow.backtest.rerun import Changes, stored_days
from fallow.offline.pipeline import Folded
from fallow.report.axis import Axis
from schemas.events.ledger import State
from schemas.records.lifecycle import Ended, LifecycleRecord, Pod, Rules
from schemas.records.samples import Scrape
from sinks.ledger.totals import PodName
from streams.folds.node.attribution import Attribution, Track
from streams.folds.node.devices import Device, Measured, measure, still_shown
from streams.folds.node.fast.across_time import Run, fold_in_runs
from streams.folds.node.fast.steady_node import steady_until_ms
from streams.folds.node.minute_summary import ACTIVITY_SCALE
from streams.folds.node.occupancy import Occupancy, Stretch, cards_held, standby_reason
from streams.offline import steps, walk_minute


@dataclass
class Step:
    """One step of the axis. Times are of all the pod's GPUs together."""

    state_ms: Counter[State] = field(default_factory=Counter)
    activity_ms: float = 0.0
    peak: float | None = None  # None if nothing was measured

    @property
    def mean(self) -> float | None:
        measured_ms = self.state_ms.total() - self.state_ms["unmeasured"]
        return self.activity_ms / measured_ms if measured_ms else None


@dataclass
class Trace:
    axis: Axis
    steps: list[Step]
    gpus: float = 0.0  # the most cards that it held
    is_shared: bool = False  # other pods' work on the same card cannot be told from its own


def traces_of(names: Collection[PodName], done: Folded, changes: Changes) -> dict[PodName, Trace]:
    """Each covers the time from its first pod's start to its last pod's end."""
    stays = {node: list(_stays(records, names, done.period)) for node, records in changes.by_node.items()}
    traces = {}
    for name in names:
        axis = Axis.over(_span([stay for each in stays.values() for whose, stay in each if whose == name]))
        traces[name] = Trace(axis, [Step() for _ in range(axis.steps)])
    rules = done.settings.rules(0)
    for node in (node for node in stays if stays[node]):
        start_ms, end_ms = _span([stay for _, stay in stays[node]])
        watch, period = _Watch(rules, names), Period(start_ms, end_ms)
        records = [record for record in changes.by_node[node] if record.time_ms <= end_ms]
        if node in done.recording.shelves:
            parts: Iterable[list[_Held]] = (
                fold_in_runs(watch, day, rules) for day in stored_days(done, node, records, period)
            )
        else:
            inputs = heapq.merge(records, done.recording.scrapes_of(node, period), key=attrgetter("time_ms"))
            parts = steps(watch, inputs, period.closed_ms)
        for held in chain.from_iterable(parts):
            _add(traces[held.pod.namespace, held.pod.name], held)
    return traces


def _stays(
    records: Sequence[LifecycleRecord], names: Collection[PodName], period: Period
) -> Iterator[tuple[PodName, Period]]:
    """Of the named pods on one node, to the end of their last minute."""
    pods = [each for each in records if isinstance(each, Pod) and (each.namespace, each.name) in names]
    ended_ms = {each.uid: each.time_ms for each in records if isinstance(each, Ended)} if pods else {}
    for pod in pods:
        end_ms = floor_to(max(pod.time_ms, ended_ms.get(pod.uid, period.end_ms)), MINUTE_MS) + MINUTE_MS
        yield (pod.namespace, pod.name), Period(pod.time_ms, min(end_ms, period.end_ms))


def _span(stays: Sequence[Period]) -> Period:
    return Period(min(stay.start_ms for stay in stays), max(stay.end_ms for stay in stays))


class _Part(NamedTuple):
    """What was measured of a track in one stretch."""

    track: Track
    measured_ms: int = 0
    activity_ms: float = 0.0
    peak: float = 0.0
    is_busy: bool = False


class _Held(NamedTuple):
    pod: Pod
    stretch: Stretch  # within one minute
    parts: list[_Part]


@dataclass
class _Watch:
    """A fold of one node that books nothing and finds nothing, and gives the named pods' tracks."""

    rules: Rules
    names: Collection[PodName]
    occupancy: Occupancy = field(default_factory=Occupancy)
    devices: dict[str, Device] = field(default_factory=dict)

    def next_minute_ms(self, from_ms: int) -> int:
        is_wanted = self.devices or any(self._is_named(each.pod) for each in self.occupancy.holdings.values())
        return from_ms if is_wanted else self.occupancy.next_ending_minute_ms()

    def step(self, start_ms: int, records: Sequence[Scrape | Measured | LifecycleRecord]) -> list[_Held]:
        scrapes = [each for each in records if isinstance(each, Scrape)]
        spans = next((each.spans for each in records if isinstance(each, Measured)), None)
        spans = spans or measure(self.devices, scrapes, start_ms, self.rules)
        changes = [each for each in records if not isinstance(each, Scrape | Measured)]
        # Of the other pods, only one with named devices can bear on these, by sharing one.
        stretches = [
            each._replace(stays=[stay for stay in each.stays if stay.pod.devices or self._is_named(stay.pod)])
            for each in walk_minute(
                self.occupancy, start_ms, changes, still_shown(self.devices, start_ms, self.rules)
            )
        ]
        tracks = self.occupancy.tracks(stretches, Attribution(self.devices, spans, self.rules))
        self.occupancy.forget_ended(start_ms + MINUTE_MS)
        return [
            _Held(pod, each, [_part_of(track, each, self.rules) for track in tracks[pod.uid]])
            for each in stretches
            for pod, _ in each.stays
            if self._is_named(pod)
        ]

    def steady_until_ms(self, from_ms: int) -> int:
        return steady_until_ms(self.occupancy, from_ms)

    def take(self, run: Run) -> list[_Held] | None:
        if not (settled := run.settled(self.occupancy, self.devices, self.rules)):
            return None
        run.catch_up(self.devices)
        (whole, tracks), held = settled, []
        for pod in (pod for pod, _ in whole.stays if self._is_named(pod)):
            by_track = [_parts_of(track, run, self.rules) for track in tracks[pod.uid]]
            for start_ms, *parts in zip(range(run.start_ms, run.end_ms, MINUTE_MS), *by_track, strict=True):
                held.append(_Held(pod, whole._replace(start_ms=start_ms, end_ms=start_ms + MINUTE_MS), parts))
        return held

    def _is_named(self, pod: Pod) -> bool:
        return (pod.namespace, pod.name) in self.names


def _part_of(track: Track, stretch: Stretch, rules: Rules) -> _Part:
    measured_ms, activity_ms, peak = 0, 0.0, 0.0
    for span in track.spans:
        if (length_ms := min(span.end_ms, stretch.end_ms) - max(span.start_ms, stretch.start_ms)) > 0:
            measured_ms += length_ms
            activity_ms += span.activity * length_ms
            peak = max(span.activity, peak)
    return _Part(track, measured_ms, activity_ms, peak, track.summary.peak >= rules.threshold)


def _parts_of(track: Track, run: Run, rules: Rules) -> list[_Part]:
    """One for each minute."""
    if not track.spans:
        return [_Part(track)] * (run.minutes.stop - run.minutes.start)
    summaries = run.columns[track.device].summaries
    minutes = zip(
        summaries.activity_ms[run.minutes].tolist(), summaries.peak[run.minutes].tolist(), strict=True
    )
    return [
        _Part(track, MINUTE_MS, ms / ACTIVITY_SCALE, peak, peak >= rules.threshold) for ms, peak in minutes
    ]


def _add(trace: Trace, held: _Held) -> None:
    pod, stretch, parts = held
    start_ms, end_ms = stretch.start_ms, stretch.end_ms
    if not trace.axis.period.start_ms <= start_ms < trace.axis.period.end_ms:
        return
    step = trace.steps[trace.axis.step_of(start_ms)]
    if not step.state_ms:
        trace.gpus = max(trace.gpus, float(cards_held(pod, stretch.node, stretch.sharers)))
    quiet: State = "standby" if standby_reason(pod, start_ms) else "idle"
    for track, measured_ms, activity_ms, peak, is_busy in parts:
        trace.is_shared |= stretch.node.pool(track.resource).replicas > 1 or any(
            len(stretch.sharers.get(device.name, ())) > 1 for device in track.claimed
        )
        if measured_ms:
            step.activity_ms += activity_ms * track.units
            step.peak = max(peak, step.peak or 0.0)
        step.state_ms["busy" if is_busy else quiet] += measured_ms * track.units
        step.state_ms["unmeasured"] += (end_ms - start_ms - measured_ms) * track.units
