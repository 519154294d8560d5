"""The map: domains, their nodes, and each node's cards."""

import re
from collections import defaultdict

from msgspec.structs import replace

from fallow.dashboard.queries.nodes import Site, by_state
from fallow.dashboard.queries.search import matching, of_node
from fallow.dashboard.queries.snapshot import MinuteSnapshot
from fallow.dashboard.queries.tables import page_of
from fallow.dashboard.responses.common import Freshness
from fallow.dashboard.responses.topology import Card, CardPart, Domain, MapNode, Topology, TopologyQuery
from schemas.events.ledger import HELD_STATES

_CRUMB = 0.0001  # of a card: what rounding leaves over


def topology(picture: MinuteSnapshot, query: TopologyQuery, freshness: Freshness) -> Topology:
    levels = picture.levels
    domains: dict[tuple[str, ...], list[Site]] = defaultdict(list)
    for site in (site for site in picture.sites if site.row.cards):
        domains[tuple(site.host.labels.get(level, "") for level in levels)].append(site)
    placed = [(path, site) for path in sorted(domains, key=_order) for site in domains[path]]
    found = [
        (path, site)
        for path, site in matching(placed, query.search, lambda each: (_name(each[0]), *of_node(each[1])))
        if query.state is None or site.cards.get(query.state, 0) > _CRUMB
    ]
    page = page_of(found, query)
    shown: dict[tuple[str, ...], Domain] = {}
    for path, site in page.rows:
        if path not in shown:
            labels = {level: value for level, value in zip(levels, path, strict=True) if value}
            shown[path] = Domain(_name(path), labels, len(domains[path]), by_state(domains[path]), [])
        shown[path].nodes.append(MapNode(site.row.name, site.row.gpu_model, site.row.condition, _cards(site)))
    return Topology(
        freshness=freshness,
        levels=list(levels),
        by_state=by_state(picture.sites),
        domains=list(shown.values()),
        total=page.total,
        page=page.page,
        pages=page.pages,
        page_size=page.page_size,
    )


def _name(path: tuple[str, ...]) -> str:
    return " / ".join(filter(None, path))


def _cards(site: Site) -> list[Card]:
    """Whole cards come first. What is left of each holding then fills the others, one after another."""
    namespaces = {holder.row.uid: holder.row.namespace for holder in site.holders}
    names = {holder.row.uid: holder.row.name for holder in site.holders}
    holdings = [
        CardPart(state, cards, namespaces.get(pod.uid), names.get(pod.uid), pod.gpu_percent)
        for pod in sorted(site.usage.pods, key=lambda pod: (names.get(pod.uid, ""), pod.uid))
        for state, cards in sorted(pod.cards.items())
    ]
    holdings += [
        CardPart(state, cards, None, None, None)
        for state, cards in site.cards.items()
        if state not in HELD_STATES
    ]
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
