"""Writes the reaper's events and control records."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from schemas.actions import Action, ActionApplied, ActionEvent, ActionRefused, ActionRestored, ActionReverted
from schemas.bus import Bus, Message
from schemas.control import ControlRecord
from schemas.ids import derive_id
from schemas.settings import Settings
from schemas.times import SECOND_MS, floor_to, format_time
from sinks.reaper.memory import Memory

log = logging.getLogger(__name__)


class Teller:
    """What it writes is read back at once, so the memory changes in one way only."""

    def __init__(self, settings: Settings, bus: Bus, memory: Memory, clock: Callable[[], int]) -> None:
        self._cluster = settings.cluster
        self._topics = settings.topics()
        self._bus = bus
        self._memory = memory
        self._clock = clock

    async def record(self, record: ControlRecord) -> None:
        await self._bus.send([record.message(self._topics)])
        await self._memory.catch_up()

    async def applied(self, action: Action, did: str) -> None:
        reason = (
            "shared" if action.action == "share" else "evicted" if action.owner.kind == "Pod" else "stopped"
        )
        await self._event(ActionApplied, action, reason, f"Fallow {did} in {action.namespace}.")

    async def refused(self, action: Action, reason: str, why: str, *, will_retry: bool) -> None:
        done = "moved to the shared pool" if action.action == "share" else "reclaimed"
        summary = f"{_name(action)} is not being {done}{' yet' * will_retry}: {why}."
        await self._event(ActionRefused, action, reason, summary, will_retry=will_retry)

    async def not_restored(self, action: Action, by: str, why: str) -> None:
        summary = f"{_name(action)} could not be restored: {why}."
        await self._event(ActionRefused, action, "not_restored", summary, by=by or None)

    async def restored(self, action: Action, by: str) -> None:
        summary = f"{_name(action)} has been restored for {by}."
        await self._event(ActionRestored, action, "requested", summary, by=by)

    async def reverted(self, action: Action, until_ms: int) -> None:
        summary = (
            f"Somebody has undone the {action.action} of {_name(action)}. "
            f"Fallow leaves it alone until {format_time(floor_to(until_ms, SECOND_MS))}."
        )
        await self._event(ActionReverted, action, "undone", summary, by=None)

    async def _event(
        self, kind: type[ActionEvent], action: Action, reason: str, summary: str, **more: Any
    ) -> None:
        event = kind(
            id=derive_id(self._cluster, kind.type_name(), action.spell, reason),
            source=f"/fallow/{self._cluster}",
            subject=f"{action.namespace}/{action.owner.name}",
            time=format_time(self._clock()),
            data=replace(action, reason=reason, summary=summary, **more),
        )
        message = Message(self._topics.action_events, 0, event.subject.encode(), msgspec.json.encode(event))
        await self._bus.send([message])
        log.info("%s", summary)
        await self._memory.catch_up()


def _name(action: Action) -> str:
    return f"{action.owner.kind} {action.namespace}/{action.owner.name}"
