"""The jobs that wait in a rehearsal. Which of them fit is asked at every step, so few are really tried.

Like jobs share a line, and each line that has jobs is a row of one table. An answer is kept until a node
changes in a way that could alter it. It settles other rows too: if a job does not fit, no larger one does.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from schemas.records.columns import Ints
from schemas.records.scheduling import GPU
from streams.placement.capacity import Capacity
from streams.placement.fragments import Fragments, Taken
from streams.placement.gangs import Gang, Seats, place

_NO_ROOM, _UNTRIED, _ROOM = range(3)


class Waited(NamedTuple):
    stranded_ms: int
    behind_ms: int  # while it would have fitted


@dataclass
class Line:
    gang: Gang
    turns: deque[tuple[int, Waited]] = field(default_factory=deque)  # each with the row's clocks when it came
    stranded_gpu_ms: int = 0
    row: int = 0  # while it has jobs

    @property
    def gpus(self) -> int:
        return self.gang.pod_set.count * self.gang.pod_set.needs.gpus


class Backlog:
    def __init__(self, capacity: Capacity, lines: Sequence[Line]) -> None:
        self._capacity = capacity
        self._resources = sorted({name for line in lines for name in line.gang.pod_set.needs.requests})
        self._lines: list[Line] = []  # by row
        self._kinds: dict[bytes, int] = {}  # jobs of a kind differ only in size
        self._usable = np.zeros((0, len(capacity.layout.hosts)), dtype=bool)  # by kind, and then by node
        self._table = np.zeros((7 + len(self._resources), len(lines)), dtype=np.int64)
        self._name_columns()

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, line: Line, turn: int) -> None:
        if not line.turns:
            pod_set, line.row = line.gang.pod_set, len(self._lines)
            row = turn, self._kind_of(line.gang), _UNTRIED, 0, 0, line.gpus, pod_set.count
            self._table[:, line.row] = (
                *row,
                *(pod_set.needs.requests.get(name, 0) for name in self._resources),
            )
            self._lines.append(line)
            self._name_columns()
        line.turns.append((turn, self._clocks(line)))

    def pop(self, line: Line) -> tuple[int, Waited]:
        """Takes out the line's first job."""
        (turn, before), now = line.turns.popleft(), self._clocks(line)
        if line.turns:
            self._turn[line.row] = line.turns[0][0]
        else:
            last = self._lines[line.row] = self._lines[-1]
            self._table[:, line.row], last.row = self._table[:, last.row], line.row
            self._lines.pop()
            self._name_columns()
        return turn, Waited(now.stranded_ms - before.stranded_ms, now.behind_ms - before.behind_ms)

    def head_if_it_fits(self) -> Line | None:
        row = int(self._turn.argmin())
        return self._lines[row] if self._fits(row) else None

    def first_that_fits(self, free_gpus: int) -> Line | None:
        rows = np.flatnonzero((self._answer != _NO_ROOM) & (self._gpus <= free_gpus))
        while len(rows):
            if self._fits(row := int(rows[self._turn[rows].argmin()])):
                return self._lines[row]
            rows = rows[self._answer[rows] != _NO_ROOM]
        return None

    def room_was_taken(self) -> None:
        np.minimum(self._answer, _UNTRIED, out=self._answer)

    def room_was_made(self, nodes: list[int]) -> None:
        helped = np.logical_or.reduce(self._usable[:, nodes], axis=1)[self._kind]
        for name, amounts in zip(self._resources, self._size[1:], strict=True):
            helped &= amounts <= max(self._capacity.free(name)[nodes].tolist())
        np.maximum(self._answer, helped * _UNTRIED, out=self._answer)

    def wait(self, step_ms: int) -> None:
        """Gives the step to what each line waits for: the verdict of `diagnose`, without its cause."""
        has_enough = self._gpus <= (self._usable @ self._capacity.free(GPU))[self._kind]
        while (untried := has_enough & (self._answer == _UNTRIED)).any():
            self._place(int(untried.argmax()))
        fits = self._answer == _ROOM
        stranded = np.flatnonzero(has_enough & ~fits & (self._gpus > 0))
        self._behind_ms[fits] += step_ms
        self._stranded_ms[stranded] += step_ms
        self._strand(stranded[self._turn[stranded].argsort()], step_ms)

    def _strand(self, rows: Ints, step_ms: int) -> None:
        """A card is stranded once, by the first line to ask."""
        taken: Taken = {}
        fragments: dict[int, Fragments] = {}
        while len(rows):
            line, kind = self._lines[rows[0]], int(self._kind[rows[0]])
            if kind not in fragments:
                fragments[kind] = Fragments(self._capacity, self._usable[kind], GPU)
            asked = line.gpus * len(line.turns)
            cards = int(sum(fragments[kind].claim(asked, taken).values()))
            line.stranded_gpu_ms += cards * step_ms
            rows = rows[1:] if cards == asked else rows[self._kind[rows] != kind]

    def _fits(self, row: int) -> bool:
        if self._answer[row] == _UNTRIED and not self._lines[row].gang.fits(self._capacity):
            self._rule_out(row)
        return bool(self._answer[row] != _NO_ROOM)

    def _place(self, row: int) -> None:
        if seats := place(self._capacity, self._lines[row].gang):
            self._rule_in(row, seats)
        else:
            self._rule_out(row)

    def _rule_in(self, row: int, seats: Seats) -> None:
        """Whatever those seats have room for fits too."""
        free = (self._capacity.free(name) for name in self._resources)
        room = [min(each[node] // pods for node, pods in seats.items()) for each in free]
        is_smaller = (self._size <= np.array([[self._size[0, row], *room]]).T).all(axis=0)
        self._answer[is_smaller & (self._kind == self._kind[row])] = _ROOM

    def _rule_out(self, row: int) -> None:
        """Mostly it is for its GPUs alone, which rules out many more."""
        gang, size = self._lines[row].gang, self._size[:, row]
        if not gang.asking({GPU: gang.pod_set.needs.gpus}).fits(self._capacity):
            size = size * [True, *(name == GPU for name in self._resources)]
        is_larger = (self._size >= size[:, np.newaxis]).all(axis=0)
        self._answer[is_larger & (self._kind == self._kind[row])] = _NO_ROOM

    def _kind_of(self, gang: Gang) -> int:
        if (key := msgspec.msgpack.encode(gang.asking({}).changed(count=1))) not in self._kinds:
            self._kinds[key] = len(self._kinds)
            self._usable = np.vstack([self._usable, gang.usable(self._capacity.layout)])
        return self._kinds[key]

    def _clocks(self, line: Line) -> Waited:
        return Waited(int(self._stranded_ms[line.row]), int(self._behind_ms[line.row]))

    def _name_columns(self) -> None:
        used = self._table[:, : len(self._lines)]
        self._turn, self._kind, self._answer, self._stranded_ms, self._behind_ms, self._gpus = used[:6]
        self._size = used[6:]  # the pods, and then what each asks of each resource
