"""What a minute's measurements come to, for the dashboard. It keeps no state and decides nothing."""

import re
from collections import defaultdict

from msgspec.structs import astuple

from schemas.ledger import State
from schemas.lifecycle import Node, Rules
from schemas.usage import Census, Load, NodeUsage, PodUsage
from streams.folds import states
from streams.folds.attribution import Track
from streams.folds.books import Books
from streams.folds.devices import Device, Span
from streams.folds.occupancy import Stretch

_DIGITS = 6  # of a card, so that sevenths still add up
_PROFILE_GB = re.compile(r"[1-9]g\.(\d{1,3})gb")
_MEMORY_EIGHTHS = {3: 4, 7: 8}  # by compute slices of seven, where the two differ


class Meter:
    """One minute of one partition."""

    def __init__(self, start_ms: int) -> None:
        self.nodes: dict[str, NodeUsage] = {}
        self._census = Census(time_ms=start_ms, load=Load())

    def records(self) -> list[NodeUsage | Census]:
        return [*self.nodes.values(), self._census] if self.nodes else []

    def read(
        self,
        last: Stretch,
        tracks: dict[str, list[Track]],
        devices: dict[str, Device],
        spans: dict[str, list[Span]],
        rules: Rules,
    ) -> None:
        """Takes in a node, as it is in the last stretch of the minute."""
        node, census, cards = last.node, self._census, _cards(last, tracks, rules)
        pods = []
        for pod, _ in last.stays:
            pods.append(_pod_usage(pod.uid, cards[pod.uid], tracks[pod.uid], node))
            framework = pod.custody.framework if pod.custody else ""
            census.frameworks.setdefault(framework, Load()).add(pods[-1].load())
            census.allocated += sum(cards[pod.uid].values())
        load = Load()
        for key, own in spans.items():
            slices = devices[key].slices if devices[key].is_instance else node.card_slices
            load.add(_load(own, slices / node.card_slices, _capacity_mib(node, slices)))
        census.cards += node.cards
        census.load.add(load)
        if whole := int(free := cards[""].get("free", 0.0)):
            by_count = census.free_nodes.setdefault(node.gpu_model, {})
            by_count[whole] = by_count.get(whole, 0) + 1
        self.nodes[node.node] = NodeUsage(
            time_ms=census.time_ms,
            node=node.node,
            gpu_model=node.gpu_model,
            free=free,
            unavailable=cards[""].get("unavailable", 0.0),
            load=Load(*(round(each, _DIGITS) for each in astuple(load))),
            pods=tuple(pods),
        )


def _cards(stretch: Stretch, tracks: dict[str, list[Track]], rules: Rules) -> dict[str, dict[State, float]]:
    """By pod UID, and under "" what nobody holds. The states are the ledger's, from the same code."""
    books = Books(stretch.start_ms)
    states.book(books, stretch, tracks, rules)
    card_part_ms = stretch.terms.parts_per_card * (stretch.end_ms - stretch.start_ms)
    cards: dict[str, dict[State, float]] = defaultdict(dict)
    for account, part_ms in books.part_ms.items():
        uid = account.tenant.uid if account.tenant else ""
        cards[uid][account.state] = round(part_ms / card_part_ms, _DIGITS)
    return cards


def _pod_usage(uid: str, cards: dict[State, float], tracks: list[Track], node: Node) -> PodUsage:
    load, memory_mib = Load(), []
    for track in tracks:
        pool = node.pool(track.resource)
        slices, devices = pool.slices or node.card_slices, track.units / pool.replicas
        capacity_mib = _capacity_mib(node, slices, track.resource)
        load.add(_load(track.spans, devices * slices / node.card_slices, capacity_mib))
        if (used_mib := _memory_mib(track.spans)) is not None:
            memory_mib.append(used_mib * max(1, devices))
    total_mib = round(sum(memory_mib)) if memory_mib else None
    return PodUsage(uid, cards, load.gpu_percent, load.memory_percent, total_mib)


def _load(spans: list[Span], cards: float, capacity_mib: float) -> Load:
    load = Load()
    if measured_ms := sum(span.end_ms - span.start_ms for span in spans):
        activity = sum(span.activity * (span.end_ms - span.start_ms) for span in spans) / measured_ms
        load.gpu_sum, load.gpu_cards = 100 * activity * cards, cards
    if capacity_mib and (used_mib := _memory_mib(spans)) is not None:
        load.memory_sum, load.memory_cards = 100 * min(1, used_mib / capacity_mib) * cards, cards
    return load


def _memory_mib(spans: list[Span]) -> float | None:
    return next((span.values["memory_mib"] for span in reversed(spans) if "memory_mib" in span.values), None)


def _capacity_mib(node: Node, slices: int, resource: str = "") -> float:
    """Of a card or a MIG instance, or 0 if that is not known."""
    if slices == node.card_slices:
        return node.card_memory_mib
    alike = (name for name, pool in sorted(node.pools.items()) if pool.slices == slices and pool.devices)
    for name in resource, *alike:
        if match := _PROFILE_GB.search(name):
            return int(match[1]) * 1024
    share = _MEMORY_EIGHTHS.get(slices, slices) / 8 if node.card_slices == 7 else slices / node.card_slices
    return node.card_memory_mib * share
