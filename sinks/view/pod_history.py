"""Each pod's GPU and GPU-memory use for every minute of the last day, to half a percent."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from schemas.usage import Load, PodUsage
from sinks.view.steps import BLOCK_MINUTES, BLOCK_MS, Steps, place_of

_MEMORY = BLOCK_MINUTES  # where a pod's second half starts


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
