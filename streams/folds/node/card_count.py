"""Settles a node's count of cards from the exporter's distinct cards, where Kubernetes has left it open.

Units beyond those cards are parts of them. A card that the node once had stays, as it is still paid for.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil

from schemas.records.fleet import CardCount
from schemas.records.lifecycle import MOST_NODE_PARTS, Node, Pool
from schemas.records.samples import card_of
from schemas.records.scheduling import DRA_PREFIX
from streams.cluster.recount import recounted
from streams.folds.node.devices import Device


def count_cards(
    stated: Node, proven_cards: int, earlier: CardCount | None, shown: Mapping[str, Device]
) -> CardCount | None:
    """None where Kubernetes has it right and for certain, or nothing else is known.

    `proven_cards` is the most that the node has been known to have, and `shown` has the exporter's devices.
    """
    cards = max(proven_cards, stated.proven_cards)
    if stated.is_open and shown:
        count = _by_exporter(stated, cards, earlier.pools if earlier else {}, shown)
    elif stated.is_open and earlier:
        count = CardCount(cards, earlier.pools)
    elif cards > stated.cards:
        count = CardCount(cards)
    else:
        return None
    node = recounted(stated, count)
    is_news = stated.is_guess or (node.cards, node.pools) != (stated.cards, stated.pools)
    return count if is_news and node.cards * node.parts_per_card <= MOST_NODE_PARTS else None


def _by_exporter(
    stated: Node, proven_cards: int, earlier: dict[str, Pool], shown: Mapping[str, Device]
) -> CardCount:
    by_card: dict[str, list[Device]] = defaultdict(list)
    for key, device in shown.items():
        by_card[card_of(key)].append(device)
    cards = max(proven_cards, len(by_card))
    cut = [own for own in by_card.values() if any(each.is_instance for each in own)]
    in_use = {name: pool for name, pool in stated.pools.items() if pool.devices}
    plain = {name: p for name, p in in_use.items() if not (p.slices or name.startswith(DRA_PREFIX))}
    pieces = {name: pool for name, pool in in_use.items() if pool.slices}

    # The exporter says how large the units are where no name or label does, and for partitions always.
    if len(cut) == len(by_card) and not pieces:
        unsized = plain
    else:
        unsized = pieces if any(each.partitions for own in cut for each in own) else {}
    sizes = {size for own in cut for size in _slices(own, stated.card_slices)}
    pools = {}
    if len(unsized) == len(sizes) == 1:
        ((name, pool),), slices = unsized.items(), sizes.pop()
        room = cards * (stated.card_slices // slices)
        units = pool.devices * pool.replicas
        pools[name] = Pool(0, 0, pool.replicas if pool.slices else _replicas(units, room), slices)
    whole = {name: pool for name, pool in plain.items() if name not in pools}
    if whole and (room := cards - len(cut) * bool(pieces)):
        pools |= _shared_out(whole, earlier, len(by_card) - len(cut), room)
        devices = sum(ceil(p.devices * p.replicas / pools.get(name, p).replicas) for name, p in whole.items())
        cards += max(0, devices - room)
    return CardCount(cards, pools)


def _slices(devices: list[Device], card_slices: int) -> set[int]:
    """Of one card's instances or partitions. Those with no stated size are taken to fill it."""
    instances = [each for each in devices if each.is_instance]
    even = max(1, card_slices // max(len(instances), *(each.partitions for each in instances)))
    return {min(card_slices, each.slices or even) for each in instances}


def _shared_out(pools: dict[str, Pool], earlier: dict[str, Pool], shown: int, room: int) -> dict[str, Pool]:
    """For pools of whole cards that have `room` cards between them, of which `shown` are seen now."""
    units = sum(pool.devices * pool.replicas for pool in pools.values())
    # When a shared card fails, the units that are left may well divide among all the cards.
    for replicas in {pool.replicas for name, pool in earlier.items() if name in pools and not pool.slices}:
        if units % replicas == 0 and shown <= units // replicas <= room:
            return dict.fromkeys(pools, Pool(0, 0, replicas))
    if (devices := sum(pool.devices for pool in pools.values())) <= room and devices >= min(shown, units):
        return {}
    unhealthy = sum(max(0, p.devices * p.replicas - p.allocatable) for p in pools.values() if p.allocatable)
    replicas = _replicas(units, room)
    # A card fails with all its replicas, so fewer failed units than that are cards which the exporter lacks.
    return dict.fromkeys(pools, Pool(0, 0, 1 if unhealthy % replicas else replicas))


def _replicas(units: int, devices: int) -> int:
    """Every device has as many as any other. So where they do not divide, the exporter leaves some out."""
    if units <= devices:
        return 1
    even = (count for count in range(devices, min(2 * devices, devices + 64)) if units % count == 0)
    return ceil(units / next(even, devices))
