"""Shows how far a long command has come: as bars on a terminal, and otherwise as a line now and then."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

LINE_SECONDS = 10.0


@contextmanager
def shown_progress() -> Iterator[Progress]:
    errors, ended = Console(stderr=True), threading.Event()

    def write_lines() -> None:
        while not ended.wait(LINE_SECONDS):
            for task in progress.tasks[-1:]:
                errors.print(f"{task.description}: {task.percentage:.0f}%", highlight=False)

    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        if not errors.is_terminal:
            threading.Thread(target=write_lines, daemon=True).start()
        try:
            yield progress
        finally:
            ended.set()
