"""The ledger holds each statement once, whatever is repeated or interrupted."""

import asyncio
import json
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from common import metrics, readiness
from common.bus import Message
from common.errors import FallowError
from connectors.bus.sqlite import SqliteBus
from schemas.events.ledger import Close, ClosePart, LedgerClose
from schemas.records.prices import Price
from schemas.topics import Topics
from sinks.ledger import outbox, sink
from sinks.ledger.outbox import publish
from sinks.ledger.store import Ledger
from tests.sinks.ledger.statements import (
    START,
    adjusted,
    booked,
    closed,
    costs,
    event,
    lines_of,
    move,
    statement,
    verdict_of,
    watched,
)

TOPICS = Topics("t")


@pytest.fixture
def bus(tmp_path):
    with closing(SqliteBus(tmp_path / "topics.db")) as opened:
        yield opened


async def send(bus, *items):
    values = (item if isinstance(item, bytes) else msgspec.json.encode(event(item)) for item in items)
    await bus.send([Message(TOPICS.ledger, 0, None, value) for value in values])


async def deliver(bus, ledger, *items):
    """Returns what the ledger then holds."""
    await send(bus, *items)
    await sink.book_topic(bus, TOPICS, ledger)
    assert verdict_of(ledger).faults == []
    return lines_of(ledger, "id", "gpu_microseconds")


def held(*statements):
    return sorted((each.id, int(each.gpu_seconds) * 10**6) for one in statements for each in one.entries)


async def reasons(bus):
    return [json.loads(letter.value)["reason"] for letter in await bus.fetch(TOPICS.dead_letters, 0, 0)]


@pytest.mark.parametrize("price", ["1.006", None])
async def test_a_statement_is_booked_once_however_often_it_is_sent(bus, ledger, price):
    sent = statement(price=price)
    assert await deliver(bus, ledger, sent, sent) == await deliver(bus, ledger, sent) == held(sent)
    assert await reasons(bus) == []


async def test_the_open_hour_only_moves_forward(bus, ledger):
    assert await deliver(bus, ledger, statement(15)) == held(statement(15))
    assert await deliver(bus, ledger, statement(30), statement(45), statement(15)) == held(statement(45))
    assert await deliver(bus, ledger, statement(team="blue"), statement(45)) == held(statement(team="blue"))
    with ledger.reading() as connection:
        assert set(connection.exec_driver_sql("SELECT team FROM ledger_daily").scalars()) == {"blue", ""}


@pytest.mark.parametrize("rival", [statement(team="blue"), statement(30, start="2026-09-17T14:30:00Z")])
async def test_a_final_statement_is_never_replaced_nor_its_time_booked_twice(bus, ledger, rival):
    assert await deliver(bus, ledger, statement(), rival) == held(statement())
    assert await reasons(bus) == [
        "the statement differs from the final one already booked for that time, which is kept"
    ]


async def test_clusters_share_a_ledger_and_may_share_names(bus, ledger):
    await deliver(bus, ledger, statement(price="3"), statement(price="6", cluster="prod"))
    assert costs(ledger, "cluster") == {"lab": "3.00", "prod": "6.00"}
    assert costs(ledger, "team", clusters=("prod",)) == {"red": "2.00", "(platform)": "4.00"}


async def test_a_bad_statement_costs_no_other(bus, ledger):
    other = statement(node="n2")
    bad = {
        "malformed": b"junk",
        "recursion": b'{"extra": %b%b}' % (b"[" * 100_000, b"]" * 100_000),
        "statement's totals": replace(other, cost="9"),
        "cards x time": replace(other, capacity=statement(node="n2", cards=4).capacity),
        "id of another": replace(other, id=statement().id),
        "one clock hour": replace(other, period_end="2026-09-17T16:00:00Z"),
        "not a time": replace(other, period_start="noon"),
        "NUL": statement(node="n2", team="a\0b"),
        "longer than": statement(node="n2", team="x" * 3000),
        "too large": statement(node="n2", price="99999999999"),
    }
    good = statement(), statement(node="n3", team="\\u0000")
    assert await deliver(bus, ledger, good[0], *bad.values(), good[1]) == held(*good)
    for words, reason in zip(bad, await reasons(bus), strict=True):
        assert words in reason


async def test_a_close_that_is_refused_closes_nothing(bus, ledger):
    retired = {"old": "noon"}
    close = Close(
        month="2026-09",
        time_zone="UTC",
        closed=START,
        by="",
        overhead="platform",
        accepted=[],
        retired=retired,
        totals=[],
    )
    part = LedgerClose(id="c", source="", subject="", time=START, data=ClosePart("", close, "lab", 0, []))
    await deliver(bus, ledger, msgspec.json.encode(part))
    assert "not a time" in (await reasons(bus))[0]
    with ledger.reading() as connection:
        assert connection.exec_driver_sql("SELECT month FROM ledger_closes").all() == []


async def test_sums_hold_in_a_currency_of_small_units(bus, ledger):
    """Together these are more nanos than 64 bits hold."""
    price = Price("900000000.000000001", "IDR", "config")
    await deliver(bus, ledger, *(statement(node=f"n{index}", price=price) for index in range(20)))
    assert costs(ledger, "cluster") == {"lab": "18000000000.00"}
    assert costs(ledger, "workload")["(platform)/(platform)"] == "12000000000.00"


async def test_events_of_a_newer_version_stop_the_sink_and_are_not_skipped(bus, ledger):
    with pytest.raises(FallowError, match="newer Fallow"):
        await deliver(bus, ledger, b'{"schemaversion": 2, "type": "fallow.ledger.statement"}')
    assert await reasons(bus) == []


async def test_a_failure_while_booking_leaves_no_part_of_a_statement(bus, ledger, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    await deliver(bus, ledger, statement(15))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(sink, "_save_position", fail)
        await deliver(bus, ledger, statement())
    assert lines_of(ledger, "id", "gpu_microseconds") == held(statement(15))
    assert await deliver(bus, ledger) == held(statement())


@pytest.mark.parametrize("count", [1, 3])
async def test_a_topic_that_was_made_anew_is_read_from_its_start(bus, ledger, tmp_path, count):
    await deliver(bus, ledger, statement(node="a1"), statement(node="a2"))
    with closing(SqliteBus(tmp_path / "other.db")) as other:
        await deliver(other, ledger, *(statement(node=f"b{index}") for index in range(count)))
    assert len(costs(ledger, "node")) == 2 + count


async def until(look):
    async with asyncio.timeout(120):
        while not await look():
            await asyncio.sleep(0.05)


async def test_the_role_waits_out_a_crash_of_postgresql_and_sends_what_commands_booked(
    bus, postgresql, monkeypatch, caplog
):
    async def has_complained():
        return "Trying again" in caplog.text

    async def has_all():
        return len(lines_of(ledger)) == 6 and await bus.end_offset(TOPICS.ledger, 0) == 3

    async def is_ready():
        return readiness.troubles()["ledger"] is None

    monkeypatch.setattr(sink, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(sink, "_POLL_SECONDS", 0.1)
    with closing(Ledger(postgresql.new_database())) as ledger:
        await deliver(bus, ledger, statement())
        adjusted(ledger, move("red", "blue"))
        postgresql.server.stop()
        try:
            role = asyncio.create_task(sink.run_ledger_sink(bus, "lab", TOPICS, ledger))
            await send(bus, statement(node="n2"))
            await until(has_complained)
            assert readiness.troubles()["ledger"] and metrics.DATABASE_ERRORS.values[()]
        finally:
            postgresql.server.start()
        await until(has_all)
        await until(is_ready)
        assert not role.done()
        role.cancel()
        await asyncio.wait([role])
        assert verdict_of(ledger).faults == []


async def test_a_cluster_that_joins_after_a_close_can_be_rebuilt_first(bus, new_ledger):
    ledger, rebuilt = new_ledger(), new_ledger()
    closed(booked(ledger, statement(cluster="old"), *watched("2026-09-30T23:00", "2026-10-01", "old")))
    await deliver(bus, ledger, statement(price="3"))
    await publish(ledger, "lab", bus, TOPICS)
    await sink.book_topic(bus, TOPICS, rebuilt)
    assert costs(rebuilt, "month", "kind") == {"2026-10/late": "3.00"}
    assert verdict_of(rebuilt).unpublished == {}


async def test_large_corrections_are_published_a_few_at_a_time(bus, new_ledger, monkeypatch):
    ledger, rebuilt = new_ledger(), new_ledger()
    await deliver(bus, ledger, *(statement(node=f"n{number}") for number in range(3)))
    adjusted(ledger, move("red", "blue"))
    sent, send_all = [], bus.send
    monkeypatch.setattr(bus, "send", lambda messages: sent.append(len(messages)) or send_all(messages))
    monkeypatch.setattr(outbox, "_BYTES_AT_ONCE", 1)
    await publish(ledger, "lab", bus, TOPICS)
    await sink.book_topic(bus, TOPICS, rebuilt)
    assert sent == [1, 1, 1] and lines_of(rebuilt) == lines_of(ledger)
