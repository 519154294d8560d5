"""A rehearsal's queue, as lines of the jobs that ask for the very same thing."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from streams.placement.capacity import Capacity
from streams.placement.diagnosis import Verdict, diagnose
from streams.placement.gangs import Gang, Seats, place


class Job(NamedTuple):
    name: str
    arrival_ms: int
    duration_ms: int | None  # None if it never ends
    gang: Gang


class Waiting(NamedTuple):
    turn: int
    job: Job
    spent_ms: Counter[Verdict]  # by its line, before it came


class Line:
    """One answer holds for all its jobs. It is asked for at every step, so it is kept while it must hold."""

    def __init__(self, gang: Gang, capacity: Capacity) -> None:
        """The capacity is still all free."""
        self.gang = gang
        self.gpus = gang.pod_set.count * gang.pod_set.needs.gpus  # of one job
        self.usable = gang.usable(capacity.layout)
        self.on_empty_cluster = diagnose(capacity, [[gang]])
        self.jobs: deque[Waiting] = deque()
        self.spent_ms: Counter[Verdict] = Counter()
        self.stranded_gpu_ms = 0
        self._capacity = capacity
        self._needs = [(capacity.free(name), amount) for name, amount in gang.pod_set.needs.requests.items()]
        self._blocked = False
        self._seats: Seats | None = None  # where a job last fitted

    def fits(self, free_gpus: int) -> bool:
        if self._blocked or self.gpus > free_gpus:
            return False
        if not (self._seats and all(self._has_room(node, pods) for node, pods in self._seats.items())):
            self._seats = place(self._capacity, self.gang)
            self._blocked = self._seats is None
        return not self._blocked

    def room_was_made(self, nodes: Iterable[int]) -> None:
        if self._blocked and any(self.usable[node] and self._has_room(node, 1) for node in nodes):
            self._blocked = False

    def _has_room(self, node: int, pods: int) -> bool:
        return all(free[node] >= amount * pods for free, amount in self._needs)
