"""What stays the same about a node's scrapes while its pods come and go: all but the values and the holders.

While that lasts, the node's devices are measured as columns. The spans and the devices are those that
`devices.measure` would give, so a steady exporter is not checkpointed.
"""

from array import array
from operator import attrgetter

from msgspec import Raw

from schemas.records.lifecycle import Rules
from schemas.records.samples import (
    FROZEN_AFTER_MS,
    DeviceLabels,
    Scrape,
    card_of,
    pack_values,
    sees_compute,
    unpack_values,
)
from streams.folds.node.devices import Device, LastScrape, Spans
from streams.folds.node.minute_summary import Levels, Span
from streams.rules.work import filled, pulse_of

_HOLDERS = attrgetter("holders")
_ALL_BUT_HOLDERS = attrgetter(*(each for each in DeviceLabels.__struct_fields__ if each != "holders"))


class SteadyExporter:
    """It lasts until a scrape is missing, or is not like the others."""

    def __init__(self, devices: dict[str, Device], raw_labels: bytes, labels: list[DeviceLabels]) -> None:
        self.labels, self._raw_labels = labels, Raw(raw_labels)
        self.keys = keys = [each.device for each in labels]
        standing = [devices[key].standing[0][1] for key in keys]
        self.last = LastScrape(devices[keys[0]].read_ms, raw_labels, pack_values(standing))
        self._pulsing = [key for key, own in zip(keys, standing, strict=True) if pulse_of(filled(own)) >= 0]
        self.note_pulses(devices)
        # A device whose pulse has gone keeps the last one, which no scrape shows.
        self.has_lost_pulse = any(devices[key].flat_since_ms for key in devices.keys() - self._pulsing)
        cards, self.cards = list(map(card_of, keys)), array("q")
        for number, own in enumerate(labels):
            # How far back the first device of the same card is, and that card's power limit.
            self.cards.extend((number - cards.index(cards[number]), own.limit_watts))

    def expects(self, scrapes: list[Scrape], end_ms: int, rules: Rules) -> bool:
        """Whether these, oldest first, come in time for each device to be measured for the whole minute."""
        gap_ms, last_ms = rules.max_sample_gap_ms, self.last.time_ms
        for scrape in scrapes:
            if not last_ms < scrape.time_ms <= last_ms + gap_ms:
                return False
            last_ms = scrape.time_ms
        is_moving = not self._pulsing or end_ms <= self._moved_ms + FROZEN_AFTER_MS
        return is_moving and end_ms <= last_ms + gap_ms

    def keeps_labels(self, scrapes: list[Scrape]) -> bool:
        for scrape in scrapes:  # noqa: SIM110 (a generator would cost more than the comparisons)
            if scrape.devices != self._raw_labels:
                return False
        return True

    def labels_in(self, scrapes: list[Scrape]) -> list[list[DeviceLabels]] | None:
        """Those that stand, and then each scrape's. None if more than the holders change."""
        labels, raw_labels = [self.labels], self._raw_labels
        for scrape in scrapes:
            if scrape.devices == raw_labels:
                labels.append(labels[-1])
                continue
            labels.append(own := scrape.labels())
            if list(map(_ALL_BUT_HOLDERS, own)) != list(map(_ALL_BUT_HOLDERS, self.labels)):
                return None
            raw_labels = scrape.devices
        return labels

    def spans(self, edges_ms: list[int], labels: list[list[DeviceLabels]], levels: Levels) -> Spans:
        """Of a minute whose scrapes it has yet to note. `edges_ms` are its start, their times, and its end.

        `levels` have a row for each of `labels`, and a column for each device.
        """
        starts_ms, ends_ms, read_ms = edges_ms[:-1], edges_ms[1:], [self.last.time_ms, *edges_ms[1:-1]]
        holders = zip(*[map(_HOLDERS, own) for own in labels], strict=True)
        first = int(starts_ms[0] == ends_ms[0])  # a scrape as the minute begins leaves the last one no time
        rows = sorted(zip(self.keys, *[each.T.tolist() for each in levels], holders, strict=True))
        return {key: list(map(Span, starts_ms, ends_ms, read_ms, *own))[first:] for key, *own in rows}

    def relabel(self, last: Scrape, labels: list[DeviceLabels]) -> None:
        if labels is not self.labels:
            self.labels, self._raw_labels = labels, Raw(raw_labels := bytes(last.devices))
            self.last = LastScrape(self.last.time_ms, raw_labels, self.last.values)

    def note_scrape(self, last: Scrape) -> None:
        """Every pulse is taken to have moved in it, unless `note_pulses` follows."""
        self.last, self._moved_ms = LastScrape(last.time_ms, self.last.labels, last.values), last.time_ms

    def note_pulses(self, devices: dict[str, Device]) -> None:
        self._moved_ms = min((devices[key].flat_since_ms for key in self._pulsing), default=0)

    def devices(self, pulses: list[float]) -> dict[str, Device]:
        """As `last.devices`, with what is known already."""
        time_ms, rows = self.last.time_ms, unpack_values(self.last.values)
        return {
            key: Device.after(time_ms, labels.instance, labels, values, pulse)
            for key, labels, values, pulse in zip(self.keys, self.labels, rows, pulses, strict=True)
        }


def steady_exporter_of(devices: dict[str, Device], like: Scrape) -> SteadyExporter | None:
    """If all that stands for the devices is one scrape `like` this one."""
    labels = like.labels()
    if not labels or sorted(keys := [each.device for each in labels]) != sorted(devices):
        return None
    read_ms = devices[keys[0]].read_ms
    for key, own in zip(keys, labels, strict=True):
        if len((device := devices[key]).standing) != 1:
            return None
        values = device.standing[0][1]
        if not (
            device.read_ms == read_ms
            and device.has_labels(own)
            and sees_compute(values, is_mig=device.is_mig)
            and device.has_pulse_of(values)
        ):
            return None
    return SteadyExporter(devices, bytes(like.devices), labels)
