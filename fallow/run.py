"""`fallow run`: wires the chosen roles to a bus. Each imports its libraries only if it is to run."""

import asyncio
import gc
import logging
import re
from collections.abc import Callable, Collection
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from common import liveness
from common.bus import Bus
from common.errors import FallowError
from common.times import DAY_MS
from connectors.bus.sqlite import SqliteBus
from connectors.clock import now_ms
from fallow.logs import name_process
from fallow.monitoring.probes import probe_api_server, probing_topics
from fallow.process import tune_heap
from fallow.roles import SOURCE_ROLES, Role
from fallow.storage import ledger_location, open_bus, sole_use_of_state, topic_specs, topics_file
from schemas.settings.config import Settings

if TYPE_CHECKING:
    from streams.runtime.stage import Stage

log = logging.getLogger(__name__)

_EXPIRE_EVERY_SECONDS = 3600
_ARCHIVE_AFTER_MS = 2 * DAY_MS
# Python's 700 has it search the whole cluster's objects for cycles several times a minute, and find none.
OBJECTS_BETWEEN_COLLECTIONS = 200_000


async def run(settings: Settings, chosen: Collection[Role], shard: str | None) -> None:
    from fallow.monitoring.listener import monitored

    roles = roles_to_run(settings, chosen)
    dcgm_partitions = _shard_partitions(shard, roles, settings.topics().partitions)
    name_process(roles, settings.cluster)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    tune_heap()
    with monitored(settings, roles):
        await _run(settings, chosen, roles, dcgm_partitions)


async def _run(
    settings: Settings, chosen: Collection[Role], roles: list[Role], dcgm_partitions: range
) -> None:
    for notice in settings.notices():
        log.warning(notice)
    brokers = settings.kafka.brokers
    if brokers:
        from connectors.bus.kafka import once_reachable
        from connectors.bus.kafka_topics import ensure_topics

        await once_reachable(settings.kafka, lambda: ensure_topics(settings.kafka, topic_specs(settings)))
    with nullcontext() if brokers else sole_use_of_state(settings):
        async with (
            open_bus(settings, is_patient=True) as bus,
            probing_topics(settings, bus),
            asyncio.TaskGroup() as tasks,
        ):
            log.info(
                "running %s for cluster %s on %s",
                ", ".join(roles),
                settings.cluster,
                brokers or topics_file(settings),
            )
            if SOURCE_ROLES.intersection(roles):
                from fallow.sources import run_sources

                tasks.create_task(run_sources(settings, bus, roles, dcgm_partitions))
            if Role.WORKER in roles:
                tasks.create_task(_run_watched_worker(settings, bus))
            if Role.LEDGER in roles:
                tasks.create_task(_run_ledger(settings, bus))
            if Role.REAPER in roles:
                from sinks.reaper.sink import run_reaper

                tasks.create_task(run_reaper(settings, bus))
                tasks.create_task(probe_api_server(settings))
            if Role.CHAT in roles:
                from sinks.chat.sink import run_chat

                tasks.create_task(run_chat(settings, bus))
            if Role.DASHBOARD in roles:
                from fallow.dashboard.app import run_dashboard

                tasks.create_task(run_dashboard(settings, bus, is_asked_for=bool(chosen)))
            if isinstance(bus, SqliteBus):
                tasks.create_task(_expire(settings, bus))


async def _run_watched_worker(settings: Settings, bus: Bus) -> None:
    from fallow.monitoring.worker import WorkerGauges

    gauges = WorkerGauges(settings, bus)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(gauges.run())
        if settings.kafka.brokers:
            from fallow import topic_watch

            tasks.create_task(topic_watch.watch_topics(settings, bus, lambda: gauges.stages))
            pause_seconds = 2 * topic_watch.EVERY_SECONDS
        else:
            from streams.runtime.local_runner import POLL_SECONDS

            pause_seconds = POLL_SECONDS
        with liveness.watched("worker", pause_seconds=pause_seconds):
            await run_worker(settings, bus, watch=gauges.show)


async def run_worker(
    settings: Settings,
    bus: Bus,
    *,
    until_ms: int | None = None,
    progress: Callable[[int], None] | None = None,
    watch: "Callable[[Collection[Stage]], None] | None" = None,
) -> None:
    if isinstance(bus, SqliteBus):
        from streams.runtime.local_runner import run_local

        await run_local(bus, settings.topics(), until_ms=until_ms, progress=progress, watch=watch)
    else:
        from connectors.bus.kafka_auth import client_options
        from streams.agents import run_faust

        options = client_options(settings.kafka)
        await run_faust(
            bus, settings.topics(), settings.kafka, options, until_ms=until_ms, progress=progress, watch=watch
        )


async def _run_ledger(settings: Settings, bus: Bus) -> None:
    from sinks.ledger.budgets.watch import BudgetWatch
    from sinks.ledger.sink import patiently, run_ledger_sink
    from sinks.ledger.store import Ledger

    # The prices' dates are read in the config's zone, so it must be the ledger's even where it is not given.
    location, time_zone = ledger_location(settings), settings.ledger.calendar().name
    ledger = await patiently(lambda: asyncio.to_thread(Ledger, location, time_zone, writes_briefly=True))
    with closing(ledger):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(BudgetWatch(settings, bus, ledger).run())
            tasks.create_task(run_ledger_sink(bus, settings.cluster, settings.topics(), ledger))


async def _expire(settings: Settings, bus: SqliteBus) -> None:
    """The worker frees its own inputs as it folds them. These topics have no such reader."""
    topics = settings.topics()
    while True:
        shown = topics.usage, topics.census, topics.resources
        for topic in (*topics.events, *shown, topics.jobs, topics.control, topics.dead_letters):
            bus.expire(topic)
        try:
            await bus.archive(topics.ledger, now_ms() - _ARCHIVE_AFTER_MS)
        except (FallowError, OSError) as error:
            log.warning("old messages of the ledger stay in %s for now: %s", topics_file(settings), error)
        await asyncio.sleep(_EXPIRE_EVERY_SECONDS)


def roles_to_run(settings: Settings, chosen: Collection[Role]) -> list[Role]:
    if chosen and not settings.kafka.brokers:
        raise FallowError("--role needs Kafka, for the roles to reach one another. Pass --kafka HOST:PORT.")
    lacking = {
        Role.KARPENTER: settings.karpenter is None
        and "a karpenter section in the config, at least `karpenter: {}`",
        Role.REAPER: not settings.policies and "policies in the config",
        Role.CHAT: settings.chat is None and "a chat section in the config",
        Role.DASHBOARD: not settings.dashboard.enabled and "dashboard.enabled to be true",
    }
    for role in chosen:
        if lacking.get(role):
            raise FallowError(f"the {role} role needs {lacking[role]}.")
    return [role for role in Role if (role in chosen if chosen else not lacking.get(role))]


def _shard_partitions(shard: str | None, roles: list[Role], partitions: int) -> range:
    if shard is None:
        return range(partitions)
    if roles != [Role.DCGM]:
        raise FallowError("--shard divides the DCGM connector. Use it with --role dcgm alone.")
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", shard)
    if not match or not int(match[1]) < int(match[2]) <= partitions:
        raise FallowError(
            f"--shard must be INDEX/COUNT, such as 0/2, with INDEX < COUNT <= {partitions} partitions."
        )
    return range(int(match[1]), partitions, int(match[2]))
