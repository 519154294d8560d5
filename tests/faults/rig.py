"""Feeds the simulated day to a running pipeline, a slice for each fault, so that every fault meets work."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial

from common.times import MINUTE_MS, floor_to
from tests.faults import recovery
from tests.faults.check import gather_evidence
from tests.faults.day import PROVISIONAL_MINUTES
from tests.faults.run import until

_SENDS = 4  # for each third of a slice
_SHORTEST_THIRD_MS = (PROVISIONAL_MINUTES + 1) * MINUTE_MS


class Rig:
    """A fault is a coroutine that takes the rig. It waits for `midway`, strikes, and later repairs."""

    def __init__(self, run, day, probe):
        self.run = run
        self.probe = probe
        self.workers = []
        self.ledger = None
        self._day = day
        self._plan = deque()
        self._fed_ms = 0
        self._thirds_ms = deque()
        self._slice_end_ms = 0
        self._feeding = None
        self._hurry = asyncio.Event()

    async def suffer(self, counts):
        """Injects each fault that many times, in a seeded order, and then gathers the evidence."""
        plan = self._plan = deque(self.run.shuffled(counts))
        await self._send_until(self._day.start_ms + MINUTE_MS)
        await self._settle()
        while plan:
            self._cut_slice(faults_left=len(plan))
            fault = plan.popleft()
            self.run.note(fault.__name__)
            with recovery.timed(self.run):
                try:
                    await fault(self)
                except recovery.Missed:
                    plan.append(fault)
                self._hurry.set()
                await self._feeding
                await self._settle()
        await self._send_until(self._day.end_ms)
        await self._settle()
        self.run.evidence.append(await gather_evidence(self.probe, self.run.folder / "replay"))

    def then(self, fault):
        """Makes it the next one."""
        self._plan.appendleft(fault)

    async def midway(self, *, booking=False):
        """Returns at a random instant of the work on new input, and says if that work is unfinished.

        The work is the workers', or with `booking` the ledger's. More input follows during the fault.
        """
        probe = self.probe
        await self._feed(self._thirds_ms.popleft())
        await until(self._has_folded_all, "the start of a slice to be folded", 0.02)
        if booking:
            await probe.until_booked()
        ledger_end = probe.ledger_end
        await self._feed(self._thirds_ms.popleft())
        if booking:
            await until(lambda: probe.ledger_end > ledger_end, "a new statement", 0.01)
        await self.run.pause(0.1)
        self._feeding = self.run.in_background(self._feed(self._thirds_ms.popleft(), slowly=True))
        recovery.strike()
        return not (await probe.has_booked_all() if booking else self._has_folded_all())

    async def feed_ahead(self):
        """Instead of `midway`, for a fault that is in place before the input comes."""
        recovery.strike()
        await self._feed(self._thirds_ms[1])
        self._feeding = self.run.in_background(self._feed(self._thirds_ms[2], slowly=True))

    async def until_folded(self, what):
        """Of the whole slice, so of input that came after the fault too."""
        self._hurry.set()
        await until(lambda: self.probe.folded_ms >= floor_to(self._slice_end_ms, MINUTE_MS), what)

    async def is_at_rest(self):
        return self._has_folded_all() and await self.probe.has_booked_all()

    def _has_folded_all(self):
        return self.probe.folded_ms >= floor_to(self._fed_ms, MINUTE_MS)

    async def _settle(self):
        await until(self._has_folded_all, "the workers to catch up")
        await self.probe.until_booked()
        for role, check in [*((worker, "worker") for worker in self.workers), (self.ledger, "ledger")]:
            await until(partial(role.is_ready, check), f"{role.name} to be ready", 0.3)

    def _cut_slice(self, faults_left):
        # Some of the day is kept for the faults that are added to the plan on the way.
        left_ms = self._day.end_ms - self._fed_ms
        third_ms = max(_SHORTEST_THIRD_MS, left_ms // (faults_left + faults_left // 4 + 2) // 3)
        assert 3 * third_ms < left_ms, "the day is too short for so many faults"
        self._thirds_ms = deque(self._fed_ms + count * third_ms for count in (1, 2, 3))
        self._slice_end_ms = self._thirds_ms[-1]
        self._hurry.clear()

    async def _feed(self, until_ms, *, slowly=False):
        """The cuts fall anywhere, so that a minute's records are often in several messages."""
        cuts_ms = self.run.chance.sample(range(self._fed_ms + 1, until_ms), _SENDS - 1)
        for cut_ms in [*sorted(cuts_ms), until_ms]:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), 1 if slowly else 0.02)
            await self._send_until(cut_ms)

    async def _send_until(self, until_ms):
        await self.probe.send(list(self._day.messages(self._fed_ms, until_ms)))
        self._fed_ms = until_ms
