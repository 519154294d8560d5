"""The events that a budget's standing calls for."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import asdict

from common.ids import derive_id
from schemas.events.budgets import BudgetAlert, BudgetAtRisk, BudgetCrossed, BudgetEvent, BudgetStanding
from schemas.events.cloudevents import event_source
from schemas.settings.budgets import Budget


def alerts_of(budget: Budget, standing: BudgetStanding, cluster: str) -> Iterator[BudgetEvent]:
    """An id names the crossing, and not who saw it or when. Another amount is another budget."""

    def event(kind: type[BudgetEvent], percent: int | None, summary: str) -> BudgetEvent:
        payer = standing.team, standing.cost_centre, standing.cluster
        return kind(
            id=derive_id(
                kind.type_name(), payer, standing.month, standing.amount, standing.currency, percent
            ),
            source=event_source(cluster),
            subject=standing.budget,
            time=standing.as_of,
            data=BudgetAlert(**asdict(standing), summary=summary, percent=percent),
        )

    who, spent = standing.budget[0].upper() + standing.budget[1:], Decimal(standing.spent)
    limit = f"its budget of {budget.amount:,.2f} {standing.currency} for {standing.month}"
    for percent in sorted(set(budget.alert_at_percent)):
        if 100 * spent >= percent * budget.amount:
            yield event(BudgetCrossed, percent, f"{who} has reached {percent}% of {limit}.")
    if (
        (forecast := standing.forecast)
        and not forecast.is_rough
        and Decimal(forecast.expected) > budget.amount
    ):
        yield event(BudgetAtRisk, None, f"{who} is forecast to go over {limit}.")
