"""With no broker, the ledger topic's old messages leave the SQLite file, and can still be read."""

from contextlib import closing

import pytest

from common.bus import Message
from common.errors import FallowError
from common.times import DAY_MS
from connectors.bus import sqlite
from connectors.bus.reader import read_topic
from connectors.bus.sqlite import SqliteBus
from connectors.clock import now_ms
from schemas.topics import TopicSpec


@pytest.fixture
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_BLOCK_BYTES", 10_000)
    with closing(SqliteBus(tmp_path / "topics.db", [TopicSpec("t", 1, None)], durable=False)) as bus:
        yield bus


async def send(bus, keys):
    await bus.send([Message("t", 0, b"%d" % key, b"%1000d" % key) for key in keys])


async def keys(bus, offset=0):
    return [int(each.value) async for some in read_topic(bus, "t", offset) for each in some]


async def test_it_reads_the_same_from_every_offset(bus, tmp_path):
    await send(bus, [*range(30), 3, 9, 10])
    before = [await keys(bus, offset) for offset in range(35)]
    await bus.archive("t", now_ms() + 1)
    assert len(list(tmp_path.glob("archive/*/*.zst"))) == 3
    assert [await keys(bus, offset) for offset in range(35)] == before


async def test_the_file_stops_growing(bus):
    pages = []
    for day in range(6):
        await send(bus, range(100 * day, 100 * day + 100))
        await bus.archive("t", now_ms() + 1)
        pages += bus._db.execute("PRAGMA page_count").fetchone()
    assert pages[-1] <= pages[1] + 2 and await keys(bus) == list(range(600))


async def test_what_is_recent_stays(bus, tmp_path):
    await send(bus, range(30))
    await bus.archive("t", now_ms() - DAY_MS)
    assert not (tmp_path / "archive").exists()


async def test_a_crash_after_the_write_loses_and_doubles_nothing(bus, monkeypatch):
    await send(bus, range(30))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(bus, "discard", lambda *_: 1 / 0)
        await bus.archive("t", now_ms() + 1)
    assert await keys(bus) == list(range(30))
    await bus.archive("t", now_ms() + 1)
    assert await keys(bus) == list(range(30))


@pytest.mark.parametrize(
    "harm", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-9])]
)
async def test_a_lost_file_is_named_and_never_skipped(bus, tmp_path, harm):
    await send(bus, range(30))
    await bus.archive("t", now_ms() + 1)
    harm(second := sorted(tmp_path.glob("archive/*/*.zst"))[1])
    with pytest.raises(FallowError, match=f"cannot read {second}"):
        await keys(bus)
    assert await keys(bus, 18) == list(range(18, 30))
