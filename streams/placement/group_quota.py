"""Whether a PodGroup's queue, and each queue above it, has the quota for it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, Self

from schemas.records.objects import BoundPod, GroupQueue, PodGroup, key_of
from schemas.records.scheduling import Resources
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition

Usage = Counter[tuple[str, bool, str]]  # by queue, whether it is the protected part, and resource
_Account = tuple[str, bool]  # a group's queue, and whether the group is protected


class Standing(NamedTuple):
    """One limit of a queue, and what a job asks of it."""

    queue: str
    part: str  # a flavor, or the part of a queue for groups that cannot be preempted
    resource: str
    asked: int
    limit: int
    used: int
    left: int  # with what it may borrow, and less what it has lent


def queues_from(cluster: Cluster, key: str) -> list[GroupQueue]:
    """That queue, and those above it. Empty if it is not known."""
    queues: dict[str, GroupQueue] = {}
    while key not in queues and (queue := cluster.group_queues.get(key)):
        queues[key], key = queue, queue.parent
    return list(queues.values())


class _HeldByQueue:
    """What the bound pods of each queue's groups ask for."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._index = cluster, cluster.view(PodIndex)
        self.totals: dict[_Account, Counter[str]] = defaultdict(Counter)
        self._accounts: dict[str, _Account] = {}  # by group, as its pods were counted
        for group in cluster.pod_groups.values():
            self._recount(group.key)

    def follow(self, transition: Transition) -> None:
        for thing, pods in (transition.before, -1), (transition.after, 1):
            if isinstance(thing, PodGroup):
                self._recount(thing.key)
            elif isinstance(thing, BoundPod):
                self._add(self._accounts.get(key_of(thing.namespace, thing.group)), thing, pods)

    def _recount(self, key: str) -> None:
        earlier, group = self._accounts.pop(key, None), self._cluster.pod_groups.get(key)
        if group:
            self._accounts[key] = _account(group)
        if (account := self._accounts.get(key)) != earlier:
            for pod in self._index.of_group.get(key, {}).values():
                self._add(earlier, pod, -1)
                self._add(account, pod, 1)

    def _add(self, account: _Account | None, pod: BoundPod, pods: int) -> None:
        if account:
            self.totals[account].update({name: pods * amount for name, amount in pod.needs.requests.items()})


class GroupQuotas:
    def __init__(self, cluster: Cluster, present: Self | None = None, change: Usage | None = None) -> None:
        """`present` is as things are, if this one assumes a `change`."""
        self._cluster = cluster
        self._earlier = present
        self._change: Usage = change or Counter()

    @property
    def _present(self) -> Self:
        """In a field it would make a cycle, which keeps the cluster in memory until it is found."""
        return self._earlier or self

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
                change.subtract(self._usage(_account(group), pod.needs.requests))
        return type(self)(self._cluster, self._present, change)

    def less(self, group: PodGroup) -> Self:
        change = self._change.copy()
        change.update(self._usage(_account(group), _asked(group)))
        return type(self)(self._cluster, self._present, change)

    def standings(self, group: PodGroup) -> Iterator[Standing]:
        asked = _asked(group)
        for queue, is_protected in self._accounts(_account(group)):
            part = "non-preemptible" if is_protected else ""
            for resource, limit in (queue.protected_limits if is_protected else queue.limits).items():
                if asked[resource]:
                    used = self._used(queue, is_protected, resource)
                    yield Standing(queue.name, part, resource, asked[resource], limit, used, limit - used)

    def _lacks(self, group: PodGroup) -> bool:
        return any(each.asked > each.left for each in self.standings(group))

    def _used(self, queue: GroupQueue, is_protected: bool, resource: str) -> int:
        """A queue's status may lag behind its pods, or count what they do not show, such as fractions."""
        key = queue.key, is_protected, resource
        stated = queue.protected_used if is_protected else queue.used
        return max(stated.get(resource, 0), self._present._held[key]) + self._change[key]

    @cached_property
    def _held(self) -> Usage:
        held: Usage = Counter()
        for account, amounts in self._cluster.view(_HeldByQueue).totals.items():
            held.update(self._usage(account, amounts))
        return held

    def _usage(self, account: _Account, amounts: Resources) -> Usage:
        return Counter(
            {
                (queue.key, is_protected, resource): amount
                for queue, is_protected in self._accounts(account)
                for resource, amount in amounts.items()
            }
        )

    def _accounts(self, account: _Account) -> Iterator[tuple[GroupQueue, bool]]:
        """All that it counts towards."""
        for queue in queues_from(self._cluster, account[0]):
            yield from ((queue, is_protected) for is_protected in {False, account[1]})


def _account(group: PodGroup) -> _Account:
    return group.queue, group.protected


def _asked(group: PodGroup) -> Counter[str]:
    asked: Counter[str] = Counter()
    for each in group.pod_sets:
        asked.update({resource: amount * each.count for resource, amount in each.needs.requests.items()})
    return asked
