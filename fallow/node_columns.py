"""Stands in for the node stages where the samples are columns, which are too many to send through a topic."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable

from connectors.recording.columns import Shelf
from connectors.recording.period import Period
from schemas.batches import encode_timed, pack
from schemas.bus import Message
from schemas.lifecycle import LifecycleRecord
from schemas.times import DAY_MS, LATEST_MS, MINUTE_MS, floor_to
from schemas.topics import Topics
from streams.folds.node import NodeFold
from streams.folds.runs import fold_columns
from streams.inbox import Cursor, Inbox

_Changes = dict[int, list[LifecycleRecord]]  # by minute


async def fleet_messages(
    lifecycle: Iterable[Message],
    shelves: dict[str, Shelf],
    sampled: Period,
    topics: Topics,
    advance: Callable[[float], None],
) -> AsyncIterator[Message]:
    """What the one partition's stage would send. `advance` is told of each number of milliseconds folded."""
    inbox = Inbox(topics.lifecycle, 0, LifecycleRecord, Cursor(0, [0]))
    for offset, message in enumerate(lifecycle):
        for letter in inbox.offer(offset, message.value, 0):
            yield letter.message(topics)
    rules, changes = inbox.take(0), _by_node(inbox)
    folds = {node: NodeFold() for node in sorted(changes)}
    for fold in folds.values():
        fold.step(0, rules)

    for start_ms in range(floor_to(sampled.start_ms, MINUTE_MS), sampled.closed_ms, DAY_MS):
        end_ms, encoded = min(start_ms + DAY_MS, sampled.closed_ms), list[tuple[int, bytes]]()
        read = max(start_ms, sampled.start_ms), min(end_ms, sampled.end_ms)
        for node, fold in folds.items():
            columns = shelves[node].columns(*read) if node in shelves else []
            encoded += encode_timed(fold_columns(fold, node, changes[node], columns, start_ms, end_ms))
            advance((end_ms - start_ms) / len(folds))
            await asyncio.sleep(0)  # so that Ctrl-C is heard
        encoded.sort(key=lambda each: each[0])
        for batch in pack(encoded, end_ms):
            yield Message(topics.fleet, 0, None, batch)


def _by_node(inbox: Inbox) -> dict[str, _Changes]:
    """A record that names no node is for all."""
    changes: dict[str, _Changes] = defaultdict(lambda: defaultdict(list))
    for_all = []
    while (minute_ms := inbox.first_minute_ms()) < LATEST_MS:
        for record in inbox.take(minute_ms):
            if node := getattr(record, "node", None):
                changes[node][minute_ms].append(record)
            else:
                for_all.append((minute_ms, record))
    for own in changes.values():
        for minute_ms, record in for_all:
            own[minute_ms].append(record)
    return changes
