"""Declares the time that a connector missed."""

from collections.abc import Iterable

from schemas.fleet import Missed
from schemas.ledger import Gap
from schemas.ledger_events import LedgerGap
from schemas.times import MINUTE_MS, format_time
from streams.folds.envelope import envelope


def declare(missed: Iterable[Missed], cluster: str, start_ms: int) -> list[LedgerGap]:
    """In the minute in which each began, so before any hour that it touches is closed.

    The partitions of one connector mostly miss the same time, which is then declared once.
    """
    events = []
    for source, since_ms, until_ms in sorted(
        {(each.source, each.since_ms, each.until_ms) for each in missed}
    ):
        start, end = format_time(since_ms), format_time(until_ms)
        summary = f"The {source} connector of {cluster} was out from {start} to {end}."
        head = envelope(LedgerGap, (source, start, end), source, start_ms + MINUTE_MS, cluster)
        events.append(LedgerGap(**head, data=Gap(summary, cluster, source, start, end)))
    return events
