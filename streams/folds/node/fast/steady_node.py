"""What stays the same about a node from minute to minute, so that only its values need be looked at.

In most minutes no pod comes or goes, and a steady exporter names the same holders. Which device speaks for
which pod is then worked out once, and so is what such a minute books. The outputs and the state are those of
the sample-by-sample path, so a steady node is not checkpointed.
"""

from array import array
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct

from common.times import LATEST_MS, MINUTE_MS
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Rules
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Attribution, Track
from streams.folds.node.devices import Device
from streams.folds.node.minute_summary import MinuteSummary, Span
from streams.folds.node.occupancy import Holding, Occupancy, Stretch
from streams.folds.node.open_hour import Books
from streams.folds.node.usage import UsageWeights
from streams.folds.node.utilisation_window import (
    SPINNING,
    UtilisationWindow,
    last_turn_ms,
    leaving,
    next_turn_ms,
)
from streams.rules.work import WORKED

Settled = tuple[Stretch, dict[str, list[Track]]]

BUSY = 1 << 15  # joins the bits of a track's mood. It goes by the cluster's threshold, and they by its pod's.
# Of a track's row: the number of its device, its pod's threshold, and a power that the pod has reached.
TRACK_COLUMNS = 3

_BUSY_MINUTE, _QUIET_MINUTE = MinuteSummary(MINUTE_MS, peak=1.0), MinuteSummary(MINUTE_MS)

_KIND_FIELDS = attrgetter("is_instance", "slices", "partitions", "faults")


@lru_cache(maxsize=256)  # a fleet has few kinds
def _kind(is_instance: bool, slices: int, partitions: int, faults: tuple[str, ...]) -> Device:
    return Device(is_instance, slices, partitions=partitions, faults=faults)


class _SteadyPod(Struct):
    holding: Holding
    rules: Rules  # as they apply to it
    measured: slice  # its share of the node's measured tracks
    deciding_until_ms: int = LATEST_MS  # after which each of its windows is like the last


class SteadyNode:
    """It lasts until a record about the node comes, or a label changes. It touches no state before `take`."""

    def __init__(
        self,
        occupancy: Occupancy,
        devices: dict[str, Device],
        keys: list[str],
        settled: Settled,
        rules: Rules,
    ) -> None:
        """`keys` name the devices in the order of a scrape."""
        self._stretch, self._tracks = settled
        self.until_ms = steady_until_ms(occupancy, self._stretch.start_ms)
        self._rules, self._keys = rules, keys
        self._kinds = {key: _kind(*_KIND_FIELDS(each)) for key, each in devices.items()}
        left, self._allowance = unrequested.unclaimed(keys, [self._stretch], self._tracks)
        self._unclaimed = tuple((key, keys.index(key)) for key in left)
        self._pods: list[_SteadyPod] = []
        self._measured: list[Track] = []
        self.track_table = array("d")
        throughout = [Span(self._stretch.start_ms, self._stretch.end_ms, 0)]  # all that is needed of them now
        for uid, holding in occupancy.holdings.items():
            own, first = holding.applied_rule.applied_to(rules), len(self._measured)
            for track in self._tracks[uid]:
                if track.spans:
                    track.spans = throughout
                    self._measured.append(track)
                    row = keys.index(track.device), own.threshold, holding.window.peak_power_watts
                    self.track_table.extend(row)
            self._pods.append(_SteadyPod(holding, own, slice(first, len(self._measured))))
        self._moods: list[int] | None = None
        self._turn_ms = 0

    def unrequested(self, works: list[int], first: int) -> list[str]:
        """The devices that work with no request. Its own are in `works` from `first` on."""
        found = []
        for key, number in self._unclaimed:
            if works[first + number]:
                found.append(key)
        return found if len(found) > self._allowance else []

    def take(
        self, minutes: Iterator[bytes], moods: list[int], hour: Books, end_ms: int
    ) -> list[FindingRecord]:
        """Takes each measured track's next minute and its mood. Books it in `hour`, and sets `weights`."""
        if self._moods is None:
            self._begin(end_ms - MINUTE_MS)
        for kept, old in zip(self._minutes, self._leaving, strict=True):
            kept += next(minutes)
            del kept[old]
        if moods != self._moods:
            self._change(moods, hour, end_ms)
        hour.absorb(self.books, end_ms - MINUTE_MS, end_ms)
        if end_ms >= self._turn_ms:
            self._turn(end_ms)
        for number, window, device in self._partly_measured:
            window.hour.note_work(device, moods[number : number + 1], end_ms)
        return self._decide(moods, end_ms) if end_ms <= self._deciding_until_ms else []

    def note_power(self, track: int, watts: float) -> None:
        """A measured track has drawn more than its row says."""
        window = next(pod for pod in self._pods if track < pod.measured.stop).holding.window
        window.peak_power_watts = max(window.peak_power_watts, watts)
        self.track_table[(track + 1) * TRACK_COLUMNS - 1] = window.peak_power_watts

    def _begin(self, start_ms: int) -> None:
        self._minutes: list[bytearray] = []  # the window's, for each measured track
        self._leaving: list[slice] = []  # those of them that are too old
        self._partly_measured: tuple[tuple[int, UtilisationWindow, str], ...] = ()  # no window keeps these
        for pod in self._pods:
            window, measured = pod.holding.window, self._measured[pod.measured]
            is_measured = len(measured) == len(self._tracks[pod.holding.pod.uid])
            window.follow(measured if is_measured else [], start_ms, pod.rules)
            for number, track in enumerate(measured, pod.measured.start):
                self._minutes.append(window.devices[track.device] if is_measured else bytearray())
                if not is_measured:
                    self._partly_measured += ((number, window, track.device),)
            self._leaving += [leaving(pod.rules.window_minutes)] * len(measured)

    def _change(self, moods: list[int], hour: Books, end_ms: int) -> None:
        before, self._moods, self._deciding_until_ms = self._moods, moods, LATEST_MS
        for pod in self._pods:
            if before is None and pod.holding.window.is_calm(pod.rules):
                pod.deciding_until_ms = end_ms
            elif before is None or moods[pod.measured] != before[pod.measured]:
                spins = any(mood & SPINNING for mood in moods[pod.measured])
                whole_ms = end_ms + (pod.rules.window_minutes - 1) * MINUTE_MS
                pod.deciding_until_ms = LATEST_MS if spins else whole_ms
        if before is None or any((old ^ new) & BUSY for old, new in zip(before, moods, strict=True)):
            self._book(moods, hour)

    def _book(self, moods: list[int], hour: Books) -> None:
        """One minute's books differ from another's only in which tracks were busy."""
        for track, mood in zip(self._measured, moods, strict=True):
            track.summary = _BUSY_MINUTE if mood & BUSY else _QUIET_MINUTE
        self.books = gpu_states.books_of(self._stretch, self._tracks, self._rules)
        self.books.share_accounts(hour)
        if self._rules.usage:
            self.weights = UsageWeights(self._stretch, self.books, self._tracks, self._kinds)
            keys = [track.device for track in self.weights.tracks] + self.weights.devices
            self.row_devices = array("q", map(self._keys.index, keys))

    def _turn(self, end_ms: int) -> None:
        self._turn_ms = LATEST_MS
        for pod in self._pods:
            pod.holding.window.sum_up(last_turn_ms(end_ms, pod.rules.window_minutes), end_ms, pod.rules)
            self._turn_ms = min(self._turn_ms, next_turn_ms(end_ms, pod.rules.window_minutes))

    def _decide(self, moods: list[int], end_ms: int) -> list[FindingRecord]:
        node, sharers, events = self._stretch.node, self._stretch.sharers, []
        self._deciding_until_ms = 0
        for pod in self._pods:
            if end_ms <= pod.deciding_until_ms:
                self._deciding_until_ms = max(self._deciding_until_ms, pod.deciding_until_ms)
                worked = any(mood & WORKED for mood in moods[pod.measured])
                events += findings.decide(pod.holding, node, sharers, worked, end_ms, pod.rules, self._kinds)
        return [FindingRecord(time_ms=end_ms - MINUTE_MS, event=event) for event in events]


def steady_node_of(
    occupancy: Occupancy, devices: dict[str, Device], keys: list[str], start_ms: int, rules: Rules
) -> SteadyNode | None:
    """From `start_ms` on, of a node with a steady exporter that has these `keys`."""
    settled = settled_tracks(occupancy, devices, start_ms, start_ms + MINUTE_MS, rules)
    return settled and SteadyNode(occupancy, devices, keys, settled, rules)


def steady_until_ms(occupancy: Occupancy, from_ms: int) -> int:
    """When a pod, the node or an exemption ends with no further record."""
    standbys = (each.pod.standby for each in occupancy.holdings.values())
    ends_ms = (each.until_ms or LATEST_MS for each in standbys if each)
    # What ends with a minute is seen to within that minute.
    return min([occupancy.next_end_ms() - 1, *(ms for ms in ends_ms if ms >= from_ms)])


def settled_tracks(
    occupancy: Occupancy, devices: dict[str, Device], start_ms: int, end_ms: int, rules: Rules
) -> Settled | None:
    """The tracks of a time in which every device is measured throughout, under the labels that it has now.

    Their spans have no values. None if it depends on the values, or on the time, whose a device is.
    """
    machine, holdings = occupancy.machine, occupancy.holdings.values()
    if not (machine and devices) or _holds_replicas(occupancy):
        return None
    if machine.node.is_open and machine.confirmed_by is None:
        return None  # a new count of its cards may change again
    if steady_until_ms(occupancy, start_ms) < end_ms:
        return None
    read_ms = min(device.read_ms for device in devices.values())
    if machine.since_ms > read_ms or any(each.estimated or each.pod.bound_ms > read_ms for each in holdings):
        return None
    (stretch,) = occupancy.walk([], start_ms, end_ms)
    spans = {
        key: [Span(start_ms, end_ms, each.read_ms, holders=each.holders)] for key, each in devices.items()
    }
    tracks = occupancy.tracks([stretch], Attribution(devices, spans, rules))
    for uid, own in tracks.items():
        keys = [track.device for track in own if track.spans]
        if len(keys) < len(devices) and occupancy.holdings[uid].pod.sees_all_cards(machine.node):
            return None  # whether it is measured depends on what the other cards do
        if len(devices.keys() & keys) < len(keys):
            return None  # a stale label leaves it open which device is the pod's
    return stretch, tracks


def _holds_replicas(occupancy: Occupancy) -> bool:
    """Of a time-sliced card. Which card speaks for one depends on what all of them do."""
    pools = occupancy.machine.node.pools if occupancy.machine else {}
    shared = {name for name, pool in pools.items() if pool.replicas > 1}
    holdings = occupancy.holdings.values() if shared else ()
    return any(not shared.isdisjoint(each.pod.plain_requests()) for each in holdings)
