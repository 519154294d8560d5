"""Asks a new client whether Kafka could serve Fallow now."""

import asyncio
from contextlib import suppress

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError

from common.errors import FallowError
from connectors.bus.kafka_auth import client_options
from schemas.settings.config import KafkaSettings


async def is_serving(settings: KafkaSettings, topics: list[str]) -> bool:
    """Every broker answers, and every partition has a leader and the replicas that a write needs."""
    with suppress(FallowError, KafkaError, OSError):
        client = AIOKafkaClient(**await asyncio.to_thread(client_options, settings))
        try:
            await client.bootstrap()
            if not await client.set_topics(topics):
                return False
            cluster = client.cluster
            partitions = [each for topic in topics for each in cluster._partitions.get(topic, {}).values()]
            if any(each.leader < 0 or len(each.isr) < min(2, len(each.replicas)) for each in partitions):
                return False
            return all([await client.ready(broker.nodeId) for broker in cluster.brokers()])
        finally:
            await client.close()
    return False
