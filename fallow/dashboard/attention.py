"""Lets the dashboard rest while nobody looks, since drawing a large cluster costs as much as folding it."""

import asyncio
import math
import time

WATCHED_SECONDS = 90  # after a request; three of a page's usual refreshes
REST_SECONDS = 300  # so that the first visitor does not wait for hours of the topics to be read


class Attention:
    def __init__(self, *, may_rest: bool) -> None:
        self._may_rest = may_rest
        self._visited_at = time.monotonic()
        self._visited = asyncio.Event()
        self.is_deserted = False  # a whole rest has passed, and nobody has come since

    def desert(self) -> None:
        self._visited_at, self.is_deserted = -math.inf, self._may_rest

    def notice_visit(self) -> bool:
        """Returns whether it ends a rest."""
        was_resting = self._is_resting()
        self._visited_at, self.is_deserted = time.monotonic(), False
        self._visited.set()
        return was_resting

    async def rest(self) -> None:
        """Returns at once while somebody looks, and else when somebody does, or after a few minutes."""
        if self._is_resting():
            self._visited.clear()
            try:
                await asyncio.wait_for(self._visited.wait(), REST_SECONDS)
            except TimeoutError:
                self.is_deserted = not self._visited.is_set()

    def _is_resting(self) -> bool:
        return self._may_rest and time.monotonic() - self._visited_at > WATCHED_SECONDS
