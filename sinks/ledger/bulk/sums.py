"""The same sums as cells.py gives, as a frame. A dimension's column has the name of its field."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs
import sqlalchemy as sql

from common.times import format_time
from sinks.ledger.bulk.frames import (
    STATUS_NAMES,
    Integers,
    looked_up,
    overlapped,
    packed_pages,
    places,
    read_by_key,
)
from sinks.ledger.bulk.outcomes import ATTEMPT, Outcomes
from sinks.ledger.cells import Cell
from sinks.ledger.dimensions import OF_ENTRIES, OF_PACKS, Dimension
from sinks.ledger.selection import Selection
from sinks.ledger.tables import machines, packs, postings, prices, tenants

MARKS = "currency", "list_price", "estimated", "provisional"
AMOUNTS = "microseconds", "nanos"
PAGE_ENTRIES = 800_000  # each page takes a dozen milliseconds, whatever its size

PageRead = tuple[pl.DataFrame, dict[str, pl.DataFrame]]  # lines, and what they share, as `summed` takes them
_Queries = dict[str, sql.Select[Any]]

_MOST_CODES = 2**63
_MANY = "pod", "workload"  # other names are few, and are quicker as categories
_HAS_PAYER = ((tenants.c.team != "") | (tenants.c.cost_centre != "")).label("has_payer")
_PRICES = sql.select(
    prices.c.key, sql.func.coalesce(prices.c.currency, "").label("currency"), prices.c.list_price
)


def read_sums(connection: sql.Connection, selection: Selection, by: Sequence[Dimension]) -> pl.DataFrame:
    """Two rows may have the same description. The outcome needs the cluster and both months.

    With any name of a holder comes `has_payer`: whether there is a team or a cost centre.
    """
    outcomes = Outcomes(connection)

    def described(lines: pl.DataFrame, shared: dict[str, pl.DataFrame]) -> PageRead:
        if Dimension.HOUR in by:
            hours = pl.Series(map(format_time, map(int, shared["pack"]["hour"])), dtype=pl.String)
            shared["pack"] = shared["pack"].with_columns(hour=hours)
        if Dimension.OUTCOME in by:
            heads, pods = shared["pack"], shared["tenant"]
            shared["outcome"], keys = outcomes.of(lines, places(lines["pack"], heads), heads, pods)
            shared["tenant"] = pods.drop(ATTEMPT)
            lines.insert_column(0, keys)
        return lines, shared

    queries = queries_for(by, *(tenants.c[ATTEMPT] if Dimension.OUTCOME in by else ()))
    pages = starmap(described, read_pages(connection, selection, queries))
    return narrowed(pl.concat(overlapped(lambda page: summed(*page), pages), how="vertical_relaxed"))


def queries_for(by: Sequence[Dimension], *of_tenants: sql.ColumnElement[Any]) -> _Queries:
    """For all that describes entries, by the column that has its key."""
    of_packs = [OF_PACKS[each].label(each.field) for each in by if each in OF_PACKS]
    queries = {"pack": sql.select(packs.c.key, packs.c.provisional, *of_packs), **shared_queries(by)}
    if Dimension.NODE in by:
        queries["posting"] = sql.select(postings.c.key, postings.c.node)
    if any(each.is_of_holder for each in by):
        queries["tenant"] = queries.get("tenant", sql.select(tenants.c.key)).add_columns(
            _HAS_PAYER, *of_tenants
        )
    return queries


def read_pages(connection: sql.Connection, selection: Selection, queries: _Queries) -> Iterator[PageRead]:
    wanted = [*queries.keys() - {"pack"}, "status", *AMOUNTS]
    for _, lines in packed_pages(connection, selection, PAGE_ENTRIES, wanted):
        shared = {name: read_by_key(connection, query, lines[name]) for name, query in queries.items()}
        yield lines, shared | {"status": STATUS_NAMES}


def shared_queries(by: Iterable[Dimension]) -> _Queries:
    """For what entries share, by the column that has its key."""
    queries: _Queries = {"price": _PRICES}
    for name, table in ("machine", machines), ("tenant", tenants):
        if own := [OF_ENTRIES[each] for each in by if each.field in table.c]:
            queries[name] = sql.select(table.c.key, *own)
    return queries


def summed(lines: pl.DataFrame, shared: Mapping[str, pl.DataFrame], *more: str) -> pl.DataFrame:
    """AMOUNTS and `more`, by all that `shared` says of the lines, whose columns of those names have its keys.

    Several columns are slow to group by. So the first row that says the same stands for each, and the places
    of those rows are the digits of one number, or of more if need be. A line whose row is gone is left out.
    """
    codes: list[Integers] = []
    digits, size, is_gone = [], _MOST_CODES, np.zeros(len(lines), bool)
    for name, rows in shared.items():
        rows = rows.with_columns(cs.string().exclude(_MANY).cast(pl.Categorical))
        first = _first_alike(rows)
        if (count := int(first.max(initial=0)) + 1) * size >= _MOST_CODES:
            codes.append(np.zeros(len(lines), np.int64))
            size = 1
        code = looked_up(lines[name], rows, first.astype(np.int64) * size)
        if code.min(initial=0) < 0:
            is_gone |= code < 0
        codes[-1] += code
        digits.append((rows.drop("key"), pl.col(str(len(codes))) // size % count))
        size *= count
    coded = pl.DataFrame({str(number): each for number, each in enumerate(codes, 1)})
    amounts = *AMOUNTS, *more
    coded = coded.hstack(narrowed(lines.select(amounts)))
    sums = (coded.filter(~is_gone) if is_gone.any() else coded).lazy().group_by(pl.exclude(amounts))
    found = sums.agg(pl.col(amounts).sum()).collect().rechunk()
    return found.select(amounts).hstack(
        [each for rows, place in digits for each in rows[found.select(place).to_series()]]
    )


def narrowed(amounts: pl.DataFrame) -> pl.DataFrame:
    """With its AMOUNTS in a type that holds any sum of them. 64 bits take half the memory, and less time."""
    ends = amounts.select(pl.col(AMOUNTS).max(), pl.col(AMOUNTS).min().name.suffix("_least")).row(0)
    fits = len(amounts) * max(abs(each or 0) for each in ends) < 2**63
    return amounts.cast(dict.fromkeys(AMOUNTS, pl.Int64 if fits else pl.Int128))


def _first_alike(rows: pl.DataFrame) -> Integers:
    """The place of the first row that says the same as each. Pods hardly ever have one name."""
    if "pod" in rows:
        return np.arange(len(rows))
    return (
        rows.with_row_index("place").select(pl.first("place").over(rows.columns[1:])).to_series().to_numpy()
    )


def regrouped(sums: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    return sums.lazy().group_by(*names, *MARKS).agg(pl.col(AMOUNTS).sum()).collect()


def to_cells(sums: pl.DataFrame, by: Sequence[Dimension]) -> list[Cell]:
    fields = [each.field for each in by]
    rows = regrouped(sums, fields).select(*fields, *MARKS, *AMOUNTS).iter_rows()
    return [Cell(dict(zip(by, row, strict=False)), *row[len(by) :]) for row in rows]
