"""Follows memory and the size of each part's state through a simulated week of pod churn.

The fleet of `benchmarks.fleet`, by default 128 GPUs sampled once a minute with 1% of pods replaced each
minute, goes through the Kubernetes connector's joins and the in-process runner on SQLite. After each
hour the ledger books what is new and the dashboard's read model catches up. Nothing is restarted.

A part's size is that of all the objects that it can reach, the folds' views included. Three histories grow
on purpose until they reach a limit, and are shown apart: the connector's last 100,000 UIDs that have ended,
advice's week of pods, and the dashboard's 30 days of trends and jobs and 50,000 actions.

The second table accounts for the whole process. A leak that no part can reach would show in `other`: all
that is in use, less the parts, the histories and SQLite. `spare` is freed, and kept by the allocators. A
child process walks the objects, so the walk adds nothing here.
"""

import argparse
import asyncio
import gc
import multiprocessing
import sqlite3
import sys
import tempfile
import types
from collections import deque
from contextlib import asynccontextmanager, closing
from itertools import islice
from pathlib import Path

from msgspec import Struct

from benchmarks.fleet import Feed, Fleet, minutes, settings_of
from benchmarks.heap import Heap, heap
from common.recent_ids import RecentIds
from common.times import LATEST_MS, MINUTE_MS
from connectors.bus.sqlite import SqliteBus
from connectors.kubernetes.records import Records
from fallow.dashboard.model import Model
from fallow.process import tune_heap
from fallow.run import OBJECTS_BETWEEN_COLLECTIONS
from fallow.storage import ledger_location, topic_specs, topics_file
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from sinks.view.jobs import JobHistory
from sinks.view.log import Log
from sinks.view.trend import Trend
from streams.advice.history import History
from streams.runtime import checkpoints
from streams.runtime.local_runner import run_local

_HISTORIES = RecentIds, History, Trend, JobHistory, Log
_NOT_STATE = type, types.ModuleType, types.FunctionType, types.MethodType, SqliteBus, Ledger, asyncio.Lock


def reachable(root, *, apart=_HISTORIES):
    """Each object once. Those of the types in `apart` are given, but not looked into."""
    seen, waiting = {}, [root]
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, _NOT_STATE):
            continue
        seen[id(each)] = each
        if isinstance(each, apart):
            continue
        if isinstance(each, dict):
            waiting += [*each, *each.values()]
        elif isinstance(each, list | tuple | set | frozenset | deque):
            waiting += each
        names = each.__struct_fields__ if isinstance(each, Struct) else getattr(each, "__slots__", ())
        waiting += [getattr(each, name, None) for name in names]
        waiting += getattr(each, "__dict__", {}).values()
    return list(seen.values())


def size_bytes(objects):
    return sum(map(sys.getsizeof, objects))


class Pipeline:
    def __init__(self, fleet, settings, bus, ledger):
        self._topics, self._bus, self._ledger = settings.topics(), bus, ledger
        self._records, self._feed = Records(settings), Feed(bus, settings)
        self._minutes, self._model = (
            minutes(fleet, settings, self._records),
            Model(settings, bus, simulated=True),
        )
        self._stages = []
        self.worker = asyncio.create_task(run_local(bus, self._topics, watch=self._watch))

    def _watch(self, stages):
        self._stages = list(stages)

    async def run_an_hour(self):
        for minute in islice(self._minutes, 60):
            await self._feed.write(minute, every_ms=MINUTE_MS)
        while not self._stages or self._stages[-1].folded_until_ms <= minute.start_ms:
            assert not self.worker.done(), self.worker.exception()
            await asyncio.sleep(0.01)
        assert not await book_topic(self._bus, self._topics, self._ledger)
        await self._model.catch_up()
        await self._bus.archive(
            self._topics.ledger, LATEST_MS
        )  # without the usual wait, which is by the clock

    def parts(self):
        names = (type(stage).__name__.removesuffix("Stage").lower() for stage in self._stages)
        return {
            "connector": self._records,
            **dict(zip(names, self._stages, strict=True)),
            "dashboard": self._model,
        }

    def sizes_bytes(self):
        """Of the parts, and of the histories. What several share counts for the first."""
        parts, counted = {name: reachable(part) for name, part in self.parts().items()}, set()

        def own_bytes(objects):
            own = [each for each in objects if id(each) not in counted]
            counted.update(map(id, own))
            return size_bytes(own)

        sizes = {name: own_bytes(objects) for name, objects in parts.items()}
        owners = {"ended UIDs": "connector", "advice": "consolidation", "trends": "dashboard"}
        return sizes, {
            name: own_bytes(reachable([each for each in parts[of] if isinstance(each, _HISTORIES)], apart=()))
            for name, of in owners.items()
        }

    async def checkpoint_bytes(self):
        tables = [
            await checkpoints.read_table(self._bus, each.checkpoint_topic, [0]) for each in self._stages
        ]
        return sum(len(value) for table in tables for value in table.values())


def in_a_child(work):
    forks = multiprocessing.get_context("fork")
    answers = forks.SimpleQueue()
    (child := forks.Process(target=lambda: answers.put(work()))).start()
    child.join()
    assert child.exitcode == 0
    return answers.get()


@asynccontextmanager
async def running(fleet, folder: Path):
    settings = settings_of(state_dir=str(folder), dcgm={"interval": "1m"})
    with (
        closing(SqliteBus(topics_file(settings), topic_specs(settings), durable=False)) as bus,
        closing(Ledger(ledger_location(settings))) as ledger,
    ):
        pipeline = Pipeline(fleet, settings, bus, ledger)
        try:
            yield pipeline
        finally:
            pipeline.worker.cancel()


def disk_use(folder, gpu_days):
    with closing(sqlite3.connect(folder / "topics.db")) as db:
        query = "SELECT substr(topic, instr(topic, '.') + 1), sum(length(value)) FROM messages GROUP BY 1"
        sizes = dict(db.execute(query))
    for name in "archive/*/*", "ledger.db":
        sizes[name] = sum(file.stat().st_size for file in folder.glob(name))
    return ", ".join(f"{name} {size / 1000 / gpu_days:.1f}" for name, size in sizes.items())


def print_table(title, days):
    """In kB, with the mean growth of a day in the last half."""
    half = len(days) // 2
    growth = {name: (size - days[-1 - half][name]) / (half or 1) for name, size in days[-1].items()}
    print(f"\n{title}\n{'day':>6}" + "".join(f"{name:>14}" for name in growth))
    for label, sizes in (*enumerate(days, 1), ("a day", growth)):
        print(f"{label:>6}" + "".join(f"{each / 1000:14,.0f}" for each in sizes.values()))


async def measure(options, folder):
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    tune_heap()
    fleet, states, processes = Fleet(options.gpus, churn=options.churn, waiting=2, karpenter=True), [], []
    print(
        f"{options.gpus:,} simulated GPUs under Karpenter, and {len(fleet.places):,} pods. Sizes are in kB."
    )
    async with running(fleet, folder) as pipeline:
        for _ in range(options.days):
            for _ in range(24):
                await pipeline.run_an_hour()
            gc.collect()  # or what is in use would have up to OBJECTS_BETWEEN_COLLECTIONS dead objects
            (in_use, *rest), (parts, histories) = heap(), in_a_child(pipeline.sizes_bytes)
            states.append(parts | histories | {"checkpoints": await pipeline.checkpoint_bytes()})
            known = {"parts": sum(parts.values()), "histories": sum(histories.values())}
            other = {"other": in_use - sum(known.values())}
            processes.append(known | other | dict(zip(Heap._fields[1:], rest, strict=True)))
    print_table("The parts and the histories", states)
    print_table("The process", processes)
    print(f"\nOn disk, in kB a GPU-day: {disk_use(folder, options.gpus * options.days)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpus", type=int, default=128)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--churn", type=float, default=0.01, help="the share of pods replaced each minute")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
