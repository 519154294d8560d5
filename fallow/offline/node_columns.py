"""Stands in for the node stages where the samples are columns, which are too many to send through a topic."""

import asyncio
import gc
import heapq
import os
import pickle
import sys
import tempfile
from collections import ChainMap, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise, product, starmap
from math import sqrt
from operator import itemgetter
from pathlib import Path
from subprocess import PIPE, Popen

import msgspec

from common.bus import Message
from common.errors import FallowError
from common.times import DAY_MS, HOUR_MS, LATEST_MS, MINUTE_MS, ceil_to, floor_to
from connectors.recording.columns import StoredSamples
from connectors.recording.period import Period
from fallow.offline.node_worker import SHARE_FILE, Changes, Outputs, Share, by_step, fold_share
from schemas.records.batches import pack
from schemas.records.lifecycle import LifecycleRecord
from schemas.topics import Topics
from streams.runtime.inbox import Cursor, Inbox

# Work is counted in samples. Where pods come and go, there are many pieces, and each costs as much as these.
_WORK_A_PIECE = 60
WORK_FOR_A_PROCESS = 150_000  # less is folded before one would have started
_WORK_TO_START_A_STEP = 2000  # for each node
_MANY_STEPS = 6  # two more then cost little, so the first and the last are brief
_MOST_PROCESSES = min(os.cpu_count() or 1, 3)  # each takes its own memory
# With fewer, the other folds have about as much to do as one process, and a second would wait for them.
_SAMPLES_A_PROCESS = 1_000_000
# Ctrl-C reaches the whole group, and is the parent's to handle.
_PROGRAM = """
import pathlib, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from fallow.offline.node_worker import serve
serve(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
"""

# Starts on a share. What it returns gives each step's outputs, by node.
Worker = Callable[[Share], AsyncIterator[dict[str, Outputs]]]


@contextmanager
def workers_for(shelves: dict[str, StoredSamples], sampled: Period) -> Iterator[list[Worker]]:
    """Processes load while their work is prepared."""
    if _work(shelves, sampled) <= WORK_FOR_A_PROCESS:
        yield [_fold_here]
        return
    samples = sum(shelf.between(*sampled).samples() for shelf in shelves.values())
    with ExitStack() as stack:
        count = min(_MOST_PROCESSES, samples // _SAMPLES_A_PROCESS + 1)
        yield [stack.enter_context(process()) for _ in range(count)]


@contextmanager
def process() -> Iterator[Worker]:
    """Not one of multiprocessing's, which would load the whole command and start a third to watch both."""

    def start(share: Share) -> AsyncIterator[dict[str, Outputs]]:
        assert child.stdin
        Path(folder, SHARE_FILE).write_bytes(pickle.dumps(share))
        with suppress(BrokenPipeError):  # its end is told below
            child.stdin.write(b"\n")
        return outputs()

    async def outputs() -> AsyncIterator[dict[str, Outputs]]:
        assert child.stdout
        while line := await asyncio.to_thread(child.stdout.readline):
            yield pickle.loads((path := Path(folder, line.decode().strip())).read_bytes())
            path.unlink()
        # Nobody asks for more than the last step.
        raise FallowError(f"a process that folds the samples ended with status {child.wait()}.")

    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="fallow-nodes-") as folder:
        command = [sys.executable, "-P", "-c", _PROGRAM, folder, str(gc.get_threshold()[0])]
        with Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, env=variables) as child:
            try:
                yield start
            finally:
                child.kill()
                child.wait()


async def _fold_here(share: Share) -> AsyncIterator[dict[str, Outputs]]:
    for outputs in fold_share(share):
        yield outputs
        await asyncio.sleep(0)


class NodeColumns:
    """Offer it the whole of the lifecycle topic's one partition, and then call `start`."""

    def __init__(self, shelves: dict[str, StoredSamples], sampled: Period, topics: Topics) -> None:
        self._shelves, self._sampled, self._topics = shelves, sampled, topics
        self._inbox = Inbox(topics.lifecycle, 0, LifecycleRecord, Cursor(0, [0]))
        self._rules: list[LifecycleRecord] = []
        self._changes: dict[str, Changes] = defaultdict(dict)
        self._for_all: list[tuple[int, msgspec.Raw]] = []  # the records that name no node, by minute

    def offer(self, message: Message) -> list[Message]:
        """Returns dead letters to send."""
        inbox = self._inbox
        letters = inbox.offer(inbox.next_offset, message.value or b"", 0)
        self._rules += inbox.take(0)
        while (minute_ms := inbox.first_minute_ms()) < LATEST_MS:
            for record in inbox.take(minute_ms):
                encoded = msgspec.Raw(msgspec.json.encode(record))
                if node := getattr(record, "node", None):
                    self._changes[node].setdefault(minute_ms, []).append(encoded)
                else:
                    self._for_all.append((minute_ms, encoded))
        return [letter.message(self._topics) for letter in letters]

    def start(self, workers: Sequence[Worker], advance: Callable[[float], None]) -> AsyncIterator[Message]:
        """Gives what the stage would send. `advance` is told of each number of milliseconds folded."""
        for own, (minute_ms, record) in product(self._changes.values(), self._for_all):
            own.setdefault(minute_ms, []).append(record)
        nodes, steps, started = sorted(self._changes), self._steps(), []
        for number, worker in enumerate(workers):
            changes = {
                node: by_step(self._changes.pop(node), steps) for node in nodes[number :: len(workers)]
            }
            shelves = {node: shelf for node, shelf in self._shelves.items() if node in changes}
            started.append(worker(Share(changes, shelves, self._rules, steps, self._sampled)))

        async def messages() -> AsyncIterator[Message]:
            for step in steps:
                outputs = ChainMap(*[await anext(each) for each in started])
                advance(step.end_ms - step.start_ms)
                in_order = heapq.merge(*(outputs[node] for node in nodes), key=itemgetter(0))
                for batch in pack(in_order, step.end_ms):
                    yield Message(self._topics.fleet, 0, None, batch)

        return messages()

    def _steps(self) -> list[Period]:
        """The other folds wait for the first and outlast the last, but each takes some work to start."""
        start_ms, end_ms = floor_to(self._sampled.start_ms, MINUTE_MS), self._sampled.closed_ms
        count = sqrt(_work(self._shelves, self._sampled) / len(self._shelves) / _WORK_TO_START_A_STEP)
        step_ms = min(ceil_to((end_ms - start_ms) // max(round(count), 1), HOUR_MS), DAY_MS)
        edges_ms = {*range(start_ms, end_ms, step_ms), end_ms}
        if len(edges_ms) > _MANY_STEPS:
            brief_ms = ceil_to(step_ms // 4, MINUTE_MS)
            edges_ms |= {start_ms + brief_ms, end_ms - brief_ms}
        return list(starmap(Period, pairwise(sorted(edges_ms))))


def _work(shelves: dict[str, StoredSamples], sampled: Period) -> int:
    parts = (shelf.between(*sampled) for shelf in shelves.values())
    return sum(part.samples() + _WORK_A_PIECE * len(part.entries) for part in parts)
