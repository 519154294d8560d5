"""Holds a long history's samples on disk as arrays, and gives them back by node."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import permutations
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import cramjam
import msgspec
import numpy as np

from common.times import HOUR_MS
from connectors.dcgm.samples import Counts, Locate, why_unplaced
from connectors.dcgm.series import Series
from schemas.records.columns import Column, Floats, Ints, Labels, scrapes_of
from schemas.records.dead_letters import DeadLetter, Reject
from schemas.records.samples import CARD_SIGNALS, Scrape

_SCRAPES_AT_ONCE_MS = 6 * HOUR_MS


class Piece(NamedTuple):
    """Some readings of one series, oldest first."""

    series: Series
    times_ms: Ints
    values: Floats  # as in a Column


def append(path: Path, pieces: Iterable[Piece]) -> None:
    rows = (
        (
            msgspec.json.encode(series),
            int(times_ms[0]),
            int(times_ms[-1]),
            len(times_ms),
            bytes(cramjam.zstd.compress(times_ms.tobytes() + values.tobytes(), level=1)),
        )
        for series, times_ms, values in pieces
    )
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("""
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS pieces (series, first_ms, last_ms, samples, body);
        """)
        db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?, ?)", rows)


class _Entry(NamedTuple):
    series: Series
    first_ms: int
    last_ms: int
    samples: int
    row: int


class StoredSamples(NamedTuple):
    """Where one node's samples are in the file."""

    path: Path
    node: str
    entries: list[_Entry]

    def between(self, start_ms: int, end_ms: int) -> "StoredSamples":
        own = [each for each in self.entries if each.first_ms < end_ms and start_ms <= each.last_ms]
        return self._replace(entries=own)

    def columns(self, start_ms: int, end_ms: int) -> list[Column]:
        """Of each device that has readings in that time."""
        devices: dict[tuple[str, str], list[Piece]] = defaultdict(list)
        with closing(sqlite3.connect(self.path)) as db:
            for series, _, _, samples, row in self.between(start_ms, end_ms).entries:
                (body,) = db.execute("SELECT body FROM pieces WHERE rowid = ?", (row,)).fetchone()
                data = bytes(cramjam.zstd.decompress(body))
                times_ms = np.frombuffer(data, np.int64, samples)
                values = np.frombuffer(data, np.float64, offset=times_ms.nbytes).reshape(-1, samples)
                if (low := times_ms.searchsorted(start_ms)) < (high := times_ms.searchsorted(end_ms)):
                    piece = Piece(series, times_ms[low:high], values[:, low:high])
                    devices[series.uuid, series.instance].append(piece)
        columns = [column_of(pieces) for pieces in devices.values()]
        _share_card_signals(columns)
        return columns

    def scrapes(self, start_ms: int, end_ms: int) -> Iterator[Scrape]:
        """Oldest first."""
        for from_ms in range(start_ms, end_ms, _SCRAPES_AT_ONCE_MS):
            columns = self.columns(from_ms, min(from_ms + _SCRAPES_AT_ONCE_MS, end_ms))
            yield from scrapes_of(self.node, ((each, range(len(each.times_ms))) for each in columns))


def shelve(path: Path, locate: Locate, reject: Reject, counts: Counts) -> dict[str, StoredSamples]:
    """Finds the node of each piece in the file."""
    decode = msgspec.json.Decoder(Series).decode
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT series, first_ms, last_ms, samples, rowid FROM pieces")
        known: dict[bytes, Series] = {}
        entries = [_Entry(known.get(raw) or known.setdefault(raw, decode(raw)), *rest) for raw, *rest in rows]
    entries.sort(key=attrgetter("first_ms"))
    nodes = [locate(entry.series, entry.last_ms) for entry in entries]
    # A free card has no pod to be found by, but it is on the node of the others of its exporter.
    neighbours: dict[str, set[str]] = defaultdict(set)
    for entry, node in zip(entries, nodes, strict=True):
        if node and entry.series.hostname not in ("", node, "localhost"):
            neighbours[entry.series.hostname].add(node)
    only = {hostname: min(found) for hostname, found in neighbours.items() if len(found) == 1}

    shelves: dict[str, StoredSamples] = {}
    unplaced: Counter[Series] = Counter()
    for entry, node in zip(entries, nodes, strict=True):
        if node := node or only.get(entry.series.hostname):
            shelves.setdefault(node, StoredSamples(path, node, [])).entries.append(entry)
            counts.samples += entry.samples
        else:
            unplaced[entry.series] += entry.samples
    for series, count in unplaced.items():
        reject(DeadLetter.of("Prometheus", None, why_unplaced(series, count), series.uuid))
    counts.unplaced += unplaced.total()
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
    values = np.hstack([piece.values for piece in pieces])
    label_indexes = np.repeat(list(map(index_of, own)), [len(piece.times_ms) for piece in pieces])
    if (np.diff(times_ms) < 0).any():
        order = times_ms.argsort(kind="stable")
        times_ms, values, label_indexes = times_ms[order], values[:, order], label_indexes[order]

    firsts = np.flatnonzero(np.diff(times_ms, prepend=-1))
    if len(firsts) < len(times_ms):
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
