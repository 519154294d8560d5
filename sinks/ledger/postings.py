"""Writes postings with their entries, and keeps the rollups and the packs equal to them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sql

from common.billing import Month
from common.ids import derive_id
from schemas.events.ledger import Entry
from sinks.ledger.amounts import NANOS, microseconds_of, nanos_of
from sinks.ledger.packs import write_packs
from sinks.ledger.selection import LINES
from sinks.ledger.store import insert_into, insert_rows
from sinks.ledger.tables import entries, machines, packs, postings, prices, rollups, tenants

_KEYS_AT_ONCE = 1000
_MOST_NAME_BYTES = 2000  # of a rollup's names together, which PostgreSQL must fit in one index row
_ROLLUP_KEY = [column.name for column in rollups.primary_key]
_SUMS = ("gpu_microseconds", "cost_units", "cost_nanos")


def described_by(table: sql.Table) -> list[str]:
    """The fields of an entry that a shared table holds."""
    return [column.name for column in table.c if column.name not in ("key", "digest")]


class Head(NamedTuple):
    """The columns of `postings`, less its key."""

    id: str
    kind: str
    statement_id: str
    cluster: str
    node: str
    adjustment_id: str | None
    start_ms: int
    end_ms: int
    usage_day: str
    usage_month: Month
    billing_month: Month
    provisional: bool
    capacity: str | None
    digest: str | None


class Line(NamedTuple):
    entry: Entry
    microseconds: int
    nanos: int | None

    @classmethod
    def of(cls, entry: Entry, sign: int = 1) -> "Line":
        """Raises ValueError for an entry that one of the databases could not store."""
        microseconds, nanos = microseconds_of(entry), nanos_of(entry)
        if max(microseconds, nanos or 0) >= 2**63 or not 0 <= entry.attempt < 2**31:
            raise ValueError("an amount is too large to store")
        if (nanos is None) != (not entry.currency):
            raise ValueError("an entry must have both a cost and a currency, or neither")
        names = entry.team + entry.cost_centre + entry.namespace + entry.node_pool + entry.gpu_model
        if len(names.encode()) > _MOST_NAME_BYTES:
            raise ValueError(f"an entry's names are longer than {_MOST_NAME_BYTES:,} bytes together")
        return cls(entry, sign * microseconds, None if nanos is None else sign * nanos)


@dataclass
class Posting:
    head: Head
    lines: list[Line]


def write(connection: sql.Connection, new: Sequence[Posting]) -> None:
    described = [line.entry for posting in new for line in posting.lines]
    shared = zip(*(_keys(connection, table, described) for table in (machines, tenants, prices)), strict=True)
    heads, rows, sums = {}, [], _RollupSums()
    for key, posting in enumerate(new, _next_key(connection, postings)):
        heads[key] = posting.head
        for number, (entry, microseconds, nanos) in enumerate(posting.lines):
            rows.append(
                (key, number, entry.id, *next(shared), entry.state, entry.estimated, microseconds, nanos)
            )
            sums.add(posting.head, entry, microseconds, nanos or 0)
    insert_rows(connection, postings, [(key, *head) for key, head in heads.items()])
    insert_rows(connection, entries, rows)
    write_packs(connection, heads, rows)
    sums.save(connection)


def withdraw(connection: sql.Connection, provisional_ids: Collection[str]) -> None:
    """Only a provisional statement is ever taken out."""
    ids, sums = list(provisional_ids), _RollupSums()
    for start in range(0, len(ids), _KEYS_AT_ONCE):
        chosen = postings.c.provisional, postings.c.id.in_(ids[start : start + _KEYS_AT_ONCE])
        columns = (LINES.c[name] for name in LINES.c.keys() if _is_rolled_up(LINES.c[name].name))  # noqa: SIM118
        for row in connection.execute(sql.select(*columns).select_from(LINES).where(*chosen)):
            sums.add(row, row, -row.gpu_microseconds, -(row.cost_nanos or 0))
        keys = connection.scalars(sql.select(postings.c.key).where(*chosen)).all()
        connection.execute(entries.delete().where(entries.c.posting.in_(keys)))
        connection.execute(packs.delete().where(packs.c.key.in_(keys)))
        connection.execute(postings.delete().where(postings.c.key.in_(keys)))
    sums.save(connection)
    if days := {key[1] for key in sums.by_key}:
        is_empty = rollups.c.gpu_microseconds == 0, rollups.c.cost_units * NANOS == -rollups.c.cost_nanos
        connection.execute(
            rollups.delete().where(rollups.c.usage_day.in_(days), rollups.c.provisional, *is_empty)
        )


def _is_rolled_up(name: str) -> bool:
    return name in _ROLLUP_KEY or name in _SUMS


class _RollupSums:
    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, head: Any, entry: Any, microseconds: int, nanos: int) -> None:
        sums = self.by_key[
            *(head.billing_month, head.usage_day, head.cluster, head.kind, entry.state),
            *(entry.team, entry.cost_centre, entry.namespace, entry.node_pool, entry.gpu_model),
            *(entry.currency or "", entry.list_price, entry.estimated, head.provisional),
        ]
        sums[0] += microseconds
        sums[1] += nanos

    def save(self, connection: sql.Connection) -> None:
        if not self.by_key:
            return
        insert = insert_into(connection, rollups)
        added = {name: rollups.c[name] + insert.excluded[name] for name in _SUMS}
        connection.execute(
            insert.on_conflict_do_update(index_elements=_ROLLUP_KEY, set_=added),
            [
                dict(zip((*_ROLLUP_KEY, *_SUMS), (*key, microseconds, *divmod(nanos, NANOS)), strict=True))
                for key, (microseconds, nanos) in self.by_key.items()
            ],
        )


def _keys(connection: sql.Connection, table: sql.Table, described: list[Entry]) -> list[int]:
    """Each entry's row in a shared table, which is added if it is new."""
    # A tuple is hashed anew each time, so each entry's is numbered at once.
    distinct: dict[tuple[Any, ...], int] = {}
    numbers = [
        distinct.setdefault(each, len(distinct)) for each in map(attrgetter(*described_by(table)), described)
    ]
    # A tenant with no person keeps the digest that it had before the ledger knew people.
    wanted = {derive_id(*each[:-1] if table is tenants and not each[-1] else each): each for each in distinct}
    digests, keys = list(wanted), dict[tuple[Any, ...], int]()
    for start in range(0, len(digests), _KEYS_AT_ONCE):
        query = sql.select(table.c.digest, table.c.key).where(
            table.c.digest.in_(digests[start : start + _KEYS_AT_ONCE])
        )
        keys |= {wanted.pop(digest): key for digest, key in connection.execute(query)}
    if wanted:
        added = list(enumerate(wanted.items(), _next_key(connection, table)))
        insert_rows(connection, table, [(key, digest, *each) for key, (digest, each) in added])
        keys |= {each: key for key, (_, each) in added}
    by_number = [keys[each] for each in distinct]
    return [by_number[number] for number in numbers]


def _next_key(connection: sql.Connection, table: sql.Table) -> int:
    """Safe without a sequence, since there is one writer at a time."""
    return int(connection.scalar(sql.select(sql.func.max(table.c.key))) or 0) + 1
