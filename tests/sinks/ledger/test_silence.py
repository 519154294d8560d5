"""Connections to PostgreSQL that go silent, and those that only seem to."""

from contextlib import closing

import pytest

from sinks.ledger import postgresql as connections
from sinks.ledger import store
from sinks.ledger.store import Ledger, LedgerUnavailable, insert_rows
from sinks.ledger.tables import positions
from tests.support.command import eventually
from tests.support.silence import Proxy


@pytest.fixture
def proxy(postgresql):
    with Proxy(postgresql.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def url(postgresql):
    return postgresql.new_database()  # a schema would share the lock with other tests


@pytest.fixture
def ledger(url, postgresql, proxy):
    with closing(Ledger(url.replace(str(postgresql.port), str(proxy.port)), writes_briefly=True)) as ledger:
        yield ledger


@pytest.fixture
def impatient(monkeypatch):
    """For the connection that it is given. Those that ask after its backend have the usual time."""

    def hurry(connection):
        own = connection.connection.driver_connection
        usual = connections._Connection._silence_seconds.fget
        silence = property(lambda each: 1 if each is own else usual(each))
        monkeypatch.setattr(connections._Connection, "_silence_seconds", silence)
        return own

    return hurry


def write(connection, topic):
    insert_rows(connection, positions, [(topic, 0, b"")])


def topics(ledger):
    with ledger.reading() as connection:
        return {row.topic for row in connection.execute(positions.select())}


def test_a_long_query_is_waited_for(ledger, impatient):
    with ledger.reading() as connection:
        impatient(connection)
        assert connection.exec_driver_sql("SELECT 7 FROM pg_sleep(3)").scalar() == 7


@pytest.mark.parametrize("only_answers", [False, True])
def test_a_silent_write_fails_names_the_server_and_frees_the_lock(
    ledger, proxy, impatient, only_answers, caplog
):
    with pytest.raises(LedgerUnavailable, match="cannot write the ledger"), ledger.writing() as connection:
        impatient(connection)
        proxy.silence_next(b"COPY", only_answers=only_answers)
        write(connection, "lost")
    assert f"no answer from PostgreSQL at {proxy.address} in 1 s" in caplog.text
    with ledger.writing() as connection:
        write(connection, kept := f"kept {only_answers}")
    assert topics(ledger) & {"lost", kept} == {kept}


def test_a_pooled_connection_that_is_silent_is_replaced(ledger, proxy, impatient):
    with ledger.reading() as connection:
        silent = impatient(connection)
    proxy.silence_open()
    with ledger.reading() as connection:
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
    assert silent.closed


def test_a_server_with_no_free_connection_is_not_taken_for_silent(url, postgresql, impatient):
    Ledger(url).close()
    postgresql.execute("CREATE ROLE lone LOGIN CONNECTION LIMIT 1 IN ROLE pg_read_all_data")
    with closing(Ledger(url.replace("fallow@", "lone@"))) as ledger, ledger.reading() as connection:
        impatient(connection)
        assert connection.exec_driver_sql("SELECT 7 FROM pg_sleep(3)").scalar() == 7


@pytest.mark.parametrize("is_brief", [True, False])
def test_only_a_brief_writer_that_keeps_the_server_waiting_loses_the_lock(url, monkeypatch, is_brief):
    monkeypatch.setattr(connections, "BRIEF_SECONDS", 0)
    with closing(Ledger(url, writes_briefly=is_brief)) as first, closing(Ledger(url)) as second:
        monkeypatch.setattr(store, "_WAIT_SECONDS", 0.1)

        def may_write():
            try:
                with second.writing():
                    return True
            except LedgerUnavailable:
                return False

        if is_brief:
            with pytest.raises(LedgerUnavailable), first.writing():
                eventually(may_write, "the lock")
        else:
            with first.writing():
                assert not may_write()
