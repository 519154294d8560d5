"""What Fallow has to say of a node, beside its figures."""

from typing import Literal

from msgspec import Struct

from common.times import Timestamp

RemarkKind = Literal["unknown_accelerator", "unlisted_cards", "guessed_count", "unrequested_work", "fault"]


class Remark(Struct, frozen=True, order=True):
    kind: RemarkKind
    about: str  # a resource, a count or a device


class NodeRemark(Struct):
    """It comes once with no `until`, and again when it ends. If that equals `since`, it is withdrawn."""

    summary: str
    cluster: str
    node: str
    node_uid: str
    kind: RemarkKind
    about: str
    since: Timestamp
    until: Timestamp | None
