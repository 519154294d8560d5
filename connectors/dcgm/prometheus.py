"""Reads GPU samples from Prometheus, Thanos or Mimir.

It asks for a range selector at one instant, which returns the stored samples at their own times.
A range query would repeat a dead exporter's last value for five minutes.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import get_args

import aiohttp

from common import liveness, metrics, readiness
from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, floor_to, format_time
from connectors.bus.writer import Writer
from connectors.clock import Backoff, now_ms, sleep_until
from connectors.dcgm import limits
from connectors.dcgm.answers import UnreadAnswer, parse_answer
from connectors.dcgm.limits import Cause, ScrapeError
from connectors.dcgm.prometheus_api import Bounds, PrometheusApi, RefusedError
from connectors.dcgm.samples import Locate, Samples
from connectors.dcgm.unread import UnreadLog
from schemas.records.dead_letters import DeadLetter
from schemas.records.samples import Scrape
from schemas.settings.config import DcgmSettings, PrometheusSettings

log = logging.getLogger(__name__)

PAGE_MS = 5 * MINUTE_MS
_MISCONFIGURED = (301, 302, 303, 307, 308, 400, 401, 403, 404, 405)
_QUIET_MS = 2 * MINUTE_MS  # a page may well fall between two of Prometheus's scrapes
_DEAD_LETTERS_PER_PAGE = 100
_CROWDED_MS = 10 * MINUTE_MS  # that a target with too many series is left out, before it is tried again
_MOST_CROWDED = 100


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
        bounds = Bounds(limits.LONGEST_QUERY_SECONDS, limits.MAX_ANSWER_BYTES, limits.MAX_ANSWER_SERIES)
        self._api = PrometheusApi(dcgm, settings, tap, bounds)
        self._source = self._api.source
        self._empty_ms = 0
        self._unread, self._looked_ms = UnreadLog(), 0
        self._was_too_large = False
        self._crowded_until_ms: dict[str, int] = {}  # by `instance`
        self._troubles: set[tuple[str, Cause]] = set()  # of nodes, in the last page that had samples

    async def run(self) -> None:
        # The writer takes up just after its last watermark, but a sample may lie exactly on it.
        start_ms = await self._writer.resume(self._settled_ms()) - 1
        backoff, page_ms, answered = Backoff(), PAGE_MS, False
        for cause in get_args(Cause):
            metrics.SCRAPE_FAILURES.expect("prometheus", cause)
        readiness.fail("dcgm", f"no answer yet from {self._source}")
        async with self._api.session() as session:
            while True:
                liveness.beat()
                start_ms = self._skip_too_old(start_ms)
                await sleep_until(
                    floor_to(start_ms, self._interval_ms) + self._interval_ms + self._settings.delay.ms
                )
                end_ms = min(start_ms + page_ms, self._settled_ms())
                metrics.SCRAPES.add("prometheus")
                try:
                    scrapes = await self._page(session, start_ms, end_ms)
                except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
                    status = error.status if isinstance(error, RefusedError) else None
                    if status in _MISCONFIGURED and not answered:
                        raise FallowError(
                            f"{self._source} refused the query. Check dcgm.prometheus. {error}"
                        ) from error
                    # Servers differ in how they refuse a query that is too large, and some just time out.
                    page_ms = max(SECOND_MS, (end_ms - start_ms) // 2)
                    # No watermark is written, so the pipeline waits and nothing becomes unmeasured.
                    self._report(error, start_ms)
                    answered |= self._was_too_large
                    await backoff.wait()
                    continue
                await self._writer.write(scrapes, end_ms)
                start_ms, answered = end_ms, True
                if self._api.answer_bytes < limits.MAX_ANSWER_BYTES * 3 // 4:
                    page_ms = min(PAGE_MS, page_ms * 5 // 4)
                backoff.reset()
                readiness.confirm("dcgm")
                await self._look_for_unread(session)

    async def _look_for_unread(self, session: aiohttp.ClientSession) -> None:
        if (time_ms := now_ms()) >= self._looked_ms + HOUR_MS:
            self._looked_ms = time_ms
            self._unread.tell(self._source, await self._api.unread(session, time_ms))

    def _report(self, error: Exception, waiting_ms: int) -> None:
        cause = _cause_of(error)
        reason = f"{self._source}: {str(error)[:500] or 'timed out'}"
        log.warning("%s (%s). Samples wait at %s.", reason, cause, format_time(waiting_ms))
        metrics.SCRAPE_FAILURES.add("prometheus", cause)
        readiness.fail("dcgm", reason)
        self._was_too_large = cause in ("size", "series")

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
        letters: list[DeadLetter] = []

        def reject(letter: DeadLetter) -> None:
            if len(letters) < _DEAD_LETTERS_PER_PAGE:
                letters.append(letter)

        samples = Samples(self._source, reject)
        crowded = await self._crowded(session, end_ms)
        # Versions differ on whether a range includes its start, so ask for more and cut it here.
        seconds = (end_ms - start_ms) // SECOND_MS + 2
        for selector in self._api.dcgm_selectors:
            query = f"{self._api.without(selector, crowded)}[{seconds}s]"
            for part in (await self._api.ask_as(UnreadAnswer, session, query, end_ms)).parts():
                parse_answer(part, self._api.fields, samples)
                await asyncio.sleep(0)  # a page may take seconds, and other roles share the event loop
            liveness.beat()
        empty_ms = 0 if samples.rows else self._empty_ms + end_ms - start_ms
        if self._empty_ms < _QUIET_MS <= empty_ms:
            log.warning("%s has no GPU samples from %s on", self._source, format_time(end_ms - empty_ms))
        self._empty_ms = empty_ms
        scrapes = [scrape for scrape in samples.scrapes(self._locate) if self._writer.owns(scrape.node)]
        for letter in letters:
            self._writer.reject(letter)
        return [
            scrape
            for scrape in self._usable(scrapes, end_ms)
            if max(start_ms, self._writer.floor_ms(scrape.node) - 1) <= scrape.time_ms < end_ms
        ]

    async def _crowded(self, session: aiohttp.ClientSession, time_ms: int) -> list[str]:
        """Targets to leave out. One alone can make even the shortest page too large, and stop all others."""
        # Only once, so that a store that refuses the count is still asked for the shorter page.
        selectors = self._api.dcgm_selectors if self._was_too_large else []
        self._was_too_large = False
        for selector in selectors:
            query = f"topk({_MOST_CROWDED}, count by (instance) ({selector}) > {limits.MAX_TARGET_SERIES})"
            found = await self._api.groups(session, query, "instance", time_ms)
            for instance in found[:_MOST_CROWDED]:
                if instance not in self._crowded_until_ms:
                    reason = f"it has more than {limits.MAX_TARGET_SERIES:,} series"
                    log.warning("%s: instance %r is left out (series): %s", self._source, instance, reason)
                self._crowded_until_ms[instance] = time_ms + _CROWDED_MS
        self._crowded_until_ms = {each: ms for each, ms in self._crowded_until_ms.items() if ms > time_ms}
        metrics.SCRAPE_FAILURES.add("prometheus", "series", count=len(self._crowded_until_ms))
        return list(self._crowded_until_ms)

    def _usable(self, scrapes: list[Scrape], end_ms: int) -> list[Scrape]:
        """A node's trouble is counted in each page, and logged when it begins."""
        usable, troubles = [], {}
        for scrape in scrapes:
            try:
                if scrape.time_ms > end_ms:
                    raise ScrapeError("timestamps", "they are dated after the time that was asked for")
                limits.check_size(scrape)
                usable.append(scrape)
            except ScrapeError as error:
                troubles[scrape.node, error.cause] = str(error)
        for (node, cause), reason in troubles.items():
            metrics.SCRAPE_FAILURES.add("prometheus", cause)
            if (node, cause) not in self._troubles:
                log.warning("%s: samples of %s are dropped (%s): %s", self._source, node, cause, reason)
        if scrapes:
            self._troubles = set(troubles)
        return usable


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, ScrapeError):
        return error.cause
    if isinstance(error, TimeoutError):
        return "timeout"
    return "connection" if isinstance(error, aiohttp.ClientError | OSError) else "malformed"
