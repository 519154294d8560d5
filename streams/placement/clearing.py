"""Finds the fewest pods whose move to other nodes, or whose end, makes room for one pod set.

It is branch and bound. The pod set is given seats, which leaves some nodes overfull. Then a pod of an
overfull node is sent to another node, which may be overfull in turn, until none is. The work is limited by
counting steps and not by a clock, so the answer is the same on every machine.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.msgpack import encode

from schemas.records.columns import Bools, Ints
from schemas.records.objects import BoundPod
from schemas.records.scheduling import GPU, Needs
from streams.placement.capacity import Capacity
from streams.placement.gangs import Gang, Seats, place
from streams.placement.headroom import Headroom
from streams.placement.occupants import Candidates
from streams.placement.plans import Knapsack

MOST_PODS = 256  # in one answer. Each is a level of the recursion.
_MOST_SEATS = 64  # for a larger pod set, steps would never suffice to try every seating
_PROPOSALS = 3
_NODES_IN_A_STEP = 500  # of bounds that are worked out for all nodes at once
_NEVER = 10**9


class Step(NamedTuple):
    pod: BoundPod
    to_node: int | None  # None if it ends


class Clearing(NamedTuple):
    steps: list[Step]
    seats: Seats


class Search:
    """`destinations` has the nodes that a pod may be moved to. With none, pods end."""

    def __init__(
        self,
        capacity: Capacity,
        gang: Gang,
        destinations: Bools | None,
        most_pods: int,
        headroom: Headroom | None,
    ) -> None:
        self._capacity, self._layout, self._gang = capacity, capacity.layout, gang
        self._count, self._requests = gang.pod_set.count, gang.pod_set.needs.requests
        self._destinations, self._headroom = destinations, headroom
        self.best: Clearing | None = None
        self.to_beat = min(most_pods, MOST_PODS) + 1
        self.steps_left = 0
        self._least = 1  # that the candidates could do it with
        self._chains = False
        self._free: dict[int, dict[str, int]] = {}  # by node that pods arrive at; below 0 if it is overfull
        self._asked: dict[int, dict[str, int]] = {}  # by node: how many that arrive ask for each resource
        self._lacks: dict[int, int] = {}  # by overfull node, the least pods that must still leave it
        self._steps: list[Step] = []
        self._gone: set[str] = set()
        self._seats: Seats = {}
        self._rankings: dict[bytes, tuple[Bools, Ints, Ints]] = {}  # by a pod's needs

    def run(self, candidates: Candidates, stay: set[str], steps: int, *, chains: bool = False) -> bool:
        """Returns whether these candidates surely have no better answer. `stay` has UIDs to leave alone.

        With `chains`, a pod may move to a node that others must then leave.
        """
        self._candidates, self._gone, self._chains = candidates, set(stay), chains
        self.steps_left, self._least, self._rankings = steps, 1, {}
        if self.to_beat <= 1 or not len(candidates):
            return True
        spans_nodes = self._count > 1 and self._gang.required_depth < len(self._gang.levels)
        is_small = self._count <= _MOST_SEATS or not spans_nodes
        for seats in chain(self._proposals() if spans_nodes else (), self._seatings() if is_small else ()):
            self._try(seats)
            if self._is_over():
                break
        if self.to_beat > MOST_PODS and MOST_PODS < self._least < _NEVER:
            return False  # there may be a longer answer
        return self.to_beat <= self._least or (is_small and self.steps_left > 0)

    def _is_over(self) -> bool:
        return self.steps_left <= 0 or self.to_beat <= self._least

    def _proposals(self) -> Iterator[Seats]:
        """The best seats if the largest pods of a node could all go. Each later try avoids the last one's."""
        choices = self._candidates.choices
        open_rows = np.ones(len(choices.node), dtype=bool)
        for number in range(_PROPOSALS):
            knapsack = Knapsack(self._capacity, self._gang, choices, open_rows)
            pick = knapsack.best()
            if not number and (knapsack.exact or not pick):
                self._least = pick[0] if pick else _NEVER
            if not pick or self._is_over():
                return
            cleared, rows = self._capacity.copy(), list(pick[1])
            for row in rows:
                cleared.take(choices.node[row], {name: -each[row] for name, each in choices.freed.items()})
            to_beat = self.to_beat
            yield place(cleared, self._gang) or {}
            if self.to_beat < to_beat or to_beat <= MOST_PODS:
                return
            open_rows &= ~np.isin(choices.node, choices.node[rows])

    def _seatings(self) -> Iterator[Seats]:
        """Every seating that might beat the best, the more promising first."""
        gang, count = self._gang, self._count
        if self._is_over():
            return
        slots = self._slots_after(self._requests, count) * gang.usable(self._layout)
        rates = ((slots[1:] - slots[0]) / np.arange(1, len(slots))[:, None]).max(axis=0)  # slots for a pod
        domains = gang.domains(self._layout, len(gang.levels) if count == 1 else gang.required_depth)
        best_rates = np.maximum.reduceat(rates[domains.in_order], domains.starts)
        possible = np.flatnonzero((domains.total(slots[-1]) >= count) & (best_rates > 0))
        bounds = np.maximum(1, count - domains.total(slots[0])[possible]) / best_rates[possible]
        # Where most is free already, the least has to move.
        free = domains.total(self._capacity.free(gang.pod_set.needs.gpu_resource or GPU))[possible]
        ends = np.append(domains.starts[1:], len(domains.in_order))
        for index in np.lexsort((-free, bounds)):
            if _whole(bounds[index]) >= self.to_beat or self._is_over():
                return
            domain = possible[index]
            nodes = domains.in_order[domains.starts[domain] : ends[domain]]
            nodes = nodes[slots[-1, nodes] > 0]
            nodes = nodes[np.lexsort((-rates[nodes], -slots[0, nodes]))]
            yield from self._seatings_in(nodes, slots[:, nodes], best_rates[domain])

    def _seatings_in(self, nodes: Ints, slots: Ints, rate: float) -> Iterator[Seats]:
        free_from, most_from = (np.cumsum(slots[row, ::-1])[::-1] for row in (0, -1))

        def extend(seats: Seats, first: int, left: int, least: int) -> Iterator[Seats]:
            for index in range(first, len(nodes)):
                further = _whole(max(0, left - free_from[index]) / rate)
                if most_from[index] < left or least + further >= self.to_beat or self._is_over():
                    return
                column = slots[:, index].tolist()
                for pods in range(min(left, column[-1]), 0, -1):
                    if self._is_over():
                        return
                    self.steps_left -= 1
                    leaving = least + next(j for j, room in enumerate(column) if room >= pods)
                    more = seats | {int(nodes[index]): pods}
                    if leaving < self.to_beat and pods < left:
                        yield from extend(more, index + 1, left - pods, leaving)
                    elif leaving < self.to_beat and self._has_whole_slices(more):
                        yield more

        return extend({}, 0, self._count, 0)

    def _has_whole_slices(self, seats: Seats) -> bool:
        for depth, size in self._gang.slice_sizes().items():
            of_node, totals = self._gang.domains(self._layout, depth).of_node, Counter[int]()
            for node, pods in seats.items():
                totals[of_node[node]] += pods
            if any(total % size for total in totals.values()):
                return False
        return True

    def _slots_after(self, requests: Mapping[str, int], most: int) -> Ints:
        """Row j has, by node, the most such pods that there could be room for once j others have gone."""
        slots = np.full((self._candidates.depth + 1, len(self._layout.hosts)), most, dtype=np.int64)
        for resource, amount in requests.items():
            room = self._candidates.most_freed(resource) + self._capacity.free(resource)
            np.minimum(slots, room >= amount if most == 1 else room // amount, out=slots)
        return np.maximum(slots, 0)

    def _try(self, seats: Seats) -> None:
        self._seats, self._steps, self._free, self._asked, self._lacks = seats, [], {}, {}, {}
        for node, pods in seats.items():
            self._change(node, self._requests, pods, 1)
        self._repair()

    def _repair(self) -> None:
        least = len(self._steps) + sum(self._lacks.values())
        if least >= self.to_beat:
            return
        if not self._lacks:
            self.best, self.to_beat = Clearing(list(self._steps), self._seats), len(self._steps)
            return
        node, lacks = min(self._lacks.items())
        passed_over: list[str] = []
        for pod in self._worth_moving(node):
            if self._is_over() or least >= self.to_beat:
                break
            self.steps_left -= 1
            self._gone.add(pod.uid)
            self._change(node, pod.needs.requests, -1, 0)
            self._send(pod, node)
            if self._is_over():  # so nothing needs to be put back
                return
            self._change(node, pod.needs.requests, 1, 0)
            # Every answer in which it goes has now been tried. The same holds for its likes.
            alike = (each.uid for each in self._pods_on(node) if each.needs == pod.needs)
            passed_over += [pod.uid, *alike]
            self._gone.update(passed_over)
        self._gone.difference_update(passed_over)
        self._lacks[node] = lacks

    def _send(self, pod: BoundPod, source: int) -> None:
        for node in [None] if self._destinations is None else self._places_for(pod.needs, source):
            self._steps.append(Step(pod, node))
            if node is None:
                self._repair()
            else:
                self._change(node, pod.needs.requests, 1, 1)
                self._repair()
                if self._is_over():
                    return
                self._change(node, pod.needs.requests, -1, -1)
                self.steps_left -= 1
            self._steps.pop()

    def _worth_moving(self, node: int) -> Iterator[BoundPod]:
        """The pods that hold something which the node is short of. First the smallest that helps most."""
        short = self._short(node)

        def rank(pod: BoundPod) -> tuple[float, int, int]:
            requests = pod.needs.requests
            left = sum(max(0, 1 - requests.get(name, 0) / amount) for name, amount in short.items())
            return left, pod.needs.gpus, pod.priority

        pods = [pod for pod in self._pods_on(node) if not short.keys().isdisjoint(pod.needs.requests)]
        return (pod for pod in sorted(pods, key=rank) if pod.uid not in self._gone)

    def _places_for(self, needs: Needs, source: int) -> Iterator[int]:
        """The nodes with room come first, the tightest ahead. Then those where others would have to go."""
        usable, ranked, leaving = self._ranking(needs)
        gpu, gpus = needs.gpu_resource or GPU, needs.gpus
        spare = len(self._steps) + 1 + sum(self._lacks.values())
        changed = [node for node in self._free if node != source and usable[node]]
        roomy = [node for node in changed if self._free[node].get(gpu, 0) >= gpus]  # a quick first test
        roomy = [node for node in roomy if self._has_room(node, needs.requests)]
        unchanged = ((int(node), int(leaving[node])) for node in ranked if node not in self._free)
        for node, least in chain(((each, 0) for each in roomy), unchanged):
            if self._is_over() or spare + least >= self.to_beat:
                break
            yield node
        for node in (each for each in changed if self._chains and each not in roomy):
            if self._is_over() or spare >= self.to_beat:
                break
            yield node

    def _ranking(self, needs: Needs) -> tuple[Bools, Ints, Ints]:
        """The nodes that a pod may use, those that could take it in order, and how many would have to go."""
        # A ranking costs steps, so it must not matter whether like pods happen to share one object.
        if (key := encode(needs)) not in self._rankings:
            assert self._destinations is not None
            usable, leaving = self._layout.usable(needs) & self._destinations, self._layout.zeros()
            if self._chains:
                fits = self._slots_after(needs.requests, 1)
                possible, leaving = fits[-1] > 0, len(fits) - fits.sum(axis=0)
                self.steps_left -= len(self._layout.hosts) // _NODES_IN_A_STEP
            else:
                possible = self._capacity.slots(needs.requests) > 0
            nodes = np.flatnonzero(usable & possible)
            free = self._capacity.free(needs.gpu_resource or GPU)[nodes]
            self._rankings[key] = usable, nodes[np.lexsort((free, leaving[nodes]))], leaving
        return self._rankings[key]

    def _has_room(self, node: int, requests: Mapping[str, int]) -> bool:
        free = self._free[node]
        return all(free.get(resource, 0) >= amount for resource, amount in requests.items())

    def _change(self, node: int, requests: Mapping[str, int], pods: int, arrivals: int) -> None:
        if node not in self._free:
            self._free[node], self._asked[node] = self._capacity.free_on(node), {}
        free, asked = self._free[node], self._asked[node]
        for resource, amount in requests.items():
            free[resource] = free.get(resource, 0) - pods * amount
            asked[resource] = asked.get(resource, 0) + arrivals
        if self._headroom and node in self._seats:
            self._headroom.note(free)
        self._lacks.pop(node, None)
        if short := self._short(node):
            self._lacks[node] = self._least_to_leave(node, short)
        elif not any(asked.values()):
            del self._free[node], self._asked[node]

    def _short(self, node: int) -> dict[str, int]:
        """To be overcommitted in what no newcomer asks for is no obstacle."""
        free = self._free[node]
        return {name: -free[name] for name, pods in self._asked[node].items() if pods and free[name] < 0}

    def _least_to_leave(self, node: int, short: Mapping[str, int]) -> int:
        pods, least = self._pods_on(node), 0
        for resource, lacking in short.items():
            amounts = sorted([pod.needs.requests.get(resource, 0) for pod in pods])
            while lacking > 0 and amounts:
                lacking -= amounts.pop()
            least = max(least, _NEVER if lacking > 0 else len(pods) - len(amounts))
        return least

    def _pods_on(self, node: int) -> list[BoundPod]:
        return [pod for pod in self._candidates.on(node) if pod.uid not in self._gone]


def _whole(bound: float) -> int:
    return ceil(bound - 1e-9)
