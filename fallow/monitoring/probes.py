"""Asks after what the roles depend on, but may have no cause to use for a long time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from common import liveness, metrics, readiness
from common.bus import Bus
from fallow.storage import topic_specs
from schemas.settings.config import Settings

log = logging.getLogger(__name__)

EVERY_SECONDS = 10  # as often as a kubelet asks by default
RETRY_SECONDS = 2
PATIENCE_SECONDS = 5
_LOOKS_PER_LIMIT = 10


@asynccontextmanager
async def probing_topics(settings: Settings, bus: Bus) -> AsyncIterator[None]:
    """Checks that the bus answers, by asking how far behind each sink is. It does not outlive the roles."""
    topics = settings.topics()

    async def ask() -> None:
        wanted = {topics.control, *(topic for _, topic in metrics.READ_OFFSETS)}
        ends = await bus.end_offsets(wanted)
        for (sink, topic), offset in metrics.READ_OFFSETS.items():
            if topic in ends:
                metrics.SINK_LAG.set(max(0, ends[topic] - offset), sink, topics.short_name(topic))
                if sink == "ledger" and offset >= ends[topic]:  # it only turns when something comes
                    liveness.beat(sink)
        liveness.beat("topics")

    probes = [
        asyncio.create_task(keep_probing("topics", settings.kafka.brokers or "the topics' file", ask)),
        asyncio.create_task(judge_progress(settings)),
    ]
    try:
        with liveness.watched("topics", pause_seconds=EVERY_SECONDS + PATIENCE_SECONDS):
            yield
    finally:
        for probe in probes:
            probe.cancel()
        await asyncio.wait(probes)


async def judge_progress(settings: Settings) -> None:
    """A loop that is overdue may be waiting for Kafka. Only a new client can tell if it is stuck."""
    limit_seconds = settings.monitoring.max_stall.seconds
    while True:
        await asyncio.sleep(limit_seconds / _LOOKS_PER_LIMIT)
        if settings.kafka.brokers and liveness.overdue(limit_seconds / _LOOKS_PER_LIMIT):
            from connectors.bus.kafka_health import is_serving

            if not await is_serving(settings.kafka, [spec.name for spec in topic_specs(settings)]):
                liveness.excuse()
        for name in liveness.condemn(limit_seconds):
            log.error("%s makes no progress, although its peers answer. /healthz fails.", name)


async def probe_api_server(settings: Settings) -> None:
    """For the reaper, which asks it nothing until there is something to do."""
    from connectors.kubernetes.api.client import connect

    readiness.fail("api-server", "starting")
    async with connect(settings.kubernetes) as api:
        await keep_probing("api-server", api.host, api.time_ms)  # it needs no role


async def keep_probing(check: str, place: str, ask: Callable[[], Coroutine[Any, Any, object]]) -> None:
    while True:
        asking = asyncio.create_task(ask())
        try:
            # Second by second, so that a long fold on this event loop does not pass for a slow answer.
            for _ in range(PATIENCE_SECONDS):
                await asyncio.wait([asking], timeout=1)
            if not asking.done():
                readiness.fail(check, f"no answer from {place}")
            await asking
        except Exception as error:  # whether it is the end of the process is for the roles to say
            readiness.fail(check, f"{place}: {str(error) or 'timed out'}")
            await asyncio.sleep(RETRY_SECONDS)
        else:
            readiness.confirm(check)
            await asyncio.sleep(EVERY_SECONDS)
        finally:
            asking.cancel()
