"""KAI and Run:ai: a reservation pod holds a card for a group of pods, which ask for no GPU themselves."""

import re
from fractions import Fraction

from connectors.dcgm.vendors.nvidia import card_uuid
from connectors.kubernetes.objects import PodObject

LAYER = "KAI or Run:ai"
_GROUP = "runai-gpu-group"
_CARD = "run.ai/reserve_for_gpu_index"  # a UUID, despite its name
_FRACTION, _MEMORY, _CARDS = "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices"
_ALLOCATED = "runai-allocated-gpus"
ANNOTATIONS = (_CARD, _FRACTION, _MEMORY, _ALLOCATED)

_SCHEDULERS = ("kai-scheduler", "runai-scheduler")
_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_NAMES = ("gpu-reservation-", "runai-reservation-gpu-")
_CONTAINERS = ("resource-reservation", "runai-reservation")
# Their pods only make an autoscaler add nodes for fractions.
_STAND_IN_NAMESPACES = ("kai-scale-adjust", "runai-scale-adjust")


def is_placeholder(pod: PodObject) -> bool:
    """It runs no work. Deleting a reservation pod makes the scheduler delete its sharers."""
    metadata = pod.metadata
    if metadata.namespace in _NAMESPACES + _STAND_IN_NAMESPACES or _CARD in metadata.annotations:
        return True
    if _GROUP not in metadata.labels or asks_for_fraction(pod):
        return False
    return metadata.name.startswith(_NAMES) or any(each.name in _CONTAINERS for each in pod.spec.containers)


def reserved_card(pod: PodObject) -> str:
    """A reservation pod writes it once it has started."""
    uuid = pod.metadata.annotations.get(_CARD, "")
    return uuid and card_uuid(uuid)


def asks_for_fraction(pod: PodObject) -> bool:
    annotations = pod.metadata.annotations
    if _FRACTION not in annotations and _MEMORY not in annotations:
        return False
    return pod.spec.scheduler_name in _SCHEDULERS or bool(groups_of(pod))


def groups_of(pod: PodObject) -> list[str]:
    """One for each card that it is on."""
    labels = pod.metadata.labels
    several = {key.partition("/")[2] for key in labels if key.startswith(f"{_GROUP}/")}
    return sorted(several) or ([labels[_GROUP]] if labels.get(_GROUP) else [])


def cards_asked(pod: PodObject) -> int:
    return max(1, min(64, int(_number(pod, _CARDS))))


def share_of(pod: PodObject, memory_mib: int) -> Fraction:
    """Of each of its cards. Where nothing gives it a size, it asks for all of the card."""
    of_memory = _number(pod, _MEMORY) / memory_mib if memory_mib else Fraction(0)
    share = _number(pod, _FRACTION) or of_memory or _number(pod, _ALLOCATED) / cards_asked(pod)
    return min(Fraction(1), share or Fraction(1))


def _number(pod: PodObject, annotation: str) -> Fraction:
    text = pod.metadata.annotations.get(annotation, "").strip()
    return Fraction(text) if re.fullmatch(r"\d{1,9}|\d{0,9}\.\d{1,20}", text, re.ASCII) else Fraction(0)
