"""Prints a summary."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from fallow.report.summary import Summary
from fallow.report.table import Table
from fallow.text import printable

_MOST_ROWS = 8
_WRAP_AT = 12  # in a column of numbers, between words


def print_summary(summary: Summary, console: Console) -> None:
    if summary.simulated:
        console.print(Text("SIMULATED DATA: this fleet does not exist.", "bold yellow"))
    console.print(Text(f"Cluster {summary.cluster}, {summary.period}", "dim"))
    console.print(Text(summary.headline(), "bold"), soft_wrap=True)
    for table in summary.tables(_MOST_ROWS):
        print_table(table, console)
    console.print()
    for note in summary.consolidations.notes() + summary.caveats() + summary.notes:
        console.print(Text(note), soft_wrap=True)


def print_table(table: Table, console: Console) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    widths = _widths(table, console.width)
    for index, column in enumerate(table.columns):
        if index < table.text_columns:
            drawn.add_column(column, overflow="fold")
        else:
            drawn.add_column(column, justify="right", width=widths[index], overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    console.print(Text(f"\n{table.title}", "bold"), drawn)
    if table.left_out:
        console.print(Text(f"and {table.left_out:,} more", "dim"))


def _widths(table: Table, room: int) -> list[int]:
    """Of each column as one of numbers, which must never be cut. Headings wrap before names do."""

    def width(text: str) -> int:
        return max(min(len(text), _WRAP_AT), *map(len, text.split()), 0)

    columns = [[row[index] for row in table.rows] for index in range(len(table.columns))]
    tight = [
        max(map(width, [*cells, *heading.split()]), default=0)
        for heading, cells in zip(table.columns, columns, strict=True)
    ]
    roomy = [max(least, width(heading)) for heading, least in zip(table.columns, tight, strict=True)]
    names = [max(map(len, [heading, *cells])) for heading, cells in zip(table.columns, columns, strict=True)]
    needed = sum(names[: table.text_columns]) + sum(roomy[table.text_columns :]) + 2 * (len(roomy) - 1)
    return roomy if needed <= room else tight
