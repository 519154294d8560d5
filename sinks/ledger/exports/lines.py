"""The ledger's entries as frames, with all that describes them.

Making Python objects is what an export spends its time on. So the database sends each entry as a few keys and
amounts, and each thing that they share once for a batch, and polars joins them.
"""

from collections.abc import Generator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import polars as pl
import sqlalchemy as sql

from common.amounts import MONEY_DIGITS, SECOND_DIGITS
from common.billing import Calendar
from schemas.events.ledger import Overhead
from sinks.ledger import csv_file
from sinks.ledger.dimensions import LINES_WITH_ENDINGS, OF_ENTRIES, PLATFORM, UNATTRIBUTED, Dimension
from sinks.ledger.exports.transfers import transfer_lines
from sinks.ledger.selection import Selection
from sinks.ledger.tables import adjustments, entries, machines, postings, prices, tenants

COLUMNS = (
    *csv_file.COLUMNS[:-1],
    *("outcome", "kind", "usage_month", "billing_month", "statement_id"),
    *("adjustment_id", "adjustment_made", "adjustment_by", "adjustment_reason"),
    "person",  # last, so that the released columns keep their places
)
BATCH_ROWS = 40_000

_PRICE_DIGITS = 18
_DTYPES = {int: pl.Int64, str: pl.String, bool: pl.Boolean}
_POSTINGS = sql.select(
    *postings.c["key", "cluster", "node", "start_ms", "end_ms", "provisional"],
    OF_ENTRIES[Dimension.KIND].label("kind"),
    *postings.c["usage_month", "billing_month", "statement_id", "adjustment_id"],
    adjustments.c.made_ms,
    adjustments.c.made_by.label("adjustment_by"),
    adjustments.c.reason.label("adjustment_reason"),
).outerjoin_from(postings, adjustments, adjustments.c.id == postings.c.adjustment_id)
_SHARED = {"posting": _POSTINGS} | {
    name: sql.select(*(column for column in table.c if column.name != "digest"))
    for name, table in (("machine", machines), ("tenant", tenants), ("price", prices))
}


def read_lines(
    connection: sql.Connection,
    calendar: Calendar,
    selection: Selection,
    overhead: Overhead,
    *,
    price_as_text: bool = False,
) -> Generator[pl.DataFrame]:
    """In batches, oldest first, and then the transfers of overhead.

    With no entries there is one empty batch, which has the columns. A price can have any number of digits,
    and only text keeps them all.
    """
    price = pl.col("node_hour_price").cast(pl.String if price_as_text else pl.Decimal(38, _PRICE_DIGITS))
    query = _entries(connection, selection)
    with connection.execute(query, execution_options={"stream_results": True}) as result:
        rows = result.fetchmany(BATCH_ROWS)
        while True:
            yield (batch := _described(connection, _frame(query, rows)).with_columns(price))
            if not (rows := result.fetchmany(BATCH_ROWS)):
                break
    transfers = transfer_lines(connection, calendar, selection, overhead)
    while lines := list(islice(transfers, BATCH_ROWS)):
        yield pl.from_dicts(lines, batch.schema)


def only(lines: pl.DataFrame, whose: Mapping[Dimension, str]) -> pl.DataFrame:
    """As a report names them. Whatever somebody bears has a namespace, a team or a cost centre."""
    is_borne = pl.concat_str("namespace", "team", "cost_centre") != ""
    nameless = pl.when(is_borne).then(pl.lit(UNATTRIBUTED)).otherwise(pl.lit(PLATFORM))
    for dimension, name in whose.items():
        own = pl.col(dimension.field)
        lines = lines.filter(pl.when(own != "").then(own).otherwise(nameless) == name)
    return lines


def _entries(connection: sql.Connection, selection: Selection) -> sql.Select[Any]:
    """In an order that does not depend on keys, which a rebuild changes."""
    return (
        sql.select(*entries.c, OF_ENTRIES[Dimension.OUTCOME].label("outcome"))
        .select_from(LINES_WITH_ENDINGS)
        .where(*selection.where())
        .order_by(
            postings.c.start_ms,
            bytewise(connection, postings.c.cluster),
            bytewise(connection, postings.c.node),
            postings.c.kind != "usage",
            bytewise(connection, postings.c.id),
            entries.c.line,
        )
    )


def _frame(query: sql.Select[Any], rows: Sequence[Sequence[Any]]) -> pl.DataFrame:
    schema = {name: _DTYPES[column.type.python_type] for name, column in query.selected_columns.items()}
    return pl.DataFrame(list(zip(*rows, strict=True)) or None, schema, orient="col")


def _described(connection: sql.Connection, batch: pl.DataFrame) -> pl.DataFrame:
    for name, query in _SHARED.items():
        # The keys are integers, and are written out since as many parameters are slow to compile.
        keys = ", ".join(map(str, batch[name].unique().sort().to_list())) or "NULL"
        wanted = query.where(query.selected_columns["key"].bool_op("IN")(sql.literal_column(f"({keys})")))
        shared = _frame(query, connection.execute(wanted, execution_options={"compiled_cache": None}).all())
        batch = batch.join(shared, how="left", left_on=name, right_on="key", maintain_order="left")
    return batch.with_columns(
        period_start=_instant("start_ms"),
        period_end=_instant("end_ms"),
        adjustment_made=_instant("made_ms"),
        gpu_seconds=_amount("gpu_microseconds", SECOND_DIGITS),
        cost=_amount("cost_nanos", MONEY_DIGITS),
    ).select(COLUMNS)


def _instant(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Datetime("ms", "UTC"))


def _amount(name: str, digits: int) -> pl.Expr:
    return pl.col(name).cast(pl.Decimal(38, digits)) * Decimal(1).scaleb(-digits)


def bytewise(connection: sql.Connection, text: sql.ColumnElement[str]) -> sql.ColumnElement[str]:
    """As Python sorts, whatever the database's locale."""
    return text.collate("C" if connection.dialect.name == "postgresql" else "BINARY")
