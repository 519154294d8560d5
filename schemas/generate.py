"""Writes each topic's JSON Schema, and the AsyncAPI document. Run it with `make schemas`."""

import json
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import yaml

from schemas.actions import ActionEvent
from schemas.asyncapi import asyncapi_document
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
from schemas.samples import DeviceLabels, Scrape
from schemas.stranded import StrandedEvent
from schemas.usage import Census, Consumption, NodeUsage

FOLDER = Path(__file__).parent / "json"
ASYNCAPI = FOLDER.parent / "asyncapi.yaml"

# As a subscriber sees it. Fallow decodes its devices only when they change.
_PUBLISHED_SCRAPE: Any = msgspec.defstruct(
    "Scrape",
    list((get_type_hints(Scrape, include_extras=True) | {"devices": list[DeviceLabels]}).items()),
    namespace={"__doc__": Scrape.__doc__},
)

MESSAGE_TYPES: dict[str, Any] = {
    "samples": Batch[_PUBLISHED_SCRAPE],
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
        schema = json.loads(json.dumps(msgspec.json.schema(message_type)), object_hook=_also_for_draft_7)
        files[f"{topic}.v1.json"] = json.dumps(head | schema, indent=2) + "\n"
    return files


def _also_for_draft_7(schema: dict[str, Any]) -> dict[str, Any]:
    """AsyncAPI's tools take a tuple's `"items": false` to forbid all items, and `maxItems` says as much."""
    if schema.get("items") is False and "maxItems" in schema:
        del schema["items"]
    return schema


def asyncapi_text() -> str:
    text = yaml.safe_dump(asyncapi_document(MESSAGE_TYPES), sort_keys=False, width=110)
    return f"# Written by `make schemas`.\n{text}"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in schema_files().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
    ASYNCAPI.write_text(asyncapi_text(), encoding="utf-8")
