"""The advice page."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import get_args

from msgspec.structs import replace

from common.times import HOUR_MS, format_time, parse_time
from fallow.dashboard.queries.search import matching, of_item
from fallow.dashboard.queries.tables import in_cards, page_of
from fallow.dashboard.queries.workloads import Group
from fallow.dashboard.responses.advice import AdviceOverview, AdviceQuery, DismissedRow, Worth
from fallow.dashboard.responses.common import Freshness
from fallow.report.advice import in_reading_order
from schemas.events.advice import AdviceKind, Item
from sinks.view.advice import StandingAdvice


def advice_overview(
    advice: StandingAdvice, groups: Mapping[str, Group], query: AdviceQuery, freshness: Freshness
) -> AdviceOverview:
    ranking, review = advice.ranking(), advice.review
    items = [
        each
        for each in matching(in_reading_order(ranking.open), query.search, lambda it: of_item(it, groups))
        if query.kind in (None, each.kind) and query.risk in (None, each.risk)
    ]
    dismissed = [
        DismissedRow(each.item, format_time(each.time_ms), each.note)
        for each in matching(ranking.dismissed, query.search, lambda it: of_item(it.item, groups))
    ]
    return AdviceOverview(
        freshness=freshness,
        evidence_hours=(parse_time(review.until) - parse_time(review.since)) // HOUR_MS if review else 0,
        worth=_worth(ranking.open),
        items=page_of(items, query),
        dismissed=page_of(dismissed, replace(query, page=query.dismissed_page)),
        review=review,
    )


def item_of(advice: StandingAdvice, workload: str) -> Item | None:
    """The open item of the workload with that key."""
    states = (advice.state_of(f"{kind}/{workload}") for kind in get_args(AdviceKind))
    return next((each.item for each in states if each and each.status == "open"), None)


def _worth(items: Sequence[Item]) -> Worth:
    pools = [each for each in items if each.namespace is None]
    workloads = [each for each in items if each.namespace is not None]
    return Worth(
        items=len(items),
        freed_gpus=in_cards(sum(each.gpus for each in workloads)),
        freed_per_month=_sum(each.per_month for each in workloads),
        nodes=sum(each.nodes or 0 for each in pools),
        saving_per_month=_sum(each.saving_per_month for each in pools),
        nodes_with_advice=sum(each.nodes_with_advice or 0 for each in pools),
        saving_with_advice_per_month=_sum(each.saving_with_advice_per_month for each in pools),
        currency=next((each.currency for each in items if each.currency), None),
        list_price=any(each.list_price for each in items),
    )


def _sum(amounts: Iterable[str | None]) -> str | None:
    known = [Decimal(each) for each in amounts if each is not None]
    return f"{sum(known):f}" if known else None
