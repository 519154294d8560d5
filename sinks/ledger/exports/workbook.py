"""An xlsx file that is written row by row, within Excel's limits, and in which text stays text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import openpyxl
from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import Alignment, Border, Font, PatternFill, Side
from openpyxl.utils import get_column_letter, quote_sheetname
from openpyxl.worksheet.hyperlink import Hyperlink

MAX_ROWS = 1_048_576
_MAX_NAME_UNITS = 31  # of UTF-16
_NOT_IN_NAMES = re.compile(r"[\[\]:*?/\\\x00-\x1f\ufffe\uffff]|^'|'\Z")
# XML cannot hold these. Excel spells them like _x0001_, so text that looks like that is spelt out too.
_TO_SPELL = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

_INK = "1F3A4D"
_LOOKS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fact": {},  # it runs on over the cells to its right
    "link": {"font": Font("Calibri", 11, u="single", color=_INK)},
    "title": {"font": Font("Calibri", 16, b=True, color=_INK)},
    "label": {"font": Font("Calibri", 11, b=True, color=_INK)},
    "head": {"font": Font("Calibri", 11, b=True, color="FFFFFF"), "fill": PatternFill("solid", fgColor=_INK)},
    "total": {"font": Font("Calibri", 11, b=True), "border": Border(top=Side("thin"))},
}


class Column(NamedTuple):
    title: str
    width: int  # in characters
    is_number: bool = False


class Number(NamedTuple):
    value: Decimal
    format: str


class Link(NamedTuple):
    text: str
    sheet: "Sheet"


Value = str | Number | Link | None
Facts = Sequence[tuple[str, str]]  # above a table, each with its label


class Workbook:
    def __init__(self) -> None:
        self._book = openpyxl.Workbook(write_only=True)
        self._book.properties.creator = "Fallow"
        self._taken = {"history"}  # Excel keeps it for itself

    def add_page(self, wanted: str, after: Any = None) -> Any:
        """Its name is as near to `wanted` as Excel allows, and no other's in any letter case."""
        name, number = _valid_name(wanted, ""), 1
        while name.casefold() in self._taken:
            number += 1
            name = _valid_name(wanted, f" ({number})")
        self._taken.add(name.casefold())
        return self._book.create_sheet(name, after and self._book.index(after) + 1)

    def save(self, file: BinaryIO) -> None:
        self._book.save(file)

    def close(self) -> None:
        """Removes the sheets' temporary files, which openpyxl does only when it has saved them."""
        page: Any
        for page in self._book.worksheets:
            if page._writer:
                if not page.closed:
                    with suppress(OSError):
                        page.close()
                Path(page._writer.out).unlink(missing_ok=True)


class Sheet:
    """One table, with lines above and below. What does not fit goes on in another sheet, right after it."""

    def __init__(self, book: Workbook, name: str, columns: Sequence[Column]) -> None:
        self._book, self._wanted, self._columns = book, name, columns
        self._page = book.add_page(name)
        self._rows = 0
        self.name: str = self._page.title

    def begin(self, title: str, facts: Facts) -> None:
        self._title, self._facts = title, facts
        self._cells: dict[tuple[int, str, str], Cell] = {}
        page = self._page
        for number, column in enumerate(self._columns, 1):
            page.column_dimensions[get_column_letter(number)].width = column.width
        head_row = len(facts) + 3
        page.freeze_panes = f"A{head_row + 1}"
        page.print_title_rows = f"{head_row}:{head_row}"
        page.row_dimensions[head_row].height = 32
        page.sheet_view.showGridLines = False
        page.sheet_properties.pageSetUpPr.fitToPage = True
        page.page_setup.orientation, page.page_setup.fitToHeight = "landscape", 0
        self.add([title], "title")
        for label, fact in facts:
            self._append([self._cell(0, label, "label"), self._cell(1, fact, "fact")])
        self.add([])
        self.add([column.title for column in self._columns], "head")

    def add(self, values: Sequence[Value], look: str = "plain") -> None:
        if self._rows == MAX_ROWS:
            self.end()
            self._page, self._rows = self._book.add_page(self._wanted, after=self._page), 0
            self.begin(self._title, self._facts)
        self._append([self._cell(index, value, look) for index, value in enumerate(values)])

    def add_notes(self, title: str, lines: Sequence[str]) -> None:
        if lines:
            self.add([title], "label")
            for line in lines:
                self.add([line])
            self.add([])

    def end(self) -> None:
        """Until then it keeps a file open."""
        self._page.close()

    def _append(self, cells: Sequence[Cell | None]) -> None:
        self._page.append(cells)
        self._rows += 1

    def _cell(self, index: int, value: Value, look: str) -> Cell | None:
        if not value and look == "plain":
            return None
        if isinstance(value, Link):
            cell = _filled(self._styled(index, "link", "General"), value.text)
            cell.hyperlink = Hyperlink(ref="", location=f"{quote_sheetname(value.sheet.name)}!A1")
            return cell
        # Styling a cell takes longer than writing it, so one cell serves many rows.
        key = index, look, value.format if isinstance(value, Number) else "General"
        if key not in self._cells:
            self._cells[key] = self._styled(*key)
        return _filled(self._cells[key], value.value if isinstance(value, Number) else value)

    def _styled(self, index: int, look: str, number_format: str) -> Cell:
        cell = WriteOnlyCell(self._page)
        cell.number_format = number_format
        side = "right" if self._columns[index].is_number and look != "fact" else "left"
        cell.alignment = Alignment(side, "center", wrap_text=look == "head")
        for part, style in _LOOKS[look].items():
            setattr(cell, part, style)
        return cell


def _filled(cell: Cell, value: str | Decimal | None) -> Cell:
    if isinstance(value, str) and value:
        cell.value = _TO_SPELL.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        cell.data_type = "s"  # else =1+1 would be a formula, and #N/A an error
    else:
        cell.value = None if value == "" else value
    return cell


def _valid_name(wanted: str, suffix: str) -> str:
    units = wanted.strip().encode("utf-16-le")[: 2 * (_MAX_NAME_UNITS - len(suffix))]
    name = _NOT_IN_NAMES.sub("_", units.decode("utf-16-le", "ignore") or "_")
    return _TO_SPELL.sub("-", name) + suffix
