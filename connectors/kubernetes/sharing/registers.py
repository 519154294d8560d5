"""Layers that keep their own books in annotations: a node's cards, and what each pod was given of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from connectors.dcgm.vendors.nvidia import card_uuid
from connectors.kubernetes.objects import NodeObject, PodObject
from connectors.kubernetes.requests import effective_requests, gpu_units

_Amount = Annotated[int, Meta(ge=1, le=10**9)]


class Card(Struct, frozen=True):
    """Memory and cores may be scaled up for oversubscription, so only shares of them mean anything."""

    id: str
    count: Annotated[int, Meta(ge=1, le=10_000)]  # how many pods may share it
    devmem: _Amount
    devcore: _Amount = 100
    type: str = ""


class Layer(NamedTuple):
    name: str
    register: str  # the annotation on a node
    fields: tuple[str, ...]  # the first of each entry in it, unless it is JSON
    allocation: str  # the annotation on a pod
    scheduler: str  # that only its pods have, if there is one
    memory: str  # these three are resources, for each card
    memory_percent: str
    cores_percent: str

    @property
    def resources(self) -> tuple[str, ...]:
        return self.memory, self.memory_percent, self.cores_percent


LAYERS = (
    Layer(
        "HAMi",
        "hami.io/node-nvidia-register",
        ("id", "count", "devmem", "devcore", "type"),
        "hami.io/vgpu-devices-allocated",
        "hami-scheduler",
        *("nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"),
    ),
    Layer(
        "Volcano vGPU",
        "volcano.sh/node-vgpu-register",
        ("id", "count", "devmem", "type"),
        "volcano.sh/vgpu-ids-new",
        "",
        *("volcano.sh/vgpu-memory", "volcano.sh/vgpu-memory-percentage", "volcano.sh/vgpu-cores"),
    ),
)


class Register(NamedTuple):
    layer: str
    cards: dict[str, Card]  # by UUID

    @property
    def sharers(self) -> int:
        return max(card.count for card in self.cards.values())

    @property
    def model(self) -> str:
        """Written as feature discovery writes it. Older releases put a second NVIDIA before the name."""
        name = min(card.type for card in self.cards.values())
        return re.sub(r"^NVIDIA-(?=NVIDIA|Tesla)", "", name).replace(" ", "-")


def register_of(node: NodeObject) -> Register | None:
    units = sum(gpu_units(node.status.capacity).values())
    for layer in LAYERS:
        if cards := _cards(layer, node.metadata.annotations.get(layer.register, "")):
            register = Register(layer.name, cards)
            # The annotation outlives the layer. A plain device plugin then advertises one unit for a card.
            if not 0 < units <= len(cards) < register.sharers * len(cards):
                return register
    return None


def unreadable_registers(node: NodeObject) -> list[str]:
    said = ((layer, node.metadata.annotations.get(layer.register, "")) for layer in LAYERS)
    return [layer.register for layer, text in said if text and _cards(layer, text) is None]


def layer_of(pod_resources: Callable[[str], bool], scheduler: str) -> Layer | None:
    """The one that a pod's spec asks of. `pod_resources` says whether it names a resource."""
    for layer in LAYERS:
        if (scheduler and scheduler == layer.scheduler) or any(map(pod_resources, layer.resources)):
            return layer
    return None


def allocated_shares(pod: PodObject, register: Register | None, memory_mib: int) -> dict[str, Fraction]:
    """By the card's UUID. `memory_mib` stands in for a card that the register lacks."""
    shares = {}
    for uuid, (memory, cores) in _allocation(pod).items():
        card = (register and register.cards.get(uuid)) or Card(uuid, 1, memory_mib or memory or 1)
        shares[uuid] = _share(Fraction(memory, card.devmem), Fraction(cores, card.devcore))
    return shares


def requested_share(pod: PodObject, register: Register) -> Fraction:
    """Of each card, for a pod of which the layer has no record. With no memory named, it has all."""
    layer = next(each for each in LAYERS if each.name == register.layer)
    memory, percent, cores = (effective_requests(pod.spec).get(name, 0) for name in layer.resources)
    card = min(register.cards.values(), key=lambda each: each.id)
    of_memory = Fraction(memory, card.devmem) or Fraction(percent, 100) or Fraction(1)
    return _share(of_memory, Fraction(cores, card.devcore))


def _share(of_memory: Fraction, of_cores: Fraction) -> Fraction:
    return min(Fraction(1), max(of_memory, of_cores) or Fraction(1))


@lru_cache(maxsize=4096)
def _cards(layer: Layer, text: str) -> dict[str, Card] | None:
    """None if it cannot be read."""
    try:
        if text.lstrip().startswith("["):
            cards = msgspec.json.decode(text, type=list[Card])
        else:
            rows = [dict(zip(layer.fields, entry.split(","), strict=False)) for entry in _entries(text)]
            cards = msgspec.convert(rows, list[Card], strict=False)
    except (msgspec.DecodeError, RecursionError):
        return None
    return {card_uuid(card.id): card for card in cards}


def _allocation(pod: PodObject) -> dict[str, tuple[int, int]]:
    """Memory and cores by card, added over the containers. Empty if it cannot be read."""
    text = next(filter(None, (pod.metadata.annotations.get(layer.allocation) for layer in LAYERS)), "")
    given: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for segment in _running_segments(pod, text.removesuffix(";").split(";")):
        for entry in _entries(segment):
            if not (match := re.fullmatch(r"([^,\[]+)[^,]*,[^,]*,(\d{1,9}),(\d{1,9})(,.*)?", entry)):
                return {}
            memory, cores = given[uuid := card_uuid(match[1])]
            given[uuid] = memory + int(match[2]), cores + int(match[3])
    return given


def _running_segments(pod: PodObject, segments: list[str]) -> list[str]:
    """From v2.9, HAMi has a segment for each init container too. One that has ended holds nothing more."""
    inits = pod.spec.init_containers
    if len(segments) != len(inits) + len(pod.spec.containers):
        return segments
    lasting = [each.restart_policy == "Always" for each in inits] + [True] * len(pod.spec.containers)
    running = [segment for segment, lasts in zip(segments, lasting, strict=True) if lasts and segment]
    return running or segments


def _entries(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, text.split(":")))
