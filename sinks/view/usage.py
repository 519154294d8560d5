"""What each node's cards did in the last few minutes, from the usage topic."""

from collections import defaultdict
from collections.abc import Set as AbstractSet

from schemas.batches import Batch
from schemas.usage import POD_HISTORY_MS, NodeUsage
from sinks.view.feed import Reach
from sinks.view.pod_history import PodHistory

# The node folds run ahead of the fleet fold's checkpoint, whose minute is the one that is shown.
_MINUTES_KEPT = 4


class Usage:
    def __init__(self, writers: int) -> None:
        self.reach = Reach(writers)
        self.history = PodHistory()
        self._recent: dict[str, dict[int, NodeUsage]] = defaultdict(dict)  # by node, then by minute
        self._shown_ms = self._newest_ms = 0
        self._present: AbstractSet[str] = frozenset()

    def show(self, minute_ms: int, pod_uids: AbstractSet[str]) -> None:
        """From now on, older minutes count only as the history of these pods."""
        self._shown_ms, self._present = minute_ms, pod_uids

    @property
    def has_whole_history(self) -> bool:
        return self.reach.from_ms <= self._shown_ms - POD_HISTORY_MS

    def take(self, batch: Batch[NodeUsage]) -> None:
        self.reach.see(batch)
        present = self._present
        for usage in batch.records:
            time_ms = usage.time_ms
            if time_ms >= self._shown_ms:
                self._newest_ms = max(self._newest_ms, time_ms)
                minutes = self._recent[usage.node]
                minutes[time_ms] = usage
                if len(minutes) > _MINUTES_KEPT:
                    del minutes[min(minutes)]
                self.history.put(time_ms, usage.pods)
            elif time_ms >= self._shown_ms - POD_HISTORY_MS:
                self.history.put(time_ms, [pod for pod in usage.pods if pod.uid in present])

    def nodes(self) -> dict[str, NodeUsage]:
        """In the minute that is shown or, where that is no longer kept, in the next that is."""
        return {
            node: minutes[min(later)]
            for node, minutes in self._recent.items()
            if (later := [time_ms for time_ms in minutes if time_ms >= self._shown_ms])
        }

    def forget_what_has_gone(self) -> None:
        oldest_ms = self._newest_ms - POD_HISTORY_MS
        for node, minutes in list(self._recent.items()):
            for time_ms in [each for each in minutes if each < max(self._shown_ms, oldest_ms)]:
                del minutes[time_ms]
            if not minutes:
                del self._recent[node]
        recent = (usage for minutes in self._recent.values() for usage in minutes.values())
        self.history.keep({pod.uid for usage in recent for pod in usage.pods} | self._present, oldest_ms)
