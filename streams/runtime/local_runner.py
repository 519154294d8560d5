"""Runs every stage in this process, over a local bus.

Outputs and their checkpoint go in one transaction, so here a crash repeats nothing.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from common import liveness, readiness
from common.bus import LocalBus
from schemas.topics import Topics
from streams.runtime import checkpoints
from streams.runtime.stage import STAGES, Stage
from streams.runtime.stalls import StallNotices

POLL_SECONDS = 0.25
TURN_SECONDS = 0.25  # a stage that is catching up folds for this long, so that checkpoints are few


async def run_local(
    bus: LocalBus,
    topics: Topics,
    *,
    kinds: Sequence[type[Stage]] = STAGES,
    until_ms: int | None = None,
    progress: Callable[[int], None] | None = None,
    watch: Callable[[Collection[Stage]], None] | None = None,
) -> None:
    """Runs until cancelled, or until everything before `until_ms` is published."""
    tables: dict[Stage, dict[bytes, bytes]] = {}
    for kind in kinds:
        wiring = kind.wiring(topics)
        table = await checkpoints.read_table(bus, wiring.checkpoint_topic, range(wiring.partitions))
        tables |= {kind(topics, partition, table): table for partition in range(wiring.partitions)}
    *_, last = tables
    notices = StallNotices()
    readiness.confirm("worker")
    while until_ms is None or last.folded_until_ms < until_ms:
        moved = [await _turn(bus, stage, table) for stage, table in tables.items()]
        liveness.beat()
        if progress:
            progress(last.folded_until_ms)
        if watch:
            watch(tables.keys())
        notices.check(stage for stage in tables if stage.slowest().topic not in (topics.fleet, topics.relay))
        await asyncio.sleep(0 if any(moved) else POLL_SECONDS)


async def _turn(bus: LocalBus, stage: Stage, table: dict[bytes, bytes]) -> bool:
    letters, fetched = [], False
    for topic, inbox in stage.inboxes.items():
        if stage.wants(topic) and not stage.can_advance():
            for offset, _, value in await bus.fetch(topic, stage.partition, inbox.next_offset):
                letters += stage.offer(topic, offset, value)
                fetched = True
    if letters:
        await bus.send(letters)
    if not stage.can_advance():
        return fetched

    outputs, began = stage.advance(), time.monotonic()
    while stage.can_advance() and time.monotonic() - began < TURN_SECONDS:
        outputs += stage.advance()
    writes = stage.checkpoint(table)
    await bus.send(outputs + writes)
    for write in writes:
        checkpoints.apply(table, write.key, write.value)
    for topic, inbox in stage.inboxes.items():
        # The last message stays, because its watermark tells the connector where to take up.
        bus.discard(topic, stage.partition, inbox.cursor.offset - 1)
    return True
