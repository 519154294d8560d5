"""Sums up a device's column by minute, all at once, where the node fold would have nothing to work out.

A minute is plain if the device was measured throughout, with the same signals and the same labels. What
`devices.measure` and the window would make of such a minute depends on its samples alone.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schemas.columns import Bools, Column, Floats, Ints
from schemas.lifecycle import Rules
from schemas.samples import ACTIVITY_SIGNALS, FROZEN_AFTER_MS, Reading
from streams.folds.devices import Device
from streams.folds.gist import ABSENT, ACTIVITY_SCALE, AT_REST_UNDER, Gists
from streams.folds.window import enough_activity_ms, pack


class Minutes:
    """Minutes are counted from `edges_ms[0]`, and the last edge ends the last one."""

    def __init__(self, column: Column, edges_ms: Ints, rules: Rules) -> None:
        self.column = column
        self.device = Reading(column.uuid, {}, column.instance).device
        times_ms, energy_mj = column.times_ms, column.signal("energy_mj")
        self.firsts: Ints = times_ms.searchsorted(edges_ms)  # the index of each minute's first reading
        # For each reading, the last at which the counter was seen to move, or 0.
        has_moved = np.abs(np.diff(energy_mj, prepend=np.nan)) > 0
        self._moved = np.maximum.accumulate(np.where(has_moved, np.arange(len(times_ms)), 0))
        self._turns: dict[tuple[float, int], Bools] = {}
        self.is_plain = ~self._in_doubt(edges_ms, rules)

        # Each piece lies within one minute, and has one reading standing.
        cuts_ms = np.sort(np.concatenate([edges_ms, times_ms]), kind="stable")
        cuts_ms = cuts_ms[np.diff(cuts_ms, prepend=-1) > 0]
        standing = times_ms.searchsorted(cuts_ms[:-1], "right") - 1
        starts = cuts_ms.searchsorted(edges_ms[:-1])
        activity = reduce(np.fmax, map(column.signal, ACTIVITY_SIGNALS), np.zeros(len(times_ms)))[standing]
        power_watts = column.signal("power_watts")
        is_at_rest = (np.maximum(column.signal("tensor"), column.signal("dram")) < AT_REST_UNDER) & (
            power_watts >= 0
        )
        self._peaks = np.maximum.reduceat(activity, starts)
        weighted = np.rint(activity * ACTIVITY_SCALE).astype(np.int64) * np.diff(cuts_ms)
        self._activity_ms = np.add.reduceat(weighted, starts)
        self._is_at_rest = np.logical_and.reduceat(is_at_rest[standing], starts)
        self._power_watts = np.fmax.reduceat(power_watts[standing], starts)
        self._memory_mib = np.fmax.reduceat(column.signal("memory_mib")[standing], starts)

    def busy_minutes(self, run: slice, threshold: float) -> int:
        return int(np.count_nonzero(self._peaks[run] >= threshold))

    def turns(self, threshold: float, window_minutes: int) -> Bools:
        """The minutes whose window may lead to another finding than the one before, if both are plain."""
        if (key := (threshold, window_minutes)) not in self._turns:

            def in_window(values: NDArray[Any]) -> Floats:
                return np.convolve(values, np.ones(window_minutes))[: len(values)]

            is_busy = self._peaks >= threshold
            # Floats cannot tell which side of the threshold a mean is on if it is very near.
            surplus = in_window(self._activity_ms) / enough_activity_ms(*key) - 1
            turns = (np.abs(surplus) < 1e-9) | (in_window(is_busy & self._is_at_rest) == window_minutes)
            turns |= np.roll(turns, 1) | np.diff([in_window(is_busy) > 0, surplus < 0], prepend=False).any(
                axis=0
            )
            self._turns[key] = turns
        return self._turns[key]

    def summaries(self, run: slice, threshold: float) -> bytes:
        """Of plain minutes, packed for a window."""
        watts, mib = (np.fmax(each[run], ABSENT) for each in (self._power_watts, self._memory_mib))
        gists = Gists(self._peaks[run], self._activity_ms[run], self._is_at_rest[run], watts, mib, mib)
        return pack(gists, threshold)

    def catch_up(self, device: Device, run: slice) -> None:
        """Leaves the device as all the readings of these plain minutes would."""
        first, last = int(self.firsts[run.start]), int(self.firsts[run.stop]) - 1
        moved = int(self._moved[last])
        # The reading before the counter moved is needed only if the device would not see that it has.
        before = moved - (device.energy_mj == self.column.signal("energy_mj")[moved].item())
        for time_ms, reading in self.column.readings(sorted(i for i in {before, moved, last} if i >= first)):
            device.take(time_ms, reading)

    def _in_doubt(self, edges_ms: Ints, rules: Rules) -> Bools:
        column, gap_ms = self.column, rules.max_sample_gap_ms
        times_ms, has = column.times_ms, column.values >= 0
        next_ms = np.append(times_ms[1:], edges_ms[-1])
        sees = (column.signal("graphics") >= 0) | (column.signal("sm") >= 0)
        sees |= (column.signal("gpu") >= 0) & (not column.instance)
        moved_ms = np.where(self._moved > 0, times_ms[self._moved], 0)
        may_freeze = (column.signal("energy_mj") >= 0) & (next_ms > moved_ms + FROZEN_AFTER_MS)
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
