"""Counts a node's physical cards as far as Kubernetes can tell, and maps its resources onto them.

Where that leaves the count open, the node fold settles it from the exporter's cards.
"""

from fractions import Fraction
from math import ceil
from typing import NamedTuple

from connectors import mig
from connectors.kubernetes import gpu_labels
from connectors.kubernetes.dra.slices import Offer
from connectors.kubernetes.gpu_labels import COUNT_LABEL, Labelled
from connectors.kubernetes.objects import NodeObject
from connectors.kubernetes.requests import gpu_units
from connectors.kubernetes.sharing.registers import Register, register_of
from schemas.records.gpu_resources import is_shared_by_name
from schemas.records.lifecycle import Node, Pool
from schemas.records.scheduling import DRA_PREFIX, GPU


class Inventory(NamedTuple):
    cards: int  # 0 if the node shows no sign of any
    card_slices: int
    pools: dict[str, Pool]
    model: str
    proven_cards: int
    is_open: bool
    layer: str


def inventory(node: NodeObject, earlier: Node | None = None, offer: Offer | None = None) -> Inventory:
    """`earlier` bridges the minutes in which a driver restarts, or labels and resources disagree.

    `offer` is what DRA has on the node. A device plugin beside it advertises the same cards.
    """
    labelled = gpu_labels.read_labels(node.metadata.labels, offer.model if offer else "")
    register = register_of(node)
    advertised = gpu_units(node.status.capacity)
    is_amd = labelled.is_amd or any(name.startswith("amd.com/") for name in advertised)
    card_slices = mig.PARTITIONED_CARD_SLICES if is_amd else mig.card_slices(labelled.model)
    listed = max(len(register.cards) if register else 0, offer.cards if offer else 0)
    # Only the slices are certain of how many instances a card holds.
    most_per_card = max(1, card_slices // (mig.profile_slices(labelled.single_profile) or card_slices))
    proven = max(ceil(labelled.devices / most_per_card), labelled.machine_cards, listed)
    proven = max(proven, earlier.proven_cards if earlier else 0)

    # Sharing or MIG shows in the resources before it does in the labels, and adds no card.
    is_settled = earlier is not None and earlier.cards == labelled.cards and _had_plugin(earlier)
    is_shared = labelled.is_shared or any(is_shared_by_name(name) for name in advertised if advertised[name])
    lacks_replicas = is_shared and not gpu_labels.replicas(node.metadata.labels, GPU)
    is_sure = labelled.machine_cards or (labelled.cards and (is_settled or lacks_replicas))
    pools, filled = _plugin_pools(node, labelled, register, proven if is_sure else 0, card_slices)

    is_open = not (listed or _agree(labelled, pools))
    cards = proven
    if is_open:  # discovery labels only one model of a node that has several, so more may be advertised
        has_cards = labelled.has_cards or offer is not None
        cards = max(cards, labelled.cards, 0 if is_settled else ceil(filled), int(has_cards))
        if earlier and not (labelled.cards and any(pool.allocatable for pool in pools.values())):
            cards = max(cards, earlier.cards)
    model = labelled.model or (register.model if register else "")
    pools |= offer.pools if offer else {}
    layer = register.layer.name if register else ""
    return Inventory(cards, card_slices, pools, model, proven, is_open, layer)


def _agree(labelled: Labelled, pools: dict[str, Pool]) -> bool:
    """Whether the count label is the capacity, with no sign of sharing or MIG."""
    is_plain = all(pool.replicas == 1 and not pool.slices for pool in pools.values() if pool.devices)
    devices = sum(pool.devices for pool in pools.values())
    return is_plain and not labelled.is_shared and 0 < labelled.devices == devices


def _had_plugin(earlier: Node) -> bool:
    return any(pool.devices for name, pool in earlier.pools.items() if not name.startswith(DRA_PREFIX))


def _plugin_pools(
    node: NodeObject, labelled: Labelled, register: Register | None, sure_cards: int, card_slices: int
) -> tuple[dict[str, Pool], Fraction]:
    """The device plugin's pools, and how many cards their devices take up."""
    labels = node.metadata.labels
    allocatable, capacity = gpu_units(node.status.allocatable), gpu_units(node.status.capacity)
    implied = {GPU} if "-MIG-" in labels.get(f"{GPU}.product", "") or labelled.is_shared else set()
    # Capacity keeps an unhealthy card, but also the resources of an earlier layout.
    is_relaid = COUNT_LABEL in labels and not labelled.devices
    pools, filled = {}, Fraction(0)
    for resource in sorted(capacity.keys() | allocatable.keys() | implied):
        base = resource.removesuffix(".shared")
        units = allocatable.get(resource, 0)
        listed = max(units, capacity.get(resource, 0))
        is_plain = not mig.profile_slices(base)
        is_in_use = units or not (is_relaid or any(allocatable.values()))
        present = listed if is_plain and is_in_use else units
        slices = mig.profile_slices(labelled.single_profile if is_plain else base)
        replicas, is_inferred = 1, False
        if register and is_plain:
            slices, replicas, units = 0, register.sharers, min(units, register.healthy_units)
        # Where shared devices are renamed, the plain name is for whole ones. A name out of use stays, as 0.
        elif resource != base or not allocatable.get(f"{base}.shared"):
            # More units than the machine has cards can only be sharing, also where the labels miss it.
            implicit = ceil(present / sure_cards) if sure_cards and not slices else 1
            stated = gpu_labels.replicas(labels, base) or 1
            replicas, is_inferred = max(stated, implicit) * mig.compute_instances(base), implicit > stated
        pools[resource] = Pool(units, ceil(listed / replicas), replicas, slices, is_inferred)
        size = Fraction(1, labelled.per_card) if is_plain else Fraction(slices, card_slices)
        filled += Fraction(present, replicas) * size
    return pools, filled
