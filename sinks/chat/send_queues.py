"""Runs one job at a time for each destination, and backs off from those that fail."""

import asyncio
import logging
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from common import metrics
from common.times import HOUR_MS, MINUTE_MS, SECOND_MS
from sinks.chat.clock import Clock

log = logging.getLogger(__name__)

_PACE_MS = SECOND_MS  # Slack takes a message a second in each channel, and Teams four
_LONGEST_BACKOFF_MS = 5 * MINUTE_MS
_MOST_JOBS_A_SERVICE = 4


class Failure(Exception):
    """A request failed. Unlike the libraries' errors, this one is safe to log: it has no token and no URL."""

    def __init__(
        self, reason: str, *, wait_ms: int = 0, refused: bool = False, own_fault: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.wait_ms = wait_ms  # as the server asked
        self.refused = refused  # it surely had no effect
        self.own_fault = own_fault  # other requests to the same place may succeed


class SendJob(NamedTuple):
    service: str
    lane: str
    subject: str
    run: Callable[[], Awaitable[None]]
    only_reads: bool = False  # so its success does not show that the destination is well again


@dataclass
class _Wait:
    until_ms: int = 0
    failures: int = 0


class SendQueues:
    """There is no queue. Jobs are offered again each second, so none says what has stopped being true."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._running: dict[asyncio.Task[None], SendJob] = {}
        self._waits: dict[str, _Wait] = {}  # of lanes and of subjects

    def offer(self, jobs: list[SendJob]) -> None:
        now_ms = self._clock.now_ms()
        wanted = {key for job in (*jobs, *self._running.values()) for key in (job.lane, job.subject)}
        self._waits = {
            key: wait for key, wait in self._waits.items() if key in wanted or wait.until_ms > now_ms
        }
        busy = {key for job in self._running.values() for key in (job.lane, job.subject)}
        busy |= {key for key, wait in self._waits.items() if wait.until_ms > now_ms}
        load = Counter(job.service for job in self._running.values())
        for job in jobs:
            if busy.isdisjoint((job.lane, job.subject)) and load[job.service] < _MOST_JOBS_A_SERVICE:
                busy |= {job.lane, job.subject}
                load[job.service] += 1
                task = asyncio.create_task(self._run(job, now_ms))
                self._running[task] = job
                task.add_done_callback(self._running.pop)

    async def finish(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await self.finish()

    async def _run(self, job: SendJob, started_ms: int) -> None:
        try:
            await job.run()
        except Exception as error:
            failure = error if isinstance(error, Failure) else Failure(describe(error), own_fault=True)
            wait = self._waits.setdefault(job.subject if failure.own_fault else job.lane, _Wait())
            wait.failures += 1
            metrics.CHAT_FAILURES.add(job.service)
            wait_ms = max(failure.wait_ms, backoff_ms(wait.failures))
            wait.until_ms = self._clock.now_ms() + wait_ms
            place = job.lane if job.lane == job.service else f"{job.service} {job.lane}"
            log.warning("%s: %s. Trying again in %d s.", place, failure, wait_ms // SECOND_MS)
        else:
            self._waits.pop(job.subject, None)
            failures = self._waits.get(job.lane, _Wait()).failures if job.only_reads else 0
            self._waits[job.lane] = _Wait(started_ms + _PACE_MS, failures)


def backoff_ms(failures: int) -> int:
    return min(SECOND_MS << min(failures, 20), _LONGEST_BACKOFF_MS)


def retry_after_ms(headers: Mapping[str, str]) -> int:
    seconds = headers.get("Retry-After", "").strip()
    return min(int(seconds[:9]) * SECOND_MS, HOUR_MS) if seconds.isdecimal() else 0


def describe(error: BaseException) -> str:
    """Names an unforeseen error and its place, without the message, which might quote a secret."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return f"{type(error).__name__} at {', '.join(f'{frame.filename}:{frame.lineno}' for frame in frames)}"
