"""Says which workloads a minute has to look at: those with news, and those for which a time has come.

For any other, the last look still holds. It is not part of a checkpoint: a fold that has no timers begins
with a look at every workload that is quiet or that it has told of.
"""

from collections.abc import Iterable

from common.times import LATEST_MS, MINUTE_MS, floor_to
from schemas.records.objects import BoundPod, FleetRules, PodGroup, key_of
from streams.cluster.pod_index import PodIndex, owner_key
from streams.cluster.state import Cluster, Transition


class Timers:
    """All is by workload key."""

    def __init__(self, cluster: Cluster) -> None:
        self._rules: FleetRules | None = None  # as they were at the last look
        self._cluster = cluster
        self._news: set[str | None] = set()
        self._kueue_workloads: set[str] = set()  # whose pods have changed
        self._groups: set[str] = set()  # likewise, or which have changed themselves
        self._due_ms: dict[str, int] = {}
        self._wanted_from: dict[str, int] = {}  # the least standing of a job that may demand its GPUs

    @property
    def is_new(self) -> bool:
        """Other settings, such as where the reaper acts, may bear on any workload."""
        return self._rules is not self._cluster.rules

    def follow(self, transition: Transition) -> None:
        for thing in filter(None, transition[:2]):
            self._news.add(owner_key(thing))
            if isinstance(thing, BoundPod):
                if thing.workload:
                    self._kueue_workloads.add(key_of(thing.namespace, thing.workload))
                if thing.group:
                    self._groups.add(key_of(thing.namespace, thing.group))
            elif isinstance(thing, PodGroup):
                self._groups.add(thing.key)

    def add(self, keys: Iterable[str]) -> None:
        self._news.update(keys)

    def add_pods(self, uids: Iterable[str]) -> None:
        self._news.update(map(owner_key, map(self._cluster.view(PodIndex).by_uid.get, uids)))

    def next_minute_ms(self) -> int:
        """The first by whose end a time has come."""
        return floor_to(min(self._due_ms.values()) - 1, MINUTE_MS) if self._due_ms else LATEST_MS

    def take(self, now_ms: int) -> set[str]:
        """Each is forgotten, until it is put back with `keep`."""
        cluster = self._cluster
        for workload in self._kueue_workloads:
            self._news.update(map(owner_key, cluster.view(PodIndex).of_workload.get(workload, {}).values()))
        for group in self._groups:
            self._news.update(map(owner_key, cluster.view(PodIndex).of_group.get(group, {}).values()))
        keys = set(filter(None, self._news))
        keys.update([key for key, due_ms in self._due_ms.items() if due_ms <= now_ms])
        if self._wanted_from:
            standings = [pod.standing for pod in cluster.pending_pods.values()]
            standings += [each.standing for each in cluster.workloads.values() if each.state == "pending"]
            standings += [each.standing for each in cluster.pod_groups.values() if each.pod_sets]
            top = max([0, *standings])
            keys.update([key for key, standing in self._wanted_from.items() if standing <= top])
        for key in keys:
            self._due_ms.pop(key, None)
            self._wanted_from.pop(key, None)
        self._rules, self._news, self._kueue_workloads = cluster.rules, set(), set()
        self._groups = set()
        return keys

    def keep(self, key: str, due_ms: int | None, wanted_from: int | None) -> None:
        if due_ms is not None:
            self._due_ms[key] = due_ms
        if wanted_from is not None:
            self._wanted_from[key] = wanted_from
