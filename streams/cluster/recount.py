"""Puts the count that a node fold has settled on into a node's record, in that fold and in the others."""

from math import ceil
from typing import TypeVar

from msgspec.structs import replace

from common.amounts import plus_times
from schemas.records.fleet import CardCount
from schemas.records.lifecycle import Node, Pool
from schemas.records.objects import NodeInfo

N = TypeVar("N", Node, NodeInfo)


def recounted(node: N, count: CardCount) -> N:
    """Doing it again, with this count or another, is the same as doing it once."""
    pools = {name: _like(pool, count.pools.get(name, pool)) for name, pool in node.pools.items()}
    price = node.price
    if price and count.cards != node.cards and node.card_hour != "0":
        price = replace(
            price, node_hour=plus_times(price.node_hour, count.cards - node.cards, node.card_hour)
        )
    return replace(node, cards=count.cards, proven_cards=count.cards, pools=pools, price=price)


def _like(pool: Pool, model: Pool) -> Pool:
    devices = ceil(pool.devices * pool.replicas / model.replicas)
    return Pool(pool.allocatable, devices, model.replicas, model.slices)
