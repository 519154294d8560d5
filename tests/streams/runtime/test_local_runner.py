"""The runner of a cluster with no broker, as it runs live."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from itertools import islice
from threading import get_ident

from benchmarks.fleet import START_MS, Feed, Fleet, minutes, settings_of
from common.times import MINUTE_MS
from connectors.bus.reader import last_watermark_ms, read_topic
from connectors.bus.sqlite import SqliteBus
from fallow.storage import topic_specs
from streams.advice.advisor import Advisor
from streams.runtime.local_runner import run_local
from streams.runtime.stage import NodeStage

SETTINGS = settings_of(window="2m", ledger={"provisional_every": "1m"})
TOPICS = SETTINGS.topics()


def at(minute):
    return START_MS + minute * MINUTE_MS


def bus_at(path):
    return closing(SqliteBus(path, topic_specs(SETTINGS), durable=False))


@asynccontextmanager
async def worker(bus):
    task = asyncio.create_task(run_local(bus, TOPICS))
    async with asyncio.timeout(120):
        yield
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def saved_ms(bus):
    return (await NodeStage.saved(bus, TOPICS, 0)).folded_until_ms


async def published(bus):
    topics = TOPICS.idle_events, TOPICS.ledger
    return [[each.value async for some in read_topic(bus, topic) for each in some] for topic in topics]


async def test_a_crash_between_checkpoints_repeats_no_event_and_a_stop_saves_all(tmp_path):
    *earlier, last = islice(minutes(Fleet(64, churn=0.1), SETTINGS), 9)
    with bus_at(tmp_path / "running.db") as bus:
        feed = Feed(bus, SETTINGS)
        async with worker(bus):
            for minute in earlier:
                await feed.write(minute)
                while await last_watermark_ms(bus, TOPICS.relay) <= minute.start_ms:
                    await asyncio.sleep(0)
            assert await saved_ms(bus) == at(5)
            with closing(sqlite3.connect(tmp_path / "running.db")) as db:
                db.execute("VACUUM INTO ?", [str(tmp_path / "crashed.db")])
        assert await saved_ms(bus) == at(8)

    results = []
    for name in "running.db", "crashed.db":
        with bus_at(tmp_path / name) as bus:
            await Feed(bus, SETTINGS).write(last)
            await run_local(bus, TOPICS, until_ms=at(9))
            results.append(await published(bus))
    assert all(results[0])
    assert results[1] == results[0]


async def test_the_hours_review_of_advice_leaves_the_event_loop_free(tmp_path, monkeypatch):
    review, threads = Advisor._review, []
    monkeypatch.setattr(Advisor, "_review", lambda *given: threads.append(get_ident()) or review(*given))
    with bus_at(tmp_path / "topics.db") as bus:
        feed = Feed(bus, SETTINGS)
        for minute in islice(minutes(Fleet(8, start_ms=at(58)), SETTINGS), 3):
            await feed.write(minute)
            await run_local(bus, TOPICS, until_ms=minute.start_ms + MINUTE_MS)
        assert await bus.end_offset(TOPICS.advice_events, 0) == len(threads) == 1
    assert threads != [get_ident()]
