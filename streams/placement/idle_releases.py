"""Keeps the release table of the cluster's idle pods from one minute to the next."""

from schemas.records.objects import BoundPod
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition
from streams.placement.layout import Layout
from streams.placement.releases import Group, Releases, ReleaseTable, groups_among, is_lone, may_be_released

_LONE, _TIED = "0", "1"  # begin a group's name, since lone pods come first among equals


class IdleReleases:
    """A lone pod is looked at again only when it changes. The others depend on more than themselves."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._by_uid = cluster, cluster.view(PodIndex).by_uid
        self._table: ReleaseTable | None = None
        self._idle: set[str] = set()  # these four are by UID
        self._stale: set[str] = set()
        self._lone: dict[str, str] = {}  # the names of their groups
        self._tied: dict[str, BoundPod] = {}
        self._tied_groups: dict[str, Group] = {}

    def follow(self, transition: Transition) -> None:
        for thing in transition.before, transition.after:
            if thing and thing.uid in self._idle:
                self._stale.add(thing.uid)

    def at(self, layout: Layout, now_ms: int) -> Releases:
        cluster, table = self._cluster, self._table
        if table is None or not table.holds_for(layout, now_ms):
            table = self._table = ReleaseTable(layout, now_ms)
            self._idle, self._lone, self._tied, self._tied_groups = set(), {}, {}, {}
        idle = {uid for uid, idleness in cluster.idle.items() if not idleness.standby}
        stale = self._stale | (idle ^ self._idle)
        self._stale, self._idle = set(), idle
        for uid in stale:
            self._tied.pop(uid, None)
            if name := self._lone.pop(uid, None):
                table.remove(name)
        for pod in filter(None, map(self._by_uid.get, stale & idle)):
            if pod.node not in layout.index:
                continue
            if not is_lone(pod):
                self._tied[pod.uid] = pod
            elif pod.needs.gpus and may_be_released(pod, cluster):
                table.add(self._lone.setdefault(pod.uid, _LONE + pod.key), (pod,), now_ms)
        self._regroup(table, now_ms)
        return table.releases()

    def _regroup(self, table: ReleaseTable, now_ms: int) -> None:
        may_go = [pod for pod in self._tied.values() if may_be_released(pod, self._cluster)]
        earlier = self._tied_groups
        self._tied_groups = {_TIED + each[0].key: each for each in groups_among(self._cluster, may_go)}
        for name, group in earlier.items():
            if self._tied_groups.get(name) != group:
                table.remove(name)
        for name, group in self._tied_groups.items():
            if earlier.get(name) != group:
                table.add(name, group, now_ms)
