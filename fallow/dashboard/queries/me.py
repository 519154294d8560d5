"""The page of a person's own workloads."""

from collections.abc import Iterable, Mapping
from decimal import Decimal

from common.times import DAY_MS
from fallow.dashboard.model import Model
from fallow.dashboard.owning import Person
from fallow.dashboard.queries.nodes import Holder
from fallow.dashboard.queries.search import matching, of_workload
from fallow.dashboard.queries.snapshot import MinuteSnapshot
from fallow.dashboard.queries.tables import in_cards, page_of
from fallow.dashboard.queries.workloads import Group
from fallow.dashboard.responses.common import Page
from fallow.dashboard.responses.costs import CostsQuery
from fallow.dashboard.responses.me import Holdings, Me, MeQuery, OwnWorkload, Rate, Relation
from schemas.records.objects import NodeInfo
from schemas.records.ownership import Owner, workload_key


async def own_workloads(model: Model, person: Person, query: MeQuery) -> Me:
    snapshot, costs = model.snapshot, await model.costs(CostsQuery())
    hosts = {site.host.name: site.host for site in snapshot.sites}

    def relation(group: Group) -> Relation | None:
        return person.relation(group.row)

    def described(group: Group) -> OwnWorkload:
        row, held = group.row, _holdings([group], hosts)
        advice = model.advice_on(workload_key(row.namespace, Owner(row.kind, row.name)))
        return OwnWorkload(relation(group) or "member", row, held.rates, held.unpriced_cards, advice)

    own = list(filter(relation, [*snapshot.groups.values(), *_evicted(snapshot)]))
    found = [
        each for each in matching(own, query.search, of_workload) if query.relation in (None, relation(each))
    ]
    page = page_of(sorted(found, key=lambda group: _urgency(group, relation(group))), query)
    return Me(
        freshness=await model.freshness(),
        holdings=_holdings(own, hosts),
        month=costs.month,
        people=[each for each in costs.people if person.is_named(each.person)],
        teams=[each for each in costs.teams if person.is_of_team(each.team)],
        workloads=Page(list(map(described, page.rows)), page.total, page.page, page.pages, page.page_size),
    )


def _evicted(snapshot: MinuteSnapshot) -> list[Group]:
    """The last day's bare pods, such as JupyterHub's, whose owners come to see what became of them."""
    recent = snapshot.forecast.known.reclaims.log.after(snapshot.until_ms - DAY_MS)
    keys = {each.workload for each in recent if each.type == "applied" and each.kind == "Pod"}
    return list(filter(None, map(snapshot.find, sorted(keys - snapshot.groups.keys()))))


def _urgency(group: Group, relation: Relation | None) -> tuple[object, ...]:
    row = group.row
    return not row.next.due, row.next.due or "", row.next.kind != "stopped", relation != "owner", -row.cards


def _holdings(groups: list[Group], hosts: Mapping[str, NodeInfo]) -> Holdings:
    holders = [holder for group in groups for holder in group.holders]
    by_currency: dict[str | None, list[Holder]] = {}
    for holder in holders:
        price = hosts[holder.row.node].price
        by_currency.setdefault(price.currency if price else None, []).append(holder)
    return Holdings(
        workloads=len(groups),
        cards=in_cards(sum(map(_cards, holders))),
        idle_cards=in_cards(sum(map(_idle_cards, holders))),
        unpriced_cards=in_cards(sum(map(_cards, by_currency.get(None, ())))),
        rates=[
            _rate(currency, by_currency[currency], hosts) for currency in sorted(filter(None, by_currency))
        ],
    )


def _rate(currency: str, holders: Iterable[Holder], hosts: Mapping[str, NodeInfo]) -> Rate:
    whole, idle, is_list_price = Decimal(0), Decimal(0), False
    for holder in holders:
        host = hosts[holder.row.node]
        if host.price and host.cards:
            card_hour = Decimal(host.price.node_hour) / host.cards
            whole += card_hour * Decimal(_cards(holder))
            idle += card_hour * Decimal(_idle_cards(holder))
            is_list_price |= host.price.list_price
    return Rate(currency, f"{whole:.4f}", f"{idle:.4f}", is_list_price)


def _cards(holder: Holder) -> float:
    return sum(holder.usage.cards.values())


def _idle_cards(holder: Holder) -> float:
    return holder.usage.cards.get("idle", 0) + holder.usage.cards.get("standby", 0)
