"""What to change, and what that is worth."""

from msgspec import Struct

from common.amounts import Amount
from common.times import Timestamp
from fallow.dashboard.responses.common import Freshness, Page, PageNumber, PageSize, Text
from schemas.events.advice import AdviceKind, Item, Review, Risk


class AdviceQuery(Struct, frozen=True, kw_only=True):
    search: Text = ""  # for its title or workload, as in `workloads`. It also filters the dismissed.
    kind: AdviceKind | None = None
    risk: Risk | None = None
    page: PageNumber = 1
    page_size: PageSize = 10
    dismissed_page: PageNumber = 1


class Worth(Struct):
    """Of all open items, whatever the filters. No two of these may be added together."""

    items: int
    freed_gpus: float  # by the workloads' items. They stay on the bill until their nodes go.
    freed_per_month: Amount | None  # the price of those that have one
    nodes: int  # that could be given back now
    saving_per_month: Amount | None
    nodes_with_advice: int  # the same, once the workloads' items are taken
    saving_with_advice_per_month: Amount | None
    currency: str | None
    list_price: bool  # some of it is an estimate from list prices


class DismissedRow(Struct):
    item: Item
    time: Timestamp
    note: str  # who dismissed it, and why


class AdviceOverview(Struct):
    freshness: Freshness
    evidence_hours: int  # most items need 24
    worth: Worth
    items: Page[Item]  # the largest saving first, and then by worth
    dismissed: Page[DismissedRow]  # the latest first
    review: Review | None  # null before the first, at the end of Fallow's first hour
