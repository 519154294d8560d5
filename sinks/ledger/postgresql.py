"""Connections to PostgreSQL that are given up once they fall silent, however long a healthy query takes.

A busy server says nothing either, so a second connection asks what the first one's backend is doing.
"""

import logging
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import psycopg
import sqlalchemy as sql
from psycopg.conninfo import timeout_from_conninfo

from common import liveness

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_LAST_CHANCE_SECONDS = 1  # for an answer that set out as the backend was looked at
_WRITE_LOCK = int.from_bytes(b"fallow")
_BRIEF_MARK = _WRITE_LOCK + 1
# That a writer may keep the server waiting, and others with it. A command may compute for long meanwhile.
BRIEF_SECONDS, _LONG_SECONDS = 30, 1800

_BACKEND = """FROM pg_stat_activity
    WHERE pid = %s AND (extract(epoch FROM xact_start)::text = %s OR state = 'disabled')"""
_HOLDERS = """SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted
    AND (classid::bigint << 32 | objid::bigint) = {}"""
_ABANDONED = f"""FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND wait_event_type = 'Client'
    AND pid IN ({_HOLDERS.format(_WRITE_LOCK)})
    AND extract(epoch FROM clock_timestamp() - state_change)
        > CASE WHEN pid IN ({_HOLDERS.format(_BRIEF_MARK)}) THEN %s ELSE %s END"""
_IS_FULL = "too many", "connection slots", "no more connections"  # a refusal has no code in libpq


class _Silent(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[Any]):
    options: dict[str, Any]
    # The process and the start of the transaction. Without one, nothing is asked that takes time.
    backend: tuple[int, str] | None = None

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().wait(self._watched(gen), *args, **kwargs)
        except _Silent as error:
            log.warning("%s. That connection is given up.", error)
            self.pgconn.finish()
            with suppress(psycopg.Error):  # it may hold locks, and would never hear that its client has gone
                self._ask("pg_terminate_backend(pid)")
            raise
        finally:
            if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                self.backend = None

    @property
    def _silence_seconds(self) -> int:
        return timeout_from_conninfo(self.options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes it when the socket is ready, and else ten times a second."""
        try:
            wanted, patience_seconds = next(steps), self._silence_seconds
            due, is_doubted = time.monotonic() + patience_seconds, False
            while True:
                if ready := (yield wanted):
                    due, is_doubted = time.monotonic() + patience_seconds, False
                elif time.monotonic() >= due:
                    if is_doubted:
                        place = f"{self.info.host}:{self.info.port}"
                        raise _Silent(f"no answer from PostgreSQL at {place} in {patience_seconds} s")
                    is_doubted = not self._is_at_work()
                    due = time.monotonic() + (_LAST_CHANCE_SECONDS if is_doubted else patience_seconds)
                    liveness.beat()
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def _is_at_work(self) -> bool:
        for _ in range(2):  # an hour's migration must not be lost to one bad connection of these
            try:
                return self._ask("wait_event_type IS DISTINCT FROM 'Client'")
            except psycopg.Error as error:
                if any(words in str(error) for words in _IS_FULL):
                    log.warning("PostgreSQL at %s is slow, and has no free connection", self.info.host)
                    return True
        return False

    def _ask(self, about_backend: str) -> bool:
        """Of the same server, where a name has several."""
        if not self.backend:
            return False
        with _connect(self.options, autocommit=True) as other:
            row = other.execute(f"SELECT {about_backend} {_BACKEND}", self.backend).fetchone()
        return bool(row and row[0])


def _connect(options: dict[str, Any], *, autocommit: bool = False) -> _Connection:
    # A prepared plan is made while the tables are small, and is then kept.
    connection = _Connection.connect(**options, autocommit=autocommit, prepare_threshold=None)
    info = connection.info
    connection.options = options | {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
    return connection


def create_engine(url: sql.URL) -> sql.Engine:
    defaults = {"connect_timeout": str(_CONNECT_SECONDS), "application_name": "fallow"}
    engine = sql.create_engine(url.set(query=defaults | dict(url.query)), pool_pre_ping=True)
    sql.event.listen(engine, "do_connect", lambda _dialect, _record, _args, options: _connect(options))
    return engine


def begin_reading(connection: sql.Connection) -> None:
    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
    _identify(connection)


def begin_writing(connection: sql.Connection, wait_seconds: float, *, is_brief: bool) -> None:
    """Waits for the writer before. One whose client has long been silent is ended, which rolls it back."""
    _identify(connection)
    ask = connection.exec_driver_sql
    ask(f"SET LOCAL lock_timeout = '{wait_seconds}s'")
    if is_brief:
        ask(f"SELECT pg_advisory_xact_lock_shared({_BRIEF_MARK})")
    if not ask(f"SELECT pg_try_advisory_xact_lock({_WRITE_LOCK})").scalar():
        if ask(f"SELECT pg_terminate_backend(pid) {_ABANDONED}", (BRIEF_SECONDS, _LONG_SECONDS)).first():
            log.warning("a writer that had fallen silent held the ledger's lock, and was rolled back")
        ask(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")


def _identify(connection: sql.Connection) -> None:
    """In each transaction, since a pooler may give each another backend."""
    own: Any = connection.connection.driver_connection
    found = connection.exec_driver_sql("SELECT pg_backend_pid(), extract(epoch FROM now())::text")
    own.backend = tuple(found.one())
