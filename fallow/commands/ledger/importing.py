"""`fallow ledger import`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from fallow.commands.ledger.options import From, Location, To, opened, selection_of
from fallow.commands.ledger.publishing import publish_now
from fallow.options import Config
from fallow.process import run_until_signalled
from schemas.errors import FallowError


def import_recording(
    folder: Annotated[Path, typer.Argument(help="A recording, as `fallow replay` takes it.")],
    start: From = None,
    end: To = None,
    location: Location = None,
    config: Config = None,
) -> None:
    """Book a recording's hours. Those that the ledger already has stay as they are."""
    from rich.progress import Progress

    from fallow.backfill import backfill
    from fallow.folding import Source

    if not folder.is_dir():  # before a ledger is created for nothing
        raise FallowError(f"{folder} is not a folder.")
    errors = Console(stderr=True)
    with opened(config, location, create=True) as (settings, ledger):
        period = selection_of(ledger, None, start, end)
        source = Source(folder, period.start_ms, period.end_ms, [config] if config else [])
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
            lines = run_until_signalled(backfill(source, settings, ledger, progress))
        if lines is None:
            raise FallowError("interrupted. Run it again to book the rest.")
        print(*lines, sep="\n")
        publish_now(settings, ledger)
