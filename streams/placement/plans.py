"""Finds the least disruptive set of idle pods whose release makes a job fit.

Within a domain this is a knapsack: take at most one row of the release table for each node, and
gain enough room. Domains are tried in the order of a lower bound on their disruption. The work is
limited by counting steps and not by a clock, so the plan is the same on every machine.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.records.columns import Bools, Ints
from schemas.records.objects import BoundPod
from streams.placement.capacity import Capacity
from streams.placement.gangs import Gang, Part, PlacementAttempt, place_all
from streams.placement.layout import Domains
from streams.placement.releases import Choices, Releases

MOST_STEPS = 20_000  # for one pod set on one flavor
_STEPS_PER_DOMAIN = 100
_MOST_TRIMS = 32


class Plan(NamedTuple):
    pods: list[BoundPod]
    attempt: PlacementAttempt | None  # the job's placement once they are gone; None if no release would do
    exact: bool


# Its disruption, and its rows of the release table. A named tuple is much slower to make.
_Pick = tuple[int, tuple[int, ...]]
_Table = dict[int, _Pick]  # by the room that is gained


def unblock(
    capacity: Capacity, parts: Sequence[Part], releases: Releases, tried: PlacementAttempt | None = None
) -> Plan:
    """A job of several parts is unblocked part by part, so its plan is valid but may not be the least.

    `tried` is the attempt to place the job as things are, if the caller has made it already.
    """
    released: set[str] = set()
    exact = len(parts) == 1
    for _ in range(2 * len(parts) + 1):
        attempt = tried if tried and not released else place_all(capacity, parts)
        if attempt.stuck is None:
            pods = [pod for group in released for pod in releases.groups[group]]
            return Plan(sorted(pods, key=lambda pod: pod.key), attempt, exact)
        open_rows = np.ones(len(releases.node), dtype=bool)
        if released:
            open_rows = np.array([released.isdisjoint(groups) for groups in releases.members], dtype=bool)
        searches = [Knapsack(attempt.left, gang, releases, open_rows) for gang in attempt.stuck]
        picks = [pick for search in searches if (pick := search.best())]
        if not picks:
            return Plan([], None, len(parts) == 1 or not releases.groups)
        exact = exact and all(search.exact for search in searches)
        _, rows = min(picks)
        groups = {group for row in rows for group in releases.members[row]}
        capacity = capacity.copy()
        for pod in (pod for group in groups for pod in releases.groups[group]):
            capacity.take(capacity.layout.index[pod.node], pod.needs.requests, -1)
        released |= groups
    return Plan([], None, False)


class Knapsack:
    def __init__(self, capacity: Capacity, gang: Gang, releases: Choices, open_rows: Bools) -> None:
        self._layout, self._gang, self._releases = capacity.layout, gang, releases
        self._count, self._depth = gang.pod_set.count, gang.required_depth
        self._slots = gang.slots(capacity)
        self._steps_left = MOST_STEPS
        usable = gang.usable(self._layout)
        self.exact = bool(releases.complete[usable].all())

        rows = np.flatnonzero(usable[releases.node] & open_rows)
        nodes, slots = releases.node[rows], np.full(len(rows), self._count)
        for resource, amount in gang.pod_set.needs.requests.items():
            freed = releases.freed[resource][rows] if resource in releases.freed else 0
            np.minimum(slots, (capacity.free(resource)[nodes] + freed) // amount, out=slots)
        gains = slots - self._slots[nodes]
        useful = (gains > 0).nonzero()[0]
        self._rows, self._nodes, self._gains = rows[useful], nodes[useful], gains[useful]

    def best(self) -> _Pick | None:
        if self._count == 1 or self._depth == len(self._gang.levels):  # one node must hold it all
            rows = self._rows[self._slots[self._nodes] + self._gains >= self._count]
            return self._pick(rows[:1]) if len(rows) else None
        if self._slots.sum() + self._gains.sum() < self._count:  # as on many a flavor with few nodes
            return None

        # Of the rows that gain the same on a node, the first is the least disruptive.
        firsts = np.sort(np.unique(self._nodes * (self._count + 1) + self._gains, return_index=True)[1])
        self._rows, self._nodes, self._gains = self._rows[firsts], self._nodes[firsts], self._gains[firsts]
        domains = self._gang.domains(self._layout, self._depth)
        domain_of = domains.of_node[self._nodes]
        possible = np.flatnonzero(self._room_with(np.arange(len(self._rows))) >= self._count)
        if not len(possible):
            return None
        bounds, rooms = self._lower_bounds(domains), self._gang.rooms(self._layout, self._slots)

        best = None
        for domain in possible[np.argsort(bounds[possible], kind="stable")].tolist():
            if best and bounds[domain] >= best[0]:
                break
            if best and self._steps_left <= 0:
                self.exact = False
                break
            entries = np.flatnonzero(domain_of == domain)
            pick = self._solve(entries, domain, rooms, best) or self._approximate(entries, domain)
            best = min(best or pick, pick)
        return best

    def _lower_bounds(self, domains: Domains) -> NDArray[np.float64]:
        """By domain, the disruption if each node gave any part of its room, at its lowest rate."""
        nodes, of_entry = np.unique(self._nodes, return_inverse=True)
        rates, gains = np.full(len(nodes), np.inf), np.zeros(len(nodes), dtype=np.int64)
        np.minimum.at(rates, of_entry, self._releases.weight[self._rows] / self._gains)
        np.maximum.at(gains, of_entry, self._gains)
        order = np.lexsort((rates, domains.of_node[nodes]))
        homes, rates, gains = domains.of_node[nodes[order]], rates[order], gains[order]
        before = np.cumsum(gains) - gains
        before -= before[np.searchsorted(homes, homes)]  # counted from each domain's first node
        missing = np.maximum(1, self._count - domains.total(self._slots))
        used = np.clip(missing[homes] - before, 0, gains)
        return np.bincount(homes, rates * used, len(domains.first_node)).astype(np.float64)

    def _solve(self, entries: Ints, domain: int, rooms: list[Ints], best: _Pick | None) -> _Pick | None:
        """The domain's best pick, or `best` if it has none as good. None if too few steps are left."""
        most = best[0] if best else inf
        sizes, missing = self._gang.slice_sizes(), self._count - int(rooms[self._depth][domain])
        enough = missing + sum(sizes.values())  # more than this is never of use
        tables: dict[int, _Table] = defaultdict(lambda: {0: (0, ())})
        offers: Counter[int] = Counter()
        most_gained: dict[int, int] = {}
        for row, node, gain in zip(
            *(a[entries].tolist() for a in (self._rows, self._nodes, self._gains)), strict=True
        ):
            if self._releases.disruption[row] > most:  # and so are all the rest
                break
            gain = min(gain, enough)
            # A node's earlier rows are less disruptive, so a row must gain more than they do.
            if gain <= most_gained.get(node, 0):
                continue
            most_gained[node] = gain
            # Without slices nodes are interchangeable, and a plan has at most `missing - gain` others.
            if sizes or offers[gain] <= missing - gain:
                offers[gain] += 1
                tables[node][gain] = self._releases.disruption[row], (row,)
        self._steps_left -= _STEPS_PER_DOMAIN + sum(map(len, tables.values())) * min(
            enough, int(self._gains[entries].sum())
        )
        if self._steps_left < 0:
            return None

        if not tables:
            return best

        inner = len(self._gang.levels)
        for depth in sorted(
            {inner, *(each for each in sizes if each > self._depth), self._depth}, reverse=True
        ):
            narrow, wide = (self._gang.domains(self._layout, each) for each in (inner, depth))
            merged: dict[int, _Table] = {}
            parents = wide.of_node[narrow.first_node[list(tables)]].tolist()
            for parent, table in zip(parents, tables.values(), strict=True):
                merged[parent] = _combine(merged[parent], table, enough, most) if parent in merged else table
            if depth in sizes:
                before = self._slots if depth == inner else wide.total(rooms[inner], narrow.first_node)
                merged = {d: _in_slices(table, int(before[d]), sizes[depth]) for d, table in merged.items()}
            tables, inner = merged, depth
        return min((pick for gain, pick in tables[domain].items() if gain >= missing), default=best)

    def _approximate(self, entries: Ints, domain: int) -> _Pick:
        """Takes rows by disruption for each slot gained, until the job fits. Then gives back what it can."""
        self.exact = False

        def suffice(some: Ints) -> bool:
            return bool(self._room_with(some)[domain] >= self._count)

        rates = self._releases.weight[self._rows[entries]] / self._gains[entries]
        entries = entries[np.argsort(rates, kind="stable")]
        taken = entries[: bisect_left(range(len(entries) + 1), True, key=lambda n: suffice(entries[:n]))]
        taken = taken[np.argsort(-self._gains[taken], kind="stable")]
        taken = taken[np.unique(self._nodes[taken], return_index=True)[1]]
        for entry in taken[np.argsort(self._gains[taken], kind="stable")[:_MOST_TRIMS]]:
            if suffice(rest := taken[taken != entry]):
                taken = rest
            elif not self._gang.pod_set.slices:
                break
        return self._pick(self._rows[taken])

    def _room_with(self, entries: Ints) -> Ints:
        gains = self._layout.zeros()
        np.maximum.at(gains, self._nodes[entries], self._gains[entries])
        return self._gang.required_room(self._layout, self._slots + gains)

    def _pick(self, rows: Ints) -> _Pick:
        return sum(self._releases.disruption[row] for row in rows), tuple(rows.tolist())


def _combine(first: _Table, second: _Table, enough: int, most: float) -> _Table:
    """Leaves out a pick that disrupts more than `most`, or no less than one that gains more."""
    table: _Table = {}
    for more, (added, other_rows) in second.items():
        for gain, (disruption, rows) in first.items():
            if disruption + added > most:
                continue
            total = gain + more if gain + more < enough else enough
            if total not in table or disruption + added < table[total][0]:
                table[total] = disruption + added, rows + other_rows
    to_beat = inf
    for total in sorted(table, reverse=True):
        if table[total][0] < to_beat:
            to_beat = table[total][0]
        else:
            del table[total]
    return table


def _in_slices(table: _Table, before: int, size: int) -> _Table:
    """Counts only the gains that complete a slice."""
    sliced: _Table = {}
    for gain, pick in table.items():
        whole = (before % size + gain) // size * size
        sliced[whole] = min(sliced.get(whole, pick), pick)
    return sliced
