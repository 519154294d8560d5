"""Topics are created right, and ones that are wrong are refused."""

import asyncio
import json
import shlex
from types import SimpleNamespace
from uuid import uuid4

import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from common.bus import Message
from common.errors import FallowError
from connectors.bus.kafka import kafka_bus, started
from connectors.bus.kafka_topics import ensure_topics
from connectors.bus.writer import Writer
from fallow.storage import topic_specs
from schemas.settings.config import KafkaSettings, Settings
from tests.support.command import fallow


@pytest.fixture
def settings(kafka):
    return Settings(kafka=KafkaSettings(brokers=kafka.brokers, prefix=f"t{uuid4().hex}", partitions=2))


def admin_of(settings):
    return started(AIOKafkaAdminClient(bootstrap_servers=settings.kafka.brokers), settings.kafka)


async def create(settings, topics):
    async with admin_of(settings) as admin:
        assert not any(code for _, code, _ in (await admin.create_topics(topics)).topic_errors)
        while not {topic.name for topic in topics} <= set(await admin.list_topics()):
            await asyncio.sleep(0.05)


async def test_roles_that_start_together_create_topics_that_then_pass_the_check(settings):
    await asyncio.gather(*(ensure_topics(settings.kafka, topic_specs(settings)) for _ in range(3)))
    settings.kafka.create_topics = False
    await ensure_topics(settings.kafka, topic_specs(settings))
    async with admin_of(settings) as admin:
        (samples,) = await admin.describe_topics([settings.topics().samples])
    assert len(samples["partitions"]) == 2


async def test_a_site_can_create_the_printed_topics_itself(settings):
    settings.kafka.create_topics = False
    with pytest.raises(FallowError, match=r"do not exist: .*\.samples.*fallow topics"):
        await ensure_topics(settings.kafka, topic_specs(settings))

    variables = {"PREFIX": settings.kafka.prefix, "PARTITIONS": "2", "REPLICATION": "1"}
    printed = fallow("topics", **{f"FALLOW_KAFKA__{key}": value for key, value in variables.items()}).stdout
    topics = []
    for words in map(shlex.split, printed.splitlines()):
        name, partitions, copies = (
            words[words.index(f) + 1] for f in ("--topic", "--partitions", "--replication-factor")
        )
        config = dict(word.split("=") for word in words if "=" in word)
        topics.append(NewTopic(name, int(partitions), int(copies), topic_configs=config))
    await create(settings, topics)
    await ensure_topics(settings.kafka, topic_specs(settings))


@pytest.mark.parametrize(
    ("topic", "partitions", "config", "complaint"),
    [
        ("samples", 3, {}, "3 partitions, not 2"),
        ("samples", 2, {"retention.ms": "1000"}, "retention.ms=1000, less than 604800000"),
        ("lifecycle", 2, {"cleanup.policy": "compact"}, "cleanup.policy=compact, not delete"),
        ("ledger", 1, {}, "cleanup.policy=delete, not compact"),
    ],
)
async def test_a_mismatch_is_named_and_nothing_is_created(settings, topic, partitions, config, complaint):
    name = getattr(settings.topics(), topic)
    await create(settings, [NewTopic(name, partitions, 1, topic_configs=config)])
    with pytest.raises(FallowError, match=f"{name} has {complaint}"):
        await ensure_topics(settings.kafka, topic_specs(settings))
    async with admin_of(settings) as admin:
        assert [each for each in await admin.list_topics() if each.startswith(settings.kafka.prefix)] == [
            name
        ]


def confluent_cloud(key, value):
    return (
        int(value) >= {"segment.bytes": 52_428_800, "segment.ms": 14_400_000}[key]
        if "segment" in key
        else True
    )


def msk_serverless(key, _value):
    return key in (
        "cleanup.policy",
        "retention.ms",
        "retention.bytes",
        "max.message.bytes",
        "compression.type",
    )


@pytest.fixture
def policy(monkeypatch):
    """The broker refuses each topic with a setting that `allows` does not. The others are in `taken`."""
    create_topics = AIOKafkaAdminClient.create_topics
    policy = SimpleNamespace(allows=None, taken={})

    async def judged(admin, topics):
        for topic in topics:
            if all(policy.allows(*each) for each in topic.topic_configs.items()):
                policy.taken[topic.name.partition(".")[2]] = set(topic.topic_configs)
            else:
                topic.topic_configs["not.allowed"] = "1"
        return await create_topics(admin, topics)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", judged)
    return policy


@pytest.mark.parametrize(
    ("allows", "kept"),
    [
        (confluent_cloud, {"min.insync.replicas", "segment.bytes", "segment.ms", "delete.retention.ms"}),
        (lambda key, _: key != "segment.ms", {"min.insync.replicas"}),
        (msk_serverless, set()),
    ],
)
async def test_a_managed_service_gets_as_much_tuning_as_it_takes(settings, policy, caplog, allows, kept):
    policy.allows = allows
    await ensure_topics(settings.kafka, topic_specs(settings))
    assert policy.taken["checkpoints.node"] == {"cleanup.policy", *kept}
    assert policy.taken["samples"] == {"cleanup.policy", "retention.ms", *kept & {"min.insync.replicas"}}
    assert ("took topics only without" in caplog.text) == (allows is not confluent_cloud)
    settings.kafka.create_topics = False
    await ensure_topics(settings.kafka, topic_specs(settings))


async def test_compaction_is_never_given_up(settings, policy):
    policy.allows = lambda _, value: value != "compact"
    with pytest.raises(FallowError, match=r"refused to create .*\.ledger: Unknown topic config"):
        await ensure_topics(settings.kafka, topic_specs(settings))


@pytest.mark.parametrize(
    ("brokers", "allows"),
    [("pkc.example:9092", confluent_cloud), ("boot.c1.kafka-serverless.example:9098", msk_serverless)],
)
def test_the_printed_topics_suit_a_managed_service(brokers, allows):
    printed = json.loads(fallow("topics", "--kafka", brokers, "--output", "json").stdout)
    assert printed and all(allows(*each) for topic in printed for each in topic["config"].items())


async def test_more_replicas_than_brokers_is_kafkas_own_error(settings):
    settings.kafka.replication = 3
    with pytest.raises(FallowError, match=r"refused to create.*replication factor of 3"):
        await ensure_topics(settings.kafka, topic_specs(settings))


async def test_a_connector_takes_up_after_its_last_watermark(settings):
    topics = settings.topics()
    await ensure_topics(settings.kafka, topic_specs(settings))
    async with kafka_bus(settings.kafka) as bus:
        first, second = (Writer(bus, topics, topics.lifecycle, [0, 1]) for _ in range(2))
        assert await first.resume(1000) == 1000
        await first.write([], 5000)
        await bus.send([Message(topics.lifecycle, 0, None, b"not ours")])
        assert await second.resume(9000) == 5001


async def test_a_bus_that_was_never_used_closes_cleanly(settings):
    async with kafka_bus(settings.kafka):
        pass
    assert asyncio.all_tasks() == {asyncio.current_task()}
