"""What Fallow has to say of a node, beside its figures."""

from typing import Literal

from msgspec import Struct

RemarkKind = Literal["unknown_accelerator", "guessed_count", "unrequested_work", "fault"]


class Remark(Struct, frozen=True, order=True):
    kind: RemarkKind
    about: str  # a resource, a count or a device
