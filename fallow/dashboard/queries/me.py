"""The page of a person's own workloads."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

from common.times import DAY_MS
from fallow.dashboard.model import Model
from fallow.dashboard.owning import Person
from fallow.dashboard.queries.search import Indexes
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

    groups = [*snapshot.groups.values(), *_evicted(snapshot)]
    relations = {id(group): person.relation(group.row) for group in groups}

    def relation(group: Group) -> Relation | None:
        return relations[id(group)]

    def described(group: Group) -> OwnWorkload:
        row, held = group.row, _holdings([group], hosts)
        advice = model.advice_on(workload_key(row.namespace, Owner(row.kind, row.name)))
        return OwnWorkload(relation(group) or "member", row, held.rates, held.unpriced_cards, advice)

    own = list(filter(relation, groups))
    named = snapshot.derived(Indexes).workloads.find(query.search, own)
    found = [each for each in named if query.relation in (None, relation(each))]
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
    cards, idle_cards = defaultdict[str, float](float), defaultdict[str, float](float)  # by node
    for holder in (holder for group in groups for holder in group.holders):
        node, by_state = holder.row.node, holder.usage.cards
        cards[node] += sum(by_state.values())
        idle_cards[node] += by_state.get("idle", 0) + by_state.get("standby", 0)
    currencies = {price.currency for node in cards if (price := hosts[node].price)}

    def rate(currency: str) -> Rate:
        whole, idle, is_list_price = Decimal(0), Decimal(0), False
        for host in map(hosts.__getitem__, cards):
            if host.price and host.price.currency == currency and host.cards:
                card_hour = Decimal(host.price.node_hour) / host.cards
                whole += card_hour * Decimal(cards[host.name])
                idle += card_hour * Decimal(idle_cards[host.name])
                is_list_price |= host.price.list_price
        return Rate(currency, f"{whole:.4f}", f"{idle:.4f}", is_list_price)

    return Holdings(
        workloads=len(groups),
        cards=in_cards(sum(cards.values())),
        idle_cards=in_cards(sum(idle_cards.values())),
        unpriced_cards=in_cards(sum(held for node, held in cards.items() if not hosts[node].price)),
        rates=list(map(rate, sorted(currencies))),
    )
