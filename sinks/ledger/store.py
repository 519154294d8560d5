"""Opens the ledger's database, SQLite or PostgreSQL. Writers take turns, and readers see one snapshot."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from common.billing import Calendar
from common.errors import FallowError
from connectors.files.sqlite_file import use_wal
from sinks.ledger import tables

REVISION = "5"
_WAIT_SECONDS = 30  # for another writer


class LedgerUnavailable(FallowError):
    """The database is down, busy or full. What failed has changed nothing, and may be tried again."""


class Damaged(FallowError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the ledger is damaged: {what}. `fallow ledger rebuild` makes a sound copy.")


class NoLedger(FallowError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"there is no ledger at {name}. `fallow run` or `fallow ledger import` creates one. "
            "To read another, name it with --config or --ledger."
        )
        self.name = name


class Ledger:
    """Opening a ledger brings it up to the current format. A current one needs only the right to read."""

    def __init__(
        self,
        location: str | Path,
        time_zone: str | None = None,
        *,
        create: bool = True,
        writes_briefly: bool = False,
        cache_mib: int = 2,  # of SQLite's pages, which each pooled connection keeps until it is closed
    ) -> None:
        """Another writer soon ends a transaction that was to be brief, if that leaves the server waiting."""
        self.location, url = location, _url(location)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database) if self.is_sqlite else str(url.set(drivername="postgresql", query={}))
        if self.is_sqlite and not (path := Path(self.name)).exists():
            if not create:
                raise NoLedger(self.name)
            path.parent.mkdir(parents=True, exist_ok=True)
        if self.is_sqlite:
            self.engine = _sqlite(url, cache_mib)
        else:
            from sinks.ledger import postgresql  # its driver is slow to load

            self._postgresql, self.engine = postgresql, postgresql.create_engine(url)
        self._writes_briefly = False  # a migration does not
        try:
            self.calendar = self._open(time_zone, create=create)
        except BaseException:
            self.close()
            raise
        self._writes_briefly = writes_briefly

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        with self._transaction("read") as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                self._postgresql.begin_reading(connection)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        """No other writer runs meanwhile, so a month cannot close between a check and a booking."""
        with self._transaction("write") as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                self._postgresql.begin_writing(connection, _WAIT_SECONDS, is_brief=self._writes_briefly)
            yield connection

    @contextmanager
    def _transaction(self, verb: str) -> Iterator[sql.Connection]:
        driver = self.engine.dialect.loaded_dbapi
        try:
            with self.engine.begin() as connection:
                yield connection
        except (sql.exc.DBAPIError, driver.Error) as error:
            cause = getattr(error, "orig", error)
            kind = LedgerUnavailable if isinstance(cause, driver.OperationalError) else FallowError
            first_line = str(cause).partition("\n")[0]
            raise kind(f"cannot {verb} the ledger {self.name}: {first_line}") from error

    def _open(self, time_zone: str | None, *, create: bool) -> Calendar:
        with self.reading() as connection:
            names = sql.inspect(connection).get_table_names()
            is_ledger = {"alembic_version", "positions"}.issubset(names)
            revision = connection.scalar(sql.text("SELECT * FROM alembic_version")) if is_ledger else None
        if not is_ledger and (self.is_sqlite or "alembic_version" in names) and names:
            raise FallowError(
                f"{self.name} holds something else than a ledger. Give Fallow a database of its own."
            )
        if not (is_ledger or create):
            raise NoLedger(self.name)
        if revision != REVISION:
            self._migrate(time_zone or "UTC")
        with self.reading() as connection:
            own_zone: str = connection.execute(sql.select(tables.calendar.c.time_zone)).scalar_one()
        if time_zone not in (None, own_zone):
            raise FallowError(
                f"the ledger {self.name} bills in {own_zone}, but ledger.time_zone is {time_zone}. "
                f"Set it to {own_zone}, or rebuild the ledger in a new database."
            )
        return Calendar(own_zone)

    def _migrate(self, time_zone: str) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config(attributes={"time_zone": time_zone})
        config.set_main_option("script_location", "sinks.ledger:migrations")
        try:
            with self.writing() as config.attributes["connection"]:
                command.upgrade(config, REVISION)
        except CommandError as error:
            raise FallowError(
                f"{self.name} was written by a newer Fallow. Upgrade to open it. ({error})"
            ) from error


def insert_rows(connection: sql.Connection, table: sql.Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """By the driver's own bulk path. Each row has all of the table's columns, in order."""
    if not rows:
        return
    target = f"{table.name} ({', '.join(table.c.keys())})"
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(
            f"INSERT INTO {target} VALUES ({', '.join('?' * len(table.c))})", list(rows)
        )
        return
    with connection.connection.cursor().copy(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def insert_into(connection: sql.Connection, table: sql.Table) -> Any:
    """An INSERT that can say what to do on a conflict."""
    return import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


def is_among(column: sql.ColumnElement[int], keys: Iterable[int]) -> sql.ColumnElement[bool]:
    """The keys are written out, since as many parameters are slow to compile."""
    listed = ",".join(f"{key:d}" for key in keys) or "NULL"
    return column.bool_op("IN")(sql.literal_column(f"({listed})"))


def _url(location: str | Path) -> sql.URL:
    if isinstance(location, Path) or "://" not in location:
        return sql.URL.create("sqlite", database=str(location))
    try:
        url = sql.make_url(location)
    except (sql.exc.ArgumentError, ValueError):
        url = None  # whose message would show the password
    if url and url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url and url.drivername == "sqlite" and url.database:
        return url
    raise FallowError("the ledger's URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")


def _sqlite(url: sql.URL, cache_mib: int) -> sql.Engine:
    def configure(connection: Any, _record: object) -> None:
        for pragma in ("synchronous = FULL", f"cache_size = -{1024 * cache_mib}"):
            connection.execute(f"PRAGMA {pragma}")
        if not connection.execute("PRAGMA page_count").fetchone()[0]:  # so that others' files are left alone
            use_wal(connection)

    # Left to itself, sqlite3 begins a transaction only at the first write, and not for a migration.
    engine = sql.create_engine(url, connect_args={"timeout": _WAIT_SECONDS, "isolation_level": None})
    sql.event.listen(engine, "connect", configure)
    return engine
