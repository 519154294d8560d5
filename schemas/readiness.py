"""What stands between this process and its work. The roles say so here, and /readyz answers from it.

A check is named after its role, or after something that all roles need.
"""

import math
import time

# By check: why it fails, and from when on.
CHECKS: dict[str, tuple[str, float]] = {}


def fail(check: str, why: str) -> None:
    CHECKS[check] = why, -math.inf


def confirm(check: str, *, for_seconds: float = math.inf, then: str = "") -> None:
    """One that holds only for a while also catches a request that hangs. `then` says what that means."""
    CHECKS[check] = then, time.monotonic() + for_seconds


def troubles() -> dict[str, str | None]:
    """None for each check that passes."""
    now = time.monotonic()
    return {check: why if now >= since else None for check, (why, since) in CHECKS.copy().items()}
