"""What a cell may hold. Each reader raises a ValueError that says what it expected."""

import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from math import ceil

from common.times import DAY_MS, HOUR_MS, LATEST_MS, MINUTE_MS, SECOND_MS, Duration
from connectors.files.sheet import Row
from schemas.records.quantities import count_of
from schemas.records.scheduling import MAX_AMOUNT, Resources

MAX_POD_GPUS = 1024
RESOURCE_COLUMNS = ("cpu", "cpu_milli", "memory", "memory_mib", "memory_gib")

_NUMBER = re.compile(r"\+?([0-9]{1,15}(\.[0-9]{0,20})?|\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?")
_CLOCK = re.compile(
    r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])"
)  # as Slurm and spreadsheets do
_MEMORY = re.compile(r"([0-9.]+)\s*([kmgt])(i?)(b?)", re.IGNORECASE)
_LEAST_MEMORY_BYTES = 10**6  # less is surely a number that has lost its unit
_DATE_SERIALS = 40_000, 55_000  # a spreadsheet's numbers for 2009 and 2050
_MOST_DAYS = 31  # that a job may plausibly last


def number(text: str, most: int = MAX_AMOUNT) -> Fraction:
    if not _NUMBER.fullmatch(text):
        raise ValueError("a number of 0 or more")
    if (value := Fraction(text)) > most:
        raise ValueError(f"a number up to {most:,}")
    return value


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if (value := number(text, most)) >= least and value.denominator == 1:
                return int(value)
        raise ValueError(f"a whole number from {least} to {most:,}")

    return parse


def span_ms(text: str) -> int:
    if match := _CLOCK.fullmatch(text):
        units_ms = DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
        return sum(int(count or 0) * unit_ms for count, unit_ms in zip(match.groups(), units_ms, strict=True))
    with suppress(ValueError):
        return round(number(text, LATEST_MS // SECOND_MS) * SECOND_MS)
    with suppress(ValueError):
        if (length_ms := Duration.parse(text.lower()).ms) <= LATEST_MS:
            return length_ms
    raise ValueError("a number of seconds, or a length of time such as 1h30m or 1:30:00")


class DayCounts:
    """Notices a column of times that a spreadsheet has saved without their format, as counts of days."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._first: Row | None = None
        self._numbers: list[Fraction] | None = []  # until a cell holds anything else

    def add(self, row: Row) -> None:
        if self._numbers is not None and (text := row.text(self._column).replace(",", ".")):
            self._first = self._first or row
            if _NUMBER.fullmatch(text) and (value := Fraction(text)) < _DATE_SERIALS[1]:
                self._numbers.append(value)
            else:
                self._numbers = None

    def check(self) -> None:
        if not (self._numbers and self._first):
            return
        are_dates = min(self._numbers) >= _DATE_SERIALS[0] and self._column != "duration"
        are_lengths = max(self._numbers) < _MOST_DAYS and any(each.denominator > 1 for each in self._numbers)
        if are_dates or are_lengths:
            raise self._first.error(
                f"{self._column}: {self._first.text(self._column)!r} could be seconds, or a spreadsheet's "
                "count of days, and so could the rest of the column. Format it as dates or times and "
                "save it again, or write s after the seconds"
            )


def resources(row: Row) -> Resources:
    """The CPU and memory that a row gives, each from the first of its columns that is filled."""
    cpu = row.value("cpu", _millicores), row.value("cpu_milli", _scaled(1))
    memory = (
        row.value("memory", _bytes),
        row.value("memory_mib", _scaled(2**20)),
        row.value("memory_gib", _scaled(2**30)),
    )
    given = {"cpu": cpu, "memory": memory}
    return {name: amount for name in given for amount in reversed(given[name]) if amount is not None}


def _scaled(factor: int) -> Callable[[str], int]:
    return lambda text: ceil(number(text, MAX_AMOUNT // factor) * factor)


def _millicores(text: str) -> int:
    with suppress(ValueError):
        return _scaled(1)(text[:-1]) if text.endswith("m") else _scaled(1000)(text)
    raise ValueError("a number of cores such as 8, 0.5 or 500m")


def _bytes(text: str) -> int:
    # To Kubernetes, 512m is half a byte.
    if (match := _MEMORY.fullmatch(text)) and not text.endswith("m"):
        digits, scale, binary, _ = match.groups()
        text = digits + (f"{scale.upper()}i" if binary else scale.upper().replace("K", "k"))
    with suppress(ValueError):
        if not 0 < (amount := count_of("memory", text)) < _LEAST_MEMORY_BYTES:
            return amount
    raise ValueError("an amount with its unit, such as 512Gi or 64 GB")
