"""`fallow ledger import` and `rebuild`, which fill the ledger from a recording or from its topic."""

from pathlib import Path
from typing import Annotated

import typer

from common.errors import FallowError
from fallow.commands.ledger.options import (
    DryRun,
    From,
    Location,
    Reason,
    To,
    new_adjustment,
    opened,
    publish_now,
    require_config,
    selection_of,
)
from fallow.options import Config, Kafka, settings_of
from fallow.process import run_until_signalled


def import_recording(
    folder: Annotated[
        Path, typer.Argument(metavar="RECORDING", help="A recording, as `fallow replay` takes it.")
    ],
    start: From = None,
    end: To = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
) -> None:
    """Book the hours of a recording that the ledger lacks, and mend those in which Fallow was blind."""
    from fallow.offline.backfill import backfill
    from fallow.offline.pipeline import Source, own_period
    from fallow.progress import shown_progress

    if not folder.is_dir():  # before a ledger is created for nothing
        raise FallowError(f"{folder} is not a folder.")
    require_config(config, location, "has the cluster's name and prices")
    adjustment = new_adjustment("backfill", reason)
    source = Source(folder, leave_out=[config] if config else [])
    with opened(config, location, create=True, dry_run=dry_run) as (settings, ledger):
        wanted = selection_of(ledger, None, start, end)
        with shown_progress() as progress:
            # A replay may carry the last state on past the recording's end. A ledger must not.
            period = own_period(source, settings, progress).within(wanted.start_ms, wanted.end_ms)
            lines = run_until_signalled(
                backfill(source, period, settings, ledger, adjustment, progress, dry_run=dry_run)
            )
        if lines is None:
            raise FallowError("interrupted. Run it again to book the rest.")
        print(*lines, sep="\n")
        if not dry_run:
            publish_now(settings, ledger)


def rebuild(location: Location = None, config: Config = None, kafka: Kafka = None) -> None:
    """Book a cluster's whole ledger topic, closes and adjustments included, into a new ledger."""
    from fallow.report.verification import print_verdict
    from fallow.storage import open_bus, require_topics
    from sinks.ledger.selection import Selection
    from sinks.ledger.sink import book_topic
    from sinks.ledger.verify import verify

    settings = settings_of(config, kafka)

    async def book_all() -> bool:
        await require_topics(settings)
        with opened(config, location, create=True) as (_, ledger):
            async with open_bus(settings) as bus:
                refused = await book_topic(bus, settings.topics(), ledger, from_start=True)
            print(f"Booked {settings.topics().ledger} in {ledger.name}.")
            if refused:
                print(f"{refused:,} messages were refused, and are in {settings.topics().dead_letters}.")
            with ledger.reading() as connection:
                verdict = verify(connection, ledger.calendar, Selection(clusters=(settings.cluster,)))
        print_verdict(verdict)
        return not verdict.faults

    if (is_sound := run_until_signalled(book_all())) is None:
        raise FallowError("interrupted. Run it again to go on.")
    if not is_sound:
        raise FallowError("the rebuilt ledger has the faults above.")
