"""Books a recording in the ledger, for the time before Fallow ran or for a gap."""

import msgspec
import sqlalchemy as sql
from rich.progress import Progress

from connectors.bus.reader import read_topic
from connectors.clock import now_ms
from fallow.folding import Source, folded_here, unused_prices
from schemas.ledger_events import LedgerEvent, LedgerStatement
from schemas.settings import Settings
from schemas.times import HOUR_MS, floor_to, parse_time
from sinks.ledger.outbox import book_and_post
from sinks.ledger.store import Ledger
from sinks.ledger.tables import postings


async def backfill(source: Source, settings: Settings, ledger: Ledger, progress: Progress) -> list[str]:
    """Returns what there is to say of it."""
    decode = msgspec.json.Decoder(LedgerEvent).decode
    open_hour_ms = floor_to(now_ms(), HOUR_MS)  # which a running Fallow may be about to state
    booked = known = held_back = 0
    refusals: list[str] = []
    async with folded_here(source, settings, progress) as done:
        async for messages in read_topic(done.bus, done.settings.topics().ledger):
            events: list[LedgerEvent] = [decode(message.value) for message in messages]
            past = [event for event in events if parse_time(event.time) <= open_hour_ms]
            held_back += len(_statement_ids(events)) - len(ids := _statement_ids(past))
            with ledger.writing() as connection:
                query = sql.select(postings.c.id).where(postings.c.id.in_(ids), ~postings.c.provisional)
                old = set(connection.scalars(query))
                new = [
                    each for each in past if not (isinstance(each, LedgerStatement) and each.data.id in old)
                ]
                refused = book_and_post(connection, ledger.calendar, new)
            known += len(old)
            booked += len(_statement_ids([each for index, each in enumerate(new) if index not in refused]))
            refusals += [
                f"{new[index].subject} at {new[index].time}: {why}" for index, why in refused.items()
            ]
        lines = [
            f"Booked {booked:,} node-hours of cluster {settings.cluster}, {done.period}, in {ledger.name}."
        ]
        lines += [f"Already there: {known:,}."] * bool(known)
        lines += [f"Left out, since their hour is not over: {held_back:,}."] * bool(held_back)
        lines += [f"Refused: {len(refusals):,}. The first is {each}." for each in refusals[:1]]
        return lines + unused_prices(done.recording) + done.letters.notes()


def _statement_ids(events: list[LedgerEvent]) -> list[str]:
    return [event.data.id for event in events if isinstance(event, LedgerStatement)]
