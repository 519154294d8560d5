"""How hard a few pods' GPUs worked over time, for their charts.

Their nodes' samples go through the node fold's own measuring and attribution, so a chart shows what the
ledger was booked from, and has a gap wherever that says `unmeasured`.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from connectors.recording.period import Period
from fallow.backtest.rerun import Changes
from fallow.folding import Folded
from fallow.minutes import steps
from fallow.report.axis import Axis
from schemas.ledger import State
from schemas.lifecycle import Ended, LifecycleRecord, Pod, Rules, Stop
from schemas.samples import Scrape
from schemas.times import MINUTE_MS, floor_to
from streams.folds.attribution import Attribution, Track
from streams.folds.devices import FORGET_AFTER_MS, Device, measure
from streams.folds.node import tracks_of
from streams.folds.occupancy import Occupancy, Stretch, cards_held, standby_reason

PodName = tuple[str, str]  # its namespace and name, which several pods may have had in turn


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
    steps: list[Step]
    pod: Pod | None = None  # its last record
    gpus: float = 0.0  # the most cards that it held
    is_shared: bool = False  # other pods' work on the same card cannot be told from its own


def traces_of(names: Collection[PodName], done: Folded, changes: Changes, axis: Axis) -> dict[PodName, Trace]:
    traces = {name: Trace([Step() for _ in range(axis.steps)]) for name in names}
    rules = done.settings.rules(0)
    for node, records in changes.by_node.items():
        if not (stay := _stay(records, names, done.period)):
            continue
        inputs = heapq.merge(
            (record for record in records if record.time_ms <= stay.end_ms),
            done.recording.scrapes_of(node, stay),
            key=attrgetter("time_ms"),
        )
        for held in steps(_Watch(rules, names), inputs, stay.closed_ms):
            for pod, stretch, tracks in held:
                _add(traces[pod.namespace, pod.name], axis, pod, stretch, tracks, rules)
    return traces


def _stay(records: Sequence[LifecycleRecord], names: Collection[PodName], period: Period) -> Period | None:
    """The part of the period that bears on these pods on one node, with time to learn its devices' state."""
    pods = [each for each in records if isinstance(each, Pod) and (each.namespace, each.name) in names]
    if not pods:
        return None
    ended_ms = {each.uid: each.time_ms for each in records if isinstance(each, Ended)}
    end_ms = max(max(pod.time_ms, ended_ms.get(pod.uid, period.end_ms)) for pod in pods)
    start_ms = max(period.start_ms, pods[0].time_ms - FORGET_AFTER_MS)
    return Period(start_ms, min(period.end_ms, floor_to(end_ms, MINUTE_MS) + MINUTE_MS))


@dataclass
class _Watch:
    """A fold of one node that books nothing and finds nothing, and gives the named pods' tracks."""

    rules: Rules
    names: Collection[PodName]
    occupancy: Occupancy = field(default_factory=Occupancy)
    devices: dict[str, Device] = field(default_factory=dict)

    def next_minute_ms(self, from_ms: int) -> int:
        is_wanted = self.devices or any(self._is_named(each.pod) for each in self.occupancy.holdings.values())
        return from_ms if is_wanted else floor_to(self.occupancy.next_end_ms(), MINUTE_MS)

    def step(
        self, start_ms: int, records: Sequence[Scrape | LifecycleRecord]
    ) -> list[tuple[Pod, Stretch, list[Track]]]:
        occupancy = self.occupancy
        end_ms = next((each.time_ms for each in records if isinstance(each, Stop)), start_ms + MINUTE_MS)
        scrapes = [each for each in records if isinstance(each, Scrape)]
        spans = measure(self.devices, scrapes, start_ms, self.rules)
        changes = [each for each in records if not isinstance(each, Scrape | Rules | Stop)]
        changes.sort(key=lambda change: (change.time_ms, change.sequence))
        stretches = occupancy.walk(changes, start_ms, end_ms)
        held = list(self._held(stretches))
        tracks = tracks_of(occupancy, stretches, Attribution(self.devices, spans, self.rules)) if held else {}

        if occupancy.machine and not occupancy.machine.lasts_past(end_ms - 1):
            occupancy.machine = None
        for uid in [uid for uid, each in occupancy.holdings.items() if not each.lasts_past(end_ms - 1)]:
            occupancy.depart(uid, end_ms)
        return [(pod, stretch, tracks[pod.uid]) for pod, stretch in held]

    def _held(self, stretches: list[Stretch]) -> Iterator[tuple[Pod, Stretch]]:
        return ((pod, stretch) for stretch in stretches for pod, _ in stretch.stays if self._is_named(pod))

    def _is_named(self, pod: Pod) -> bool:
        return (pod.namespace, pod.name) in self.names


def _add(trace: Trace, axis: Axis, pod: Pod, stretch: Stretch, tracks: list[Track], rules: Rules) -> None:
    if trace.pod is None or pod.time_ms > trace.pod.time_ms:
        trace.pod = pod
        trace.gpus = max(trace.gpus, float(cards_held(pod, stretch.node, stretch.sharers)))
    step, start_ms, end_ms = trace.steps[axis.index(stretch.start_ms)], stretch.start_ms, stretch.end_ms
    quiet: State = "standby" if standby_reason(pod, start_ms) else "idle"
    for track in tracks:
        trace.is_shared |= stretch.node.pool(track.resource).replicas > 1 or any(
            len(stretch.sharers.get(device.name, ())) > 1 for device in track.claimed
        )
        measured_ms = 0
        for span in track.spans:
            if (length_ms := min(span.end_ms, end_ms) - max(span.start_ms, start_ms)) > 0:
                measured_ms += length_ms
                step.activity_ms += span.activity * length_ms * track.units
                step.peak = max(span.activity, step.peak or 0.0)
        step.state_ms["busy" if track.peak >= rules.threshold else quiet] += measured_ms * track.units
        step.state_ms["unmeasured"] += (end_ms - start_ms - measured_ms) * track.units
