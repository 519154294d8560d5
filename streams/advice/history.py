"""The period's GPU nodes and the pods that ran on them, as far as it takes to place those pods again."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from common.ids import derive_id
from common.times import HOUR_MS, LATEST_MS, MINUTE_MS, floor_to
from schemas.records.objects import BoundPod, NodeInfo, PodGroup, Removed
from schemas.records.scheduling import HOSTNAME, Needs, Requirement, is_gpu
from streams.cluster.pod_index import PodIndex, owner_key
from streams.cluster.registers import Register
from streams.cluster.state import Cluster, Transition

MOST_STAYS = 100_000  # of a running Fallow. Past that, its period gets shorter.
_LISTING_MS = 5 * MINUTE_MS  # in which the nodes that were there at the start are first told of
_ZONE = "topology.kubernetes.io/zone"
_VOLUMES, _SCHEDULER = "persistent volumes", "the rules of scheduler "


class NodeLife(Struct):
    host: NodeInfo  # as it last was, but with the most GPUs that it has offered
    since_ms: int
    until_ms: int = LATEST_MS
    # The times in which a pod could not have started there: it was cordoned, not ready, or short of cards.
    closed_ms: list[tuple[int, int]] = []
    unrequested_ms: int = 0  # until when it last had work that no pod asked for

    @property
    def is_there(self) -> bool:
        return self.until_ms == LATEST_MS


class Stay(Struct, array_like=True, gc=False):
    """A pod's time on a GPU node. Daemons have none: they come and go with their node."""

    node_uid: str
    shape: str  # the key of its needs
    start_ms: int
    end_ms: int  # LATEST_MS while it runs
    workload: str  # the key of its top owner; empty if it holds no GPU
    cards: float
    is_pinned: bool  # it has a constraint that is not modelled, so only its own node is known to do


class History(Struct):
    since_ms: int = 0
    until_ms: int = 0
    nodes: Register[NodeLife] = {}  # by UID
    stays: Register[Stay] = {}  # by pod UID
    recent: Register[bool] = {}  # those that had not ended by the start of the open hour
    shapes: Register[Needs] = {}
    busy_cards: Register[list[tuple[int, float]]] = {}  # by pool: each hour's start, and its mean

    def begin(self, cluster: Cluster, time_ms: int) -> None:
        """Takes in what is there already, as after an upgrade."""
        self.since_ms = self.until_ms = time_ms
        for _, host in sorted(cluster.hosts.items()):
            self.follow(Transition(None, host, host), cluster)

    def follow(self, transition: Transition, cluster: Cluster) -> None:
        """`cluster` has been through the transition."""
        before, after, cause = transition
        time_ms = max(self.since_ms, cause.ended_ms if isinstance(cause, Removed) else cause.time_ms)
        if isinstance(after, NodeInfo) and after.cards:
            is_new = after.uid not in self.nodes
            self._see_node(after, time_ms)
            for pod in cluster.view(PodIndex).on_node.get(after.name, {}).values() if is_new else ():
                self._see_pod(pod, after, cluster)
        elif (
            isinstance(after, BoundPod) and (host := cluster.hosts.get(after.node)) and host.uid in self.nodes
        ):
            self._see_pod(after, host, cluster)
        elif after is None and isinstance(before, NodeInfo) and (life := self.nodes.get(before.uid)):
            self.nodes[before.uid] = replace(life, until_ms=max(life.since_ms, time_ms))
        elif after is None and isinstance(before, BoundPod) and (stay := self.stays.get(before.uid)):
            self.stays[before.uid] = replace(stay, end_ms=max(stay.start_ms, time_ms))

    def note_busy(self, busy: Iterable[tuple[str, float]], end_ms: int) -> None:
        """Card-hours by node UID, of the hour that ends then."""
        by_pool: dict[str, float] = {}
        for uid, card_hours in busy:
            if life := self.nodes.get(uid):
                by_pool[life.host.pool] = by_pool.get(life.host.pool, 0) + card_hours
        for pool, card_hours in by_pool.items():
            hour = floor_to(end_ms - 1, HOUR_MS), round(card_hours, 3)
            self.busy_cards[pool] = [*self.busy_cards.get(pool, []), hour]

    def forget_before(self, time_ms: int) -> None:
        if len(self.stays) > MOST_STAYS:
            ends_ms = sorted(stay.end_ms for stay in self.stays.values())
            time_ms = max(time_ms, min(self.until_ms, ends_ms[-MOST_STAYS]))
        self.since_ms = time_ms = max(self.since_ms, time_ms)
        for uid in [uid for uid, stay in self.stays.items() if stay.end_ms <= time_ms]:
            del self.stays[uid]
        for shape in self.shapes.keys() - {stay.shape for stay in self.stays.values()}:
            del self.shapes[shape]
        for uid, life in list(self.nodes.items()):
            if life.until_ms <= time_ms:
                del self.nodes[uid]
            elif life.closed_ms and life.closed_ms[0][1] <= time_ms:
                self.nodes[uid] = replace(
                    life, closed_ms=[each for each in life.closed_ms if each[1] > time_ms]
                )
        for pool, hours in list(self.busy_cards.items()):
            self.busy_cards[pool] = [each for each in hours if each[0] + HOUR_MS > time_ms]
            if not self.busy_cards[pool]:
                del self.busy_cards[pool]

    def close_hour(self, end_ms: int) -> list[tuple[str, Stay]]:
        """The stays that ran or were seen to end in it, in the order of their pods' UIDs."""
        stays = [(uid, self.stays[uid]) for uid in sorted(self.recent)]
        for uid, stay in stays:
            if stay.end_ms <= end_ms:
                del self.recent[uid]
        return [each for each in stays if each[1].start_ms < end_ms]

    def _see_node(self, host: NodeInfo, time_ms: int) -> None:
        was_there = host.created_ms <= self.since_ms and time_ms < self.since_ms + _LISTING_MS
        life = self.nodes.get(host.uid) or NodeLife(host, self.since_ms if was_there else time_ms)
        closed_ms, offered, most = list(life.closed_ms), _offered(host), _offered(life.host)
        if closed_ms and closed_ms[-1][1] == LATEST_MS:
            closed_ms[-1] = closed_ms[-1][0], time_ms
        if any(
            units > most.get(name, 0) for name, units in offered.items()
        ):  # it had less, or others, so far
            closed_ms, most = [(life.since_ms, time_ms)], offered
        if not host.schedulable or offered != most:
            is_still = bool(closed_ms) and closed_ms[-1][1] == time_ms
            closed_ms.append((closed_ms.pop()[0] if is_still else time_ms, LATEST_MS))
        host = host if offered == most else replace(host, allocatable=host.allocatable | most)
        self.nodes[host.uid] = NodeLife(
            host,
            life.since_ms,
            closed_ms=[each for each in closed_ms if each[0] < each[1]],
            unrequested_ms=LATEST_MS if host.unrequested else min(life.unrequested_ms, time_ms),
        )

    def _see_pod(self, pod: BoundPod, host: NodeInfo, cluster: Cluster) -> None:
        if pod.is_daemon:
            return
        needs, is_pinned = _portable(pod, host, cluster)
        if (shape := derive_id(needs)) not in self.shapes:
            self.shapes[shape] = needs
        start_ms = max(pod.bound_ms, self.since_ms, self.nodes[host.uid].since_ms)
        cards = float(host.cards_held(pod))
        stay = Stay(host.uid, shape, start_ms, LATEST_MS, owner_key(pod) or "", cards, is_pinned)
        if stay != self.stays.get(pod.uid):
            self.stays[pod.uid], self.recent[pod.uid] = stay, True


def _offered(host: NodeInfo) -> dict[str, int]:
    return {name: units for name, units in host.allocatable.items() if units and is_gpu(name)}


def _portable(pod: BoundPod, host: NodeInfo, cluster: Cluster) -> tuple[Needs, bool]:
    """Its needs, with those that keep it in its own zone or domain, and whether it must stay on its node."""
    if not (pod.needs.unmodelled or pod.workload or pod.group):
        return pod.needs, bool(pod.devices or host.layer or pod.placed_by_kueue)
    unmodelled = {each for each in pod.needs.unmodelled if not each.startswith(_SCHEDULER)}
    levels = {_ZONE} if _VOLUMES in unmodelled else set()
    job = cluster.workload_of(pod) or cluster.group_of(pod)
    for pod_set in job.pod_sets if job else ():
        levels |= {pod_set.required, *(each.level for each in pod_set.slices)} - {""}
    # A running PodGroup does not say which of its topology's levels it needs.
    is_unknown = bool(job.levels) if isinstance(job, PodGroup) else job is None and pod.placed_by_kueue
    is_pinned = bool(unmodelled - {_VOLUMES} or pod.devices or host.layer or HOSTNAME in levels or is_unknown)
    within = tuple(Requirement(key, "In", (host.labels[key],)) for key in sorted(levels & host.labels.keys()))
    return replace(
        pod.needs, selector=pod.needs.selector + within * (not is_pinned), unmodelled=()
    ), is_pinned
