"""Stands in for the node stages where the samples are columns, which are too many to send through a topic."""

import asyncio
import gc
import heapq
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from operator import itemgetter

from common.bus import Message
from common.times import DAY_MS, LATEST_MS, MINUTE_MS, floor_to
from connectors.recording.columns import StoredSamples
from connectors.recording.period import Period
from schemas.records.batches import encode_timed, pack
from schemas.records.lifecycle import LifecycleRecord
from schemas.topics import Topics
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold
from streams.runtime.inbox import Cursor, Inbox

_MOST_PROCESSES = 3  # each takes its own memory


SAMPLES_FOR_A_POOL = 1_000_000  # fewer are folded before its processes would have started

_Changes = dict[int, list[LifecycleRecord]]  # by minute
_Encoded = list[tuple[int, bytes]]  # each with its time, oldest first


@contextmanager
def process_pool() -> Iterator[Executor]:
    # Not forked, because this process has threads.
    context = multiprocessing.get_context("spawn")
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES)
    pool = ProcessPoolExecutor(processes, context, _follow_parent, gc.get_threshold()[:1])
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent(objects_between_collections: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(objects_between_collections)
    # Ctrl-C reaches the whole group, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


async def fleet_messages(
    lifecycle: Iterable[Message],
    shelves: dict[str, StoredSamples],
    sampled: Period,
    topics: Topics,
    advance: Callable[[float], None],
) -> AsyncIterator[Message]:
    """What the one partition's stage would send. `advance` is told of each number of milliseconds folded."""
    inbox = Inbox(topics.lifecycle, 0, LifecycleRecord, Cursor(0, [0]))
    for offset, message in enumerate(lifecycle):
        for letter in inbox.offer(offset, message.value or b"", 0):
            yield letter.message(topics)
    rules, changes = inbox.take(0), _by_node(inbox)
    folds = {node: NodeFold() for node in sorted(changes)}
    for fold in folds.values():
        fold.step(0, rules)

    async def fold_day(pool: Executor, node: str, day: Period) -> _Encoded:
        own = {ms: records for ms, records in changes[node].items() if day.start_ms <= ms < day.end_ms}
        shelf = shelves[node].between(*day) if node in shelves else None
        work = pool.submit(_fold_day, folds[node], node, own, shelf, day, sampled)
        folds[node], encoded = await asyncio.wrap_future(work)
        advance((day.end_ms - day.start_ms) / len(folds))
        return encoded

    samples = sum(shelf.between(*sampled).samples() for shelf in shelves.values())
    with process_pool() if samples > SAMPLES_FOR_A_POOL else ThreadPoolExecutor(1) as pool:
        for start_ms in range(floor_to(sampled.start_ms, MINUTE_MS), sampled.closed_ms, DAY_MS):
            day = Period(start_ms, min(start_ms + DAY_MS, sampled.closed_ms))
            each = await asyncio.gather(*(fold_day(pool, node, day) for node in folds))
            for batch in pack(heapq.merge(*each, key=itemgetter(0)), day.end_ms):
                yield Message(topics.fleet, 0, None, batch)


def _fold_day(
    fold: NodeFold, node: str, changes: _Changes, shelf: StoredSamples | None, day: Period, sampled: Period
) -> tuple[NodeFold, _Encoded]:
    read = max(day.start_ms, sampled.start_ms), min(day.end_ms, sampled.end_ms)
    outputs = fold_columns(fold, Stored(node, changes, shelf.columns(*read) if shelf else [], *day))
    return fold, list(encode_timed(outputs))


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
