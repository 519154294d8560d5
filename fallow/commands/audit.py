"""`fallow audit`: where the GPU money went, from what Prometheus remembers."""

import gc
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from connectors.clock import now_ms
from fallow.commands.history_options import Since, Url, check_since, period_of, prometheus_of
from fallow.options import Config, End, Start, settings_of
from fallow.process import run_until_signalled
from schemas.errors import FallowError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # a week's records stay to the end, and hold no cycles to find


def audit(
    url: Url = None,
    since: Since = None,
    start_ms: Start = None,
    end_ms: End = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to write the report, ledger and events.")
    ] = Path("fallow-audit"),
    no_kubeconfig: Annotated[
        bool, typer.Option("--no-kubeconfig", help="Do not ask the cluster for labels and owners.")
    ] = False,
    config: Config = None,
) -> None:
    """Report where the GPU money went, from Prometheus's history. Only reads, and installs nothing."""
    from fallow import audit as auditing
    from fallow.history import history_of
    from fallow.progress import shown_progress
    from fallow.replay import EVENTS, JOBS, LEDGER, REPORT
    from fallow.report.summary import Summary
    from fallow.report.terminal import print_summary

    check_since(since, start_ms)
    settings = settings_of(config)
    prometheus = prometheus_of(url, settings.dcgm.prometheus)
    period = period_of(start_ms, end_ms, since, now_ms() - prometheus.delay.ms)
    out.mkdir(parents=True, exist_ok=True)  # so that a failure comes before the work

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    async def run() -> Summary:
        reading = history_of(prometheus, period, settings, progress, ask_cluster=not no_kubeconfig)
        async with reading as (history, source):
            return await auditing.audit(history, source, out, settings, progress)

    with shown_progress() as progress:
        summary = run_until_signalled(run())
    if summary is None:
        raise FallowError("interrupted. Nothing was written.")
    summary.notes += settings.notices()
    print_summary(summary, Console())
    print(f"Wrote {out / REPORT}, with {LEDGER}, {EVENTS} and {JOBS} beside it.")
