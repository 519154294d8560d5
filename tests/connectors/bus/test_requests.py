"""What waiting and asking cost on each bus."""

import asyncio
from contextlib import aclosing, closing

import pytest

from common.bus import Message
from connectors.bus import reader
from connectors.bus.kafka import KafkaBus
from connectors.bus.sqlite import SqliteBus
from schemas.settings.config import KafkaSettings


class Consumer:
    """Each partition ends at its own number."""

    def __init__(self):
        self.requests, self.may_answer = asyncio.Queue(), asyncio.Event()

    async def end_offsets(self, places):
        self.requests.put_nowait(sorted(place.partition for place in places))
        await self.may_answer.wait()
        return {place: place.partition for place in places}


@pytest.fixture
def consumer():
    return Consumer()


@pytest.fixture
def ask(consumer):
    bus = KafkaBus(KafkaSettings(), None, consumer, is_patient=False)
    return lambda partition: asyncio.create_task(bus.end_offset("t", partition))


async def test_those_that_ask_together_share_a_request_and_a_later_one_has_its_own(consumer, ask):
    asking = [ask(partition) for partition in (0, 1, 2)]
    assert await consumer.requests.get() == [0, 1, 2]
    asking.append(ask(1))  # the answer that is on its way may be older than this question
    assert await consumer.requests.get() == [1]
    consumer.may_answer.set()
    assert await asyncio.gather(*asking) == [0, 1, 2, 1]


async def test_the_others_ask_again_if_the_first_is_cancelled(consumer, ask):
    first, *others = (ask(partition) for partition in (0, 1, 2))
    await consumer.requests.get()
    first.cancel()
    assert await consumer.requests.get() == [1, 2]
    consumer.may_answer.set()
    assert await asyncio.gather(*others) == [1, 2]


async def test_with_no_broker_a_send_wakes_its_readers(tmp_path):
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as bus:
        async with (
            aclosing(reader.read_topic(bus, "t", follow=True, poll_seconds=3600)) as coming,
            asyncio.timeout(120),
        ):
            reading = asyncio.ensure_future(anext(coming))
            await asyncio.sleep(0)
            await bus.send([Message("t", 0, None, b"news")])
            assert [each.value for each in await reading] == [b"news"]
