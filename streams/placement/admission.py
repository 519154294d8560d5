"""Which waiting jobs the schedulers would admit, as pods go. It asks for room and quota together."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from msgspec.msgpack import encode
from msgspec.structs import replace

from schemas.records.objects import BoundPod
from schemas.records.scheduling import GPU, HOSTNAME
from streams.cluster.pod_index import PodIndex
from streams.placement.capacity import Capacity
from streams.placement.demand import Demand
from streams.placement.gangs import Gang, Seats, place_all
from streams.placement.quota import Quotas
from streams.placement.survey import Survey

_MOST_ORDERS = 64  # of a plan's pods, that are tried against the other jobs


@dataclass
class Room:
    """What is free, as the scheduler and as Kueue count it."""

    plain: Capacity
    by_kueue: Capacity
    quotas: Quotas
    given: dict[str, list[tuple[Gang, Seats]]] = field(default_factory=dict)  # by the UID of an admitted job

    @classmethod
    def present(cls, survey: Survey) -> Self:
        return cls(survey.capacity.copy(), survey.unreserved.copy(), Quotas(survey.cluster))

    @classmethod
    def coming(cls, survey: Survey) -> Self:
        """With the room of the pods that are terminating. Their Workloads may keep their quota."""
        leaving = list(survey.cluster.view(PodIndex).terminating.values())
        present = cls.present(survey)
        room = present.without(leaving)
        return cls(room.plain, room.by_kueue, present.quotas)

    def of(self, job: Demand) -> Capacity:
        return self.by_kueue if job.parts[0][0].by_kueue else self.plain

    def without(self, pods: Sequence[BoundPod]) -> Self:
        room = type(self)(
            self.plain.copy(), self.by_kueue.copy(), self.quotas.without(pods), dict(self.given)
        )
        for pod in pods:
            if (node := room.plain.layout.index.get(pod.node)) is not None:
                room._take(node, pod.needs.requests, -1)
        return room

    def has_room(self, job: Demand) -> bool:
        """Whether or not it has the quota."""
        return place_all(self.of(job), self.quotas.narrowed(job).parts).stuck is None

    def admit(self, job: Demand) -> bool:
        """Gives the job its room and its quota, if there are both."""
        parts = self.quotas.allowed_parts(job)
        if parts is None or (attempt := place_all(self.of(job), parts)).stuck is not None:
            return False
        self._seat(attempt.placed, 1)
        self.given[job.uid] = attempt.placed
        self.quotas = self.quotas.less(job, [gang for gang, _ in attempt.placed])
        return True

    def admit_all(self, jobs: Iterable[Demand]) -> set[str]:
        """In order. Returns the UIDs of those that are admitted."""
        refused: set[bytes] = set()
        admitted = set()
        for job in jobs:
            if (kind := self.kind_of(job)) not in refused and self.admit(job):
                admitted.add(job.uid)
            else:
                refused.add(kind)
        return admitted

    def may_admit(self, job: Demand) -> bool:
        """Also where Kueue would admit pods that no node can hold, which take the room all the same."""
        if (parts := self.quotas.allowed_parts(job)) is None:
            return False
        # On a flavor without a Topology, Kueue asks for quota alone.
        placed = [part for part in parts if all(gang.topology or not gang.flavor for gang in part)]
        return place_all(self.of(job), [list(map(_pooled, part)) for part in placed]).stuck is None

    def takers(self, jobs: Iterable[Demand]) -> list[Demand]:
        """Those that may be admitted, each if it came first. A queue often holds many of one kind."""
        kinds = [(self.kind_of(job), job) for job in jobs]
        may = {kind: self.may_admit(job) for kind, job in dict(kinds).items()}
        return [job for kind, job in kinds if may[kind]]

    def kind_of(self, job: Demand) -> bytes:
        """The same for jobs that are admitted under the same conditions."""
        return encode((job.parts, self.quotas.account_of(job)))

    def usurpers(self, early: Self, job: Demand, promised: Iterable[Demand]) -> Iterator[Demand]:
        """The `promised` jobs that would leave no room for `job`, if they were placed in `early` instead.

        They have been admitted here, but to room that may come later than that.
        """
        for other in promised:
            parts = early.quotas.allowed_parts(other)
            if parts is not None and (attempt := place_all(early.of(other), parts)).stuck is None:
                swapped = self.without([])
                swapped._seat(self.given[other.uid], -1)
                swapped._seat(attempt.placed, 1)
                if not swapped.has_room(job):
                    yield other

    def _seat(self, placed: list[tuple[Gang, Seats]], sign: int) -> None:
        for gang, seats in placed:
            for node, pods in seats.items():
                self._take(node, gang.pod_set.needs.requests, sign * pods)

    def _take(self, node: int, requests: dict[str, int], pods: int) -> None:
        self.plain.take(node, requests, pods)
        self.by_kueue.take(node, requests, pods)


def first_taker(room: Room, job: Demand, pods: Sequence[BoundPod], takers: Sequence[Demand]) -> Demand | None:
    """Another job that would be admitted when only some of `pods` have gone. They may end in any order.

    `takers` are those that may be admitted once all have gone.
    """
    if len(pods) < 2:
        return None
    unlike = {room.kind_of(other): other for other in reversed(takers)}
    unlike.pop(room.kind_of(job), None)
    rivals = [other for other in unlike.values() if not room.may_admit(other)]
    for by_kueue in (False, True):
        own = [other for other in reversed(rivals) if other.parts[0][0].by_kueue is by_kueue]
        steps = _steps(pods, by_workload=by_kueue)
        if own and len(steps) > _MOST_ORDERS:
            return own[0]
        for part_way in _short_of(room, job, steps) if own else ():
            if rival := next(filter(part_way.may_admit, own), None):
                return rival
    return None


def _steps(pods: Sequence[BoundPod], *, by_workload: bool) -> list[list[BoundPod]]:
    """Kueue gives all of a Workload's places back at once."""
    steps: dict[tuple[str, str], list[BoundPod]] = defaultdict(list)
    for pod in pods:
        steps[(pod.namespace, pod.workload) if by_workload and pod.workload else ("", pod.uid)].append(pod)
    return list(steps.values())


def _short_of(room: Room, job: Demand, steps: list[list[BoundPod]]) -> Iterator[Room]:
    """With each step last in turn, the most room that there is before the job can take it."""

    def after(some: list[list[BoundPod]]) -> Room:
        return room.without([pod for step in some for pod in step])

    def enough(order: list[list[BoundPod]]) -> int:
        return bisect_left(range(len(order)), True, 1, key=lambda count: after(order[:count]).admit(job))

    for turn in range(len(steps)):
        order = steps[turn:] + steps[:turn]
        yield after(order[: enough(order) - 1])


def _pooled(gang: Gang) -> Gang:
    """Where a Topology does not end in the host name, Kueue adds up what a domain's nodes have."""
    if not gang.topology or gang.topology[-1] == HOSTNAME:
        return gang
    needs = gang.pod_set.needs
    by_count = replace(needs, requests={needs.gpu_resource or GPU: 1})
    return (
        gang.changed(needs=by_count, count=gang.pod_set.count * needs.gpus, slices=()) if needs.gpus else gang
    )
