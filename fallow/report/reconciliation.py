"""Shows how the ledger and a bill compare."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import asdict
from rich.console import Console
from rich.text import Text

from common.words import counted, first_few, printable
from fallow.options import Format, echo_json
from fallow.report.adjustment import change_document, change_lines
from fallow.report.table import Table
from fallow.report.terminal import print_table
from fallow.report.tie_outs import print_tie_outs
from schemas.events.ledger import Adjustment
from sinks.ledger.adjust import Change
from sinks.ledger.reconcile.result import Compared, Reconciliation, Unbilled

_MOST_ROWS = 10


def show_reconciliation(
    found: Reconciliation, change: Change, adjustment: Adjustment, output: Format, *, dry_run: bool
) -> None:
    if output is Format.JSON:
        echo_json(change_document(change, adjustment, dry_run=dry_run) | asdict(found))
        return
    console, bill = Console(), found.bill
    if bill:
        files = counted(len(bill.files), "file")
        lines = counted(bill.lines, "line")
        heading = f"A bill of {lines} in {files}, from {bill.period_start} to {bill.period_end}"
        console.print(Text(heading, "dim"), soft_wrap=True)
    tables = [table for table in _tables(found) if table.rows]
    for table in tables:
        print_table(table, console)
    print_tie_outs(found.tie_outs)
    console.print()
    for line in [*_notes(found, tables), *change_lines(change, adjustment, dry_run=dry_run)]:
        console.print(Text(printable(line)), soft_wrap=True)


def _tables(found: Reconciliation) -> Iterator[Table]:
    amounts = ["GPU-hours", "Booked before", "Billed", "Difference"]
    yield Table("Matched", ["Currency", *amounts], [[t.currency, *_compared(t)] for t in found.totals], 1)
    rows = [
        [each.node, each.currency, *_compared(each)] for each in found.matched if Decimal(each.difference)
    ]
    yield Table("Largest differences", ["Node", "Currency", *amounts], rows, 2).shortened(_MOST_ROWS)
    yield _unbilled(found.booked_not_billed)
    if bill := found.bill:
        rows = [[each.instance, each.gpu_type, each.why, _cents(each.cost)] for each in bill.gpu_instances]
        columns = ["Instance", "Type", "Why", bill.currency]
        yield Table("GPU instances billed, but not booked", columns, rows, 3).shortened(_MOST_ROWS)


def _compared(each: Compared) -> list[str]:
    difference = f"{Decimal(each.difference):+z,.2f}"
    return [_hours(Decimal(each.gpu_seconds)), _cents(each.booked_before), _cents(each.billed), difference]


def _unbilled(unbilled: list[Unbilled]) -> Table:
    """A row for each reason, so that nothing is left out."""
    rows = []
    for why, currency in dict.fromkeys((each.why, each.currency) for each in unbilled):
        own = [each for each in unbilled if (each.why, each.currency) == (why, currency)]
        nodes = own[0].node + (f" and {len(own) - 1:,} more" if own[1:] else "")
        hours = _hours(sum((Decimal(each.gpu_seconds) for each in own), Decimal(0)))
        cost = f"{sum(Decimal(each.cost or 0) for each in own):,.2f}" if currency else ""
        rows.append([why, nodes, currency or "unpriced", hours, cost])
    return Table("Booked, but not on the bill", ["Why", "Nodes", "Currency", "GPU-hours", "Cost"], rows, 3)


def _notes(found: Reconciliation, tables: list[Table]) -> Iterator[str]:
    if found.replaced:
        yield f"As a reissue, it takes the place of {first_few(found.replaced)}."
    if not found.totals:
        yield f"No booked hour ({found.selection}) matches an instance on the bill."
    if unpriced := sum((Decimal(total.unpriced_gpu_seconds) for total in found.totals), Decimal(0)):
        yield f"{_hours(unpriced)} of the matched GPU-hours had no price before."
    if found.booked_not_billed or any(table.left_out for table in tables):
        yield "`-o json` lists every node and instance."


def _hours(gpu_seconds: Decimal) -> str:
    return f"{gpu_seconds / 3600:,.2f}"


def _cents(amount: str) -> str:
    return f"{Decimal(amount):z,.2f}"
