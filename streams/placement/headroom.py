"""Lets lone pods that ask for the same GPUs share an answer, however they differ in CPU and memory.

The answer is worked out for a pod that asks for nothing else. To ask for more only takes options away, so
it is also the answer for each pod that has room wherever that one was seated or tried.
"""

from collections.abc import Mapping, Sequence

from schemas.records.scheduling import HOSTNAME, Needs, PodSet, is_gpu
from streams.placement.capacity import Capacity
from streams.placement.gangs import Gang, Part, PlacementAttempt


class Headroom:
    """The least that was free, GPUs aside, at those places."""

    def __init__(self) -> None:
        self._least: dict[str, int] | None = None  # None while there has been no place

    def suits(self, needs: Needs) -> bool:
        if (least := self._least) is not None:
            for resource, amount in needs.requests.items():
                if amount > least.get(resource, 0) and not is_gpu(resource):
                    return False
        return True

    def note(self, free: Mapping[str, int]) -> None:
        least = free if self._least is None else self._least
        self._least = {resource: min(amount, free.get(resource, 0)) for resource, amount in least.items()}

    def note_seat(self, attempt: PlacementAttempt) -> None:
        """Of several nodes with room, another pod may find another the tightest, and so none is suited."""
        (nodes,) = attempt.placed[0][0].slots(attempt.left).nonzero()
        self.note(attempt.left.free_on(int(nodes[0])) if len(nodes) == 1 else {})

    def note_largest_fit(self, capacity: Capacity, gang: Gang, resource: str) -> None:
        """Any of the nodes with the most free GPUs would do. That with the most CPU suits the most pods."""
        free = gang.beside(capacity, resource)
        if most := free.max(initial=0):
            (nodes,) = (free == most).nonzero()
            self.note(capacity.free_on(int(nodes[capacity.free("cpu")[nodes].argmax()])))


def by_gpus_alone(parts: Sequence[Part]) -> Gang | None:
    """None unless the job is one pod with GPUs, and any one node would do for it."""
    if len(parts) != 1 or len(parts[0]) != 1:
        return None
    pod_set, levels, flavor, by_kueue, topology = parts[0][0]
    if pod_set.count != 1 or levels != (HOSTNAME,) or not pod_set.needs.gpus:
        return None
    if topology or pod_set.slices or pod_set.required or pod_set.preferred:
        return None
    return Gang(PodSet(pod_set.name, 1, pod_set.needs.gpus_alone), levels, flavor, by_kueue)
