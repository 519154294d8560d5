"""Nodes that are on their way. A job that they will take is not stranded."""

from typing import NamedTuple

from schemas.objects import Host, NodeClaim
from schemas.scheduling import CORDON_TAINTS, GPU, Needs, Resources, Selector, Taint, is_gpu, tolerated
from schemas.times import MINUTE_MS
from streams.folds.cluster import Cluster
from streams.placement.diagnosis import Diagnosis

# A GPU node that is not up by then is stuck. A claim needs no limit: Karpenter deletes one that never joins.
BOOT_MS = 30 * MINUTE_MS
_PASSING_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "karpenter.sh/unregistered")


class _Launch(NamedTuple):
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    room: Resources

    def may_take(self, needs: Needs) -> bool:
        """It gets more labels as it comes up, so only those that it has can rule a pod out."""

        def allows(selector: Selector) -> bool:
            return all(each.accepts(self.labels[each.key]) for each in selector if each.key in self.labels)

        terms = ((),) if needs.affinity is None else needs.affinity
        return (
            allows(needs.selector) and any(map(allows, terms)) and tolerated(self.taints, needs.tolerations)
        )

    def slots(self, needs: Needs) -> int:
        known = [
            (self.room.get(r, 0), amount)
            for r, amount in needs.requests.items()
            if r in self.room or is_gpu(r)
        ]
        return min((room // amount for room, amount in known), default=0) if self.may_take(needs) else 0


class Launches:
    def __init__(self, cluster: Cluster, now_ms: int) -> None:
        claims = [claim for _, claim in sorted(cluster.node_claims.items())]
        by_provider_id = {claim.provider_id: claim for claim in claims if claim.provider_id}
        by_node = {claim.node: claim for claim in claims}
        joined = {host.provider_id for host in cluster.hosts.values() if host.provider_id}
        self._launches = [
            _Launch(claim.labels, claim.taints, dict(claim.room))
            for claim in claims
            if not (claim.node or claim.provider_id in joined or claim.launch_failed or claim.deleting_ms)
            and "Initialized" not in claim.conditions
        ]
        self.some_boot = False  # and will run out of time with no record to say so
        for name, host in sorted(cluster.hosts.items()):
            if now_ms < host.created_ms + BOOT_MS and not _is_up(host):
                self._launches.append(
                    _booting(host, by_node.get(name) or by_provider_id.get(host.provider_id))
                )
                self.some_boot = True

    def take(self, diagnosis: Diagnosis) -> bool:
        """Sets room aside for the pods that find none today, if there is enough for all of them."""
        if not (self._launches and (gang := diagnosis.nearest)):
            return False
        needs, pods = gang.pod_set.needs, gang.pod_set.count - gang.most_pods(diagnosis.attempt.left)
        slots = [launch.slots(needs) for launch in self._launches]
        if sum(slots) < pods:
            return False
        for launch, room in zip(self._launches, slots, strict=True):
            taken = min(pods, room)
            pods -= taken
            for resource in launch.room.keys() & needs.requests.keys():
                launch.room[resource] -= taken * needs.requests[resource]
        return True


def _is_up(host: Host) -> bool:
    """Also true of a node that is not meant to come up."""
    if host.deleting or any(taint.key in CORDON_TAINTS for taint in host.taints):
        return True
    awaits_karpenter = (
        "karpenter.sh/nodepool" in host.labels and "karpenter.sh/initialized" not in host.labels
    )
    advertises = any(amount for resource, amount in host.allocatable.items() if is_gpu(resource))
    return host.schedulable and advertises and not (awaits_karpenter and host.taints)


def _booting(host: Host, claim: NodeClaim | None) -> _Launch:
    advertised = {resource: amount for resource, amount in host.allocatable.items() if amount}
    room = {GPU: host.cards} | (claim.room if claim else {}) | advertised
    lasting = tuple(taint for taint in host.taints if not taint.key.startswith(_PASSING_TAINTS))
    return _Launch(host.labels, claim.taints if claim else lasting, room)
