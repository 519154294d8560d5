"""Where no release of idle pods would start a job: the pods to move, or else those whose end it waits for."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from math import inf
from typing import Any, NamedTuple, TypeVar

from schemas.events.stranded import Move
from schemas.records.scheduling import Needs
from streams.cluster.state import Cluster
from streams.placement.capacity import Capacity
from streams.placement.clearing import MOST_PODS, Clearing, Search, Step
from streams.placement.gangs import Gang, Part, PlacementAttempt, place, place_all
from streams.placement.headroom import Headroom
from streams.placement.occupants import Candidates, Occupants

MOST_STEPS = 1_500  # for one search
MOST_STEPS_IN_ALL = 4_000  # in one minute. After those, each search has only enough for a first try.
_LEAST_STEPS = 24  # and one for each GPU that the pod set asks for

T = TypeVar("T")


class _Answer(NamedTuple):
    value: Any
    steps_had: int
    steps_spent: int
    holds_above: float  # with any more steps than this it would be the same
    headroom: Headroom | None


class Way(NamedTuple):
    steps: list[Step]
    attempt: PlacementAttempt | None  # the job's placement after them; None if there is no way
    exact: bool  # no way has fewer steps


class Ways:
    """Of one minute's jobs, each on its own."""

    def __init__(self, cluster: Cluster, capacity: Capacity, now_ms: int) -> None:
        self._cluster, self._capacity, self._now_ms = cluster, capacity, now_ms
        self._steps_left = MOST_STEPS_IN_ALL
        self._searches = self._cut_short = self._steps_in_vain = 0
        self.headroom: Headroom | None = None  # of the work under way, if that is for a pod's GPUs alone
        self._answers: dict[Hashable, _Answer] = {}

    @property
    def answers_kept(self) -> int:
        return len(self._answers)

    @property
    def may_improve(self) -> bool:
        """Half of the steps are kept for the jobs that have no moves yet."""
        return self._steps_left > MOST_STEPS_IN_ALL // 2

    def start_again(self) -> None:
        self._steps_left, self._steps_in_vain = MOST_STEPS_IN_ALL, 0

    def recall(self, key: Hashable, work: Callable[..., T], *arguments: object) -> T:
        """Does the work, unless it was done with as many steps or with enough. It is charged either way."""
        answer = self._answers.get(key)
        if not (answer and self._holds(answer)):
            answer = self._answers[key] = self._work_out(work, arguments, None)
        self._steps_left -= answer.steps_spent
        value: T = answer.value
        return value

    def suits(self, needs: Needs, key: Hashable, work: Callable[..., object], *arguments: object) -> bool:
        """Whether this work for a pod's GPUs alone may be recalled for the pod. Nothing is charged."""
        answer = self._answers.get(key)
        if answer and answer.headroom and not answer.headroom.suits(needs):
            return False
        if answer and self._holds(answer):
            return True
        if self._steps_in_vain > MOST_STEPS_IN_ALL:
            return False
        answer = self._answers[key] = self._work_out(work, arguments, headroom := Headroom())
        if not (is_suited := headroom.suits(needs)):
            self._steps_in_vain += answer.steps_spent
        return is_suited

    def by_moving(self, capacity: Capacity, parts: Sequence[Part]) -> Way:
        return self._find(capacity, parts, None)

    def by_ending(self, capacity: Capacity, parts: Sequence[Part], *, only_terminating: bool = False) -> Way:
        pods = self._occupants.terminating if only_terminating else self._occupants.all
        return self._find(capacity, parts, pods)

    def as_before(self, capacity: Capacity, parts: Sequence[Part], moves: Sequence[Move]) -> Way | None:
        """None if those moves no longer work."""
        layout, occupants, steps = capacity.layout, self._occupants, []
        for move in moves:
            source, node = layout.index.get(move.node), layout.index.get(move.to_node)
            if source is None or node is None or not occupants.open[node]:
                return None
            pod = next((pod for pod in occupants.movable.on(source) if pod.uid == move.pod_uid), None)
            if pod is None or not layout.usable(pod.needs)[node]:
                return None
            steps.append(Step(pod, node))
        return _checked(capacity, parts, steps, len(steps) == 1)

    def _holds(self, answer: _Answer) -> bool:
        had = max(self._steps_left, 0)
        return had > answer.holds_above or had == answer.steps_had

    def _work_out(
        self, work: Callable[..., Any], arguments: Sequence[object], headroom: Headroom | None
    ) -> _Answer:
        steps_left, searches, cut_short = self._steps_left, self._searches, self._cut_short
        self.headroom = headroom
        value, spent = work(*arguments), steps_left - self._steps_left
        self.headroom, self._steps_left = None, steps_left
        holds_above = inf if self._cut_short > cut_short else spent if self._searches > searches else -1
        return _Answer(value, max(steps_left, 0), spent, holds_above, headroom)

    @cached_property
    def _occupants(self) -> Occupants:
        return Occupants(self._cluster, self._capacity, self._now_ms)

    def _find(self, capacity: Capacity, parts: Sequence[Part], ending: Candidates | None) -> Way:
        """Several parts get room one after another, so their way works but may not be the shortest."""
        if not len(self._occupants.movable if ending is None else ending):
            return Way([], None, True)
        left, exact = capacity.copy(), len(parts) == 1
        steps: list[Step] = []
        for part in parts:
            options = ((gang, Clearing([], seats)) for gang in part if (seats := place(left, gang)))
            if (found := next(options, None)) is None:
                stay = {step.pod.uid for step in steps}
                found, is_least = self._clear(left, part, ending, stay, MOST_PODS - len(steps))
                exact = exact and is_least
            if found is None:
                return Way([], None, exact)
            gang, clearing = found
            _carry_out(clearing.steps, left)
            for node, pods in clearing.seats.items():
                left.take(node, gang.pod_set.needs.requests, pods)
            steps += clearing.steps
        return _checked(capacity, parts, steps, exact or len(steps) == 1) or Way([], None, False)

    def _clear(
        self, capacity: Capacity, part: Part, ending: Candidates | None, stay: set[str], most: int
    ) -> tuple[tuple[Gang, Clearing] | None, bool]:
        occupants, found, exact = self._occupants, None, True
        self._searches += 1
        for gang in part:
            search = Search(capacity, gang, occupants.open if ending is None else None, most, self.headroom)
            # Moves to where there is room already are the quickest to find, and then bound the others.
            rounds = [(occupants.with_room, False), (occupants.movable, True)]
            for candidates, chains in rounds if ending is None else [(ending, False)]:
                if chains and self._steps_left <= 0 and (found or search.best):
                    is_least, self._cut_short = False, self._cut_short + 1
                    break
                least = _LEAST_STEPS + min(gang.pod_set.count * gang.pod_set.needs.gpus, 2 * MOST_PODS)
                steps = max(min(self._steps_left, MOST_STEPS), least)
                is_least = search.run(candidates, stay, steps, chains=chains)
                self._steps_left -= steps - search.steps_left
                self._cut_short += search.steps_left <= 0
            exact = exact and is_least
            if search.best:
                found, most = (gang, search.best), len(search.best.steps) - 1
        return found, exact


def _checked(capacity: Capacity, parts: Sequence[Part], steps: list[Step], exact: bool) -> Way | None:
    """None unless each moved pod has its room, and the job is then placed by the usual rules."""
    capacity = capacity.copy()
    _carry_out(steps, capacity)
    for pod, node in steps:
        if node is not None and any(capacity.free(resource)[node] < 0 for resource in pod.needs.requests):
            return None
    attempt = place_all(capacity, parts)
    return None if attempt.stuck else Way(sorted(steps, key=lambda step: step.pod.key), attempt, exact)


def _carry_out(steps: list[Step], capacity: Capacity) -> None:
    for pod, node in steps:
        capacity.take(capacity.layout.index[pod.node], pod.needs.requests, -1)
        if node is not None:
            capacity.take(node, pod.needs.requests)
