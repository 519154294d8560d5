"""Reads tables as spreadsheets save them. CSV is read here, and xlsx in xlsx.py."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from common.errors import FallowError
from connectors.files.text_file import read_lines

T = TypeVar("T")

MOST_TITLE_LINES = 20
NOT_UTF_8 = "this line is not UTF-8. Save the file as CSV UTF-8."
NO_SAVED_VALUE = "#FORMULA"  # stands in a cell whose formula was never calculated
TOTALS = ("total", "totals", "grand total", "sum", "subtotal", "average")
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9])")
_THOUSANDS = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}([.,])[0-9]{3}(?![0-9])")


Record = tuple[int, Sequence[str]]  # a line's number, and its cells


class SheetLayout(NamedTuple):
    """How to know a kind of table."""

    name_of: Callable[[str], str]  # a column's name, from its heading. Only "" may be given twice.
    score: Callable[[Sequence[str]], int]  # of a line with these names. The first best above 0 is the header.
    wanted: str  # what a header must have, in words


class Number(str):
    """The text of a cell that a workbook holds as a number, so that its point is surely a decimal one."""

    number_format = ""
    is_formula = False


class Struck(str):
    """The text of a cell that is struck through."""


class Row(NamedTuple):
    origin: str
    line: int
    cells: dict[str, str]
    record: Sequence[str]  # the same, in the order of the headings
    delimiter: str

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def value(self, column: str, parse: Callable[[str], T]) -> T | None:
        """None for an empty cell. `parse` gets the text with a decimal point, and raises ValueError."""
        if not (text := self.text(column)):
            return None
        # Spreadsheets that write semicolons group thousands with a point.
        doubtful = _THOUSANDS.search(text) if ":" not in text else None
        if doubtful and (doubtful[1] == "," or self.delimiter == ";"):
            raise self.error(f"{column}: {text!r} could be thousands or a fraction. Write 1500, or 1.5")
        try:
            return parse(_DECIMAL_COMMA.sub(".", text))
        except ValueError as error:
            raise self.error(f"{column}: {text!r} is not {error}") from None

    def required(self, column: str, parse: Callable[[str], T]) -> T:
        if (value := self.value(column, parse)) is None:
            raise self.error(f"{column} is empty")
        return value

    def error(self, reason: str) -> FallowError:
        return FallowError(f"{self.origin}:{self.line}: {reason}")


class Sheet:
    def __init__(
        self,
        origin: str,
        titles: Iterable[str],
        header: Record,
        records: Iterable[Record],
        layout: SheetLayout,
        *,
        delimiter: str = "",
        tab: str = "",
    ) -> None:
        self.origin = origin
        self.title = " ".join(filter(None, titles))  # all that stands above the header
        self.header_line, self.headings = header
        self.columns = [layout.name_of(heading) for heading in self.headings]
        self.delimiter = delimiter
        self.tab = tab  # its name in a workbook
        self._records = records
        self._layout = layout
        named = [column for column in self.columns if column]
        if len(set(named)) < len(named):
            twice = next(column for index, column in enumerate(named) if column in named[:index])
            raise self.error(f"two columns give {twice}")

    def rows(self) -> Iterator[Row]:
        for line, cells in self._records:
            if any(cells) and not self._is_header(cells):
                yield self._row(line, cells)

    def error(self, reason: str) -> FallowError:
        return FallowError(f"{self.origin}:{self.header_line}: {reason}")

    def _is_header(self, cells: Sequence[str]) -> bool:
        """It comes again where files were joined."""
        names = map(self._layout.name_of, cells)
        return len(cells) == len(self.columns) and all(map(str.__eq__, names, self.columns))

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        row = Row(self.origin, line, dict(zip(self.columns, cells, strict=False)), cells, self.delimiter)
        if any(cells[len(self.columns) :]):
            hint = ". Put a cell that holds a comma in quotes." if self.delimiter == "," else ""
            raise row.error(f"{len(cells)} cells, but the header has {len(self.columns)}{hint}")
        if any("\ufffd" in cell for cell in cells):
            raise row.error(NOT_UTF_8)
        if row.text("name").lower().rstrip(":") in TOTALS:
            raise row.error("this looks like a row of totals. Remove it, or give it another name.")
        return row


def read_csv(path: Path, layout: SheetLayout, lines: Iterator[str] | None = None) -> Sheet:
    lines = lines or read_lines(path)
    start = list(islice(lines, MOST_TITLE_LINES))
    score, above, end, delimiter, headings = max(_headers(start, layout), key=lambda each: each[0])
    if not score:
        raise FallowError(f"{path} has no header with {layout.wanted}. It must be CSV.")
    titles = (line.strip(f"{delimiter} \n") for line in start[:above])
    records = _records(path, chain(start[end:], lines), delimiter, end)
    return Sheet(str(path), titles, (above + 1, headings), records, layout, delimiter=delimiter)


def with_column(wanted: str, aliases: Mapping[str, str]) -> SheetLayout:
    """Columns are named in lower case. The header is the first line that has the wanted one."""
    return SheetLayout(
        lambda heading: aliases.get(column_name(heading), column_name(heading)),
        lambda names: wanted in names,
        f"the column {wanted}",
    )


def _headers(lines: list[str], layout: SheetLayout) -> Iterator[tuple[int, int, int, str, list[str]]]:
    """Each way to read a header: its score, the lines above it and up to its end, its delimiter and cells."""
    for index, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                cells = [cell.strip() for cell in next(reader)]
                score = layout.score([layout.name_of(cell) for cell in cells])
                yield score, index, index + reader.line_num, delimiter, cells
    yield 0, 0, 0, "", []


def _records(path: Path, lines: Iterable[str], delimiter: str, lines_above: int) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            yield lines_above + reader.line_num, [cell.strip() for cell in record]
    except csv.Error as error:
        raise FallowError(f"{path}:{lines_above + reader.line_num}: not CSV: {error}") from None


def column_name(text: str) -> str:
    return "_".join(text.strip(' \n"\ufeff').lower().split())
