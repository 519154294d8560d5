"""Works out a node's physical cards, and how its resources map onto them."""

from fractions import Fraction
from math import ceil
from typing import NamedTuple

from connectors import mig
from connectors.kubernetes.objects import NodeObject
from connectors.kubernetes.requests import MAX_UNITS, gpu_units
from connectors.prices import INSTANCE_TYPE_LABELS, aws_instances
from schemas.lifecycle import Node, Pool
from schemas.scheduling import GPU

_COUNT_LABEL = f"{GPU}.count"
# These count physical cards, whatever is done with them.
_CARD_LABELS = ("karpenter.k8s.aws/instance-gpu-count", "eks.amazonaws.com/instance-gpu-count")
_MAKER_LABELS = ("karpenter.k8s.aws/instance-gpu-manufacturer", "eks.amazonaws.com/instance-gpu-manufacturer")
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)


class Inventory(NamedTuple):
    cards: int  # 0 if the node shows no sign of any
    card_slices: int
    pools: dict[str, Pool]
    model: str


def first_label(labels: dict[str, str], keys: tuple[str, ...]) -> str:
    return next((labels[key] for key in keys if labels.get(key)), "")


def discovery_labels(node: NodeObject) -> dict[str, str]:
    """What NVIDIA's feature discovery says of the node, if it counts any devices."""
    labels = node.metadata.labels
    if not _number(labels, _COUNT_LABEL):
        return {}
    return {key: value for key, value in labels.items() if key.startswith("nvidia.com/")}


def inventory(node: NodeObject, earlier: Node | None = None) -> Inventory:
    """`earlier` bridges the minutes in which a driver restarts, or labels and resources disagree."""
    labels = node.metadata.labels
    allocatable, capacity = gpu_units(node.status.allocatable), gpu_units(node.status.capacity)
    product = first_label(labels, _MODEL_LABELS)
    model, _, suffix = product.removesuffix("-SHARED").partition("-MIG-")
    # Under the "single" strategy, nvidia.com/gpu and gpu.count mean instances of this profile.
    single_profile = suffix or labels.get("cloud.google.com/gke-gpu-partition-size", "")
    per_card = mig.instances_per_card(single_profile, model)
    card_slices = mig.card_slices(model)
    discovered = _number(labels, _COUNT_LABEL)
    labelled_cards = ceil(discovered / per_card)
    # Sharing or MIG shows in the resources before it does in the labels, and adds no card.
    settled = earlier and earlier.cards == labelled_cards and any(p.devices for p in earlier.pools.values())
    shared = product.endswith("-SHARED") or labels.get(f"{GPU}.sharing-strategy", "none") != "none"
    machine_cards = _machine_cards(labels, discovered)
    unlabelled_sharing = shared and not _number(labels, f"{GPU}.replicas")
    sure_cards = machine_cards or (labelled_cards if settled or unlabelled_sharing else 0)

    pools = {}
    filled = Fraction(0)  # cards that the advertised devices take up
    for resource in sorted(
        capacity.keys() | allocatable.keys() | ({GPU} if single_profile or shared else set())
    ):
        base = resource.removesuffix(".shared")
        units = allocatable.get(resource, 0)
        # Capacity keeps an unhealthy card, but also the resources of an earlier MIG layout.
        most = max(units, capacity.get(resource, 0)) if base == GPU and _COUNT_LABEL not in labels else units
        slices = mig.profile_slices(single_profile if base == GPU else base)
        replicas = 1
        # Where shared devices are renamed, the plain name is for whole ones. A name out of use stays, as 0.
        if resource != base or not allocatable.get(f"{base}.shared"):
            replicas = _replicas(labels, base, most, 0 if slices else sure_cards) * mig.compute_instances(
                base
            )
        devices = ceil(max(units, capacity.get(resource, 0)) / replicas)
        pools[resource] = Pool(units, devices, replicas, slices)
        filled += Fraction(most, replicas) * (
            Fraction(1, per_card) if base == GPU else Fraction(slices, card_slices)
        )

    # Discovery labels only one model of a node that has several, so what is advertised may be more.
    cards = max(labelled_cards, 0 if settled else ceil(filled), machine_cards)
    if earlier and not discovered:
        cards = max(cards, earlier.cards)
    return Inventory(cards, card_slices, pools, model)


def _machine_cards(labels: dict[str, str], discovered: int) -> int:
    if first_label(labels, _MAKER_LABELS) not in ("", "nvidia"):
        return 0
    instance = aws_instances().get(first_label(labels, INSTANCE_TYPE_LABELS))
    labelled = max(_number(labels, key) for key in _CARD_LABELS)
    # What the node itself reports outranks a table.
    return labelled or (instance.cards if instance and discovered in (0, instance.cards) else 0)


def _replicas(labels: dict[str, str], resource: str, units: int, cards: int) -> int:
    labelled = _number(labels, f"{resource}.replicas") or _number(
        labels, "cloud.google.com/gke-max-shared-clients-per-gpu"
    )
    # More units than the machine has cards can only be sharing, also where the labels miss it.
    return max(labelled, ceil(units / cards) if cards else 0, 1)


def _number(labels: dict[str, str], key: str) -> int:
    text = labels.get(key, "")
    return int(text) if text.isdecimal() and len(text) < len(str(MAX_UNITS)) else 0
