"""Faust's own connections have deadlines too."""

import asyncio

from common.times import Duration
from fallow.run import run_worker
from tests.connectors.bus.guards.rig import Dcgm, Kubernetes, booked_minutes
from tests.faults.silent import kafka_request
from tests.support.scene import ms


async def test_a_worker_outlives_a_silent_request_for_metadata(broker, kafka, settings, topics):
    await (await Kubernetes(broker, settings).start(0)).tell(60)
    await (await Dcgm(broker, settings).start(0)).scrape(0, 60)
    (proxy,) = kafka.proxies
    settings.kafka.brokers, settings.kafka.timeout = proxy.address, Duration(10_000)
    caught = proxy.silence_next(
        lambda data: kafka_request("Metadata")(data) and topics.samples.encode() in data
    )
    await asyncio.wait_for(run_worker(settings, broker, until_ms=ms(60)), 180)
    assert caught
    assert await booked_minutes(broker, topics) == {("n1", "busy"): 60, ("n4", "busy"): 60}
