"""What a node's pods mean for its removal. It is worked out again only when one of them changes."""

from dataclasses import dataclass
from functools import cached_property

from schemas.records.objects import BoundPod, NodePool
from schemas.records.scheduling import is_gpu
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition
from streams.folds.consolidation.repacking import Move, moves_of


@dataclass
class NodePods:
    pods: list[BoundPod]  # by name
    keepers: list[BoundPod]  # the pods that keep the node from being empty
    gpu_uids: set[str]  # of the pods that hold GPUs
    keepers_gpus: int
    allocatable_gpus: int  # of the node, in the same units
    has_protection: bool  # some pod has been marked do-not-disrupt

    @cached_property
    def moves(self) -> list[Move] | None:
        return moves_of(self.keepers)


class NodePodsView:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[str, NodePods] = {}

    def follow(self, transition: Transition) -> None:
        for thing in transition[:2]:
            if isinstance(thing, NodePool):
                self._known.clear()
            elif thing:
                self._known.pop(thing.node if isinstance(thing, BoundPod) else thing.name, None)

    def of(self, node: str) -> NodePods:
        return self._known.get(node) or self._known.setdefault(node, self._work_out(node))

    def _work_out(self, node: str) -> NodePods:
        # Only a Karpenter that knows this policy overlooks pods that cost nothing to evict.
        overlooks = any(pool.policy == "Balanced" for pool in self._cluster.node_pools.values())
        on_node = self._cluster.view(PodIndex).on_node.get(node, {})
        pods = [pod for _, pod in sorted(on_node.items()) if not pod.placeholder]
        keepers = [pod for pod in pods if _keeps(pod)]
        if (host := self._cluster.hosts[node]).group:
            keepers = [pod for pod in keepers if holds_gpus(pod) or not pod.expendable]
        elif overlooks:
            keepers = [pod for pod in keepers if holds_gpus(pod) or not _is_weightless(pod)]
        return NodePods(
            pods,
            keepers,
            gpu_uids={pod.uid for pod in pods if holds_gpus(pod)},
            keepers_gpus=sum(pod.needs.gpus for pod in keepers),
            allocatable_gpus=sum(units for name, units in host.allocatable.items() if is_gpu(name)),
            has_protection=any(pod.do_not_disrupt_until_ms for pod in pods),
        )


def holds_gpus(pod: BoundPod) -> bool:
    """A pod with a fraction of a card may ask for no GPU resource."""
    return bool(pod.ownership or pod.needs.gpus)


def _keeps(pod: BoundPod) -> bool:
    return not pod.is_daemon and (not pod.terminating or pod.controller == "StatefulSet")


def _is_weightless(pod: BoundPod) -> bool:
    """Karpenter's eviction cost is 1 + deletion cost / 2^27 + priority / 2^25."""
    return 2**27 + pod.deletion_cost + 4 * pod.priority <= 0
