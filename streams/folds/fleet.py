"""The fleet fold: sees each minute of the whole cluster at once, and alone publishes."""

from collections.abc import Sequence

from msgspec import Struct

from schemas.events import Event, LedgerStatement
from schemas.fleet import FleetRecord, Found, Tally
from schemas.times import MINUTE_MS
from streams.folds.cluster import in_order
from streams.folds.envelope import envelope
from streams.folds.statements import settle


class FleetFold(Struct):
    def needs_every_minute(self) -> bool:
        return False

    def step(self, start_ms: int, records: Sequence[FleetRecord]) -> list[Event]:
        events: list[Event] = [
            r.event for r in in_order(r for r in records if isinstance(r, Found)) if isinstance(r, Found)
        ]
        for node, tally in sorted({r.node: r for r in records if isinstance(r, Tally)}.items()):
            statement = settle(tally, [])
            head = envelope(LedgerStatement, statement.id, node, start_ms + MINUTE_MS, tally.cluster)
            events.append(LedgerStatement(**head, data=statement))
        return events
