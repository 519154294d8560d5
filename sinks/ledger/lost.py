"""Ends nodes that left while nobody watched, and are booked as estimates until that was noticed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sql
from msgspec.structs import replace

from common.amounts import split
from common.billing import Calendar
from common.times import format_time
from schemas.events.ledger import Capacity, Entry
from sinks.ledger.amounts import instant_ms, microseconds_of, money_text, nanos_of, seconds_text
from sinks.ledger.gaps import Span
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Stated
from sinks.ledger.tables import entries, machines, postings, rollups

_MACHINE_HOURS = postings.join(entries, entries.c.posting == postings.c.key).join(
    machines, machines.c.key == entries.c.machine
)


class LostNode(NamedTuple):
    cluster: str
    node: str
    node_uid: str
    start_ms: int  # of the last statement in which it was seen, or else of its first
    end_ms: int


def lost_nodes(connection: sql.Connection, calendar: Calendar, span: Span) -> list[LostNode]:
    """Those with estimated time in the span, and in their last statement."""
    first_day, last_day = (calendar.day_of(time_ms).isoformat() for time_ms in span)
    if not connection.scalar(
        sql.select(sql.exists().where(rollups.c.usage_day.between(first_day, last_day), rollups.c.estimated))
    ):
        return []
    suspects = (
        sql.select(postings.c.cluster, postings.c.node, machines.c.node_uid)
        .distinct()
        .select_from(_MACHINE_HOURS)
        .where(*Selection(None, *span).where(), postings.c.kind == "usage", entries.c.estimated)
    )
    found = []
    for cluster, node, uid in sorted(map(tuple, connection.execute(suspects))):
        start = postings.c.start_ms
        life = sql.select(
            sql.func.coalesce(sql.func.max(sql.case((~entries.c.estimated, start))), sql.func.min(start)),
            sql.func.max(sql.case((entries.c.estimated, postings.c.end_ms))),
            sql.func.max(postings.c.end_ms),
        ).select_from(_MACHINE_HOURS)
        own = postings.c.cluster == cluster, postings.c.node == node, machines.c.node_uid == uid
        seen_ms, estimated_ms, end_ms = connection.execute(life.where(*own, postings.c.kind == "usage")).one()
        if estimated_ms == end_ms:
            found.append(LostNode(cluster, node, uid, seen_ms, end_ms))
    return found


def ended(hour: Stated, own: Sequence[Entry], end_ms: int) -> list[Entry]:
    """One machine's entries, less the estimated time after that instant and what it cost."""
    capacity = [each for each in hour.capacity if own and each.node_uid == own[0].node_uid]
    time = sum(map(microseconds_of, own))
    if capacity:
        kept = sum(_microseconds(each, end_ms) for each in capacity)
    else:
        kept = time if end_ms > hour.start_ms else 0
    estimates = [microseconds_of(entry) * entry.estimated for entry in own]
    cuts = split(min(max(0, time - kept), sum(estimates)), estimates)
    return [_less(entry, cut) for entry, cut in zip(own, cuts, strict=True) if cut < microseconds_of(entry)]


def capacity_of(hour: Stated, left: Sequence[Entry]) -> list[Capacity]:
    """As it was stated, less the last of it if these entries have less time."""
    microseconds: dict[str, int] = defaultdict(int)
    found = []
    for entry in left:
        microseconds[entry.node_uid] += microseconds_of(entry)
    for each in hour.capacity:
        whole, own = _microseconds(each, hour.end_ms), microseconds[each.node_uid]
        if whole <= own:
            found.append(each)
        elif length_ms := own // (each.cards * 1000):
            found.append(replace(each, end=format_time(instant_ms(each.start) + length_ms)))
        microseconds[each.node_uid] = max(0, own - whole)
    return found


def _microseconds(capacity: Capacity, until_ms: int) -> int:
    return (
        capacity.cards * 1000 * max(0, min(until_ms, instant_ms(capacity.end)) - instant_ms(capacity.start))
    )


def _less(entry: Entry, microseconds: int) -> Entry:
    left, nanos = microseconds_of(entry) - microseconds, nanos_of(entry)
    cost = None if nanos is None else money_text(split(nanos, [left, microseconds])[0])
    return replace(entry, gpu_seconds=seconds_text(left), cost=cost)
