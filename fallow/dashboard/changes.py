"""The bodies and answers of the routes in actions.py and policies.py."""

from typing import Annotated

from msgspec import Meta, Struct

from common.times import Timestamp
from schemas.records.control import MOST_REASON_CHARS
from schemas.settings.policies import Priority

_Name = Annotated[str, Meta(min_length=1, max_length=253)]


class WorkloadRequest(Struct, forbid_unknown_fields=True):
    """Names a top owner, or a bare pod with the kind Pod."""

    namespace: _Name
    kind: _Name
    name: _Name


class SnoozeRequest(WorkloadRequest):
    seconds: Annotated[int, Meta(ge=60, le=7 * 86400)]
    reason: Annotated[str, Meta(max_length=200)] = ""


class ItemRequest(Struct, forbid_unknown_fields=True):
    item: Annotated[str, Meta(min_length=1, max_length=1000)]  # the `id` of an item of advice


class DismissRequest(ItemRequest):
    reason: Annotated[str, Meta(max_length=MOST_REASON_CHARS)]


class ResetRequest(Struct, forbid_unknown_fields=True):
    rule: _Name
    revision: _Name  # as last read. If the rule has changed since, the answer is 409.


class EditRequest(ResetRequest):
    priority: Priority
    idle_threshold_seconds: Annotated[int, Meta(ge=60, le=86400)]


class Accepted(Struct):
    """The request is on the control topic. What comes of it is in the log of actions."""

    id: str
    by: str
    message: str


class PolicyInForce(Struct):
    rule: str
    revision: str
    frameworks: list[str]  # those that it can match
    priority: int
    idle_threshold_seconds: int
    configured_priority: int
    configured_idle_threshold_seconds: int
    edited_by: str | None
    edited_at: Timestamp | None


class Policies(Struct):
    editing_enabled: bool
    rules: list[PolicyInForce]  # the first that matches a workload applies
