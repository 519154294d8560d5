"""Shows a report of the stored ledger, to a person or to a program."""

from decimal import Decimal
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from common.times import format_time
from common.words import printable
from fallow.report.table import Table
from fallow.report.terminal import print_table
from sinks.ledger.amounts import gpu_hours, money_text, seconds_text
from sinks.ledger.report import Report
from sinks.ledger.rows import Figures, Row, in_cents


def print_report(report: Report, console: Console, top: int | None = None) -> None:
    if not report.rows:
        console.print(Text(f"{_heading(report)}: no GPU time is booked."))
        return
    console.print(Text(_heading(report), "dim"), soft_wrap=True)
    notes = _notes(report)
    for total in report.totals:
        print_table(_table(report, total, top), console)
    if top and any(_count(report, total) > top for total in report.totals):
        notes.insert(0, "`--top 0` shows every row, and so does `-o json`.")
    console.print()
    for note in notes:
        console.print(Text(note), soft_wrap=True)


def report_document(report: Report) -> dict[str, Any]:
    selection = report.selection

    def described(row: Row) -> dict[str, Any]:
        figures = row.figures
        return {
            **{dimension.field: name for dimension, name in zip(report.by, row.names, strict=False)},
            "currency": row.currency or None,
            "gpu_seconds": seconds_text(figures.microseconds),
            "cost": None if row.is_unpriced else row.cost,
            "exact_cost": None if row.is_unpriced else money_text(figures.nanos),
            "cost_before": row.cost_before,
            "change": None if row.is_unpriced else row.change,
            "idle_cost": money_text(figures.idle_nanos),
            "unmeasured_cost": money_text(figures.unmeasured_nanos),
            "overhead_cost": money_text(figures.overhead_nanos),
            "list_price_cost": money_text(figures.list_price_nanos),
            "adjusted_cost": money_text(figures.adjusted_nanos),
            "held_gpu_seconds": seconds_text(figures.held_microseconds),
            "unmeasured_gpu_seconds": seconds_text(figures.unmeasured_microseconds),
            "unpriced_gpu_seconds": seconds_text(figures.unpriced_microseconds),
            "estimated_gpu_seconds": seconds_text(figures.estimated_microseconds),
            "provisional_gpu_seconds": seconds_text(figures.provisional_microseconds),
        }

    return {
        "month": selection.month,
        "from": selection.start_ms and format_time(selection.start_ms),
        "to": selection.end_ms and format_time(selection.end_ms),
        "time_zone": report.time_zone,
        "clusters": selection.clusters or None,
        "close": report.close and msgspec.to_builtins(report.close),
        "overhead": report.overhead,
        "converted": report.converted,
        "doubts": report.doubts,
        "rows": [described(row) for row in report.rows],
        "emptied": [described(row) for row in report.emptied],
        "totals": [described(row) for row in report.totals],
    }


def _heading(report: Report) -> str:
    selection, close = report.selection, report.close
    if selection.month:
        status = f"closed by {close.by} at {close.closed}" if close else "open"
        period = f"{selection.month} in {report.time_zone}, {status}"
    else:
        period = f"Hours {selection}" if selection.start_ms or selection.end_ms else "The whole ledger"
    return printable(period + (f", for {', '.join(selection.clusters)}" if selection.clusters else ""))


def _rows(report: Report, total: Row) -> list[Row]:
    return [row for row in (*report.rows, *report.emptied) if row.currency == total.currency]


def _count(report: Report, total: Row) -> int:
    return len(_rows(report, total)) + report.left_out.get(total.currency, 0)


def _table(report: Report, total: Row, top: int | None) -> Table:
    """The rows after `top` are added up in one."""
    is_spread = set(report.overhead) != {"platform"} and any(each.is_of_holder for each in report.by)
    known = [*(rows := _rows(report, total)), _rest(total, rows)]
    is_adjusted = any(row.figures.adjusted_nanos for row in known)
    cents = {
        name: in_cents({row.names: getattr(row.figures, name) for row in known})
        for name in ("idle_nanos", "overhead_nanos", "adjusted_nanos")
    }
    rows = rows[:top]

    def part(row: Row, name: str) -> Decimal:
        """In the same cents as in the statement."""
        if row.names:
            return cents[name][row.names]
        others = [] if row is total else rows
        return sum(cents[name].values(), Decimal(0)) - sum(cents[name][each.names] for each in others)

    def cells(row: Row) -> dict[str, str]:
        figures = row.figures
        shown = {
            "GPU-hours": f"{gpu_hours(figures.microseconds):,.1f}",
            "Cost": "unpriced" if row.is_unpriced else f"{row.cost:,.2f}",
            "Of it idle": f"{part(row, 'idle_nanos'):,.2f}" if figures.idle_nanos else "",
        }
        if is_spread:
            shown["Overhead"] = f"{part(row, 'overhead_nanos'):,.2f}"
        if is_adjusted:
            shown["Adjusted"] = f"{part(row, 'adjusted_nanos'):+,.2f}" if figures.adjusted_nanos else ""
        if report.before:
            shown["Before"] = f"{row.cost_before or 0:,.2f}"
            shown["Change"] = "" if row.is_unpriced else f"{row.change or 0:+,.2f}"
            shown["%"] = "" if row.is_unpriced else _percent(row.change, row.cost_before)
        return shown

    names = [each.replace("-", " ").capitalize().replace("Gpu", "GPU") for each in report.by]
    lines = [[*(name or "(none)" for name in row.names), *cells(row).values()] for row in rows]
    blanks = [""] * (len(names) - 1)
    if more := _count(report, total) - len(rows):
        lines.append([f"({more:,} more)", *blanks, *cells(_rest(total, rows)).values()])
    lines.append(["Total", *blanks, *cells(total).values()])
    title = f"Cost in {total.currency}" if total.currency else "Unpriced"
    return Table(title, [*names, *cells(total)], lines, len(names))


def _rest(total: Row, rows: list[Row]) -> Row:
    figures = total.figures - sum((row.figures for row in rows), Figures())
    before = (total.cost_before or Decimal(0)) - sum(row.cost_before or 0 for row in rows)
    return Row((), total.currency, figures, total.cost - sum(row.cost for row in rows), before)


def _percent(change: Decimal | None, before: Decimal | None) -> str:
    return f"{change / before:+.1%}" if change is not None and before and before > 0 else ""


def _notes(report: Report) -> list[str]:
    notes = report.overhead_in_words() if any(each.is_of_holder for each in report.by) else []
    if report.before:
        notes.append(f"Before is {'' if report.before.month else 'the hours '}{report.before}.")
    if report.converted:
        notes.append(f"Costs in {', '.join(report.converted)} are converted at the rate of their day of use.")
    return notes + report.doubts
