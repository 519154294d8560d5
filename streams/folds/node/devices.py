"""Turns a node's readings into spans: the stretches of time in which a device was measured.

Each signal stands until its next value, for at most the sample gap. Time with no span is
unmeasured: nothing was read, the card is frozen, or what was read contradicts itself or says nothing
about work.
"""

from typing import Self

from msgspec import Raw, Struct, field

from common.times import HOUR_MS, MINUTE_MS
from schemas.records.columns import Labels
from schemas.records.lifecycle import Rules
from schemas.records.samples import (
    FROZEN_AFTER_MS,
    DeviceLabels,
    Holder,
    Reading,
    Scrape,
    Values,
    one_for_each_device,
    sees_compute,
    unpack_values,
)
from streams.folds.node.minute_summary import Span, summarise
from streams.rules.work import contradicted, filled, has_moved, pulse_of

FORGET_AFTER_MS = HOUR_MS

Spans = dict[str, list[Span]]  # of each device that has any, in the order of their keys


class Device(Struct, array_like=True):
    """A card, a MIG instance or a partition, and the values that still stand for it."""

    is_instance: bool
    slices: int = 0
    holders: tuple[Holder, ...] = ()
    read_ms: int = 0
    standing: list[tuple[int, Values]] = field(default_factory=list)  # (when read, values), oldest first
    pulse: float | None = None
    flat_since_ms: int = 0
    flat_seen_ms: int | None = None  # when the pulse was last read again with no change
    limit_watts: int = 0
    partitions: int = 0
    faults: tuple[str, ...] = ()

    @classmethod
    def after(
        cls, time_ms: int, instance: str, labels: DeviceLabels | Labels, values: Values, pulse: float
    ) -> Self:
        """As this reading alone would leave it, whose `pulse` is known already."""
        return cls(
            bool(instance),
            _mig_slices(labels),
            labels.holders,
            time_ms,
            [(time_ms, values)],
            pulse if pulse >= 0 else None,
            time_ms if pulse >= 0 else 0,
            None,
            labels.limit_watts,
            labels.partitions,
            labels.faults,
        )

    @property
    def is_mig(self) -> bool:
        return self.is_instance and not self.partitions

    def take(self, time_ms: int, reading: Reading) -> None:
        signals = reading.values.keys()
        self.standing = [older for older in self.standing if not older[1].keys() <= signals]
        self.standing.append((time_ms, reading.values))
        self.slices, self.holders, self.read_ms = _mig_slices(reading), reading.holders, time_ms
        self.limit_watts, self.partitions, self.faults = (
            reading.limit_watts,
            reading.partitions,
            reading.faults,
        )
        self._take_pulse(time_ms, reading.values)

    def has_labels(self, labels: DeviceLabels) -> bool:
        own = self.is_instance, self.slices, self.holders, self.limit_watts, self.partitions, self.faults
        kind = bool(labels.instance), _mig_slices(labels)
        return own == (*kind, labels.holders, labels.limit_watts, labels.partitions, labels.faults)

    def has_pulse_of(self, values: Values) -> bool:
        """Whether these, its last values, say all there is to know of when it may be frozen."""
        return self.has_pulse(pulse_of(filled(values)))

    def has_pulse(self, pulse: float) -> bool:
        return self.pulse == pulse if pulse >= 0 else self.flat_seen_ms is None

    def _take_pulse(self, time_ms: int, values: Values) -> None:
        """A flat pulse means that the exporter repeats an old reading."""
        pulse = pulse_of(signals := filled(values))
        # Fields may come in separate readings. Power does not stand in for a counter that still stands.
        if pulse < 0 or ("energy_mj" not in values and any("energy_mj" in each for _, each in self.standing)):
            # A pulse that is no longer exported must not keep the card frozen for good.
            if self.flat_seen_ms is not None and time_ms > self.flat_seen_ms + FORGET_AFTER_MS:
                self.pulse = self.flat_seen_ms = None
        elif has_moved(self.pulse, pulse, signals):
            self.pulse, self.flat_since_ms, self.flat_seen_ms = pulse, time_ms, None
        else:
            self.flat_seen_ms = time_ms

    def spans(self, start_ms: int, end_ms: int, rules: Rules) -> list[Span]:
        """What the standing values say about a stretch with no new reading in it."""
        spans = []
        if self.flat_seen_ms is not None:
            end_ms = min(end_ms, self.flat_since_ms + FROZEN_AFTER_MS)
        while start_ms < end_ms and self.standing:
            oldest_ms, values = self.standing[0]
            until_ms = min(end_ms, oldest_ms + rules.max_sample_gap_ms)
            if until_ms <= start_ms:
                del self.standing[0]
                continue
            for _, newer in self.standing[1:]:
                values = values | newer
            span = Span.of(start_ms, until_ms, self.read_ms, values, self.holders)
            if span.activity >= rules.threshold or sees_compute(values, is_mig=self.is_mig):
                spans.append(span)
            start_ms = until_ms
        return spans


def _mig_slices(labels: DeviceLabels | Labels | Reading) -> int:
    return 0 if labels.partitions else labels.slices


class LastScrape(Struct, array_like=True, gc=False):
    """Stands for a node's devices while they are as this scrape alone would leave them."""

    time_ms: int
    labels: bytes
    values: bytes

    def devices(self) -> dict[str, Device]:
        scrape = Scrape(self.time_ms, "", Raw(self.labels), self.values)
        return {
            labels.device: Device.after(
                self.time_ms, labels.instance, labels, values, pulse_of(filled(values))
            )
            for labels, values in zip(scrape.labels(), unpack_values(self.values), strict=True)
        }


class Measured(Struct):
    """Stands for a node's scrapes of one minute, which its devices have taken in already."""

    node: str
    spans: Spans


def measure(devices: dict[str, Device], scrapes: list[Scrape], start_ms: int, rules: Rules) -> Spans:
    """Takes in one minute's scrapes."""
    arrived = _by_device(scrapes)
    spans = {}
    for key in sorted(devices.keys() | arrived.keys()):
        readings = arrived.get(key, {})
        if key not in devices:
            devices[key] = Device(is_instance=any(reading.instance for reading in readings.values()))
        device, cursor_ms, measured = devices[key], start_ms, []
        for time_ms in sorted(readings):
            measured += device.spans(cursor_ms, time_ms, rules)
            device.take(time_ms, readings[time_ms])
            cursor_ms = time_ms
        measured += device.spans(cursor_ms, start_ms + MINUTE_MS, rules)
        if measured:
            spans[key] = measured
        elif device.read_ms + FORGET_AFTER_MS < start_ms:
            del devices[key]
    peaks = {key: summarise(own).peaks(devices[key].limit_watts) for key, own in spans.items()}
    for key in contradicted(peaks, rules.threshold):
        del spans[key]
    return spans


def still_shown(devices: dict[str, Device], start_ms: int, rules: Rules) -> dict[str, Device]:
    """Those whose last reading stands in the minute from `start_ms`, whatever it says."""
    return {key: each for key, each in devices.items() if each.read_ms + rules.max_sample_gap_ms > start_ms}


def faults_of(devices: dict[str, Device]) -> dict[str, str]:
    return dict(sorted([(key, "; ".join(each.faults)) for key, each in devices.items() if each.faults]))


def _by_device(scrapes: list[Scrape]) -> dict[str, dict[int, Reading]]:
    instants: dict[int, list[Reading]] = {}
    for scrape in scrapes:
        instants.setdefault(scrape.time_ms, []).extend(scrape.readings())
    arrived: dict[str, dict[int, Reading]] = {}
    for time_ms, readings in instants.items():
        for reading in one_for_each_device(readings):
            arrived.setdefault(reading.device, {})[time_ms] = reading
    return arrived
