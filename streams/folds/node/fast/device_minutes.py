"""Sums up a device's column by minute, all at once, where the node fold would have nothing to work out.

A minute is measured if the device was so throughout, with the same signals, and the same labels but for its
holders. It is plain if those stayed too. What `devices.measure` would make of the first kind, and the window
of the second, depends on its samples alone.
"""

from functools import cached_property
from itertools import starmap
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.records.columns import Bools, Column, Floats, Ints, Labels
from schemas.records.lifecycle import Rules
from schemas.records.samples import FROZEN_AFTER_MS, SIGNALS, Holder, compute_signals, device_key
from streams.folds.node.devices import Device
from streams.folds.node.minute_summary import Levels, MinuteSummaries, Span, rows_of
from streams.folds.node.utilisation_window import MINUTE_BYTES, may_change, pack, spinning_watts
from streams.rules.work import ABSENT, has_moved, pulse_of

_ALL_BUT_HOLDERS = attrgetter(*(each for each in Labels._fields if each != "holders"))


class Judged(NamedTuple):
    """A device's minutes under one threshold and window. It holds for those that are plain."""

    rows: bytes  # packed for a window
    may_change: Bools
    spinning_watts: Floats | None  # None if it never spins for a whole window

    def packed(self, start: int, stop: int) -> bytes:
        return self.rows[start * MINUTE_BYTES : stop * MINUTE_BYTES]


class DeviceColumn:
    """Minutes are counted from `edges_ms[0]`, and the last edge ends the last one."""

    def __init__(self, column: Column, edges_ms: Ints, rules: Rules) -> None:
        self.column = column
        self.device = device_key(column.uuid, column.instance)
        times_ms = column.times_ms
        signals = dict(zip(SIGNALS, np.fmax(column.values, ABSENT), strict=True))
        self.firsts: Ints = times_ms.searchsorted(edges_ms)  # the index of each minute's first reading
        self._pulses: Floats = pulse_of(signals)
        before = np.append(ABSENT, self._pulses[:-1])
        moves = has_moved(before, self._pulses, signals) & (before >= 0) & (self._pulses >= 0)
        # For each reading, the last at which the pulse was seen to move, or 0.
        self._moved = np.maximum.accumulate(np.where(moves, np.arange(len(times_ms)), 0))
        self._judged: dict[tuple[float, int], Judged] = {}
        self.is_measured = ~self._in_doubt(edges_ms, rules)
        relabelled_ms = times_ms[1:][np.diff(column.label_indexes) != 0]
        self.is_plain = self.is_measured & ~_within(edges_ms, relabelled_ms, relabelled_ms)

        # Each piece lies within one minute, and has one reading standing.
        cuts_ms = np.sort(np.concatenate([edges_ms, times_ms]), kind="stable")
        cuts_ms = cuts_ms[np.diff(cuts_ms, prepend=-1) > 0]
        standing = times_ms.searchsorted(cuts_ms[:-1], "right") - 1
        self._cuts_ms, self._standing, self._first_pieces = cuts_ms, standing, cuts_ms.searchsorted(edges_ms)
        self._levels = levels = Levels._make(each[standing] for each in Levels.of(signals))
        starts = self._first_pieces[:-1]
        memory_mib = np.maximum.reduceat(levels.memory_mib, starts)
        self.summaries = MinuteSummaries(
            peak=np.maximum.reduceat(levels.activity, starts),
            activity_ms=np.add.reduceat(levels.activity_parts * np.diff(cuts_ms), starts),
            is_at_rest=np.logical_and.reduceat(levels.is_at_rest, starts),
            peak_power_watts=np.maximum.reduceat(levels.power_watts, starts),
            peak_memory_mib=memory_mib,
            memory_mib=memory_mib,
            marks=np.bitwise_or.reduceat(levels.marks, starts),
        )
        limits_watts = np.array([each.limit_watts for each in column.labels])
        self.limits_watts: Ints = limits_watts[column.label_indexes[standing[starts]]]

    def spans(self, minute: int) -> list[Span]:
        """Of a measured minute."""
        numbers, holders = self._pieces
        own = slice(self._first_pieces[minute], self._first_pieces[minute + 1])
        spans = list(starmap(Span, numbers[own].tolist()))
        for span, held_by in zip(spans, holders[own], strict=True):
            span.holders = held_by
        return spans

    @cached_property
    def _pieces(self) -> tuple[NDArray[np.void], list[tuple[Holder, ...]]]:
        """The numbers of each one's span, and its holders."""
        column, standing = self.column, self._standing
        numbers = [self._cuts_ms[:-1], self._cuts_ms[1:], column.times_ms[standing], *self._levels]
        holders = np.fromiter((each.holders for each in column.labels), object)
        return rows_of(numbers), holders[column.label_indexes[standing]].tolist()

    def busy_minutes(self, run: slice, threshold: float) -> int:
        return int(np.count_nonzero(self.summaries.peak[run] >= threshold))

    def judged(self, rules: Rules) -> Judged:
        if (key := (rules.threshold, rules.window_minutes)) not in self._judged:
            watts = spinning_watts(self.summaries, *key)
            self._judged[key] = Judged(
                pack(self.summaries, rules.threshold).tobytes(),
                may_change(self.summaries, *key),
                watts if np.isfinite(watts).any() else None,
            )
        return self._judged[key]

    def goes_on_from(self, device: Device, minute: int) -> bool:
        """Whether the reading that stands as this measured minute begins says all of the device's pulse."""
        return device.has_pulse(self._pulses.item(self.firsts.item(minute) - 1))

    def caught_up(self, device: Device, run: slice) -> Device:
        """The device as all the readings of these measured minutes leave it."""
        column, first, last = self.column, self.firsts.item(run.start), self.firsts.item(run.stop) - 1
        if (moved := self._moved.item(last)) == last >= first and len(device.standing) == 1:
            labels, values = column.labels[column.label_indexes.item(last)], column.values_at(last)
            return Device.after(
                column.times_ms.item(last), column.instance, labels, values, self._pulses.item(last)
            )
        # The reading before the pulse moved is needed only if the device would not see that it has.
        before = moved - (device.pulse == self._pulses.item(moved))
        for time_ms, reading in column.readings(sorted(i for i in {before, moved, last} if i >= first)):
            device.take(time_ms, reading)
        return device

    def _in_doubt(self, edges_ms: Ints, rules: Rules) -> Bools:
        column, gap_ms = self.column, rules.max_sample_gap_ms
        times_ms, has = column.times_ms, column.values >= 0
        next_ms = np.append(times_ms[1:], edges_ms[-1])
        is_mig = bool(column.instance) and not all(each.partitions for each in column.labels)
        compute = compute_signals(is_mig=is_mig)
        sees = np.any([column.signal(each) >= 0 for each in compute], axis=0)
        moved_ms = np.where(self._moved > 0, times_ms[self._moved], 0)
        may_freeze = (self._pulses >= 0) & (next_ms > moved_ms + FROZEN_AFTER_MS)
        lapses = ~sees | may_freeze | (next_ms - times_ms > gap_ms)
        kinds: dict[object, int] = {}
        kind = np.array([kinds.setdefault(_ALL_BUT_HOLDERS(each), len(kinds)) for each in column.labels])
        relabelled_ms = times_ms[1:][np.diff(kind[column.label_indexes]) != 0]
        # A signal that is no longer read stands for a while, and so may one from before the column.
        resignalled_ms = np.append(times_ms[1:][np.diff(has).any(axis=0)], times_ms[0])

        starts_ms = np.concatenate([edges_ms[:1], times_ms[lapses], relabelled_ms, resignalled_ms])
        ends_ms = np.concatenate([times_ms[:1], next_ms[lapses] - 1, relabelled_ms, resignalled_ms + gap_ms])
        return _within(edges_ms, starts_ms, ends_ms)


def _within(edges_ms: Ints, starts_ms: Ints, ends_ms: Ints) -> Bools:
    """The minutes that any of these stretches touch, which include their ends."""
    firsts, stops = edges_ms.searchsorted(starts_ms, "right") - 1, edges_ms.searchsorted(ends_ms, "right")
    depth = np.zeros(len(edges_ms) + 1, np.int64)
    np.add.at(depth, firsts, 1)
    np.add.at(depth, stops, -1)
    return depth.cumsum()[:-2] > 0


def contradicted_minutes(devices: list[DeviceColumn], threshold: float) -> Bools:
    """For each device, in any order, its measured minutes whose readings cannot all be true."""
    contradicted = []
    for uuid in {each.column.uuid for each in devices}:
        card = [each for each in devices if each.column.uuid == uuid]
        peak = np.max([np.where(each.is_measured, each.summaries.peak, 0) for each in card], axis=0)
        watts = np.max(
            [np.where(each.is_measured, each.summaries.peak_power_watts, ABSENT) for each in card], axis=0
        )
        contradicted += [
            each.is_measured & each.summaries.are_contradicted(peak, watts, each.limits_watts, threshold)
            for each in card
        ]
    return np.array(contradicted, bool)
