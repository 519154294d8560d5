"""Whether the process is wedged, and whether it can do its work."""

import asyncio
import time

from connectors.clock import now_ms
from schemas import metrics, readiness

_BEAT_SECONDS = 1


class Heartbeat:
    """Beats on the event loop, and is asked from another thread, which still runs when the loop does not."""

    def __init__(self, max_stall_seconds: float) -> None:
        self._max_stall_seconds = max_stall_seconds
        self._beat()

    def _beat(self) -> None:
        self._beat_at = time.monotonic()
        metrics.HEARTBEAT.set(now_ms())
        self._next = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def close(self) -> None:
        self._next.cancel()

    def trouble(self) -> str | None:
        stalled_seconds = time.monotonic() - self._beat_at
        return f"blocked for {stalled_seconds:.0f} s" if stalled_seconds > self._max_stall_seconds else None


def health_checks(heartbeat: Heartbeat) -> dict[str, str | None]:
    """Only what a restart may cure. It does nothing for a dependency that is down."""
    return {"loop": heartbeat.trouble()}


def readiness_checks(heartbeat: Heartbeat) -> dict[str, str | None]:
    return health_checks(heartbeat) | readiness.troubles()
