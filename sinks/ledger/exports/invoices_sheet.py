"""The statement's sheet of invoices: where each one's money went."""

import sqlalchemy as sql

from common.billing import Calendar
from sinks.ledger.exports.columns import CURRENCY, money_cell
from sinks.ledger.exports.workbook import Column, Facts, Sheet, Workbook
from sinks.ledger.selection import Selection
from sinks.ledger.tie_outs import checked_tie_outs, tie_out_rows

_COLUMNS = Column("Invoice", 34), Column("Part", 24), Column("What", 70), Column("Amount", 16, True), CURRENCY
_METHOD = (
    "Each invoice is whole and in its own currency, also where it bills other months or clusters.",
    "The teams' part is before any overhead is spread.",
)


def write_invoices(
    book: Workbook, connection: sql.Connection, calendar: Calendar, selection: Selection, facts: Facts
) -> None:
    """There is no sheet if nothing was reconciled."""
    tie_outs, _ = checked_tie_outs(connection, calendar, selection)
    if not tie_outs:
        return
    sheet = Sheet(book, "Invoices", _COLUMNS)
    sheet.begin("Tie-out to the invoices", facts)
    for tie_out in tie_outs:
        billed, *parts = tie_out_rows(tie_out)
        for row in (*parts, billed):
            names = str(tie_out.invoice), row.part, row.what
            sheet.add(
                [*names, money_cell(row.cost), tie_out.invoice.currency],
                "total" if row is billed else "plain",
            )
        sheet.add([])
    sheet.add_notes("Method", _METHOD)
    sheet.end()
