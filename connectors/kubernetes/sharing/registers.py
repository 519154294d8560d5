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
from connectors.kubernetes import gpu_labels
from connectors.kubernetes.objects import Container, NodeObject, PodObject
from connectors.kubernetes.requests import effective_requests, gpu_units
from schemas.records.scheduling import GPU, is_gpu

_Amount = Annotated[int, Meta(ge=1, le=10**9)]
_Given = dict[str, tuple[int, int]]  # memory and cores, by the card's UUID
# Under MIG, a slot in brackets follows the UUID.
_GIVEN = re.compile(r"(?P<uuid>[^,\[]*)(\[[^,]*)?,[^,]*,(?P<memory>\d{1,9}),(?P<cores>\d{1,9})(,.*)?")


class Card(Struct, frozen=True):
    """Memory and cores may be scaled up for oversubscription, so only shares of them mean anything."""

    id: str
    count: Annotated[int, Meta(ge=1, le=10_000)]  # how many pods may share it
    devmem: _Amount
    devcore: _Amount = 100
    type: str = ""
    health: bool = False  # JSON leaves out what is false


class Layer(NamedTuple):
    name: str
    register: str  # the annotation on a node
    fields: tuple[str, ...]  # the first of each entry in it, unless it is JSON
    allocation: str  # the annotation on a pod
    scheduler: str  # that only its pods have, if there is one
    cards: str  # the resource for how many cards a pod touches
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
        ("id", "count", "devmem", "devcore", "type", "numa", "health"),
        "hami.io/vgpu-devices-allocated",
        "hami-scheduler",
        GPU,
        *("nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"),
    ),
    Layer(
        "Volcano vGPU",
        "volcano.sh/node-vgpu-register",
        ("id", "count", "devmem", "type", "health"),
        "volcano.sh/vgpu-ids-new",
        "",
        "volcano.sh/vgpu-number",
        *("volcano.sh/vgpu-memory", "volcano.sh/vgpu-memory-percentage", "volcano.sh/vgpu-cores"),
    ),
)
RESOURCES = frozenset(resource for layer in LAYERS for resource in layer.resources)


class Register(NamedTuple):
    layer: Layer
    cards: dict[str, Card]  # by UUID

    @property
    def sharers(self) -> int:
        return max(card.count for card in self.cards.values())

    @property
    def healthy_units(self) -> int:
        return self.sharers * sum(card.health for card in self.cards.values())

    @property
    def model(self) -> str:
        """Written as feature discovery writes it. Older releases put a second NVIDIA before the name."""
        name = min(card.type for card in self.cards.values())
        return re.sub(r"^NVIDIA-(?=NVIDIA|Tesla)", "", name).replace(" ", "-")


def register_of(node: NodeObject) -> Register | None:
    units = sum(gpu_units(node.status.capacity).values())
    replicas = gpu_labels.replicas(node.metadata.labels, GPU) or 1
    for layer in LAYERS:
        if cards := _cards(layer, node.metadata.annotations.get(layer.register, "")):
            register = Register(layer, cards)
            # The annotation outlives the layer. NVIDIA's plugin then advertises cards, or their replicas.
            is_nvidias = 0 < units <= len(cards) or units == replicas * len(cards)
            if units == register.sharers * len(cards) or not is_nvidias:
                return register
    return None


def unreadable_registers(node: NodeObject) -> list[str]:
    said = ((layer, node.metadata.annotations.get(layer.register, "")) for layer in LAYERS)
    return [layer.register for layer, text in said if text and _cards(layer, text) is None]


_OWN_RESOURCES = [(layer, {*layer.resources, layer.cards} - {GPU}) for layer in LAYERS]


def layer_of(pod_resources: Callable[[str], bool], scheduler: str) -> Layer | None:
    """The one that a pod's spec asks of. `pod_resources` says whether it names a resource."""
    for layer, own in _OWN_RESOURCES:
        if (scheduler and scheduler == layer.scheduler) or any(map(pod_resources, own)):
            return layer
    return None


def has_allocation(pod: PodObject) -> bool:
    """Memory or cores alone get a pod a card. Volcano then adds no GPU resource to its spec."""
    return bool(_allocation_text(pod)) and not RESOURCES.isdisjoint(effective_requests(pod.spec))


def allocated_shares(pod: PodObject, register: Register | None, memory_mib: int) -> dict[str, Fraction]:
    """By the card's UUID. `memory_mib` stands in for a card that the register lacks."""
    shares = {}
    for uuid, (memory, cores) in _allocation(pod).items():
        card = (register and register.cards.get(uuid)) or Card(uuid, 1, memory_mib or memory or 1)
        shares[uuid] = _share(Fraction(memory, card.devmem), Fraction(cores, card.devcore))
    return shares


def requested_share(pod: PodObject, register: Register) -> Fraction:
    """Of each card, for a pod of which the layer has no record. With no memory named, it has all."""
    memory, percent, cores = (effective_requests(pod.spec).get(name, 0) for name in register.layer.resources)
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
            said = (dict(zip(layer.fields, entry.split(","), strict=False)) for entry in _entries(text))
            rows = [{"health": "true"} | each for each in said]
            cards = msgspec.convert(rows, list[Card], strict=False)
    except (msgspec.DecodeError, RecursionError):
        return None
    return {card_uuid(card.id): card for card in cards}


def _allocation(pod: PodObject) -> _Given:
    """The most that its containers have at any one time. Empty if it cannot be read."""
    if not (text := _allocation_text(pod)):
        return {}
    segments = text.removesuffix(";").split(";")
    inits = pod.spec.init_containers
    # From v2.9, HAMi has a segment for each container, init containers first. Earlier counts are erratic.
    is_aligned = len(segments) == len(inits) + len(pod.spec.containers)
    passing = {place for place, each in enumerate(inits) if is_aligned and _passes_with_gpus(each)}
    given = _given(":".join(each for place, each in enumerate(segments) if place not in passing))
    if pod.status.phase == "Pending" or not given:  # an init container may be at work, on another card
        for place in sorted(passing):
            for uuid, (memory, cores) in _given(segments[place]).items():
                given[uuid] = max(given[uuid][0], memory), max(given[uuid][1], cores)
    is_readable = all(map(_GIVEN.fullmatch, _entries(":".join(segments))))
    return given if is_readable else {}


def _allocation_text(pod: PodObject) -> str:
    return next(filter(None, (pod.metadata.annotations.get(layer.allocation) for layer in LAYERS)), "")


def _passes_with_gpus(init: Container) -> bool:
    asked = init.resources.limits | init.resources.requests if init.resources else {}
    return init.restart_policy != "Always" and any(is_gpu(name) or name in RESOURCES for name in asked)


def _given(text: str) -> _Given:
    """Older releases write an entry with no UUID for a container that has no card."""
    given: _Given = defaultdict(lambda: (0, 0))
    for match in map(_GIVEN.fullmatch, _entries(text)):
        if match and match["uuid"]:
            memory, cores = given[uuid := card_uuid(match["uuid"])]
            given[uuid] = memory + int(match["memory"]), cores + int(match["cores"])
    return given


def _entries(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, text.split(":")))
