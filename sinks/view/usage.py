"""What cards, nodes and pods have lately used, from the usage and resources topics."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from collections.abc import Set as AbstractSet

from common.times import MINUTE_MS
from schemas.records.batches import Batch
from schemas.records.usage import POD_HISTORY_MS, Consumption, Load, NodeUsage, PodUsage
from sinks.view.feed import Reach
from sinks.view.trend import BLOCK_MINUTES, BLOCK_MS, Steps, place_of

_MEMORY = BLOCK_MINUTES  # where a pod's second half starts


# The node folds run ahead of the fleet fold's checkpoint, whose minute is the one that is shown.
_MINUTES_KEPT = 4


LASTS_MS = 5 * MINUTE_MS  # an older figure is not shown


class PodHistory:
    """A value is one byte: 0 if it was not measured, and else 1 and its half percents."""

    def __init__(self) -> None:
        self._blocks: dict[int, dict[str, bytearray]] = defaultdict(dict)

    def put(self, time_ms: int, pods: Iterable[PodUsage]) -> None:
        block_ms, minute = place_of(time_ms)
        block = self._blocks[block_ms]
        for pod in pods:
            values = block.get(pod.uid) or block.setdefault(pod.uid, bytearray(2 * BLOCK_MINUTES))
            if pod.gpu_percent is not None:
                values[minute] = int(2 * pod.gpu_percent + 1.5)
            if pod.memory_percent is not None:
                values[_MEMORY + minute] = int(2 * pod.memory_percent + 1.5)

    def keep(self, uids: Container[str], from_ms: int) -> None:
        for block_ms, block in list(self._blocks.items()):
            if block_ms + BLOCK_MS <= from_ms:
                del self._blocks[block_ms]
            for uid in [uid for uid in block if uid not in uids]:
                del block[uid]

    def loads(self, cards: Mapping[str, float], steps: Steps) -> list[Load]:
        """For each step, of the pods with these UIDs, each weighted by its cards."""
        alike: dict[float, list[str]] = defaultdict(list)
        for uid, weight in cards.items():
            alike[weight].append(uid)
        places = list(steps.places())
        loads = [Load() for _ in places]
        for weight, uids in alike.items():
            # With the pods' blocks end to end, one minute of them all is one slice.
            joined = {
                block_ms: b"".join(filter(None, map(self._blocks.get(block_ms, {}).get, uids)))
                for block_ms in {block_ms for block_ms, _ in places}
            }
            for load, (block_ms, minutes) in zip(loads, places, strict=True):
                gpu = _weighted(joined[block_ms], minutes.start, minutes.stop, weight)
                memory = _weighted(joined[block_ms], _MEMORY + minutes.start, _MEMORY + minutes.stop, weight)
                load.add(Load(*gpu, *memory))
        return loads

    def gpu_percents(self, uid: str, starts_ms: Iterable[int]) -> list[float | None]:
        """Of single minutes."""
        places = ((self._blocks.get(ms, {}).get(uid), minute) for ms, minute in map(place_of, starts_ms))
        return [(values[minute] - 1) / 2 if values and values[minute] else None for values, minute in places]


def _weighted(joined: bytes, start: int, end: int, weight: float) -> tuple[float, float]:
    """The sum of the percentages, and how many there were."""
    values = b"".join(joined[index :: 2 * BLOCK_MINUTES] for index in range(start, end))
    measured = len(values) - values.count(0)
    return weight * (sum(values) - measured) / 2, weight * measured


class Usage:
    def __init__(self, writers: int) -> None:
        self.reach = Reach(writers)
        self.history = PodHistory()
        self._recent: dict[str, dict[int, NodeUsage]] = defaultdict(dict)  # by node, then by minute
        self._shown_ms = self._newest_ms = 0
        self._minutes_kept = _MINUTES_KEPT
        self._present: AbstractSet[str] = frozenset()

    def show(self, minute_ms: int, pod_uids: AbstractSet[str]) -> None:
        """From now on, older minutes count only as the history of these pods."""
        self._shown_ms, self._present, self._minutes_kept = minute_ms, pod_uids, _MINUTES_KEPT

    def hide(self) -> None:
        """Until the next `show`, a node keeps only its newest minute."""
        self._minutes_kept = 1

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
                while len(minutes) > self._minutes_kept:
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
