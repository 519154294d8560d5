"""Asks after what the roles depend on, but may have no cause to use for a long time."""

import asyncio

from schemas import metrics, readiness
from schemas.bus import Bus
from schemas.settings import Settings

EVERY_SECONDS = 10
_LASTS_SECONDS = 3 * EVERY_SECONDS


async def probe_topics(settings: Settings, bus: Bus) -> None:
    """Checks that the bus answers, by asking how far behind each sink is."""
    topics, place = settings.topics(), settings.kafka.brokers or "the topics' file"
    while True:
        try:
            wanted = {topics.control, *(topic for _, topic in metrics.READ_OFFSETS)}
            ends = {topic: await bus.end_offset(topic, 0) for topic in sorted(wanted)}
        except Exception as error:  # whether it is the end of the process is for the roles to say
            readiness.fail("topics", f"{place}: {error}")
        else:
            readiness.confirm("topics", for_seconds=_LASTS_SECONDS, then=f"no answer from {place}")
            for (sink, topic), offset in metrics.READ_OFFSETS.items():
                if topic in ends:
                    metrics.SINK_LAG.set(max(0, ends[topic] - offset), sink, topics.short_name(topic))
        await asyncio.sleep(EVERY_SECONDS)


async def probe_api_server(settings: Settings) -> None:
    """For the reaper, which asks it nothing until there is something to do."""
    from connectors.kubernetes.client import REQUEST_ERRORS, connect

    readiness.fail("api-server", "starting")
    async with connect(settings.kubernetes) as api:
        while True:
            try:
                await api.get("/version")  # needs no role
            except REQUEST_ERRORS as error:
                readiness.fail("api-server", f"{api.host}: {str(error) or 'timed out'}")
            else:
                readiness.confirm("api-server", for_seconds=_LASTS_SECONDS, then=f"no answer from {api.host}")
            await asyncio.sleep(EVERY_SECONDS)
