"""Places a set of pods that must start together, by Kueue's rules for topology.

A node has room for so many of the pods. Those numbers are summed up the levels, and where a level
holds slices, a domain's sum is rounded down to whole slices. A lone pod is a gang of one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from schemas.records.columns import Bools, Ints
from schemas.records.scheduling import PodSet
from streams.placement.capacity import Capacity
from streams.placement.layout import Domains, Layout, Path

Seats = dict[int, int]  # pods by node


class Gang(NamedTuple):
    """A pod set on one flavor of node. Depth 0 is the whole cluster, and depth N the Nth level."""

    pod_set: PodSet
    levels: Path  # every level that the pod set names is among them, and the host name is last
    flavor: str = ""
    by_kueue: bool = False  # which never uses a cordoned or unready node, whatever the pods tolerate
    topology: Path = ()  # the levels of its flavor's Topology, if it is Kueue that gives out the places

    @property
    def required_depth(self) -> int:
        return self.depth(self.pod_set.required)

    def depth(self, level: str) -> int:
        return self.levels.index(level) + 1 if level else 0

    def domains(self, layout: Layout, depth: int) -> Domains:
        return layout.domains(self.levels[:depth])

    def slice_sizes(self) -> dict[int, int]:
        """By depth."""
        return {self.depth(each.level): each.size for each in self.pod_set.slices}

    def usable(self, layout: Layout) -> Bools:
        usable = layout.usable(self.pod_set.needs)
        return usable & layout.schedulable if self.by_kueue else usable

    def slots(self, capacity: Capacity) -> Ints:
        return capacity.slots(self.pod_set.needs.requests) * self.usable(capacity.layout)

    def beside(self, capacity: Capacity, resource: str) -> Ints:
        """What is free of the resource, on each node that has the rest of what a pod needs."""
        has_the_rest = self.asking(self.pod_set.needs.requests | {resource: 0}).slots(capacity) > 0
        free: Ints = np.maximum(capacity.free(resource), 0) * has_the_rest
        return free

    def rooms(self, layout: Layout, slots: Ints) -> list[Ints]:
        """By depth, how many of the pods each domain can take."""
        return self._rooms_at(layout, slots, range(len(self.levels) + 1))

    def required_room(self, layout: Layout, slots: Ints) -> Ints:
        """The rooms at the required depth. Levels that hold no slices make no difference to them."""
        sliced = (depth for depth in self.slice_sizes() if depth > self.required_depth)
        return self._rooms_at(layout, slots, {self.required_depth, *sliced, len(self.levels)})[0]

    def most_pods(self, capacity: Capacity) -> int:
        """That could be placed under all the constraints."""
        slots = self.slots(capacity)
        if not (self.pod_set.required or self.pod_set.slices):
            return int(slots.sum())
        return int(self.required_room(capacity.layout, slots).max()) if np.count_nonzero(slots) else 0

    def fits(self, capacity: Capacity) -> bool:
        return self.most_pods(capacity) >= self.pod_set.count

    def changed(self, **fields: object) -> Self:
        return type(self)(replace(self.pod_set, **fields), *self[1:])

    def asking(self, requests: dict[str, int]) -> Self:
        return self.changed(needs=replace(self.pod_set.needs, requests=requests))

    def _rooms_at(self, layout: Layout, slots: Ints, depths: Iterable[int]) -> list[Ints]:
        rooms, sizes, at_nodes = [], self.slice_sizes(), None
        for depth in sorted(depths, reverse=True):
            if depth < len(self.levels):
                domains = self.domains(layout, depth)
                slots, at_nodes = domains.total(slots, at_nodes), domains.first_node
            if depth in sizes:
                slots = slots - slots % sizes[depth]
            rooms.append(slots)
        return rooms[::-1]


def place(capacity: Capacity, gang: Gang, preference: np.ndarray | None = None) -> Seats | None:
    """Takes the tightest domains that will do, or with a `preference`, those with the lowest-scored node."""
    layout, count, slots = capacity.layout, gang.pod_set.count, gang.slots(capacity)
    if count == 1 and len(gang.levels) == 1 and not (gang.topology or gang.pod_set.slices):
        (nodes,) = slots.nonzero()  # what follows comes to this, for a lone pod
        return {_best(nodes, slots if preference is None else preference): 1} if len(nodes) else None
    if slots.sum() < count:
        return None
    rooms = gang.rooms(layout, slots)
    narrowest = max(gang.required_depth, gang.depth(gang.pod_set.preferred))
    depths = range(narrowest, gang.required_depth - 1, -1)
    if (top := next((depth for depth in depths if (rooms[depth] >= count).any()), None)) is None:
        return None
    if gang.topology and preference is None and not gang.pod_set.slices:
        return _kueues_seats(layout, gang, rooms, top)

    def ranks(depth: int) -> np.ndarray:
        if preference is None:
            return rooms[depth]
        if depth == len(gang.levels):
            return preference
        domains, scores = gang.domains(layout, depth), np.where(slots > 0, preference, np.inf)
        lowest: np.ndarray = np.minimum.reduceat(scores[domains.in_order], domains.starts)
        return lowest

    shares = {_best((rooms[top] >= count).nonzero()[0], ranks(top)) if top else 0: count}
    for depth in range(top + 1, len(rooms)):
        room, rank = rooms[depth], ranks(depth)
        roomy = room.nonzero()[0]
        parents = gang.domains(layout, depth - 1).of_node[gang.domains(layout, depth).first_node[roomy]]
        inner: dict[int, int] = {}
        for parent, pods in shares.items():
            children = roomy[parents == parent]
            inner |= _share_out(pods, children, room, rank, largest_first=preference is None)
        shares = inner
    return dict(sorted(shares.items()))


def _kueues_seats(layout: Layout, gang: Gang, rooms: list[Ints], top: int) -> Seats:
    """The very places that Kueue gives by default from v0.15. They decide whether the next pod set fits."""
    count, slots = gang.pod_set.count, rooms[-1]
    by_path = gang.domains(layout, len(rooms) - 2).in_order  # which is how Kueue breaks ties
    nodes = by_path[slots[by_path] > 0]
    if top == len(gang.levels) or not (top or gang.pod_set.preferred):
        # One node if any will do, and else the fullest first.
        whole = nodes[slots[nodes] >= count]
        shares = _share_out(count, whole if len(whole) else nodes, slots, slots, largest_first=False)
        return dict(sorted(shares.items()))
    shares = {_best(np.flatnonzero(rooms[top] >= count), rooms[top]): count}
    # Each level shares all the pods out again, over the children of all the domains that were picked.
    for depth in range(top + 1, len(rooms)):
        nodes = nodes[np.isin(gang.domains(layout, depth - 1).of_node[nodes], list(shares))]
        children = (
            nodes if depth == len(gang.levels) else np.unique(gang.domains(layout, depth).of_node[nodes])
        )
        shares = _share_out(count, children, rooms[depth], rooms[depth], largest_first=True)
    return dict(sorted(shares.items()))


def _share_out(pods: int, children: Ints, room: Ints, rank: np.ndarray, *, largest_first: bool) -> Seats:
    """Fills whole domains until the rest fits in one."""
    shares = {}
    children = children[(-room[children] if largest_first else rank[children]).argsort(kind="stable")]
    for position, child in enumerate(map(int, children)):
        if room[child] >= pods:
            rest = children[position:]
            shares[_best(rest[room[rest] >= pods], rank)] = pods
            break
        shares[child] = int(room[child])
        pods -= shares[child]
    return shares


def _best(domains: Ints, rank: np.ndarray) -> int:
    return int(domains[rank[domains].argmin()])


Part = Sequence[Gang]  # one pod set, on each flavor that it may get


class PlacementAttempt(NamedTuple):
    placed: list[tuple[Gang, Seats]]
    stuck: Part | None  # the first part that found no room
    left: Capacity  # what that part had to fit in


def place_all(capacity: Capacity, parts: Sequence[Part]) -> PlacementAttempt:
    """One after another, as Kueue does, each on its first flavor that has room."""
    placed: list[tuple[Gang, Seats]] = []
    for part in parts:
        if placed:
            capacity = capacity.copy()
            last, last_seats = placed[-1]
            for node, pods in last_seats.items():
                capacity.take(node, last.pod_set.needs.requests, pods)
        options = ((gang, place(capacity, gang)) for gang in part)
        if (seated := next(((gang, seats) for gang, seats in options if seats is not None), None)) is None:
            return PlacementAttempt(placed, part, capacity)
        placed.append(seated)
    return PlacementAttempt(placed, None, capacity)
