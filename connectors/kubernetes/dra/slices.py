"""What the ResourceSlices of NVIDIA's driver say of each node's cards."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from common.recent_ids import RecentIds
from connectors.dcgm.vendors.nvidia import card_uuid
from connectors.kubernetes.dra.objects import DRIVER, WHOLE_CARD, DeviceDetails, Slice, mig_resource
from connectors.kubernetes.objects import Observation
from schemas.records.lifecycle import Pool
from schemas.records.scheduling import mig_slices

_ADDRESS_ATTRIBUTES = ("resource.kubernetes.io/pciBusID", "pcieBusID")


class Offer(NamedTuple):
    """A node's cards, as its slices show them now."""

    cards: int
    pools: dict[str, Pool]
    model: str
    since_ms: int  # when the node first had any


class Listed(NamedTuple):
    """What it means to hold one device."""

    resource: str
    card: str  # the UUID that it is measured under, if there is one
    takes: str  # the pool that it uses up a unit of
    unit: str  # the same for devices that use up the same unit


@dataclass
class _OnNode:
    slices: dict[str, Slice] = field(default_factory=dict)  # by UID
    # By pool/device. They outlast their slices, as pods outlast a restart of the driver.
    listed: dict[str, Listed] = field(default_factory=dict)
    offer: Offer | None = None


class Slices:
    def __init__(self) -> None:
        self._nodes: dict[str, _OnNode] = {}
        self._seen = RecentIds()
        self._others: dict[str, dict[str, str]] = {}  # the drivers of other slices, by node and then UID

    def update(self, obj: Slice, observation: Observation) -> int | None:
        """Returns when the change happened, or None if it is not about a node's GPUs."""
        if not obj.spec.node_name:
            return None
        if obj.spec.driver != DRIVER:
            others = self._others.pop(obj.spec.node_name, {}) | {obj.metadata.uid: obj.spec.driver}
            if observation.deleted:
                del others[obj.metadata.uid]
            self._others |= {obj.spec.node_name: others} if others else {}
            return None
        node, time_ms = self._nodes.setdefault(obj.spec.node_name, _OnNode()), observation.seen_ms
        if observation.deleted:
            node.slices.pop(obj.metadata.uid, None)
        else:
            node.slices[obj.metadata.uid] = obj
            if self._seen.add(obj.metadata.uid):
                time_ms = min(obj.created_ms or time_ms, time_ms)
        _take_stock(node, time_ms)
        return time_ms

    def forget(self, name: str, uid: str, time_ms: int) -> None:
        """The node is gone. Its slices must not pass to the next node of its name."""
        old = self._nodes.pop(name, _OnNode())
        others = {
            key: each
            for key, each in old.slices.items()
            if not (each.controller and each.controller.uid == uid)
        }
        if others:
            self._nodes[name] = _OnNode(others)
            _take_stock(self._nodes[name], time_ms)

    def tidy(self, name: str) -> None:
        """There is no such node, so nothing need be remembered once its slices are gone."""
        if not self._nodes[name].slices:
            del self._nodes[name]

    def offer(self, name: str) -> Offer | None:
        return self._nodes[name].offer if name in self._nodes else None

    def other_drivers(self, name: str) -> list[str]:
        return list(self._others.get(name, {}).values())

    def listed(self, name: str, device: str) -> Listed | None:
        return self._nodes[name].listed.get(device) if name in self._nodes else None

    def is_complete(self, name: str) -> bool:
        """Whether each pool has as many slices as it says."""
        pools = [each.spec.pool for each in _current(self._nodes.get(name, _OnNode()))]
        counts = Counter(pool.name for pool in pools)
        return all(counts[pool.name] >= pool.resource_slice_count for pool in pools)


def _current(node: _OnNode) -> list[Slice]:
    newest: dict[str, int] = defaultdict(int)
    for each in node.slices.values():
        newest[each.spec.pool.name] = max(newest[each.spec.pool.name], each.spec.pool.generation)
    return [each for each in node.slices.values() if each.spec.pool.generation == newest[each.spec.pool.name]]


def _take_stock(node: _OnNode, time_ms: int) -> None:
    devices = {
        f"{each.spec.pool.name}/{device.name}": device.details
        for each in _current(node)
        for device in each.spec.devices
    }
    cards = _by_card(dict(sorted(devices.items())))
    units: list[DeviceDetails] = []
    for card, listed in cards.items():
        # An instance whose profile does not say its size is offered to nobody. Its card still counts.
        if not (own := {name: device for name, device in listed.items() if _resource(device)}):
            continue
        offered, are_cut = _units_of(list(own.values()))
        units += offered
        for name, device in own.items():
            resource = _resource(device)
            # A card that is passed through to a virtual machine is out of the exporter's sight.
            uuid = "" if device.text("type") == "vfio" else _uuid(device)
            takes, unit = (resource, name) if are_cut else (_resource(offered[0]), card)
            node.listed[name] = Listed(resource, uuid, takes, unit)

    usable = Counter(_resource(device) for device in units if not device.is_tainted)
    pools = {
        resource: Pool(usable[resource], count, slices=mig_slices(resource))
        for resource, count in sorted(Counter(map(_resource, units)).items())
    }
    # Written as feature discovery writes it.
    model = next(filter(None, (device.text("productName") for device in units)), "").replace(" ", "-")
    if earlier := node.offer:
        node.offer = Offer(len(cards), pools, model or earlier.model, earlier.since_ms)
    else:  # also with no device, as when the driver has failed: it runs only on nodes that have cards
        node.offer = Offer(len(cards), pools, model, time_ms)


def _by_card(devices: dict[str, DeviceDetails]) -> dict[str, dict[str, DeviceDetails]]:
    # The driver makes up a UUID for a card's vfio form, so only its address says which card it is.
    at_address = {
        address: _uuid(device)
        for device in devices.values()
        if device.text("type") != "vfio" and (address := _address(device))
    }
    cards: dict[str, dict[str, DeviceDetails]] = defaultdict(dict)
    for name, device in devices.items():
        twin = at_address.get(_address(device)) if device.text("type") == "vfio" else None
        cards[twin or _uuid(device) or name][name] = device
    return cards


def _units_of(devices: list[DeviceDetails]) -> tuple[list[DeviceDetails], bool]:
    """Those of one card's devices that can all be held at once, and whether they are MIG instances.

    Dynamic MIG lists every way to cut the card. Like a card in several forms, that is one unit: its largest.
    """
    cut = [d for d in devices if d.text("type") == "mig" and d.text("uuid") and not d.consumes_counters]
    if cut:
        return cut, True

    def size(device: DeviceDetails) -> tuple[bool, int, bool]:
        slices = mig_slices(_resource(device))
        return not slices, slices, device.text("type") != "vfio"

    return [max(devices, key=size)], False


def _resource(device: DeviceDetails) -> str:
    return mig_resource(device.text("profile")) if device.text("type") == "mig" else WHOLE_CARD


def _uuid(device: DeviceDetails) -> str:
    uuid = device.text("parentUUID") or device.text("uuid")
    return uuid and card_uuid(uuid)


def _address(device: DeviceDetails) -> str:
    return next(filter(None, map(device.text, _ADDRESS_ATTRIBUTES)), "")
