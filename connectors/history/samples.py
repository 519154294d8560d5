"""Reads a period's exporter series, as few points of them as leave every finding as it is.

Signals come in three kinds:

- Compute activity and the energy counter are read as stored. When each was read is what says that a card
  was unmeasured or frozen, and a mean by minute would not be weighted by time. So is power, where a card
  has no counter.
- Encoder and decoder use is read as stored too, but only where Prometheus says that it rose above zero.
- Of the others only a minute's peak counts, so Prometheus aggregates them by minute.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import compress, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
import polars as pl

from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, ceil_to
from connectors.dcgm.fields import FAULTS, MIG_SM_HIGHEST
from connectors.dcgm.prometheus import PAGE_MS
from connectors.dcgm.series import Series, identify
from connectors.dcgm.vendors.vendor import Field
from connectors.history.client import Client, Points, each_minute
from connectors.recording.columns import Piece, append
from connectors.recording.period import Period
from schemas.records.columns import Floats, Ints
from schemas.records.samples import SIGNALS, Signal
from schemas.settings.config import Settings

_STORED: tuple[Signal, ...] = ("gpu", "graphics", "sm", "energy_mj")
_VIDEO: tuple[Signal, ...] = ("encoder", "decoder")
_PEAKS: tuple[Signal, ...] = ("tensor", "dram", "memory_mib", "power_watts")
_LONGEST_PAGE_MS = 4 * HOUR_MS
_SERIES_TO_TIME = 20
_BYTES_A_SERIES = 1000  # what its labels weigh here, in bytes of points
_NAME = re.compile(rb'"__name__": ?"([^"]*)",?')
_ONE_TO_A_LINE = bytes.maketrans(b",", b"\n"), b'[]" \t\r\n'


class _Found(NamedTuple):
    series: int  # its index in the page
    field: Field
    points: Points


@dataclass
class _Page:
    period: Period
    interval_ms: int  # between scrapes
    series: dict[Series, int] = field(default_factory=dict)  # with their indexes
    by_labels: dict[bytes, tuple[Series, int]] = field(default_factory=dict)
    stored: list[list[_Found]] = field(default_factory=list)  # by query
    peaks: list[list[_Found]] = field(default_factory=list)
    faults: list[Piece] = field(default_factory=list)

    def __len__(self) -> int:
        points = (len(each.points.values) for found in (*self.stored, *self.peaks) for each in found)
        return sum(points) + _BYTES_A_SERIES * (len(self.series) + len(self.faults))


class _Table(NamedTuple):
    """One row for each point, of one signal."""

    signal: int  # its index
    series: Ints  # likewise
    offsets_ms: Ints  # from the page's start
    values: Floats


class SampleReader:
    """What it has found is for the notes on what the history lacks."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.first_ms: int | None = None
        self.last_ms = 0
        self.signals: set[Signal] = set()
        self.vendors: set[str] = set()
        self.names_pods = False
        self.dropped_values = 0
        self.nameless: set[str] = set()  # metrics with series that name no device
        self._client = client
        self._names: set[str] = set()  # of the metrics that it has met
        self._fields = client.api.fields
        self._gap_ms = settings.max_sample_gap.ms
        self._interval_ms = settings.dcgm.interval.ms

    async def write(self, path: Path, period: Period, advance: Callable[[int], None]) -> None:
        """`period` is in whole minutes. `advance` is told of each number of milliseconds read."""
        loop, saving = asyncio.get_running_loop(), None
        with ThreadPoolExecutor(1) as thread:  # so that Prometheus works on the next page meanwhile
            async for page in self._client.pages(self._ask, period, PAGE_MS, _LONGEST_PAGE_MS):
                if saving:
                    await saving
                saving = loop.run_in_executor(thread, self._save, path, page)
                advance(page.period.end_ms - page.period.start_ms)
            if saving:
                await saving

    async def _ask(self, start_ms: int, end_ms: int) -> _Page:
        client, api, length_ms = self._client, self._client.api, end_ms - start_ms
        await self._meet_metrics(length_ms, end_ms)
        # A zero is needed for as long as it could cut short an earlier value.
        videos = self._names_of(_VIDEO)
        used = await client.each(
            [
                f"max(max_over_time({api.selector(name)}[{length_ms + self._gap_ms}ms])) > 0"
                for name in videos
            ],
            end_ms,
        )
        groups = [self._names_of([signal]) for signal in _STORED]
        groups += [[name] for name, found in zip(videos, used, strict=True) if found]
        page = _Page(Period(start_ms, end_ms), self._interval_ms)
        page.stored = [self._found(page, each) for each in await self._stored(groups, length_ms, end_ms)]
        if not page.series:
            return page

        by_peak = _PEAKS
        if _lacks_counter(page):
            by_peak = tuple(signal for signal in _PEAKS if signal != "power_watts")
            power = await self._stored([self._names_of(["power_watts"])], length_ms, end_ms)
            page.stored += [self._found(page, each) for each in power]
        interval_ms = min(_interval_ms(page) or self._interval_ms, self._gap_ms)
        self._interval_ms = page.interval_ms = interval_ms
        # The window of a minute reaches back for the sample that still stands at its start, and stops
        # short of the one that opens the next minute.
        window = f"[{MINUTE_MS + interval_ms - 2}ms] offset 1ms"
        beyond_ms, names = ceil_to(interval_ms, MINUTE_MS), self._names_of(by_peak)
        queries = [
            each_minute(f"max_over_time({api.selector(name)}{window})", length_ms + beyond_ms)
            for name in names
        ]
        answers = await client.each(queries, end_ms + beyond_ms)
        page.peaks = [self._found(page, each, name) for name, each in zip(names, answers, strict=True)]
        for answer in await self._faults(length_ms, end_ms):
            page.faults += (piece for points in answer for piece in self._fault_pieces(points, page.period))
        return page

    async def _meet_metrics(self, length_ms: int, end_ms: int) -> None:
        """A store has few of the names that Fallow knows, and each would cost a query for every page."""
        api, margin_ms = self._client.api, ceil_to(self._gap_ms, MINUTE_MS)
        unmet = [name for name in api.listed([*self._fields, *FAULTS]) if name not in self._names]
        found = set(unmet)
        if len(selectors := api.selectors(unmet)) < len(unmet):
            query = (
                f"count by (__name__) (last_over_time({selectors[0]}[{length_ms + margin_ms + SECOND_MS}ms]))"
            )
            (answer,) = await self._client.each([query], end_ms + margin_ms)
            found = {series.labels().get("__name__", "") for series in answer}
        self._names.update(unmet if "" in found else found)  # a store may drop the names

    def _names_of(self, signals: Collection[Signal]) -> list[str]:
        return [name for name in self._client.api.names_of(signals) if name in self._names]

    async def _faults(self, length_ms: int, end_ms: int) -> list[list[Points]]:
        """Faults are rare, so a metric is read only if some card's highest or lowest value is one."""
        api, faulty = self._client.api, []
        for name in filter(self._names.__contains__, FAULTS):
            stored = f"{api.selector(name)}[{length_ms + SECOND_MS}ms]"
            queries = [f'count_values("value", {each}_over_time({stored}))' for each in ("max", "min")]
            found = await self._client.each(queries, end_ms)
            if any(FAULTS[name].holds(float(series.labels()["value"])) for each in found for series in each):
                faulty.append([name])
        return await self._stored(faulty, length_ms, end_ms)

    async def _stored(self, groups: list[list[str]], length_ms: int, end_ms: int) -> list[list[Points]]:
        selectors = (each for names in groups if names for each in self._client.api.selectors(names))
        ranges = [f"{each}[{length_ms + SECOND_MS}ms]" for each in selectors]
        return await self._client.each(ranges, end_ms)

    def _found(self, page: _Page, answer: list[Points], name: str = "") -> list[_Found]:
        """`name` is the metric's, if the answer does not say. A card's fields share their other labels."""
        found = []
        for points in answer:
            labels, own_name = bytes(points.metric), name
            if named := _NAME.search(labels):
                labels, own_name = labels[: named.start()] + labels[named.end() :], named[1].decode()
            if labels not in page.by_labels:
                if not (series := self._identify(points.labels(), own_name)):
                    continue
                page.by_labels[labels] = series, page.series.setdefault(series, len(page.series))
            series, index = page.by_labels[labels]
            if series.is_measured_by(own := self._fields[own_name]):
                found.append(_Found(index, own, points))
        return found

    def _identify(self, labels: dict[str, str], name: str) -> Series | None:
        try:
            return identify(labels)
        except ValueError:
            self.nameless.add(name)
            return None

    def _save(self, path: Path, page: _Page) -> None:
        start_ms, end_ms = page.period
        length_ms, stored = end_ms - start_ms, []
        for table in self._tables(page, page.stored):
            within = (table.offsets_ms >= 0) & (table.offsets_ms < length_ms)
            stored.append(
                (table.signal, (table.series * length_ms + table.offsets_ms)[within], table.values[within])
            )
        keys = _union([keys for _, keys, _ in stored])
        if not len(keys):
            return
        values = np.full((len(SIGNALS), len(keys)), np.nan)
        for signal, own_keys, own in stored:
            rows = np.arange(len(keys)) if np.array_equal(keys, own_keys) else keys.searchsorted(own_keys)
            np.fmax.at(values[signal], rows, own)
        owners, offsets_ms = np.divmod(keys, length_ms)
        _spread(self._tables(page, page.peaks), page, owners, offsets_ms, values)

        times_ms, cuts = offsets_ms + start_ms, owners.searchsorted(np.arange(len(page.series) + 1))
        pieces = [
            Piece(series, times_ms[low:high], values[:, low:high])
            for series, (low, high) in zip(page.series, pairwise(cuts.tolist()), strict=True)
            if low < high
        ]
        append(path, [*pieces, *page.faults])
        self.vendors |= {piece.series.vendor for piece in pieces}
        self.names_pods = self.names_pods or any(piece.series.holder for piece in pieces)
        self.first_ms, self.last_ms = self.first_ms or int(times_ms.min()), int(times_ms.max())
        self.signals |= {signal for signal, row in zip(SIGNALS, values, strict=True) if (row >= 0).any()}

    def _fault_pieces(self, points: Points, period: Period) -> Iterator[Piece]:
        """Readings with no values, which are merged with the others of their instants."""
        labels = points.labels()
        fault, series = FAULTS[labels["__name__"]], self._identify(labels, labels["__name__"])
        by_value: dict[str, list[int]] = defaultdict(list)
        for seconds, text in points.decoded():
            if period.start_ms <= (time_ms := round(seconds * 1000)) < period.end_ms:
                by_value[text].append(time_ms)
        for text, times_ms in by_value.items():
            if series and fault.holds(float(text)):
                faulty = series.with_fault(fault, float(text), labels)
                yield Piece(faulty, np.array(times_ms), np.full((len(SIGNALS), len(times_ms)), np.nan))

    def _tables(self, page: _Page, answers: list[list[_Found]]) -> Iterator[_Table]:
        """Without the values that are out of range. It takes each answer out, so that its memory is freed."""
        is_instance = np.array([bool(series.instance) for series in page.series])
        while answers:
            by_field: dict[Field, list[_Found]] = defaultdict(list)
            for each in answers.pop():
                by_field[each.field].append(each)
            for (signal, full_scale, highest), found in by_field.items():
                texts = [bytes(each.points.values) for each in found]
                counts = [max(0, text.count(b"[") - 1) for text in texts]
                series = np.repeat([each.series for each in found], counts)
                seconds, raw = _numbers(list(compress(texts, counts))).reshape(-1, 2).T
                values = raw / full_scale
                most = np.where(is_instance[series], MIG_SM_HIGHEST, highest) if signal == "sm" else highest
                offsets_ms = np.rint(seconds * 1000).astype(np.int64) - page.period.start_ms
                if not (valid := (values >= 0) & (values <= most)).all():
                    # VictoriaMetrics gives a NaN where a series has ended.
                    self.dropped_values += int((~valid & ~np.isnan(values)).sum())
                    series, offsets_ms, values = series[valid], offsets_ms[valid], values[valid]
                yield _Table(SIGNALS.index(signal), series, offsets_ms, values)


def _lacks_counter(page: _Page) -> bool:
    series = list(page.series)
    counted = {
        series[each.series].uuid
        for found in page.stored
        for each in found
        if each.field.signal == "energy_mj"
    }
    return any(each.uuid not in counted for each in series)


def _union(several: list[Ints]) -> Ints:
    """Sorted. Mostly they are all alike and in order, which is many times cheaper to find than to sort."""
    unlike = several[:1] + [each for each in several[1:] if not np.array_equal(each, several[0])]
    keys = np.sort(np.concatenate([np.empty(0, np.int64), *unlike]), kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]


def _numbers(texts: list[bytes]) -> Floats:
    """Of JSON such as [[1.5, "2"], [3, "NaN"]]. A JSON parser would make an object of each."""
    lines = b",".join(texts).translate(*_ONE_TO_A_LINE)
    frame = pl.read_csv(lines, has_header=False, schema={"number": pl.Float64}, raise_if_empty=False)
    return frame.to_series().to_numpy()


def _interval_ms(page: _Page) -> int | None:
    stored = [each.points for found in page.stored for each in found]
    some = stored[:: len(stored) // _SERIES_TO_TIME + 1]
    steps = [later[0] - earlier[0] for series in some for earlier, later in pairwise(series.decoded())]
    return round(median_low(steps) * 1000) if steps else None


def _spread(peaks: Iterable[_Table], page: _Page, owners: Ints, offsets_ms: Ints, values: Floats) -> None:
    """Gives each reading the lowest peak of the minutes in which it stands.

    That is no less than what was read, and no more than any of those minutes saw. So each minute has the
    same peak as if all had been read as stored.
    """
    first, last = offsets_ms // MINUTE_MS, (offsets_ms + page.interval_ms - 2) // MINUTE_MS
    beyond = ceil_to(page.interval_ms, MINUTE_MS) // MINUTE_MS
    minutes = (page.period.end_ms - page.period.start_ms) // MINUTE_MS + beyond
    # Each series has a cell for each minute from its first reading's to its last's, and they lie in a row.
    lowest, highest = np.full(len(page.series), minutes), np.full(len(page.series), -1)
    np.minimum.at(lowest, owners, first)
    np.maximum.at(highest, owners, last)
    ends = np.maximum(highest + 1 - lowest, 0).cumsum()
    origins = ends - highest - 1
    grids: dict[int, Floats] = defaultdict(lambda: np.full(ends[-1], np.nan))
    for signal, series, dates_ms, read in peaks:
        minute = dates_ms // MINUTE_MS - 1  # it is dated at its end
        own = (lowest[series] <= minute) & (minute <= highest[series])
        np.fmax.at(grids[signal], (origins[series] + minute)[own], read[own])
    for later in range(beyond + 1):
        cells = origins[owners] + np.minimum(first + later, last)
        for signal, grid in grids.items():
            np.fmin(values[signal], grid[cells], out=values[signal])
