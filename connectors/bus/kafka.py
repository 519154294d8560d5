"""Topics on Kafka."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaError

from connectors.bus.kafka_auth import client_options
from schemas.bus import Message, Stored
from schemas.errors import FallowError
from schemas.settings import KafkaSettings

_BATCH_BYTES = 768 * 1024  # before compression, and under a broker's default limit of 1 MB
_FETCH_WAIT_MS = 200


class KafkaBus:
    def __init__(self, producer: Any, consumer: Any) -> None:
        self._producer = producer
        self._consumer = consumer
        # The consumer has one position, and several tasks may fetch.
        self._fetching = asyncio.Lock()
        self._next_read: tuple[Any, int] | None = None

    async def send(self, messages: Sequence[Message]) -> None:
        shares: dict[tuple[str, int], list[Message]] = defaultdict(list)
        for message in messages:
            shares[message.topic, message.partition].append(message)
        await asyncio.gather(*(self._send_in_order(*place, share) for place, share in shares.items()))

    async def _send_in_order(self, topic: str, partition: int, messages: list[Message]) -> None:
        # Each batch waits for the one before. If a later one could land after an earlier one had
        # failed, its watermark would declare the lost records as never having existed.
        batch = self._producer.create_batch()
        for message in messages:
            while batch.append(key=message.key, value=message.value, timestamp=None) is None:
                await (await self._producer.send_batch(batch, topic, partition=partition))
                batch = self._producer.create_batch()
        await (await self._producer.send_batch(batch, topic, partition=partition))

    async def fetch(self, topic: str, partition: int, offset: int) -> list[Stored]:
        place = TopicPartition(topic, partition)
        async with self._fetching:
            if self._next_read != (place, offset):
                self._consumer.assign([place])
                self._consumer.seek(place, offset)
            self._next_read = None
            records = (await self._consumer.getmany(timeout_ms=_FETCH_WAIT_MS)).get(place, [])
            # A slow broker must not pass for an empty topic.
            while not records and await self._consumer.position(place) < await self.end_offset(
                topic, partition
            ):
                records = (await self._consumer.getmany(timeout_ms=_FETCH_WAIT_MS)).get(place, [])
            self._next_read = (place, records[-1].offset + 1 if records else offset)
        return [Stored(record.offset, record.key, record.value or b"") for record in records]

    async def end_offset(self, topic: str, partition: int) -> int:
        place = TopicPartition(topic, partition)
        return int((await self._consumer.end_offsets([place]))[place])


@asynccontextmanager
async def started(client: Any, settings: KafkaSettings) -> AsyncIterator[Any]:
    """Starts an aiokafka client, and stops it afterwards."""
    stop = getattr(client, "stop", None) or client.close
    try:
        try:
            await client.start()
        except KafkaError as error:
            raise FallowError(
                f"cannot connect to Kafka at {settings.brokers}. The broker is down, or kafka.tls or "
                f"kafka.sasl is wrong: a refused password looks the same from here. ({error})"
            ) from error
        yield client
    finally:
        await asyncio.sleep(0)  # stopping a consumer whose tasks have not yet begun raises CancelledError
        # So does stopping one that is about to retry. That must not hide the real error, as a wish to stop.
        await asyncio.wait([stopping := asyncio.create_task(stop())])
        if not stopping.cancelled():
            stopping.result()


@asynccontextmanager
async def kafka_bus(settings: KafkaSettings) -> AsyncIterator[KafkaBus]:
    options = client_options(settings) | {"client_id": "fallow"}
    async with AsyncExitStack() as stack:
        producer = AIOKafkaProducer(
            **options, enable_idempotence=True, compression_type="zstd", max_batch_size=_BATCH_BYTES
        )
        await stack.enter_async_context(started(producer, settings))
        consumer = AIOKafkaConsumer(
            **options,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=_FETCH_WAIT_MS,
        )
        await stack.enter_async_context(started(consumer, settings))
        yield KafkaBus(producer, consumer)
