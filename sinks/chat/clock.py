"""The time, as something that can be replaced."""

import asyncio

from connectors.clock import now_ms


class Clock:
    def now_ms(self) -> int:
        return now_ms()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
