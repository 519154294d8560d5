"""The CPU and memory that nodes and pods last used, from the resources topic."""

from schemas.batches import Batch
from schemas.times import MINUTE_MS
from schemas.usage import Consumption

LASTS_MS = 5 * MINUTE_MS  # an older figure is not shown


class Resources:
    def __init__(self) -> None:
        self.newest_ms = 0
        self._latest: dict[tuple[str, str], Consumption] = {}

    def take(self, batch: Batch[Consumption]) -> None:
        for record in batch.records:
            key = record.namespace, record.name
            if record.time_ms >= self._latest.get(key, record).time_ms:
                self._latest[key] = record
        self.newest_ms = max(self.newest_ms, batch.watermark_ms)

    def current(self, time_ms: int) -> dict[tuple[str, str], Consumption]:
        """By namespace and name. The rest is forgotten."""
        oldest_ms = max(time_ms, self.newest_ms) - LASTS_MS
        self._latest = {key: each for key, each in self._latest.items() if each.time_ms >= oldest_ms}
        return self._latest
