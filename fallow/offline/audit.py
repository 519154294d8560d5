"""`fallow audit`: folds what Prometheus remembers, as `backtest` does too, and writes what a replay would."""

import ctypes
import tempfile
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.progress import Progress

from common.words import printable
from connectors.history.recording import History, Sources, write_history
from connectors.recording.period import Period
from fallow.offline.pipeline import Source, folded_here, unused_prices
from fallow.progress import show_wait
from schemas.settings.config import Settings

if TYPE_CHECKING:
    from fallow.report.summary import Summary


@asynccontextmanager
async def history_of(
    sources: Sources,
    period: Period,
    settings: Settings,
    progress: Progress,
    *,
    labels: Collection[str] = (),
) -> AsyncIterator[tuple[History, Source]]:
    """Until the context ends, the source can be folded any number of times, over any part of its period."""

    def begin(name: str, total: float) -> Callable[[float], None]:
        return partial(progress.advance, progress.add_task(name, total=total))

    with tempfile.TemporaryDirectory(prefix="fallow-history-") as name:
        folder = Path(name)
        tell = partial(show_wait, progress)
        history = await write_history(
            folder, settings, sources, period, labels=labels, begin=begin, tell=tell
        )
        _return_freed_memory()
        yield history, Source(folder, *history.period, parsed=history.parsed)


def _return_freed_memory() -> None:
    """glibc would keep the room of the pages that were read, while other processes need theirs to fold."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


async def audit(
    history: History, source: Source, out: Path, settings: Settings, progress: Progress
) -> "Summary":
    """Nothing in `out` is replaced unless the whole audit succeeds."""
    async with folded_here(source, settings, progress, abridged=True) as done:
        # Only now, since its libraries would take their memory while the workers need theirs.
        from fallow.offline.replay import write_outputs

        recording, counts = done.recording, done.recording.counts
        notes = [f"Read from {history.source}. GPU samples: {counts.samples:,}.", *unused_prices(recording)]
        if counts.unplaced:
            notes.append(
                f"GPU samples dropped for having no known node: {counts.unplaced:,}. If this Prometheus "
                "holds other clusters, set dcgm.prometheus.match."
            )
        lacks = list(map(printable, history.lacks))
        return await write_outputs(done, out, progress, notes=notes, last_notes=lacks)
