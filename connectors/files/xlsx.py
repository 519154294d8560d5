"""Reads the sheets of an xlsx file as text, the way that a CSV file is read."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from decimal import Decimal
from io import BytesIO
from itertools import repeat
from typing import Any, NamedTuple
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import range_boundaries

from common.errors import FallowError
from common.words import first_few
from connectors.files.hidden import Hidden, hidden_in
from connectors.files.sheet import (
    MOST_TITLE_LINES,
    NO_SAVED_VALUE,
    Number,
    Record,
    Sheet,
    SheetLayout,
    Struck,
)

MAX_UNPACKED_BYTES = 32 * 2**20
MAX_COLUMNS = 200
LAST_LINE = 2**20  # that a spreadsheet has

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")


class Workbook(NamedTuple):
    sheets: list[Sheet]
    notes: list[str]  # on each other sheet that holds anything, and on what is hidden


class _Tab(NamedTuple):
    records: list[Record]  # the rows that hold anything
    hidden: Hidden


def read_workbook(name: str, data: bytes, layout: SheetLayout, most_rows: int) -> Workbook:
    try:
        with ZipFile(BytesIO(data)) as archive, warnings.catch_warnings():
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise FallowError(f"{name} is larger than {MAX_UNPACKED_BYTES // 2**20} MiB when unpacked")
            warnings.simplefilter("ignore")  # of styles and extensions that it would not write back
            tabs = dict(_tabs(name, data, most_rows))
    except FallowError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise FallowError(f"{name} is not a workbook that can be read ({error}). Save it as xlsx.") from None
    book = Workbook([], [])
    for tab, found in tabs.items():
        origin = f"{name}[{tab}]"
        if found is None:
            book.notes.append(f"{origin} is not read, as it is hidden.")
        elif sheet := _sheet(origin, tab, found, layout):
            book.sheets.append(sheet)
            book.notes.extend(_notes(sheet, found))
        elif found.records:
            book.notes.append(f"{origin} is not read, as it has no header with {layout.wanted}.")
    if not book.sheets:
        raise FallowError(f"{name} shows no sheet that has a header with {layout.wanted}.")
    return book


def _sheet(origin: str, tab: str, found: _Tab, layout: SheetLayout) -> Sheet | None:
    records = found.records
    scores = [layout.score(list(map(layout.name_of, cells))) for _, cells in records[:MOST_TITLE_LINES]]
    if not any(scores):
        return None
    index = scores.index(max(scores))
    titles = (cell for _, cells in records[:index] for cell in cells if not isinstance(cell, Struck))
    shown = [record for record in records[index + 1 :] if record[0] not in found.hidden.by_hand]
    return Sheet(origin, titles, records[index], shown, layout, tab=tab)


def _notes(sheet: Sheet, found: _Tab) -> Iterator[str]:
    lines, hidden = {line for line, _ in found.records if line > sheet.header_line}, found.hidden
    columns = enumerate(zip(sheet.columns, sheet.headings, strict=True), 1)
    headings = [heading for at, (name, heading) in columns if name and any(at in it for it in hidden.columns)]
    for what, places in (
        ("lines that are not read, as they are hidden", sorted(lines & hidden.by_hand)),
        ("lines that are read, though a filter or a closed group hides them", sorted(lines & hidden.by_view)),
        ("columns that are read, though hidden", headings),
    ):
        if places:
            yield f"{sheet.origin}: {what}: {first_few(places)}."


def _tabs(name: str, data: bytes, most_rows: int) -> Iterator[tuple[str, _Tab | None]]:
    """None for a hidden sheet."""
    # A formula and its saved value cannot be had from one reading.
    with (
        closing(load_workbook(BytesIO(data), read_only=True, data_only=True, keep_links=False)) as values,
        closing(load_workbook(BytesIO(data), read_only=True, keep_links=False)) as formulas,
    ):
        rows_left = most_rows + MOST_TITLE_LINES
        tab: Any
        for tab in values.worksheets:
            if tab.sheet_state != "visible":
                yield tab.title, None
                continue
            with tab._get_source() as source:  # read-only sheets do not say what is merged or hidden
                xml, rows = source.read(), {}
            for line, cells in _rows(tab, formulas[tab.title], xml):
                if (rows_left := rows_left - 1) < 0 or len(cells) > MAX_COLUMNS:
                    limits = f"{most_rows:,} rows and {MAX_COLUMNS} columns"
                    raise FallowError(f"{name}[{tab.title}]:{line}: a workbook may have {limits}")
                rows[line] = cells
            width = max(map(len, rows.values()), default=0)
            records: list[Record] = [
                (line, cells + [""] * (width - len(cells))) for line, cells in rows.items()
            ]
            yield tab.title, _Tab(records, hidden_in(xml))


def _rows(values: Any, formulas: Any, xml: bytes) -> Iterator[tuple[int, list[str]]]:
    """A cell that is merged downwards stands in each of its rows."""
    last_lines = {}
    for found in _MERGED.finditer(xml):
        column, first_line, _, last_line = range_boundaries(found[1].decode())
        last_lines[first_line, column] = last_line or 0
    values.reset_dimensions()  # programs other than Excel often state them wrongly
    formulas.reset_dimensions()
    written = formulas.iter_rows() if _FORMULA.search(xml) else repeat(())
    merged: dict[int, tuple[int, str]] = {}  # by column: the last line, and the text
    for line, (cells, sources) in enumerate(zip(values.iter_rows(), written, strict=False), 1):
        if line > LAST_LINE:  # each line on the way to it is given, also an empty one
            raise ValueError(f"it has a row past line {LAST_LINE:,}")
        if not cells:
            continue
        calculated = {cell.column for cell in sources if cell.data_type == "f"}
        texts = {
            column: Struck(text) if cell.font and cell.font.strike else text
            for column, cell in enumerate(cells, 1)
            if (cell.value is not None or column in calculated)
            and (text := _text(cell, column in calculated))
        }
        merged |= {
            each: (last_lines[line, each], texts[each]) for each in texts if (line, each) in last_lines
        }
        if texts:
            texts |= {column: text for column, (last_line, text) in merged.items() if line <= last_line}
            yield line, [texts.get(column, "") for column in range(1, max(texts) + 1)]


def _text(cell: Any, is_formula: bool) -> str:
    match cell.value:
        case None:
            return NO_SAVED_VALUE if cell.data_type == "n" else ""
        case bool():
            return str(cell.value).lower()
        case int() | float() if "%" in cell.number_format:
            return f"{cell.value * 100:g}%"
        case int() | float():
            # Spreadsheets keep 15 digits. What a float has beyond them is noise from binary arithmetic.
            number = Number(f"{Decimal(f'{cell.value:.15g}'):f}")
            number.number_format, number.is_formula = cell.number_format, is_formula
            return number
        case datetime() if cell.value.time() == time():
            return str(cell.value.date())
    return str(cell.value).strip()
