"""What is free on each node, of every resource, and a cache that keeps it from one minute to the next."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from schemas.records.columns import Ints
from schemas.records.objects import BoundPod, NodeInfo
from schemas.records.scheduling import MAX_AMOUNT, Needs
from streams.cluster.state import Cluster, Transition
from streams.placement.layout import Layout

_MOST_USED = 100 * MAX_AMOUNT  # so that it stays within 64 bits
_MOST_ANSWERS = 1000  # that a layout may keep, about the selectors of jobs that come and go
_MOST_UNSETTLED = 1000


class Capacity:
    def __init__(self, layout: Layout, columns: dict[str, Ints]) -> None:
        self.layout = layout
        self._columns = columns
        self._last_slots: tuple[dict[str, int], Ints] | None = None  # one job asks many times in a row

    @classmethod
    def of(cls, layout: Layout, bound_pods: Iterable[BoundPod] = ()) -> Self:
        used: dict[str, Counter[str]] = defaultdict(Counter)
        for pod in bound_pods:
            on_node = used[pod.node]
            for resource, amount in pod.needs.requests.items():
                on_node[resource] += amount
        return cls.less(layout, used)

    @classmethod
    def less(cls, layout: Layout, used: Mapping[str, Mapping[str, int]]) -> Self:
        """`used` is by node name, and then by resource."""
        free: dict[str, list[int]] = defaultdict(lambda: [0] * len(layout.hosts))
        for index, host in enumerate(layout.hosts):
            for resource, amount in host.allocatable.items():
                free[resource][index] = amount
            for resource, amount in used.get(host.name, {}).items():
                free[resource][index] -= amount if amount < _MOST_USED else _MOST_USED
        return cls(layout, {resource: np.array(left, np.int64) for resource, left in free.items()})

    def recount(self, used: Mapping[int, Mapping[str, int]]) -> None:
        """`used` is by node, and then by resource."""
        self._last_slots, nodes = None, np.fromiter(used, np.int64)
        rows = [(self.layout.hosts[node].allocatable, own) for node, own in used.items()]
        for resource in set().union(*used.values()) - self._columns.keys():
            self._columns[resource] = self.layout.zeros()
        for resource, column in self._columns.items():
            taken = [(room.get(resource, 0), own.get(resource, 0)) for room, own in rows]
            column[nodes] = [whole - (part if part < _MOST_USED else _MOST_USED) for whole, part in taken]

    def copy(self) -> Self:
        return type(self)(self.layout, {resource: left.copy() for resource, left in self._columns.items()})

    def free(self, resource: str) -> Ints:
        """Below zero where pods ask for more than the node has, as after a card has failed."""
        return self._columns[resource] if resource in self._columns else self.layout.zeros()

    def free_on(self, node: int) -> dict[str, int]:
        return {resource: int(left[node]) for resource, left in self._columns.items()}

    def slots(self, requests: Mapping[str, int]) -> Ints:
        """How many such pods each node has room for. The array is shared, so it must not be changed."""
        if self._last_slots is None or self._last_slots[0] != requests:
            slots = self.layout.most_slots
            for resource, amount in requests.items():
                if amount:
                    slots = np.minimum(slots, self.free(resource) // amount)
            self._last_slots = dict(requests), np.maximum(slots, 0)
        return self._last_slots[1]

    def take(self, node: int, requests: Mapping[str, int], pods: int = 1) -> None:
        """A negative number of pods gives back."""
        self._last_slots = None
        for resource, amount in requests.items():
            self._columns.setdefault(resource, self.free(resource))[node] -= min(amount * pods, MAX_AMOUNT)


class _Use:
    """What some of the pods ask of each node."""

    def __init__(self) -> None:
        self._by_node: dict[str, dict[str, int]] = {}
        self._capacity: Capacity | None = None
        self._changed: set[str] = set()  # the nodes on which it is out of date

    def add(self, node: str, requests: Mapping[str, int], pods: int) -> None:
        used = self._by_node.setdefault(node, {})
        for resource, amount in requests.items():
            if total := used.get(resource, 0) + pods * amount:
                used[resource] = total
            else:
                used.pop(resource, None)
        if not used:
            del self._by_node[node]
        if self._capacity and node in self._capacity.layout.index:
            self._changed.add(node)

    def left(self, layout: Layout) -> Capacity:
        if self._capacity is None or self._capacity.layout is not layout:
            self._capacity = Capacity.less(layout, self._by_node)
        elif self._changed:
            self._capacity.recount(
                {layout.index[node]: self._by_node.get(node, {}) for node in self._changed}
            )
        self._changed.clear()
        return self._capacity.copy()


class CapacityCache:
    """A change to a pod costs only its own node. After one to a node the layout is made anew."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._layout: Layout | None = None
        self._all, self._daemons = _Use(), _Use()
        # What has come or gone since the last question, with its needs. Like pods share those.
        self._balance: dict[tuple[str, bool, int], tuple[int, Needs]] = {}
        for pod in cluster.bound_pods.values():
            self._add(pod, 1)

    def follow(self, transition: Transition) -> None:
        before, after, _ = transition
        if type(before) is BoundPod:
            self._add(before, -1)
        if type(after) is BoundPod:
            self._add(after, 1)
        if type(before or after) is NodeInfo:
            self._layout = None

    def capacity(self) -> Capacity:
        if self._layout is None or self._layout.answers_kept > _MOST_ANSWERS:
            self._layout = Layout(self._cluster.hosts.values())
        self._settle()
        return self._all.left(self._layout)

    def emptied(self, layout: Layout) -> Capacity:
        """What would be free with only the daemons."""
        self._settle()
        return self._daemons.left(layout)

    def _add(self, pod: BoundPod, pods: int) -> None:
        """A pod that only changes its status, or gives way to its like, comes to nothing."""
        key = pod.node, pod.is_daemon, id(pod.needs)
        earlier = self._balance.pop(key, None)
        if balance := pods + (earlier[0] if earlier else 0):
            self._balance[key] = balance, pod.needs
        if len(self._balance) > _MOST_UNSETTLED:
            self._settle()

    def _settle(self) -> None:
        for (node, is_daemon, _), (pods, needs) in self._balance.items():
            self._all.add(node, needs.requests, pods)
            if is_daemon:
                self._daemons.add(node, needs.requests, pods)
        self._balance.clear()
