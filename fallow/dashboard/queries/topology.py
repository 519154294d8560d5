"""The map: domains, their nodes, and each node's cards."""

import re
from collections import defaultdict

from msgspec.structs import replace

from fallow.dashboard.queries.nodes import Site, by_state
from fallow.dashboard.queries.prospects import Reach
from fallow.dashboard.queries.search import Indexes
from fallow.dashboard.queries.snapshot import MinuteSnapshot
from fallow.dashboard.queries.tables import page_of
from fallow.dashboard.responses.common import Freshness
from fallow.dashboard.responses.topology import Card, CardPart, Domain, MapNode, Plan, Topology, TopologyQuery
from schemas.events.ledger import State

_CRUMB = 0.0001  # of a card: what rounding leaves over
_FREE: tuple[State, ...] = ("stranded", "free")


def topology(picture: MinuteSnapshot, query: TopologyQuery, freshness: Freshness) -> Topology:
    levels = picture.levels
    domains: dict[tuple[str, ...], list[Site]] = defaultdict(list)
    for site in (site for site in picture.sites if site.row.cards):
        domains[tuple(site.host.labels.get(level, "") for level in levels)].append(site)
    named = {site.row.name for site in picture.derived(Indexes).nodes.find(query.search)}
    found = [
        (path, site)
        for path in sorted(domains, key=_order)
        for site in domains[path]
        if site.row.name in named and (query.state is None or site.cards.get(query.state, 0) > _CRUMB)
    ]
    job = picture.prospects.of([query.job], picture.sites).get(query.job) if query.job else None
    reach = picture.prospects.reach(query.job, picture.sites) if job else None
    if job and reach and len(found) > query.page_size:
        wanted = (reach.free_cards.keys() | _nodes_in(job.plan or Plan())) or reach.nodes
        found = [(path, site) for path, site in found if site.row.name in wanted] or found
    page = page_of(found, query)
    shown: dict[tuple[str, ...], Domain] = {}
    for path, site in page.rows:
        if path not in shown:
            labels = {level: value for level, value in zip(levels, path, strict=True) if value}
            shown[path] = Domain(_name(path), labels, len(domains[path]), by_state(domains[path]), [])
        shown[path].nodes.append(_node(site, reach))
    return Topology(
        freshness=freshness,
        levels=list(levels),
        by_state=by_state(picture.sites),
        domains=list(shown.values()),
        total=page.total,
        page=page.page,
        pages=page.pages,
        page_size=page.page_size,
        job=job,
    )


def _name(path: tuple[str, ...]) -> str:
    return " / ".join(filter(None, path))


def _nodes_in(plan: Plan) -> set[str]:
    return {each.node for each in plan.unblock} | {each.node for each in (*plan.moves, *plan.awaits)}


def _node(site: Site, reach: Reach | None) -> MapNode:
    row, usable_cards = site.row, reach.free_cards.get(site.row.name, 0.0) if reach else 0.0
    may_use = row.name in reach.nodes if reach else None
    return MapNode(row.name, row.gpu_model, row.condition, _cards(site, usable_cards), row.taints, may_use)


def _cards(site: Site, usable_cards: float) -> list[Card]:
    """Whole cards come first. What is left of each holding then fills the others, one after another."""
    namespaces = {holder.row.uid: holder.row.namespace for holder in site.holders}
    names = {holder.row.uid: holder.row.name for holder in site.holders}
    holdings = [
        CardPart(state, cards, namespaces.get(pod.uid), names.get(pod.uid), pod.gpu_percent)
        for pod in sorted(site.usage.pods, key=lambda pod: (names.get(pod.uid, ""), pod.uid))
        for state, cards in sorted(pod.cards.items())
    ]
    for state in _FREE:
        usable = min(site.cards[state], usable_cards)
        usable_cards -= usable
        holdings += [CardPart(state, usable, None, None, None, usable=True)]
        holdings += [CardPart(state, site.cards[state] - usable, None, None, None)]
    holdings += [CardPart("unavailable", site.cards["unavailable"], None, None, None)]
    cards = [[replace(each, share=1.0)] for each in holdings for _ in range(int(each.share + _CRUMB))]
    room = 0.0
    for holding in holdings:
        rest = holding.share - int(holding.share + _CRUMB)
        while rest > _CRUMB:
            if room <= _CRUMB:
                cards.append([])
                room = 1.0
            share = min(rest, room)
            cards[-1].append(replace(holding, share=round(share, 4)))
            rest, room = rest - share, room - share
    return [_card(parts) for parts in cards]


def _card(parts: list[CardPart]) -> Card:
    states = dict.fromkeys(part.state for part in parts)
    return Card(max(states, key=lambda state: sum(it.share for it in parts if it.state == state)), parts)


def _order(path: tuple[str, ...]) -> tuple[bool, list[str]]:
    """rack-2 comes before rack-10, and nodes that are in no domain come last."""
    return not any(path), [re.sub(r"\d+", lambda digits: digits[0].zfill(12), name) for name in path]
