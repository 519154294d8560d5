"""Each node with all that it is judged by, which is gathered again only when some of that changes."""

from msgspec import Struct

from common.times import LATEST_MS
from schemas.records.node_groups import NodeGroup
from schemas.records.objects import BoundPod, NodeClaim, NodeInfo, NodePool
from schemas.records.scheduling import UNREADY_TAINTS, is_gpu
from streams.cluster.state import Cluster, Transition
from streams.folds.consolidation.machines import Machine
from streams.folds.consolidation.node_identity import NodeIdentities
from streams.folds.consolidation.node_pods import NodePods, node_pods_of


class JudgedNode(Struct, gc=False):
    """Its machine's attempts, remark and last event are read afresh, so no other field depends on those."""

    name: str
    machine: Machine
    host: NodeInfo
    claim: NodeClaim | None
    pool: NodePool | None
    node_pods: NodePods
    group: NodeGroup | None
    is_initialized: bool
    is_up: bool
    takes_pods: bool  # unless it is going
    consolidates_pods: bool  # its autoscaler would move them to be rid of it
    quiet_ms: int  # since when no pod has come or gone, which is when consolidateAfter runs from
    rested_ms: int  # from when Karpenter may take its pods away, or bring it those of another node
    anchor_uid: str | None  # of one of its GPU pods, if there is nothing to judge while any of them works


class JudgedNodes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: dict[str, JudgedNode] = {}  # in order
        self._stale = set(cluster.hosts)
        self._stale_claims: set[str] = set()

    def follow(self, transition: Transition) -> None:
        for thing in transition.before, transition.after:
            if type(thing) is BoundPod:
                self._stale.add(thing.node)
            elif type(thing) is NodeInfo:
                self._stale.add(thing.name)
            elif type(thing) is NodeClaim:
                self._stale_claims.add(thing.name)
            elif type(thing) is NodePool:
                self._stale.update(self._nodes)

    def in_order(self, identities: NodeIdentities) -> list[JudgedNode]:
        """By name."""
        cluster, nodes, stale = self._cluster, self._nodes, self._stale | identities.take_changed()
        if self._stale_claims:
            stale.update([name for name, each in nodes.items() if each.machine.claim in self._stale_claims])
        self._stale, self._stale_claims, has_grown = set(), set(), False
        # Only a Karpenter that knows this policy overlooks pods that cost nothing to evict.
        overlooks = any(pool.policy == "Balanced" for pool in cluster.node_pools.values())
        for name in stale:
            if (host := cluster.hosts.get(name)) and (machine := identities.living(name)):
                has_grown = has_grown or name not in nodes
                pods = node_pods_of(cluster, host, overlooks=overlooks)
                nodes[name] = _gather(cluster, host, machine, pods)
            else:
                nodes.pop(name, None)
        if has_grown:
            self._nodes = {name: nodes[name] for name in sorted(nodes)}
        return list(self._nodes.values())


def _gather(cluster: Cluster, host: NodeInfo, machine: Machine, pods: NodePods) -> JudgedNode:
    claim, pool = cluster.node_claims.get(machine.claim), cluster.node_pools.get(machine.pool)
    is_managed = machine.is_managed
    group = None if is_managed else host.group
    is_initialized = host.labels.get("karpenter.sh/initialized") == "true" or (
        claim is not None and "Initialized" in claim.conditions
    )
    if group:
        gpus = sum([units for name, units in host.allocatable.items() if is_gpu(name)])
        is_up = gpus > 0 and not any(taint.key in UNREADY_TAINTS for taint in host.taints)
        consolidates = 100 * pods.keepers_gpus <= group.most_requested_percent * gpus
    else:
        is_up = is_initialized
        consolidates = pool is not None and pool.policy in ("WhenEmptyOrUnderutilized", "Balanced")
    said_ms = (claim.last_pod_event_ms or claim.conditions.get("Initialized", 0)) if claim else 0
    quiet_ms = max(said_ms, machine.pod_event_ms, host.created_ms)
    wait_ms = pool and pool.consolidate_after_ms
    is_anchored = is_up and pods.keepers and not (consolidates or (group and group.unneeded_ms))
    return JudgedNode(
        host.name,
        machine,
        host,
        claim,
        pool,
        pods,
        group,
        is_initialized,
        is_up,
        takes_pods=host.schedulable and (is_initialized or not is_managed),
        consolidates_pods=consolidates,
        quiet_ms=quiet_ms,
        rested_ms=min(quiet_ms + wait_ms, LATEST_MS - 1) if wait_ms else 0,
        anchor_uid=pods.gpu_uids[0] if is_anchored and pods.gpu_uids else None,
    )
