"""Reads a period's exporter series, as few points of them as leave every finding as it is.

Signals come in three kinds:

- Compute activity and the energy counter are read as stored. When each was read is what says that a card
  was unmeasured or frozen, and a mean by minute would not be weighted by time. So is power, where a card
  has no counter.
- Encoder and decoder use is read as stored too, but only where Prometheus says that it rose above zero.
- Of the others only a minute's peak counts, so Prometheus aggregates them by minute.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
import polars as pl

from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, ceil_to
from connectors.dcgm.fields import FAULTS, MIG_SM_HIGHEST
from connectors.dcgm.prometheus import PAGE_MS
from connectors.dcgm.series import Series, identify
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
_ONE_TO_A_LINE = bytes.maketrans(b",", b"\n"), b'[]" \t\r\n'


@dataclass
class _Page:
    period: Period
    interval_ms: int  # between scrapes
    stored: list[Points]
    peaks: list[Points]
    faults: list[Points]

    def __len__(self) -> int:
        return sum(len(series.values) for series in (*self.stored, *self.peaks, *self.faults))


class _Table(NamedTuple):
    """One row for each point."""

    series: Ints  # indexes
    signals: Ints
    offsets_ms: Ints  # from the page's start
    values: Floats


class SampleReader:
    """What it has found is for the notes on what the history lacks."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.first_ms: int | None = None
        self.last_ms = 0
        self.signals: set[Signal] = set()
        self.sampled: set[tuple[Series, int]] = set()  # each series, with some of its samples' times
        self.dropped_values = 0
        self.nameless: set[str] = set()  # metrics with series that name no device
        self._client = client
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
        # A zero is needed for as long as it could cut short an earlier value.
        videos = api.names_of(_VIDEO)
        used = await client.each(
            [
                f"max(max_over_time({api.selector(name)}[{length_ms + self._gap_ms}ms])) > 0"
                for name in videos
            ],
            end_ms,
        )
        groups = [api.names_of([signal]) for signal in _STORED]
        groups += [[name] for name, found in zip(videos, used, strict=True) if found]
        stored = await self._stored(groups, length_ms, end_ms)
        if not stored:
            return _Page(Period(start_ms, end_ms), self._interval_ms, [], [], [])

        by_peak = _PEAKS
        if self._lacks_counter(stored):
            by_peak = tuple(signal for signal in _PEAKS if signal != "power_watts")
            stored += await self._stored([api.names_of(["power_watts"])], length_ms, end_ms)
        self._interval_ms = interval_ms = min(_interval_ms(stored) or self._interval_ms, self._gap_ms)
        # The window of a minute reaches back for the sample that still stands at its start, and stops
        # short of the one that opens the next minute.
        window = f"[{MINUTE_MS + interval_ms - 2}ms] offset 1ms"
        beyond_ms, names = ceil_to(interval_ms, MINUTE_MS), api.names_of(by_peak)
        queries = [
            each_minute(f"max_over_time({api.selector(name)}{window})", length_ms + beyond_ms)
            for name in names
        ]
        peaks = []
        for name, found in zip(names, await client.each(queries, end_ms + beyond_ms), strict=True):
            peaks += [Points(series.metric | {"__name__": name}, series.values) for series in found]
        return _Page(
            Period(start_ms, end_ms), interval_ms, stored, peaks, await self._faults(length_ms, end_ms)
        )

    async def _faults(self, length_ms: int, end_ms: int) -> list[Points]:
        """Faults are rare, so a metric is read only if some card's highest or lowest value is one."""
        api, faulty = self._client.api, []
        for name in api.listed(FAULTS):
            stored = f"{api.selector(name)}[{length_ms + SECOND_MS}ms]"
            queries = [f'count_values("value", {each}_over_time({stored}))' for each in ("max", "min")]
            found = await self._client.each(queries, end_ms)
            if any(FAULTS[name].holds(float(series.metric["value"])) for each in found for series in each):
                faulty.append([name])
        return await self._stored(faulty, length_ms, end_ms)

    async def _stored(self, groups: list[list[str]], length_ms: int, end_ms: int) -> list[Points]:
        selectors = (each for names in groups for each in self._client.api.selectors(names))
        ranges = [f"{each}[{length_ms + SECOND_MS}ms]" for each in selectors]
        return [series for found in await self._client.each(ranges, end_ms) for series in found]

    def _lacks_counter(self, stored: list[Points]) -> bool:
        counted: dict[str, bool] = {}  # by card
        for points in stored:
            signal = self._fields[points.metric["__name__"]].signal
            if series := self._identify(points.metric):
                counted[series.uuid] = counted.get(series.uuid, False) or signal == "energy_mj"
        return not all(counted.values())

    def _identify(self, metric: dict[str, str]) -> Series | None:
        try:
            return _identified(tuple(label for label in metric.items() if label[0] != "__name__"))
        except ValueError:
            self.nameless.add(metric["__name__"])
            return None

    def _save(self, path: Path, page: _Page) -> None:
        (start_ms, end_ms), indexes = page.period, dict[Series, int]()
        stored, peaks = (self._table(found, start_ms, indexes) for found in (page.stored, page.peaks))
        length_ms = end_ms - start_ms
        within = (stored.offsets_ms >= 0) & (stored.offsets_ms < length_ms)
        if not within.any():
            return
        keys, rows = np.unique((stored.series * length_ms + stored.offsets_ms)[within], return_inverse=True)
        owners, offsets_ms = np.divmod(keys, length_ms)
        values = np.full((len(SIGNALS), len(keys)), np.nan)
        np.fmax.at(values.ravel(), stored.signals[within] * len(keys) + rows, stored.values[within])
        _spread(peaks, page, len(indexes), owners, offsets_ms, values)

        times_ms, cuts = offsets_ms + start_ms, owners.searchsorted(np.arange(len(indexes) + 1))
        pieces = [
            Piece(series, times_ms[low:high], values[:, low:high])
            for series, (low, high) in zip(indexes, pairwise(cuts.tolist()), strict=True)
            if low < high
        ]
        append(path, [*pieces, *self._fault_pieces(page)])
        self.sampled |= {(piece.series, int(piece.times_ms[end])) for piece in pieces for end in (0, -1)}
        self.first_ms, self.last_ms = self.first_ms or int(times_ms.min()), int(times_ms.max())
        self.signals |= {signal for signal, row in zip(SIGNALS, values, strict=True) if (row >= 0).any()}

    def _fault_pieces(self, page: _Page) -> Iterator[Piece]:
        """Readings with no values, which are merged with the others of their instants."""
        for points in page.faults:
            fault, series = FAULTS[points.metric["__name__"]], self._identify(points.metric)
            by_value: dict[str, list[int]] = defaultdict(list)
            for seconds, text in points.decoded():
                if page.period.start_ms <= (time_ms := round(seconds * 1000)) < page.period.end_ms:
                    by_value[text].append(time_ms)
            for text, times_ms in by_value.items():
                if series and fault.holds(float(text)):
                    faulty = series.with_fault(fault, float(text), points.metric)
                    yield Piece(faulty, np.array(times_ms), np.full((len(SIGNALS), len(times_ms)), np.nan))

    def _table(self, found: list[Points], start_ms: int, indexes: dict[Series, int]) -> _Table:
        """Without the values that are out of range. Adds to `indexes` the series that are new."""
        texts, facts = [], []
        for points in found:
            series, field = self._identify(points.metric), self._fields[points.metric["__name__"]]
            text = bytes(points.values)
            if series and series.is_measured_by(field) and (count := text.count(b"[") - 1) > 0:
                signal, full_scale, highest = field
                highest = MIG_SM_HIGHEST if signal == "sm" and series.instance else highest
                index = indexes.setdefault(series, len(indexes))
                facts.append((count, index, SIGNALS.index(signal), full_scale, highest))
                texts.append(text)
        counts, owners, signals, scales, highests = np.array(facts).reshape(-1, 5).T
        counts, owners, signals = (each.astype(np.int64) for each in (counts, owners, signals))
        seconds, raw = _numbers(texts).reshape(-1, 2).T
        values = raw / scales.repeat(counts)
        valid = (values >= 0) & (values <= highests.repeat(counts))
        # VictoriaMetrics gives a NaN where a series has ended.
        self.dropped_values += int((~valid & ~np.isnan(values)).sum())
        offsets_ms = np.rint(seconds * 1000).astype(np.int64) - start_ms
        return _Table(
            *(each[valid] for each in (owners.repeat(counts), signals.repeat(counts), offsets_ms, values))
        )


@lru_cache(maxsize=50_000)
def _identified(labels: tuple[tuple[str, str], ...]) -> Series | None:
    return identify(dict(labels))


def _numbers(texts: list[bytes]) -> Floats:
    """Of JSON such as [[1.5, "2"], [3, "NaN"]]. A JSON parser would make an object of each."""
    lines = b",".join(texts).translate(*_ONE_TO_A_LINE)
    frame = pl.read_csv(lines, has_header=False, schema={"number": pl.Float64}, raise_if_empty=False)
    return frame.to_series().to_numpy()


def _interval_ms(stored: list[Points]) -> int | None:
    some = stored[:: len(stored) // _SERIES_TO_TIME + 1]
    steps = [later[0] - earlier[0] for series in some for earlier, later in pairwise(series.decoded())]
    return round(median_low(steps) * 1000) if steps else None


def _spread(peaks: _Table, page: _Page, series: int, owners: Ints, offsets_ms: Ints, values: Floats) -> None:
    """Gives each reading the lowest peak of the minutes in which it stands.

    That is no less than what was read, and no more than any of those minutes saw. So each minute has the
    same peak as if all had been read as stored.
    """
    first, last = offsets_ms // MINUTE_MS, (offsets_ms + page.interval_ms - 2) // MINUTE_MS
    beyond = ceil_to(page.interval_ms, MINUTE_MS) // MINUTE_MS
    minutes = (page.period.end_ms - page.period.start_ms) // MINUTE_MS + beyond
    for signal in map(SIGNALS.index, _PEAKS):
        own, grid = (peaks.signals == signal) & (peaks.offsets_ms > 0), np.full(series * minutes, np.nan)
        cells = peaks.series[own] * minutes + peaks.offsets_ms[own] // MINUTE_MS - 1  # dated at its end
        np.fmax.at(grid, cells, peaks.values[own])
        for later in range(beyond + 1):
            values[signal] = np.fmin(values[signal], grid[owners * minutes + np.minimum(first + later, last)])
