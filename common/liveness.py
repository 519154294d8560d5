"""Which of this process's loops have stopped turning. /healthz answers from it.

A turn counts whether it found work, found none, or heard that a peer is down. Every call to a peer has a
deadline, so only Kafka, for which the roles wait, can hold a sound loop up. `excuse` is for that.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Loop:
    pause_seconds: float
    beat_at: float
    is_stuck: bool = False


_LOOPS: dict[str, _Loop] = {}
_CURRENT: ContextVar[str] = ContextVar("loop", default="")


@contextmanager
def watched(name: str, *, pause_seconds: float = 0) -> Iterator[None]:
    """`pause_seconds` is how long the loop may rest, or wait for one answer."""
    _LOOPS[name] = _Loop(pause_seconds, time.monotonic())
    outer = _CURRENT.set(name)
    try:
        yield
    finally:
        _CURRENT.reset(outer)
        _LOOPS.pop(name, None)


def beat(name: str | None = None) -> None:
    """By default for the loop that the caller works for, so that a long turn can show that it moves."""
    if loop := _LOOPS.get(name or _CURRENT.get()):
        loop.beat_at, loop.is_stuck = time.monotonic(), False


def excuse() -> None:
    for name in _LOOPS:
        beat(name)


def overdue(seconds: float) -> list[str]:
    now = time.monotonic()
    return [name for name, loop in _LOOPS.items() if now - loop.beat_at > loop.pause_seconds + seconds]


def condemn(overdue_seconds: float) -> list[str]:
    """Returns those that are newly taken to be stuck, which they are until their next beat."""
    names = [name for name in overdue(overdue_seconds) if not _LOOPS[name].is_stuck]
    for name in names:
        _LOOPS[name].is_stuck = True
    return names


def trouble() -> str | None:
    stuck = [name for name, loop in _LOOPS.copy().items() if loop.is_stuck]
    return f"no progress in {', '.join(stuck)}" if stuck else None
