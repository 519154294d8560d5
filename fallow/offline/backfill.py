"""Books a recording or a history in the ledger, for the time before Fallow ran or for an outage."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import msgspec
from rich.progress import Progress

from common.errors import FallowError
from common.times import format_time
from common.words import printable
from connectors.bus.reader import read_topic
from connectors.clock import now_ms
from connectors.history.recording import History
from connectors.recording.period import Period
from fallow.offline.pipeline import Folded, Source, folded_here, unused_prices
from fallow.report.adjustment import change_lines
from schemas.events.ledger import Adjustment, LedgerEvent
from schemas.settings.config import Settings
from sinks.ledger.backfill.booker import Booked, Booker, latest_end_ms, parts_of
from sinks.ledger.gaps import between
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger


async def backfill(
    source: Source,
    period: Period,
    settings: Settings,
    ledger: Ledger,
    adjustment: Adjustment,
    progress: Progress,
    *,
    dry_run: bool = False,
) -> list[str]:
    """`period` is what the source has seen. Returns what there is to say."""
    with ledger.reading() as connection:
        limit_ms = latest_end_ms(connection, settings.cluster, settings.topics().ledger, now_ms())
        parts = parts_of(connection, settings.cluster, (period.start_ms, min(period.end_ms, limit_ms)))
    booker, notes = Booker(ledger, settings.cluster, adjustment, dry_run=dry_run), []
    for part in parts:
        # Each is folded apart, so that its statements end where the ledger's begin.
        own = replace(source, start_ms=part.span[0], end_ms=part.span[1])
        async with folded_here(own, settings, progress) as done:
            await booker.take(part, _ledger_events(done))
            notes = unused_prices(done.recording) + done.letters.notes()
    if booker.booked.change.corrected and not dry_run:
        from sinks.ledger.reconcile.run import tie_hours_again  # which loads polars

        tie_hours_again(ledger, Selection(None, period.start_ms, period.end_ms), settings, adjustment)
    if limit_ms < period.end_ms:
        notes.append(f"The time from {format_time(limit_ms)} is left to `fallow run`, which may yet book it.")
    heading = f"Cluster {settings.cluster}, {period}, in {ledger.name}:"
    return [heading, *_in_words(booker.booked, adjustment, dry_run=dry_run), *notes]


def check_whole(history: History) -> None:
    """A pod that was left out would be booked as free time, for good. A warning does not say which hours."""
    if history.warnings:
        raise FallowError(
            f"nothing was booked, since {history.source} warned that its answers were partial: "
            f"{printable(history.warnings[0])}\n"
            "Run it again once all its stores answer, or without --backfill for the report alone."
        )


async def backfill_history(
    history: History,
    source: Source,
    settings: Settings,
    ledger: Ledger,
    adjustment: Adjustment,
    progress: Progress,
    *,
    dry_run: bool,
) -> list[str]:
    """A report may guess what went on while kube-state-metrics was silent. In the ledger it stays a gap."""
    lines = []
    for span in between([(start, end) for start, end in history.silences], history.period):
        lines += await backfill(
            source, Period(*span), settings, ledger, adjustment, progress, dry_run=dry_run
        )
    return lines


async def _ledger_events(done: Folded) -> AsyncIterator[list[LedgerEvent]]:
    decode = msgspec.json.Decoder(LedgerEvent).decode
    async for messages in read_topic(done.bus, done.settings.topics().ledger):
        yield [decode(message.value) for message in messages]


def _in_words(booked: Booked, adjustment: Adjustment, *, dry_run: bool) -> Iterator[str]:
    yield f"{'Would book' if dry_run else 'Booked'} {booked.new.total():,} node-hours that were missing."
    if booked.new.total():
        yield "Those are usage and no adjustment, so `fallow ledger undo` cannot take them back."
    if booked.late:
        yield f"{booked.late:,} of them are of a closed month, and land in {min(booked.new)}."
    if booked.change.looked_at:
        yield from change_lines(booked.change, adjustment, dry_run=dry_run)
    yield from (f"{count:,} node-hours {why}." for why, count in booked.left_alone.items())
    if booked.refusals:
        yield f"Refused: {len(booked.refusals):,}. The first is {booked.refusals[0]}."
