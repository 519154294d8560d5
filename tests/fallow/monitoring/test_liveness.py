"""/healthz fails for a loop that stands still while its peers answer, and for no other."""

import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager
from uuid import uuid4

import pytest

from common import liveness, metrics, readiness
from common.bus import Message
from common.times import Duration
from connectors.bus import kafka_health
from connectors.bus.kafka_topics import ensure_topics
from fallow import topic_watch
from fallow.monitoring import probes
from fallow.monitoring.listener import monitored
from fallow.roles import Role
from fallow.storage import open_bus, topic_specs
from schemas.records.batches import pack
from schemas.settings.config import KafkaSettings, MonitoringSettings, SaslSettings, Settings
from streams.runtime.stage import NodeStage
from tests.support.monitoring import Monitor
from tests.support.paths import ROOT
from tests.support.scene import ms


@pytest.fixture
def settings(tmp_path):
    return Settings(state_dir=str(tmp_path), monitoring=MonitoringSettings(listen="127.0.0.1:0"))


async def until(look):
    async with asyncio.timeout(120):
        while not look():
            await asyncio.sleep(0.01)


@contextmanager
def in_background(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()


def age(name):
    liveness._LOOPS[name].beat_at -= 3600


def is_overdue(name):
    return name in liveness.overdue(1800)


async def test_a_loop_that_stands_still_fails_healthz_until_it_turns(settings, caplog):
    with monitored(settings, [Role.CHAT]) as url, liveness.watched("chat"):
        settings.monitoring.max_stall = Duration(100)  # for the loops, and not for the event loop
        with liveness.watched("resting", pause_seconds=3600), in_background(probes.judge_progress(settings)):
            await until(liveness.trouble)
        assert Monitor(url).get("/healthz") == (503, "loop: no progress in chat\n")
        assert "chat makes no progress, although its peers answer" in caplog.text
        liveness.beat()
        assert Monitor(url).get("/healthz")[0] == 200


async def test_a_loop_is_excused_for_as_long_as_kafka_does_not_serve(settings, monkeypatch):
    answers, asked = asyncio.Queue(), asyncio.Event()

    async def is_serving(*_):
        asked.set()
        return await answers.get()

    monkeypatch.setattr(kafka_health, "is_serving", is_serving)
    settings.kafka.brokers, settings.monitoring.max_stall = "broker:9092", Duration(100)
    with liveness.watched("reaper"), in_background(probes.judge_progress(settings)):
        for answer in False, True:
            await asked.wait()
            age("reaper")
            asked.clear()
            assert liveness.trouble() is None
            answers.put_nowait(answer)
        await until(liveness.trouble)


async def test_the_ledger_may_stand_still_only_with_nothing_to_book(settings, monkeypatch):
    async def after_a_probe():
        age("ledger")
        for _ in range(2):
            age("topics")
            await until(lambda: not is_overdue("topics"))

    monkeypatch.setattr(probes, "EVERY_SECONDS", 0.01)
    topic = settings.topics().ledger
    metrics.READ_OFFSETS["ledger", topic] = 0
    async with open_bus(settings) as bus, probes.probing_topics(settings, bus):
        with liveness.watched("ledger"):
            await after_a_probe()
            assert not is_overdue("ledger")
            await bus.send([Message(topic, 0, b"key", b"{}")])
            await after_a_probe()
            assert is_overdue("ledger")


async def test_a_worker_may_stand_still_only_with_nothing_to_read(kafka, monkeypatch):
    settings = Settings(kafka=KafkaSettings(brokers=kafka.brokers, prefix=f"t{uuid4().hex}", partitions=1))
    await ensure_topics(settings.kafka, topic_specs(settings))
    topics, looks = settings.topics(), []
    stage, (batch,) = NodeStage(topics, 0, {}), pack([], ms(1))

    async def after_looks():
        for count in 6, 4:  # each look asks twice
            age("worker")
            looks.clear()
            await until(lambda count=count: len(looks) >= count)

    monkeypatch.setattr(topic_watch, "EVERY_SECONDS", 0.01)
    async with open_bus(settings) as bus:
        watching = topic_watch.watch_topics(settings, bus, lambda: looks.append(None) or [stage])
        with liveness.watched("worker"), in_background(watching):
            await after_looks()
            assert not is_overdue("worker")
            await bus.send([Message(topics.lifecycle, 0, None, batch)])
            await after_looks()
            assert is_overdue("worker")
            stage.offer(topics.lifecycle, 0, batch)
            await after_looks()
            assert not is_overdue("worker")
            readiness.fail("worker", "waiting for its partitions")
            await after_looks()
            assert is_overdue("worker")


async def test_a_worker_outlasts_a_token_that_cannot_be_had(tmp_path, monkeypatch):
    sasl = SaslSettings(mechanism="OAUTHBEARER", token_file=str(tmp_path / "being-rotated"))
    settings, looks = Settings(kafka=KafkaSettings(brokers="broker:9092", sasl=sasl)), []
    monkeypatch.setattr(topic_watch, "EVERY_SECONDS", 0.01)
    watching = asyncio.create_task(topic_watch.watch_topics(settings, None, lambda: looks.append(None) or []))
    await until(lambda: len(looks) >= 3 or watching.done())
    assert watching.cancel(), watching.exception()


def test_sigterm_ends_a_process_whose_thread_never_returns():
    script = """
import asyncio, threading
from fallow import process
process.STOP_SECONDS = 1
process.run_until_signalled(asyncio.to_thread(lambda: print(flush=True) or threading.Event().wait()))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as stuck:
        try:
            stuck.stdout.readline()
            stuck.terminate()
            assert stuck.wait(120) in (1, -signal.SIGALRM)
        finally:
            stuck.kill()


def test_an_error_ends_a_process_whose_task_will_not_be_cancelled():
    script = """
import asyncio, contextlib
from common.errors import FallowError
from fallow import process

async def stubborn():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)

async def work():
    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    raise FallowError("the cause")

process.STOP_SECONDS = 0.1
process.run_until_signalled(work())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (1, "error: the cause\n")
