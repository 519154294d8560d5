"""Finds room on other nodes for all of a node's pods. What it promises to one node, it denies to the next.

It is first fit, so a yes is a real placement, and a no may miss a cleverer one.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from schemas.objects import Host, Resident
from schemas.scheduling import Needs
from streams.placement.capacity import Capacity
from streams.placement.layout import Layout


class _Queue:
    """The nodes that had room for one shape of pod. Room only shrinks, so one that is full is dropped."""

    def __init__(self, nodes: Iterator[int]) -> None:
        self.unseen = nodes
        self.front: list[int] = []


class Repacking:
    def __init__(self, destinations: Sequence[Host], residents: Iterable[Resident]) -> None:
        """The destinations are filled in their order."""
        self._layout = Layout(destinations)
        self._capacity = Capacity.of(self._layout, residents)
        self._order = np.array([self._layout.index[host.name] for host in destinations], dtype=np.int64)
        self._queues: dict[Hashable, _Queue] = {}
        self._emptied: set[str] = set()
        self._counted_on: set[str] = set()

    def empty(self, source: str, pods: Sequence[Resident]) -> list[str] | None:
        """Moves all of the pods and returns where to, or moves none."""
        if source in self._counted_on or any(pod.needs.unmodelled for pod in pods):
            return None
        taken: dict[int, Counter[str]] = {}
        for pod in sorted(pods, key=lambda pod: (-pod.needs.gpus, -pod.needs.requests.get("cpu", 0))):
            if (node := self._seat(pod.needs, source, taken)) is None:
                return None
            taken.setdefault(node, Counter()).update(pod.needs.requests)
        for node, requests in taken.items():
            self._capacity.take(node, requests)
        names = sorted(self._layout.hosts[node].name for node in taken)
        self._emptied.add(source)
        self._counted_on.update(names)
        return names

    def _seat(self, needs: Needs, source: str, taken: dict[int, Counter[str]]) -> int | None:
        queue, index = self._queue(needs), 0
        while True:
            if index == len(queue.front):
                if (unseen := next(queue.unseen, None)) is None:
                    return None
                queue.front.append(unseen)
            node = queue.front[index]
            name = self._layout.hosts[node].name
            if name in self._emptied or not self._has_room(node, needs, Counter()):
                del queue.front[index]
            elif name != source and (node not in taken or self._has_room(node, needs, taken[node])):
                return node
            else:
                index += 1

    def _has_room(self, node: int, needs: Needs, taken: Counter[str]) -> bool:
        free = self._capacity.free
        return all(free(name)[node] - taken[name] >= amount for name, amount in needs.requests.items())

    def _queue(self, needs: Needs) -> _Queue:
        shape = tuple(sorted(needs.requests.items())), needs.selector, needs.affinity, needs.tolerations
        if shape not in self._queues:
            fits = self._layout.usable(needs) & (self._capacity.slots(needs.requests) > 0)
            self._queues[shape] = _Queue(map(int, self._order[fits[self._order]]))
        return self._queues[shape]
