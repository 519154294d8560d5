"""Prometheus's history as something to fold, for `audit` and `backtest`."""

import tempfile
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from rich.progress import Progress

from connectors.history.recording import History, write_history
from connectors.recording.period import Period
from fallow.folding import Source
from schemas.settings import PrometheusSettings, Settings


@asynccontextmanager
async def history_of(
    prometheus: PrometheusSettings,
    period: Period,
    settings: Settings,
    progress: Progress,
    *,
    labels: Collection[str] = (),
    ask_cluster: bool = False,
) -> AsyncIterator[tuple[History, Source]]:
    """Until the context ends, the source can be folded any number of times, over any part of its period."""

    def begin(name: str, total: float) -> Callable[[float], None]:
        return partial(progress.advance, progress.add_task(name, total=total))

    with tempfile.TemporaryDirectory(prefix="fallow-history-") as name:
        folder = Path(name)
        history = await write_history(
            folder, settings, prometheus, period, labels=labels, ask_cluster=ask_cluster, begin=begin
        )
        yield history, Source(folder, *history.period, columns=history.columns)
