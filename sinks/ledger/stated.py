"""Reads final statements, and charges, as their corrections have left them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql
from msgspec.structs import replace

from common.billing import Calendar, Month
from schemas.events.ledger import Capacity, Entry
from sinks.ledger.amounts import microseconds_of, money_text, nanos_of, seconds_text
from sinks.ledger.packs import pages_of
from sinks.ledger.postings import described_by
from sinks.ledger.selection import Selection, known_clusters
from sinks.ledger.store import Damaged, is_among
from sinks.ledger.tables import adjustments, entries, machines, postings, prices, tenants

_HOURS_AT_ONCE = 2000  # to a transaction, so that the ledger role never waits long
_PAGE_ENTRIES = 200_000
_SHARED = machines, tenants, prices
_FIELDS = [*(name for table in _SHARED for name in described_by(table)), "state", "estimated"]
_LINES = sql.select(
    *entries.c[
        "posting", "gpu_microseconds", "cost_nanos", "machine", "tenant", "price", "state", "estimated"
    ]
)
_FINALS = sql.select(
    *postings.c[
        "statement_id", "cluster", "node", "start_ms", "end_ms", "usage_month", "billing_month", "capacity"
    ]
)
_IS_FINAL = (postings.c.kind == "usage") & ~postings.c.provisional
_CAPACITY = msgspec.json.Decoder(list[Capacity])
_description_of = attrgetter(*_FIELDS)

_Line = tuple[tuple[Any, ...], int, int | None]  # a description, microseconds and nanos


class Step(NamedTuple):
    """A statement, which has no adjustment, or one of its corrections."""

    adjustment_id: str | None
    follows_bills: bool
    lines: list[_Line]


@dataclass
class Stated:
    """A final statement, with its entries as its corrections have left them. They have no ids."""

    id: str
    cluster: str
    node: str  # empty for a charge, whose cost may be negative
    start_ms: int
    end_ms: int
    usage_month: Month
    billing_month: Month
    capacity: list[Capacity]  # as it was first stated; empty if that was before the ledger kept it
    entries: list[Entry]
    steps: list[Step]

    @property
    def corrections(self) -> int:
        return sum(step.adjustment_id is not None for step in self.steps)

    def history(self) -> Iterator[tuple[Step, list[Entry], list[Entry]]]:
        """Each step, with the entries before and after it."""
        net, after = _Net(), list[Entry]()
        for step in self.steps:
            before, after = after, net.add(step.lines).entries()
            yield step, before, after


@dataclass
class Outline(Stated):
    """An hour with its holders added up, and with no steps.

    Its entries name no pod, and are `busy` for all that was held and `free` for the rest. So they have each
    machine's time and cost at each price, and a rule that goes by those alone can tell if the hour is right.
    """

    # The same before any stored bill. None if another correction followed one, which only the steps untangle.
    unbilled: list[Entry] | None


class Final(NamedTuple):
    """What never changes of a final statement, or of a charge."""

    id: str
    cluster: str
    node: str
    start_ms: int
    end_ms: int
    usage_month: Month
    billing_month: Month
    capacity: str | None  # as JSON

    def fields(self) -> tuple[str, str, str, int, int, Month, Month, list[Capacity]]:
        """The first fields of a `Stated`."""
        return *self[:-1], _CAPACITY.decode(self.capacity or "[]")


def hour_pages(connection: sql.Connection, calendar: Calendar, selection: Selection) -> list[Selection]:
    """Oldest first. A month means the hours in it."""
    return list(pages_of(connection, selection.of_hours(calendar), _PAGE_ENTRIES))


def read_finals(connection: sql.Connection, page: Selection) -> list[Final]:
    """Oldest first."""
    query = _FINALS.where(*page.where(), _IS_FINAL).order_by(postings.c.start_ms, postings.c.key)
    return list(map(Final._make, connection.execute(query).all()))


def count_hours(connection: sql.Connection, calendar: Calendar, selection: Selection) -> int:
    hours = selection.of_hours(calendar)
    return connection.scalar(sql.select(sql.func.count()).where(*hours.where(), _IS_FINAL)) or 0


def in_batches(finals: Sequence[Final]) -> Iterator[Sequence[Final]]:
    return (finals[start : start + _HOURS_AT_ONCE] for start in range(0, len(finals), _HOURS_AT_ONCE))


def read_hours(connection: sql.Connection, batch: Sequence[Final]) -> list[Stated]:
    steps = _steps(
        connection,
        postings.c.start_ms.between(batch[0].start_ms, batch[-1].start_ms),
        postings.c.statement_id.in_([final.id for final in batch]),
    )
    return [_stated(final, steps[final.id]) for final in batch]


def stated_hours(connection: sql.Connection, calendar: Calendar, selection: Selection) -> Iterator[Stated]:
    for page in hour_pages(connection, calendar, selection):
        for batch in in_batches(read_finals(connection, page)):
            yield from read_hours(connection, batch)


class _Net:
    """Adds up entries that have the same description."""

    def __init__(self) -> None:
        self._sums: dict[tuple[Any, ...], list[int]] = {}

    def add(self, lines: Sequence[_Line]) -> "_Net":
        for description, microseconds, nanos in lines:
            sums = self._sums.setdefault(description, [0, 0])
            sums[0] += microseconds
            sums[1] += nanos or 0
        return self

    def entries(self) -> list[Entry]:
        """In an order that does not depend on the database."""
        left = [(described(description), sums) for description, sums in self._sums.items() if any(sums)]
        left.sort(key=lambda each: each[0][0])
        return [with_amounts(entry, *sums) for (_, entry), sums in left]


@lru_cache(maxsize=2**15)  # a pod is in the same state, at the same price, hour after hour
def described(description: tuple[Any, ...]) -> tuple[str, Entry]:
    """What it sorts by, and an entry with no amounts."""
    return repr(description), Entry(
        id="", gpu_seconds="0", cost=None, **dict(zip(_FIELDS, description, strict=True))
    )


def with_amounts(entry: Entry, microseconds: int, nanos: int) -> Entry:
    cost = money_text(nanos) if entry.currency else None
    return replace(entry, gpu_seconds=seconds_text(microseconds), cost=cost)


def netted(lines: Sequence[Entry]) -> list[Entry]:
    return (
        _Net()
        .add([(_description_of(each), microseconds_of(each), nanos_of(each)) for each in lines])
        .entries()
    )


def stated_charges(connection: sql.Connection, id_start: str = "") -> dict[str, Stated]:
    """By id. Those that have been taken back are there too, with no entries."""
    chosen = (
        postings.c.cluster.in_(known_clusters(connection)),
        postings.c.node == "",
        postings.c.statement_id.startswith(id_start, autoescape=True),
    )
    finals = {row[0]: Final(*row) for row in connection.execute(_FINALS.where(*chosen))}
    steps = _steps(connection, *chosen)
    return {
        key: _stated(final._replace(billing_month=final.usage_month), steps[key])
        for key, final in sorted(finals.items())
    }


def _steps(connection: sql.Connection, *conditions: sql.ColumnElement[bool]) -> dict[str, list[Step]]:
    """By statement, in the order of their booking, which a rebuild keeps."""
    heads = connection.execute(
        sql.select(*postings.c["key", "statement_id", "adjustment_id"], adjustments.c.follows_bills)
        .outerjoin_from(postings, adjustments, adjustments.c.id == postings.c.adjustment_id)
        .where(*conditions)
    ).all()
    lines, steps = _lines(connection, [head[0] for head in heads]), defaultdict(list)
    for key, owner, adjustment_id, follows_bills in sorted(map(tuple, heads)):
        steps[owner].append(Step(adjustment_id, bool(follows_bills), lines[key]))
    return steps


def _lines(connection: sql.Connection, keys: list[int]) -> dict[int, list[_Line]]:
    """By posting. What entries share is read once, since a join would hand it over with each."""
    query = _LINES.where(is_among(entries.c.posting, keys))
    with connection.execute(query) as result:
        rows = result.cursor.fetchall()  # the driver's tuples, which SQLAlchemy would take as long to wrap
    kinds = {row[3:] for row in rows}
    machine_of, tenant_of, price_of = (
        read_shared(connection, table, {kind[place] for kind in kinds}) for place, table in enumerate(_SHARED)
    )
    descriptions = {
        kind: (*machine_of[kind[0]], *tenant_of[kind[1]], *price_of[kind[2]], kind[3], bool(kind[4]))
        for kind in kinds
    }
    lines = defaultdict(list)
    for row in rows:
        lines[row[0]].append((descriptions[row[3:]], row[1], row[2]))
    return lines


def read_shared(connection: sql.Connection, table: sql.Table, keys: set[int]) -> dict[int, tuple[Any, ...]]:
    query = sql.select(*table.c["key", *described_by(table)]).where(is_among(table.c.key, keys))
    found = {row[0]: row[1:] for row in connection.execute(query).all()}
    if len(found) < len(keys):
        raise Damaged(f"an entry refers to a row of {table.name} that is gone")
    return found


def _stated(final: Final, steps: list[Step]) -> Stated:
    return Stated(
        *final.fields(), _Net().add([line for step in steps for line in step.lines]).entries(), steps
    )
