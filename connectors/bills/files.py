"""Streams the lines of a bill's files: CSV, gzipped or not, and Parquet."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path

import pyarrow
import pyarrow.parquet

from connectors.bills.cur import CUR
from connectors.bills.focus import FOCUS
from connectors.bills.rows import DecimalMark, Format, Row
from connectors.sheet import Layout, Sheet, read_csv
from schemas.errors import FallowError

_FORMATS = FOCUS, CUR
_WANTED = "the columns of FOCUS or of an AWS Cost and Usage Report"
_READABLE = ".csv", ".tsv", ".gz", ".parquet"
_UNREADABLE = ".zip", ".xlsx"  # passing over one in a folder would leave out a part of the bill in silence
_PARQUET_ROWS_AT_ONCE = 20_000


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


def open_table(path: Path) -> tuple[Format, Iterator[Row]]:
    if path.suffix.lower() in _UNREADABLE:
        raise FallowError(f"{path} is an archive or a workbook. Give the CSV or Parquet files themselves.")
    if path.suffix.lower() != ".parquet":
        sheet = read_csv(path, Layout(_column, _score, _WANTED))
        return _format_of(sheet.columns, path), _csv_rows(path, sheet)
    with _parquet_errors(path):
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        headings = {_column(heading): heading for heading in file.schema_arrow.names if _column(heading)}
    return _format_of(headings, path), _parquet_rows(path, file, headings)


def _could_be_a_bill(path: Path) -> bool:
    return path.suffix.lower() in _READABLE + _UNREADABLE and path.name[0] != "." and not path.is_dir()


def _letters(name: str) -> str:
    """The same for lineItem/ResourceId, line_item_resource_id and Line Item Resource ID."""
    return "".join(filter(str.isalnum, name.lower()))


_COLUMNS = {_letters(column): column for each in _FORMATS for column in each.required + each.optional}


@lru_cache(4096)
def _column(heading: str) -> str:
    """Empty for one that is not read."""
    return _COLUMNS.get(_letters(heading), "")


def _score(columns: Collection[str]) -> int:
    return max(each.score(columns) for each in _FORMATS)


def _format_of(columns: Collection[str], path: Path) -> Format:
    if not _score(columns):
        raise FallowError(f"{path} does not have {_WANTED}")
    best = max(_FORMATS, key=lambda each: each.score(columns))
    best.check(columns, path)
    return best


def _csv_rows(path: Path, sheet: Sheet) -> Iterator[Row]:
    mark = DecimalMark("." if sheet.delimiter == "," else "")
    for row in sheet.rows():
        yield Row(path, row.line, row.cells, mark)
    mark.check()


def _parquet_rows(path: Path, file: pyarrow.parquet.ParquetFile, headings: dict[str, str]) -> Iterator[Row]:
    mark, numbers = DecimalMark("."), count(1)
    with _parquet_errors(path), file:
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=list(headings.values())):
            for cells in zip(*(_as_text(batch[heading]) for heading in headings.values()), strict=True):
                yield Row(path, next(numbers), dict(zip(headings, cells, strict=True)), mark)
    mark.check()


def _as_text(column: pyarrow.Array) -> Iterable[str]:
    """A double becomes the shortest decimal that gives it back, which is what the CSV export has."""
    if pyarrow.types.is_nested(column.type):
        return (str(value or "") for value in column.to_pylist())
    texts: list[str] = column.cast(pyarrow.string()).fill_null("").to_pylist()
    return texts


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise FallowError(f"cannot read {path} as Parquet: {error}") from None
