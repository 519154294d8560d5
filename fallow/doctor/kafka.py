"""The brokers, and Fallow's topics on them."""

import asyncio
import ssl
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import AIOKafkaClient
from msgspec.structs import replace

from common.errors import FallowError
from common.words import counted
from connectors.bus.kafka import started
from connectors.bus.kafka_auth import client_options
from connectors.bus.kafka_connection import TRIES
from connectors.bus.kafka_topics import ensure_topics
from fallow.doctor.checks import Check, few, ok, reason, sentence, skipped
from fallow.doctor.timeouts import Patience
from fallow.storage import topic_specs
from schemas.settings.config import KafkaSettings, Settings

NAME, _TOPICS = "kafka", "kafka.topics"
_SIGN_IN = (
    "kafka:\n  tls: true\n"
    "  sasl: {mechanism: SCRAM-SHA-512, username: NAME}  # with FALLOW_KAFKA__SASL__PASSWORD"
)


async def check_kafka(settings: Settings, patience: Patience) -> list[Check]:
    kafka, unreached = settings.kafka, skipped(_TOPICS, "It needs the brokers.")
    try:
        options = client_options(kafka)
    except FallowError as error:
        return [Check(NAME, "fault", sentence(error), "Correct that key of the config."), unreached]
    # A broker that is silent must leave the time to try the next.
    each_seconds = patience.timeout_seconds / len(options["bootstrap_servers"])
    options["request_timeout_ms"] = round(1000 * TRIES * each_seconds)
    try:
        brokers = await _advertised(options, patience)
    except Exception:  # what is not Kafka may answer anything, and aiokafka does not pass on the cause
        return [await _why_not(kafka, options, patience), unreached]
    errors = await _knock(brokers, options, patience)
    if silent := {address: error for address, error in errors.items() if error}:
        summary = (
            f"{kafka.brokers} answers, but sends clients to {few(silent)}, "
            f"which cannot be reached: {reason(next(iter(silent.values())))}."
        )
        remedy = "Set the brokers' advertised.listeners to addresses that can be reached from here."
        return [Check(NAME, "fault", summary, remedy, subjects=list(silent)), unreached]
    reached = ok(NAME, f"{kafka.brokers} answers, for a cluster of {counted(len(brokers), 'broker')}.")
    return [reached, *await patience.guarded(_TOPICS, _topics(settings, len(brokers)))]


async def _advertised(options: dict[str, Any], patience: Patience) -> list[str]:
    client = AIOKafkaClient(**options)
    try:
        async with patience.for_an_answer():
            await client.bootstrap()
        return sorted(f"{broker.host}:{broker.port}" for broker in client.cluster.brokers())
    finally:
        await client.close()


async def _knock(
    addresses: list[str], options: dict[str, Any], patience: Patience
) -> dict[str, OSError | None]:
    """Connects to each, with TLS if that is set, and says nothing."""

    async def knock(address: str) -> OSError | None:
        host, _, port = address.rpartition(":")
        try:
            async with patience.for_an_answer():
                tls = options.get("ssl_context")
                _, writer = await asyncio.open_connection(host.strip("[]"), int(port), ssl=tls)
        except OSError as error:
            return error
        writer.transport.abort()
        return None

    return dict(zip(addresses, await asyncio.gather(*map(knock, addresses)), strict=True))


async def _why_not(kafka: KafkaSettings, options: dict[str, Any], patience: Patience) -> Check:
    errors = await _knock(options["bootstrap_servers"], options, patience)
    if not all(errors.values()):
        summary = f"{kafka.brokers} takes connections, but does not answer as Kafka or refuses the sign-in."
        if kafka.sasl:
            return Check(NAME, "fault", summary, "Check the mechanism and credentials in kafka.sasl.")
        remedy = "Check the port. A listener with TLS and a password needs, in the config:"
        return Check(NAME, "fault", summary, remedy, _SIGN_IN)
    address, error = next((address, error) for address, error in errors.items() if error)
    remedy, paste = "Check kafka.brokers, that the broker is up, and that no firewall is between.", None
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy, paste = "Name its certificate authority in the config:", "kafka:\n  ca_file: /path/to/ca.pem"
    elif kafka.tls and isinstance(error, ssl.SSLError | ConnectionResetError):
        remedy = "If that listener has no TLS, remove kafka.tls. If it wants a certificate, set cert_file."
    return Check(NAME, "fault", f"Cannot connect to {address}: {reason(error)}.", remedy, paste)


async def _topics(settings: Settings, brokers: int) -> list[Check]:
    kafka, specs, checks = settings.kafka, topic_specs(settings), []
    async with started(AIOKafkaAdminClient(**client_options(kafka)), kafka) as admin:
        existing = set(await admin.list_topics())
    present = [spec for spec in specs if spec.name in existing]
    missing = [spec.name for spec in specs if spec.name not in existing]
    try:
        await ensure_topics(replace(kafka, create_topics=False), present)  # which then only compares
    except FallowError as error:
        remedy = "Or set a new kafka.prefix, to start afresh: a running topic's partitions must not change."
        checks.append(Check(_TOPICS, "fault", sentence(error), remedy))
    if missing and not kafka.create_topics:
        summary = f"kafka.create_topics is false, and these are missing or hidden by an ACL: {few(missing)}."
        remedy = "Run the commands that `fallow topics` prints, or set kafka.create_topics: true."
        checks.append(Check("kafka.missing-topics", "fault", summary, remedy, subjects=missing))
    elif missing and (kafka.replication or 0) > brokers:
        summary = (
            f"Topics with {kafka.replication} replicas cannot be created on {counted(brokers, 'broker')}."
        )
        checks.append(
            Check(
                "kafka.replication", "fault", summary, "In the config:", f"kafka:\n  replication: {brokers}"
            )
        )
    to_come = f" `fallow run` will create {len(missing)}." if missing else ""
    return checks or [ok(_TOPICS, f"{len(present)} of {len(specs)} exist, and match the config.{to_come}")]
