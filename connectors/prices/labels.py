"""What the clouds' node labels say about a machine."""

import re
from collections.abc import Iterable, Mapping

from schemas.records.prices import Purchase
from schemas.records.scheduling import GPU, HOSTNAME

INSTANCE_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
REGION_LABELS = ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region")
NODE_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
)
# What a rate card may call a column, and the labels that it then stands for.
TRAITS = {
    "node": (HOSTNAME,),
    "instance type": (*INSTANCE_TYPE_LABELS, "instance-type"),
    "node pool": (*NODE_POOL_LABELS, "pool", "nodepool", "node-pool"),
    "region": REGION_LABELS,
    "zone": ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
    "gpu model": (
        f"{GPU}.product",
        "karpenter.k8s.aws/instance-gpu-name",
        "eks.amazonaws.com/instance-gpu-name",
        "cloud.google.com/gke-accelerator",
        "gpu-model",
        "gpu-type",
        "accelerator",
    ),
}
_CAPACITY_TYPE_LABELS = (
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "kubernetes.azure.com/scalesetpriority",
    "kubernetes.azure.com/priority",
)
_GKE_SPOT_LABELS = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")
_GKE_PROVISIONING_LABEL = "cloud.google.com/gke-provisioning"
_PURCHASES: dict[str, Purchase] = {"spot": "spot", "reserved": "committed", "capacity-block": "committed"}
_TRAIT_OF = {key: trait for trait, keys in TRAITS.items() for key in keys}
# A MIG profile is one word, or the 40gb of 3g.40gb would pass for the card's memory.
_MODEL_WORD = re.compile(r"\d+g\.\d+gb|[^\W_]+")
_BEFORE_UNIT = re.compile(r"(?<=\d)[ _-](?=gb\b)")

Facts = frozenset[tuple[str, str]]


def capacity_type(labels: Mapping[str, str]) -> str:
    """In Karpenter's spelling. Empty if no label says."""
    folded = {key.lower(): value.lower() for key, value in labels.items()}
    is_gke_spot = any(folded.get(key) == "true" for key in _GKE_SPOT_LABELS)
    if is_gke_spot or folded.get(_GKE_PROVISIONING_LABEL) in ("spot", "preemptible"):
        return "spot"
    return _first(folded, map(str.lower, _CAPACITY_TYPE_LABELS)).replace("_", "-")


def purchase_of(labels: Mapping[str, str]) -> Purchase:
    return _PURCHASES.get(capacity_type(labels), "on-demand")


def instance_type(labels: Mapping[str, str]) -> str:
    return _first(labels, INSTANCE_TYPE_LABELS)


def loose_facts(labels: Mapping[str, str]) -> Facts:
    """Labels as a rate card compares them: in any letter case, and a GPU model word by word."""
    facts: set[tuple[str, str]] = set()
    for key, value in labels.items():
        key, value = key.lower(), value.lower()
        if key == "gpu model":
            words = _MODEL_WORD.findall(_BEFORE_UNIT.sub("", value))
            facts |= {(key, word) for word in words if word != "nvidia"} or {(key, value)}
        else:
            facts.add((key, value))
    return frozenset(facts)


def node_facts(labels: Mapping[str, str]) -> Facts:
    """A node's loose facts, each also under the name of its trait."""
    traits = (loose_facts({_TRAIT_OF[key]: value}) for key, value in labels.items() if key in _TRAIT_OF)
    return loose_facts(labels).union(*traits)


def _first(labels: Mapping[str, str], keys: Iterable[str]) -> str:
    return next(filter(None, map(labels.get, keys)), "")
