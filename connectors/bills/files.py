"""Streams the lines of a bill's files: CSV, gzipped or not, and Parquet."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count, islice
from operator import itemgetter
from pathlib import Path

import pyarrow
import pyarrow.parquet

from connectors.bills.cur import CUR
from connectors.bills.focus import FOCUS
from connectors.bills.rows import DecimalMark, Format, Row
from connectors.text_file import read_lines
from schemas.errors import FallowError

# Archives and workbooks cannot be read. Passing over one would leave out a part of the bill in silence.
_SUFFIXES = (".csv", ".tsv", ".gz", ".parquet", ".zip", ".xlsx")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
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
    return _open_parquet(path) if path.suffix.lower() == ".parquet" else _open_csv(path)


def _could_be_a_bill(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not path.is_dir()


def _recognise(header: Sequence[str], path: Path) -> tuple[Format, dict[str, int]] | None:
    for bill_format in (FOCUS, CUR):
        if positions := bill_format.positions(header, path):
            return bill_format, positions
    return None


def _no_bill(path: Path) -> FallowError:
    return FallowError(
        f"{path} is neither FOCUS nor an AWS Cost and Usage Report: it has no header with columns such as "
        "EffectiveCost or line_item_unblended_cost"
    )


def _open_csv(path: Path) -> tuple[Format, Iterator[Row]]:
    if path.suffix.lower() in (".zip", ".xlsx"):
        raise FallowError(f"{path} is an archive or a workbook. Give the CSV or Parquet files themselves.")
    lines = read_lines(path)
    for header_line, line in enumerate(islice(lines, _MOST_TITLE_LINES), 1):
        delimiter = max(_DELIMITERS, key=line.count)
        header = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
        if known := _recognise(header, path):
            return known[0], _csv_rows(path, chain([line], lines), header_line - 1, delimiter, known[1])
    raise _no_bill(path)


def _csv_rows(
    path: Path, lines: Iterator[str], titles: int, delimiter: str, positions: dict[str, int]
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    pick, mark = itemgetter(*positions.values()), DecimalMark("." if delimiter == "," else "")
    try:
        header = next(reader)
        width, names = len(header), pick(header)
        for record in reader:
            cells = pick(record + [""] * (width - len(record)) if len(record) < width else record)
            # The header comes again where files were joined, at times after a byte-order mark.
            if not any(cells) or sum(map(str.__eq__, cells[:3], names)) > 1:
                continue
            row = Row(path, titles + reader.line_num, dict(zip(positions, cells, strict=True)), mark)
            if any(record[width:]):
                raise row.error(f"{len(record)} cells, but the header has {width}")
            yield row
    except csv.Error as error:
        raise FallowError(f"{path}:{titles + reader.line_num}: not CSV: {error}") from None
    mark.check()


def _open_parquet(path: Path) -> tuple[Format, Iterator[Row]]:
    with _parquet_errors(path):
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
    if not (known := _recognise(file.schema_arrow.names, path)):
        raise _no_bill(path)
    return known[0], _parquet_rows(path, file, known[1])


def _parquet_rows(path: Path, file: pyarrow.parquet.ParquetFile, positions: dict[str, int]) -> Iterator[Row]:
    names = [file.schema_arrow.names[index] for index in positions.values()]
    mark, numbers = DecimalMark("."), count(1)
    with _parquet_errors(path), file:
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=names):
            for cells in zip(*(_as_text(batch[name]) for name in names), strict=True):
                yield Row(path, next(numbers), dict(zip(positions, cells, strict=True)), mark)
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
    except (OSError, pyarrow.ArrowException) as error:
        raise FallowError(f"cannot read {path} as Parquet: {error}") from None
