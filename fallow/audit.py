"""`fallow audit`: folds what Prometheus remembers, and writes what a replay would."""

from pathlib import Path

from rich.progress import Progress

from connectors.history.recording import History
from fallow.folding import Source, folded_here, unused_prices
from fallow.replay import write_outputs
from fallow.report.summary import Summary
from fallow.text import printable
from schemas.errors import FallowError
from schemas.settings import Settings


async def audit(
    history: History, source: Source, out: Path, settings: Settings, progress: Progress
) -> Summary:
    """Nothing in `out` is replaced unless the whole audit succeeds."""
    async with folded_here(source, settings, progress, abridged=True) as done:
        recording, counts = done.recording, done.recording.counts
        if not recording.gpu_nodes:
            raise FallowError(
                f"{history.source} has no node with nvidia.com GPUs from {history.period}. "
                "Check kube_node_status_allocatable, and dcgm.prometheus.match."
            )
        notes = [f"Read from {history.source}. GPU samples: {counts.samples:,}.", *unused_prices(recording)]
        if counts.unplaced:
            notes.append(
                f"GPU samples dropped for having no known node: {counts.unplaced:,}. If this Prometheus "
                "holds other clusters, set dcgm.prometheus.match."
            )
        lacks = list(map(printable, history.lacks))
        return await write_outputs(done, out, progress, notes=notes, last_notes=lacks)
