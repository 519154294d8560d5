"""Events of the consolidation family: GPU nodes that could go, cannot go, are going or have gone."""

from msgspec import Struct

from schemas.amounts import SignedAmount
from schemas.cloudevents import CloudEvent


class Blocker(Struct, omit_defaults=True):
    kind: str
    name: str
    namespace: str = ""


class Consolidation(Struct):
    summary: str
    node: str
    reason: str
    saving_per_hour: SignedAmount | None
    blockers: list[Blocker]


class ConsolidationCandidate(CloudEvent, tag="fallow.consolidation.candidate"):
    data: Consolidation


class ConsolidationCompleted(CloudEvent, tag="fallow.consolidation.completed"):
    data: Consolidation


ConsolidationEvent = ConsolidationCandidate | ConsolidationCompleted
