"""What a device's values come to over a minute: for one device, and for many at once.

Nothing after this looks at a single sample.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from schemas.columns import Bools, Floats, Ints
from schemas.samples import ACTIVITY_SIGNALS, Signal, Values, activity_of

AT_REST_UNDER = 0.01  # of tensor and memory activity
# Means are summed in whole numbers, so that one exactly at the threshold is never just under it.
ACTIVITY_SCALE = 10**12
_HIGHEST_ACTIVITY = 100.0  # of a mean, so that a minute's sum fits 64 bits
ABSENT = -1.0  # no value is negative


class Gist(Struct, gc=False):
    measured_ms: int = 0
    peak: float = 0.0
    activity_ms: int = 0  # activity, in parts of ACTIVITY_SCALE, times milliseconds
    is_at_rest: bool = True  # tensor cores and memory were seen to be, throughout
    peak_power_watts: float = ABSENT
    peak_memory_mib: float = ABSENT
    memory_mib: float = ABSENT  # as last read


class Gists(NamedTuple):
    """As `Gist`, of devices that were measured for a whole minute."""

    peak: Floats
    activity_ms: Ints
    is_at_rest: Bools
    peak_power_watts: Floats
    peak_memory_mib: Floats
    memory_mib: Floats


def gist_of(standing: Iterable[tuple[Values, int]]) -> Gist:
    """Of values in time order, each with the milliseconds for which it stood."""
    measured_ms = activity_ms = 0
    peak, is_at_rest = 0.0, True
    peak_watts = peak_mib = last_mib = ABSENT
    for values, length_ms in standing:
        activity, watts = activity_of(values), values.get("power_watts", ABSENT)
        measured_ms += length_ms
        activity_ms += round(min(activity, _HIGHEST_ACTIVITY) * ACTIVITY_SCALE) * length_ms
        last_mib = values.get("memory_mib", last_mib)
        peak = activity if activity > peak else peak
        peak_watts = watts if watts > peak_watts else peak_watts
        peak_mib = last_mib if last_mib > peak_mib else peak_mib
        if is_at_rest:
            work = max(values.get("tensor", 1.0), values.get("dram", 1.0))
            is_at_rest = work < AT_REST_UNDER and watts >= 0
    return Gist(measured_ms, peak, activity_ms, is_at_rest, peak_watts, peak_mib, last_mib)


def gists_of(tables: dict[Signal, Floats], lengths_ms: Ints) -> Gists:
    """A table has a row for each scrape and a column for each device, and so has `lengths_ms`.

    A device has a signal in all rows, or in none. The last row stands for some time.
    """
    stood = lengths_ms > 0

    def peak_of(table: Floats) -> Floats:
        peaks: Floats = np.where(stood, table, ABSENT).max(axis=0)
        return peaks

    activity = np.maximum.reduce([tables[signal] for signal in ACTIVITY_SIGNALS], initial=0.0)
    parts = np.rint(np.minimum(activity, _HIGHEST_ACTIVITY) * ACTIVITY_SCALE).astype(np.int64)
    tensor, dram, watts = (peak_of(tables[signal]) for signal in ("tensor", "dram", "power_watts"))
    return Gists(
        peak=peak_of(activity),
        activity_ms=(parts * lengths_ms).sum(axis=0),
        is_at_rest=(np.minimum.reduce([tensor, dram, watts]) >= 0)
        & (np.maximum(tensor, dram) < AT_REST_UNDER),
        peak_power_watts=watts,
        peak_memory_mib=peak_of(tables["memory_mib"]),
        memory_mib=tables["memory_mib"][-1],
    )
