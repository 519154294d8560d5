"""Gathers what the folds and the reaper know of one pod. Nothing is decided a second time."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from rich.progress import Progress

from common.bus import Bus
from common.errors import FallowError
from common.recent_ids import RecentIds
from connectors.bus.control_reader import ControlReader
from connectors.bus.reader import read_topic
from connectors.bus.rule_edits import Edits
from fallow.offline.pipeline import Source, folded_here, past_the_end
from fallow.storage import open_bus, require_topics
from schemas.events.actions import ActionEvent
from schemas.records.objects import key_of
from schemas.settings.config import Settings
from schemas.topics import Topics
from streams.folds.fleet.fold import FleetFold
from streams.folds.node.fold import NodeFold
from streams.folds.node.state import NodeState
from streams.runtime.checkpoints import read_table
from streams.runtime.stage import FleetStage, NodeStage


class Known(NamedTuple):
    namespace: str
    name: str
    until_ms: int
    fleet: FleetFold
    node: NodeState | None  # as its node fold has it
    history: list[ActionEvent]  # of its workload, and of those that were to make room for it
    is_live: bool
    edits: Edits
    notes: Sequence[str] = ()


async def from_running(settings: Settings, namespace: str, name: str) -> Known:
    await require_topics(settings)
    async with open_bus(settings) as bus:
        return await _gather(bus, settings, namespace, name)


async def from_recording(
    folder: Path, at_ms: int | None, config: Path | None, settings: Settings, namespace: str, name: str
) -> Known:
    async with folded_here(
        Source(folder, None, at_ms, [config] if config else []), settings, Progress(disable=True)
    ) as done:
        known = await _gather(done.bus, done.settings, namespace, name)
    return known._replace(until_ms=done.period.end_ms, is_live=False, notes=past_the_end(done.recording))


async def _gather(bus: Bus, settings: Settings, namespace: str, name: str) -> Known:
    topics = settings.topics()
    if (checkpoint := await FleetStage.saved(bus, topics, 0)) is None:
        raise FallowError("`fallow run` has not finished its first minute yet.")
    fleet: FleetFold = checkpoint.fold
    node, owner = None, None
    if pod := fleet.cluster.bound_pods.get(key_of(namespace, name)):
        owner = pod.ownership and (pod.ownership.owner.kind, pod.ownership.owner.name)
        nodes = await _nodes_beside(bus, topics, pod.node, checkpoint.folded_until_ms)
        node = nodes.get(pod.node)

    history, seen, decode = [], RecentIds(), msgspec.json.Decoder(ActionEvent).decode
    async for messages in read_topic(bus, topics.action_events):
        for message in messages:
            with suppress(ValueError, RecursionError):  # an event of a newer Fallow, or a stranger's
                event: ActionEvent = decode(message.value)
                about = event.data
                is_ours = (about.owner.kind, about.owner.name) == owner or any(
                    each.name == name for each in about.pods
                )
                is_for_it = (job := about.for_job) and (job.namespace, job.name) == (namespace, name)
                if ((about.namespace == namespace and is_ours) or is_for_it) and seen.add(event.id):
                    history.append(event)
    edits = Edits(settings)
    async for record in ControlReader(bus, topics, lambda _: None).new_records():
        edits.see(record)
    return Known(namespace, name, checkpoint.folded_until_ms, fleet, node, history, is_live=True, edits=edits)


async def _nodes_beside(bus: Bus, topics: Topics, node: str, until_ms: int) -> dict[str, NodeState]:
    """Those of its partition, whose checkpoint may be some minutes older than the fleet's."""
    partition = topics.partition_of(node)
    stage = NodeStage(topics, partition, await read_table(bus, topics.node_checkpoints, [partition]))
    await stage.catch_up(bus, until_ms)
    assert isinstance(stage.fold, NodeFold)
    return stage.fold.nodes
