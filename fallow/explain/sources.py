"""Gathers for `fallow explain` what the dashboard keeps at hand."""

from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress

from common.bus import Bus
from common.errors import FallowError
from connectors.bus.rule_edits import Edits
from fallow.explain.known import Known
from fallow.explain.node_states import read_nodes
from fallow.explain.outlook import Forecast
from fallow.explain.story import Story, story_of
from fallow.explain.subject import find, witnesses
from fallow.offline.pipeline import Source, folded_here, past_the_end
from fallow.storage import open_bus, require_topics
from schemas.settings.config import Settings
from sinks.view.reclaims import Reclaims
from streams.runtime.stage import FleetStage


class Target(NamedTuple):
    namespace: str
    name: str
    kind: str = ""

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Raises ValueError."""
        parts = text.split("/")
        if len(parts) not in (2, 3) or not all(parts):
            raise ValueError("write it as NAMESPACE/NAME or NAMESPACE/KIND/NAME")
        return cls(parts[0], parts[-1], *parts[1:-1])


async def from_running(settings: Settings, target: Target) -> Story:
    await require_topics(settings)
    async with open_bus(settings) as bus:
        return await from_topics(bus, settings, target)


async def from_topics(bus: Bus, settings: Settings, target: Target) -> Story:
    return await _tell(bus, await _gather(bus, settings), target)


async def from_recording(
    folder: Path, at_ms: int | None, config: Path | None, settings: Settings, target: Target
) -> Story:
    async with folded_here(
        Source(folder, None, at_ms, [config] if config else []), settings, Progress(disable=True)
    ) as done:
        known = await _gather(done.bus, done.settings)
        known = known._replace(until_ms=done.period.end_ms, is_live=False, notes=past_the_end(done.recording))
        return await _tell(done.bus, known, target)


async def _gather(bus: Bus, settings: Settings) -> Known:
    topics, edits = settings.topics(), Edits(settings)
    if (checkpoint := await FleetStage.saved(bus, topics, 0)) is None:
        raise FallowError("`fallow run` has not finished its first minute yet.")
    reclaims = Reclaims(bus, topics, edits.see)
    await reclaims.read_newer()
    while reclaims.actions.has_older:
        await reclaims.actions.read_older()
    reclaims.move_on(checkpoint.folded_until_ms)
    return Known(settings, checkpoint.fold, checkpoint.folded_until_ms, reclaims, edits)


async def _tell(bus: Bus, known: Known, target: Target) -> Story:
    subject = find(known, target.namespace, target.kind, target.name)
    nodes = {pod.node for pod in witnesses(known, subject)}
    return story_of(
        Forecast(known), subject, await read_nodes(bus, known.settings.topics(), nodes, known.until_ms)
    )
