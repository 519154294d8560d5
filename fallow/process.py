"""How the process runs, takes signals, and ends."""

import asyncio
import ctypes
import logging
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop

from common.errors import FallowError
from common.words import printable
from fallow.logs import is_logging_json

T = TypeVar("T")

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_KIB, _MIB = 2**10, 2**20
STOP_SECONDS = 25  # a kubelet allows 30 by default


def run_until_signalled(work: Coroutine[Any, Any, T]) -> T | None:
    """The first SIGINT or SIGTERM cancels the work, so that it can tidy up. A second ends the process.

    So does the end of STOP_SECONDS. Nothing that Fallow stores needs a tidy end.
    """
    last_resort = threading.Timer(STOP_SECONDS, _give_up)
    last_resort.daemon = True
    reporters: list[threading.Timer] = []

    async def supervise() -> T | None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

        def stop(_number: int, _frame: object) -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            last_resort.start()
            signal.alarm(STOP_SECONDS + 3)  # in case even that thread cannot run
            loop.call_soon_threadsafe(task.cancel)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        try:
            return await task
        except asyncio.CancelledError:
            return None
        except Exception as error:  # asyncio next waits for every task, and Faust's may outlive a crash
            reporters.append(reporter := threading.Timer(STOP_SECONDS, _exit_with, [error]))
            reporter.start()
            raise

    # As a policy, so that Faust's consumer thread gets such a loop too.
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    try:
        return asyncio.run(supervise())
    finally:
        for reporter in reporters:
            reporter.cancel()


def _exit_with(error: Exception) -> None:
    with exit_on_error():
        raise error


def _give_up() -> None:
    try:
        log.error("still not stopped %d s after the signal. The process ends now.", STOP_SECONDS)
    finally:
        os._exit(1)


def tune_heap() -> None:
    """So that glibc keeps less of what is freed. Python's small objects live elsewhere, and cannot use it."""
    _set_malloc({_M_MMAP_THRESHOLD: 128 * _KIB})  # it would rise to the largest block that was ever freed


def reuse_freed_memory() -> None:
    """Else a fifth of a large report's time goes on touching fresh pages. Call it before polars is loaded."""
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1")
    _set_malloc({_M_MMAP_THRESHOLD: 32 * _MIB, _M_TRIM_THRESHOLD: 256 * _MIB})


def _set_malloc(options: dict[int, int]) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # one for each thread gains nothing under the GIL
        for option, value in options.items():
            mallopt(option, value)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turns the errors that a person can act on into a line of text. Anything else is a bug."""
    try:
        yield
    except Exception as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        from_kafka = type(error).__module__ == "aiokafka.errors"  # by name, since few commands load it
        if not (from_kafka or isinstance(error, FallowError | OSError | sqlite3.OperationalError)):
            log.critical("stopped by an unexpected error", exc_info=error)
        elif is_logging_json():
            log.critical("%s", error)
        elif not isinstance(error, BrokenPipeError):
            said = (
                f"{error.filename}: {error.strerror}"
                if isinstance(error, OSError) and error.filename
                else str(error)
            )
            print("error:", "\n".join(map(printable, said.split("\n"))), file=sys.stderr, flush=True)
        # A Kafka client's thread may outlive a failure, and would keep the process from ending.
        os._exit(1)
