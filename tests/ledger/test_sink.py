"""The ledger holds each statement once, whatever is repeated or interrupted."""

import json
import sqlite3
from contextlib import closing

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from connectors.bus.sqlite import SqliteBus
from schemas.bus import Message
from schemas.errors import FallowError
from schemas.ledger_events import LedgerStatement
from schemas.topics import Topics
from sinks.ledger import sink, tables
from sinks.ledger.store import Ledger
from tests.ledger.statements import statement
from tests.support.scene import at

TOPICS = Topics("t")


@pytest.fixture
def ledger(tmp_path):
    with closing(Ledger(tmp_path / "ledger.db")) as opened:
        yield opened


@pytest.fixture
def bus(tmp_path):
    with closing(SqliteBus(tmp_path / "topics.db")) as opened:
        yield opened


async def deliver(bus, ledger, *items):
    """Returns what the ledger then holds."""
    for item in items:
        if not isinstance(item, bytes):
            item = msgspec.json.encode(
                LedgerStatement(id="e", source="s", subject="n", time=at(60), data=item)
            )
        await bus.send([Message(TOPICS.ledger, 0, None, item)])
    await sink.run_ledger_sink(bus, TOPICS, ledger, follow=False)
    return list(ledger.statements("lab"))


async def reasons(bus):
    return [json.loads(letter.value)["reason"] for letter in await bus.fetch(TOPICS.dead_letters, 0, 0)]


@pytest.mark.parametrize("price", ["1.006", None])
async def test_a_statement_comes_back_as_it_went_in_however_often_it_is_sent(bus, ledger, price):
    assert await deliver(bus, ledger, *[statement(price=price)] * 3) == [statement(price=price)]
    assert await reasons(bus) == []


async def test_the_open_hour_only_moves_forward(bus, ledger):
    assert await deliver(bus, ledger, statement(15), statement(30), statement(15)) == [statement(30)]
    assert await deliver(bus, ledger, statement(), statement(45)) == [statement()]


async def test_a_final_statement_is_never_replaced(bus, ledger):
    assert await deliver(bus, ledger, statement(), statement(team="blue")) == [statement()]
    assert await reasons(bus) == ["the statement differs from the final one already booked, which is kept"]


async def test_a_bad_statement_costs_no_other(bus, ledger):
    unbalanced = replace(statement(node="n2"), cost="9")
    stolen_ids = replace(statement(), id="another")
    assert await deliver(bus, ledger, b"junk", unbalanced, statement(), stolen_ids) == [statement()]
    assert "do not add up" in (await reasons(bus))[1]
    assert len(await reasons(bus)) == 3


async def test_a_failure_while_booking_leaves_no_part_of_a_statement(bus, ledger, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    await deliver(bus, ledger, statement(15))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(sink, "save_position", fail)
        await deliver(bus, ledger, statement())
    assert list(ledger.statements("lab")) == [statement(15)]
    assert await deliver(bus, ledger) == [statement()]


@pytest.mark.parametrize("count", [1, 3])
async def test_a_topic_that_was_made_anew_is_read_from_its_start(bus, ledger, tmp_path, count):
    await deliver(bus, ledger, statement(node="a1"), statement(node="a2"))
    with closing(SqliteBus(tmp_path / "other.db")) as other:
        booked = await deliver(other, ledger, *(statement(node=f"b{index}") for index in range(count)))
    assert len(booked) == 2 + count


def test_the_migrations_build_the_tables_that_the_code_expects(ledger):
    with ledger.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_ledger_from_a_newer_version_is_refused(ledger, tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(FallowError, match="newer Fallow"):
        Ledger(tmp_path / "ledger.db")


def test_a_file_that_is_no_ledger_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes " * 100)
    with pytest.raises(FallowError, match="not a database"):
        Ledger(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "my notes " * 100
