"""What a device's values come to over a minute: for one device, and for many at once.

Nothing after this looks at a single sample.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from schemas.records.columns import Bools, Floats, Ints
from schemas.records.samples import ACTIVITY_SIGNALS, Holder, Signal, Values, activity_of
from streams.rules.work import ABSENT, Peaks, contradictions, filled, is_at_rest, marks_of

# Means are summed in whole numbers, so that one exactly at the threshold is never just under it.
ACTIVITY_SCALE = 10**12
_HIGHEST_ACTIVITY = 100.0  # of a mean, so that a minute's sum fits 64 bits


class Span(Struct, gc=False):
    """A stretch of time in which a device was measured, and what the values that stood come to."""

    start_ms: int
    end_ms: int
    read_ms: int  # when the exporter named its holders
    activity: float = 0.0  # the highest activity signal, where 1 is fully active
    activity_parts: int = 0  # the same, in parts of ACTIVITY_SCALE
    marks: int = 0
    is_at_rest: bool = False
    power_watts: float = ABSENT
    memory_mib: float = ABSENT
    holders: tuple[Holder, ...] = ()

    @classmethod
    def of(
        cls, start_ms: int, end_ms: int, read_ms: int, values: Values, holders: tuple[Holder, ...]
    ) -> Self:
        activity, signals = activity_of(values), filled(values)
        parts, watts = round(min(activity, _HIGHEST_ACTIVITY) * ACTIVITY_SCALE), signals["power_watts"]
        marks, rests = marks_of(signals), is_at_rest(signals["tensor"], signals["dram"], watts)
        return cls(
            start_ms, end_ms, read_ms, activity, parts, marks, rests, watts, signals["memory_mib"], holders
        )


class Levels(NamedTuple):
    """What many readings come to, in the order in which a `Span` has it."""

    activity: Floats
    activity_parts: Ints
    marks: Ints
    is_at_rest: Bools
    power_watts: Floats
    memory_mib: Floats

    @classmethod
    def of(cls, signals: dict[Signal, Floats]) -> Self:
        activity = reduce(np.maximum, [signals[each] for each in ACTIVITY_SIGNALS], np.zeros(1))
        parts = np.rint(np.minimum(activity, _HIGHEST_ACTIVITY) * ACTIVITY_SCALE).astype(np.int64)
        rests = is_at_rest(signals["tensor"], signals["dram"], watts := signals["power_watts"])
        return cls(activity, parts, marks_of(signals), rests, watts, signals["memory_mib"])


class MinuteSummary(Struct, gc=False):
    measured_ms: int = 0
    peak: float = 0.0
    activity_ms: int = 0  # activity, in parts of ACTIVITY_SCALE, times milliseconds
    is_at_rest: bool = True  # tensor cores and memory were seen to be, throughout
    peak_power_watts: float = ABSENT
    peak_memory_mib: float = ABSENT
    memory_mib: float = ABSENT  # as last read
    marks: int = 0

    def peaks(self, limit_watts: int) -> Peaks:
        return Peaks(self.marks, self.peak, self.peak_memory_mib, self.peak_power_watts, limit_watts)


class MinuteSummaries(NamedTuple):
    """As `MinuteSummary`, of devices that were measured for a whole minute."""

    peak: Floats
    activity_ms: Ints
    is_at_rest: Bools
    peak_power_watts: Floats
    peak_memory_mib: Floats
    memory_mib: Floats
    marks: Ints

    def are_contradicted(
        self, card_peak: Floats, card_watts: Floats, limit_watts: Ints, threshold: float
    ) -> Bools:
        own = Peaks(self.marks, self.peak, self.peak_memory_mib, self.peak_power_watts, limit_watts)
        any_holds: Bools = reduce(or_, contradictions(own, card_peak, card_watts, threshold).values())
        return any_holds


def summarise(spans: Iterable[Span]) -> MinuteSummary:
    """Of spans in time order."""
    measured_ms = activity_ms = marks = 0
    peak, rests = 0.0, True
    peak_watts = peak_mib = last_mib = ABSENT
    for span in spans:
        measured_ms += (length_ms := span.end_ms - span.start_ms)
        activity_ms += span.activity_parts * length_ms
        marks |= span.marks
        rests = rests and span.is_at_rest
        if span.activity > peak:
            peak = span.activity
        if span.power_watts > peak_watts:
            peak_watts = span.power_watts
        if span.memory_mib >= 0 and (last_mib := span.memory_mib) > peak_mib:
            peak_mib = last_mib
    return MinuteSummary(measured_ms, peak, activity_ms, rests, peak_watts, peak_mib, last_mib, marks)


def rows_of(columns: Sequence[NDArray[Any]], row: np.dtype[np.void] | None = None) -> NDArray[np.void]:
    """As `np.rec.fromarrays`, which takes several times as long."""
    rows = np.empty(len(columns[0]), row or [("", each.dtype) for each in columns])
    for name, column in zip(rows.dtype.names or (), columns, strict=True):
        rows[name] = column
    return rows


def summarise_columns(levels: Levels, lengths_ms: Ints) -> MinuteSummaries:
    """Each array has a row for each scrape and a column for each device.

    A device has a signal in all rows, or in none. The last row stands for some time.
    """
    stood = lengths_ms > 0

    def peak_of(table: Floats) -> Floats:
        peaks: Floats = np.maximum.reduce(np.where(stood, table, ABSENT))
        return peaks

    return MinuteSummaries(
        peak=peak_of(levels.activity),
        activity_ms=np.add.reduce(levels.activity_parts * lengths_ms),
        is_at_rest=np.logical_and.reduce(levels.is_at_rest | ~stood),
        peak_power_watts=peak_of(levels.power_watts),
        peak_memory_mib=peak_of(levels.memory_mib),
        memory_mib=levels.memory_mib[-1],
        marks=np.bitwise_or.reduce(levels.marks * stood),
    )
