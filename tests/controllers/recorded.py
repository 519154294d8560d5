"""Replays a recording of a real controller."""

import json
from pathlib import Path

from rich.progress import Progress

from connectors.bus.reader import read_topic
from fallow.config import load_settings
from fallow.offline.pipeline import Source, folded

RECORDINGS = Path(__file__).parent / "recordings"


async def told_of(folder, **source):
    """By family, the events' data, each with its type's last word."""
    settings, told = load_settings(folder / "fallow.yaml", {}), {}
    async with folded(Source(folder / "recording", **source), settings, Progress(disable=True)) as done:
        topics = done.settings.topics()
        for topic in (
            topics.consolidation_events,
            topics.stranded_events,
            topics.action_events,
            topics.ledger,
        ):
            async for messages in read_topic(done.bus, topic):
                for event in (json.loads(each.value) for each in messages):
                    _, family, word = event["type"].split(".")
                    told.setdefault(family, []).append(event["data"] | {"type": word})
    return told
