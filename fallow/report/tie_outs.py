"""Shows how invoices tie out, for `reconcile`, `verify` and `close`."""

from collections.abc import Iterable
from decimal import Decimal

from rich.console import Console
from rich.text import Text

from common.words import printable
from fallow.report.table import Table
from fallow.report.terminal import print_table
from schemas.events.invoices import TieOut
from sinks.ledger.tie_outs import tie_out_rows


def print_tie_outs(tie_outs: Iterable[TieOut]) -> None:
    console = Console()
    for each in tie_outs:
        rows = [[row.part, row.what, f"{row.cost:z,.2f}"] for row in tie_out_rows(each)]
        print_table(
            Table(printable(f"Tie-out of {each.invoice}"), ["Part", "What", each.invoice.currency], rows, 2),
            console,
        )
        for cost in each.booked:
            amount = f"{Decimal(cost.cost):z,.2f} {cost.currency}"
            words = f"In the books: {amount} for {cost.cluster} in {cost.usage_month}"
            console.print(Text(printable(words), "dim"), soft_wrap=True)
