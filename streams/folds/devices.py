"""Turns a node's readings into spans: the stretches of time in which a device was measured.

Each signal stands until its next value, for at most the sample gap. Time with no span is
unmeasured: nothing was read, the card is frozen, or what was read says nothing about work.
"""

from msgspec import Raw, Struct, field

from schemas.lifecycle import Rules
from schemas.samples import FROZEN_AFTER_MS, Holder, Reading, Scrape, Values, activity_of, sees_compute
from schemas.times import HOUR_MS, MINUTE_MS
from streams.folds.gist import Gist, gist_of

FORGET_AFTER_MS = HOUR_MS


class Span(Struct, gc=False):
    start_ms: int
    end_ms: int
    activity: float  # the highest activity signal, where 1 is fully active
    values: Values
    holders: tuple[Holder, ...]
    read_ms: int  # when the exporter named those holders


def gist_of_spans(spans: list[Span]) -> Gist:
    return gist_of([(span.values, span.end_ms - span.start_ms) for span in spans])


class Device(Struct, array_like=True):
    """A card or a MIG instance, and the values that still stand for it."""

    is_instance: bool
    slices: int = 0
    holders: tuple[Holder, ...] = ()
    read_ms: int = 0
    standing: list[tuple[int, Values]] = field(default_factory=list)  # (when read, values), oldest first
    energy_mj: float | None = None
    flat_since_ms: int = 0
    flat_seen_ms: int | None = None  # when the counter was last read again with no change

    def take(self, time_ms: int, reading: Reading) -> None:
        signals = reading.values.keys()
        self.standing = [older for older in self.standing if not older[1].keys() <= signals]
        self.standing.append((time_ms, reading.values))
        self.slices, self.holders, self.read_ms = reading.slices, reading.holders, time_ms
        self.count(time_ms, reading.values.get("energy_mj"))

    def count(self, time_ms: int, energy_mj: float | None) -> None:
        """A powered card always draws energy. A flat counter means the exporter repeats an old reading."""
        if energy_mj is None:
            # A counter that is no longer exported must not keep the card frozen for good.
            if self.flat_seen_ms is not None and time_ms > self.flat_seen_ms + FORGET_AFTER_MS:
                self.energy_mj = self.flat_seen_ms = None
        elif energy_mj == self.energy_mj:
            self.flat_seen_ms = time_ms
        else:
            self.energy_mj, self.flat_since_ms, self.flat_seen_ms = energy_mj, time_ms, None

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
            activity = activity_of(values)
            if activity >= rules.threshold or sees_compute(values, is_instance=self.is_instance):
                spans.append(Span(start_ms, until_ms, activity, values, self.holders, self.read_ms))
            start_ms = until_ms
        return spans


class LastScrape(Struct, array_like=True, gc=False):
    """Stands for a node's devices while they are as this scrape alone would leave them."""

    time_ms: int
    labels: bytes
    values: bytes

    def devices(self) -> dict[str, Device]:
        devices = {}
        for reading in Scrape(self.time_ms, "", Raw(self.labels), self.values).readings():
            devices[reading.device] = device = Device(is_instance=bool(reading.instance))
            device.take(self.time_ms, reading)
        return devices


def measure(
    devices: dict[str, Device], scrapes: list[Scrape], start_ms: int, rules: Rules
) -> dict[str, list[Span]]:
    """Takes in one minute's scrapes. Returns the spans of each device that has any."""
    arrived = _by_device(scrapes)
    spans = {}
    for key in sorted(devices.keys() | arrived.keys()):
        readings = arrived.get(key, {})
        if key not in devices:
            devices[key] = Device(is_instance=any(reading.instance for reading in readings.values()))
        device, cursor_ms, found = devices[key], start_ms, []
        for time_ms in sorted(readings):
            found += device.spans(cursor_ms, time_ms, rules)
            device.take(time_ms, readings[time_ms])
            cursor_ms = time_ms
        found += device.spans(cursor_ms, start_ms + MINUTE_MS, rules)
        if found:
            spans[key] = found
        elif device.read_ms + FORGET_AFTER_MS < start_ms:
            del devices[key]
    return spans


def _by_device(scrapes: list[Scrape]) -> dict[str, dict[int, Reading]]:
    arrived: dict[str, dict[int, Reading]] = {}
    for scrape in scrapes:
        for reading in scrape.readings():
            first = arrived.setdefault(reading.device, {}).setdefault(scrape.time_ms, reading)
            if first is not reading:
                first.merge(reading)
    return arrived
