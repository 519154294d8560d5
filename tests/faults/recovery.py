"""Times each fault from its strike until all is well, less the time that the suite holds a peer away."""

import time
from contextlib import contextmanager
from contextvars import ContextVar

LIMIT_SECONDS = 120

_CURRENT = ContextVar("recovery")  # of the fault that this task injects


class Missed(Exception):
    """The fault came too late to touch anything. It is not counted."""


class _Recovery:
    def __init__(self):
        self.kinds = []  # of the faults that were counted meanwhile
        self.struck_at = None
        self.held_seconds = 0


@contextmanager
def timed(run):
    """Around a fault, and the wait until what it struck is at work again."""
    _CURRENT.set(recovery := _Recovery())
    yield
    if recovery.kinds:
        seconds = time.monotonic() - recovery.struck_at - recovery.held_seconds
        for kind in recovery.kinds:
            run.recoveries[kind].append(seconds)
            run.note(f"{seconds:.1f} s to recover from {kind}")
            run.expect(seconds <= run.limit_seconds, f"it took {seconds:.0f} s to recover from {kind}")


def strike():
    """Of two strikes in one fault, the first counts."""
    recovery = _CURRENT.get()
    recovery.struck_at = recovery.struck_at or time.monotonic()


def counted(kind):
    _CURRENT.get().kinds.append(kind)


@contextmanager
def held():
    """While the suite keeps a peer or a role away, nothing can recover."""
    strike()
    began = time.monotonic()
    yield
    _CURRENT.get().held_seconds += time.monotonic() - began
