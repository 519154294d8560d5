"""The history, pool by pool."""

from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

from common.times import DAY_MS
from schemas.records.objects import NodeInfo
from streams.advice.history import History, NodeLife, Stay

KARPENTER = "Karpenter"


class PoolHistory(NamedTuple):
    name: str
    since_ms: int
    until_ms: int
    lives: list[NodeLife]  # by name
    stays: dict[str, list[tuple[str, Stay]]]  # by their node's UID, each with its pod's

    @property
    def hosts(self) -> list[NodeInfo]:
        """That it has now."""
        return [life.host for life in self.lives if life.is_there]

    @property
    def autoscaler(self) -> str | None:
        names = (life.host.group.autoscaler if life.host.group else KARPENTER for life in self.lives)
        return next(filter(None, names), None)

    def is_standing(self, life: NodeLife) -> bool:
        """It is there at the end, and has been for a day or for the whole period."""
        is_old = life.since_ms <= max(self.since_ms, self.until_ms - DAY_MS)
        return life.is_there and is_old and not life.host.deleting


def pools_of(history: History) -> list[PoolHistory]:
    """In an order that does not depend on how the history was saved."""
    stays: dict[str, list[tuple[str, Stay]]] = defaultdict(list)
    for uid in sorted(history.stays):
        stay = history.stays[uid]
        stays[stay.node_uid].append((uid, stay))
    lives: dict[str, list[NodeLife]] = defaultdict(list)
    for life in sorted(history.nodes.values(), key=lambda life: (life.host.name, life.host.uid)):
        lives[life.host.pool].append(life)
    return [
        PoolHistory(
            name,
            history.since_ms,
            history.until_ms,
            own,
            {each.host.uid: stays[each.host.uid] for each in own},
        )
        for name, own in sorted(lives.items())
        if history.since_ms < history.until_ms
    ]


def is_committed(host: NodeInfo) -> bool:
    return host.reserved or bool(host.price and host.price.committed)


def saving_an_hour(host: NodeInfo) -> Fraction | None:
    return Fraction(0) if is_committed(host) else Fraction(host.price.node_hour) if host.price else None
