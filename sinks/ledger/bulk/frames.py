"""Reads the ledger into frames, by pages and by keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import cramjam
import numpy as np
import polars as pl
import sqlalchemy as sql

from sinks.ledger.bulk.arrays import read_frame
from sinks.ledger.packs import COLUMNS, STATUSES, pages_of
from sinks.ledger.selection import Selection
from sinks.ledger.store import Damaged, is_among
from sinks.ledger.tables import packs

STATUS_NAMES = pl.DataFrame(STATUSES, ["state", "estimated"], orient="row").select(
    pl.int_range(pl.len()).alias("key"), pl.all()
)

Integers = np.ndarray[Any, np.dtype[np.int64]]
_Read = TypeVar("_Read")
_Done = TypeVar("_Done")

# Keys that lie this close are read as a range, if there are enough of them to be worth a query.
_MOST_GAP, _LEAST_RUN = 8, 500
_PACKS_AT_ONCE = 32  # which spares most of the calls, and still fits the processor's cache


def read_by_key(connection: sql.Connection, query: sql.Select[Any], keys: pl.Series) -> pl.DataFrame:
    """The rows whose first column has one of these keys."""
    column, own = query.selected_columns[0], _distinct(keys.to_numpy())
    starts = np.concatenate([[0], np.flatnonzero(np.diff(own) > _MOST_GAP) + 1])
    lengths = np.diff(starts, append=len(own))
    is_long = lengths >= _LEAST_RUN
    conditions: list[sql.ColumnElement[bool]] = [
        column.between(int(own[start]), int(own[start + length - 1]))
        for start, length in zip(starts[is_long], lengths[is_long], strict=True)
    ]
    if (scattered := own[~np.repeat(is_long, lengths)].tolist()) or not conditions:
        conditions.append(is_among(column, scattered))
    found = pl.concat([read_frame(connection, query.where(each)) for each in conditions], rechunk=True)
    is_wanted = np.isin(found.to_series().to_numpy(), own)
    return found if is_wanted.all() else found.filter(is_wanted)


def _distinct(keys: Integers) -> Integers:
    """In order. The ledger counts keys up, so to tick them off is quicker than to sort them."""
    least, most = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    if most - least > _MOST_GAP * len(keys):
        return np.unique(keys)
    is_there = np.zeros(most - least + 1, bool)
    is_there[keys - least] = True
    return np.flatnonzero(is_there) + least


def places(keys: pl.Series, rows: pl.DataFrame) -> pl.Series:
    """Each key's place among the rows, or null."""
    found = pl.Series(keys.name, looked_up(keys, rows, np.arange(len(rows))))
    return found.cast(pl.UInt32, strict=False)


def looked_up(keys: pl.Series, rows: pl.DataFrame, values: Integers) -> Integers:
    """The value of each key's row, or -1. The ledger counts keys up, so a table of them is small."""
    own = rows["key"].to_numpy()
    before, after = (own.min() - 1, own.max() + 1) if len(own) else (0, 0)
    table: Integers = np.full(after - before + 1, -1)
    table[own - before] = values
    wanted: Integers = keys.fill_null(before).to_numpy() - before
    return table.take(wanted, mode="clip")


def packed_pages(
    connection: sql.Connection, selection: Selection, entries: int, names: Sequence[str] = COLUMNS
) -> Iterator[tuple[Selection, pl.DataFrame]]:
    """Parts of the selection, oldest first. Each has a row for each entry, with the key of its `pack`."""
    found = ((page, _packs_of(connection, page)) for page in pages_of(connection, selection, entries))
    return overlapped(lambda each: (each[0], _unpacked(each[1], names)), found)


def read_packed(connection: sql.Connection, page: Selection, names: Sequence[str]) -> pl.DataFrame:
    """As one of those parts."""
    return _unpacked(_packs_of(connection, page), names)


def _packs_of(connection: sql.Connection, page: Selection) -> Sequence[Any]:
    query = sql.select(*packs.c["key", "entries", "packed"]).order_by(packs.c.key)
    return connection.execute(query.where(*page.where(packs))).all()


def _unpacked(found: Sequence[Any], names: Sequence[str]) -> pl.DataFrame:
    if wrong := [key for key, count, _ in found if not (isinstance(count, int) and count > 0)]:
        raise Damaged(f"its pack {wrong[0]} cannot be read")
    keys, counts = (np.array([row[place] for row in found], np.int64) for place in (0, 1))
    columns, start = np.empty((len(names), counts.sum()), np.int64), 0
    for first in range(0, len(found), _PACKS_AT_ONCE):
        if (blocks := _decompressed(some := found[first : first + _PACKS_AT_ONCE])) is None:
            key = next(row[0] for row in some if _decompressed([row]) is None)
            raise Damaged(f"its pack {key} cannot be read")
        end = start + sum(count for _, count, _ in some)
        for column, place in zip(columns, map(COLUMNS.index, names), strict=True):
            np.concatenate([block[place] for block in blocks], out=column[start:end])
        start = end
    return pl.DataFrame(dict(zip(names, columns, strict=True)) | {"pack": np.repeat(keys, counts)})


def _decompressed(found: Sequence[Any]) -> list[Integers] | None:
    """Each pack's COLUMNS, or None if any is damaged."""
    ends = [0, *accumulate(len(COLUMNS) * count for _, count, _ in found)]
    numbers = np.empty(ends[-1], "<i8")
    try:
        size = cramjam.zstd.decompress_into(b"".join(row[2] for row in found), numbers.data.cast("B"))
    except (cramjam.DecompressionError, TypeError):
        return None
    blocks = [numbers[start:end].reshape(len(COLUMNS), -1) for start, end in pairwise(ends)]
    return blocks if size == numbers.nbytes else None


def overlapped(work: Callable[[_Read], _Done], pages: Iterable[_Read]) -> Iterator[_Done]:
    """As `map`, but each page is worked on while the database is asked for the next."""
    with ThreadPoolExecutor(1) as worker:
        last = None
        for page in pages:
            done, last = last, worker.submit(work, page)
            if done:
                yield done.result()
        if last:
            yield last.result()
