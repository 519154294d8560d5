"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fallow.commands import fabric, ledger
from fallow.commands.advice import advise, dismiss
from fallow.commands.demo import demo
from fallow.commands.fleet import explain, fit, jobs, nodes, tail
from fallow.commands.history import audit, backtest
from fallow.commands.reaper import pause, restore, resume, snooze
from fallow.commands.recordings import record, rehearse, replay, simulate
from fallow.commands.run import doctor, run
from fallow.commands.setup import prices, topics
from fallow.logs import start_logging
from fallow.options import Format
from fallow.process import exit_on_error

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # with Python's 700, an eighth of a replay goes on looking for cycles


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _hide_flag_types(self, ctx)
        return super().parse_args(ctx, args)


def _hide_flag_types(command: Any, ctx: Any) -> None:
    """Typer's help has `<bool>` after each flag, even --help, as if it took a value."""
    for parameter in command.get_params(ctx):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for child in getattr(command, "commands", {}).values():
        _hide_flag_types(child, ctx)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fallow {version('fallow')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also log what the libraries do.")] = False,
    log_format: Annotated[
        Format, typer.Option(envvar="FALLOW_LOG_FORMAT", help="With json, each log line is an object.")
    ] = Format.TEXT,
) -> None:
    """Account for every GPU-second in a Kubernetes cluster."""
    start_logging(verbose=verbose, as_json=log_format is Format.JSON)


_PANELS: dict[str, list[Callable[..., None]]] = {
    "Start here": [demo, audit, advise, doctor, run],
    "Look at the fleet": [nodes, tail, explain, fit, jobs],
    "Reclaim": [backtest, dismiss, snooze, restore, pause, resume],
    "Recordings and simulations": [record, replay, rehearse, simulate],
    "Costs and set-up": [prices, topics],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(ledger.app, name="ledger", rich_help_panel="Costs and set-up")
app.add_typer(fabric.app, name="fabric", rich_help_panel="Costs and set-up")


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would search all that was loaded for cycles, only to end
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's others, one for each core, would only spin
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.getpid() == 1:  # in a container, where a signal with no handler is ignored
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    with exit_on_error():
        app()
