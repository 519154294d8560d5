"""Asks Prometheus about a long period, a page at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from yarl import URL

from connectors.clock import Backoff
from connectors.dcgm.prometheus_api import PrometheusApi
from connectors.recording.period import Period
from schemas.errors import FallowError
from schemas.settings import DcgmSettings, PrometheusSettings
from schemas.times import MINUTE_MS, ceil_to, format_time

_ENOUGH_POINTS = 500_000  # a hundredth of what Prometheus lets a query load by default
_MOST_FAILURES = 10  # in a row; enough to halve the longest page down to a minute
_TOO_LARGE = 422


class Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []  # seconds since 1970, and the value


class Client:
    def __init__(self, api: PrometheusApi, session: aiohttp.ClientSession, url: str) -> None:
        self.name = str(URL(url).with_user(None))
        self.dcgm_selectors = api.dcgm_selectors
        self.warnings: dict[str, None] = {}
        self._api = api
        self._session = session
        self._has_answered = False

    async def between(self, query: str, start_ms: int, end_ms: int, step: str = "") -> list[Series]:
        """The points after `start_ms` and up to `end_ms`: as stored, or with a step as evaluated."""
        # Versions differ on whether a range includes its start, so ask for more and cut it here.
        seconds = (end_ms - start_ms) // 1000 + 1
        ranged = f"({query})[{seconds}s:{step}]" if step else f"{query}[{seconds}s]"
        answer = await self._api.ask(self._session, ranged, end_ms)
        if answer.status != "success" or answer.data is None:
            raise ValueError(answer.error or "an answer with no data")
        self._has_answered = True
        self.warnings |= dict.fromkeys(answer.warnings)
        found = msgspec.convert(answer.data.result or [], list[Series])
        for series in found:
            series.values = [point for point in series.values if round(point[0] * 1000) > start_ms]
        return [series for series in found if series.values]

    async def pages(
        self,
        read: Callable[[int, int], Awaitable[list[Series]]],
        period: Period,
        page_ms: int,
        longest_ms: int,
    ) -> AsyncIterator[tuple[int, list[Series]]]:
        """Each page with its end. A page that cannot be had is an error, and never a gap."""
        (start_ms, end_ms), backoff, failures = period, Backoff(), 0
        while start_ms < end_ms:
            until_ms = min(start_ms + page_ms, end_ms)
            try:
                found = await read(start_ms, until_ms)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                failures, status = failures + 1, getattr(error, "status", 0)
                # Servers differ in how they refuse a query that is too large, and some just time out.
                may_pass = status == _TOO_LARGE or status >= 429 or isinstance(error, TimeoutError)
                if failures > _MOST_FAILURES or not (may_pass or self._has_answered):
                    what = f"{self.name} from {format_time(start_ms)} on"
                    raise FallowError(f"cannot read {what}: {str(error) or 'timed out'}") from error
                page_ms = ceil_to((until_ms - start_ms) // 2, MINUTE_MS)
                if status != _TOO_LARGE:
                    await backoff.wait()
                continue
            yield until_ms, found
            has_room = sum(len(series.values) for series in found) < _ENOUGH_POINTS
            page_ms = min(longest_ms, ceil_to(page_ms * (5 if has_room else 3) // 4, MINUTE_MS))
            start_ms, failures = until_ms, 0
            backoff.reset()


@asynccontextmanager
async def connect(dcgm: DcgmSettings, settings: PrometheusSettings) -> AsyncIterator[Client]:
    api = PrometheusApi(dcgm, settings)
    async with api.session() as session:
        yield Client(api, session, settings.url)
