"""Shows where the budgets stand."""

from decimal import Decimal

from rich.console import Console
from rich.text import Text

from common.billing import Month
from common.words import printable
from fallow.report.budget_status import percent_used, status_of
from fallow.report.table import Table
from fallow.report.terminal import print_table
from schemas.events.budgets import BudgetStanding

_COLUMNS = ["Budget", "Status", "Currency", "Amount", "Spent", "Used", "Forecast", "Low", "High"]


def print_budgets(standings: list[BudgetStanding], month: Month, console: Console) -> None:
    as_of = max(each.as_of for each in standings)
    print_table(
        Table(f"Budgets for {month}, as of {as_of}", _COLUMNS, list(map(_row, standings)), 3), console
    )
    notes = [f"{each.budget}: {note}" for each in standings for note in each.notes]
    if any(each.forecast for each in standings):
        notes.append("About four months in five end between the low and the high.")
    if any(each.forecast and each.forecast.is_rough for each in standings):
        notes.append("~ rests on less than three whole days.")
    for note in ["", *notes] if notes else []:
        console.print(Text(printable(note)), soft_wrap=True)


def _row(standing: BudgetStanding) -> list[str]:
    amount, spent, ahead = Decimal(standing.amount), Decimal(standing.spent), ["", "", ""]
    if forecast := standing.forecast:
        expected, low, high = (
            f"{Decimal(it):,.0f}" for it in (forecast.expected, forecast.low, forecast.high)
        )
        ahead = ["~" * forecast.is_rough + expected, low, high]
    figures = standing.currency, f"{amount:,}", f"{spent:,}", f"{percent_used(standing)}%"
    return [standing.budget, status_of(standing), *figures, *ahead]
