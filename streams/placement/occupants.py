"""The pods that may stand in a job's way, and bounds on what the going of some of them would free.

A node's pods are looked at again only when one of them, or something that keeps it in place, has changed.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schemas.records.columns import Bools, Ints
from schemas.records.objects import BoundPod, DisruptionBudget, PodGroup, Workload
from schemas.records.scheduling import OTHER_SCHEDULER, Needs, is_gpu, selects
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition
from streams.placement.capacity import Capacity
from streams.placement.releases import Choices, is_tied

_DEEPEST = 8  # pods of one node that are counted one by one. To take more is to take all.
_MOST_KINDS = 1000  # that are remembered, of pods that come and go
_STAYS = -1  # in place of a kind, for a pod that cannot move
_BINDING_PINS = ("do_not_disrupt", "on_completion", "system_pod")
# The columns of a node's table, before one for each resource.
_KIND, _PROTECTED_UNTIL_MS, _TERMINATING, _FIRST_AMOUNT = range(4)


class _Node(NamedTuple):
    pods: list[BoundPod]  # by name
    table: Ints  # a row for each


class OccupantsView:
    """Pods of one kind may use the same nodes, and ask for the same GPUs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._index = cluster.view(PodIndex)
        self._nodes: dict[str, _Node] = {}
        self._rebudgeted: set[str] = set()  # namespaces
        self._numbers: dict[Hashable, int] = {}
        self.kinds: list[Needs] = []
        self.resources: list[str] = []

    def follow(self, transition: Transition) -> None:
        for thing in filter(None, transition[:2]):
            pods: list[BoundPod] = []
            if isinstance(thing, BoundPod):
                pods = [thing]
            elif isinstance(thing, Workload):
                pods = list(self._index.of_workload.get(thing.key, {}).values())
            elif isinstance(thing, PodGroup):
                pods = list(self._index.of_group.get(thing.key, {}).values())
            elif isinstance(thing, DisruptionBudget):
                self._rebudgeted.add(thing.namespace)
            for pod in pods:
                self._nodes.pop(pod.node, None)

    def nodes(self) -> dict[str, _Node]:
        if len(self.kinds) > _MOST_KINDS + 2 * len(self._nodes):
            self._nodes, self._numbers, self.kinds = {}, {}, []
        if namespaces := self._rebudgeted:
            self._nodes = {
                name: node
                for name, node in self._nodes.items()
                if not any(pod.namespace in namespaces for pod in node.pods)
            }
            self._rebudgeted = set()
        stale = {name: self._pods_on(name) for name in self._index.on_node.keys() - self._nodes.keys()}
        asked = {resource for pods in stale.values() for pod in pods for resource in pod.needs.requests}
        if not asked.issubset(self.resources):
            self.resources = sorted(asked.union(self.resources))
            stale = {name: node.pods for name, node in self._nodes.items()} | stale
        budgets: dict[str, list[DisruptionBudget]] = defaultdict(list)
        for budget in self._cluster.disruption_budgets.values() if stale else ():
            if not budget.allows_eviction:
                budgets[budget.namespace].append(budget)
        for name, pods in stale.items():
            rows = [self._row(pod, budgets[pod.namespace]) for pod in pods]
            table = np.array(rows, dtype=np.int64).reshape(len(pods), _FIRST_AMOUNT + len(self.resources))
            self._nodes[name] = _Node(pods, table)
        return self._nodes

    def _pods_on(self, node: str) -> list[BoundPod]:
        pods = (pod for _, pod in sorted(self._index.on_node[node].items()))
        return [pod for pod in pods if not (pod.is_daemon or self._cluster.waits_for_its_gang(pod))]

    def _row(self, pod: BoundPod, budgets: list[DisruptionBudget]) -> list[int]:
        needs, kind = pod.needs, _STAYS
        if _may_move(pod, self._cluster, budgets):
            gpus = {resource: amount for resource, amount in needs.requests.items() if is_gpu(resource)}
            key = needs.selector, needs.affinity, needs.tolerations, *sorted(gpus.items())
            if (kind := self._numbers.setdefault(key, len(self.kinds))) == len(self.kinds):
                self.kinds.append(Needs(gpus, needs.selector, needs.affinity, needs.tolerations))
        amounts = (needs.requests.get(resource, 0) for resource in self.resources)
        return [kind, pod.do_not_disrupt_until_ms, pod.terminating, *amounts]


def _may_move(pod: BoundPod, cluster: Cluster, budgets: list[DisruptionBudget]) -> bool:
    """It would come back, alone, and Fallow knows where it could. `budgets` are those with none to spare."""
    if not pod.recreated or pod.terminating or pod.devices or pod.placed_by_kueue:
        return False
    if (pod.ownership and pod.ownership.system) or any(pin.why in _BINDING_PINS for pin in pod.pins):
        return False
    if (workload := cluster.workload_of(pod)) and any(grant.assignments for grant in workload.grants):
        return False
    group = cluster.group_of(pod)
    if is_tied(pod, cluster) or (group and group.levels):
        return False
    if any(not (group and each.startswith(OTHER_SCHEDULER)) for each in pod.needs.unmodelled):
        return False
    return not any(each.selector is not None and selects(each.selector, pod.labels) for each in budgets)


class Candidates:
    """Some of the pods. Row j of `most_freed` has, by node, the most of a resource that j of them hold."""

    def __init__(self, occupants: "Occupants", chosen: Bools) -> None:
        self._occupants, self._chosen = occupants, chosen
        self._nodes = occupants.node[chosen]
        self.counts = np.bincount(self._nodes, minlength=occupants.node_count)
        self.depth = min(int(self.counts.max(initial=0)), _DEEPEST + 1)
        self._most_freed: dict[str, Ints] = {}
        self._pods: dict[int, list[BoundPod]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def on(self, node: int) -> list[BoundPod]:
        if node not in self._pods:
            first, pods = self._occupants.on(node)
            chosen = self._chosen[first : first + len(pods)].tolist()
            self._pods[node] = [pod for pod, is_chosen in zip(pods, chosen, strict=True) if is_chosen]
        return self._pods[node]

    def most_freed(self, resource: str) -> Ints:
        if resource not in self._most_freed:
            amounts = self._occupants.amounts(resource)[self._chosen]
            amounts = amounts[np.lexsort((-amounts, self._nodes))]  # the nodes are in order already
            rank = np.arange(len(amounts)) - (np.cumsum(self.counts) - self.counts)[self._nodes]
            table = np.zeros((self.depth + 1, len(self.counts)), dtype=np.int64)
            np.add.at(table, (np.minimum(rank + 1, self.depth), self._nodes), amounts)
            self._most_freed[resource] = table.cumsum(axis=0)
        return self._most_freed[resource]

    @cached_property
    def choices(self) -> Choices:
        """The same bounds, as a table whose disruption is a number of pods."""
        pods, nodes = np.nonzero(np.arange(self.depth)[:, None] < self.counts)
        freed = {each: self.most_freed(each)[pods + 1, nodes] for each in self._occupants.resources}
        return Choices(nodes, freed, (pods + 1).tolist(), np.ones(len(self.counts), dtype=bool))


class Occupants:
    """As of one minute. Daemons are left out, and so are the pods of a gang that still waits."""

    def __init__(self, cluster: Cluster, capacity: Capacity, now_ms: int) -> None:
        view, hosts = cluster.view(OccupantsView), capacity.layout.hosts
        known = view.nodes()
        self.resources, self.node_count = view.resources, len(hosts)
        self._kinds, self._capacity, self._now_ms = view.kinds, capacity, now_ms
        empty = _Node([], np.zeros((0, _FIRST_AMOUNT + len(self.resources)), dtype=np.int64))
        self._nodes = [known.get(host.name, empty) for host in hosts]
        self._table = np.concatenate([empty.table, *(node.table for node in self._nodes)])
        counts = np.array([len(node.pods) for node in self._nodes], dtype=np.int64)
        self._firsts = np.cumsum(counts) - counts
        self.node = np.repeat(np.arange(len(hosts)), counts)
        # That a moved pod may go to.
        self.open: Bools = capacity.layout.schedulable & ~np.array([h.deleting for h in hosts], dtype=bool)

    def on(self, node: int) -> tuple[int, list[BoundPod]]:
        """The row of its first pod, and its pods."""
        return int(self._firsts[node]), self._nodes[node].pods

    def amounts(self, resource: str) -> Ints:
        if resource not in self.resources:
            return np.zeros(len(self.node), dtype=np.int64)
        return self._table[:, _FIRST_AMOUNT + self.resources.index(resource)]

    @cached_property
    def all(self) -> Candidates:
        return Candidates(self, np.ones(len(self.node), dtype=bool))

    @cached_property
    def terminating(self) -> Candidates:
        return Candidates(self, self._table[:, _TERMINATING] > 0)

    @cached_property
    def movable(self) -> Candidates:
        return Candidates(self, self._may_move)

    @cached_property
    def with_room(self) -> Candidates:
        """The movable pods, less those that surely have no room on any node as it is."""
        capacity, chosen = self._capacity, np.zeros(len(self.node), dtype=bool)
        rows = np.flatnonzero(self._may_move)
        rows = rows[np.argsort(self._table[rows, _KIND], kind="stable")]
        kinds, starts = np.unique(self._table[rows, _KIND], return_index=True)
        free = np.array([capacity.free(each) for each in self.resources]).reshape(-1, self.node_count)
        for kind, own in zip(kinds.tolist(), np.split(rows, starts[1:]), strict=False):
            needs = self._kinds[kind]
            nodes = capacity.layout.usable(needs) & self.open & (capacity.slots(needs.requests) > 0)
            most = free[:, nodes].max(axis=1, initial=0)
            chosen[own] = nodes.any() & (self._table[own, _FIRST_AMOUNT:] <= most).all(axis=1)
        return Candidates(self, chosen)

    @cached_property
    def _may_move(self) -> Bools:
        may_move: Bools = self._table[:, _KIND] != _STAYS
        may_move &= self._table[:, _PROTECTED_UNTIL_MS] <= self._now_ms
        return may_move
