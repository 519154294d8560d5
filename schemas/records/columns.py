"""A device's readings as arrays, for a history that is too long to take one sample at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from schemas.records.samples import SIGNALS, Holder, Reading, Scrape, Signal, Values

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Labels(NamedTuple):
    slices: int
    holders: tuple[Holder, ...]
    limit_watts: int
    partitions: int = 0
    faults: tuple[str, ...] = ()


class Column(NamedTuple):
    """Oldest first, with one reading for each instant."""

    uuid: str
    instance: str
    times_ms: Ints
    values: Floats  # a row for each of SIGNALS, with NaN where a reading lacks it
    labels: list[Labels]  # no two alike
    label_indexes: Ints

    def signal(self, signal: Signal) -> Floats:
        row: Floats = self.values[SIGNALS.index(signal)]
        return row

    def values_at(self, index: int) -> Values:
        row = self.values[:, index].tolist()
        return {signal: value for signal, value in zip(SIGNALS, row, strict=True) if value >= 0}

    def readings(self, indexes: Iterable[int]) -> Iterator[tuple[int, Reading]]:
        """Each with its time."""
        for index in indexes:
            values, labels = self.values_at(index), self.labels[self.label_indexes.item(index)]
            yield self.times_ms.item(index), Reading(self.uuid, values, self.instance, *labels)


class _Unpacked(Scrape, gc=False):
    """For a fold in this process, which would only unpack it again. It looks like no other scrape."""

    own: list[Reading]

    def readings(self) -> list[Reading]:
        return self.own


def scrapes_of(node: str, columns: Iterable[Column], start_ms: int, end_ms: int) -> list[Scrape]:
    """Oldest first."""
    instants: dict[int, list[Reading]] = {}
    for column in columns:
        indexes = range(column.times_ms.searchsorted(start_ms), column.times_ms.searchsorted(end_ms))
        for time_ms, reading in column.readings(indexes):
            instants.setdefault(time_ms, []).append(reading)
    return [_Unpacked(time_ms, node, Raw(b"[]"), b"", instants[time_ms]) for time_ms in sorted(instants)]
