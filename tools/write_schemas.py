"""Writes each topic's JSON Schema, and the AsyncAPI document. Run it with `make schemas`."""

import json
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec
import yaml

from schemas.events.actions import ActionEvent
from schemas.events.advice import AdviceEvent
from schemas.events.budgets import BudgetEvent
from schemas.events.cloudevents import CloudEvent
from schemas.events.consolidation import ConsolidationEvent
from schemas.events.idle import IdleEvent
from schemas.events.jobs import JobEvent
from schemas.events.ledger import LedgerEvent
from schemas.events.stranded import StrandedEvent
from schemas.records.batches import Batch
from schemas.records.control import ControlRecord
from schemas.records.dead_letters import DeadLetter
from schemas.records.epochs import Heartbeat
from schemas.records.fleet import FleetRecord, RelayRecord
from schemas.records.karpenter import KarpenterLine
from schemas.records.lifecycle import LifecycleRecord
from schemas.records.objects import ObjectRecord
from schemas.records.samples import DeviceLabels, Scrape
from schemas.records.usage import Census, Consumption, NodeUsage
from schemas.topics import Topics

# AsyncAPI's own dialect gives `discriminator` another form. Draft 7 is the newest that its tools must read,
# and these topics' messages are valid in it too.
_SCHEMA_FORMAT = "application/schema+json;version=draft-07"
_ABOUT = (
    "Events are CloudEvents 1.0 in structured JSON. Delivery is at least once, so drop an id that you have "
    "seen. Ignore fields, values and event types that you do not know."
)
_CHANNELS = {
    "events.idle": "Pods that hold GPUs and do not use them, keyed by namespace/pod.",
    "events.stranded": "Jobs that wait although enough GPUs are free, keyed by namespace/name.",
    "events.consolidation": "GPU nodes that could go, are kept from it, or have gone.",
    "events.actions": "Warnings, plans and actions, keyed by namespace/owner.",
    "events.advice": "What to change and what that is worth, keyed by the item's id.",
    "events.budget": "Budgets that have reached a stated share, or are forecast to be passed, keyed by id.",
    "jobs": "GPU jobs that were placed or have ended, keyed by namespace/name.",
    "ledger": "All that the ledger is built from.",
    "dead-letters": "Input that can never be valid, with its reason. These are not CloudEvents.",
}


FOLDER = Path(__file__).parents[1] / "schemas" / "json"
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
    "events.advice": AdviceEvent,
    "events.budget": BudgetEvent,
    "control": ControlRecord,
    "reaper": Heartbeat,
    "jobs": JobEvent,
    "ledger": LedgerEvent,
    "dead-letters": DeadLetter,
}


def asyncapi_document(message_types: dict[str, Any]) -> dict[str, Any]:
    """`message_types` has each topic's type, by its name without the prefix."""
    names = {topic: topic.removeprefix("events.") for topic in _CHANNELS}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Fallow", "version": "1", "description": _ABOUT, "license": {"name": "Apache-2.0"}},
        "defaultContentType": "application/json",
        "servers": {
            "kafka": {
                "host": "{broker}",
                "protocol": "kafka",
                "variables": {
                    "broker": {"description": "One of kafka.brokers.", "default": "localhost:9092"}
                },
            }
        },
        "channels": {name: _channel(topic, message_types[topic]) for topic, name in names.items()},
        "operations": {
            f"send-{name}": {"action": "send", "channel": {"$ref": f"#/channels/{name}"}}
            for name in names.values()
        },
    }


def _channel(topic: str, message_type: Any) -> dict[str, Any]:
    topics = Topics("{prefix}")
    (spec,) = (each for each in topics.specs(0) if topics.short_name(each.name) == topic)
    kept: dict[str, Any] = {"cleanup.policy": ["compact"]}
    if spec.retention_ms is not None:
        kept = {"cleanup.policy": ["delete"], "retention.ms": spec.retention_ms}
    return {
        "address": spec.name,
        "description": _CHANNELS[topic],
        "parameters": {"prefix": {"description": "kafka.prefix, which is fallow.CLUSTER by default."}},
        "messages": {
            kind.__name__: _message(topic, kind) for kind in get_args(message_type) or [message_type]
        },
        "bindings": {
            "kafka": {"partitions": spec.partitions, "topicConfiguration": kept, "bindingVersion": "0.5.0"}
        },
    }


def _message(topic: str, kind: type) -> dict[str, Any]:
    message: dict[str, Any] = {}
    if issubclass(kind, CloudEvent):
        message |= {"name": kind.type_name(), "contentType": "application/cloudevents+json"}
    if kind.__doc__:
        message["summary"] = " ".join(kind.__doc__.split())
    schema = {"$ref": f"json/{topic}.v1.json#/$defs/{kind.__name__}"}
    return message | {"payload": {"schemaFormat": _SCHEMA_FORMAT, "schema": schema}}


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
