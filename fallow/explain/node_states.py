"""Reads a few nodes as their node folds have them, which is where the evidence is."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, cast

import msgspec

from common.bus import Bus
from schemas.topics import Topics
from streams.folds.node.fold import NodeFold
from streams.folds.node.state import NodeState
from streams.runtime import checkpoints
from streams.runtime.stage import NodeStage

_FIRST_STEP = 8  # messages back from the topic's end
_decode_node = msgspec.msgpack.Decoder(NodeState).decode


class _UndecodedFold(NodeFold):
    nodes: dict[str, msgspec.Raw] = {}  # type: ignore[assignment]


class _SomeNodes(NodeStage):
    """Nodes do not affect one another, so the others need be neither decoded nor folded."""

    fold_type: ClassVar[Any] = _UndecodedFold
    fold: NodeFold

    def __init__(self, topics: Topics, partition: int, table: Mapping[bytes, bytes], names: set[str]) -> None:
        super().__init__(topics, partition, table)
        self._names = names
        saved = cast(_UndecodedFold, self.fold).nodes
        self.fold.nodes = {name: _decode_node(saved[name]) for name in names if name in saved}
        self.fold.due_ms = {name: each for name, each in self.fold.due_ms.items() if name in names}

    def _step(self, start_ms: int, records: list[Any]) -> list[Any]:
        own = [each for each in records if not hasattr(each, "node") or each.node in self._names]
        super()._step(start_ms, own)
        return []


async def read_nodes(bus: Bus, topics: Topics, names: Collection[str], until_ms: int) -> dict[str, NodeState]:
    """At that time or just after, since a node fold's checkpoint may be some minutes older than the fleet's.

    A node is left out if its topics do not reach that far.
    """
    wanted: dict[int, set[str]] = defaultdict(set)
    for name in names:
        wanted[topics.partition_of(name)].add(name)
    states: dict[str, NodeState] = {}
    for partition, own in wanted.items():
        table = await _newest_checkpoint(bus, topics.node_checkpoints, partition)
        stage = await asyncio.to_thread(_SomeNodes, topics, partition, table, own)
        await stage.catch_up(bus, until_ms)
        if stage.folded_until_ms >= until_ms:
            states |= {name: stage.fold.nodes.get(name) or NodeState() for name in own}
    return states


async def _newest_checkpoint(bus: Bus, topic: str, partition: int) -> dict[bytes, bytes]:
    """From the end, since a broker may not have compacted the topic for hours."""
    end, step = await bus.end_offset(topic, partition), _FIRST_STEP
    while True:
        table: dict[bytes, bytes] = {}
        offset = start = max(0, end - step)
        while offset < end and (messages := await bus.fetch(topic, partition, offset)):
            offset = messages[-1].offset + 1
            for message in messages:
                checkpoints.apply(table, message.key, message.value)
        is_sealed = checkpoints.newest_minute_ms(table, partition) is not None
        if not start or (is_sealed and checkpoints.prune(table, partition)):
            return table
        step *= 4
