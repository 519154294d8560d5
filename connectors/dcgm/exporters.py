"""Scrapes dcgm-exporters directly."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp
from yarl import URL

from connectors.clock import next_tick_ms, now_ms, sleep_until
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.layout import ExporterParser
from connectors.dcgm.samples import Samples
from connectors.kubernetes.directory import Directory
from connectors.writer import Writer
from schemas import metrics, readiness
from schemas.dead_letters import DeadLetter
from schemas.samples import Scrape
from schemas.settings import DcgmSettings
from schemas.times import ceil_to

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_BODY_LINES = 100_000  # a bad line is slow to reject, and all other exporters wait meanwhile
LONGEST_SCRAPE_SECONDS = 10
_DEAD_LETTERS_PER_SCRAPE = 10

# Gets each scrape as it came: its lines, its instant, and its node if that is known.
Tap = Callable[[list[str], int, str | None], None]


class Scraper:
    def __init__(
        self, settings: DcgmSettings, directory: Directory, writer: Writer, tap: Tap | None = None
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._writer = writer
        self._tap = tap
        self._fields = fields_by_name(settings.gpu_util_full_scale)
        self._parsers: dict[str, ExporterParser] = {}  # by URL
        self._troubles: dict[str, str] = {}

    async def run(self) -> None:
        interval_ms = self._settings.interval.ms
        await self._writer.resume(now_ms())
        # Rounds fall on multiples of the interval, and a round's samples all carry its start. So
        # after one round it is certain that nothing older than the next will follow.
        round_ms = ceil_to(max(now_ms(), self._writer.promised_ms), interval_ms)
        self._writer.declare_gap(round_ms)
        await self._writer.write([], round_ms)
        readiness.confirm("dcgm")
        timeout = aiohttp.ClientTimeout(
            total=min(LONGEST_SCRAPE_SECONDS, 0.8 * self._settings.interval.seconds)
        )
        # No limit on connections: a hanging exporter must not use up the time of those behind it.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2 * self._settings.interval.seconds)
        async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
            while True:
                await sleep_until(round_ms)
                # After a long pause, what is read now must not be dated back to before it.
                late = now_ms() >= round_ms + interval_ms
                scrapes = [] if late else await self._round(session, round_ms)
                due_ms, round_ms = (
                    round_ms + interval_ms,
                    max(round_ms + interval_ms, next_tick_ms(interval_ms)),
                )
                if late or round_ms > due_ms:
                    self._writer.declare_gap(round_ms)
                await self._writer.write(scrapes, round_ms)

    async def _round(self, session: aiohttp.ClientSession, time_ms: int) -> list[Scrape]:
        targets: dict[str, str | None] = {}
        for url in self._settings.urls:
            targets[url] = self._directory.node_at(URL(url).host or "")
        if not targets:
            targets |= self._directory.exporters(self._settings.namespace)
            hint = "no running pod is named or labelled dcgm-exporter. Set dcgm.urls or dcgm.prometheus."
            self._report("exporter discovery", None if targets else hint)
        self._troubles = {
            key: why for key, why in self._troubles.items() if key in targets or "://" not in key
        }
        self._parsers = {url: self._parsers.get(url) or ExporterParser(self._fields) for url in targets}
        own = {url: node for url, node in targets.items() if node is None or self._writer.owns(node)}
        scrapes = await asyncio.gather(*(self._scrape(session, url, own[url], time_ms) for url in own))
        failing = len(own.keys() & self._troubles.keys())
        metrics.SCRAPES.add("exporter", count=len(own))
        metrics.SCRAPE_FAILURES.add("exporter", count=failing)
        metrics.EXPORTERS.replace({("up",): len(own) - failing, ("failing",): failing})
        if own and failing == len(own):  # some always are, in a large fleet
            readiness.fail("dcgm", f"no exporter gives samples, of {failing}; the log says why")
        else:
            readiness.confirm("dcgm")
        return [scrape for each in scrapes for scrape in each if self._writer.owns(scrape.node)]

    async def _scrape(
        self, session: aiohttp.ClientSession, url: str, node: str | None, time_ms: int
    ) -> list[Scrape]:
        try:
            lines = await download(session, url)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The watermark still moves on: the time of a dead exporter's pods is unmeasured.
            self._report(url, f"cannot scrape: {str(error) or 'no answer in time'}")
            return []
        letters: list[DeadLetter] = []
        samples = Samples(_shown(url), letters.append)
        self._parsers[url].parse(lines, samples)
        trouble = None if samples.rows else "the answer holds no DCGM field that Fallow reads"
        scrapes = samples.scrapes(
            lambda series, at_ms: node or self._directory.locate(series, at_ms), time_ms
        )
        for letter in letters[:_DEAD_LETTERS_PER_SCRAPE]:
            self._writer.reject(letter)
        if self._tap:
            self._tap(lines, time_ms, node)
        # A relay may stamp its lines. The writer would move any stamp into this round, however far off.
        fresh = [scrape for scrape in scrapes if abs(scrape.time_ms - time_ms) < self._settings.interval.ms]
        if len(fresh) < len(scrapes):
            trouble = "samples are dropped, because their timestamps are more than dcgm.interval from now"
        self._report(url, trouble)
        return fresh

    def _report(self, target: str, trouble: str | None) -> None:
        """Logs a target's trouble when it begins and when it ends, and not in every round."""
        if trouble and target not in self._troubles:
            log.warning("%s: %s", _shown(target), trouble)
            self._troubles[target] = trouble
        elif not trouble and target in self._troubles:
            del self._troubles[target]
            log.info("%s: working again", _shown(target))


def _shown(target: str) -> str:
    return str(URL(target).with_user(None)) if "://" in target else target


async def download(session: aiohttp.ClientSession, url: str) -> list[str]:
    # Exporters are found by name, so a redirect from one could point anywhere.
    async with session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}")
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ValueError(f"the answer is larger than {MAX_BODY_BYTES // 2**20} MiB")
    if body.count(b"\n") > MAX_BODY_LINES:
        raise ValueError(f"the answer is longer than {MAX_BODY_LINES:,} lines")
    return body.decode(errors="replace").split("\n")
