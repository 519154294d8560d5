"""Writes the JSON Schema of each topic's messages into schemas/json. Run it with `make schemas`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from schemas.actions import ActionEvent
from schemas.batches import Batch
from schemas.consolidation import ConsolidationEvent
from schemas.control import ControlRecord
from schemas.dead_letters import DeadLetter
from schemas.events import IdleEvent
from schemas.fleet import FleetRecord, RelayRecord
from schemas.jobs import JobEvent
from schemas.karpenter import KarpenterLine
from schemas.ledger_events import LedgerEvent
from schemas.lifecycle import LifecycleRecord
from schemas.objects import ObjectRecord
from schemas.samples import Scrape
from schemas.stranded import StrandedEvent
from schemas.usage import Census, Consumption, NodeUsage

FOLDER = Path(__file__).parent / "json"

MESSAGE_TYPES: dict[str, Any] = {
    "samples": Batch[Scrape],
    "lifecycle": Batch[LifecycleRecord],
    "objects": Batch[ObjectRecord],
    "karpenter": Batch[KarpenterLine],
    "fleet": Batch[FleetRecord],
    "relay": Batch[RelayRecord],
    "usage": Batch[NodeUsage],
    "census": Batch[Census],
    "resources": Batch[Consumption],
    "events.idle": IdleEvent,
    "events.stranded": StrandedEvent,
    "events.consolidation": ConsolidationEvent,
    "events.actions": ActionEvent,
    "control": ControlRecord,
    "jobs": JobEvent,
    "ledger": LedgerEvent,
    "dead-letters": DeadLetter,
}


def schema_files() -> dict[str, str]:
    """The text of each file, by name."""
    files = {}
    for topic, message_type in MESSAGE_TYPES.items():
        head = {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": f"A message of <prefix>.{topic}",
        }
        files[f"{topic}.v1.json"] = json.dumps(head | msgspec.json.schema(message_type), indent=2) + "\n"
    return files


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in schema_files().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
