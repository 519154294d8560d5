"""Stops a role whose clock is wrong, before it has promised or done anything by it.

The API server's clock counts as right, since it dates the pods. Between two readings of it, and where there
is none, the monotonic clock carries it on, so a step shows at once.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from common.errors import FallowError
from common.times import SECOND_MS, Duration, format_time
from connectors.clock import Backoff, now_ms
from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, Kubernetes

log = logging.getLogger(__name__)

MAX_SKEW_MS = 30 * SECOND_MS
_READ_EVERY_SECONDS = 60
_CHECK_EVERY_SECONDS = 10


class ClockCheck:
    def __init__(self) -> None:
        self._is_set = asyncio.Event()
        # The least and the most that the right time can be ahead of the monotonic clock.
        self._least_ms = self._most_ms = now_ms() - _monotonic_ms()
        self._reference = "its own time at the start"

    async def check(self) -> None:
        await self._is_set.wait()
        before_ms, own_ms, after_ms = _monotonic_ms(), now_ms(), _monotonic_ms()
        ahead_ms, behind_ms = own_ms - after_ms - self._most_ms, before_ms + self._least_ms - own_ms
        if (off_ms := max(ahead_ms, behind_ms)) > MAX_SKEW_MS:
            raise FallowError(
                f"this machine's clock says {format_time(own_ms)}, which is {Duration(off_ms)} "
                f"{'ahead of' if ahead_ms > 0 else 'behind'} {self._reference}. The limit is "
                f"{Duration(MAX_SKEW_MS)}. Set the wrong clock right, as with NTP, and start the role again."
            )

    async def follow(self, api: Kubernetes | None) -> None:
        backoff = Backoff(longest_seconds=5)
        while api:
            try:
                await self._read(api)
            except REQUEST_ERRORS as error:
                # A role that is turned away says so better by itself.
                is_refused = isinstance(error, ApiError) and error.status in (401, 403, 404)
                if not (is_refused or self._is_set.is_set()):
                    log.warning("cannot ask %s the time: %s", api.host, str(error) or "timed out")
                    await backoff.wait()
                    continue
            self._is_set.set()
            await asyncio.sleep(_READ_EVERY_SECONDS)
        self._is_set.set()

    async def keep_checking(self) -> None:
        """After a step back a connector would else sleep, with no word, until its next tick comes round."""
        while True:
            await self.check()
            await asyncio.sleep(_CHECK_EVERY_SECONDS)

    async def _read(self, api: Kubernetes) -> None:
        asked_ms = _monotonic_ms()
        if (server_ms := await api.time_ms()) is not None:
            self._least_ms, self._most_ms = server_ms - _monotonic_ms(), server_ms + SECOND_MS - asked_ms
            self._reference = f"that of {api.host}"


@asynccontextmanager
async def keeping_time(api: Kubernetes | None) -> AsyncIterator[ClockCheck]:
    keeper = ClockCheck()
    async with asyncio.TaskGroup() as tasks:
        chores = tasks.create_task(keeper.follow(api)), tasks.create_task(keeper.keep_checking())
        yield keeper
        for chore in chores:
            chore.cancel()


async def right_time_ms(api: Kubernetes) -> int:
    """For a command on a person's own machine: its time, or the nearest that the API server's allows."""
    asked_ms = _monotonic_ms()
    with suppress(ApiError):  # a proxy may keep people from asking
        if (server_ms := await api.time_ms()) is not None:
            return min(max(now_ms(), server_ms), server_ms + SECOND_MS + _monotonic_ms() - asked_ms)
    return now_ms()


def _monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
