"""Finds the exporters as the connector would, and scrapes each once."""

from concurrent.futures import Future
from contextlib import closing

from yarl import URL

from common.errors import FallowError
from common.times import Duration
from common.words import counted
from connectors.clock import now_ms
from connectors.dcgm.exporters import EXPORTERS, ROUND_SHARE, downloader_for, longest_seconds
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.layout import ExporterParser
from connectors.dcgm.limits import ScrapeError
from connectors.kubernetes.directory import Directory
from fallow.doctor.checks import Check, by_extent, few, ok, sentence, shown, skipped
from fallow.doctor.cluster import Look, awaited
from fallow.doctor.samples import Sampled, check_samples, vendor_of
from fallow.doctor.timeouts import Patience
from fallow.offline.node_listing import GpuNode
from schemas.settings.config import DcgmSettings, Settings

NAME = "dcgm.exporters"
_FROM_PROMETHEUS = "dcgm:\n  prometheus: {url: http://HOST:9090}"


async def check_exporters(settings: Settings, coming: Future[Look | None], patience: Patience) -> list[Check]:
    dcgm, interval, look = settings.dcgm, _interval(settings), await awaited(coming, patience)
    directory = look.directory if look else Directory()
    targets: dict[str, str | None] = {url: directory.node_at(URL(url).host or "") for url in dcgm.urls}
    if not targets and look is None:
        return [skipped(NAME, "Finding them needs the cluster's pods."), interval]
    targets = targets or {**directory.exporters(dcgm.namespace)}
    if not targets:
        return [_none_found(dcgm, directory, look.nodes if look else []), interval]

    sampled, fields = Sampled(look), fields_by_name(dcgm.gpu_util_full_scale)
    troubles: dict[str, str] = {}
    time_ms = now_ms()

    def read(url: str, body: bytes, node: str | None) -> None:
        samples = sampled.new_samples(shown(url))
        ExporterParser(fields).parse(body, samples)
        stamps_ms = [stamp_ms for stamp_ms, _ in samples.rows]
        if not stamps_ms:
            troubles[url] = "the answer holds no GPU field that Fallow reads"
        elif any(stamp_ms and abs(stamp_ms - time_ms) >= dcgm.interval.ms for stamp_ms in stamps_ms):
            troubles[url] = "its samples carry timestamps that are more than dcgm.interval from now"
        else:
            sampled.take(samples, time_ms, node)

    each_seconds = min(longest_seconds(dcgm), patience.timeout_seconds)
    all_seconds = min(ROUND_SHARE * dcgm.interval.seconds, patience.timeout_seconds)
    try:
        downloader = downloader_for(dcgm)
    except FallowError as error:
        return [Check(NAME, "fault", sentence(error), "Correct that in the config."), interval]
    with closing(downloader):
        async for ended in downloader.each(targets, each_seconds, all_seconds):
            for url, body in ended:
                try:
                    if isinstance(body, ScrapeError):
                        raise body
                    read(url, body, targets[url])
                except ScrapeError as error:
                    troubles[url] = str(error)
    sampled.told_of = {node for url in troubles if (node := targets[url])}
    return [_reached(dcgm, targets, troubles), interval, *check_samples(sampled, settings, time_ms)]


def _none_found(dcgm: DcgmSettings, directory: Directory, nodes: list[GpuNode]) -> Check:
    if not nodes:
        return skipped(NAME, "There is no GPU node for one to run on.")
    where = f" in {dcgm.namespace}" if dcgm.namespace else ""
    summary = f"No running pod{where} is named or labelled {EXPORTERS}, so all held time is unmeasured."
    if directory.exporters(None):
        remedy = "They run in another namespace. Set dcgm.namespace to the one that this shows:"
        return Check(NAME, "fault", summary, remedy, "kubectl get pods -A | grep exporter")
    remedy = (
        f"Run it, with {' and '.join(sorted({vendor_of(node).advice.to_run for node in nodes}))}. "
        "If it has another name, list it in dcgm.urls, or read from Prometheus:"
    )
    return Check(NAME, "fault", summary, remedy, _FROM_PROMETHEUS)


def _reached(dcgm: DcgmSettings, targets: dict[str, str | None], troubles: dict[str, str]) -> Check:
    if not troubles:
        return ok(NAME, f"Scraped {counted(len(targets), 'exporter')}.")
    urls = sorted(troubles)
    names = [targets[url] or shown(url) for url in urls]
    summary = (
        f"Cannot use {len(urls):,} of {counted(len(targets), 'exporter')}, so what pods hold there is "
        f"unmeasured: {few(names)}. At {shown(urls[0])}: {troubles[urls[0]]}."
    )
    status = by_extent(len(urls), len(targets))
    if dcgm.urls:
        return Check(NAME, status, summary, "Correct dcgm.urls. Each ends in /metrics.", subjects=names)
    remedy = (
        "Read that pod's log, and let any NetworkPolicy admit Fallow to its port. "
        "From outside the cluster, read from Prometheus:"
    )
    return Check(NAME, status, summary, remedy, _FROM_PROMETHEUS, names)


def _interval(settings: Settings) -> Check:
    interval, gap = settings.dcgm.interval, settings.max_sample_gap
    if interval.ms <= gap.ms:
        return ok("dcgm.interval", f"Scrapes come every {interval}, and a value stands for {gap}.")
    return Check(
        "dcgm.interval",
        "fault",
        f"dcgm.interval is {interval}, but a value stands for only {gap}, so no pod is ever found idle.",
        "In the config:",
        f"dcgm:\n  interval: {Duration(min(DcgmSettings().interval.ms, gap.ms))}",
    )
