"""The rules by which a node outside Karpenter's pools may be removed, in no autoscaler's own terms."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from common.times import Instant
from schemas.records.lifecycle import Count

PinReason = Literal["do_not_disrupt", "on_completion", "no_controller", "local_storage", "system_pod"]


class NodeGroup(Struct, frozen=True, omit_defaults=True, gc=False):
    """A node's place in a group of like nodes, which shrinks only onto nodes that exist."""

    name: str  # empty if no label says
    wait_ms: Count  # for which a node must be unneeded before it goes
    most_requested_percent: Annotated[int, Meta(ge=0, le=100)]  # of its GPUs, for its pods to be moved
    autoscaler: str = ""  # the one whose mark is on the node. A fixed pool's nodes never have one.
    unneeded_ms: Instant = 0  # since when that autoscaler has found it so


class Pin(Struct, frozen=True, omit_defaults=True, gc=False):
    """Why a pod is not moved off a node of a group."""

    why: PinReason
    until_ms: Instant = 0  # 0 if it does not lapse
    unless_budgeted: bool = False  # a PodDisruptionBudget that covers the pod decides instead


class Removal(Struct, frozen=True, omit_defaults=True):
    """What an autoscaler says of its removal of a node from a group."""

    autoscaler: str
    has_failed: bool = False
    reason: str = ""
