"""Scrapes exporters directly."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import get_args

from yarl import URL

from common import liveness, metrics, readiness
from common.times import SECOND_MS, ceil_to
from connectors.bus.writer import Writer
from connectors.clock import next_tick_ms, now_ms, sleep_until
from connectors.dcgm import limits
from connectors.dcgm.download import Downloader
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.layout import ExporterParser
from connectors.dcgm.limits import Cause, ScrapeError
from connectors.dcgm.samples import Samples
from connectors.dcgm.unread import UnreadLog
from connectors.dcgm.vendors import VENDORS
from connectors.dcgm.vendors.vendor import Field
from connectors.kubernetes.directory import Directory
from schemas.records.dead_letters import DeadLetter
from schemas.records.samples import Scrape
from schemas.settings.config import DcgmSettings

log = logging.getLogger(__name__)

ROUND_SHARE = 0.8  # of the interval. The rest is for writing, so that the watermark is never late
EXPORTERS = " or ".join(vendor.exporter for vendor in VENDORS)
_DEAD_LETTERS_PER_SCRAPE = 10
_SCRAPES_PER_WRITE = 1024
_WRITE_EVERY_MS = SECOND_MS

# Gets each scrape as it came: its lines, its instant, and its node if that is known.
Tap = Callable[[list[str], int, str | None], None]


class _Exporter:
    def __init__(self, url: str, fields: dict[str, Field]) -> None:
        self.name = str(URL(url).with_user(None))
        self.parser = ExporterParser(fields)
        self.trouble: Cause | None = None

    def report(self, error: ScrapeError | None) -> None:
        """Logs a trouble when it begins and when it ends, and not in every round."""
        if error:
            metrics.SCRAPE_FAILURES.add("exporter", error.cause)
            if error.cause != self.trouble:
                log.warning("%s: cannot scrape (%s): %s", self.name, error.cause, error)
        elif self.trouble:
            log.info("%s: working again", self.name)
        self.trouble = error.cause if error else None

    def rank(self) -> int:
        """Those that work are asked first, and those that have shown a fault last."""
        return {None: 0, "overload": 1}.get(self.trouble, 2)


class Scraper:
    def __init__(
        self, settings: DcgmSettings, directory: Directory, writer: Writer, tap: Tap | None = None
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._writer = writer
        self._tap = tap
        self._fields = fields_by_name(settings.gpu_util_full_scale)
        self._hosts = {str(url): url.host or "" for url in map(URL, settings.urls)}
        self._exporters: dict[str, _Exporter] = {}  # by URL
        self._found_none = False
        self._unread = UnreadLog()

    async def run(self) -> None:
        interval_ms = self._settings.interval.ms
        for cause in get_args(Cause):
            metrics.SCRAPE_FAILURES.expect("exporter", cause)
        await self._writer.resume(now_ms())
        # Rounds fall on multiples of the interval, and a round's samples all carry its start. So
        # after one round it is certain that nothing older than the next will follow.
        round_ms = ceil_to(max(now_ms(), self._writer.promised_ms), interval_ms)
        self._writer.declare_gap(round_ms)
        await self._writer.write([], round_ms)
        readiness.confirm("dcgm")
        with closing(downloader_for(self._settings)) as downloader:
            while True:
                liveness.beat()
                await sleep_until(round_ms)
                # After a long pause, what is read now must not be dated back to before it.
                late = now_ms() >= round_ms + ROUND_SHARE * interval_ms
                scrapes = [] if late else await self._round(downloader, round_ms)
                due_ms = round_ms + interval_ms
                round_ms = max(due_ms, next_tick_ms(interval_ms))
                if late or round_ms > due_ms:
                    self._writer.declare_gap(round_ms)
                await self._writer.write(scrapes, round_ms)

    async def _round(self, downloader: Downloader, time_ms: int) -> list[Scrape]:
        """Writes samples as they come, so that none waits for a slow exporter. Returns the last few."""
        nodes = self._targets()
        # A minute closes as the round begins. In a process that does both, its events go first.
        await asyncio.sleep(self._head_start_ms(len(nodes)) / SECOND_MS)
        self._exporters = {url: self._exporters.get(url) or _Exporter(url, self._fields) for url in nodes}
        urls = sorted(nodes, key=lambda url: self._exporters[url].rank())
        left_seconds = (time_ms + ROUND_SHARE * self._settings.interval.ms - now_ms()) / SECOND_MS
        scrapes: list[Scrape] = []
        written_ms = now_ms()
        async for ended in downloader.each(urls, longest_seconds(self._settings), left_seconds):
            for url, body in ended:
                scrapes += self._take(self._exporters[url], body, nodes[url], time_ms)
            is_due = scrapes and now_ms() - written_ms >= _WRITE_EVERY_MS
            if is_due or len(scrapes) >= _SCRAPES_PER_WRITE:
                await self._writer.write(scrapes, time_ms)
                scrapes, written_ms = [], now_ms()

        failing = sum(exporter.trouble is not None for exporter in self._exporters.values())
        metrics.EXPORTERS.replace({("up",): len(nodes) - failing, ("failing",): failing})
        if nodes and failing == len(nodes):  # some always are, in a large fleet
            readiness.fail("dcgm", f"no exporter gives samples, of {failing}; the log says why")
        else:
            readiness.confirm("dcgm")
        return scrapes

    def _head_start_ms(self, exporters: int) -> float:
        """About what folding a minute of so many nodes takes, within a small part of the interval."""
        return min(exporters / 2, SECOND_MS, self._settings.interval.ms / 30)

    def _targets(self) -> dict[str, str | None]:
        """This shard's URLs, with their nodes. Where only the answer tells the node, every shard asks."""
        nodes = {url: self._directory.node_at(host) for url, host in self._hosts.items()}
        if not nodes:
            nodes |= self._directory.exporters(self._settings.namespace)
        if not nodes and not self._found_none:
            log.warning(
                "no running pod is named or labelled %s. Set dcgm.urls or dcgm.prometheus.", EXPORTERS
            )
        self._found_none = not nodes
        return {url: node for url, node in nodes.items() if node is None or self._writer.owns(node)}

    def _take(
        self, exporter: _Exporter, body: bytes | ScrapeError, node: str | None, time_ms: int
    ) -> list[Scrape]:
        """Nothing of a failed scrape is kept. The watermark moves on, so that node's time is unmeasured."""
        metrics.SCRAPES.add("exporter")
        if isinstance(body, ScrapeError):
            exporter.report(body)
            return []
        try:
            scrapes = self._read(exporter, body, node, time_ms)
        except ScrapeError as error:
            exporter.report(error)
            return []
        exporter.report(None)
        if self._tap:
            self._tap(body.decode(errors="replace").split("\n"), time_ms, node)
        return [scrape for scrape in scrapes if node or self._writer.owns(scrape.node)]

    def _read(self, exporter: _Exporter, body: bytes, node: str | None, time_ms: int) -> list[Scrape]:
        if now_ms() >= time_ms + self._settings.interval.ms:
            raise ScrapeError("overload", "the round was over before its answer could be read")
        if node and (scrape := exporter.parser.scrape(body, node, time_ms)):
            limits.check_size(scrape)
            return [scrape]
        bad_lines = 0

        def reject(letter: DeadLetter) -> None:
            nonlocal bad_lines
            bad_lines += 1
            if bad_lines <= _DEAD_LETTERS_PER_SCRAPE:
                self._writer.reject(letter)
            elif bad_lines > limits.MAX_BAD_LINES:
                raise ScrapeError("malformed", f"more than {limits.MAX_BAD_LINES} lines are of no use")

        samples = Samples(exporter.name, reject)
        exporter.parser.parse(body, samples)
        self._unread.tell(exporter.name, samples.counts.unread)
        if not samples.rows:
            raise ScrapeError("malformed", "the answer holds no GPU field that Fallow reads")
        # A relay may stamp its lines. The writer would move any stamp into this round, however far off.
        stamps_ms = {stamp_ms for stamp_ms, _ in samples.rows if stamp_ms is not None}
        if any(abs(stamp_ms - time_ms) >= self._settings.interval.ms for stamp_ms in stamps_ms):
            raise ScrapeError("timestamps", "its samples are dated dcgm.interval or more from now")
        if len(samples.rows) > limits.MAX_SERIES:
            raise ScrapeError("series", f"the answer has more than {limits.MAX_SERIES:,} samples")
        scrapes = samples.scrapes((lambda *_: node) if node else self._directory.locate, time_ms)
        for scrape in scrapes:
            limits.check_size(scrape)
        return scrapes


def downloader_for(settings: DcgmSettings) -> Downloader:
    return Downloader(ca_file=settings.ca_file, are_pods=not settings.urls)


def longest_seconds(settings: DcgmSettings) -> float:
    """That one scrape may take."""
    return min(limits.LONGEST_SCRAPE_SECONDS, ROUND_SHARE * settings.interval.seconds)
