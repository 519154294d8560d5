"""What a node's pods mean for its removal. It is worked out again only when one of them changes."""

from typing import NamedTuple

from schemas.objects import NodePool, Resident
from streams.folds.cluster import Cluster, Transition
from streams.folds.consolidation.repacking import Move, moves_of
from streams.folds.lookup import Lookup


class Tenancy(NamedTuple):
    pods: list[Resident]  # by name
    keepers: list[Resident]  # the pods that keep the node from being empty
    gpu_uids: set[str]  # of the pods that ask for GPUs
    keepers_gpus: int
    has_protection: bool  # some pod has been marked do-not-disrupt
    moves: list[Move] | None


class Tenancies:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[str, Tenancy] = {}

    def follow(self, transition: Transition) -> None:
        for thing in transition[:2]:
            if isinstance(thing, NodePool):
                self._known.clear()
            elif thing:
                self._known.pop(thing.node if isinstance(thing, Resident) else thing.name, None)

    def of(self, node: str) -> Tenancy:
        return self._known.get(node) or self._known.setdefault(node, self._work_out(node))

    def _work_out(self, node: str) -> Tenancy:
        # Only a Karpenter that knows this policy overlooks pods that cost nothing to evict.
        overlooks = any(pool.policy == "Balanced" for pool in self._cluster.node_pools.values())
        pods = [pod for _, pod in sorted(self._cluster.view(Lookup).on_node.get(node, {}).items())]
        keepers = [pod for pod in pods if _keeps(pod) and not (overlooks and _is_weightless(pod))]
        return Tenancy(
            pods,
            keepers,
            gpu_uids={pod.uid for pod in pods if pod.needs.gpus},
            keepers_gpus=sum(pod.needs.gpus for pod in keepers),
            has_protection=any(pod.do_not_disrupt_until_ms for pod in pods),
            moves=moves_of(keepers),
        )


def _keeps(pod: Resident) -> bool:
    return not pod.is_daemon and (not pod.terminating or pod.controller == "StatefulSet")


def _is_weightless(pod: Resident) -> bool:
    """Karpenter's eviction cost is 1 + deletion cost / 2^27 + priority / 2^25."""
    return not pod.needs.gpus and 2**27 + pod.deletion_cost + 4 * pod.priority <= 0
