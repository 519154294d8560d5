"""The topics of one cluster: their names, and how each must be set up."""

import zlib
from dataclasses import dataclass

from common.times import DAY_MS
from schemas.events.ledger import Source
from schemas.records.usage import FLEET_HISTORY_MS, POD_HISTORY_MS, RESOURCES_HISTORY_MS


def source_of(topic: str) -> Source:
    """The connector that writes an input topic."""
    sources: dict[str, Source] = {"samples": "dcgm", "karpenter": "karpenter"}
    return sources.get(topic.rpartition(".")[2], "kubernetes")


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    retention_ms: int | None  # None: compacted, so the last value of each key stays
    checkpoints: bool = False


class Topics:
    def __init__(self, prefix: str, partitions: int = 1) -> None:
        self.prefix = prefix
        self.partitions = partitions
        self.samples = f"{prefix}.samples"
        self.lifecycle = f"{prefix}.lifecycle"
        self.objects = f"{prefix}.objects"
        self.karpenter = f"{prefix}.karpenter"
        self.fleet = f"{prefix}.fleet"
        self.relay = f"{prefix}.relay"
        self.usage = f"{prefix}.usage"
        self.census = f"{prefix}.census"
        self.resources = f"{prefix}.resources"
        self.idle_events = f"{prefix}.events.idle"
        self.stranded_events = f"{prefix}.events.stranded"
        self.consolidation_events = f"{prefix}.events.consolidation"
        self.action_events = f"{prefix}.events.actions"
        self.advice_events = f"{prefix}.events.advice"
        self.budget_events = f"{prefix}.events.budget"  # by the ledger role, and not by a fold
        self.control = f"{prefix}.control"
        self.reaper = f"{prefix}.reaper"
        self.jobs = f"{prefix}.jobs"
        self.ledger = f"{prefix}.ledger"
        self.dead_letters = f"{prefix}.dead-letters"
        self.node_checkpoints = f"{prefix}.checkpoints.node"
        self.fleet_checkpoints = f"{prefix}.checkpoints.fleet"
        self.consolidation_checkpoints = f"{prefix}.checkpoints.consolidation"
        self.events = [
            self.idle_events,
            self.stranded_events,
            self.consolidation_events,
            self.action_events,
            self.advice_events,
        ]

    def of_event(self, type_name: str) -> str:
        family = type_name.split(".")[1]
        return {"action": self.action_events, "job": self.jobs, "ledger": self.ledger}.get(
            family
        ) or f"{self.prefix}.events.{family}"

    def short_name(self, topic: str) -> str:
        return topic.removeprefix(f"{self.prefix}.")

    def partition_of(self, node: str) -> int:
        return zlib.crc32(node.encode()) % self.partitions

    def specs(self, input_retention_ms: int) -> list[TopicSpec]:
        return [
            TopicSpec(self.samples, self.partitions, input_retention_ms),
            TopicSpec(self.lifecycle, self.partitions, input_retention_ms),
            TopicSpec(self.objects, 1, input_retention_ms),
            TopicSpec(self.karpenter, 1, input_retention_ms),
            TopicSpec(self.fleet, 1, input_retention_ms),
            TopicSpec(self.relay, 1, input_retention_ms),
            *(TopicSpec(topic, 1, 30 * DAY_MS) for topic in (*self.events, self.jobs, self.control)),
            TopicSpec(self.reaper, 1, DAY_MS),
            TopicSpec(self.usage, 1, POD_HISTORY_MS),
            TopicSpec(self.census, 1, FLEET_HISTORY_MS),
            TopicSpec(self.resources, 1, RESOURCES_HISTORY_MS),
            TopicSpec(self.ledger, 1, None),
            TopicSpec(self.budget_events, 1, None),
            TopicSpec(self.dead_letters, 1, 7 * DAY_MS),
            TopicSpec(self.node_checkpoints, self.partitions, None, checkpoints=True),
            TopicSpec(self.fleet_checkpoints, 1, None, checkpoints=True),
            TopicSpec(self.consolidation_checkpoints, 1, None, checkpoints=True),
        ]
