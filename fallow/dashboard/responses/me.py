"""A person's own workloads, and their team's."""

from typing import Literal

from msgspec import Struct

from common.amounts import Amount
from fallow.dashboard.responses.common import Freshness, Page, PageNumber, PageSize, Text
from fallow.dashboard.responses.costs import PersonCosts, TeamCosts
from fallow.dashboard.responses.overview import WorkloadRow
from schemas.events.advice import Item

Relation = Literal["owner", "member"]  # a member is of its team, or else of its namespace


class MeQuery(Struct, frozen=True, kw_only=True):
    search: Text = ""  # as for all workloads
    relation: Relation | None = None
    page: PageNumber = 1
    page_size: PageSize = 25


class Rate(Struct):
    """What some cards cost while they are held."""

    currency: str
    per_hour: Amount
    idle_per_hour: Amount  # a part of that: idle and standby cards
    list_price: bool


class OwnWorkload(Struct):
    relation: Relation
    workload: WorkloadRow
    rates: list[Rate]  # one for each currency
    unpriced_cards: float
    advice: Item | None


class Holdings(Struct):
    """Of all their workloads, whatever the filters."""

    workloads: int
    cards: float
    idle_cards: float  # standby ones among them
    unpriced_cards: float
    rates: list[Rate]


class Me(Struct):
    freshness: Freshness
    holdings: Holdings
    month: str | None
    people: list[PersonCosts]  # that month in the ledger, under each of their names
    teams: list[TeamCosts]  # the same for each team that they are a member of
    workloads: Page[OwnWorkload]  # first those with a step due, then the stopped, their own, and the largest
