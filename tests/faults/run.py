"""What one scenario has to work with, and its record of what it did."""

import asyncio
import inspect
import random
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

from tests.faults import recovery

PATIENCE_SECONDS = 600  # it only keeps a failure from hanging


class Run:
    def __init__(self, name, folder, seed, limit_seconds):
        self.name = name
        self.folder = folder
        self.chance = random.Random(f"{seed}/{name}")
        self.stack = AsyncExitStack()
        self.injected = Counter()  # by kind of fault
        self.in_flight = Counter()  # of those, the ones that met unfinished work
        self.recoveries = defaultdict(list)  # the seconds that each took, by kind too
        self.limit_seconds = limit_seconds
        self.stop_seconds = []  # from SIGTERM to the end, while a peer was silent
        self.compared = Counter()
        self.exits = Counter()  # of roles that stopped by themselves, by their last line
        self.remarks = []
        self.failures = []
        self.evidence = []  # one for each pipeline
        folder.mkdir(parents=True)

    def note(self, text):
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%H:%M:%S"), text, file=log)

    def count(self, kind, *, in_flight):
        recovery.counted(kind)
        self.injected[kind] += 1
        self.in_flight[kind] += in_flight

    def expect(self, is_true, failure):
        """Unlike an assertion it goes on, since a long run should show all that it has found."""
        if not is_true:
            self.failures.append(failure)

    def shuffled(self, counts):
        plan = [fault for fault, count in counts.items() for _ in range(count)]
        self.chance.shuffle(plan)
        return plan

    async def pause(self, most_seconds):
        await asyncio.sleep(self.chance.uniform(0, most_seconds))

    async def enter(self, server):
        """Starts one of tests/support's servers, without holding up the other scenarios."""
        return await asyncio.to_thread(self.stack.enter_context, server)

    def in_background(self, work):
        task = asyncio.create_task(work)

        async def end():
            task.cancel()
            (result,) = await asyncio.gather(task, return_exceptions=True)
            if isinstance(result, Exception):
                raise result

        self.stack.push_async_callback(end)
        return task


async def until(look, what, every_seconds=0.1):
    """Returns the first true result of `look()`, which may be a coroutine."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := await result if inspect.isawaitable(result := look()) else result):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(every_seconds)
    return found
