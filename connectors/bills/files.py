"""Streams the lines of a bill's files: CSV, gzipped or not, and Parquet."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import polars as pl

from common.errors import FallowError
from connectors.bills.cur import CUR
from connectors.bills.focus import FOCUS
from connectors.bills.rows import BillFormat, BillRow, DecimalMark
from connectors.files.sheet import Sheet, SheetLayout, read_csv

_FORMATS = FOCUS, CUR
_WANTED = "the columns of FOCUS or of an AWS Cost and Usage Report"
_READABLE = ".csv", ".tsv", ".gz", ".parquet"
_UNREADABLE = ".zip", ".xlsx"  # passing over one in a folder would leave out a part of the bill in silence
_PARQUET_ROWS_AT_ONCE = 50_000
_AZURE_ADVICE = (
    "is Azure's own export. In Cost Management, create an export of the type "
    '"Cost and usage details (FOCUS)", and give its files.'
)
_GOOGLE_ADVICE = (
    "is Google's own export. Export Google's FOCUS view of the detailed usage cost export from BigQuery, "
    "as Parquet or CSV, with the columns ResourceName and x_Credits."
)
# Exports that are not read, by columns that only they have.
_OTHER_EXPORTS = {
    _AZURE_ADVICE: (
        *("MeterCategory", "MeterSubCategory", "MeterId", "MeterName", "ConsumedService"),
        *("CostInBillingCurrency", "PreTaxCost"),
    ),
    _GOOGLE_ADVICE: (
        *("usage_start_time", "usage_end_time", "sku.description", "service.description", "cost_type"),
        *("Usage start date", "Unrounded cost"),
    ),
}

# Else polars gives up on a file that has times in a zone such as +05:30.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Looks through folders and all below them. A file that is named twice comes once."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = sorted(filter(_could_be_a_bill, path.rglob("*"))) if path.is_dir() else [path]
        if not found:
            raise FallowError(f"{path} holds no .csv, .csv.gz or .parquet file")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def open_table(path: Path) -> tuple[BillFormat, Iterator[BillRow]]:
    if path.suffix.lower() in _UNREADABLE:
        raise FallowError(f"{path} is an archive or a workbook. Give the CSV or Parquet files themselves.")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".avro"):
        raise FallowError(
            f"{path} is not CSV or Parquet. If it is from BigQuery, it probably {_GOOGLE_ADVICE}"
        )
    if path.suffix.lower() != ".parquet":
        sheet = read_csv(path, SheetLayout(_column, _score, _WANTED))
        return _format_of(sheet.columns, path), _csv_rows(path, sheet)
    with _parquet_errors(path):
        file = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        types = {heading: dtype for heading, dtype in file.collect_schema().items() if _column(heading)}
    headings = {_column(heading): heading for heading in types}
    bill_format = _format_of(headings, path)
    for heading, dtype in types.items():
        if isinstance(dtype, pl.Decimal) and dtype.precision > 38:
            raise FallowError(f"{path}: {heading} has over 38 digits. Cast it to NUMERIC, or export as CSV.")
    return bill_format, _parquet_rows(path, file, headings)


def _could_be_a_bill(path: Path) -> bool:
    return path.suffix.lower() in _READABLE + _UNREADABLE and path.name[0] != "." and not path.is_dir()


def _letters(name: str) -> str:
    """The same for lineItem/ResourceId, line_item_resource_id and Line Item Resource ID."""
    return "".join(filter(str.isalnum, name.lower()))


_COLUMNS = {_letters(column): column for each in _FORMATS for column in each.required + each.optional}
_COLUMNS |= {_letters(column): column for columns in _OTHER_EXPORTS.values() for column in columns}


@lru_cache(4096)
def _column(heading: str) -> str:
    """Empty for one that is not read."""
    return _COLUMNS.get(_letters(heading), "")


def _score(columns: Collection[str]) -> int:
    return max(each.score(columns) for each in _FORMATS) or bool(_advice(columns))


def _advice(columns: Collection[str]) -> str:
    found = (advice for advice, own in _OTHER_EXPORTS.items() if sum(each in columns for each in own) > 1)
    return next(found, "")


def _format_of(columns: Collection[str], path: Path) -> BillFormat:
    best = max(_FORMATS, key=lambda each: each.score(columns))
    if not best.score(columns):
        raise FallowError(f"{path} {_advice(columns) or f'does not have {_WANTED}'}")
    best.check(columns, path)
    return best


def _csv_rows(path: Path, sheet: Sheet) -> Iterator[BillRow]:
    mark = DecimalMark("." if sheet.delimiter == "," else "")
    for row in sheet.rows():
        yield BillRow(path, row.line, row.cells, mark)
    mark.check()


def _parquet_rows(path: Path, file: pl.LazyFrame, headings: dict[str, str]) -> Iterator[BillRow]:
    mark, wanted = DecimalMark("."), file.select(pl.selectors.by_name(headings.values()))
    with _parquet_errors(path):
        # By slices, since polars's own batches are read far ahead, and whole row groups at a time.
        for start in range(0, file.select(pl.len()).collect().item(), _PARQUET_ROWS_AT_ONCE):
            columns = map(_as_text, wanted.slice(start, _PARQUET_ROWS_AT_ONCE).collect())
            for number, cells in enumerate(zip(*columns, strict=True), start + 1):
                yield BillRow(path, number, dict(zip(headings, cells, strict=True)), mark)
    mark.check()


def _as_text(column: pl.Series) -> Iterable[str]:
    """A double becomes the shortest decimal that gives it back, which is what the CSV export has."""
    if (column := column.ext.storage()).dtype.is_nested():
        return (json.dumps(value, default=str) if value else "" for value in column.to_list())
    if column.dtype == pl.Datetime:
        column = column.cast(pl.Datetime("us"))  # in UTC
    return column.cast(pl.String).fill_null("")


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]  # the rest is a query plan
        raise FallowError(f"cannot read {path} as Parquet: {reason}") from None
