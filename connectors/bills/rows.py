"""The cells of a bill's file as text, numbers and times."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from common.errors import FallowError
from common.times import EARLIEST_MS, parse_time
from connectors.bills.lines import BillLine

MAX_AMOUNT = Decimal("1e24")  # Google counts memory in byte-seconds

_LATEST_MS = parse_time("2100-01-01")
_NULLS = frozenset(("", "NULL", "null", "Null", "\\N"))
_NUMBER = re.compile(r"[+-]?(?:\d+|(?=[.,]\d))(?:([.,])\d*)?(?:[eE][+-]?\d{1,3})?", re.ASCII)
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_AS_EXPORTED = "If a spreadsheet has saved this file, give the one that the cloud wrote."


@dataclass(frozen=True)
class BillFormat:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    resource_column: str
    to_get_resources: str
    line: Callable[["BillRow"], BillLine | None]

    def score(self, columns: Collection[str]) -> int:
        """0 unless a header with these columns is of this format, if perhaps an incomplete one."""
        found = sum(column in columns for column in self.required)
        return found if 2 * found >= len(self.required) else 0

    def check(self, columns: Collection[str], path: Path) -> None:
        if missing := [column for column in self.required if column not in columns]:
            remedy = self.to_get_resources if missing == [self.resource_column] else "Export all columns."
            raise FallowError(f"{path} is {self.name}, but has no column {', '.join(missing)}. {remedy}")


@dataclass
class DecimalMark:
    """Whether a file writes 1.5 or 1,5. A price such as 1,006 does not tell, so the others must."""

    usual: str  # taken if no number tells
    known: str = ""
    doubts: dict[str, FallowError] = field(default_factory=dict)

    def check(self) -> None:
        for mark, error in self.doubts.items():
            if mark != (self.known or self.usual):
                raise error


@dataclass(slots=True)
class BillRow:
    path: Path
    position: int  # its line, or its row in a Parquet file
    cells: dict[str, str]
    mark: DecimalMark

    def text(self, column: str) -> str:
        text = self.cells.get(column)
        return "" if not text or (text := text.strip()) in _NULLS else text

    def required(self, column: str) -> str:
        if not (text := self.text(column)):
            raise self.error(f"{column} is empty. Remove any row of totals or notes.")
        return text

    def currency(self, column: str) -> str:
        code = self.required(column).upper()
        if not (len(code) == 3 and code.isascii() and code.isalpha()):
            raise self.error(f"{column}: {self.text(column)!r:.60} is not a currency code such as USD")
        return code

    def number(self, column: str) -> Decimal | None:
        if not (text := self.text(column)):
            return None
        if not (parsed := _number(text)):
            raise self.error(f"{column}: {text!r:.60} is not a plain number such as 1234.5. {_AS_EXPORTED}")
        value, mark = parsed
        if mark and mark != self.mark.known:
            self._note_mark(column, text, mark)
        return value

    def amount(self, *columns: str) -> Decimal:
        """From the first of the columns that is filled."""
        for column in columns:
            if (value := self.number(column)) is not None:
                return value
        if columns[-1] in self.cells:
            raise self.error(f"{columns[-1]} is empty, so the line's amortised cost is unknown")
        raise self.error(f"the line's amortised cost needs the column {columns[-1]}. Export all columns.")

    def period_ms(self, start_column: str, end_column: str) -> tuple[int, int]:
        start_ms = self._time_ms(start_column)
        return start_ms, self._time_ms(end_column) if self.text(end_column) else start_ms

    def instant_ms(self, column: str) -> int:
        """0 for an empty cell."""
        return self._time_ms(column) if self.text(column) else 0

    def error(self, reason: str) -> FallowError:
        return FallowError(f"{self.path}:{self.position}: {reason}")

    def _time_ms(self, column: str) -> int:
        try:
            return _time_ms(self.required(column))
        except ValueError as error:
            raise self.error(f"{column}: {error}. {_AS_EXPORTED}") from None

    def _note_mark(self, column: str, text: str, mark: str) -> None:
        if _COULD_BE_THOUSANDS.fullmatch(text):
            doubt = self.error(f"{column}: {text!r} could be thousands or a fraction. {_AS_EXPORTED}")
            self.mark.doubts.setdefault(mark, doubt)
        elif self.mark.known:
            raise self.error(
                f"{column}: {text!r:.60} does not have this file's decimal mark, {self.mark.known!r}. "
                + _AS_EXPORTED
            )
        else:
            self.mark.known = mark


@lru_cache(4096)
def _number(text: str) -> tuple[Decimal, str | None] | None:
    found = _NUMBER.fullmatch(text)
    if not found or abs(value := Decimal(text.replace(",", "."))) >= MAX_AMOUNT:
        return None
    return value, found[1]


@lru_cache(4096)
def _time_ms(text: str) -> int:
    time_ms = parse_time(text.removesuffix(" UTC"))  # as BigQuery writes it
    if not EARLIEST_MS <= time_ms < _LATEST_MS:
        raise ValueError(f"{text!r} is not in the years from 2002 to 2099")
    return time_ms
