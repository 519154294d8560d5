"""Turns the node folds' tallies into statements, and closes each hour after its last."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from schemas.fleet import Tally
from schemas.ledger import Hour
from schemas.ledger_events import LedgerEvent, LedgerHour, LedgerStatement
from schemas.times import HOUR_MS, LATEST_MS, MINUTE_MS, floor_to, format_time
from streams.folds.envelope import envelope
from streams.folds.statements import Stranding, settle


class Hours(Struct):
    cluster: str = ""
    open_since_ms: int | None = None  # None until the cluster is watched

    def watch(self, cluster: str, time_ms: int) -> None:
        self.cluster = cluster
        if self.open_since_ms is None:
            self.open_since_ms = time_ms

    def last_minute_ms(self) -> int:
        """Of the open hour."""
        if self.open_since_ms is None:
            return LATEST_MS
        return floor_to(self.open_since_ms, HOUR_MS) + HOUR_MS - MINUTE_MS

    def step(
        self,
        tallies: Iterable[Tally],
        strandings: Mapping[str, Sequence[Stranding]],
        start_ms: int,
        stop_ms: int | None,
    ) -> list[LedgerEvent]:
        end_ms = start_ms + MINUTE_MS
        once = {(each.node, each.start_ms, each.end_ms, not each.provisional): each for each in tallies}
        events: list[LedgerEvent] = []
        for _, tally in sorted(once.items()):
            statement = settle(tally, strandings.get(tally.node, ()))
            about = statement.id, statement.period_end, statement.provisional
            head = envelope(LedgerStatement, about, tally.node, end_ms, tally.cluster)
            events.append(LedgerStatement(**head, data=statement))
        if stop_ms or end_ms % HOUR_MS == 0:
            events += self._close(
                sum(not each.provisional for each in once.values()), stop_ms or end_ms, end_ms
            )
        return events

    def _close(self, statements: int, until_ms: int, end_ms: int) -> list[LedgerHour]:
        if self.open_since_ms is None or self.open_since_ms >= until_ms:
            return []
        start, end, self.open_since_ms = format_time(self.open_since_ms), format_time(until_ms), until_ms
        summary = f"{self.cluster} is booked from {start} to {end}. Statements: {statements:,}."
        head = envelope(LedgerHour, (start, end), self.cluster, end_ms, self.cluster)
        return [LedgerHour(**head, data=Hour(summary, self.cluster, start, end, statements))]
