"""Whether a PodGroup's queue, and each queue above it, has the quota for it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Self

from schemas.records.objects import BoundPod, GroupQueue, PodGroup
from schemas.records.scheduling import Resources
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster

Usage = Counter[tuple[str, bool, str]]  # by queue, whether it is the protected part, and resource


def queues_of(cluster: Cluster, group: PodGroup) -> list[GroupQueue]:
    """Its own first. Empty if that is not known."""
    queues: dict[str, GroupQueue] = {}
    key = group.queue
    while key not in queues and (queue := cluster.group_queues.get(key)):
        queues[key], key = queue, queue.parent
    return list(queues.values())


class GroupQuotas:
    def __init__(self, cluster: Cluster, present: Self | None = None, change: Usage | None = None) -> None:
        """`present` is as things are, if this one assumes a `change`."""
        self._cluster = cluster
        self._present = present or self
        self._change: Usage = change or Counter()

    def blocks(self, group: PodGroup) -> bool | None:
        """None if neither its queue nor its scheduler says."""
        # The scheduler's word stands, unless the queue explains it and has changed since.
        if group.said_over_quota and not self._present._lacks(group):
            return True
        return self._lacks(group) if group.queue in self._cluster.group_queues else None

    def without(self, pods: Iterable[BoundPod]) -> Self:
        """Each pod gives its quota back as it goes."""
        change = self._change.copy()
        for pod in pods:
            if group := self._cluster.group_of(pod):
                change.subtract(self._usage(group, pod.needs.requests))
        return type(self)(self._cluster, self._present, change)

    def less(self, group: PodGroup) -> Self:
        change = self._change.copy()
        change.update(self._usage(group, _asked(group)))
        return type(self)(self._cluster, self._present, change)

    def _lacks(self, group: PodGroup) -> bool:
        asked = _asked(group)
        return any(
            asked[resource] + self._used(queue, is_protected, resource) > limit
            for queue, is_protected in self._accounts(group)
            for resource, limit in (queue.protected_limits if is_protected else queue.limits).items()
            if asked[resource]
        )

    def _used(self, queue: GroupQueue, is_protected: bool, resource: str) -> int:
        """A queue's status may lag behind its pods, or count what they do not show, such as fractions."""
        key, stated = (
            (queue.key, is_protected, resource),
            queue.protected_used if is_protected else queue.used,
        )
        return max(stated.get(resource, 0), self._present._held[key]) + self._change[key]

    @cached_property
    def _held(self) -> Usage:
        held: Usage = Counter()
        for key, pods in self._cluster.view(PodIndex).of_group.items():
            if group := self._cluster.pod_groups.get(key):
                total: Counter[str] = Counter()
                for pod in pods.values():
                    total.update(pod.needs.requests)
                held.update(self._usage(group, total))
        return held

    def _usage(self, group: PodGroup, amounts: Resources) -> Usage:
        return Counter(
            {
                (queue.key, is_protected, resource): amount
                for queue, is_protected in self._accounts(group)
                for resource, amount in amounts.items()
            }
        )

    def _accounts(self, group: PodGroup) -> Iterator[tuple[GroupQueue, bool]]:
        for queue in queues_of(self._cluster, group):
            yield from ((queue, is_protected) for is_protected in {False, group.protected})


def _asked(group: PodGroup) -> Counter[str]:
    asked: Counter[str] = Counter()
    for each in group.pod_sets:
        asked.update({resource: amount * each.count for resource, amount in each.needs.requests.items()})
    return asked
