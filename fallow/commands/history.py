"""Commands on what Prometheus remembers: `audit`, `backtest` and `prices --opencost`."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import to_builtins
from msgspec.structs import replace

from common.errors import FallowError
from common.times import DAY_MS, MINUTE_MS, Duration, floor_to
from connectors.clock import now_ms
from connectors.recording.period import Period, choose_period
from fallow.commands.ledger.options import new_adjustment, opened, publish_now
from fallow.options import Config, End, Format, Output, Start, duration_option, echo_json, settings_of
from fallow.process import run_until_signalled
from schemas.settings.config import PrometheusSettings, Settings
from schemas.settings.sections import check_url

log = logging.getLogger(__name__)

_DEFAULT_SINCE_MS = 7 * DAY_MS

Url = Annotated[
    str | None, typer.Option("--prometheus", metavar="URL", help="By default, the config's dcgm.prometheus.")
]
Since = Annotated[
    Duration | None,
    typer.Option(
        parser=duration_option, metavar="DURATION", help="How far back in Prometheus. By default, 7d."
    ),
]
NoKubeconfig = Annotated[
    bool, typer.Option("--no-kubeconfig", help="Do not ask the cluster for labels and owners.")
]
OpenCost = Annotated[
    bool, typer.Option("--opencost", help="Take OpenCost's prices from Prometheus before list prices.")
]


if TYPE_CHECKING:
    from rich.progress import Progress

    from connectors.history.recording import Sources
    from fallow.backtest.candidates import Candidate
    from fallow.backtest.figures import Backtest
    from fallow.report.summary import Summary
    from sinks.ledger.store import Ledger


def check_since(since: Duration | None, start_ms: int | None) -> None:
    if since and start_ms is not None:
        raise typer.BadParameter("give --since or --from, not both")


def prometheus_of(url: str | None, configured: PrometheusSettings | None) -> PrometheusSettings:
    if url is None:
        if configured is None:
            raise typer.BadParameter("give --prometheus URL, or dcgm.prometheus in the config")
        return configured
    try:
        check_url("--prometheus", url)
    except ValueError as error:
        raise FallowError(str(error)) from None
    if configured is None:
        return PrometheusSettings(url=url)
    if url.rstrip("/") == configured.url.rstrip("/"):
        return configured
    if configured.headers or configured.token_file:
        log.warning("--prometheus is not dcgm.prometheus.url, so it is not sent that one's headers or token")
    return replace(configured, url=url, headers={}, token_file=None)


def sources_of(url: str | None, settings: Settings, *, no_kubeconfig: bool, opencost: bool) -> "Sources":
    from connectors.history.recording import Sources

    return Sources(prometheus_of(url, settings.dcgm.prometheus), not no_kubeconfig, opencost)


def period_of(start_ms: int | None, end_ms: int | None, since: Duration | None, settled_ms: int) -> Period:
    """It ends no later than the samples have had time to be stored."""
    latest_ms = floor_to(settled_ms, MINUTE_MS)
    end_ms = latest_ms if end_ms is None else min(end_ms, latest_ms)
    if start_ms is None:
        start_ms = max(0, end_ms - (since.ms if since else _DEFAULT_SINCE_MS))
    return choose_period(start_ms, end_ms, [])


def audit(
    url: Url = None,
    since: Since = None,
    start_ms: Start = None,
    end_ms: End = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to write the report, ledger and events.")
    ] = Path("fallow-audit"),
    no_kubeconfig: NoKubeconfig = False,
    opencost: OpenCost = False,
    backfill: Annotated[
        bool, typer.Option("--backfill", help="Also book what the config's ledger lacks of the period.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what --backfill would book.")] = False,
    config: Config = None,
) -> None:
    """Report where the GPU money went, from Prometheus's history. Changes nothing in the cluster."""
    from rich.console import Console

    from fallow.offline import audit as auditing
    from fallow.offline.audit import history_of
    from fallow.progress import shown_progress

    check_since(since, start_ms)
    if dry_run and not backfill:
        raise typer.BadParameter("it needs --backfill", param_hint="--dry-run")
    settings = settings_of(config)
    sources = sources_of(url, settings, no_kubeconfig=no_kubeconfig, opencost=opencost)
    period = period_of(start_ms, end_ms, since, now_ms() - sources.prometheus.delay.ms)
    out.mkdir(parents=True, exist_ok=True)  # so that a failure comes before the work

    async def run(ledger: "Ledger | None") -> tuple["Summary", list[str]]:
        async with history_of(sources, period, settings, progress) as (history, source):
            if ledger is None:
                return await auditing.audit(history, source, out, settings, progress), []
            from fallow.offline.backfill import backfill_history, check_whole

            check_whole(history)
            summary = await auditing.audit(history, source, out, settings, progress)
            adjustment = new_adjustment("backfill", f"an audit of {history.period}")
            return summary, await backfill_history(
                history, source, settings, ledger, adjustment, progress, dry_run=dry_run
            )

    with ExitStack() as stack:
        ledger = None
        if backfill:  # now, so that a failure comes before the work
            settings, ledger = stack.enter_context(opened(config, None, create=True, dry_run=dry_run))
        with shown_progress() as progress:
            done = run_until_signalled(run(ledger))
        if done is None:
            outcome = "Run it again to finish." if ledger else "Nothing was written."
            raise FallowError(f"interrupted. {outcome}")
        summary, booked = done
        if ledger and not dry_run:
            publish_now(settings, ledger)
    from fallow.offline.replay import ADVICE, EVENTS, JOBS, LEDGER, REPORT
    from fallow.report.terminal import print_summary

    summary.notes += settings.notices()
    print_summary(summary, Console())
    print(f"Wrote {out / REPORT}, with {ADVICE}, {LEDGER}, {EVENTS} and {JOBS} beside it.")
    for line in booked:
        print(line)


def backtest(
    folder: Annotated[
        Path | None, typer.Argument(metavar="RECORDING", help="A recording. Without one, Prometheus.")
    ] = None,
    url: Url = None,
    since: Since = None,
    start_ms: Start = None,
    end_ms: End = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--policies", metavar="FILE", help="A list of rules, or a config. May be repeated."),
    ] = None,
    no_kubeconfig: NoKubeconfig = False,
    opencost: OpenCost = False,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Compare policies over history: what they would have reclaimed, and what woke up again."""
    from rich.console import Console

    from fallow.backtest.candidates import candidates
    from fallow.backtest.report import print_backtest
    from fallow.backtest.run import over_recording
    from fallow.offline.pipeline import Source
    from fallow.progress import shown_progress

    if folder and (url or since or opencost):
        raise typer.BadParameter(
            "a recording takes --from and --to, but not --prometheus or --since, nor --opencost"
        )
    check_since(since, start_ms)
    settings, files = settings_of(config), files or []
    if not (folder or url or settings.dcgm.prometheus):
        raise typer.BadParameter("give a recording or --prometheus URL")
    compared = candidates(settings, config, files)
    with shown_progress() as progress:
        if folder:
            source = Source(folder, start_ms, end_ms, [*files, *filter(None, [config])])
            answer = run_until_signalled(over_recording(source, compared, progress))
        else:
            sources = sources_of(url, settings, no_kubeconfig=no_kubeconfig, opencost=opencost)
            period = period_of(start_ms, end_ms, since, now_ms() - sources.prometheus.delay.ms)
            answer = run_until_signalled(_over_prometheus(sources, period, compared, progress))
    if answer is None:
        raise FallowError("interrupted.")
    if output is Format.JSON:
        echo_json(answer)
    else:
        print_backtest(answer, Console())


def echo_opencost_rules(url: str | None, settings: Settings, output: Format) -> None:
    from connectors.history.changes import Changes
    from connectors.history.client import connect
    from connectors.history.opencost import COST, price_rules
    from fallow.progress import show_wait, shown_progress

    prometheus = prometheus_of(url, settings.dcgm.prometheus)
    period = period_of(None, None, None, now_ms() - prometheus.delay.ms)

    async def read() -> list[dict[str, object]]:
        async with connect(settings.dcgm, prometheus, partial(show_wait, progress)) as client:
            if rules := await price_rules(Changes(client, prometheus.match, period)):
                return [{key: each for key, each in to_builtins(rule).items() if each} for rule in rules]
            raise FallowError(
                f"{client.name} has no {COST} of a GPU node with an instance type from {period}."
            )

    with shown_progress() as progress:
        progress.add_task("Querying prices", total=None)
        rules = run_until_signalled(read())
    if rules is None:
        raise FallowError("interrupted.")
    if output is Format.JSON:
        echo_json({"prices": rules})
    else:
        typer.echo("\n".join(["prices:", *(f"  - {json.dumps(rule)}" for rule in rules)]))


async def _over_prometheus(
    sources: "Sources", period: Period, compared: "Sequence[Candidate]", progress: "Progress"
) -> "Backtest":
    from fallow.backtest.run import over_recording
    from fallow.offline.audit import history_of

    labels = [key for each in compared for policy in each.settings.policies for key in policy.match.labels]
    reading = history_of(sources, period, compared[0].settings, progress, labels=labels)
    async with reading as (history, source):
        answer = await over_recording(source, compared, progress)
    return replace(answer, source=history.source, history_lacks=history.lacks)
