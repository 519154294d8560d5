"""Records of the samples topic: how hard each GPU worked."""

import struct
from collections.abc import Iterable, Sequence
from itertools import product, repeat
from math import nan
from typing import Annotated, Literal, Self, get_args

import msgspec
from msgspec import Meta, Raw, Struct

from common.interning import intern, intern_fields
from common.times import MINUTE_MS, Instant

FROZEN_AFTER_MS = 3 * MINUTE_MS  # of an energy counter, or else a power reading, that stays the same

# The first seven are ratios, where 1 is fully active.
Signal = Literal[
    "gpu", "graphics", "sm", "encoder", "decoder", "tensor", "dram", "memory_mib", "power_watts", "energy_mj"
]
SIGNALS: tuple[Signal, ...] = get_args(Signal)
ACTIVITY_SIGNALS: tuple[Signal, ...] = ("gpu", "graphics", "sm", "encoder", "decoder")
CARD_SIGNALS: tuple[Signal, ...] = ("power_watts", "energy_mj")  # each part of a card repeats them
Values = dict[Signal, float]
HIGHEST_VALUE = 1e15
ROW = struct.Struct(f"<{len(SIGNALS)}d")  # one device's values, in the order of SIGNALS
Slices = Annotated[int, Meta(ge=0, le=9)]
Watts = Annotated[int, Meta(ge=0, le=100_000)]
Partitions = Annotated[int, Meta(ge=0, le=64)]


def activity_of(values: Values) -> float:
    get = values.get
    return max(
        get("gpu", 0.0), get("graphics", 0.0), get("sm", 0.0), get("encoder", 0.0), get("decoder", 0.0)
    )


def compute_signals(*, is_mig: bool) -> tuple[Signal, ...]:
    """Those whose low values can prove idleness.

    Quiet video engines say nothing about compute, and some exporters print a GPU utilisation
    of 0 for every MIG instance.
    """
    return ("graphics", "sm") if is_mig else ("graphics", "sm", "gpu")


def sees_compute(values: Values, *, is_mig: bool) -> bool:
    return not values.keys().isdisjoint(compute_signals(is_mig=is_mig))


def device_key(uuid: str, instance: str) -> str:
    return f"{uuid}/{instance}" if instance else uuid


def card_of(device: str) -> str:
    return device.partition("/")[0]


class Holder(Struct, frozen=True, order=True, omit_defaults=True, gc=False):
    """A pod or DRA claim that the exporter names as holding a device. Only Kubernetes can confirm it."""

    namespace: str
    pod: str  # empty if it names only a claim
    uid: str = ""
    replica: str = ""  # of a time-sliced device, where the exporter numbers them
    claim: str = ""  # only if it names no pod
    device: str = ""  # its name in its ResourceSlice

    def __post_init__(self) -> None:
        intern_fields(self, "namespace", "pod")


class DeviceLabels(Struct, omit_defaults=True, gc=False):
    """Which card, MIG instance or partition it is, and who holds it."""

    uuid: str  # of the physical card
    instance: str = ""  # the id of a MIG instance or a partition; empty for a whole card
    slices: Slices = 0  # compute slices of that instance, where its profile says; 1 for a partition
    holders: tuple[Holder, ...] = ()
    limit_watts: Watts = 0  # of its card's power, where the model is known
    # Only for one of a card's equal partitions. The card has as many as the highest that any of them gives.
    partitions: Partitions = 0
    faults: tuple[str, ...] = ()  # in words, such as its last Xid error or a failed health check

    def __post_init__(self) -> None:
        self.uuid = intern(self.uuid)

    @property
    def device(self) -> str:
        return device_key(self.uuid, self.instance)


class Reading(Struct, gc=False):
    """One card or part of one at one instant. A signal that was absent or out of range is left out."""

    uuid: str
    values: Values
    instance: str = ""
    slices: int = 0
    holders: tuple[Holder, ...] = ()
    limit_watts: int = 0
    partitions: int = 0
    faults: tuple[str, ...] = ()

    @property
    def device(self) -> str:
        return device_key(self.uuid, self.instance)

    @property
    def is_mig(self) -> bool:
        return bool(self.instance) and not self.partitions

    def merge(self, other: "Reading") -> None:
        """Takes in another row for the same device and instant.

        The higher value wins. On a shared card that is the card's total, and a false zero for one
        sharer cannot hide work. Order and repeats make no difference.
        """
        for signal, value in other.values.items():
            self.values[signal] = max(value, self.values.get(signal, value))
        self.slices = max(self.slices, other.slices)
        self.limit_watts = max(self.limit_watts, other.limit_watts)
        self.holders = tuple(sorted({*self.holders, *other.holders}))
        self.partitions = max(self.partitions, other.partitions)
        self.faults = tuple(sorted({*self.faults, *other.faults}))


def one_for_each_device(readings: list[Reading]) -> list[Reading]:
    """Merges one node's readings of one instant, in place.

    Only a card's first partition has its power and energy. The others are given them too, as MIG instances
    are by their exporter, or nothing would show that they are frozen.
    """
    devices: dict[tuple[str, str], Reading] = {}
    partitioned: dict[str, list[Values]] = {}
    for reading in readings:
        if (first := devices.setdefault((reading.uuid, reading.instance), reading)) is not reading:
            first.merge(reading)
        elif reading.partitions:
            partitioned.setdefault(reading.uuid, []).append(reading.values)
    for partitions, signal in product(partitioned.values(), CARD_SIGNALS):
        if found := [values[signal] for values in partitions if signal in values]:
            for values in partitions:
                values[signal] = max(found)
    return list(devices.values())


_decode_labels = msgspec.json.Decoder(list[DeviceLabels]).decode


def pack_values(rows: Iterable[Values]) -> bytes:
    return b"".join([ROW.pack(*map(row.get, SIGNALS, repeat(nan))) for row in rows])


def unpack_values(packed: bytes) -> list[Values]:
    return [
        {signal: value for signal, value in zip(SIGNALS, row, strict=True) if 0 <= value <= HIGHEST_VALUE}
        for row in ROW.iter_unpack(packed)
    ]


class Scrape(Struct, gc=False):
    """One node's devices at one instant.

    `values` has ten little-endian doubles for each device: gpu, graphics, sm, encoder, decoder, tensor, dram,
    memory_mib, power_watts and energy_mj. One that is NaN, or outside 0 to 1e15, is absent.
    """

    time_ms: Instant
    node: str
    # DeviceLabels, left as JSON. Most scrapes have those of the one before, and need only be compared.
    devices: Raw
    values: bytes

    @classmethod
    def of(cls, time_ms: int, node: str, readings: Sequence[Reading]) -> Self:
        labels = [
            DeviceLabels(r.uuid, r.instance, r.slices, r.holders, r.limit_watts, r.partitions, r.faults)
            for r in readings
        ]
        return cls(time_ms, node, Raw(msgspec.json.encode(labels)), pack_values(r.values for r in readings))

    def labels(self) -> list[DeviceLabels]:
        return _decode_labels(self.devices)

    def readings(self) -> list[Reading]:
        return [
            Reading(
                each.uuid,
                values,
                each.instance,
                each.slices,
                each.holders,
                each.limit_watts,
                each.partitions,
                each.faults,
            )
            for each, values in zip(self.labels(), unpack_values(self.values), strict=True)
        ]
