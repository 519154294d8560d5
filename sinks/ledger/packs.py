"""The entries' keys and amounts once more, as compressed columns.

A database takes a microsecond to hand over a row, and a month has millions. So a report that the rollups are
too coarse for reads these. Like the rollups, they are written with the entries, and `verify` compares them.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, get_args

import cramjam
import sqlalchemy as sql

from common.times import HOUR_MS, ceil_to, floor_to
from schemas.events.ledger import EntryState
from sinks.ledger.selection import Selection
from sinks.ledger.store import insert_rows
from sinks.ledger.tables import entries, packs, postings

# One after the other, each as little-endian integers of 64 bits. Unpriced time costs 0.
COLUMNS = ("posting", "machine", "tenant", "price", "status", "microseconds", "nanos")
# An entry's state, and whether it is estimated. Their places are stored, so a new one must come last.
STATUSES = [(state, estimated) for state in get_args(EntryState) for estimated in (False, True)]

LEAST_BULK_ENTRIES = 20_000  # fewer are added up in less time than polars takes to load

_PLACES = {status: place for place, status in enumerate(STATUSES)}
_POSTINGS_AT_ONCE = 2000


def write_packs(connection: sql.Connection, heads: Mapping[int, Any], rows: Iterable[Any]) -> None:
    """Takes postings by their keys, and their rows of `entries`, in order."""
    groups: dict[tuple[Any, ...], list[tuple[int, ...]]] = defaultdict(list)
    group_of = {}
    for key, head in heads.items():
        hour = head.billing_month, head.usage_day, head.cluster, head.kind, floor_to(head.start_ms, HOUR_MS)
        # A provisional statement has a pack to itself, so that the two can be taken out together.
        group_of[key] = groups[*hour, head.provisional, head.provisional and key]
    for key, _, _, machine, tenant, price, state, estimated, microseconds, nanos in rows:
        group_of[key].append(
            (key, machine, tenant, price, _PLACES[state, estimated], microseconds, nanos or 0)
        )
    insert_rows(
        connection,
        packs,
        [(own[0][0], *head[:-1], len(own), _packed(own)) for head, own in groups.items() if own],
    )


def pack_all(connection: sql.Connection) -> None:
    """For a ledger that has no packs yet."""
    described = postings.c["key", "billing_month", "usage_day", "cluster", "kind", "start_ms", "provisional"]
    page, last = sql.select(*described).order_by(postings.c.key).limit(_POSTINGS_AT_ONCE), 0
    while heads := {head.key: head for head in connection.execute(page.where(postings.c.key > last))}:
        own = entries.select().where(entries.c.posting.between(min(heads), last := max(heads)))
        rows = connection.execute(own.order_by(*entries.primary_key)).all()
        # A damaged ledger must still open, so that `verify` can say what is wrong with it.
        write_packs(connection, heads, (row for row in rows if row[0] in heads and row[6:8] in _PLACES))


def pages_of(connection: sql.Connection, selection: Selection, entries: int) -> Iterator[Selection]:
    """Cuts the selection between hours, into parts of about so many entries.

    The first has a quarter of that, since a reader has nothing else to work on while it waits for that one.
    """
    sizes = sql.select(packs.c.start_ms, sql.func.sum(packs.c.entries)).where(*selection.where(packs))
    cuts_ms, count = list[int](), 0
    for start_ms, own in connection.execute(
        sizes.group_by(packs.c.start_ms).order_by(packs.c.start_ms)
    ).all():
        if count and count + own > (entries if cuts_ms else entries // 4):
            cuts_ms.append(ceil_to(start_ms, HOUR_MS))
            count = 0
        count += own
    for start_ms, end_ms in pairwise([selection.start_ms, *cuts_ms, selection.end_ms]):
        yield replace(selection, start_ms=start_ms, end_ms=end_ms)


def is_bulk(connection: sql.Connection, *selections: Selection) -> bool:
    """Whether they have enough entries to be worth polars."""
    count = sql.select(sql.func.sum(packs.c.entries))
    counts = (connection.scalar(count.where(*each.where(packs))) or 0 for each in selections)
    return sum(counts) >= LEAST_BULK_ENTRIES


def _packed(rows: list[tuple[int, ...]]) -> bytes:
    column = struct.Struct(f"<{len(rows)}q")
    return bytes(
        cramjam.zstd.compress(b"".join(column.pack(*each) for each in zip(*rows, strict=True)), level=1)
    )
