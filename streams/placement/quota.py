"""Whether a Workload's queue has the quota for it, with what it may borrow from its cohort."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property

from schemas.records.objects import BoundPod, ClusterQueue, Cohort, PodGroup, Quota, Workload
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster
from streams.placement.demand import Demand
from streams.placement.gangs import Gang, Part
from streams.placement.group_quota import GroupQuotas, Standing

Member = ClusterQueue | Cohort
Key = tuple[str, str]  # flavor and resource
Usage = Counter[tuple[str, Key]]  # by ClusterQueue
_DEEPEST = 32  # also ends a cycle of cohorts


class Quotas:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._available: dict[tuple[str, Key], int] = {}
        self._present: Quotas | None = None  # as things are, if this one assumes a change
        self._groups = GroupQuotas(cluster)

    def blocks(self, job: Demand) -> bool | None:
        """None if neither the queue nor Kueue's own message says."""
        if group := self._group(job):
            return self._groups.blocks(group)
        workload = self._workload(job)
        if workload and workload.said_over_quota:
            return True
        return self._lacks(queue, job) if (queue := self._queue(job)) else None

    def allowed_parts(self, job: Demand) -> list[Part] | None:
        """Each on the flavors where it has quota. None if it lacks quota."""
        if group := self._group(job):
            return None if self._groups.blocks(group) else job.parts
        workload, queue = self._workload(job), self._queue(job)
        # Kueue's word stands, unless the queue explains it and has changed since.
        if (
            workload
            and workload.said_over_quota
            and not (queue and (self._present or self)._lacks(queue, job))
        ):
            return None
        return None if queue and self._lacks(queue, job) else self.narrowed(job).parts

    def narrowed(self, job: Demand) -> Demand:
        """Room is of no use on a flavor that lacks quota. A part with quota nowhere keeps its flavors."""
        if not (queue := self._queue(job)) or all(len(part) == 1 for part in job.parts):
            return job
        parts = [
            [gang for gang in part if self._grant(queue, gang, Counter()) is not None] for part in job.parts
        ]
        return job._replace(parts=[own or part for own, part in zip(parts, job.parts, strict=True)])

    def standings(self, job: Demand) -> list[Standing]:
        """Of each quota that it may draw on, as if all of its parts that can did."""
        if group := self._group(job):
            return list(self._groups.standings(group))
        if not (queue := self._queue(job)):
            return []
        asked: Counter[Key] = Counter()
        for part in job.parts:
            asked += Counter(
                {
                    key: each * gang.pod_set.count
                    for gang in part
                    for resource, each in gang.pod_set.needs.requests.items()
                    for key in _keys(queue, gang, resource)
                }
            )
        return [
            Standing(
                queue.name,
                *key,
                amount,
                _quota(queue, key).nominal,
                self._usage[queue.name, key],
                self._left(queue, key),
            )
            for key, amount in asked.items()
        ]

    def account_of(self, job: Demand) -> tuple[str, bool] | None:
        """The same for jobs that have the same quota."""
        if group := self._group(job):
            return f"{group.queue}/{group.protected}", group.said_over_quota
        workload = self._workload(job)
        queue = workload and self._cluster.queue_of(workload)
        return (queue.name if queue else "", workload.said_over_quota) if workload else None

    def overtaking(self, job: Demand, waiting: Sequence[Demand], pods: Sequence[BoundPod]) -> set[str]:
        """The UIDs of other queues' Workloads that Kueue would try before the job, whatever their priority.

        The end of the `pods`' Workloads wakes only their cohorts. Each round then takes the head of each
        queue, and first those that need not borrow. `waiting` is in order, and has the job.
        """
        if not (own := self._queue(job)):
            return set()
        lines: dict[str, list[Demand]] = defaultdict(list)
        for each in waiting:
            if queue := self._queue(each):
                lines[queue.name].append(each)
        turn, borrows = [each.uid for each in lines.pop(own.name)].index(job.uid), self._borrows(own, job)
        queues, ending = self._cluster.cluster_queues, filter(None, map(self._cluster.workload_of, pods))
        woken = {self._top(queues[each.cluster_queue]) for each in ending if each.cluster_queue in queues}
        sooner = set() if self._top(own) in woken else woken
        return {
            other.uid
            for name, line in lines.items()
            for place, other in enumerate(line)
            if place < turn
            or self._top(queues[name]) in sooner
            or (borrows and not self._borrows(queues[name], other))
        }

    def without(self, pods: Sequence[BoundPod]) -> "Quotas":
        """Once they and their Workloads have given their quota back."""
        workloads = {each.uid: each for each in map(self._cluster.workload_of, pods) if each}
        quotas = self._with_usage(self._usage - _usage_of(workloads.values())) if workloads else self
        return quotas._with_groups(self._groups.without(pods))

    def hoped_for(self) -> "Quotas":
        """With what may come back by itself: the quota of pods that are ending, or that are not there."""
        cluster, pods_of = self._cluster, self._cluster.view(PodIndex).of_workload
        empty = (
            workload
            for key, workload in cluster.workloads.items()
            if all(pod.terminating for pod in pods_of.get(key, {}).values())
        )
        groups = self._groups.without(pod for pod in cluster.bound_pods.values() if pod.terminating)
        return self._with_usage(self._usage - _usage_of(empty))._with_groups(groups)

    def less(self, job: Demand, gangs: Iterable[Gang]) -> "Quotas":
        """Once the job has been admitted, with these as its parts."""
        if group := self._group(job):
            return self._with_groups(self._groups.less(group))
        if not (queue := self._queue(job)):
            return self
        taken: Counter[Key] = Counter()
        for gang in gangs:
            taken += self._grant(queue, gang, taken) or Counter()
        return self._with_usage(
            self._usage + Counter({(queue.name, key): each for key, each in taken.items()})
        )

    def _with_usage(self, usage: Usage) -> "Quotas":
        quotas = Quotas(self._cluster)
        quotas._usage, quotas._present = usage, self._present or self
        quotas._groups = self._groups
        return quotas

    def _with_groups(self, groups: GroupQuotas) -> "Quotas":
        quotas = copy(self)
        quotas._groups = groups
        return quotas

    def _group(self, job: Demand) -> PodGroup | None:
        return self._cluster.pod_groups[job.key] if job.kind == "podgroup" else None

    def _workload(self, job: Demand) -> Workload | None:
        return self._cluster.workloads[job.key] if job.kind == "workload" else None

    def _queue(self, job: Demand) -> ClusterQueue | None:
        """None also if its flavors are not known."""
        workload = self._workload(job)
        if workload and all(gang.flavor for part in job.parts if part[0].pod_set.needs.gpus for gang in part):
            return self._cluster.queue_of(workload)
        return None

    def _lacks(self, queue: ClusterQueue, job: Demand) -> bool:
        assumed: Counter[Key] = Counter()
        for part in job.parts:
            grants = (self._grant(queue, gang, assumed) for gang in part)
            if (grant := next((each for each in grants if each is not None), None)) is None:
                return True
            assumed += grant
        return False

    def _borrows(self, queue: ClusterQueue, job: Demand) -> bool:
        asked: Counter[Key] = Counter()
        for part in self.narrowed(job).parts:
            asked += self._grant(queue, part[0], asked) or Counter()
        return any(self._usage[queue.name, key] + asked[key] > _quota(queue, key).nominal for key in asked)

    def _top(self, queue: ClusterQueue) -> tuple[str, str]:
        """The same for queues that can share quota."""
        name = queue.cohort
        for _ in range(_DEEPEST):
            if not ((cohort := self._cluster.cohorts.get(name)) and cohort.cohort):
                break
            name = cohort.cohort
        return name, "" if name else queue.name

    def _grant(self, queue: ClusterQueue, gang: Gang, assumed: Counter[Key]) -> Counter[Key] | None:
        """None if it lacks quota."""
        grant: Counter[Key] = Counter()
        for resource, each in gang.pod_set.needs.requests.items():
            amount, keys = each * gang.pod_set.count, _keys(queue, gang, resource)
            if key := next((key for key in keys if amount + assumed[key] <= self._left(queue, key)), None):
                grant[key] = amount
            elif keys:
                return None
        return grant

    def _left(self, queue: ClusterQueue, key: Key) -> int:
        if (queue.name, key) not in self._available:
            self._available[queue.name, key] = self._reach(queue, key, _DEEPEST)
        return self._available[queue.name, key]

    def _reach(self, member: Member, key: Key, depth: int) -> int:
        """What a member may still use: what it keeps for itself, and what it can get from its parent."""
        whole, kept, used = self._standing(member, key, _DEEPEST)
        if not (member.cohort and depth):
            return whole - used
        parent = self._cluster.cohorts.get(member.cohort) or Cohort(time_ms=0, uid="", name=member.cohort)
        shared = self._reach(parent, key, depth - 1)
        if (limit := _quota(member, key).borrowing_limit) is not None:
            shared = min(shared, whole - kept - max(0, used - kept) + limit)
        return max(0, kept - used) + shared

    def _standing(self, member: Member, key: Key, depth: int) -> tuple[int, int, int]:
        """A member's quota with what its children lend it, the part that it does not lend, and its usage."""
        quota = _quota(member, key)
        whole, used = quota.nominal, 0
        if isinstance(member, ClusterQueue):
            used = self._usage[member.name, key]
        elif depth:
            members: list[Member] = [*self._cluster.cluster_queues.values(), *self._cluster.cohorts.values()]
            for child in (each for each in members if each.cohort == member.name):
                child_whole, child_kept, child_used = self._standing(child, key, depth - 1)
                whole += child_whole - child_kept
                used += max(0, child_used - child_kept)
        return whole, 0 if quota.lending_limit is None else max(0, whole - quota.lending_limit), used

    @cached_property
    def _usage(self) -> Usage:
        return _usage_of(self._cluster.workloads.values())


def _usage_of(workloads: Iterable[Workload]) -> Usage:
    usage: Usage = Counter()
    for workload in workloads:
        for grant in workload.grants:
            for resource, amount in grant.usage.items():
                usage[workload.cluster_queue, (grant.flavors.get(resource, ""), resource)] += amount
    return usage


def _keys(queue: ClusterQueue, gang: Gang, resource: str) -> list[Key]:
    """What the gang's flavor does not cover comes from another resource group."""
    keys = [(quota.flavor, resource) for quota in queue.quotas if quota.resource == resource]
    return [key for key in keys if key[0] == gang.flavor] or keys


def _quota(member: Member, key: Key) -> Quota:
    return next((quota for quota in member.quotas if (quota.flavor, quota.resource) == key), Quota(*key, 0))
