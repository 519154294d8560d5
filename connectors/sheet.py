"""Reads CSV as spreadsheets save it."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from connectors.text_file import read_lines
from schemas.errors import FallowError

T = TypeVar("T")

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9])")
_THOUSANDS = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}([.,])[0-9]{3}(?![0-9])")


class Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, str]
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
        return FallowError(f"{self.path}:{self.line}: {reason}")


class Sheet:
    """Columns are named in lower case. The header is the first line that has the column `gpus`."""

    def __init__(self, path: Path, aliases: Mapping[str, str]) -> None:
        self.path = path
        self._aliases = aliases
        lines = read_lines(path)
        start = list(islice(lines, _MOST_TITLE_LINES))
        self._titles, self._delimiter, self.columns = self._find_header(start)
        self._lines = chain(start[self._titles + 1 :], lines)
        named = [column for column in self.columns if column]
        if len(set(named)) < len(named):
            twice = next(column for index, column in enumerate(named) if column in named[:index])
            raise FallowError(f"{path}:{self._titles + 1}: two columns give {twice}")

    def rows(self) -> Iterator[Row]:
        reader = csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        try:
            for record in reader:
                cells = [cell.strip() for cell in record]
                # The header comes again where files were joined.
                if any(cells) and self._names(cells) != self.columns:
                    yield self._row(self._titles + 1 + reader.line_num, cells)
        except csv.Error as error:
            raise FallowError(f"{self.path}:{self._titles + 1 + reader.line_num}: not CSV: {error}") from None

    def _row(self, line: int, cells: list[str]) -> Row:
        row = Row(self.path, line, dict(zip(self.columns, cells, strict=False)), self._delimiter)
        if any(cells[len(self.columns) :]):
            raise row.error(f"{len(cells)} cells, but the header has {len(self.columns)}")
        if any("\ufffd" in cell for cell in cells):
            raise row.error("this line is not UTF-8. Save the file as CSV UTF-8.")
        if row.text("name").lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
            raise row.error("this looks like a row of totals. Remove it, or give it another name.")
        return row

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        for index, line in enumerate(lines):
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
                if "gpus" in (columns := self._names(cells)):
                    return index, delimiter, columns
        raise FallowError(f"{self.path} has no header with the column gpus. It must be CSV.")

    def _names(self, cells: list[str]) -> list[str]:
        names = (column_name(cell) for cell in cells)
        return [self._aliases.get(name, name) for name in names]


def column_name(text: str) -> str:
    return "_".join(text.strip(' \n"\ufeff').lower().split())
