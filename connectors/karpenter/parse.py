"""One line of Karpenter's log to one record. A line names no version, so its shape decides."""

import re
from typing import Any

import msgspec

from common.ids import derive_id
from common.times import parse_time
from connectors.karpenter.commands import read_command, split_types
from connectors.karpenter.fields import Fields
from schemas.records.karpenter import REASONS, KarpenterLine, Kind

# The message alone decides: an abandoned or failed command has the same fields as a decision.
_MESSAGES: dict[Kind, str] = {
    "disruption": r"disrupting node\(s\)$|(disrupting|disrupting nodeclaim\(s\)|deprovisioning) via ",
    "abandoned": r"abandoning (empty node|single-node|multi-node) consolidation attempt",
    "command_succeeded": r"command succeeded$",
    "command_failed": r"failed to disrupt nodes|failed terminating nodes while executing a disruption",
    "interruption": r"(initiating delete( for machine)?|deleted (node|machine)) from interruption message$",
    "expired": r"deleting expired nodeclaim$",
    "created": r"created (nodeclaim|machine)$",
    "launched": r"launched (nodeclaim|machine)$",
    "registered": r"registered (nodeclaim|machine)$",
    "initialized": r"initialized (nodeclaim|machine)$",
    "tainted": r"(tainted|cordoned) node$",
    "node_deleted": r"deleted node$",
    "nodeclaim_deleted": r"deleted (nodeclaim|machine)$",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _MESSAGES.items()}
_COMMAND_KINDS = ("disruption", "abandoned", "command_succeeded", "command_failed")
_DECISIONS_BEFORE_V0_20 = ("Consolidating via ", "Deprovisioning via ", "Triggering termination ")


_TIME = r"(?P<time>\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:?\d\d))"
_STAMP = re.compile(_TIME)
# Columns are set apart by a tab, or by the spaces that a terminal made of it.
_GAP = r"(?:\t|  )\s*+"
# The console encoding has a level and a logger. `jq '[.time, .message] | @tsv'` leaves neither.
_COLUMNS = re.compile(rf"{_TIME}{_GAP}(?:[A-Z]{{4,6}}{_GAP}(?:[a-z][\w.-]*+{_GAP})?)?")
_CONSOLE_FIELDS = re.compile(r'(?:\t|  )(?=\{")')


def parse_line(text: str) -> KarpenterLine | None:
    """None for a blank line or one of no interest. Raises ValueError, with the reason, if it is malformed."""
    if not text.strip():
        return None
    entry = unwrap(text)
    kind = _kind_of(entry["message"])
    if kind is None:
        return None
    try:
        fields = msgspec.convert(entry, Fields)
    except msgspec.ValidationError as error:
        raise ValueError(f"a field is not as Karpenter writes it: {error}") from None

    logged_ms = parse_time(fields.time)
    line = KarpenterLine(time_ms=logged_ms, logged_ms=logged_ms, id=derive_id(entry), kind=kind)
    _read_subject(fields, line)
    if kind in _COMMAND_KINDS:
        read_command(fields, line)
    match kind:
        case "disruption" if not line.nodes:
            raise ValueError("the decision names no nodes")
        case "command_failed":
            line.error = fields.error or fields.message.partition(", ")[2] or None
        case "interruption":
            line.raw_reason = fields.message_kind or None
        case "expired":
            line.reason = "expired"
        case "created":
            _read_request(fields, line)
    if line.raw_reason:
        line.reason = REASONS.get(line.raw_reason, line.raw_reason.lower())
    return line


def _kind_of(message: str) -> Kind | None:
    if message.startswith(_DECISIONS_BEFORE_V0_20):
        raise ValueError("decisions of Karpenter before v0.20 are not supported")
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(message)), None)


def _read_subject(fields: Fields, line: KarpenterLine) -> None:
    """What any line may say about the one node or claim that it concerns."""
    line.nodes = _listed(fields.node_reference.name or fields.node)
    line.nodeclaims = _listed(fields.nodeclaim_reference.name or fields.nodeclaim or fields.machine)
    line.nodepools = _listed(fields.nodepool_reference.name or fields.nodepool or fields.provisioner)
    line.instance_types = [fields.instance_type] if fields.instance_type else None
    line.capacity_types = [fields.capacity_type] if fields.capacity_type else None
    line.reconcile_id = fields.reconcile_id or None
    line.provider_id = fields.provider_id or None
    line.zone = fields.zone or None
    line.gpus = fields.allocatable.gpus if fields.allocatable else None


def _read_request(fields: Fields, line: KarpenterLine) -> None:
    instance_types, line.more_types = split_types(fields.instance_types)
    line.instance_types = [*instance_types] or None
    line.gpus_requested = fields.requests.gpus if fields.requests else None
    # Before v0.37 the controller is named in the logger.
    if component := fields.controller or fields.logger:
        line.is_replacement = "disruption" in component or "deprovisioning" in component


def _listed(name: str) -> list[str] | None:
    return [name] if name else None


def unwrap(text: str) -> dict[str, Any]:
    """The line as Karpenter's JSON encoding has it. `message` is a string; the rest is unchecked."""
    # No prefix that stern, kubectl or a container runtime adds has a brace in it.
    prefix, brace, _ = text.partition("{")
    columns = _COLUMNS.search(prefix)
    if columns and prefix[columns.end() :]:
        message, *rest = _CONSOLE_FIELDS.split(text[columns.end() :], maxsplit=1)
        fields = _decode(rest[0]) if rest else {}
        return fields | {"time": columns["time"], "message": message.strip()}
    if not brace:
        raise ValueError("not a line of Karpenter's log: it has no JSON object, nor a time and a message")
    fields = _decode(text[len(prefix) :])
    if not isinstance(fields.get("message"), str):
        raise ValueError("`message` is missing or is not a string")
    if not fields.get("time") and (stamp := _STAMP.search(prefix)):
        fields["time"] = stamp["time"]
    return fields


def _decode(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
