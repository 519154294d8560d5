"""Gives each query a deadline, and tells a slow server from a silent one by asking it something easy."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from typing import NamedTuple, TypeVar

import aiohttp

from common.errors import FallowError

T = TypeVar("T")


class Limits(NamedTuple):
    """In seconds."""

    remark: float = 5  # a query that takes longer is shown, and the server is probed
    probe: float = 20
    first_query: float = 60  # so that a connection that has gone silent is soon replaced
    query: float = 120  # once one has timed out. Prometheus gives up then too.
    first_silence: float = 60
    silence: float = 90  # once it has answered, since there is then work to lose


LIMITS = Limits()


class Patience:
    def __init__(
        self, server: str, probe: Callable[[], Awaitable[object]], tell: Callable[[str], None]
    ) -> None:
        """`tell` is given what is being waited for, and an empty text once that is over."""
        self._server, self._probe, self._tell = server, probe, tell
        self._query_seconds, self._silence_seconds = LIMITS.first_query, LIMITS.first_silence
        self._silent_since = inf  # by the loop's clock
        self._has_probe_failed = False  # since then
        self._probing: asyncio.Task[None] | None = None

    async def wait_for(self, answer: Awaitable[T], about: str) -> T:
        """Raises TimeoutError if this query is late, and FallowError if the server answers nothing at all."""
        task, clock = asyncio.ensure_future(answer), asyncio.get_running_loop().time
        began, has_told = clock(), False
        self._silent_since = min(self._silent_since, began)
        try:
            while not (await asyncio.wait([task], timeout=LIMITS.remark))[0]:
                self._silent_since = min(self._silent_since, clock() - LIMITS.remark)
                silence = clock() - self._silent_since
                if self._has_probe_failed and silence >= self._silence_seconds:
                    raise FallowError(
                        f"{self._server} has not answered for {silence:.0f} seconds, about {about} or even a "
                        "trivial query. Check that it is up, and any proxy or port-forward on the way."
                    )
                if (waited := clock() - began) >= self._query_seconds:
                    self._query_seconds = LIMITS.query
                    raise TimeoutError(f"no answer about {about} in {waited:.0f} seconds")
                self._tell(f"waiting {waited:.0f} s for {self._server} to answer about {about}")
                has_told = True
                if not self._probing or self._probing.done():
                    self._probing = asyncio.create_task(self._listen())
            if not isinstance(task.exception(), TimeoutError):
                self._heard()
            return task.result()
        finally:
            if has_told:
                self._tell("")
            await _stop(task)

    async def close(self) -> None:
        if self._probing:
            await _stop(self._probing)

    async def _listen(self) -> None:
        try:
            async with asyncio.timeout(LIMITS.probe):
                await self._probe()
        except (aiohttp.ClientError, OSError, ValueError):
            self._has_probe_failed = True
        else:
            self._heard()

    def _heard(self) -> None:
        self._silent_since, self._silence_seconds = inf, LIMITS.silence
        self._has_probe_failed = False


async def _stop(task: "asyncio.Future[T]") -> None:
    if task.cancel():
        await asyncio.wait([task])
    if not task.cancelled():
        task.exception()  # or it would be logged as unseen
