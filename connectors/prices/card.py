"""Reads a rate card: a CSV file or an xlsx workbook."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common.errors import FallowError
from common.words import first_few
from connectors.files.sheet import Row, Sheet, Struck, read_csv
from connectors.files.text_file import read_lines
from connectors.prices.columns import LABEL, LAYOUT, PRICE
from connectors.prices.labels import Facts, loose_facts
from connectors.prices.rates import Rate, plain, rate_of
from connectors.prices.rows import RowReader
from schemas.settings.config import Settings

MAX_BYTES = 8 * 2**20
MAX_ROWS = 20_000
_ZIP_MAGIC = b"PK\x03\x04"
_DATED_TITLE = re.compile(r"(?i)\b(valid|effective|gültig)\b.*\d")


class RateCard(NamedTuple):
    rates: list[Rate]  # in the order in which they are tried
    notes: list[str]  # on what was passed over


def read_card(name: str, settings: Settings) -> RateCard:
    sheets, notes = _open(Path(name))
    ranked = []
    for sheet in sheets:
        rows = list(islice(sheet.rows(), MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise rows[-1].error(f"a rate card may have {MAX_ROWS:,} rows")
        standing = list(map(_without_struck, rows))
        struck = [row.line for row, left in zip(rows, standing, strict=True) if left is not row]
        rows = [row for row in standing if row is not None]
        reader, unpriced = RowReader(sheet, rows, settings.currency), []
        for row in rows:
            rates = _rates(reader, row, name, settings)
            ranked += [(_rank(rate, sheet), rate) for rate in rates]
            unpriced += [] if rates else [row.line]
        notes += _notes(sheet, sorted({*unpriced} - {*struck}), struck)
    if not ranked:
        raise FallowError(f"{name} has no row with a price")
    _check_unique([rate for _, rate in ranked])
    return RateCard([rate for _, rate in sorted(ranked, key=lambda each: each[0])], notes)


def _open(path: Path) -> tuple[list[Sheet], list[str]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FallowError(f"cannot read the rate card {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    if not data:
        raise FallowError(f"{path} is empty")
    if data.startswith(_ZIP_MAGIC):
        from connectors.files.xlsx import read_workbook

        return read_workbook(str(path), data, LAYOUT, MAX_ROWS)
    if path.suffix.lower() in (".xls", ".xlsx"):
        raise FallowError(f"{path} is in an old format, or has a password. Save it as plain xlsx or CSV.")
    return [read_csv(path, LAYOUT, _lines(path))], []


def _lines(path: Path) -> Iterator[str]:
    """A gzipped file is held to the same limit."""
    size = 0
    for line in read_lines(path):
        if (size := size + len(line)) > MAX_BYTES:
            raise _too_large(path)
        yield line


def _too_large(path: Path) -> FallowError:
    return FallowError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the most for a rate card")


def _without_struck(row: Row) -> Row | None:
    """A price that is struck through goes alone. With anything that says what it is for, the row goes."""
    struck = [column for column, text in row.cells.items() if column and isinstance(text, Struck)]
    is_all_struck = all(isinstance(text, Struck) for text in row.record if text)
    if is_all_struck or not all(column.startswith(PRICE) for column in struck):
        return None
    return row._replace(cells=row.cells | dict.fromkeys(struck, "")) if struck else row


def _rates(reader: RowReader, row: Row, name: str, settings: Settings) -> list[Rate]:
    try:
        rates = [rate_of(rule, "card", name, settings) for rule in reader.rules(row)]
    except ValueError as error:
        raise row.error(str(error)) from None
    return [rate._replace(place=f"{row.origin}:{row.line}") for rate in rates]


def _rank(rate: Rate, sheet: Sheet) -> tuple[bool, bool, int, int, list[int]]:
    """People sort their sheets, so the narrowest row wins, and not the first."""
    match = rate.match
    columns = [index for index, each in enumerate(sheet.columns) if each.removeprefix(LABEL) in match]
    return "node" not in match, "instance type" not in match, -len(match), -len(loose_facts(match)), columns


def _check_unique(rates: list[Rate]) -> None:
    seen: dict[tuple[Facts, str, int], Rate] = {}
    for rate in rates:
        first = seen.setdefault((loose_facts(rate.match), rate.kind, rate.from_ms), rate)
        if (first.amount, first.currency, first.per) != (rate.amount, rate.currency, rate.per):
            this, that = (f"{plain(each.amount)} {each.currency} per {each.per}" for each in (rate, first))
            raise FallowError(
                f"{rate.place}: {rate.name} costs {this} here, and {that} at {first.place}. "
                "Remove one, or tell them apart by Valid from, Purchase or a label"
            )


def _notes(sheet: Sheet, unpriced: list[int], struck: list[int]) -> Iterator[str]:
    if struck:
        yield f"{sheet.origin}: lines in which what is struck through is not read: {first_few(struck)}."
    if unpriced:
        yield f"{sheet.origin}: lines that give no price: {first_few(unpriced)}."
    if _DATED_TITLE.search(sheet.title) and "from" not in sheet.columns:
        yield f"{sheet.origin}: the date in the title is not used. Add a Valid from column for that."
