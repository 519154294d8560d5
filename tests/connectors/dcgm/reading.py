"""Parses lines as the connectors do, and runs a live connector against a bus."""

import asyncio
from contextlib import asynccontextmanager, closing

import msgspec

from connectors.bus.sqlite import SqliteBus
from connectors.clock import now_ms
from connectors.dcgm.exposition import parse_exposition
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.samples import Samples
from connectors.kubernetes.directory import Directory
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from schemas.records.batches import Batch
from schemas.records.dead_letters import DeadLetter
from tests.support.scene import START_MS


def parse(lines, locate=lambda *_: "n1", full_scale=100):
    """The scrapes and the dead letters."""
    letters = []
    samples = Samples("test", letters.append)
    parse_exposition(lines, fields_by_name(full_scale), samples)
    return samples.scrapes(locate, START_MS), letters


def readings(lines, **options):
    scrapes, letters = parse(lines, **options)
    assert letters == []
    return [reading for scrape in scrapes for reading in scrape.readings()]


def directory_of(*objects):
    directory = Directory()
    for obj in objects:
        directory.see(Observation(parse_object(obj), START_MS))
    return directory


class Output:
    """What a connector has written, as of the last call to `read`."""

    def __init__(self, bus, topics, topic, record_type):
        self.bus = bus
        self.task = None
        self.records = []
        self.letters = []
        self.gaps = set()  # from and until
        self.watermarks_ms = {}  # by partition
        self._topics, self._topic, self._type = topics, topic, Batch[record_type]

    @property
    def watermark_ms(self):
        return min(self.watermarks_ms.values(), default=0)

    async def read(self):
        self.records = []
        for partition in range(self._topics.partitions):
            promised_ms = 0
            for batch in await self.messages(self._topic, self._type, partition):
                assert all(promised_ms <= record.time_ms <= batch.watermark_ms for record in batch.records)
                if 0 < promised_ms < batch.missed_until_ms:
                    self.gaps.add((batch.missed_from_ms or promised_ms, batch.missed_until_ms))
                promised_ms = self.watermarks_ms[partition] = batch.watermark_ms
                self.records += batch.records
        self.letters = await self.messages(self._topics.dead_letters, DeadLetter)

    async def messages(self, topic, type_, partition=0):
        stored = []
        while more := await self.bus.fetch(topic, partition, stored[-1].offset + 1 if stored else 0):
            stored += more
        return [msgspec.json.decode(message.value, type=type_) for message in stored]

    async def until(self, condition):
        """The limit only keeps a failure from hanging."""
        async with asyncio.timeout(90):
            await self.read()
            while not condition():
                assert not self.task.done(), f"the connector ended with {self.task.result()}"
                await asyncio.sleep(0.05)
                await self.read()

    async def catch_up(self, more_ms=0):
        wanted_ms = now_ms() + more_ms
        await self.until(lambda: self.watermark_ms > wanted_ms)


@asynccontextmanager
async def running(folder, topics, topic, record_type, work):
    """Runs `work(bus)`. A second run in the same folder is a restart."""
    with closing(SqliteBus(folder / "bus.db", durable=False)) as bus:
        output = Output(bus, topics, topic, record_type)
        output.task = asyncio.create_task(work(bus))
        try:
            yield output
        finally:
            output.task.cancel()
            await asyncio.wait([output.task])
        await output.read()
