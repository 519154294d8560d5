"""Runs every stage in this process, over a local bus.

Outputs and their checkpoint go in one transaction, so here a crash repeats no event. As on Kafka, a running
node fold saves only every few minutes, and what it may repeat goes no further than the fleet fold.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from common import liveness, readiness
from common.bus import LocalBus, Message
from schemas.topics import Topics
from streams.runtime import checkpoints
from streams.runtime.stage import STAGES, Stage
from streams.runtime.stalls import StallNotices

POLL_SECONDS = 12  # the connectors wake it more often, unless they are stuck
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
        moved = [await _turn(bus, *each, saves_all=until_ms is not None) for each in tables.items()]
        liveness.beat()
        if progress:
            progress(last.folded_until_ms)
        if watch:
            watch(tables.keys())
        notices.check(stage for stage in tables if stage.slowest().topic not in (topics.fleet, topics.relay))
        try:
            await (asyncio.sleep(0) if any(moved) else bus.wait(POLL_SECONDS))
        except asyncio.CancelledError:
            # So that the next version to run does not decide these minutes again.
            for stage, table in tables.items():
                if stage.saved_until_ms < stage.folded_until_ms:
                    await _save(bus, stage, table, [])
            raise


async def _turn(bus: LocalBus, stage: Stage, table: dict[bytes, bytes], *, saves_all: bool) -> bool:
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

    outputs, began = await stage.advance_without_blocking(), time.monotonic()
    while stage.can_advance() and time.monotonic() - began < TURN_SECONDS:
        outputs += await stage.advance_without_blocking()
    if saves_all or stage.is_due_a_checkpoint():
        await _save(bus, stage, table, outputs)
    else:
        await bus.send(outputs)
    return True


async def _save(bus: LocalBus, stage: Stage, table: dict[bytes, bytes], outputs: list[Message]) -> None:
    writes = stage.checkpoint(table)
    await bus.send(outputs + writes)
    for write in writes:
        checkpoints.apply(table, write.key, write.value)
    for topic, inbox in stage.inboxes.items():
        # The last message stays, because its watermark tells the connector where to take up.
        bus.discard(topic, stage.partition, inbox.cursor.offset - 1)
