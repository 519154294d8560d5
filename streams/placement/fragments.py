"""The free GPUs that a job could have by count, whether or not it can be placed on them."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schemas.scheduling import DRA_PREFIX, mig_slices
from streams.placement.capacity import Capacity
from streams.placement.layout import Ints, Mask

Taken = dict[tuple[int, str], Fraction]  # units, by node and resource


class _Piece(NamedTuple):
    node: int
    resource: str
    units: int
    worth: Fraction  # of one unit, in units of the resource that is asked for


class Fragments:
    def __init__(self, capacity: Capacity, usable: Mask, resource: str) -> None:
        self.resource = resource
        self._capacity = capacity
        self._usable = usable & capacity.layout.schedulable
        self.by_node: Ints = np.maximum(capacity.free(resource), 0) * self._usable
        self.count = int(self.by_node.sum())

    def count_with_other_profiles(self) -> int:
        return self.count + int(sum(piece.units * piece.worth for piece in self._other_profiles))

    def claim(self, units: int, taken: Taken) -> dict[int, Fraction]:
        """Marks up to `units` as taken, in node-name order. Returns them as cards by node."""
        cards: dict[int, Fraction] = defaultdict(Fraction)
        wanted = Fraction(units)
        for piece in self._pieces(with_other_profiles=self.count < units):
            if not wanted:
                break
            key = piece.node, piece.resource
            if (left := piece.units - taken.get(key, 0)) > 0:
                share = min(Fraction(left), wanted / piece.worth)
                taken[key] = taken.get(key, 0) + share
                wanted -= share * piece.worth
                cards[piece.node] += share * self._capacity.layout.hosts[piece.node].cards_in(
                    piece.resource, 1
                )
        return cards

    def _pieces(self, *, with_other_profiles: bool) -> Iterator[_Piece]:
        one = Fraction(1)
        for node in np.flatnonzero(self.by_node).tolist():
            yield _Piece(node, self.resource, int(self.by_node[node]), one)
        if with_other_profiles:
            yield from self._other_profiles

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
                if self._usable[node]
                and pool.slices
                and name != self.resource
                and name.startswith(DRA_PREFIX) == self.resource.startswith(DRA_PREFIX)
                and (units := int(self._capacity.free(name)[node])) > 0
            ]
            # Slices on several nodes never make a whole card.
            if asked_slices or sum(piece.units * piece.worth for piece in own) >= 1:
                pieces += own
        return pieces
