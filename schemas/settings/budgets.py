"""The config's `budgets`."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta, field

from schemas.records.prices import Currency
from schemas.settings.sections import Name, Section

MOST_BUDGETS = 500
_MOST_AMOUNT = 10**15

_Payer = Annotated[str, Meta(min_length=1, max_length=200)]
_Percent = Annotated[int, Meta(ge=1, le=1000)]


class Budget(Section):
    """What a team, a cost centre or a cluster may spend in a billing month."""

    amount: Decimal
    team: _Payer | None = None
    cost_centre: _Payer | None = None
    cluster: Name | None = None  # beside one of those, it narrows the budget
    currency: Currency | None = None
    alert_at_percent: Annotated[list[_Percent], Meta(max_length=10)] = field(
        default_factory=lambda: [80, 100]
    )
    channel: str | None = None

    def __post_init__(self) -> None:
        if not (self.team or self.cost_centre or self.cluster):
            raise ValueError("say whose budget it is, with team, cost_centre or cluster")
        if self.team and self.cost_centre:
            raise ValueError("give team or cost_centre, not both")
        if not (self.amount.is_finite() and 0 < self.amount < _MOST_AMOUNT):
            raise ValueError("amount must be above 0, with at most 15 digits before the point")
        # 20.000 is twenty thousand in much of Europe.
        if int(self.amount.as_tuple().exponent) < -2:
            raise ValueError("amount may have two decimals at most. Write thousands with no separator")

    @property
    def name(self) -> str:
        parts = ("team", self.team), ("cost centre", self.cost_centre), ("cluster", self.cluster)
        return " in ".join(f"{kind} {name}" for kind, name in parts if name)
