"""Which GPU pods go only together, and every way worth trying of releasing idle ones on one node.

Those ways are one table for the whole cluster. It does not depend on the waiting job, so it is built once and
each job only filters it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import add

import numpy as np

from schemas.records.columns import Bools, Ints
from schemas.records.objects import BoundPod, key_of
from schemas.records.scheduling import is_gpu
from streams.cluster.pod_index import PodIndex, Pods
from streams.cluster.state import Cluster
from streams.placement.layout import Layout

MOST_CHOICES_PER_NODE = 256  # every subset of eight unlike pods

# Disruption is one number, whose fields count for more from right to left:
# pods marked do-not-disrupt, pods, thousandths of a card, and the rank of each pod's priority.
_PROTECTED, _POD, _MILLICARD, _HIGHEST_RANK = 2**50, 2**36, 2**16, 255

Group = tuple[BoundPod, ...]  # pods that go together or not at all


# Its disruption, its groups, and what it frees of each resource. A named tuple is much slower to make.
_Choice = tuple[int, tuple[int, ...], tuple[int, ...]]


def _both(one: _Choice, other: _Choice) -> _Choice:
    return one[0] + other[0], one[1] + other[1], tuple(map(add, one[2], other[2]))


class Choices:
    """Each row is a way to free resources on one node. The least disruptive rows come first."""

    def __init__(self, node: Ints, freed: dict[str, Ints], disruption: list[int], complete: Bools) -> None:
        self.node, self.freed, self.disruption = node, freed, disruption
        self.complete = complete  # nodes whose every choice is here
        self.weight = np.array(disruption, dtype=float)


class Releases(Choices):
    """Each row is a choice of groups."""

    def __init__(self, layout: Layout, groups: Sequence[Group], now_ms: int) -> None:
        self.groups = groups
        self.complete = np.ones(len(layout.hosts), dtype=bool)
        pods = [pod for group in groups for pod in group]
        resources = sorted({resource for pod in pods for resource in pod.needs.requests})
        ranks = {
            each: min(rank, _HIGHEST_RANK) for rank, each in enumerate(sorted({pod.priority for pod in pods}))
        }
        gpus = list(filter(is_gpu, resources))

        millicards: dict[Hashable, int] = {}  # few pods differ, and few nodes

        def disruption(pod: BoundPod, node: int) -> int:
            host, requests = layout.hosts[node], pod.needs.requests
            key = *map(requests.get, gpus), *map(host.pools.get, gpus), host.card_slices
            if (size := millicards.get(key)) is None:
                cards = (layout.cards_in(node, gpu, requests[gpu]) for gpu in gpus if gpu in requests)
                size = millicards[key] = sum(1000 * each.numerator // each.denominator for each in cards)
            protected = now_ms < pod.do_not_disrupt_until_ms
            return protected * _PROTECTED + _POD + size * _MILLICARD + ranks[pod.priority]

        singles: dict[int, list[_Choice]] = defaultdict(list)
        zeros = [0] * len(resources)
        for number, group in enumerate(groups):
            whole = 0
            freed_on: dict[int, tuple[int, ...]] = {}
            for pod in group:
                node = layout.index[pod.node]
                whole += disruption(pod, node)
                freed = tuple(map(pod.needs.requests.get, resources, zeros))
                freed_on[node] = tuple(map(add, freed_on[node], freed)) if node in freed_on else freed
            for node, freed in freed_on.items():
                singles[node].append((whole, (number,), freed))
            # Such a group is counted in full on each of its nodes, which may hide a better plan.
            if len(freed_on) > 1:
                self.complete[list(freed_on)] = False

        rows = [
            (*choice, node)
            for node, own in singles.items()
            for choice in (own if len(own) == 1 else self._choices(node, own))
        ]
        rows.sort()
        self.members: list[tuple[int, ...]] = [row[1] for row in rows]
        freed_table = np.array([row[2] for row in rows], dtype=np.int64).reshape(len(rows), len(resources))
        super().__init__(
            np.array([row[3] for row in rows], dtype=np.int64),
            dict(zip(resources, np.ascontiguousarray(freed_table.T), strict=True)),
            [row[0] for row in rows],
            self.complete,
        )

    def _choices(self, node: int, singles: list[_Choice]) -> Iterator[_Choice]:
        # Of pods that free the same, only the least disruptive one, two, three... are worth releasing.
        alike: dict[tuple[int, ...], list[_Choice]] = defaultdict(list)
        singles = sorted(singles)
        for single in singles:
            alike[single[2]].append(single)
        if prod(len(each) + 1 for each in alike.values()) <= MOST_CHOICES_PER_NODE or len(alike) == 1:
            choices: list[_Choice] = []
            for each in alike.values():
                runs = list(accumulate(each, _both))
                choices += [_both(choice, run) for choice in choices for run in runs] + runs
            yield from choices
            return
        self.complete[node] = False
        yield from singles
        for resource in range(len(singles[0][2])):
            richest_first = sorted(singles, key=lambda single: -single[2][resource])
            yield from accumulate(richest_first, _both)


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
    holders = list(filter(_has_gpus, map(some.__getitem__, sorted(some))))
    yield from ((pod,) for pod in holders if not (pod.devices or pod.workload or pod.group))
    pods = [pod for pod in holders if pod.devices or pod.workload or pod.group]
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


def _has_gpus(pod: BoundPod) -> bool:
    return bool(pod.devices) or any(map(is_gpu, pod.needs.requests))


def _ties(pod: BoundPod, cluster: Cluster) -> list[tuple[str, str]]:
    ties = [(pod.node, device) for device in pod.devices]
    if workload := cluster.workload_of(pod):
        ties.append(("", workload.uid))
    if is_tied(pod, cluster):
        ties.append(("", key_of(pod.namespace, pod.group)))
    return ties
