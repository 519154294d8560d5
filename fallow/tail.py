"""`fallow tail`: a subscriber like any other."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from common.bus import Bus
from common.errors import FallowError
from common.recent_ids import RecentIds
from common.words import printable
from connectors.bus.reader import read_topic
from fallow.storage import open_bus, require_topics
from schemas.events.budgets import BudgetEvent
from schemas.events.idle import Event
from schemas.settings.config import Settings

log = logging.getLogger(__name__)

TYPES = [kind.type_name() for kind in get_args(Event | BudgetEvent)]


class _Event(msgspec.Struct):
    """Only what all events have, so that those of a newer Fallow are shown too."""

    id: str
    type: str
    time: str
    data: dict[str, Any]


@dataclass
class Filter:
    types: set[str]
    namespaces: list[str]
    teams: list[str]

    def passes(self, event: _Event) -> bool:
        return event.type in self.types and any(
            (not self.namespaces or part.get("namespace") in self.namespaces)
            and (not self.teams or part.get("team") in self.teams)
            for part in event.data.get("entries") or [event.data]
        )


def expand_types(wanted: list[str]) -> set[str]:
    """`idle` stands for the whole family. With nothing asked for, it is all but the ledger and jobs."""
    if not wanted:
        return {name for name in TYPES if not name.startswith(("fallow.ledger.", "fallow.job."))}
    types = set()
    for word in wanted:
        prefix = f"fallow.{word.removeprefix('fallow.').removesuffix('.*')}."
        if not (found := {name for name in TYPES if f"{name}.".startswith(prefix)}):
            raise FallowError(f"there is no event type {word}. The types are {', '.join(TYPES)}.")
        types |= found
    return types


async def tail(
    settings: Settings,
    wanted: Filter,
    show: Callable[[str], None],
    *,
    as_json: bool,
    from_start: bool,
    follow: bool,
) -> None:
    topics = settings.topics()
    names = {topics.of_event(kind) for kind in wanted.types}
    await require_topics(settings)

    async def follow_one(bus: Bus, topic: str) -> None:
        seen = RecentIds()  # delivery is at least once
        offset = 0 if from_start or not follow else await bus.end_offset(topic, 0)
        async for messages in read_topic(bus, topic, offset, follow=follow):
            for message in messages:
                try:
                    event = msgspec.json.decode(message.value, type=_Event)
                except (ValueError, RecursionError) as error:
                    log.warning("%s at offset %d is not an event: %s", topic, message.offset, error)
                    continue
                if wanted.passes(event) and seen.add(event.id):
                    show(message.value.decode() if as_json else _line(event))

    async with open_bus(settings) as bus, asyncio.TaskGroup() as tasks:
        for topic in sorted(names):
            tasks.create_task(follow_one(bus, topic))


def _line(event: _Event) -> str:
    team = f" [{event.data['team']}]" if event.data.get("team") else ""
    return printable(
        f"{event.time}  {event.type.removeprefix('fallow.'):<23}  {event.data.get('summary')}{team}"
    )
