"""The ledger as CSV: a row for each entry, at full precision."""

import csv
from typing import TextIO

import msgspec

from schemas.ledger import Entry, Statement

_HEAD = ("period_start", "period_end", "cluster", "node")
COLUMNS = (*_HEAD, *(name for name in Entry.__struct_fields__ if name != "id"), "provisional", "id")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class LedgerCsv:
    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file)
        self._writer.writerow(COLUMNS)

    def write(self, statement: Statement) -> None:
        shared = {name: getattr(statement, name) for name in (*_HEAD, "provisional")}
        for entry in statement.entries:
            row = shared | msgspec.structs.asdict(entry)
            self._writer.writerow([_cell(row[name]) for name in COLUMNS])


def _cell(value: str | int | None) -> str:
    if isinstance(value, int):
        return str(value).lower()
    # A leading quote makes a spreadsheet show the text and not run it. No amount is negative.
    return f"'{value}" if value and value.startswith(FORMULA_STARTS) else value or ""
