"""Finds room on other nodes for all of a node's pods. What it promises to one node, it denies to the next.

It is first fit, so a yes is a real placement, and a no may miss a cleverer one.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from schemas.records.objects import BoundPod
from schemas.records.scheduling import Needs
from streams.placement.capacity import Capacity

_Free = list[int]  # of one resource, by node


class Move(NamedTuple):
    needs: Needs
    shape: bytes  # the same for like pods


def moves_of(pods: Sequence[BoundPod]) -> list[Move] | None:
    """The largest pods first. None if some have constraints that are not modelled."""
    if any(pod.needs.unmodelled for pod in pods):
        return None
    in_order = sorted(pods, key=lambda pod: (-pod.needs.gpus, -pod.needs.requests.get("cpu", 0)))
    return [Move(pod.needs, msgspec.msgpack.encode(pod.needs)) for pod in in_order]


class _Queue:
    """The nodes that had room for one shape of pod. Room only shrinks, so one that is full is dropped."""

    def __init__(self, nodes: Iterator[int], asks: list[tuple[_Free, int]]) -> None:
        self.unseen = nodes
        self.front: list[int] = []
        self.asks = asks

    def has_room(self, node: int) -> bool:
        return all(free[node] >= amount for free, amount in self.asks)

    def take(self, node: int, pods: int) -> None:
        for free, amount in self.asks:
            free[node] -= pods * amount


class Repacking:
    def __init__(self, capacity: Capacity, destinations: Iterable[str]) -> None:
        """The destinations are filled in their order."""
        self._capacity, self._layout = capacity, capacity.layout
        self._order = np.fromiter(map(self._layout.index.__getitem__, destinations), np.int64)
        self._free: dict[str, _Free] = {}  # lists, which are much faster than arrays for one node at a time
        self._queues: dict[bytes, _Queue] = {}
        self._emptied: set[int | None] = set()
        self._counted_on: set[int] = set()

    def empty(self, name: str, moves: Sequence[Move] | None) -> list[str] | None:
        """Moves all of the node's pods and returns where to, or moves none."""
        source = self._layout.index.get(name)
        if moves is None or source in self._counted_on:
            return None
        seats: list[tuple[_Queue, int]] = []
        used: set[int] = set()
        for move in moves:
            queue = self._queues.get(move.shape) or self._begin_queue(move)
            if (node := self._seat(queue, source, used)) is None:
                for queue, node in seats:
                    queue.take(node, -1)
                return None
            queue.take(node, 1)
            seats.append((queue, node))
            used.add(node)
        self._emptied.add(source)
        self._counted_on |= used
        return [self._layout.hosts[node].name for node in sorted(used)]

    def _seat(self, queue: _Queue, source: int | None, used: set[int]) -> int | None:
        """What is taken on the `used` nodes may yet be given back."""
        front, index = queue.front, 0
        while True:
            if index == len(front):
                if (unseen := next(queue.unseen, None)) is None:
                    return None
                front.append(unseen)
            node = front[index]
            has_room = node not in self._emptied and queue.has_room(node)
            if has_room and node != source:
                return node
            if has_room or node in used:
                index += 1
            else:
                del front[index]

    def _begin_queue(self, move: Move) -> _Queue:
        requests = move.needs.requests
        for resource in requests.keys() - self._free.keys():
            self._free[resource] = self._capacity.free(resource).tolist()
        fits = self._layout.usable(move.needs) & (self._capacity.slots(requests) > 0)
        asks = [(self._free[resource], amount) for resource, amount in requests.items()]
        queue = self._queues[move.shape] = _Queue(map(int, self._order[fits[self._order]]), asks)
        return queue
