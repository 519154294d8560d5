"""Packs pods, each for its whole stay, onto as few nodes as it can. It knows only numbers.

Every state that it keeps is a real placement, so a search that runs out of steps errs towards more nodes.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from schemas.records.columns import Bools, Floats, Ints

NOWHERE = -1
_MOST_ENTRIES = 8_000_000  # of the timeline. Past that its slots are merged, which makes stays longer.
_PATIENCE = 60  # pods that may push others out, in one attempt
_ENTRIES_A_STEP = 20_000  # a step is about as much work as placing one short pod


class Nodes(NamedTuple):
    """In the order in which they are best kept."""

    room: Ints  # by node and resource
    since_ms: Ints
    may_go: Bools
    saving: Floats
    kinds: Sequence[Hashable]  # the same for nodes that no pod tells apart


class Pods(NamedTuple):
    asks: Ints  # by pod and resource
    cards: Floats
    start_ms: Ints
    end_ms: Ints
    home: Ints  # the node that it ran on, or NOWHERE if that has gone
    rule: Ints  # its row in `allowed`
    allowed: Bools  # by rule and node


class State(NamedTuple):
    at: Ints  # each pod's node; NOWHERE for one that is left out
    kept: Bools


class Packing:
    _spare: Ints  # of the kept nodes together, by resource and slot

    def __init__(self, nodes: Nodes, pods: Pods) -> None:
        self._nodes, self._pods, self.steps = nodes, pods, 0
        points_ms = _peaks_ms(pods.start_ms, pods.end_ms)
        merged = max(1, -(-len(points_ms) * nodes.room.size // _MOST_ENTRIES))
        self._is_rounded = merged > 1
        self._first = np.searchsorted(points_ms, pods.start_ms) // merged
        self._last = -(-np.searchsorted(points_ms, pods.end_ms) // merged)
        self._slots = max(1, -(-len(points_ms) // merged))
        self._is_there = (
            np.arange(self._slots) >= np.searchsorted(points_ms, nodes.since_ms)[:, None] // merged
        )
        self._scale = 1 / np.maximum(1, nodes.room.max(axis=0))
        self._is_pinned = (pods.allowed.sum(axis=1) == 1)[pods.rule]
        self._chance = np.random.RandomState(0)  # its stream is the same in every version
        self._journal: list[tuple[int, int]] = []
        self.load(State(np.full(len(pods.home), NOWHERE), ~nodes.may_go))

    def state(self) -> State:
        return State(self._at.copy(), self._kept.copy())

    def load(self, state: State) -> None:
        self._at, self._kept, room = state.at.copy(), state.kept.copy(), self._nodes.room
        rows = np.flatnonzero(self._at != NOWHERE)
        free = np.zeros((*room.shape, self._slots + 1), dtype=np.int64)
        for slots, sign in (self._first, -1), (self._last, 1):
            places = self._at[rows, None], np.arange(room.shape[1]), slots[rows, None]
            np.add.at(free, places, sign * self._pods.asks[rows])
        self._free = np.cumsum(free, axis=2, out=free)[:, :, :-1]  # by node, resource and slot
        for node, is_there in enumerate(self._is_there):
            self._free[node] += room[node, :, None] * is_there
        self._journal.clear()
        self._count_spare()

    def shrink(self, rows: Ints, steps: int, earlier: State | None = None) -> State | None:
        """The most nodes go, and then the dearest. None if these pods have no placement.

        `earlier` is a placement of them to improve on. By default that is where they ran.
        """
        self.steps, found = steps, []
        if (earlier is None or len(rows) <= steps) and self._fill(rows):
            found.append(self._without_empty_nodes(self._at))
        if earlier or (self._pods.home[rows] != NOWHERE).all():
            found.append(self._without_empty_nodes(earlier.at if earlier else self._at_home(rows)))
        if not found:
            return None
        self.load(max(reversed(found), key=lambda state: self.score(state.kept)))
        self._close_some()
        # With one more node of another kind, two may go, or a dearer one.
        kinds, saving = self._nodes.kinds, self._nodes.saving
        hopeless: set[Hashable] = set()
        while self.steps > 0:
            gone = [node for node in np.flatnonzero(~self._kept).tolist() if kinds[node] not in hopeless]
            if not gone:
                break
            node, before = min(gone, key=lambda each: saving[each]), self._kept.copy()
            self._journal.clear()
            self.keep(node)
            self._close_some(but=kinds[node])
            if self.score(self._kept) <= self.score(before):
                self._undo(0)
                self._kept = before
                self._count_spare()
                hopeless.add(kinds[node])
        return self.state()

    def is_fewest(self) -> bool:
        """By the pods that cannot move and the sums of resources, no placement lets more nodes go."""
        may_go = self._nodes.may_go.copy()
        may_go[self._at[self._is_pinned & (self._at != NOWHERE)]] = False
        one_more = int((~self._kept).sum()) + 1
        if one_more > may_go.sum():
            return not self._is_rounded
        # What that many nodes have at the least, at the times when all that may go were there.
        least = np.sort(self._nodes.room[may_go], axis=0)[:one_more].sum(axis=0)
        spare = self._free[:, :, self._is_there[may_go].all(axis=0)].sum(axis=0)
        return not self._is_rounded and bool((spare < least[:, None]).any())

    def keep(self, node: int) -> None:
        self._kept[node] = True
        self._spare += self._free[node]

    def exchange(self, out: Sequence[int], rows: Sequence[int]) -> bool:
        """Takes out some pods and finds room for others, or changes nothing."""
        self._journal.clear()
        if self.steps <= 0:
            return False
        self.steps -= len(out) + len(rows) + self._spare.size // _ENTRIES_A_STEP
        spare = self._spare.copy()
        for pods, sign in (out, 1), (rows, -1):
            for pod in pods:
                spare[:, self._first[pod] : self._last[pod]] += sign * self._pods.asks[pod, :, None]
        if (spare < np.minimum(0, self._spare)).any():
            return False
        for pod in out:
            self._move(pod, NOWHERE)
        if not self._settle(rows, _PATIENCE // 4):
            self._undo(0)
            return False
        self._spare = spare
        return True

    def _at_home(self, rows: Ints) -> Ints:
        at = np.full(len(self._at), NOWHERE)
        at[rows] = self._pods.home[rows]
        return at

    def _without_empty_nodes(self, at: Ints) -> State:
        kept = ~self._nodes.may_go
        kept[at[at != NOWHERE]] = True
        return State(at.copy(), kept)

    def score(self, kept: Bools) -> tuple[int, float]:
        return int((~kept).sum()), round(float(self._nodes.saving[~kept].sum()), 6)

    def _count_spare(self) -> None:
        self._spare = self._free.sum(axis=0, where=self._kept[:, None, None])

    def _fill(self, rows: Ints) -> bool:
        """From nothing, with a further node only for a pod that fits none so far."""
        pods, at = self._pods, np.full(len(self._at), NOWHERE)
        pinned, rows = rows[self._is_pinned[rows]], rows[~self._is_pinned[rows]]
        at[pinned] = pods.home[pinned]  # where they did fit
        rows = np.concatenate([pinned[at[pinned] == NOWHERE], rows])
        self.load(self._without_empty_nodes(at))
        for pod in self._hardest_first(rows):
            if (node := self._best_fit(pod)) == NOWHERE:
                others = np.flatnonzero(pods.allowed[pods.rule[pod]] & ~self._kept).tolist()
                if (node := self._first_fit(pod, others)) == NOWHERE:
                    return False
                self._kept[node] = True
            self._put(pod, node)
        return True

    def _hardest_first(self, rows: Ints) -> list[int]:
        pods = self._pods
        choices = pods.allowed[:, self._is_there[:, 0]].sum(axis=1)[pods.rule[rows]]
        size = pods.asks[rows] @ self._scale
        order: list[int] = rows[np.lexsort((-size, self._first[rows], -pods.cards[rows], choices))].tolist()
        return order

    def _close_some(self, but: Hashable = None) -> None:
        nodes, failures = self._nodes, Counter[Hashable]()
        last_first = np.flatnonzero(self._kept & nodes.may_go).tolist()[::-1]
        for node in sorted(last_first, key=lambda each: -nodes.saving[each]):
            if self.steps > 0 and failures[kind := nodes.kinds[node]] < 2 and kind != but:
                failures[kind] += self._close(node) is False

    def _close(self, node: int) -> bool | None:
        """None if it is plain that the node must stay."""
        self.steps -= 1 + (self._spare.size + len(self._at)) // _ENTRIES_A_STEP
        pods, rows, mark = self._pods, np.flatnonzero(self._at == node), len(self._journal)
        spare = self._spare - self._nodes.room[node, :, None] * self._is_there[node]
        self._kept[node] = False
        if (spare < 0).any() or not (pods.allowed[np.unique(pods.rule[rows])] & self._kept).any(axis=1).all():
            self._kept[node] = True
            return None
        if len(rows) <= self.steps:
            for pod in rows.tolist():
                self._move(pod, NOWHERE)
            if self._settle(rows.tolist(), _PATIENCE):
                self._spare = spare
                return True
        self._undo(mark)
        self._kept[node] = True
        return False

    def _settle(self, rows: Sequence[int], patience: int) -> bool:
        """A pod that fits nowhere pushes others out, and each time becomes harder to push out itself."""
        waiting, weights = self._hardest_first(np.array(rows, dtype=np.int64))[::-1], Counter[int]()
        while waiting and self.steps > 0:
            pod = waiting.pop()
            self.steps -= 1 + (self._last.item(pod) - self._first.item(pod)) * 8 // _ENTRIES_A_STEP
            if (node := self._best_fit(pod)) == NOWHERE:
                nodes = np.flatnonzero(self._pods.allowed[self._pods.rule[pod]] & self._kept)
                if not (patience and len(nodes)):
                    return False
                patience, weights[pod] = patience - 1, weights[pod] + 1
                node = self._least_short(pod, nodes)
                if (pushed := self._in_the_way(pod, node, weights)) is None:
                    waiting.append(pod)
                    continue
                for other in pushed:
                    self._move(other, NOWHERE)
                waiting += pushed
            self._move(pod, node)
        return not waiting

    def _best_fit(self, pod: int) -> int:
        pods = self._pods
        left = self._free[:, :, self._first[pod]] - pods.asks[pod]
        (nodes,) = (pods.allowed[pods.rule[pod]] & self._kept & (left.min(axis=1) >= 0)).nonzero()
        return self._first_fit(pod, nodes[(left[nodes] @ self._scale).argsort(kind="stable")].tolist())

    def _first_fit(self, pod: int, nodes: Sequence[int]) -> int:
        first, last, asks = self._first[pod], self._last[pod], self._pods.asks[pod, :, None]
        return next((node for node in nodes if (self._free[node, :, first:last] >= asks).all()), NOWHERE)

    def _least_short(self, pod: int, nodes: Ints) -> int:
        """With some chance in it, so that the search does not go in circles."""
        free = self._free[nodes, :, self._first[pod] : self._last[pod]]
        self.steps -= 2 + free.size // _ENTRIES_A_STEP
        short = np.maximum(0, self._pods.asks[pod, :, None] - free).mean(axis=2) @ self._scale
        return int(nodes[np.argmin(short * self._chance.exponential(size=len(nodes)))])

    def _in_the_way(self, pod: int, node: int, weights: Counter[int]) -> list[int] | None:
        first, last, asks = self._first[pod], self._last[pod], self._pods.asks
        self.steps -= 2 + len(self._at) // _ENTRIES_A_STEP
        others = np.flatnonzero(
            (self._at == node) & ~self._is_pinned & (self._first < last) & (self._last > first)
        )
        starts, ends = np.maximum(0, self._first[others] - first), self._last[others] - first
        costs = np.array([1 + weights[each] for each in others.tolist()]) + self._chance.random_sample(
            len(others)
        )
        left, pushed = self._free[node, :, first:last] - asks[pod, :, None], []
        while left.min() < 0:
            self.steps -= 1 + (left.size + len(others)) // _ENTRIES_A_STEP
            resource, slot = divmod(int(np.argmin(left * self._scale[:, None])), left.shape[1])
            gains = np.minimum(asks[others, resource], -left[resource, slot]) * (
                (starts <= slot) & (slot < ends)
            )
            if self.steps <= 0 or not gains.any():
                return None
            best = np.argmax(gains / costs)
            left[:, starts[best] : ends[best]] += asks[others[best], :, None]
            ends[best] = 0
            pushed.append(int(others[best]))
        return pushed

    def _move(self, pod: int, node: int) -> None:
        self._journal.append((pod, self._at.item(pod)))
        self._put(pod, node)

    def _undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            self._put(*self._journal.pop())

    def _put(self, pod: int, node: int) -> None:
        first, last, asks = self._first[pod], self._last[pod], self._pods.asks[pod, :, None]
        if (before := self._at[pod]) != NOWHERE:
            self._free[before, :, first:last] += asks
        if node != NOWHERE:
            self._free[node, :, first:last] -= asks
        self._at[pod] = node


def drains(nodes: Nodes, pods: Pods, rows: Ints, kept: Bools) -> bool:
    """Of pods that run together: whether those on nodes that go find room while the rest stay as they are."""
    free, stays = nodes.room * kept[:, None], kept[pods.home[rows]]
    np.subtract.at(free, pods.home[rows[stays]], pods.asks[rows[stays]])
    for pod in sorted(rows[~stays].tolist(), key=lambda each: -pods.cards[each]):
        (fits,) = (pods.allowed[pods.rule[pod]] & (free >= pods.asks[pod]).all(axis=1)).nonzero()
        if not len(fits):
            return False
        free[fits[0]] -= pods.asks[pod]
    return True


def _peaks_ms(start_ms: Ints, end_ms: Ints) -> Ints:
    """The last start before each end. Pods that ever run together do so at one of these instants."""
    starts_ms = np.unique(start_ms)
    return starts_ms[np.unique(np.searchsorted(starts_ms, end_ms) - 1)]
