"""What pods' devices did in an hour, for advice. These records go from the node folds to the last fold."""

from typing import Annotated

from msgspec import Meta, Struct

from common.times import Instant
from schemas.records.lifecycle import Change, Count

LEVEL_STEPS = 40  # a minute's peak activity is rounded up to a 40th
LEVELS = 24  # the last stands for all that are higher, which fit no smaller part of a card
_Mib = Annotated[float, Meta(ge=-1, le=1e15)]  # -1 if memory was not read


class PodActivity(Struct, array_like=True, gc=False):
    uid: str
    measured_minutes: Annotated[int, Meta(ge=0, le=60)] = 0  # in which all its devices were, throughout
    busy_minutes: Annotated[float, Meta(ge=0, le=60)] = 0  # the mean over its devices
    worked_ms: Instant = 0  # the end of the last minute in which work showed, in this hour or before
    worked_devices: Count = 0  # within the last day
    levels: Annotated[bytes, Meta(max_length=LEVELS)] = b""  # the minutes at each, if it has one device
    peak_mib: _Mib = -1
    least_mib: _Mib = -1
    point_readings: bool = False


class NodeActivity(Change, kw_only=True, tag="activity"):
    """Of the pods that were measured in the hour, or in the part before a replay's end."""

    node: str
    pods: list[PodActivity]
    past_cap: list[str] = []  # the UIDs of those whose exemption is used up. The fleet fold adds these.
