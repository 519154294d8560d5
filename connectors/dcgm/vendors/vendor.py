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


class PodNames(NamedTuple):
    """What a pod is called."""

    namespace: str
    names: list[str]  # its own, and its `app` labels'
    containers: list[str]
    labels: Mapping[str, str]


class Advice(NamedTuple):
    """Where `doctor` sends a user to change the exporter's set-up."""

    to_run: str
    to_tolerate: str
    to_add_fields: str
    field_row: Callable[[str, Signal], str]  # what to add for a metric


class Vendor(NamedTuple):
    name: str
    domain: str  # of its resources in Kubernetes
    exporter: str
    port: int
    metric_prefixes: tuple[str, ...]  # of all that its exporter prints, in lower case
    fields: dict[str, Field]  # by metric name, the usual spelling of each signal first
    faults: dict[str, Fault]
    device_of: Callable[[Labels], Device | None]  # None if the labels are not this exporter's
    card_labels: tuple[str, ...]  # that tell its devices apart, as they are spelt
    pod_uid_label: str
    pod_word: str  # is in the name of the exporter's pod or container
    runs_in: Callable[[PodNames], bool]  # whether a pod is to be scraped
    limits_watts: dict[str, int]  # the first row whose words are all in a model's name counts
    advice: Advice

    def metric_of(self, signal: Signal, *, is_partition: bool = False) -> str | None:
        """The usual name, which every version of the exporter takes. None if it has no such signal."""
        fields = (
            each for each in self.fields.items() if not (is_partition and isinstance(each[1], CardField))
        )
        return next((name for name, field in fields if field.signal == signal), None)
