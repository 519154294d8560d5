"""cluster-autoscaler's marks, rules and Events, as records. No object shows its flags, so the defaults hold.

A fixed pool looks like a group that it has not marked yet, and is drained by much the same rules.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS
from connectors.kubernetes.gpu_labels import first_label
from connectors.kubernetes.objects import NodeObject, PodObject, instant
from connectors.prices.labels import NODE_POOL_LABELS
from schemas.records.node_groups import NodeGroup, Pin, Removal
from schemas.records.scheduling import SCALE_DOWN_TAINT

NAME = "cluster-autoscaler"
ANNOTATIONS = "cluster-autoscaler.kubernetes.io/"
SAFE_TO_EVICT = f"{ANNOTATIONS}safe-to-evict"
SCALE_DOWN_DISABLED = f"{ANNOTATIONS}scale-down-disabled"

_CANDIDATE_TAINT = "DeletionCandidateOfClusterAutoscaler"
_GROUP_LABELS = (*NODE_POOL_LABELS, "alpha.eksctl.io/nodegroup-name")
_UNNEEDED_MS, _UNREADY_MS = 10 * MINUTE_MS, 20 * MINUTE_MS
_GPU_THRESHOLD_PERCENT = 50
_EXPENDABLE_BELOW_PRIORITY = -10
_SYSTEM_POD_MS = HOUR_MS
_REPLICATED = ("ReplicaSet", "ReplicationController", "StatefulSet", "Job")
_EPOCH_SECONDS = re.compile(r"[0-9]{1,10}")
# The Events of its status ConfigMap name the node in their message.
_SAID_NODE = re.compile(r'Scale-down: (?:removing )?(empty )?node "?([\w.-]+)')


def date_taints(node: NodeObject) -> None:
    """Its taints have their time as their value."""
    for taint in node.spec.taints:
        if taint.key in (SCALE_DOWN_TAINT, _CANDIDATE_TAINT) and _EPOCH_SECONDS.fullmatch(taint.value):
            taint.time_added = datetime.fromtimestamp(int(taint.value), UTC)


def group_of(node: NodeObject, *, ready: bool) -> NodeGroup:
    added = {taint.key: taint.time_added for taint in node.spec.taints}
    return NodeGroup(
        name=first_label(node.metadata.labels, _GROUP_LABELS),
        wait_ms=_UNNEEDED_MS if ready else _UNREADY_MS,
        most_requested_percent=_GPU_THRESHOLD_PERCENT,
        autoscaler=NAME if SCALE_DOWN_TAINT in added or _CANDIDATE_TAINT in added else "",
        unneeded_ms=instant(added.get(_CANDIDATE_TAINT)) or 0,
    )


def is_expendable(pod: PodObject) -> bool:
    is_like_a_daemon = pod.metadata.annotations.get(f"{ANNOTATIONS}daemonset-pod") == "true"
    return is_like_a_daemon or pod.spec.priority < _EXPENDABLE_BELOW_PRIORITY


def pins_of(pod: PodObject) -> Iterator[Pin]:
    metadata = pod.metadata
    safe_to_evict = metadata.annotations.get(SAFE_TO_EVICT)
    if safe_to_evict == "true":
        return
    if safe_to_evict == "false":
        yield Pin("do_not_disrupt")
    elif safe_to_evict == "on-completion":
        yield Pin("on_completion")
    # It does not trust a custom controller to make the pod again.
    if not any(owner.controller and owner.kind in _REPLICATED for owner in metadata.owner_references):
        yield Pin("no_controller")
    disposable = metadata.annotations.get(f"{SAFE_TO_EVICT}-local-volumes", "").split(",")
    if any(volume.is_on_disk and volume.name not in disposable for volume in pod.spec.volumes):
        yield Pin("local_storage")
    if metadata.namespace == "kube-system":
        until_ms = min(pod.created_ms + _SYSTEM_POD_MS, LATEST_MS - 1) if pod.created_ms else 0
        yield Pin("system_pod", until_ms, unless_budgeted=True)


def removal_told(reason: str, message: str, kind: str, name: str) -> tuple[str, Removal] | None:
    """The node that an Event is about, and what it says. None if it is not about a removal."""
    if kind == "Node" and reason in ("ScaleDown", "ScaleDownFailed"):
        return name, Removal(NAME, has_failed=reason == "ScaleDownFailed")
    if reason in ("ScaleDown", "ScaleDownEmpty") and (said := _SAID_NODE.match(message)):
        return said[2], Removal(NAME, reason="empty" if said[1] else "underutilized")
    return None
