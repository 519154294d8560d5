"""Reads tables into frames. The database sends each column as one JSON array, which no Python code walks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import cramjam
import msgspec
import numpy as np
import polars as pl
import sqlalchemy as sql

from common.errors import FallowError
from common.times import HOUR_MS, ceil_to
from schemas.events.ledger import HELD_STATES
from sinks.ledger.packs import COLUMNS, STATUSES
from sinks.ledger.selection import Selection
from sinks.ledger.tables import endings, packs, tenants

STATUS_NAMES = pl.DataFrame(STATUSES, ["state", "estimated"], orient="row").select(
    pl.int_range(pl.len()).alias("key"), pl.all()
)

Integers = np.ndarray[Any, np.dtype[np.int64]]

_TEXTS, _INTEGERS = msgspec.json.Decoder(list[str | None]), msgspec.json.Decoder(list[int | None])
_LEAST_LONG_CHARS = 20_000
# Keys that lie this close are read as a range, if there are enough of them to be worth a query.
_MOST_GAP, _LEAST_RUN = 8, 500


class Damaged(FallowError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the ledger is damaged: {what}. `fallow ledger rebuild` makes a sound copy.")


def read_frame(connection: sql.Connection, query: sql.Select[Any]) -> pl.DataFrame:
    """In no particular order, unless the query is of a subquery that has one."""
    columns, found = query.selected_columns, []
    sent = (sql.cast(each, sql.Integer) if each.type.python_type is bool else each for each in columns)
    arrays: Iterable[sql.ColumnElement[Any]]
    if connection.dialect.name == "sqlite":
        arrays = map(sql.func.json_group_array, sent)
    else:
        arrays = (sql.cast(sql.func.array_to_json(sql.func.array_agg(each)), sql.Text) for each in sent)
    whole = query.with_only_columns(*arrays, maintain_column_froms=True)
    texts = connection.execute(whole, execution_options={"compiled_cache": None}).one()
    for (name, column), text in zip(columns.items(), texts, strict=True):
        kind = column.type.python_type
        try:
            values = _texts(name, text or "[]") if kind is str else _integers(name, text or "[]")
        except (pl.exceptions.ComputeError, msgspec.ValidationError):
            raise Damaged(f"its column {name} holds a value of another type") from None
        found.append(values.cast(pl.Boolean) if kind is bool else values)
    return pl.DataFrame(found)


def _integers(name: str, array: str) -> pl.Series:
    """A long array is read as lines that end in commas, which is twice as fast."""
    if len(array) < _LEAST_LONG_CHARS:
        return pl.Series(name, _INTEGERS.decode(array), pl.Int64)
    lines, schema = array[1:-1].encode(), {name: pl.Int64}
    return pl.read_csv(
        lines, has_header=False, separator=";", eol_char=",", null_values="null", schema=schema
    ).to_series()


def _texts(name: str, array: str) -> pl.Series:
    if len(array) < _LEAST_LONG_CHARS or "\\" in array or "null" in array:
        return pl.Series(name, _TEXTS.decode(array), pl.String)
    return pl.Series(name, [array[2:-2]]).str.split('","').explode()


def read_by_key(connection: sql.Connection, query: sql.Select[Any], keys: pl.Series) -> pl.DataFrame:
    """The rows whose first column has one of these keys."""
    column, own = query.selected_columns[0], keys.to_numpy()
    own = _without_repeats(np.sort(_without_repeats(own)))
    conditions: list[sql.ColumnElement[bool]] = []
    scattered: list[int] = []
    for run in np.split(own, np.flatnonzero(np.diff(own) > _MOST_GAP) + 1):
        if len(run) < _LEAST_RUN:
            scattered += run.tolist()
        else:
            conditions.append(column.between(int(run[0]), int(run[-1])))
    if scattered or not conditions:
        # The keys are integers, and are written out since as many parameters are slow to compile.
        listed = ",".join(map(str, scattered)) or "NULL"
        conditions.append(column.bool_op("IN")(sql.literal_column(f"({listed})")))
    found = pl.concat([read_frame(connection, query.where(each)) for each in conditions], rechunk=True)
    is_wanted = np.isin(found.to_series().to_numpy(), own)
    return found if is_wanted.all() else found.filter(is_wanted)


def _without_repeats(keys: Integers) -> Integers:
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def pages(connection: sql.Connection, selection: Selection, entries: int) -> Iterator[Selection]:
    """Cuts the selection between hours, into parts of about so many entries. Oldest first."""
    sizes = sql.select(packs.c.start_ms, sql.func.sum(packs.c.entries)).where(*selection.where(packs))
    cuts_ms, count = [], 0
    for start_ms, own in connection.execute(
        sizes.group_by(packs.c.start_ms).order_by(packs.c.start_ms)
    ).all():
        if count and count + own > entries:
            cuts_ms.append(ceil_to(start_ms, HOUR_MS))
            count = 0
        count += own
    for start_ms, end_ms in pairwise([selection.start_ms, *cuts_ms, selection.end_ms]):
        yield replace(selection, start_ms=start_ms, end_ms=end_ms)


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


def read_packs(
    connection: sql.Connection, selection: Selection, names: Sequence[str] = COLUMNS
) -> pl.DataFrame:
    """A row for each entry, with the key of its `pack`."""
    query = sql.select(*packs.c["key", "entries", "packed"]).where(*selection.where(packs))
    found, parts = connection.execute(query).all(), [np.empty((len(COLUMNS), 0), "<i8")]
    for key, count, packed in found:
        try:
            parts.append(part := np.empty((len(COLUMNS), count), "<i8"))
            is_whole = cramjam.zstd.decompress_into(packed, part.data.cast("B")) == part.nbytes
        except (cramjam.DecompressionError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise Damaged(f"its pack {key} cannot be read")
    columns = {name: np.concatenate([part[COLUMNS.index(name)] for part in parts]) for name in names}
    keys, counts = (np.array([row[place] for row in found], np.int64) for place in (0, 1))
    return pl.DataFrame(columns | {"pack": np.repeat(keys, counts)})


def outcomes(connection: sql.Connection, lines: pl.DataFrame) -> pl.Series:
    """As OF_ENTRIES has them, for lines with a `tenant`'s key, a `cluster`, a `month` and a `state`."""
    # As an outer join, so that either database starts from the tenants.
    ended = sql.and_(
        endings.c.cluster.in_(lines["cluster"].unique().to_list()),
        endings.c.pod_uid == tenants.c.pod_uid,
        endings.c.attempt == tenants.c.attempt,
    )
    query = sql.select(
        tenants.c.key.label("tenant"), *endings.c["cluster", "outcome"], endings.c.month.label("known")
    )
    found = read_by_key(connection, query.outerjoin_from(tenants, endings, ended), lines["tenant"])
    outcome = pl.when(pl.col("known") <= pl.col("month")).then("outcome").otherwise(pl.lit("running"))
    return (
        lines.lazy()
        .select("tenant", pl.col("cluster", "month").cast(pl.String), "state")
        .join(found.lazy().drop_nulls(), on=("tenant", "cluster"), how="left", maintain_order="left")
        .select(outcome=pl.when(pl.col("state").is_in(HELD_STATES)).then(outcome).otherwise(pl.lit("")))
        .collect()
        .to_series()
    )
