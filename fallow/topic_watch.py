"""Holds a worker against its topics. It is stopped if they are changed under it, and is alive while it reads.

It would else wait for good, with no word of why.
"""

import asyncio
import logging
from collections.abc import Callable, Collection

from aiokafka.errors import KafkaError

from common import liveness, readiness
from common.bus import Bus
from common.errors import FallowError
from common.times import SECOND_MS
from connectors.bus.kafka_topics import partition_counts
from schemas.settings.config import Settings
from streams.runtime.stage import STAGES, Stage

log = logging.getLogger(__name__)

EVERY_SECONDS = 60
_CATCH_UP_MS = 3 * EVERY_SECONDS * SECOND_MS


async def watch_topics(settings: Settings, bus: Bus, stages: Callable[[], Collection[Stage]]) -> None:
    unread: set[tuple[str, int, int]] = set()
    folded_ms: dict[Stage, int] = {}
    while True:
        await asyncio.sleep(EVERY_SECONDS)
        earlier_ms, folded_ms = folded_ms, {stage: stage.folded_until_ms for stage in stages()}
        # One that catches up keeps the others waiting.
        if any(ms - earlier_ms.get(stage, ms) > _CATCH_UP_MS for stage, ms in folded_ms.items()):
            liveness.beat("worker")
        try:
            await _check_partitions(settings)
            earlier, unread = unread, await _check_ends(bus, stages())
            if earlier.isdisjoint(unread) and not readiness.troubles().get("worker"):
                liveness.beat("worker")
        except (KafkaError, OSError) as error:  # whether that is the end is for the worker to say
            log.debug("the topics could not be checked: %s", error)


async def _check_partitions(settings: Settings) -> None:
    wanted = {
        topic: wiring.partitions
        for wiring in (kind.wiring(settings.topics()) for kind in STAGES)
        for topic in (wiring.checkpoint_topic, *(name for name, _, _ in wiring.inputs))
    }
    for topic, count in (await partition_counts(settings.kafka, list(wanted))).items():
        # A broker that is starting may know of fewer, and none can be taken away.
        if count > wanted[topic]:
            raise FallowError(
                f"{topic} now has {count} partitions, not {wanted[topic]}. "
                "See 'Changing the partitions' in docs/operations.md."
            )


async def _check_ends(bus: Bus, stages: Collection[Stage]) -> set[tuple[str, int, int]]:
    """Returns the places of the messages that are wanted next, and are there."""
    unread = set()
    inputs = [(stage, inbox, inbox.next_offset) for stage in stages for inbox in stage.inboxes.values()]
    ends = await asyncio.gather(*(bus.end_offset(inbox.topic, inbox.partition) for _, inbox, _ in inputs))
    for (stage, inbox, read), end in zip(inputs, ends, strict=True):
        if end < read:
            raise inbox.lost(f"ends at offset {end}, but was read up to {read}")
        if read < end and stage.wants(inbox.topic):
            unread.add((inbox.topic, inbox.partition, read))
    return unread
