"""Prints each idle GPU pod once, through restarts and repeats. It needs only `pip install aiokafka[zstd]`.

python idle_subscriber.py HOST:PORT fallow.prod.events.idle
"""

import argparse
import asyncio
import json
import sqlite3
from contextlib import closing, suppress

from aiokafka import AIOKafkaConsumer


def handle(event):
    """Put your ticket or page here. A crash just after it has it called again, so pass `id` on as a key."""
    data = event["data"]
    if event["type"] == "fallow.idle.opened" and not data["standby"]:
        print(f"{event['time']} {data['team'] or 'no team'}: {data['summary']}", flush=True)


async def follow(brokers, topic, group, seen):
    seen.execute("CREATE TABLE IF NOT EXISTS seen (id TEXT PRIMARY KEY)")
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=brokers,
        group_id=group,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
    ) as consumer:
        async for message in consumer:
            event = json.loads(message.value)
            with seen:  # the id is kept only if `handle` succeeds
                if seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [event["id"]]).rowcount:
                    handle(event)
            await consumer.commit()


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("brokers")
    options.add_argument("topic")
    options.add_argument("--group", default="idle-subscriber")
    options.add_argument("--seen", default="seen.db", help="the file that remembers ids")
    given = options.parse_args()
    with closing(sqlite3.connect(given.seen)) as seen, suppress(KeyboardInterrupt):
        asyncio.run(follow(given.brokers, given.topic, given.group, seen))
