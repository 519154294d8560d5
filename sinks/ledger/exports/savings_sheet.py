"""The statement's sheet of savings, as `fallow ledger savings` gives them."""

import sqlalchemy as sql

from common.billing import Calendar
from sinks.ledger.exports.columns import CURRENCY, hours_cell, money_cell
from sinks.ledger.exports.workbook import Column, Facts, Sheet, Value, Workbook
from sinks.ledger.savings import KINDS, Row, savings_report
from sinks.ledger.selection import Selection

_COLUMNS = (
    Column("Team", 30),
    *(Column(f"{kind.capitalize()}{unit}", 16, True) for kind in KINDS for unit in (" GPU-hours", "")),
    CURRENCY,
)
_METHOD = (
    "Released is what the GPUs that the reaper freed would have cost the team. They are still on the bill.",
    "Realised is what came off the bill, because nodes left.",
    "Savings are not taken off any cost, and the two kinds are not added to each other.",
)


def write_savings(
    book: Workbook,
    connection: sql.Connection,
    calendar: Calendar,
    selection: Selection,
    only: str | None,
    facts: Facts,
) -> None:
    report = savings_report(connection, calendar, selection, "team")
    rows = [row for row in report.rows if only in (None, *row.names)]
    sheet = Sheet(book, "Savings", _COLUMNS)
    sheet.begin("Savings", facts)
    for total in report.totals:
        for row in rows:
            if row.currency == total.currency:
                sheet.add([*row.names, *_cells(row)])
        if only is None:
            sheet.add(["Total", *_cells(total)], "total")
    sheet.add([] if rows else ["Nothing was released or realised in this period."])
    sheet.add_notes("Method", _METHOD if rows else ())
    sheet.end()


def _cells(row: Row) -> list[Value]:
    cells: list[Value] = []
    for saved in row.kinds.values():
        cells += [
            hours_cell(saved.microseconds),
            "unpriced" if saved.is_unpriced else money_cell(saved.amount),
        ]
    return [*cells, row.currency]
