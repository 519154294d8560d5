"""Describes the topics that are meant for subscribers, as an AsyncAPI 3.0 document."""

from typing import Any, get_args

from schemas.cloudevents import CloudEvent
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
    "jobs": "GPU jobs that were placed or have ended, keyed by namespace/name.",
    "ledger": "All that the ledger is built from.",
    "dead-letters": "Input that can never be valid, with its reason. These are not CloudEvents.",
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
