"""What a node's labels say of its cards."""

import re
from math import ceil
from typing import NamedTuple

from connectors import mig
from connectors.clouds.instance_types import known_instance_type
from connectors.kubernetes.requests import MAX_UNITS
from connectors.prices.labels import instance_type
from schemas.records.scheduling import GPU

COUNT_LABEL = f"{GPU}.count"
_PRODUCT_LABEL = f"{GPU}.product"
_AMD_MODEL_LABEL = "amd.com/gpu.product-name"
# These count physical cards, whatever is done with them.
_CARD_LABELS = (
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)
_MAKER_LABELS = (
    "karpenter.k8s.aws/instance-gpu-manufacturer",
    "eks.amazonaws.com/instance-gpu-manufacturer",
    "karpenter.azure.com/sku-gpu-manufacturer",
)
_MEMORY_LABELS = (
    f"{GPU}.memory",
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
)
_MODEL_LABELS = (
    _PRODUCT_LABEL,
    _AMD_MODEL_LABEL,
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
# Each of these says that every card is cut alike, and that the plain resource means the pieces.
_PROFILE_LABELS = ("cloud.google.com/gke-gpu-partition-size", "amd.com/gpu.compute-memory-partition")
_MPS_LABELS = {
    f"{GPU}.sharing-strategy": "mps",
    "nvidia.com/mps.capable": "true",
    "cloud.google.com/gke-gpu-sharing-strategy": "mps",
}


class Labelled(NamedTuple):
    model: str
    is_amd: bool
    # Under the "single" MIG strategy, nvidia.com/gpu and gpu.count mean instances of this profile.
    single_profile: str
    per_card: int  # of those instances, or 1
    is_shared: bool
    devices: int  # cards or those instances, by feature discovery
    machine_cards: int  # by the instance type
    has_cards: bool  # though perhaps nothing says how many

    @property
    def cards(self) -> int:
        return ceil(self.devices / self.per_card)


def read_labels(labels: dict[str, str], fallback_model: str) -> Labelled:
    machine = known_instance_type(instance_type(labels))
    maker = first_label(labels, _MAKER_LABELS) or (machine.vendor if machine else "")
    is_known = maker in ("", "nvidia", "amd")
    named = first_label(labels, _MODEL_LABELS) * is_known
    product = named or fallback_model or (machine.model if machine else "")
    model = product.removesuffix("-SHARED").partition("-MIG-")[0]
    profile = single_profile(labels)
    return Labelled(
        model=model,
        is_amd=maker == "amd" or _AMD_MODEL_LABEL in labels,
        single_profile=profile,
        per_card=mig.instances_per_card(profile, model),
        is_shared=product.endswith("-SHARED") or labels.get(f"{GPU}.sharing-strategy", "none") != "none",
        devices=number(labels, COUNT_LABEL),
        machine_cards=max(machine.cards if machine else 0, *(number(labels, key) for key in _CARD_LABELS))
        * is_known,
        # A count of 0 is taken at its word, but for an invalid MIG layout, which has that count too.
        has_cards=(bool(named) and labels.get(COUNT_LABEL) != "0")
        or profile == "INVALID"
        or labels.get(f"{GPU}.present") == "true",
    )


def single_profile(labels: dict[str, str]) -> str:
    suffix = labels.get(_PRODUCT_LABEL, "").removesuffix("-SHARED").partition("-MIG-")[2]
    return suffix or first_label(labels, _PROFILE_LABELS)


def discovery_labels(labels: dict[str, str]) -> dict[str, str]:
    """What NVIDIA's feature discovery says of the node, if it counts any devices."""
    if not number(labels, COUNT_LABEL):
        return {}
    return {key: value for key, value in labels.items() if key.startswith("nvidia.com/")}


def replicas(labels: dict[str, str], resource: str) -> int:
    """0 if no label says."""
    return number(labels, f"{resource}.replicas") or number(
        labels, "cloud.google.com/gke-max-shared-clients-per-gpu"
    )


def uses_mps(labels: dict[str, str]) -> bool:
    return any(labels.get(key, "").lower() == value for key, value in _MPS_LABELS.items())


def card_memory_mib(labels: dict[str, str], model: str) -> int:
    """Of one card, or 0. Under the "single" MIG strategy the label is of one instance, and will not do."""
    is_of_instance = "-MIG-" in labels.get(_PRODUCT_LABEL, "")
    text = first_label(labels, _MEMORY_LABELS[is_of_instance:])
    if re.fullmatch(r"[0-9]{1,7}", text):
        return int(text)
    return int(named[1]) * 1024 if (named := re.search(r"\b([0-9]{1,4})GB\b", model.upper())) else 0


def first_label(labels: dict[str, str], keys: tuple[str, ...]) -> str:
    return next((labels[key] for key in keys if labels.get(key)), "")


def number(labels: dict[str, str], key: str) -> int:
    text = labels.get(key, "")
    return int(text) if text.isdecimal() and len(text) < len(str(MAX_UNITS)) else 0
