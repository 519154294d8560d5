"""Starts the live connectors: into topics for `fallow run`, or into files for `fallow record`."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from common import liveness, readiness
from common.bus import Bus, Message, Stored
from common.errors import FallowError
from common.times import HOUR_MS
from connectors.bus.clock_check import keeping_time
from connectors.bus.writer import CheckClock, Writer
from connectors.dcgm.exporters import Scraper
from connectors.dcgm.limits import LONGEST_QUERY_SECONDS
from connectors.dcgm.prometheus import PrometheusReader
from connectors.karpenter.follow import follow_karpenter
from connectors.kubernetes.api.client import Kubernetes, connect
from connectors.kubernetes.api.watcher import PLACES, Watcher, everything
from connectors.kubernetes.connector import KubernetesConnector
from connectors.kubernetes.directory import Directory
from connectors.kubernetes.resource_usage import ResourceUsageReader
from connectors.prices import price_book
from connectors.recording.recorder import Recorder
from fallow.roles import SOURCE_ROLES, Role
from schemas.settings.config import Settings

_FLUSH_SECONDS = 10
_DCGM_WAIT_SECONDS = 2 * LONGEST_QUERY_SECONDS  # for a query that fails, and the pause after it


async def run_sources(
    settings: Settings,
    bus: Bus,
    roles: Collection[Role],
    dcgm_partitions: Sequence[int],
    recorder: Recorder | None = None,
) -> None:
    topics = settings.topics()
    karpenter = settings.karpenter if Role.KARPENTER in roles else None
    watches = Role.KUBERNETES in roles or Role.DCGM in roles
    if karpenter or Role.KUBERNETES in roles:
        price_book(settings)  # so that a broken rate card shows now, and not at the first node
    async with AsyncExitStack() as stack:
        api = None
        if watches or (karpenter and not karpenter.file):
            api = await stack.enter_async_context(connect(settings.kubernetes))
        async with keeping_time(api) as clock, asyncio.TaskGroup() as tasks:
            if api and watches:
                tasks.create_task(
                    _run_watching(settings, bus, api, clock.check, roles, dcgm_partitions, recorder)
                )
            if karpenter:
                writer = Writer(bus, topics, topics.karpenter, [0], clock.check)
                tap = recorder.log_line if recorder else None
                tasks.create_task(
                    follow_karpenter(
                        karpenter, None if karpenter.file else api, writer, tap, pricing=settings
                    )
                )


async def _run_watching(
    settings: Settings,
    bus: Bus,
    api: Kubernetes,
    check_clock: CheckClock,
    roles: Collection[Role],
    dcgm_partitions: Sequence[int],
    recorder: Recorder | None,
) -> None:
    """The Kubernetes and DCGM connectors, which share their watches."""
    topics = settings.topics()
    lifecycle = Writer(bus, topics, topics.lifecycle, range(topics.partitions), check_clock)
    samples = Writer(bus, topics, topics.samples, dcgm_partitions, check_clock)
    if Role.KUBERNETES in roles:
        watcher = Watcher(api, everything(settings), lifecycle.reject, settings.kinds())
    else:
        watcher = Watcher(api, PLACES, samples.reject)
    for role in {Role.KUBERNETES, Role.DCGM}.intersection(roles):
        readiness.fail(role, f"waiting for {api.host} to list the cluster")
    if recorder:
        watcher.listeners.append(recorder.observation)
    async with asyncio.TaskGroup() as tasks:
        if Role.KUBERNETES in roles:
            tasks.create_task(KubernetesConnector(settings, bus, watcher, lifecycle).run())
            if settings.dashboard.enabled and not recorder:
                consumption = ResourceUsageReader(api, bus, topics)
                watcher.listeners.append(lambda observation, _: consumption.see(observation))
                tasks.create_task(consumption.run())
        if Role.DCGM in roles:
            directory = Directory(keep_deleted_ms=2 * HOUR_MS)
            watcher.listeners.append(lambda observation, _: directory.see(observation))
            tasks.create_task(_run_dcgm(settings, watcher, directory, samples, recorder))
        tasks.create_task(watcher.run())


async def _run_dcgm(
    settings: Settings, watcher: Watcher, directory: Directory, writer: Writer, recorder: Recorder | None
) -> None:
    await watcher.until_listed()
    prometheus = settings.dcgm.prometheus
    rest_seconds = settings.dcgm.interval.seconds + (prometheus.delay.seconds if prometheus else 0)
    with liveness.watched("dcgm", pause_seconds=rest_seconds + _DCGM_WAIT_SECONDS):
        if prometheus:
            tap = recorder.answer if recorder else None
            await PrometheusReader(settings.dcgm, prometheus, directory.locate, writer, tap).run()
        else:
            await Scraper(settings.dcgm, directory, writer, recorder.scrape if recorder else None).run()


class _NoBus:
    async def send(self, messages: Sequence[Message]) -> None:
        pass

    async def fetch(self, topic: str, partition: int, offset: int) -> list[Stored]:
        return []

    async def end_offset(self, topic: str, partition: int) -> int:
        return 0

    async def end_offsets(self, topics: Collection[str]) -> dict[str, int]:
        return dict.fromkeys(topics, 0)


async def record(settings: Settings, folder: Path, seconds: float | None) -> Counter[str]:
    """Records until the time is up or it is cancelled. Returns how much went into each file."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FallowError(f"{folder} is not empty. Record into a new folder.")
    partitions = range(settings.topics().partitions)
    with closing(Recorder(folder)) as recorder, suppress(TimeoutError, asyncio.CancelledError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            tasks.create_task(run_sources(settings, _NoBus(), SOURCE_ROLES, partitions, recorder))
            while True:
                await asyncio.sleep(_FLUSH_SECONDS)
                recorder.flush()
    if not recorder.counts:
        raise FallowError("nothing was recorded, because the cluster did not answer.")
    return recorder.counts
