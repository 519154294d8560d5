"""Prometheus: whether it answers, its GPU series and their timing, and those of kube-state-metrics."""

import asyncio
import json
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from itertools import pairwise
from statistics import median

import aiohttp
import msgspec

from common.errors import FallowError
from common.times import SECOND_MS, Duration, ceil_to
from common.words import counted
from connectors.clock import now_ms
from connectors.dcgm.answers import Answer, parse_answer
from connectors.dcgm.exporters import EXPORTERS
from connectors.dcgm.prometheus_api import PrometheusApi, RefusedError
from connectors.dcgm.vendors import VENDORS
from connectors.history.changes import OF_A_TARGET
from connectors.history.lacks import WITHOUT
from connectors.history.opencost import COST
from connectors.history.recording import NEEDED
from fallow.doctor.checks import Check, ok, reason, sentence, shown
from fallow.doctor.cluster import Look, awaited
from fallow.doctor.samples import Sampled, check_samples, check_unread
from fallow.doctor.timeouts import Patience
from schemas.settings.config import PrometheusSettings, Settings

NAME = "dcgm.prometheus"
_LOOK_BACK = "1h"
_PROBES = 5  # devices whose stored samples are read, for their times
_OF_A_DEVICE = {"__name__", "job", *(label for vendor in VENDORS for label in vendor.card_labels)}
_LAST_GAPS = 5
_JITTER = 1.02
_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_SCRAPE_EXPORTER = "dcgmExporter:\n  serviceMonitor: {enabled: true, interval: 15s}"


STATE_METRICS = "kube-state-metrics"
OPENCOST = "prices.opencost"


class InstantSeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []  # of a range: seconds since 1970, and the value


class Store:
    def __init__(self, api: PrometheusApi, session: aiohttp.ClientSession, time_ms: int) -> None:
        self.api = api
        self.time_ms = time_ms
        self._session = session

    async def ask(self, query: str) -> Answer:
        return await self.api.ask(self._session, query, self.time_ms)

    async def unread(self) -> list[str]:
        return await self.api.unread(self._session, self.time_ms)

    async def series(self, query: str) -> list[InstantSeries]:
        return series_in(await self.ask(query))


def series_in(answer: Answer) -> list[InstantSeries]:
    return msgspec.convert(answer.data.result or [], list[InstantSeries]) if answer.data else []


def selector(labels: Mapping[str, str]) -> str:
    return (
        "{" + ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items()) + "}"
    )


async def check_prometheus(
    settings: Settings, prometheus: PrometheusSettings, look: Future[Look | None], patience: Patience
) -> list[Check]:
    url = shown(prometheus.url)
    try:
        api = PrometheusApi(settings.dcgm, prometheus)
        session = api.session()
    except (FallowError, ValueError) as error:
        return [Check(NAME, "fault", sentence(error), "Correct that in the config's dcgm.prometheus.")]
    async with session:
        store = Store(api, session, now_ms())
        try:
            async with patience.for_an_answer():
                await store.ask("vector(1)")
        except _ERRORS as error:
            return [_unreachable(url, error, api.proxy)]
        awaited_look = asyncio.create_task(awaited(look, patience))
        match = {key: text for key, text in prometheus.match.items() if key not in OF_A_TARGET}
        dcgm, state, offer = await asyncio.gather(
            patience.guarded(NAME, _dcgm(store, settings, prometheus, awaited_look)),
            patience.guarded(STATE_METRICS, check_state_metrics(store, match)),
            patience.guarded(OPENCOST, _offer_opencost(store, match)),
        )
    return dcgm + state + offer


def _unreachable(url: str, error: Exception, proxy: str | None) -> Check:
    why = "the answer is not Prometheus's" if isinstance(error, msgspec.DecodeError) else reason(error)
    remedy, key = (
        "Give the URL that comes before /api/v1/query, and see that it can be reached from here.",
        None,
    )
    if isinstance(error, RefusedError) and error.status in (401, 403):
        remedy = "Give it a bearer token, and for Mimir the tenant, in the config's dcgm.prometheus:"
        key = "token_file: /path/to/token\nheaders: {X-Scope-OrgID: TENANT}"
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        remedy, key = (
            "Name its certificate authority in the config's dcgm.prometheus:",
            "ca_file: /path/to/ca.pem",
        )
    if proxy:
        remedy = f"To go around the proxy {proxy}, add the host to NO_PROXY. {remedy}"
    return Check(NAME, "fault", f"Cannot query {url}: {why}.", remedy, key)


async def _dcgm(
    store: Store, settings: Settings, prometheus: PrometheusSettings, look: Awaitable[Look | None]
) -> list[Check]:
    selectors, url = store.api.dcgm_selectors, shown(prometheus.url)
    answers, unread = [await store.ask(each) for each in selectors], check_unread(await store.unread())
    if not any(map(series_in, answers)):  # they may be scraped too seldom, or no longer
        answers = [await store.ask(f"last_over_time({each}[{_LOOK_BACK}])") for each in selectors]
    if not (found := [series for answer in answers for series in series_in(answer)]):
        remedy = f"Have Prometheus scrape {EXPORTERS}. In NVIDIA's GPU Operator's Helm values:"
        if prometheus.match or prometheus.metrics:
            remedy = f"Check dcgm.prometheus.match and metrics. {remedy}"
        summary = f"{url} has no GPU series from the last hour, so all held time is unmeasured."
        return [Check(NAME, "fault", summary, remedy, _SCRAPE_EXPORTER), *unread]

    timing = await _timing(store, found, settings, prometheus)
    sampled = Sampled(await look)
    samples = sampled.new_samples(url)
    for answer in answers:
        parse_answer(answer, store.api.fields, samples)
    sampled.take(samples, store.time_ms)
    reached = ok(NAME, f"{url} has {len(found):,} GPU series that Fallow reads.")
    return [reached, *timing, *unread, *check_samples(sampled, settings, store.time_ms)]


async def _timing(
    store: Store, found: list[InstantSeries], settings: Settings, prometheus: PrometheusSettings
) -> list[Check]:
    """From the stored samples of one device for each scrape job."""
    jobs = {series.metric.get("job"): series.metric for series in found}
    intervals_ms, newest_ms = [], 0
    for labels in list(jobs.values())[:_PROBES]:
        # Without the holder's labels, since each new pod starts a new series.
        device = {key: text for key, text in labels.items() if key in _OF_A_DEVICE}
        stored = await store.series(f"{selector(prometheus.match | device)}[{_LOOK_BACK}]")
        times_ms = sorted({round(seconds * 1000) for series in stored for seconds, _ in series.values})
        gaps_ms = [later - earlier for earlier, later in pairwise(times_ms)][-_LAST_GAPS:]
        intervals_ms += [round(median(gaps_ms) / SECOND_MS) * SECOND_MS] if gaps_ms else []
        newest_ms = max([newest_ms, *times_ms])
    if not intervals_ms:
        summary = "No device has two samples in the last hour, so the scrape interval is not known."
        return [Check("dcgm.interval", "warning", summary, "Try again after the next scrape.")]
    interval_ms = max(intervals_ms)
    return [_interval(interval_ms, settings), *_lag(store.time_ms - newest_ms, interval_ms, prometheus)]


def _interval(interval_ms: int, settings: Settings) -> Check:
    gap = settings.max_sample_gap
    summary = f"Samples come every {Duration(interval_ms)}, and a value stands for {gap}"
    if interval_ms * _JITTER <= gap.ms:  # a scrape that is a moment late must not leave a gap
        return ok("dcgm.interval", f"{summary}.")
    remedy = (
        f"Set `max_sample_gap: {Duration(2 * interval_ms)}` in the config. "
        "Better, scrape more often. In the GPU Operator's Helm values:"
    )
    return Check(
        "dcgm.interval", "fault", f"{summary}, so pods are not found idle.", remedy, _SCRAPE_EXPORTER
    )


def _lag(age_ms: int, interval_ms: int, prometheus: PrometheusSettings) -> list[Check]:
    if age_ms <= interval_ms + prometheus.delay.ms:
        return []
    age = Duration(ceil_to(age_ms, SECOND_MS))
    return [
        Check(
            "dcgm.delay",
            "warning",
            f"The newest sample is {age} old. One stored over {prometheus.delay} late is never read.",
            "If the exporters are up and the clocks right, remote write lags. Under dcgm.prometheus:",
            f"delay: {age}",
        )
    ]


async def _offer_opencost(store: Store, match: dict[str, str]) -> list[Check]:
    summary = "Prometheus has OpenCost's prices. `fallow prices --opencost` writes them as price rules."
    return [ok(OPENCOST, summary)] if await store.series(f"topk(1, {COST}{selector(match)})") else []


async def check_state_metrics(store: Store, match: dict[str, str]) -> list[Check]:
    """Only history needs it, so nothing here is a fault."""
    needed = [*NEEDED, "kube_node_status_allocatable"]
    # These others are absent where a cluster has no such object.
    useful = [name for name in WITHOUT if name.startswith("kube_pod_")]
    names = [*needed, *useful, "kube_node_labels"]
    queries = (store.series(f"topk(1, {name}{selector(match)})") for name in names)
    found = dict(zip(names, await asyncio.gather(*queries), strict=True))
    if missing := [name for name in needed if not found[name]]:
        summary = f"There is no {', '.join(missing)}, so `fallow audit` and `backtest` cannot read history."
        remedy = "Have Prometheus scrape kube-state-metrics 2, as kube-prometheus-stack does, and keep these."
        return [Check(STATE_METRICS, "warning", summary, remedy, subjects=missing)]
    checks = []
    if missing := [name for name in useful if not found[name]]:
        summary = " ".join(f"With no {name}, in history {WITHOUT[name]}." for name in missing)
        remedy = "Take them off its --metric-denylist, and out of Prometheus's metric_relabel_configs."
        checks.append(Check(STATE_METRICS, "warning", summary, remedy, subjects=missing))
    if not any(key.startswith("label_") for series in found["kube_node_labels"] for key in series.metric):
        checks.append(
            Check(
                f"{STATE_METRICS}.labels",
                "warning",
                "It gives no node labels, so history has no teams, spot nodes or prices by your own labels.",
                "In the Helm values of kube-state-metrics:",
                'metricLabelsAllowlist: ["nodes=[*]", "namespaces=[*]", "pods=[*]"]',
            )
        )
    return checks or [
        ok(STATE_METRICS, f"The {counted(len(names), 'metric')} that history leans on most are there.")
    ]
