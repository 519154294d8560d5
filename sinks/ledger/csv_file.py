"""The ledger as CSV: a row for each entry, at full precision."""

import csv
import re
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TextIO

from schemas.events.ledger import Entry, Statement

_OF_ENTRY = tuple(name for name in Entry.__struct_fields__ if name not in ("id", "person"))
COLUMNS = ("period_start", "period_end", "cluster", "node", *_OF_ENTRY, "provisional", "id", "person")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_values_of = attrgetter(*_OF_ENTRY)


class Row(NamedTuple):
    middle: str  # all the cells between the period and the id, which a quiet node has the same each hour
    id: str
    person: str  # as its cell


class LedgerCsv:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        csv.writer(file).writerow(COLUMNS)

    def write(self, statement: Statement) -> None:
        for row in rows_of(statement):
            self.write_row(statement.period_start, statement.period_end, *row)

    def write_row(self, period_start: str, period_end: str, middle: str, entry_id: str, person: str) -> None:
        self._file.write(f"{period_start},{period_end},{middle},{entry_id},{person}\r\n")


def rows_of(statement: Statement) -> list[Row]:
    rows = []
    for entry in statement.entries:
        values = statement.cluster, statement.node, *_values_of(entry), statement.provisional
        rows.append(Row(_joined(values), entry.id, entry.person and _joined([entry.person])))
    return rows


def _joined(values: Iterable[str | int | None]) -> str:
    return ",".join(map(_cell, values))


@lru_cache(maxsize=4096, typed=True)  # most cells are like one of the last few rows'
def _cell(value: str | int | None) -> str:
    if isinstance(value, int):
        return str(value).lower()
    if not value:
        return ""
    # A leading quote makes a spreadsheet show the text and not run it. No amount is negative.
    text = f"'{value}" if value.startswith(FORMULA_STARTS) else value
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
