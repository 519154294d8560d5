"""What a node's pods mean for its removal."""

from dataclasses import dataclass, field

from schemas.records.objects import BoundPod, NodeInfo
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster
from streams.folds.consolidation.repacking import Move, moves_of


@dataclass(slots=True)
class NodePods:
    pods: list[BoundPod]  # by name
    keepers: list[BoundPod]  # the pods that keep the node from being empty
    gpu_uids: list[str]  # of the pods that hold GPUs
    keepers_gpus: int
    has_protection: bool  # some pod has been marked do-not-disrupt
    _moves: list[Move] | None = field(default=None, init=False)

    @property
    def moves(self) -> list[Move] | None:
        self._moves = self._moves or moves_of(self.keepers)
        return self._moves


def node_pods_of(cluster: Cluster, host: NodeInfo, *, overlooks: bool) -> NodePods:
    """`overlooks` is whether Karpenter does so with pods that cost nothing to evict."""
    own, on_node = NodePods([], [], [], 0, False), cluster.view(PodIndex).on_node.get(host.name, {})
    for key in sorted(on_node):
        if (pod := on_node[key]).placeholder:
            continue
        own.pods.append(pod)
        if pod.do_not_disrupt_until_ms:
            own.has_protection = True
        if has_gpus := holds_gpus(pod):
            own.gpu_uids.append(pod.uid)
        if pod.is_daemon or (pod.terminating and pod.controller != "StatefulSet"):
            continue
        if has_gpus or not (pod.expendable if host.group else overlooks and _is_weightless(pod)):
            own.keepers.append(pod)
            own.keepers_gpus += pod.needs.gpus
    return own


def holds_gpus(pod: BoundPod) -> bool:
    """A pod with a fraction of a card may ask for no GPU resource."""
    return bool(pod.ownership or pod.needs.gpus)


def _is_weightless(pod: BoundPod) -> bool:
    """Karpenter's eviction cost is 1 + deletion cost / 2^27 + priority / 2^25."""
    return 2**27 + pod.deletion_cost + 4 * pod.priority <= 0
