"""A pod's last few minutes, and the finding that they support.

The fast paths skip the minutes in which no finding can change. They ask `moods_of`, `may_change` and
`are_stalled` here, so what a finding depends on must be in a minute's mood.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from common.times import HOUR_MS, MINUTE_MS, ceil_to, floor_to
from schemas.events.idle import Basis, Finding, GpuEvidence
from schemas.records.columns import Bools, Floats, Ints
from schemas.records.lifecycle import Rules
from schemas.records.samples import Signal
from streams.folds.node.attribution import Track
from streams.folds.node.minute_summary import ACTIVITY_SCALE, MinuteSummaries, MinuteSummary, rows_of
from streams.folds.node.pod_hour import PodHour
from streams.rules.work import LACKS, RESTING_FLOORS, WORKED, Numbers, has_only_point_readings

# Minutes are kept packed. As objects they would be most of a worker's memory, and of a checkpoint's cost.
_PACKED = struct.Struct("<dqBdd")
_ROW = np.dtype("<f8,<i8,u1,<f8,<f8")
MINUTE_BYTES = _PACKED.size
_WATTS, _MARKS = struct.Struct("<17xd8x"), slice(16, None, MINUTE_BYTES)  # those fields alone

# The bits of a minute's mood, beside the marks of its readings. A window keeps only the lowest byte.
# A verdict may ask whether any minute has a bit. To ask whether all minutes have it, add its opposite.
SPINNING = 1  # busy, with tensor cores and memory at rest
_REACHED = 256  # its peak reached the threshold
_ENOUGH = 512  # and so did its mean


class DeviceMinutes(Struct, gc=False):
    """Oldest first."""

    peak: Sequence[float]
    activity_ms: Sequence[int]  # activity, in parts of ACTIVITY_SCALE, times milliseconds
    marks: Sequence[int]  # with SPINNING
    power_watts: Sequence[float]  # the peak, or ABSENT
    memory_mib: Sequence[float]  # likewise

    def all_marks(self) -> int:
        # The minutes of a checkpoint of format 1 have a peak, and no mark.
        return reduce(or_, self.marks) | WORKED * (max(self.peak) > RESTING_FLOORS["graphics"])


class Verdict(NamedTuple):
    finding: Finding
    basis: Basis
    under_threshold: bool


def moods_of(summaries: MinuteSummaries, threshold: float | Floats) -> Ints:
    """Windows whose minutes all have one mood have one verdict, unless that mood is SPINNING."""
    moods: Ints = _mood(summaries.peak, summaries.activity_ms, _marks(summaries, threshold), threshold)
    return moods


def _mood(peak: Numbers, activity_ms: Numbers, marks: Numbers, threshold: float | Floats) -> Numbers:
    parts = threshold * ACTIVITY_SCALE
    enough = (np.rint(parts).astype(np.int64) if isinstance(parts, np.ndarray) else round(parts)) * MINUTE_MS
    return marks | _REACHED * (peak >= threshold) | _ENOUGH * (activity_ms >= enough)


def may_change(summaries: MinuteSummaries, threshold: float, window_minutes: int) -> Bools:
    """Of one device's consecutive minutes, those whose window may have another verdict than the last.

    A stall also goes by the pod's peak power, and is left to `are_stalled`.
    """

    def in_window(values: Bools | Ints) -> Floats:
        return np.convolve(values, np.ones(window_minutes))[: len(values)]

    moods = moods_of(summaries, threshold)
    varying = int(np.bitwise_or.reduce(moods ^ moods[0])) & ~(
        _ENOUGH | SPINNING
    )  # `surplus` is for the first
    bits = [1 << place for place in range(varying.bit_length()) if varying >> place & 1]
    # Floats cannot tell which side of the threshold a mean is on if it is very near.
    surplus = in_window(summaries.activity_ms) / _enough_activity_ms(threshold, window_minutes) - 1
    unsure = np.abs(surplus) < 1e-9
    sides = [surplus < 0, *(in_window(moods & bit) > 0 for bit in bits)]
    changing: Bools = unsure | np.roll(unsure, 1) | np.diff(sides, prepend=False).any(axis=0)
    return changing


def spinning_watts(summaries: MinuteSummaries, threshold: float, window_minutes: int) -> Floats:
    """For each of one device's minutes, its window's peak power. Infinite unless all of it was SPINNING."""
    watts = np.where(_marks(summaries, threshold) & SPINNING, summaries.peak_power_watts, np.inf)
    if np.isinf(watts).all():
        return watts
    padded = np.append(np.full(window_minutes - 1, np.inf), watts)
    highest: Floats = sliding_window_view(padded, window_minutes).max(axis=1)
    return highest


def are_stalled(spinning_watts: Numbers, pods_peak_watts: Numbers) -> Numbers:
    return spinning_watts < pods_peak_watts / 2


def pack(summaries: MinuteSummaries, threshold: float | Floats) -> NDArray[np.void]:
    """Each item is the bytes of a minute."""
    return rows_of(_kept(summaries, threshold), _ROW).view(f"V{MINUTE_BYTES}")


def _kept(summary: MinuteSummary | MinuteSummaries, threshold: float | Floats) -> tuple[Numbers, ...]:
    """What a window keeps of a minute, in the order of DeviceMinutes."""
    marks = _marks(summary, threshold)
    return summary.peak, summary.activity_ms, marks, summary.peak_power_watts, summary.peak_memory_mib


def _marks(summary: MinuteSummary | MinuteSummaries, threshold: float | Floats) -> Numbers:
    return summary.marks | SPINNING * ((summary.peak >= threshold) & summary.is_at_rest)


def unpack(packed: bytes | bytearray) -> DeviceMinutes:
    """Of one minute or more."""
    flat = _packed_minutes(len(packed) // MINUTE_BYTES).unpack(packed)
    return DeviceMinutes(flat[0::5], flat[1::5], flat[2::5], flat[3::5], flat[4::5])


@lru_cache(maxsize=64)
def _packed_minutes(count: int) -> struct.Struct:
    return struct.Struct("<" + _PACKED.format[1:] * count)


class UtilisationWindow(Struct):
    """Consecutive minutes in which all of a pod's devices were measured throughout."""

    devices: dict[str, bytearray] = field(default_factory=dict)
    peak_power_watts: float = 0.0  # of any of its devices, over the pod's life
    hour: PodHour = field(default_factory=PodHour)

    def add(self, tracks: list[Track], end_ms: int, rules: Rules) -> None:
        minutes, is_measured = {}, True
        for track in tracks:
            minutes[track.device] = _PACKED.pack(*_kept(track.summary, rules.threshold))
            is_measured &= track.summary.measured_ms == MINUTE_MS
        self.take(minutes, tracks, end_ms, rules, is_measured=is_measured)

    def take(
        self, minutes: dict[str, bytes], tracks: list[Track], end_ms: int, rules: Rules, *, is_measured: bool
    ) -> None:
        """`minutes` sum up the tracks by device, for one minute or for several that were measured alike."""
        count = 1
        if packed := b"".join(minutes.values()):
            count = len(packed) // (len(minutes) * MINUTE_BYTES)
            if (watts := max(_WATTS.iter_unpack(packed))[0]) > self.peak_power_watts:
                self.peak_power_watts = watts
        if is_measured or self.devices:
            self.follow(tracks if is_measured else [], end_ms - count * MINUTE_MS, rules)
        for device, kept in self.devices.items():
            kept += minutes[device]
        self.sum_up(last_turn_ms(end_ms, rules.window_minutes), end_ms, rules)
        old = leaving(rules.window_minutes)
        for kept in self.devices.values():
            del kept[old]
        for device, own in () if is_measured else minutes.items():
            self.hour.note_work(device, own[_MARKS], end_ms)

    def sum_up(self, until_ms: int, end_ms: int, rules: Rules) -> None:
        """Adds its minutes up to `until_ms` to the hour. Its last minute ends at `end_ms`.

        That is done once for each turn of the window, which is many times cheaper than each minute.
        """
        if until_ms <= self.hour.until_ms:
            return
        since_ms, self.hour.until_ms = self.hour.until_ms, until_ms
        held = self.minutes()
        low, high = max(0, held - (end_ms - since_ms) // MINUTE_MS), held - (end_ms - until_ms) // MINUTE_MS
        if low < high:
            rows = slice(low * MINUTE_BYTES, high * MINUTE_BYTES)
            self.hour.add(
                {key: unpack(own[rows]) for key, own in self.devices.items()}, until_ms, rules.threshold
            )

    def follow(self, tracks: list[Track], now_ms: int, rules: Rules) -> None:
        """Starts anew, unless these are the devices that it has."""
        if (devices := {track.device for track in tracks}) == self.devices.keys():
            return
        self.sum_up(now_ms, now_ms, rules)
        # What held for every card that a replica could be on holds for the one that now names it.
        if len(tracks) == 1 and list(self.devices) == [tracks[0].resource]:
            self.devices = {tracks[0].device: self.devices[tracks[0].resource]}
        if devices != self.devices.keys():
            self.devices = {device: bytearray() for device in sorted(devices)}

    def minutes(self) -> int:
        """Every device has as many as any other."""
        for packed in self.devices.values():
            return len(packed) // MINUTE_BYTES
        return 0

    def is_whole(self, rules: Rules) -> bool:
        return self.minutes() == rules.window_minutes

    def is_calm(self, rules: Rules) -> bool:
        """Whether it is whole and of one mood, so that more such minutes would not change its verdict."""
        if not self.is_whole(rules):
            return False
        for packed in self.devices.values():
            own, marks = unpack(packed), packed[_MARKS.start]
            if marks & SPINNING or own.marks.count(marks) < rules.window_minutes:
                return False
            lowest = _mood(min(own.peak), min(own.activity_ms), marks, rules.threshold)
            if lowest != _mood(max(own.peak), max(own.activity_ms), own.all_marks(), rules.threshold):
                return False
        return True

    def has_only_point_readings(self) -> bool:
        return any(has_only_point_readings(unpack(each).all_marks()) for each in self.devices.values())

    def verdict(self, rules: Rules) -> Verdict | None:
        if not self.is_whole(rules):
            return None
        enough = _enough_activity_ms(rules.threshold, rules.window_minutes)
        if self._is_plainly_at_work(enough):
            return None
        devices = list(map(unpack, self.devices.values()))
        marks = [each.all_marks() for each in devices]
        is_light = all(max(each.peak) < rules.threshold for each in devices)
        finding: Finding
        if is_light and not any(each & WORKED for each in marks):
            finding = "idle"
        elif is_light or any(sum(each.activity_ms) < enough for each in devices):
            finding = "underused"
        elif all(self._is_stalled(each) for each in devices):
            finding = "stalled"
        else:
            return None
        return Verdict(
            finding, "point_readings" if any(map(has_only_point_readings, marks)) else "profiling", is_light
        )

    def _is_plainly_at_work(self, enough_ms: int) -> bool:
        """By the last two minutes, as most pods are. That is several times cheaper than the whole window."""
        for packed in self.devices.values():
            _, activity_ms, marks, _, _ = _PACKED.unpack_from(packed, -MINUTE_BYTES)
            if activity_ms < enough_ms and len(packed) > 2 * MINUTE_BYTES:
                activity_ms += _PACKED.unpack_from(packed, -2 * MINUTE_BYTES)[1]
            if activity_ms < enough_ms or marks & SPINNING:
                return False
        return True

    def _is_stalled(self, minutes: DeviceMinutes) -> bool:
        spins = all(marks & SPINNING for marks in minutes.marks)
        return spins and are_stalled(max(minutes.power_watts), self.peak_power_watts)

    def evidence(self) -> list[GpuEvidence]:
        """Of the minutes that it has so far."""
        return [
            GpuEvidence(
                device=device,
                peak_percent=percent(max(minutes.peak)),
                mean_percent=percent(
                    sum(minutes.activity_ms) / (ACTIVITY_SCALE * len(minutes.peak) * MINUTE_MS)
                ),
                peak_memory_mib=_highest(minutes.memory_mib),
                peak_power_watts=_highest(minutes.power_watts),
                worked_minutes=sum(bool(marks & WORKED) for marks in minutes.marks),
                signals=_signals(minutes.all_marks()),
            )
            for device, minutes in zip(self.devices, map(unpack, self.devices.values()), strict=True)
        ]


@lru_cache(maxsize=64)
def last_turn_ms(time_ms: int, window_minutes: int) -> int:
    """A window is summed up at these times, before any minute leaves it and at each hour's end."""
    return max(floor_to(time_ms, window_minutes * MINUTE_MS), floor_to(time_ms, HOUR_MS))


@lru_cache(maxsize=64)
def next_turn_ms(time_ms: int, window_minutes: int) -> int:
    return min(ceil_to(time_ms + 1, window_minutes * MINUTE_MS), ceil_to(time_ms + 1, HOUR_MS))


@lru_cache(maxsize=64)
def leaving(window_minutes: int) -> slice:
    """Of a device's packed minutes, those that a window has no more room for."""
    return slice(-window_minutes * MINUTE_BYTES)


def _enough_activity_ms(threshold: float, window_minutes: int) -> int:
    """A device with less than this in a window is underused."""
    return round(threshold * ACTIVITY_SCALE) * window_minutes * MINUTE_MS


def _signals(marks: int) -> list[Signal]:
    return [signal for signal, lacks in LACKS.items() if not marks & lacks]


def _highest(values: Sequence[float]) -> float | None:
    return peak if (peak := max(values)) >= 0 else None


def percent(ratio: float) -> float:
    return round(ratio * 100, 6)
