"""A Node object, as node records."""

from datetime import datetime

import msgspec

from connectors.kubernetes.dra.slices import Offer
from connectors.kubernetes.gpu_labels import card_memory_mib, first_label, uses_mps
from connectors.kubernetes.inventory import inventory
from connectors.kubernetes.objects import Condition, NodeObject, instant
from connectors.prices.labels import NODE_POOL_LABELS, REGION_LABELS, capacity_type, instance_type
from schemas.records.gpu_resources import AWS_VGPU
from schemas.records.lifecycle import Node
from schemas.records.scheduling import CORDON_TAINTS, DRA_PREFIX


def node_record(node: NodeObject, earlier: Node | None, offer: Offer | None = None) -> Node | None:
    """The node as it is now, with no time or price set. None if it has no GPUs."""
    labels = node.metadata.labels
    cards, card_slices, pools, model, proven_cards, is_open, layer = inventory(node, earlier, offer)
    if not cards:
        return None
    if earlier:  # pods go on holding a resource that is no longer advertised
        pools = {
            name: msgspec.structs.replace(pool, allocatable=0) for name, pool in earlier.pools.items()
        } | pools
    ready = _readiness(node)
    return Node(
        time_ms=0,
        node=node.metadata.name,
        uid=node.metadata.uid,
        cards=cards,
        card_slices=card_slices,
        pools=pools,
        schedulable=bool(ready and ready.holds) and not _is_cordoned(node),
        price=None,
        gpu_model=model,
        card_memory_mib=card_memory_mib(labels, model),
        provider_id=node.spec.provider_id,
        instance_type=instance_type(labels),
        capacity_type=capacity_type(labels),
        region=first_label(labels, REGION_LABELS),
        node_pool=first_label(labels, NODE_POOL_LABELS),
        mps=uses_mps(labels) or AWS_VGPU in pools,
        proven_cards=proven_cards,
        is_open=is_open,
        layer=layer,
    )


def history(
    node: NodeObject, record: Node, seen_ms: int, offer: Offer | None, *, gpus_are_new: bool
) -> list[tuple[int, Node]]:
    """What a node's first record implies about the time since it was created, which was paid for too."""
    created_ms = min(node.created_ms or seen_ms, seen_ms)
    if gpus_are_new:
        return [(created_ms, msgspec.structs.replace(record, schedulable=False)), (seen_ms, record)]

    def within_life(moment: datetime | None) -> int:
        return time_ms if created_ms < (time_ms := instant(moment) or 0) <= seen_ms else created_ms

    ready = _readiness(node) or Condition(type="Ready", status=False)
    flipped_ms = within_life(ready.last_transition_time)
    added = [taint.time_added for taint in node.spec.taints if taint.key in CORDON_TAINTS]
    cordoned_ms = min(map(within_life, added), default=created_ms)
    offered_ms = min(max(offer.since_ms, created_ms), seen_ms) if offer else created_ms
    before_dra = {
        name: msgspec.structs.replace(pool, allocatable=0) if name.startswith(DRA_PREFIX) else pool
        for name, pool in record.pools.items()
    }
    versions = []
    for time_ms in sorted({created_ms, flipped_ms, cordoned_ms, offered_ms}):
        was_ready = ready.holds == (time_ms >= flipped_ms)
        was_cordoned = _is_cordoned(node) and time_ms >= cordoned_ms
        pools = record.pools if time_ms >= offered_ms else before_dra
        version = msgspec.structs.replace(record, schedulable=was_ready and not was_cordoned, pools=pools)
        versions.append((time_ms, version))
    return versions


def _readiness(node: NodeObject) -> Condition | None:
    return next((condition for condition in node.status.conditions if condition.type == "Ready"), None)


def _is_cordoned(node: NodeObject) -> bool:
    return node.spec.unschedulable or any(taint.key in CORDON_TAINTS for taint in node.spec.taints)
