"""The free GPUs that a job could have by count, whether or not it can be placed on them."""

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schemas.records.columns import Bools, Ints
from schemas.records.scheduling import DRA_PREFIX, mig_slices
from streams.placement.capacity import Capacity

_Units = int | Fraction  # whole numbers stay ints, which are many times faster
Taken = dict[tuple[int, str], _Units]  # by node and resource


class _Piece(NamedTuple):
    node: int
    resource: str
    units: int
    worth: Fraction  # of one unit, in units of the resource that is asked for


class Fragments:
    def __init__(self, capacity: Capacity, usable: Bools, resource: str) -> None:
        self.resource = resource
        self._capacity = capacity
        self.usable = usable & capacity.layout.schedulable
        self.by_node: Ints = np.maximum(capacity.free(resource), 0) * self.usable
        self.count = int(self.by_node.sum())

    def count_with_other_profiles(self) -> int:
        return self.count + int(sum(piece.units * piece.worth for piece in self._other_profiles))

    def claim(self, units: int, taken: Taken) -> dict[int, Fraction]:
        """Marks up to `units` as taken, in node-name order. Returns them as cards by node."""
        cards: dict[int, Fraction] = {}

        def take(node: int, resource: str, share: _Units) -> None:
            taken[node, resource] = taken.get((node, resource), 0) + share
            more = self._capacity.layout.cards_in(node, resource, share)
            cards[node] = cards[node] + more if node in cards else more

        wanted: _Units = units
        for node, free in self._free:
            if not wanted:
                break
            if (left := free - taken.get((node, self.resource), 0)) > 0:
                take(node, self.resource, share := min(left, wanted))
                wanted -= share
        for node, resource, free, worth in self._other_profiles if self.count < units else ():
            if (share := min(free - taken.get((node, resource), 0), wanted / worth)) > 0:
                take(node, resource, share)
                wanted -= share * worth
        return cards

    @cached_property
    def _free(self) -> list[tuple[int, int]]:
        """The nodes that have any, each with how many."""
        nodes = np.flatnonzero(self.by_node)
        return list(zip(nodes.tolist(), self.by_node[nodes].tolist(), strict=True))

    @cached_property
    def _other_profiles(self) -> list[_Piece]:
        """Free MIG instances that another layout would turn into what is asked for."""
        layout, asked_slices, pieces = self._capacity.layout, mig_slices(self.resource), []
        for node in layout.mig_nodes:
            host = layout.hosts[node]
            own = [
                _Piece(
                    node,
                    name,
                    units,
                    Fraction(pool.slices, pool.replicas * (asked_slices or host.card_slices)),
                )
                for name, pool in sorted(host.pools.items())
                if self.usable[node]
                and pool.slices
                and name != self.resource
                and name.startswith(DRA_PREFIX) == self.resource.startswith(DRA_PREFIX)
                and (units := int(self._capacity.free(name)[node])) > 0
            ]
            # Slices on several nodes never make a whole card.
            if asked_slices or sum(piece.units * piece.worth for piece in own) >= 1:
                pieces += own
        return pieces
