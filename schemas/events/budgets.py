"""Where a budget stands, and the events that say when it is in danger."""

from msgspec import Struct

from common.amounts import Amount, SignedAmount
from common.billing import Month
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent


class Forecast(Struct, frozen=True):
    """Of the whole month's spend. It should end from `low` to `high` in four months out of five."""

    expected: SignedAmount
    low: SignedAmount
    high: SignedAmount
    is_rough: bool  # it rests on less than three whole days


class BudgetStanding(Struct, kw_only=True):
    """Money is to the cent."""

    budget: str  # in words, such as "team vision"
    team: str | None
    cost_centre: str | None
    cluster: str | None  # null for all of the ledger's
    month: Month
    as_of: Timestamp  # the end of what is booked, or of the month
    currency: str
    amount: Amount
    spent: SignedAmount
    forecast: Forecast | None  # null once the month is over, and before anything is booked in it
    notes: list[str]  # on what is less than certain


class BudgetAlert(BudgetStanding, kw_only=True):
    summary: str
    percent: int | None  # the stated share that was crossed; null for a forecast


class BudgetCrossed(CloudEvent, tag="fallow.budget.crossed"):
    """The month's spend has reached a stated share of its budget."""

    data: BudgetAlert


class BudgetAtRisk(CloudEvent, tag="fallow.budget.at_risk"):
    """The month's forecast is over its budget."""

    data: BudgetAlert


BudgetEvent = BudgetCrossed | BudgetAtRisk
