"""Records of the samples topic: how hard each GPU worked."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.times import MINUTE_MS, Instant

FROZEN_AFTER_MS = 3 * MINUTE_MS  # of an energy counter that stays flat

# The first seven are ratios, where 1 is fully active.
Signal = Literal[
    "gpu", "graphics", "sm", "encoder", "decoder", "tensor", "dram", "memory_mib", "power_watts", "energy_mj"
]
ACTIVITY_SIGNALS: tuple[Signal, ...] = ("gpu", "graphics", "sm", "encoder", "decoder")
Values = dict[Signal, Annotated[float, Meta(ge=0, le=1e15)]]
Slices = Annotated[int, Meta(ge=0, le=9)]


def activity_of(values: Values) -> float:
    get = values.get
    return max(
        get("gpu", 0.0), get("graphics", 0.0), get("sm", 0.0), get("encoder", 0.0), get("decoder", 0.0)
    )


def sees_compute(values: Values, *, is_instance: bool) -> bool:
    """Whether low values can prove idleness.

    Quiet video engines say nothing about compute, and some exporters print a GPU utilisation
    of 0 for every MIG instance.
    """
    return "graphics" in values or "sm" in values or ("gpu" in values and not is_instance)


class Holder(Struct, frozen=True, order=True, omit_defaults=True, gc=False):
    """A pod or DRA claim that the exporter names as holding a device. Only Kubernetes can confirm it."""

    namespace: str
    pod: str  # empty if it names only a claim
    uid: str = ""
    replica: str = ""  # of a time-sliced device, where the exporter numbers them
    claim: str = ""  # only if it names no pod
    device: str = ""  # its name in its ResourceSlice


class Reading(Struct, omit_defaults=True, gc=False):
    """One card or MIG instance at one instant. A signal that was absent or out of range is left out."""

    uuid: str
    values: Values
    instance: str = ""  # of MIG; empty for a whole card
    slices: Slices = 0  # compute slices of that instance, where its profile says
    holders: tuple[Holder, ...] = ()

    @property
    def device(self) -> str:
        return f"{self.uuid}/{self.instance}" if self.instance else self.uuid

    def merge(self, other: "Reading") -> None:
        """Takes in another row for the same device and instant.

        The higher value wins. On a shared card that is the card's total, and a false zero for one
        sharer cannot hide work. Order and repeats make no difference.
        """
        for signal, value in other.values.items():
            self.values[signal] = max(value, self.values.get(signal, value))
        self.slices = max(self.slices, other.slices)
        self.holders = tuple(sorted({*self.holders, *other.holders}))


class Scrape(Struct, gc=False):
    """Readings from one node at one instant."""

    time_ms: Instant
    node: str
    readings: list[Reading]
