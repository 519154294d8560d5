"""What a pod asks of a node, in the scheduler's terms."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from operator import ge, gt, le, lt
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from common.interning import shared
from schemas.records.gpu_resources import GPU_RESOURCE

GPU = "nvidia.com/gpu"
DRA_PREFIX = "dra."  # DRA has no resource names, so its devices get the device plugin's, after this
HOSTNAME = "kubernetes.io/hostname"
NODE_NAME = ".metadata.name"  # the one field that node affinity can match. No label's key starts so.
# An autoscaler cordons with a taint of its own. Other taints only say which pods may come.
DISRUPTED_TAINTS = ("karpenter.sh/disrupted", "karpenter.sh/disruption")
SCALE_DOWN_TAINT = "ToBeDeletedByClusterAutoscaler"
DRAIN_TAINTS = (*DISRUPTED_TAINTS, SCALE_DOWN_TAINT)
CORDON_TAINTS = ("node.kubernetes.io/unschedulable", *DRAIN_TAINTS)
UNREADY_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
OTHER_SCHEDULER = "the rules of scheduler"  # and its name: a note among what is not modelled
MAX_AMOUNT = 10**15  # a node's requests still add up within 64 bits

# Widest first. The fourth EKS layer, which only some instance types have, is not among them.
LEVEL_PRESETS = {
    "eks": ("topology.k8s.aws/zone-id", *(f"topology.k8s.aws/network-node-layer-{layer}" for layer in "123")),
    "gke": tuple(f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")),
    "nvlink": ("nvidia.com/gpu.clique",),
}

_MIG_SLICES = re.compile(r"mig-.*?([1-9])g\.")
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_COMPARISONS = {"Gt": gt, "Lt": lt, "Gte": ge, "Lte": le}

Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"]  # the last: Karpenter's

# As the scheduler counts: cpu in millicores, and everything else in whole units.
Resources = dict[str, Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]]


@lru_cache(maxsize=1024)  # a cluster has few resources, and every pod names them
def is_gpu(resource: str) -> bool:
    return GPU_RESOURCE.fullmatch(resource) is not None


@lru_cache(maxsize=1024)
def _gpus_among(*resources: str) -> tuple[str, ...]:
    return tuple(sorted(filter(is_gpu, resources)))


def mig_slices(resource: str) -> int:
    """The compute slices of the MIG profile in a resource's name, or 0 if it names none."""
    match = _MIG_SLICES.search(resource)
    return int(match[1]) if match else 0


def _compares(value: str, operator: str, bound: str) -> bool:
    return all(map(_INTEGER.fullmatch, (value, bound))) and _COMPARISONS[operator](int(value), int(bound))


class Requirement(Struct, frozen=True, omit_defaults=True, gc=False):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """`value` is that of the label, or None if there is no such label."""
        match self.operator:
            case "In" | "NotIn":
                return (value in self.values) == (self.operator == "In")
            case "Exists" | "DoesNotExist":
                return (value is not None) == (self.operator == "Exists")
        return value is not None and len(self.values) == 1 and _compares(value, self.operator, self.values[0])


Selector = tuple[Requirement, ...]  # all must hold


def selector_of(labels: Mapping[str, str]) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.accepts(labels.get(requirement.key)) for requirement in selector)


def can_all_hold(requirements: Selector) -> bool:
    """Of requirements on one label: whether some value of it, or none, meets them all."""
    named = {value for each in requirements for value in each.values}
    # Each named number may be ruled out, so one of this many next to a bound is not.
    reach = range(-len(named) - 1, len(named) + 2)
    bounds = [value for each in requirements if each.operator in _COMPARISONS for value in each.values]
    near = (str(int(bound) + step) for bound in filter(_INTEGER.fullmatch, bounds) for step in reach)
    values = [None, "?", *named, *near]  # no label has the second
    return any(all(each.accepts(value) for each in requirements) for value in values)


class Taint(Struct, frozen=True, omit_defaults=True, gc=False):
    """Only those that keep a pod off are recorded, so none has the effect PreferNoSchedule."""

    key: str
    value: str = ""
    effect: str = "NoSchedule"


DISRUPTED_TAINT = Taint(DISRUPTED_TAINTS[0])
TOLERATION_OPERATORS = ("", "Equal", "Exists", "Gt", "Lt")


class Toleration(Struct, frozen=True, omit_defaults=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):
            return _compares(taint.value, self.operator, self.value)
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


def tolerated(taints: tuple[Taint, ...], tolerations: tuple[Toleration, ...]) -> bool:
    return all(any(toleration.tolerates(taint) for toleration in tolerations) for taint in taints)


class Needs(Struct, frozen=True, omit_defaults=True, dict=True):
    """One pod's demands on its node."""

    requests: dict[str, Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]]  # with 1 of `pods`
    selector: Selector = ()
    affinity: tuple[Selector, ...] | None = None  # required node affinity, of which one term must hold
    tolerations: tuple[Toleration, ...] = ()
    unmodelled: tuple[str, ...] = ()  # further constraints, in words. They can only rule nodes out.
    layer: str = ""  # the sharing layer that decides where it fits, which is not modelled at all

    @cached_property  # like pods share their needs
    def gpu_resource(self) -> str | None:
        """Of several, the one with the most units."""
        names = _gpus_among(*self.requests)
        return names[0] if len(names) == 1 else max(names, key=self.requests.__getitem__) if names else None

    @cached_property
    def gpus(self) -> int:
        return self.requests.get(self.gpu_resource or "", 0)

    @cached_property
    def gpus_alone(self) -> "Needs":
        gpus = {resource: amount for resource, amount in self.requests.items() if is_gpu(resource)}
        return shared("needs", replace(self, requests=gpus))


class Slice(Struct, frozen=True):
    """Each run of `size` pods must sit in one domain of `level`."""

    level: str
    size: Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]


class PodSet(Struct, frozen=True, omit_defaults=True):
    """Like pods that start together. A level is a node label."""

    name: str
    count: Annotated[int, Meta(ge=0, lt=2**31)]
    needs: Needs
    required: str = ""
    preferred: str = ""
    slices: tuple[Slice, ...] = ()  # widest first
    group: str = ""


class FabricTest(Struct, frozen=True):
    """One run of nccl-tests."""

    nodes: tuple[str, ...]  # sorted
    collective: str  # such as all_reduce; empty if the output does not say
    ranks: Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
    bus_gb_per_second: float  # the best over the message sizes
    message_bytes: Annotated[int, Meta(ge=0, lt=10**18)]  # at which that was reached
    source: str  # the name of the file
