"""The consolidation fold: the cluster, its findings and Karpenter's log in, and events about nodes out."""

from collections.abc import Sequence

from msgspec import Struct

from schemas.consolidation import ConsolidationEvent
from schemas.fleet import RelayRecord
from schemas.karpenter import KarpenterLine


class ConsolidationFold(Struct):
    def needs_every_minute(self) -> bool:
        return False

    def step(self, start_ms: int, records: Sequence[RelayRecord | KarpenterLine]) -> list[ConsolidationEvent]:
        return []
