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
from common.times import format_time
from common.words import printable
from connectors.bus.control_reader import ControlReader
from connectors.bus.reader import read_topic
from connectors.clock import now_ms
from fallow.explain.holds import HOLD_NOTES, hold_of
from fallow.storage import open_bus, require_topics
from schemas.events.budgets import BudgetEvent
from schemas.events.idle import Event
from schemas.records.control import Paused
from schemas.settings.config import Settings
from sinks.reaper.pause import PauseSwitch

log = logging.getLogger(__name__)

TYPES = [kind.type_name() for kind in get_args(Event | BudgetEvent)]
_ANNOUNCING = ("fallow.action.warned", "fallow.action.planned")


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


class _Holds:
    """Says of a step that may still come whether the reaper would take it, as things stand."""

    def __init__(self, bus: Bus, settings: Settings) -> None:
        self._bus, self._settings, self._switch, self._end = bus, settings, PauseSwitch(), 0
        self._control = ControlReader(bus, settings.topics(), lambda _: None)

    async def note(self, event: _Event) -> str:
        settings, data = self._settings, event.data
        oldest = format_time(now_ms() - settings.reaper.warning_lasts.ms)
        is_coming = event.type in _ANNOUNCING and str(data.get("due") or "") > oldest
        if not (is_coming and settings.policies):  # with none, this is not the running Fallow's config
            return ""
        if self._end < (end := await self._bus.end_offset(settings.topics().control, 0)):
            async for record in self._control.new_records():
                if isinstance(record, Paused):
                    self._switch.see(record)
            self._end = end
        namespace = str(data.get("namespace"))
        acts = settings.reaper.acts_in(namespace, is_selected=bool(data.get("selected")))
        return HOLD_NOTES[hold_of(namespace, self._switch.why_paused(), is_dry_run=not acts)[0]]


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
        holds = _Holds(bus, settings)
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
                    show(message.value.decode() if as_json else _line(event) + await holds.note(event))

    async with open_bus(settings) as bus, asyncio.TaskGroup() as tasks:
        for topic in sorted(names):
            tasks.create_task(follow_one(bus, topic))


def _line(event: _Event) -> str:
    team = f" [{event.data['team']}]" if event.data.get("team") else ""
    return printable(
        f"{event.time}  {event.type.removeprefix('fallow.'):<23}  {event.data.get('summary')}{team}"
    )
