"""Puts what a node fold has found of a node's cards into the node's record."""

from math import ceil
from typing import TypeVar

from msgspec.structs import replace

from common.amounts import plus_times
from schemas.records.fleet import CardCount, NodeReport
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


def reported(host: NodeInfo, report: NodeReport | None) -> NodeInfo:
    if report is None or report.uid != host.uid:
        unlisted = report.count.cards if report and report.count and not (report.uid or host.cards) else 0
        is_same = (host.unrequested, host.faults, host.unlisted_cards) == ((), {}, unlisted)
        return host if is_same else replace(host, unrequested=(), faults={}, unlisted_cards=unlisted)
    host = recounted(host, report.count) if report.count and host.cards else host
    return replace(host, unrequested=report.unrequested, faults=report.faults, unlisted_cards=0)


def _like(pool: Pool, model: Pool) -> Pool:
    return replace(model, allocatable=pool.allocatable, devices=ceil(pool.units / model.replicas))
