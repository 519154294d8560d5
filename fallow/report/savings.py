"""Shows the ledger's savings, to a person or to a program."""

from typing import Any

from rich.console import Console
from rich.text import Text

from common.times import format_time
from common.words import printable
from fallow.report.table import Table
from fallow.report.terminal import print_table
from fallow.report.terminal_advice import say
from sinks.ledger.amounts import gpu_hours, money_text, seconds_text
from sinks.ledger.savings import KINDS, Row, Saved, SavingsReport

_MEANING = (
    "Released is what the freed GPUs are worth, and is still on the bill. Realised is what nodes that left "
    "no longer cost. Neither is to be added to the other, or taken off a cost."
)
_ESTIMATE, _PARTIAL = "≈", "*"
_MARKS = {
    _ESTIMATE: "rests on list prices, and so is an estimate",
    _PARTIAL: "leaves out time that has no price",
}


def print_savings(report: SavingsReport, console: Console) -> None:
    selection = report.selection
    period = f"{selection.month} in {report.time_zone}" if selection.month else str(selection)
    period = printable(period + (f", for {', '.join(selection.clusters)}" if selection.clusters else ""))
    if not report.rows:
        console.print(Text(f"No savings are booked ({period})."), soft_wrap=True)
        return
    console.print(Text(f"Savings: {period}", "dim"), soft_wrap=True)
    for total in report.totals:
        print_table(_table(report, total), console)
    marks = "".join(_marks(saved) for row in (*report.rows, *report.totals) for saved in row.kinds.values())
    console.print()
    for note in (_MEANING, *(f"{mark} {words}." for mark, words in _MARKS.items() if mark in marks)):
        say(console, note)


def savings_document(report: SavingsReport) -> dict[str, Any]:
    def described(row: Row) -> dict[str, Any]:
        kinds = {
            kind: {
                "gpu_seconds": seconds_text(saved.microseconds),
                "amount": None if saved.is_unpriced else saved.amount,
                "exact_amount": None if saved.is_unpriced else money_text(saved.nanos),
                "list_price": saved.has_list_prices,
                "unpriced_gpu_seconds": seconds_text(saved.unpriced_microseconds),
            }
            for kind, saved in row.kinds.items()
        }
        return {
            **dict(zip(report.columns, row.names, strict=False)),
            "currency": row.currency or None,
            **kinds,
        }

    selection = report.selection
    return {
        "month": selection.month,
        "from": selection.start_ms and format_time(selection.start_ms),
        "to": selection.end_ms and format_time(selection.end_ms),
        "time_zone": report.time_zone,
        "clusters": selection.clusters or None,
        "rows": [described(row) for row in report.rows],
        "totals": [described(row) for row in report.totals],
    }


def _table(report: SavingsReport, total: Row) -> Table:
    names = [column.capitalize() for column in report.columns]
    headings = [each for kind in KINDS for each in (f"{kind.capitalize()} GPU-hours", kind.capitalize())]
    lines = [[*row.names, *_cells(row)] for row in report.rows if row.currency == total.currency]
    lines.append(["Total", *[""] * (len(names) - 1), *_cells(total)])
    title = f"Savings in {total.currency}" if total.currency else "Unpriced"
    return Table(title, [*names, *headings], lines, len(names))


def _cells(row: Row) -> list[str]:
    cells = []
    for saved in row.kinds.values():
        amount = "unpriced" if saved.is_unpriced else f"{_marks(saved)}{saved.amount:,.2f}"
        cells += [f"{gpu_hours(saved.microseconds):,.1f}", amount]
    return cells


def _marks(saved: Saved) -> str:
    return _PARTIAL * (saved.has_prices and saved.has_unpriced) + _ESTIMATE * saved.has_list_prices
