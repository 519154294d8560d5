"""A budget's standing at a glance, for the terminal and the dashboard."""

from decimal import Decimal

from schemas.events.budgets import BudgetStanding


def status_of(standing: BudgetStanding) -> str:
    amount, forecast = Decimal(standing.amount), standing.forecast
    if Decimal(standing.spent) > amount:
        return "over"
    if forecast and Decimal(forecast.expected) > amount:
        return "heading over"
    return "may go over" if forecast and Decimal(forecast.high) > amount else "within"


def percent_used(standing: BudgetStanding) -> int:
    """Rounded down, so that it shows a share only once that is reached."""
    return int(100 * Decimal(standing.spent) / Decimal(standing.amount))
