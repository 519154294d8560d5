"""Which GPU pods go only together, and every way worth trying of releasing idle ones on one node.

Those ways are one table for the whole cluster. It does not depend on the waiting job, so it is kept and
each job only filters it.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from math import prod
from operator import add

import numpy as np

from common.times import LATEST_MS
from schemas.records.columns import Bools, Floats, Ints
from schemas.records.objects import BoundPod, key_of
from streams.cluster.pod_index import PodIndex, Pods
from streams.cluster.state import Cluster
from streams.placement.layout import Layout

MOST_CHOICES_PER_NODE = 256  # every subset of eight unlike pods

# Disruption is one number, whose fields count for more from right to left:
# pods marked do-not-disrupt, pods, thousandths of a card, and the rank of each pod's priority.
_PROTECTED, _POD, _MILLICARD, _HIGHEST_RANK = 2**50, 2**36, 2**16, 255

Group = tuple[BoundPod, ...]  # pods that go together or not at all


# Its disruption, its groups, and what it frees of each resource. A named tuple is much slower to make.
_Choice = tuple[int, tuple[str, ...], tuple[int, ...]]
_Row = tuple[int, tuple[str, ...], tuple[int, ...], int]  # and its node


def _both(one: _Choice, other: _Choice) -> _Choice:
    return one[0] + other[0], one[1] + other[1], tuple(map(add, one[2], other[2]))


class Choices:
    """Each row is a way to free resources on one node. The least disruptive rows come first."""

    def __init__(
        self, node: Ints, freed: dict[str, Ints], disruption: Sequence[int], complete: Bools
    ) -> None:
        self.node, self.freed, self.disruption = node, freed, disruption
        self.complete = complete  # nodes whose every choice is here

    @cached_property
    def weight(self) -> Floats:
        return np.array(self.disruption, dtype=float)


class Releases(Choices):
    """Each row is a choice of groups, which `members` names."""

    def __init__(
        self, rows: list[_Row], resources: list[str], groups: dict[str, Group], complete: Bools
    ) -> None:
        disruption, members, freed, nodes = zip(*rows, strict=True) if rows else ((), (), (), ())
        self.groups = groups
        self.members: Sequence[tuple[str, ...]] = members
        table = np.fromiter(chain.from_iterable(freed), np.int64).reshape(len(rows), len(resources))
        columns = dict(zip(resources, np.ascontiguousarray(table.T), strict=True))
        super().__init__(np.fromiter(nodes, np.int64), columns, disruption, complete)

    @staticmethod
    def of(layout: Layout, groups: Iterable[Group], now_ms: int) -> "Releases":
        """Among equals, the earlier group goes first."""
        table = ReleaseTable(layout, now_ms)
        for number, group in enumerate(groups):
            table.add(f"{number:09}", group, now_ms)
        return table.releases()


class ReleaseTable:
    """Groups come and go, and only their nodes' rows are made anew. Among equals, they go by name."""

    def __init__(self, layout: Layout, now_ms: int) -> None:
        self._layout = layout
        self._from_ms, self._until_ms = now_ms, LATEST_MS  # in which no protection ends
        self._groups: dict[str, Group] = {}
        self._on_node: dict[int, dict[str, int]] = defaultdict(dict)  # by name, disruption but for priorities
        self._stale: set[int] = set()  # nodes
        self._priorities: Counter[int] = Counter()
        self._asked: Counter[str] = Counter()
        self._ranks: dict[int, int] = {}
        self._resources: list[str] = []
        self._rows: list[_Row] = []
        self._rows_of: dict[int, list[_Row]] = {}
        self._complete = np.ones(len(layout.hosts), dtype=bool)

    def holds_for(self, layout: Layout, now_ms: int) -> bool:
        return layout is self._layout and self._from_ms <= now_ms < self._until_ms

    def add(self, name: str, group: Group, now_ms: int) -> None:
        self._groups[name], self._from_ms, layout, disruption = group, now_ms, self._layout, 0
        for pod in group:
            self._count(pod, 1)
            disruption += _POD + _MILLICARD * layout.millicards(layout.index[pod.node], pod.needs.requests)
            if now_ms < pod.do_not_disrupt_until_ms:
                disruption += _PROTECTED
                self._until_ms = min(self._until_ms, pod.do_not_disrupt_until_ms)
        for pod in group:
            self._on_node[layout.index[pod.node]][name] = disruption

    def remove(self, name: str) -> None:
        for pod in self._groups.pop(name):
            self._count(pod, -1)
            self._on_node[self._layout.index[pod.node]].pop(name, None)

    def releases(self) -> Releases:
        ranks = {each: min(rank, _HIGHEST_RANK) for rank, each in enumerate(sorted(+self._priorities))}
        if (ranks, resources := sorted(+self._asked)) != (self._ranks, self._resources):
            self._ranks, self._resources, self._rows, self._rows_of = ranks, resources, [], {}
            self._stale.update(self._on_node)
        rows = self._rows
        for node in self._stale:
            for row in self._rows_of.pop(node, ()):
                del rows[bisect_left(rows, row)]
        is_new = not rows
        for node in self._stale:
            self._rows_of[node] = [(*choice, node) for choice in self._choices(node, self._singles(node))]
            for row in self._rows_of[node]:
                rows.insert(len(rows) if is_new else bisect_left(rows, row), row)
        if is_new:
            rows.sort()
        self._stale.clear()
        return Releases(rows, resources, self._groups.copy(), self._complete.copy())

    def _count(self, pod: BoundPod, pods: int) -> None:
        self._stale.add(self._layout.index[pod.node])
        self._priorities[pod.priority] += pods
        for resource in pod.needs.requests:
            self._asked[resource] += pods

    def _singles(self, node: int) -> list[_Choice]:
        singles: list[_Choice] = []
        host, is_complete = self._layout.hosts[node].name, True
        for name, unranked in self._on_node[node].items():
            disruption = unranked
            freed: tuple[int, ...] = ()
            for pod in self._groups[name]:
                disruption += self._ranks[pod.priority]
                if pod.node == host:
                    own = tuple([pod.needs.requests.get(resource, 0) for resource in self._resources])
                    freed = tuple(map(add, freed, own)) if freed else own
                else:  # such a group is counted in full on each of its nodes, which may hide a better plan
                    is_complete = False
            singles.append((disruption, (name,), freed))
        self._complete[node] = is_complete
        return singles

    def _choices(self, node: int, singles: list[_Choice]) -> list[_Choice]:
        if len(singles) < 2:
            return singles
        # Of pods that free the same, only the least disruptive one, two, three... are worth releasing.
        alike: dict[tuple[int, ...], list[_Choice]] = defaultdict(list)
        singles = sorted(singles)
        for single in singles:
            alike[single[2]].append(single)
        choices: list[_Choice] = []
        if prod(len(each) + 1 for each in alike.values()) <= MOST_CHOICES_PER_NODE or len(alike) == 1:
            for each in alike.values():
                runs = list(accumulate(each, _both))
                choices += [_both(choice, run) for choice in choices for run in runs] + runs
            return choices
        self._complete[node] = False
        for resource in range(len(singles[0][2])):
            choices += accumulate(sorted(singles, key=lambda single: -single[2][resource]), _both)
        return singles + choices


def is_lone(pod: BoundPod) -> bool:
    """Nothing can tie it to another pod."""
    return not (pod.devices or pod.workload or pod.group)


def may_be_released(pod: BoundPod, cluster: Cluster) -> bool:
    """A pod of a gang that still waits is idle for want of the others."""
    if pod.ownership and any(bar.reason == "no_retries" for bar in pod.ownership.bars):
        return False
    return not (pod.is_daemon or cluster.waits_for_its_gang(pod))


def is_tied(pod: BoundPod, cluster: Cluster) -> bool:
    """To a gang, which its going may end. Of a PodGroup that has not been seen, that must be assumed."""
    return bool(pod.group) and ((group := cluster.group_of(pod)) is None or group.tied)


def groups_among(cluster: Cluster, pods: Collection[BoundPod]) -> list[Group]:
    """The groups that have none but these pods."""
    index, own = cluster.view(PodIndex), {pod.key: pod for pod in pods}
    near: Pods = {}  # enough of the others to show that a group has more
    for workload in {key_of(pod.namespace, pod.workload) for pod in pods if pod.workload}:
        near |= index.of_workload[workload]
    for group in {key_of(pod.namespace, pod.group) for pod in pods if is_tied(pod, cluster)}:
        near |= index.of_group[group]
    for node in {pod.node for pod in pods if pod.devices}:
        near |= index.on_node[node]
    groups = groups_of(cluster, near | own)
    return [group for group in groups if all(pod.key in own for pod in group)] if near else list(groups)


def groups_of(cluster: Cluster, some: Pods | None = None) -> Iterator[Group]:
    """Kueue holds a Workload's places until all of it goes, and a gang ends with any of its pods.

    A shared DRA device stays with its last pod.
    """
    some = cluster.bound_pods if some is None else some
    holders = [pod for key in sorted(some) if (pod := some[key]).needs.gpus or pod.devices]
    yield from [(pod,) for pod in holders if is_lone(pod)]
    pods = [pod for pod in holders if not is_lone(pod)]
    sharing: dict[tuple[str, str], list[BoundPod]] = defaultdict(list)
    for pod in pods:
        for tie in _ties(pod, cluster):
            sharing[tie].append(pod)
    seen: set[str] = set()
    for first in pods:
        group = [] if first.uid in seen else [first]
        seen.add(first.uid)
        for pod in group:  # which grows meanwhile
            for tie in _ties(pod, cluster):
                joining = [other for other in sharing.pop(tie, ()) if other.uid not in seen]
                seen.update(other.uid for other in joining)
                group += joining
        if group:
            yield tuple(group)


def _ties(pod: BoundPod, cluster: Cluster) -> list[tuple[str, str]]:
    ties = [(pod.node, device) for device in pod.devices]
    if workload := cluster.workload_of(pod):
        ties.append(("", workload.uid))
    if is_tied(pod, cluster):
        ties.append(("", key_of(pod.namespace, pod.group)))
    return ties
