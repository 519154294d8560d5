"""Holds a long history's samples on disk as arrays, and gives them back by node."""

import os
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import cramjam
import msgspec
import numpy as np
from numpy.typing import NDArray

from connectors.dcgm.samples import Counts, Locate, why_unplaced
from connectors.dcgm.series import Series
from schemas.records.columns import Column, Floats, Ints, Labels
from schemas.records.dead_letters import DeadLetter, Reject
from schemas.records.samples import CARD_SIGNALS, SIGNALS

_ENTRY = np.dtype([(name, np.int64) for name in ("first_ms", "last_ms", "samples", "offset", "size")])
_decode_series = msgspec.json.Decoder(Series).decode


class Piece(NamedTuple):
    """Some readings of one series, oldest first."""

    series: Series
    times_ms: Ints
    values: Floats  # as in a Column


def append(path: Path, pieces: Iterable[Piece]) -> None:
    """The database at `path` lists them. They lie in a plain file, from which each takes one call to read."""
    rows = []
    with _bodies(path).open("ab") as file:
        offset = file.tell()
        for series, times_ms, values in pieces:
            raw = msgspec.json.encode(series)
            size = file.write(cramjam.lz4.compress_block(times_ms.tobytes() + values.tobytes() + raw))
            rows.append((raw, times_ms.item(0), times_ms.item(-1), len(times_ms), offset, size))
            offset += size
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("""
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS pieces (series, first_ms, last_ms, samples, offset, size);
        """)
        db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?)", rows)


def _bodies(path: Path) -> Path:
    return path.with_suffix(".lz4")


def sampled_series(path: Path) -> Iterator[tuple[Series, int]]:
    """Each series, with some of its samples' times."""
    with closing(sqlite3.connect(path)) as db:
        for raw, first_ms, last_ms in db.execute("SELECT series, first_ms, last_ms FROM pieces"):
            yield from product([_decode_series(raw)], (first_ms, last_ms))


class StoredSamples(NamedTuple):
    """Where one node's samples are in the file. Short jobs leave millions of pieces."""

    path: Path
    node: str
    entries: NDArray[np.void]  # of _ENTRY, oldest first

    def between(self, start_ms: int, end_ms: int) -> "StoredSamples":
        entries = self.entries
        return self._replace(
            entries=entries[(entries["first_ms"] < end_ms) & (start_ms <= entries["last_ms"])]
        )

    def samples(self) -> int:
        return int(self.entries["samples"].sum())

    def columns(self, start_ms: int, end_ms: int) -> list[Column]:
        """Of each device that has readings in that time."""
        devices: dict[tuple[str, str], list[Piece]] = defaultdict(list)
        with self.path.open("rb") as file:
            for first_ms, last_ms, samples, offset, size in self.between(start_ms, end_ms).entries.tolist():
                data = bytes(cramjam.lz4.decompress_block(os.pread(file.fileno(), size, offset)))
                times_ms = np.ndarray(samples, np.int64, data)
                values = np.ndarray((len(SIGNALS), samples), np.float64, data, times_ms.nbytes)
                series = _decode_series(data[times_ms.nbytes + values.nbytes :])
                if first_ms < start_ms or end_ms <= last_ms:
                    own = slice(*times_ms.searchsorted([start_ms, end_ms]))
                    times_ms, values = times_ms[own], values[:, own]
                if len(times_ms):
                    devices[series.uuid, series.instance].append(Piece(series, times_ms, values))
        columns = [column_of(pieces) for pieces in devices.values()]
        _share_card_signals(columns)
        return columns


def shelve(path: Path, locate: Locate, reject: Reject, counts: Counts) -> dict[str, StoredSamples]:
    """Finds the node of each piece in the file."""
    entries: dict[str, array[int]] = defaultdict(partial(array, "q"))
    # A free card has no pod to be found by, but it is on the node of the others of its exporter.
    neighbours: dict[str, set[str]] = defaultdict(set)
    homeless: dict[Series, array[int]] = defaultdict(partial(array, "q"))
    with closing(sqlite3.connect(path)) as db:
        for raw, *entry in db.execute(f"SELECT series, {', '.join(_ENTRY.names or ())} FROM pieces"):
            node = locate(series := _decode_series(raw), entry[1])
            (entries[node] if node else homeless[series]).extend(entry)
            if node and series.hostname not in ("", node, "localhost"):
                neighbours[series.hostname].add(node)
    for series, own in homeless.items():
        if len(nodes := neighbours[series.hostname]) == 1:
            entries[min(nodes)] += own
        else:
            count = int(np.frombuffer(own, _ENTRY)["samples"].sum())
            reject(DeadLetter.of("Prometheus", None, why_unplaced(series, count), series.uuid))
            counts.unplaced += count
    shelves = {
        node: StoredSamples(
            _bodies(path), node, np.sort(np.frombuffer(own, _ENTRY), order=["first_ms", "offset"])
        )
        for node, own in entries.items()
    }
    counts.samples += sum(shelf.samples() for shelf in shelves.values())
    return shelves


def column_of(pieces: list[Piece]) -> Column:
    """Joins one device's series. Those that share an instant are merged as `Reading.merge` does it."""
    indexes: dict[Labels, int] = {}

    def index_of(labels: Labels) -> int:
        return indexes.setdefault(labels, len(indexes))

    own = [
        Labels(s.slices, (s.holder,) if s.holder else (), s.limit_watts, s.partitions, s.faults)
        for s, _, _ in pieces
    ]
    times_ms = np.concatenate([piece.times_ms for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces], axis=1)
    label_indexes = np.repeat(list(map(index_of, own)), [len(piece.times_ms) for piece in pieces])
    if (times_ms[1:] < times_ms[:-1]).any():
        order = times_ms.argsort(kind="stable")
        times_ms, values, label_indexes = times_ms[order], values[:, order], label_indexes[order]

    if (times_ms[1:] == times_ms[:-1]).any():
        firsts = np.flatnonzero(np.diff(times_ms, prepend=-1))
        known = list(indexes)
        groups = [frozenset(group.tolist()) for group in np.split(label_indexes, firsts[1:])]
        merged = {group: index_of(_together([known[index] for index in group])) for group in set(groups)}
        times_ms, values = times_ms[firsts], np.fmax.reduceat(values, firsts, axis=1)
        label_indexes = np.array([merged[group] for group in groups])
    series = pieces[0].series
    return Column(series.uuid, series.instance, times_ms, values, list(indexes), label_indexes)


def _together(several: list[Labels]) -> Labels:
    holders = {holder for labels in several for holder in labels.holders}
    faults = {fault for labels in several for fault in labels.faults}
    slices, _, limits_watts, partitions, _ = zip(*several, strict=True)
    return Labels(
        max(slices), tuple(sorted(holders)), max(limits_watts), max(partitions), tuple(sorted(faults))
    )


def _share_card_signals(columns: list[Column]) -> None:
    """As `one_for_each_device` does it for readings."""
    partitions = [column for column in columns if column.labels[0].partitions]
    for own, other in permutations(partitions, 2):
        if own.uuid == other.uuid:
            _, here, there = np.intersect1d(
                own.times_ms, other.times_ms, assume_unique=True, return_indices=True
            )
            for signal in CARD_SIGNALS:
                own.signal(signal)[here] = np.fmax(own.signal(signal)[here], other.signal(signal)[there])
