"""The ledger in SQLite. A statement is stored whole or not at all, and storing it again changes nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from schemas.amounts import MONEY_DIGITS, SECOND_DIGITS, to_amount, to_units
from schemas.bus import Position
from schemas.errors import FallowError
from schemas.ledger import Entry, Statement
from schemas.times import format_time, parse_time, to_ms
from sinks.ledger.tables import entries, positions, statements

_BUSY_SECONDS = 30


class Ledger:
    """Opening a ledger creates it, or brings it up to the current format."""

    def __init__(self, path: Path) -> None:
        self._path = path
        url = sql.URL.create("sqlite", database=str(path))
        self.engine = sql.create_engine(url, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None})
        sql.event.listen(self.engine, "connect", _configure)
        config = Config()
        config.set_main_option("script_location", "sinks.ledger:migrations")
        try:
            with self.transaction() as config.attributes["connection"]:
                command.upgrade(config, "head")
        except CommandError as error:
            raise FallowError(
                f"{path} was written by a newer Fallow. Upgrade to open it. ({error})"
            ) from error

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        try:
            with self.engine.begin() as connection:
                # Left to itself, sqlite3 begins only at the first write, and not for a migration.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except sql.exc.DatabaseError as error:
            raise FallowError(f"cannot write the ledger {self._path}: {error.orig}") from error

    def position(self, topic: str) -> Position | None:
        query = sql.select(positions.c.last_offset, positions.c.last_digest).where(positions.c.topic == topic)
        with self.engine.connect() as connection:
            row = connection.execute(query).first()
        return Position(*row) if row else None

    def statements(
        self, cluster: str, start_ms: int | None = None, end_ms: int | None = None
    ) -> Iterator[Statement]:
        """Those whose period starts in the range, oldest first."""
        head = [column.label(f"head_{column.name}") for column in statements.c]
        query = (
            sql.select(*head, entries).join_from(statements, entries).where(statements.c.cluster == cluster)
        )
        if start_ms is not None:
            query = query.where(statements.c.period_start >= _moment(format_time(start_ms)))
        if end_ms is not None:
            query = query.where(statements.c.period_start < _moment(format_time(end_ms)))
        query = query.order_by(statements.c.period_start, statements.c.node, statements.c.id, entries.c.id)
        with self.engine.connect() as connection:
            for _, group in groupby(connection.execute(query).mappings(), lambda row: row["head_id"]):
                rows = list(group)
                fields = {column.name: rows[0][f"head_{column.name}"] for column in statements.c}
                fields |= {key: format_time(to_ms(fields[key])) for key in ("period_start", "period_end")}
                lines = [msgspec.convert(_with_amounts(row), Entry) for row in rows]
                yield msgspec.convert(_with_amounts(fields) | {"summary": "", "entries": lines}, Statement)


def book(connection: sql.Connection, statement: Statement) -> None:
    """Raises ValueError, having written nothing, for a statement that must not be booked."""
    head = _with_units(statement) | {
        key: _moment(getattr(statement, key)) for key in ("period_start", "period_end")
    }
    del head["summary"], head["entries"]
    lines = [_with_units(entry) | {"statement_id": statement.id} for entry in statement.entries]
    if not lines:
        raise ValueError("the statement has no entries")
    for column in ("gpu_microseconds", "cost_nanos"):
        if sum(int(line[column] or 0) for line in lines) != (head[column] or 0):
            raise ValueError(f"the entries' {column} do not add up to the statement's total")

    own_entries = entries.c.statement_id == statement.id
    if stored := connection.execute(statements.select().where(statements.c.id == statement.id)).first():
        if not stored.provisional:
            booked = connection.execute(entries.select().where(own_entries).order_by(entries.c.id)).mappings()
            if not statement.provisional and list(map(dict, booked)) != sorted(
                lines, key=lambda line: line["id"]
            ):
                raise ValueError("the statement differs from the final one already booked, which is kept")
            return
        if statement.provisional and head["period_end"] <= stored.period_end:
            return
    try:
        with connection.begin_nested():
            connection.execute(entries.delete().where(own_entries))
            connection.execute(statements.delete().where(statements.c.id == statement.id))
            connection.execute(statements.insert(), head)
            connection.execute(entries.insert(), lines)
    except sql.exc.IntegrityError as error:
        raise ValueError(f"the statement clashes with one already booked: {error.orig}") from None


def save_position(connection: sql.Connection, topic: str, position: Position) -> None:
    connection.execute(positions.delete().where(positions.c.topic == topic))
    connection.execute(
        positions.insert(), {"topic": topic, "last_offset": position.offset, "last_digest": position.digest}
    )


def _configure(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _moment(timestamp: str) -> datetime:
    return datetime.fromisoformat(format_time(parse_time(timestamp))).replace(tzinfo=None)


def _with_units(record: Statement | Entry) -> dict[str, Any]:
    """SQLite has no decimals, so amounts are stored as whole microseconds and nanos."""
    fields = msgspec.structs.asdict(record)
    fields["gpu_microseconds"] = to_units(fields.pop("gpu_seconds"), SECOND_DIGITS)
    cost = fields.pop("cost")
    fields["cost_nanos"] = None if cost is None else to_units(cost, MONEY_DIGITS)
    if max(fields["gpu_microseconds"], fields["cost_nanos"] or 0) >= 2**63:
        raise ValueError("an amount is too large to store")
    return fields


def _with_amounts(row: Mapping[Any, Any]) -> dict[str, Any]:
    cost = None if row["cost_nanos"] is None else to_amount(row["cost_nanos"], MONEY_DIGITS)
    return {str(name): value for name, value in row.items()} | {
        "gpu_seconds": to_amount(row["gpu_microseconds"], SECOND_DIGITS),
        "cost": cost,
    }
