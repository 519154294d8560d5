"""The same records give the same events and ledger through Kafka as in process."""

import asyncio
import csv
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace
from uuid import uuid4

import pytest
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient

from connectors.bus.kafka import kafka_bus, started
from connectors.bus.kafka_topics import delete_topics, ensure_topics
from connectors.recording.files import find_files
from connectors.recording.reader import Recording
from connectors.recording.spool import Spool
from fallow.config import load_settings
from fallow.storage import topic_specs
from schemas.records import batches
from sinks.ledger.csv_file import COLUMNS
from sinks.ledger.exports.export import export
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from tests.support.command import eventually, fallow, running
from tests.support.kafka_client import once, read_json
from tests.support.scene import Result

COORDINATOR_IS_STARTING = (
    errors.GroupCoordinatorNotAvailableError,
    errors.GroupLoadInProgressError,
    errors.NotCoordinatorForGroupError,
)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """The demo's simulated day, replayed in process."""
    folder = tmp_path_factory.mktemp("day")
    assert fallow("demo", "--out", folder).returncode == 0
    result = Result(folder)
    assert {event["finding"] for event in result.told("idle.")} == {"idle", "underused", "stalled"}
    return result


@pytest.fixture
def pipeline(day, kafka, tmp_path, monkeypatch):
    """Topics for that day, its input messages not yet sent, and a way to start roles."""
    config = tmp_path / "fallow.yaml"
    section = {"brokers": kafka.brokers, "prefix": f"t{uuid4().hex}", "partitions": 4}
    section |= {"checkpoint_every": "1s", "session_timeout": "4s"}
    config.write_text((day.folder / "fallow.yaml").read_text() + f"kafka: {section}\n")
    settings = load_settings(config, {})
    topics = settings.topics()
    asyncio.run(ensure_topics(settings.kafka, topic_specs(settings)))

    monkeypatch.setattr(batches, "BATCH_BYTES", 16 * 1024)  # so that there are many places to stop at
    with closing(Spool(tmp_path / "spool.db", topics)) as spool:
        recording = Recording(settings, topics, spool, pytest.fail)
        recording.read(day.folder / "recording", find_files(day.folder / "recording", []), lambda _: None)
        messages = list(recording.messages(recording.settle(None, None)))

    def send(some):
        async def go():
            async with kafka_bus(settings.kafka) as bus:
                await bus.send(some)

        asyncio.run(go())

    def start(role):
        return stack.enter_context(
            running(tmp_path / f"{role}-{uuid4().hex[:4]}.log", "run", "-c", config, "--role", role)
        )

    def booked():
        """The database's entries, in the columns of a replay's ledger.csv."""
        with closing(Ledger(tmp_path / "fallow-state" / "ledger.db")) as store:
            export(store, Selection(), tmp_path / "booked.csv")
        return rows_of(tmp_path / "booked.csv")

    def check_events(topic):
        wanted = [event for event in day.events + day.jobs if topics.of_event(event["type"]) == topic]
        assert wanted, topic
        eventually(lambda: len(once(read_json(kafka.brokers, topic))) >= len(wanted), f"all of {topic}")
        assert once(read_json(kafka.brokers, topic)) == wanted

    def check():
        wanted = rows_of(day.folder / "ledger.csv")
        eventually(lambda: len(booked()) >= len(wanted), "the whole ledger")
        assert booked() == wanted
        for topic in (*topics.events, topics.jobs):
            if topic != topics.advice_events:  # a recording gives none
                check_events(topic)
        assert read_json(kafka.brokers, topics.dead_letters) == []

    (tmp_path / "fallow-state").mkdir()
    with ExitStack() as stack:
        yield SimpleNamespace(
            topics=topics,
            messages=messages,
            send=send,
            start=start,
            check=check,
            statements=lambda: len(once(read_json(kafka.brokers, topics.ledger))),
        )


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return sorted([row[name] for name in COLUMNS] for row in csv.DictReader(file))


def test_replay_through_kafka_writes_the_same_files(day, kafka, tmp_path):
    config = day.folder / "fallow.yaml"
    done = fallow(
        "replay", day.folder / "recording", "-c", config, "--out", tmp_path, "--kafka", kafka.brokers
    )
    assert (done.returncode, done.stderr) == (0, "")
    for name in ("events.jsonl", "jobs.jsonl", "ledger.csv"):
        assert (tmp_path / name).read_bytes() == (day.folder / name).read_bytes()


@pytest.mark.parametrize("behind", ["lifecycle", "samples"])
def test_one_input_a_day_behind_the_other(pipeline, kafka, behind):
    late = getattr(pipeline.topics, behind)
    pipeline.send([message for message in pipeline.messages if message.topic != late])
    for role in ("worker", "worker", "ledger"):
        pipeline.start(role)
    eventually(lambda: has_read(kafka.brokers, pipeline.topics), "a worker to read the input that is ahead")
    assert pipeline.statements() == 0
    pipeline.send([message for message in pipeline.messages if message.topic == late])
    pipeline.check()


def has_read(brokers, topics):
    async def committed():
        async with started(AIOKafkaAdminClient(bootstrap_servers=brokers), None) as admin:
            return await admin.list_consumer_group_offsets(f"{topics.prefix}.workers")

    # A broker makes its topic of offsets when the first group asks.
    with suppress(*COORDINATOR_IS_STARTING):
        return asyncio.run(committed())


def test_a_worker_refuses_an_input_topic_that_was_deleted(pipeline, tmp_path):
    pipeline.send(pipeline.messages)
    worker = pipeline.start("worker")
    eventually(pipeline.statements, "the first statements")
    worker.terminate()
    assert worker.wait() == 0
    settings = load_settings(tmp_path / "fallow.yaml", {})
    asyncio.run(
        delete_topics(settings.kafka, [s for s in topic_specs(settings) if s.name == pipeline.topics.samples])
    )

    refused = fallow("run", "-c", tmp_path / "fallow.yaml", "--role", "worker", cwd=tmp_path)
    assert refused.returncode == 1
    assert "ends at offset 0" in refused.stderr
