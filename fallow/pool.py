"""Processes to share out work that one core would take long over. None outlives the command."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

_MOST_PROCESSES = 3  # each takes its own memory


@contextmanager
def process_pool() -> Iterator[Executor]:
    # Not forked, because this process has threads.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), context, _follow_parent)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # Ctrl-C reaches the whole group, and is the parent's to handle
    threading.Thread(target=end_with_parent, daemon=True).start()
