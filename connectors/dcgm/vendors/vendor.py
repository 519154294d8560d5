"""What Fallow must know of one vendor's exporter."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from schemas.records.samples import Signal

Labels = Mapping[str, str]  # with names in lower case, and no empty value

MOST_MIB = 16 * 1024 * 1024
MOST_WATTS = 10_000
MOST_MILLIJOULES = 1e14  # three years at a kilowatt


class Field(NamedTuple):
    signal: Signal
    full_scale: float  # the raw value that stands for 1 of the signal's unit
    highest: float  # in the signal's unit; exporters' "blank" sentinels all lie above it


class CardField(Field):
    """It is of the whole card, also on a partition's row, and so says nothing of that partition."""


class Fault(NamedTuple):
    """A metric that tells of something wrong with a card."""

    holds: Callable[[float], bool]
    describe: Callable[[float, Labels], str]


class Device(NamedTuple):
    """As in `DeviceLabels`."""

    uuid: str
    model: str
    instance: str = ""
    slices: int = 0
    partitions: int = 0


class Vendor(NamedTuple):
    name: str
    exporter: str
    fields: dict[str, Field]  # by metric name, the usual spelling of each signal first
    faults: dict[str, Fault]
    device_of: Callable[[Labels], Device | None]  # None if the labels are not this exporter's
    card_labels: tuple[str, ...]  # that tell its devices apart, as they are spelt
    pod_uid_label: str
    pod_words: tuple[str, ...]  # one is in the name of the exporter's pod or container
    limits_watts: dict[str, int]  # the first row whose words are all in a model's name counts
