"""Reads series that hardly ever change, by asking Prometheus only for the minutes in which one did."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from functools import partial
from math import isfinite
from typing import NamedTuple

from common.times import HOUR_MS, MINUTE_MS
from connectors.history.client import Client, DecodedSeries
from connectors.recording.period import Period

# Where these narrow the exporter's series, they name the exporter and not the cluster.
OF_A_TARGET = ("job", "instance", "namespace", "service", "pod", "container", "endpoint")
# More than a minute, and the five for which a series stands unless it is marked stale.
LINGERS_MS = 7 * MINUTE_MS
_PAGE_MS = 6 * HOUR_MS
_PATTERN_CHARS = 12_000  # VictoriaMetrics takes a query of 16 KiB

SeriesId = frozenset[tuple[str, str]]


class Point(NamedTuple):
    time_ms: int  # a whole minute
    labels: dict[str, str]
    value: float

    @property
    def series(self) -> SeriesId:
        return frozenset(self.labels.items())


class End(NamedTuple):
    missed: Point
    last_ms: int  # its last sample
    interval_ms: int  # until the scrape that missed it, as far as the last two samples say


class Changes:
    def __init__(self, client: Client, match: dict[str, str], period: Period) -> None:
        self.period = period
        self._client = client
        self._matchers = [
            f"{key}={json.dumps(value, ensure_ascii=False)}"
            for key, value in match.items()
            if key not in OF_A_TARGET
        ]

    async def begun(self, name: str, matcher: str = "", *, may_change: bool = True) -> AsyncIterator[Point]:
        """Each series at the period's start, and wherever one began or took another value."""
        now, start_ms = self._selector(name, matcher), self.period.start_ms
        async for point in self._points(partial(self._client.by_minute, now), start_ms - MINUTE_MS, start_ms):
            yield point
        async for point in self._points(partial(self._news, now, may_change), *self.period):
            yield point

    def missed(self, name: str, matcher: str = "") -> AsyncIterator[Point]:
        """The first minute without a series that had been there."""
        now = self._selector(name, matcher)
        return self._points(partial(self._client.by_minute, f"{now} offset 1m unless {now}"), *self.period)

    async def ends(self, name: str, key: str, missed: Collection[Point]) -> list[End]:
        """When series that were missed were last stored. `key` is a label by which few series are selected.

        PromQL's `timestamp` would say, but costs more than all other queries.
        """
        read = partial(self._ends, name, key, missed)
        return [
            each async for page in self._client.pages(read, self.period, HOUR_MS, HOUR_MS) for each in page
        ]

    def _selector(self, name: str, matcher: str) -> str:
        return f"{name}{{{','.join(filter(None, [matcher, *self._matchers]))}}}"

    async def _news(self, now: str, may_change: bool, start_ms: int, end_ms: int) -> list[DecodedSeries]:
        """Most series never change, and comparing their values is the dear part."""
        old, length_ms = f"{now} offset 1m", end_ms - start_ms + LINGERS_MS
        if may_change:
            (changes,) = await self._client.each([f"max(changes({now}[{length_ms}ms]))"], end_ms)
            if not changes:
                return []
            old = f"{now} == {old}" if changes[0].number() else old
        return await self._client.by_minute(f"{now} unless {old}", start_ms, end_ms)

    async def _ends(
        self, name: str, key: str, missed: Collection[Point], start_ms: int, end_ms: int
    ) -> list[End]:
        points = [point for point in missed if start_ms < point.time_ms <= end_ms]
        names = sorted({point.labels[key].replace(".", r"\.") for point in points})
        at_once = _PATTERN_CHARS // max(map(len, map(json.dumps, names)), default=1) or 1
        patterns = ["|".join(names[at : at + at_once]) for at in range(0, len(names), at_once)]
        moved = f"exported_{key}"
        queries = [
            f"{self._selector(name, f'{label}=~{json.dumps(pattern)}')}[{end_ms - start_ms + LINGERS_MS}ms]"
            for label in {moved if moved in point.labels else key for point in points}
            for pattern in patterns
        ]
        stored = {
            frozenset(_own_labels(series.labels()).items()): series.decoded()
            for found in await self._client.each(queries, end_ms)
            for series in found
        }
        ends = []
        for point in points:
            # VictoriaMetrics gives the mark that a series is stale as a sample.
            times_ms = (round(at * 1000) for at, text in stored.get(point.series, ()) if text != "NaN")
            earlier_ms = [each for each in times_ms if each < point.time_ms][-2:] or [
                point.time_ms - LINGERS_MS
            ]
            interval_ms = min(earlier_ms[-1] - earlier_ms[0], point.time_ms - earlier_ms[-1])
            ends.append(End(point, earlier_ms[-1], interval_ms))
        return ends

    async def _points(
        self, read: Callable[[int, int], Awaitable[list[DecodedSeries]]], start_ms: int, end_ms: int
    ) -> AsyncIterator[Point]:
        async for page in self._client.pages(read, Period(start_ms, end_ms), _PAGE_MS, _PAGE_MS):
            for series in page:
                labels = _own_labels(series.metric)
                for seconds, text in series.values:
                    if isfinite(value := float(text)):
                        yield Point(round(seconds * 1000), labels, value)


def _own_labels(metric: dict[str, str]) -> dict[str, str]:
    """Unless told to honour labels, Prometheus puts its target's in their place and moves them aside."""
    labels = {key: text for key, text in metric.items() if key != "__name__"}
    moved = {
        key.removeprefix("exported_"): text for key, text in labels.items() if key.startswith("exported_")
    }
    return labels | moved
