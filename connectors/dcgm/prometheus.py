"""Reads DCGM samples from Prometheus, Thanos or Mimir.

It asks for a range selector at one instant, which returns the stored samples at their own times.
A range query would repeat a dead exporter's last value for five minutes.
"""

import logging
from collections.abc import Callable

import aiohttp

from connectors.clock import Backoff, now_ms, sleep_until
from connectors.dcgm.answers import parse_answer
from connectors.dcgm.prometheus_api import PrometheusApi, RefusedError
from connectors.dcgm.samples import Locate, Samples
from connectors.writer import Writer
from schemas import metrics, readiness
from schemas.errors import FallowError
from schemas.samples import Scrape
from schemas.settings import DcgmSettings, PrometheusSettings
from schemas.times import MINUTE_MS, SECOND_MS, floor_to, format_time

log = logging.getLogger(__name__)

PAGE_MS = 5 * MINUTE_MS
_MISCONFIGURED = (301, 302, 303, 307, 308, 400, 401, 403, 404, 405)
_QUIET_MS = 2 * MINUTE_MS  # a page may well fall between two of Prometheus's scrapes


class PrometheusReader:
    def __init__(
        self,
        dcgm: DcgmSettings,
        settings: PrometheusSettings,
        locate: Locate,
        writer: Writer,
        tap: Callable[[bytes], None] | None = None,
    ) -> None:
        self._settings = settings
        self._interval_ms = dcgm.interval.ms
        self._locate = locate
        self._writer = writer
        self._api = PrometheusApi(dcgm, settings, tap)
        self._source = self._api.source
        self._empty_ms = 0

    async def run(self) -> None:
        # The writer takes up just after its last watermark, but a sample may lie exactly on it.
        start_ms = await self._writer.resume(self._settled_ms()) - 1
        backoff, page_ms, answered = Backoff(), PAGE_MS, False
        metrics.SCRAPE_FAILURES.expect("prometheus")
        readiness.fail("dcgm", f"no answer yet from {self._source}")
        async with self._api.session() as session:
            while True:
                start_ms = self._skip_too_old(start_ms)
                await sleep_until(
                    floor_to(start_ms, self._interval_ms) + self._interval_ms + self._settings.delay.ms
                )
                end_ms = min(start_ms + page_ms, self._settled_ms())
                metrics.SCRAPES.add("prometheus")
                try:
                    scrapes = await self._page(session, start_ms, end_ms)
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    status = error.status if isinstance(error, RefusedError) else None
                    if status in _MISCONFIGURED and not answered:
                        raise FallowError(
                            f"{self._source} refused the query. Check dcgm.prometheus. {error}"
                        ) from error
                    # Servers differ in how they refuse a query that is too large, and some just time out.
                    page_ms = max(SECOND_MS, (end_ms - start_ms) // 2)
                    # No watermark is written, so the pipeline waits and nothing becomes unmeasured.
                    log.warning(
                        "%s: %s. Samples wait at %s.",
                        self._source,
                        str(error) or "timed out",
                        format_time(start_ms),
                    )
                    metrics.SCRAPE_FAILURES.add("prometheus")
                    readiness.fail("dcgm", f"{self._source}: {str(error) or 'timed out'}")
                    await backoff.wait()
                    continue
                await self._writer.write(scrapes, end_ms)
                start_ms, page_ms, answered = end_ms, min(PAGE_MS, page_ms * 5 // 4), True
                backoff.reset()
                readiness.confirm("dcgm")

    def _settled_ms(self) -> int:
        """Samples older than this have had time to be stored."""
        return floor_to(now_ms() - self._settings.delay.ms, self._interval_ms)

    def _skip_too_old(self, start_ms: int) -> int:
        oldest_ms = self._settled_ms() - max(self._settings.max_backfill.ms, self._interval_ms)
        if start_ms >= oldest_ms - PAGE_MS:
            return start_ms
        log.warning(
            "past max_backfill: %s to %s is unmeasured", format_time(start_ms), format_time(oldest_ms)
        )
        self._writer.declare_gap(oldest_ms)
        return oldest_ms

    async def _page(self, session: aiohttp.ClientSession, start_ms: int, end_ms: int) -> list[Scrape]:
        samples = Samples(self._source, self._writer.reject)
        # Versions differ on whether a range includes its start, so ask for more and cut it here.
        seconds = (end_ms - start_ms) // SECOND_MS + 2
        for selector in self._api.dcgm_selectors:
            answer = await self._api.ask(session, f"{selector}[{seconds}s]", end_ms)
            parse_answer(answer, self._api.fields, samples)
        empty_ms = 0 if samples.rows else self._empty_ms + end_ms - start_ms
        if self._empty_ms < _QUIET_MS <= empty_ms:
            log.warning("%s has no DCGM samples from %s on", self._source, format_time(end_ms - empty_ms))
        self._empty_ms = empty_ms
        return [
            scrape
            for scrape in samples.scrapes(self._locate)
            if self._writer.owns(scrape.node)
            and max(start_ms, self._writer.floor_ms(scrape.node) - 1) <= scrape.time_ms < end_ms
        ]
