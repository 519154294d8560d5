"""Shows how far a long command has come: as bars on a terminal, and otherwise as a line now and then."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, ProgressColumn, Task
from rich.text import Text

LINE_SECONDS = 10.0


class _WaitColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(task.fields.get("wait", ""))


def show_wait(progress: Progress, wait: str) -> None:
    """Says beside the newest task what it is waiting for, or with an empty text nothing."""
    for task in progress.task_ids[-1:]:
        progress.update(task, wait=wait)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    errors, ended = Console(stderr=True), threading.Event()

    def write_lines() -> None:
        while not ended.wait(LINE_SECONDS):
            beside = [task for task in progress.tasks[-2:-1] if 0 < round(task.percentage) < 100]
            for task in beside + progress.tasks[-1:]:
                parts = f"{task.description}: {task.percentage:.0f}%", task.fields.get("wait")
                errors.print(Text(", ".join(filter(None, parts))), soft_wrap=True)

    columns = *Progress.get_default_columns(), _WaitColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        if not errors.is_terminal:
            threading.Thread(target=write_lines, daemon=True).start()
        try:
            yield progress
        finally:
            ended.set()


@contextmanager
def shown_task(doing: str) -> Iterator[Callable[[float], None]]:
    """Yields what takes each further share of the work. The bar only pulses until the first."""
    with shown_progress() as progress:
        task = progress.add_task(doing, total=None)
        yield lambda share: progress.update(task, total=1, advance=share)
