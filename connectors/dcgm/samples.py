"""Collects parsed values, and groups them into one scrape for each node and instant."""

import dataclasses
from collections.abc import Callable, Iterable
from itertools import repeat

from common.words import counted
from connectors.dcgm.fields import MIG_SM_HIGHEST
from connectors.dcgm.series import Series
from connectors.dcgm.unread import kind_of
from connectors.dcgm.vendors.vendor import Field
from schemas.records.dead_letters import DeadLetter, Reject
from schemas.records.samples import Reading, Scrape, Values, one_for_each_device

# Finds a series' node at an instant.
Locate = Callable[[Series, int], str | None]

_MOST_UNREAD = 1000


@dataclasses.dataclass
class Counts:
    samples: int = 0  # one device's fields at one instant
    unplaced: int = 0  # samples with no known node
    dropped_values: int = 0  # out of range
    unread: set[str] = dataclasses.field(default_factory=set)  # metrics that seem to be an accelerator's


class Samples:
    """Values from one source, keyed by instant and series. The instant is None where none was given."""

    def __init__(self, source: str, reject: Reject, counts: Counts | None = None) -> None:
        self.source = source
        self.reject = reject
        self.counts = counts or Counts()
        self.rows: dict[tuple[int | None, Series], Values] = {}
        self._first_lines: dict[Series, int | None] = {}

    def add(
        self, time_ms: int | None, series: Series, field: Field, raw: float, line: int | None = None
    ) -> None:
        if series.partitions and not series.is_measured_by(field):
            return
        signal, full_scale, highest = field
        value = raw / full_scale
        # Written so that NaN fails too. A bad value is dropped, never clamped.
        if not (
            0 <= value <= highest or (signal == "sm" and series.instance and 0 <= value <= MIG_SM_HIGHEST)
        ):
            self.counts.dropped_values += 1
            return
        values = self.rows.get((time_ms, series))
        if values is None:
            self.rows[time_ms, series] = {signal: value}
            self._first_lines.setdefault(series, line)
        elif value > values.get(signal, -1.0):
            values[signal] = value

    def add_fault(self, time_ms: int | None, series: Series, line: int | None = None) -> None:
        """The series names the fault. It has no values, and is merged with the device's other rows."""
        self.rows.setdefault((time_ms, series), {})
        self._first_lines.setdefault(series, line)

    def pass_over(self, name: str) -> None:
        if kind_of(name) and len(self.counts.unread) < _MOST_UNREAD:
            self.counts.unread.add(name)

    def add_rows(self, series: Iterable[Series], rows: Iterable[Values]) -> None:
        """Takes values with no instant that are already scaled and in range, one row for each new series."""
        self.rows.update(zip(zip(repeat(None), series), rows, strict=True))

    def scrapes(self, locate: Locate, untimed_ms: int | None = None) -> list[Scrape]:
        """Takes out the rows. Those with no instant stay, unless `untimed_ms` gives them one."""
        rows, self.rows = self.rows, {}
        placed = []
        # A free card has no pod to be found by, but it is on the node of the others in its scrape.
        neighbours: dict[tuple[int, str], str] = {}
        for (given_ms, series), values in rows.items():
            if (time_ms := given_ms or untimed_ms) is None:
                self.rows[None, series] = values
                continue
            node = locate(series, time_ms)
            if node and series.hostname not in ("", node, "localhost"):
                neighbours[time_ms, series.hostname] = node
            placed.append((node, time_ms, series, values))

        readings: dict[tuple[int, str], list[Reading]] = {}
        unplaced: dict[Series, int] = {}
        for node, time_ms, series, values in placed:
            if not (node := node or neighbours.get((time_ms, series.hostname))):
                unplaced[series] = unplaced.get(series, 0) + 1
                continue
            readings.setdefault((time_ms, node), []).append(series.reading(values))

        for series, count in unplaced.items():
            self.reject(
                DeadLetter.of(
                    self.source, self._first_lines.get(series), why_unplaced(series, count), series.uuid
                )
            )
        self.counts.unplaced += sum(unplaced.values())
        devices = {place: one_for_each_device(own) for place, own in readings.items()}
        self.counts.samples += sum(map(len, devices.values()))
        return [Scrape.of(time_ms, node, own) for (time_ms, node), own in devices.items()]


def why_unplaced(series: Series, count: int) -> str:
    host = (
        f"its Hostname {series.hostname!r} is no known Node or pod"
        if series.hostname
        else "it has no Hostname"
    )
    holder = series.holder
    pod = f"pod {holder.namespace}/{holder.pod} is not known" if holder and holder.pod else "it names no pod"
    return f"no node for {counted(count, 'sample')} of {series.uuid}: {host}, and {pod}"
