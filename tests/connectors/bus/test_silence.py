"""Connections to Kafka that go silent, and a broker that is not there yet."""

import asyncio
import os
import signal
import socket
from contextlib import aclosing
from uuid import uuid4

import pytest
import uvloop
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, KafkaTimeoutError
from aiokafka.protocol.metadata import MetadataRequest

from common import readiness
from common.bus import Message
from common.errors import FallowError
from common.times import DAY_MS, Duration
from connectors.bus.kafka import kafka_bus
from connectors.bus.kafka_auth import client_options
from connectors.bus.kafka_health import is_serving
from connectors.bus.kafka_topics import ensure_topics
from connectors.bus.reader import read_topic
from schemas.settings.config import KafkaSettings, SaslSettings
from schemas.topics import TopicSpec
from tests.support.command import eventually, running, write_config
from tests.support.monitoring import Monitor
from tests.support.silence import Proxy


@pytest.fixture
def proxy(kafka):
    return kafka.proxies[0]


@pytest.fixture
def settings(proxy, monkeypatch):
    monkeypatch.setattr(readiness, "CHECKS", {})
    return KafkaSettings(brokers=proxy.address)


@pytest.fixture
async def topic(kafka):
    await ensure_topics(
        KafkaSettings(brokers=kafka.brokers), [spec := TopicSpec(f"t{uuid4().hex}", 1, DAY_MS)]
    )
    return spec.name


def note(topic, value):
    return [Message(topic, 0, None, value)]


def hurry(*clients):
    """Only their open connections, so that a busy machine has the usual time to make new ones."""
    connections = [each for client in clients for each in client._conns.values()]
    for connection in connections:
        connection._silence_seconds = 1
        if connection._next_look:
            connection._next_look.cancel()
            connection._look(None, 0)
    return connections


async def values(bus, topic):
    return [each.value async for messages in read_topic(bus, topic) for each in messages]


async def test_a_bus_goes_on_when_all_its_connections_fall_silent(settings, proxy, topic, caplog):
    async with asyncio.timeout(120), kafka_bus(settings, is_patient=True) as bus:
        await bus.send(note(topic, b"before"))
        await bus.end_offset(topic, 0)
        proxy.silence_open()
        hurry(bus._producer.client, bus._consumer._client)
        await bus._consumer._client.force_metadata_update()  # after which aiokafka leaves it open
        await bus.send(note(topic, b"after"))
        assert await values(bus, topic) == [b"before", b"after"]
    assert f"no answer from Kafka at {proxy.address} in 1 s. That connection is given up." in caplog.text


async def test_a_message_whose_answer_is_lost_is_stored_once(settings, proxy, topic):
    async with asyncio.timeout(120), kafka_bus(settings, is_patient=True) as bus:
        await bus.send(note(topic, b"first"))
        hurry(bus._producer.client)
        caught = proxy.silence_next(topic.encode(), only_answers=True)
        await bus.send(note(topic, b"second"))
        assert caught
        assert await values(bus, topic) == [b"first", b"second"]


async def test_a_fetch_that_the_broker_holds_is_no_silence(settings, topic):
    async with kafka_bus(settings, is_patient=True) as bus:
        await bus.send(note(topic, b"first"))
        async with aclosing(bus.follow(topic, 0)) as follower:
            await anext(follower)
            (connection,) = hurry(follower.ag_frame.f_locals["consumer"]._client)
            await asyncio.sleep(2)
            assert connection.connected()


async def test_a_command_gives_up_its_message_and_names_the_broker(settings, proxy, topic):
    async with asyncio.timeout(120), kafka_bus(settings) as bus:
        await bus.send(note(topic, b"first"))
        settings.timeout = Duration(100)
        with proxy.all_silent(), pytest.raises(KafkaTimeoutError, match=f"Kafka at {proxy.address}"):
            await bus.send(note(topic, b"second"))


async def test_a_new_client_says_whether_kafka_serves(kafka, settings, proxy, topic):
    assert await is_serving(KafkaSettings(brokers=kafka.brokers), [topic])
    settings.timeout = Duration(100)
    with proxy.all_silent():
        assert not await is_serving(settings, [topic])


def test_a_request_on_a_connection_that_has_just_closed_may_be_tried_again(kafka):
    async def ask():
        host, port = kafka.brokers.split(":")
        connection = await create_conn(host, int(port))
        connection._writer.transport.abort()
        while not connection._closed_fut.done():
            await asyncio.sleep(0)
        with pytest.raises(KafkaConnectionError):
            await connection.send(MetadataRequest([]))

    uvloop.run(ask())


def test_a_token_that_does_not_come_is_an_error_that_names_its_source(tmp_path):
    os.mkfifo(token := tmp_path / "token")  # as on a network disk that hangs
    sasl = SaslSettings(mechanism="OAUTHBEARER", token_file=str(token))
    with pytest.raises(FallowError, match=f"cannot get a token: no answer from {token} in 1 s"):
        client_options(KafkaSettings(brokers="broker:9092", sasl=sasl, timeout=Duration(1000)))
    token.write_text("")  # which ends the thread


def test_a_role_waits_for_its_broker_and_ends_on_sigterm_while_that_is_silent(kafka, proxy, tmp_path):
    with socket.socket() as closed, Proxy() as door:
        closed.bind(("127.0.0.1", 0))
        door.server_port = closed.getsockname()[1]
        section = {"brokers": door.address, "prefix": f"t{uuid4().hex}", "partitions": 1}
        config, log = write_config(tmp_path, kafka=section), tmp_path / "ledger.log"
        with running(log, "run", "-c", config, "--role", "ledger") as role:
            monitor = Monitor.of(log)
            eventually(lambda: f"waiting for Kafka at {door.address}" in log.read_text(), "it to say so")
            assert monitor.trouble("topics") == f"waiting for Kafka at {door.address}"
            assert monitor.get("/healthz")[0] == 200

            door.server_port = proxy.port
            eventually(monitor.is_ready, "it to start")
            with proxy.all_silent():
                role.send_signal(signal.SIGTERM)
                assert role.wait(120) == 0
