"""Writes a period of Prometheus's history into a folder, as a recording that any command can replay."""

import gzip
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from connectors.dcgm.prometheus import PAGE_MS
from connectors.history.client import Client, Series, connect
from connectors.history.keys import Keys
from connectors.history.lacks import lacks
from connectors.history.objects import watch_events
from connectors.history.state import QUERIED_METRICS, State
from connectors.prices import price_book
from connectors.recording.period import Period
from schemas.errors import FallowError
from schemas.samples import FROZEN_AFTER_MS
from schemas.settings import PrometheusSettings, Settings
from schemas.times import HOUR_MS, MINUTE_MS, ceil_to, floor_to, format_time

_NEEDED = ("kube_node_info", "kube_pod_info", "kube_pod_container_resource_requests")


class History(NamedTuple):
    source: str  # the URL, without its password
    period: Period  # from its first sample on, if that is later than what was asked for
    lacks: list[str]


async def write_history(
    folder: Path,
    settings: Settings,
    prometheus: PrometheusSettings,
    period: Period,
    *,
    labels: Collection[str] = (),
    progress: Callable[[float], None] = lambda _: None,
) -> History:
    """`labels` are keys to look for besides the settings' own. `progress` is told of each share done."""
    matched = [
        *labels,
        *(key for policy in settings.policies for key in policy.match.labels),
        *price_book(settings).label_keys(),
    ]
    payers = [*settings.team_labels, *settings.cost_centre_labels, *settings.workload_labels]
    keys = Keys([*matched, *payers, *settings.levels()])
    minutes = Period(floor_to(period.start_ms, MINUTE_MS), ceil_to(period.end_ms, MINUTE_MS))
    async with connect(settings.dcgm, prometheus) as client:
        state = State(client, prometheus.match, minutes)
        await state.read(lambda: progress(0.5 / QUERIED_METRICS))
        _check(state, client, period)
        lead_in_ms = ceil_to(settings.max_sample_gap.ms, MINUTE_MS) + FROZEN_AFTER_MS
        sampled = minutes._replace(start_ms=minutes.start_ms - lead_in_ms)
        first_ms = await _write_samples(folder, client, sampled, lambda share: progress(share / 2))
    if first_ms is None or first_ms >= period.end_ms:
        raise FallowError(f"{client.name} has no DCGM samples from {period}.")
    with (folder / "cluster.jsonl").open("wb") as file:
        for identity, life in state.lives.items():
            file.writelines(
                msgspec.json.encode(event) + b"\n" for event in watch_events(identity, life, keys)
            )

    notes = [f"Prometheus may have left samples out: {warning}" for warning in client.warnings]
    if (start_ms := floor_to(first_ms, MINUTE_MS)) > period.start_ms:
        notes.append(f"It has no DCGM samples before {format_time(start_ms)}, so the period starts there.")
        period = period._replace(start_ms=start_ms)
    return History(client.name, period, notes + lacks(state, period, matched))


def _check(state: State, client: Client, period: Period) -> None:
    missing = [name for name in _NEEDED if name not in state.found]
    if state.found.isdisjoint(["kube_node_status_allocatable", "kube_node_status_capacity"]):
        missing.append("kube_node_status_allocatable")
    if missing:
        raise FallowError(
            f"{client.name} has no {', '.join(missing)} for GPUs from {period}. They say who held which GPU, "
            "and come from kube-state-metrics 2. Check that it is scraped, and dcgm.prometheus.match."
        )


async def _write_samples(
    folder: Path, client: Client, period: Period, progress: Callable[[float], None]
) -> int | None:
    """Every stored sample at its own time, so no burst is averaged away. Returns the time of the first."""

    async def read(start_ms: int, end_ms: int) -> list[Series]:
        return [
            series
            for selector in client.dcgm_selectors
            for series in await client.between(selector, start_ms, end_ms)
        ]

    first_ms, done_ms = None, period.start_ms
    async for end_ms, page in client.pages(read, period, PAGE_MS, HOUR_MS):
        if page:
            first_ms = first_ms or round(min(series.values[0][0] for series in page) * 1000)
            answer = {"status": "success", "data": {"resultType": "matrix", "result": page}}
            (folder / f"dcgm-{end_ms}.json.gz").write_bytes(gzip.compress(msgspec.json.encode(answer), 1))
        progress((end_ms - done_ms) / (period.end_ms - period.start_ms))
        done_ms = end_ms
    return first_ms
