"""`fallow backtest`: what sets of policies would have done, side by side."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Console

from connectors.clock import now_ms
from connectors.recording.period import Period, choose_period
from fallow.options import Config, End, Format, Output, Start, duration_option, echo_json, settings_of
from fallow.process import run_until_signalled
from schemas.errors import FallowError
from schemas.sections import check_url
from schemas.settings import PrometheusSettings
from schemas.times import DAY_MS, MINUTE_MS, Duration, floor_to

log = logging.getLogger(__name__)

_DEFAULT_SINCE_MS = 7 * DAY_MS


def backtest(
    folder: Annotated[Path | None, typer.Argument(help="A recording. Without one, Prometheus.")] = None,
    url: Annotated[
        str | None,
        typer.Option("--prometheus", metavar="URL", help="By default, the config's dcgm.prometheus."),
    ] = None,
    since: Annotated[
        Duration | None,
        typer.Option(
            parser=duration_option, metavar="DURATION", help="How far back in Prometheus. By default, 7d."
        ),
    ] = None,
    start_ms: Start = None,
    end_ms: End = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--policies", metavar="FILE", help="A list of rules, or a config. May be repeated."),
    ] = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Compare policies over history: what they would have reclaimed, and what woke up again."""
    from rich.progress import Progress

    from fallow.backtest.candidates import candidates
    from fallow.backtest.report import print_backtest
    from fallow.backtest.run import over_prometheus, over_recording
    from fallow.folding import Source

    if folder and (url or since):
        raise typer.BadParameter("a recording takes --from and --to, but not --prometheus or --since")
    if since and start_ms is not None:
        raise typer.BadParameter("give --since or --from, not both")
    settings, files = settings_of(config), files or []
    compared, errors = candidates(settings, config, files), Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        if folder:
            source = Source(folder, start_ms, end_ms, [*files, *filter(None, [config])])
            answer = run_until_signalled(over_recording(source, compared, progress))
        else:
            prometheus = _prometheus(url, settings.dcgm.prometheus)
            period = _period(start_ms, end_ms, since, now_ms() - prometheus.delay.ms)
            answer = run_until_signalled(over_prometheus(prometheus, period, compared, progress))
    if answer is None:
        raise FallowError("interrupted.")
    if output is Format.JSON:
        echo_json(answer)
    else:
        print_backtest(answer, Console())


def _prometheus(url: str | None, configured: PrometheusSettings | None) -> PrometheusSettings:
    if url is None:
        if configured is None:
            raise typer.BadParameter("give a recording or --prometheus URL")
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


def _period(start_ms: int | None, end_ms: int | None, since: Duration | None, settled_ms: int) -> Period:
    """It ends no later than the samples have had time to be stored."""
    latest_ms = floor_to(settled_ms, MINUTE_MS)
    end_ms = latest_ms if end_ms is None else min(end_ms, latest_ms)
    if start_ms is None:
        start_ms = max(0, end_ms - (since.ms if since else _DEFAULT_SINCE_MS))
    return choose_period(start_ms, end_ms, [])
