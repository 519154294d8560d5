"""Sums up a device's column by minute, all at once, where the node fold would have nothing to work out.

A minute is plain if the device was measured throughout, with the same signals and the same labels. What
`devices.measure` and the window would make of such a minute depends on its samples alone.
"""

from typing import NamedTuple

import numpy as np

from schemas.records.columns import Bools, Column, Floats, Ints
from schemas.records.lifecycle import Rules
from schemas.records.samples import FROZEN_AFTER_MS, SIGNALS, Reading, compute_signals
from streams.folds.node.devices import Device
from streams.folds.node.minute_summary import MinuteSummaries, activities_of
from streams.folds.node.utilisation_window import MINUTE_BYTES, may_change, pack, spinning_watts
from streams.rules.work import ABSENT, has_moved, is_at_rest, marks_of, pulse_of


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
        self.device = Reading(column.uuid, {}, column.instance).device
        times_ms = column.times_ms
        signals = dict(zip(SIGNALS, np.fmax(column.values, ABSENT), strict=True))
        self.firsts: Ints = times_ms.searchsorted(edges_ms)  # the index of each minute's first reading
        self._pulses: Floats = pulse_of(signals)
        before = np.append(ABSENT, self._pulses[:-1])
        moves = has_moved(before, self._pulses, signals) & (before >= 0) & (self._pulses >= 0)
        # For each reading, the last at which the pulse was seen to move, or 0.
        self._moved = np.maximum.accumulate(np.where(moves, np.arange(len(times_ms)), 0))
        self._judged: dict[tuple[float, int], Judged] = {}
        self.is_plain = ~self._in_doubt(edges_ms, rules)

        # Each piece lies within one minute, and has one reading standing.
        cuts_ms = np.sort(np.concatenate([edges_ms, times_ms]), kind="stable")
        cuts_ms = cuts_ms[np.diff(cuts_ms, prepend=-1) > 0]
        standing = times_ms.searchsorted(cuts_ms[:-1], "right") - 1
        starts = cuts_ms.searchsorted(edges_ms[:-1])
        activity, parts = activities_of(signals)
        watts = signals["power_watts"]
        rests = is_at_rest(signals["tensor"], signals["dram"], watts)
        memory_mib = np.maximum.reduceat(signals["memory_mib"][standing], starts)
        self.summaries = MinuteSummaries(
            peak=np.maximum.reduceat(activity[standing], starts),
            activity_ms=np.add.reduceat(parts[standing] * np.diff(cuts_ms), starts),
            is_at_rest=np.logical_and.reduceat(rests[standing], starts),
            peak_power_watts=np.maximum.reduceat(watts[standing], starts),
            peak_memory_mib=memory_mib,
            memory_mib=memory_mib,
            marks=np.bitwise_or.reduceat(marks_of(signals)[standing], starts),
        )
        limits_watts = np.array([each.limit_watts for each in column.labels])
        self.limits_watts: Ints = limits_watts[column.label_indexes[standing[starts]]]

    def busy_minutes(self, run: slice, threshold: float) -> int:
        return int(np.count_nonzero(self.summaries.peak[run] >= threshold))

    def judged(self, rules: Rules) -> Judged:
        if (key := (rules.threshold, rules.window_minutes)) not in self._judged:
            watts = spinning_watts(self.summaries, *key)
            self._judged[key] = Judged(
                pack(self.summaries, rules.threshold),
                may_change(self.summaries, *key),
                watts if np.isfinite(watts).any() else None,
            )
        return self._judged[key]

    def goes_on_from(self, device: Device, minute: int) -> bool:
        """Whether the reading that stands as this plain minute begins says all of the device's pulse."""
        return device.has_pulse(self._pulses.item(self.firsts.item(minute) - 1))

    def catch_up(self, device: Device, run: slice) -> None:
        """Leaves the device as all the readings of these plain minutes would."""
        first, last = int(self.firsts[run.start]), int(self.firsts[run.stop]) - 1
        moved = int(self._moved[last])
        # The reading before the pulse moved is needed only if the device would not see that it has.
        before = moved - (device.pulse == self._pulses[moved].item())
        for time_ms, reading in self.column.readings(sorted(i for i in {before, moved, last} if i >= first)):
            device.take(time_ms, reading)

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
        relabelled_ms = times_ms[1:][np.diff(column.label_indexes) != 0]
        # A signal that is no longer read stands for a while, and so may one from before the column.
        resignalled_ms = np.append(times_ms[1:][np.diff(has).any(axis=0)], times_ms[0])

        starts_ms = np.concatenate([edges_ms[:1], times_ms[lapses], relabelled_ms, resignalled_ms])
        ends_ms = np.concatenate([times_ms[:1], next_ms[lapses] - 1, relabelled_ms, resignalled_ms + gap_ms])
        depth = np.zeros(len(edges_ms) + 1, np.int64)
        np.add.at(depth, edges_ms.searchsorted(starts_ms, "right") - 1, 1)
        np.add.at(depth, edges_ms.searchsorted(ends_ms, "right"), -1)
        return depth.cumsum()[:-2] > 0


def contradicted_minutes(devices: list[DeviceColumn], threshold: float) -> Bools:
    """For each device, in any order, its plain minutes whose readings cannot all be true."""
    contradicted = []
    for uuid in {each.column.uuid for each in devices}:
        card = [each for each in devices if each.column.uuid == uuid]
        peak = np.max([np.where(each.is_plain, each.summaries.peak, 0) for each in card], axis=0)
        watts = np.max(
            [np.where(each.is_plain, each.summaries.peak_power_watts, ABSENT) for each in card], axis=0
        )
        contradicted += [
            each.is_plain & each.summaries.are_contradicted(peak, watts, each.limits_watts, threshold)
            for each in card
        ]
    return np.array(contradicted, bool)
