"""What does not change as pods come and go: which nodes a pod may use, and how nodes form domains.

Nodes are numbered in name order, and anything known of each node is an array in that order.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from schemas.records.columns import Bools, Ints
from schemas.records.objects import NodeInfo
from schemas.records.scheduling import (
    HOSTNAME,
    NODE_NAME,
    Needs,
    Requirement,
    Selector,
    is_gpu,
    selector_of,
    tolerated,
)

Path = tuple[str, ...]  # node labels, widest first
T = TypeVar("T", bound=Hashable)
_MOST_SLOTS = 2**31  # no pod set is larger, and sums of this stay exact


class Domains(NamedTuple):
    """The nodes, grouped by the whole path: rack 1 of block 1 is not rack 1 of block 2."""

    path: Path
    of_node: Ints
    first_node: Ints  # of each domain
    in_order: Ints  # the nodes, domain by domain
    starts: Ints  # of each domain, among those

    def total(self, amounts: Ints, at_nodes: Ints | None = None) -> Ints:
        """Sums by domain. There is an amount for each node, or for each of `at_nodes`."""
        if at_nodes is None:
            return np.add.reduceat(amounts[self.in_order], self.starts, dtype=np.int64)
        return np.bincount(self.of_node[at_nodes], amounts, len(self.first_node)).astype(np.int64)


class Layout:
    def __init__(self, hosts: Iterable[NodeInfo]) -> None:
        self.hosts = sorted(hosts, key=lambda host: host.name)
        self.index = {host.name: node for node, host in enumerate(self.hosts)}
        self.schedulable: Bools = np.array([host.schedulable for host in self.hosts], dtype=bool)
        self.most_slots = self.zeros() + _MOST_SLOTS
        self._taints = _coded([host.taints for host in self.hosts])
        self._labels: dict[str, tuple[list[str | None], Ints]] = {}
        self._usable: dict[Hashable, Bools] = {}
        self._domains: dict[Path, Domains] = {}
        self._cards: dict[Hashable, Fraction] = {}

    @cached_property
    def mig_nodes(self) -> list[int]:
        return [node for node, host in enumerate(self.hosts) if any(p.slices for p in host.pools.values())]

    @cached_property
    def card_shares(self) -> dict[str, list[float]]:
        """By GPU resource, how much of a card a unit is on each node. 0 where it is not on offer."""
        shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(self.hosts))
        for node, host in enumerate(self.hosts):
            for resource in filter(is_gpu, host.allocatable) if host.schedulable else ():
                shares[resource][node] = float(self.cards_in(node, resource, 1))
        return dict(shares)

    @property
    def answers_kept(self) -> int:
        return len(self._usable) + len(self._labels) + len(self._domains)

    def zeros(self) -> Ints:
        return np.zeros(len(self.hosts), dtype=np.int64)

    def cards_in(self, node: int, resource: str, units: int | Fraction) -> Fraction:
        """As the host says. Fractions are slow, and few nodes differ, so the answers are kept."""
        host = self.hosts[node]
        if (key := (resource, units, host.pools.get(resource), host.card_slices)) not in self._cards:
            self._cards[key] = units * host.cards_in(resource, 1)
        return self._cards[key]

    def millicards(self, node: int, requests: Mapping[str, int]) -> int:
        cards = [self.cards_in(node, name, units) for name, units in requests.items() if is_gpu(name)]
        return sum([1000 * each.numerator // each.denominator for each in cards])

    def usable(self, needs: Needs) -> Bools:
        """By selector, affinity and taints. The array is shared, so it must not be changed."""
        key = needs.selector, needs.affinity, needs.tolerations, bool(needs.gpus), needs.layer
        if key not in self._usable:
            taint_sets, codes = self._taints
            mask = np.array([tolerated(taints, needs.tolerations) for taints in taint_sets], dtype=bool)[
                codes
            ]
            if needs.affinity is not None:
                mask &= np.logical_or.reduce([self.zeros() > 0, *map(self.selected, needs.affinity)])
            # Neither a fit nor a stranding may be claimed where a sharing layer decides.
            if needs.gpus or needs.layer:
                mask &= np.array([not (host.layer or needs.layer) for host in self.hosts], dtype=bool)
            self._usable[key] = mask & self.selected(needs.selector)
        return self._usable[key]

    def selected(self, selector: Selector) -> Bools:
        mask = np.ones(len(self.hosts), dtype=bool)
        for requirement in selector:
            mask &= self._meeting(requirement)
        return mask

    def with_labels(self, labels: dict[str, str]) -> list[int]:
        if labels.keys() == {HOSTNAME}:  # as most of Kueue's assignments are, and there are many
            return self._by_hostname.get(labels[HOSTNAME], [])
        return [int(node) for node in np.flatnonzero(self.selected(selector_of(labels)))]

    def domains(self, path: Path) -> Domains:
        """The empty path is the whole cluster, and one that ends in the host name is single nodes.

        Other domains are numbered in the order of their labels' values.
        """
        if path not in self._domains:
            if not path:
                keys = self.zeros()
            elif path[-1] == HOSTNAME:
                keys = np.arange(len(self.hosts))
            else:
                values, codes = self._label(path[-1])
                ranks = np.array([value or "" for value in values], dtype=object).argsort().argsort()
                keys = self.domains(path[:-1]).of_node * len(values) + ranks[codes]
            _, first_node, of_node = np.unique(keys, return_index=True, return_inverse=True)
            in_order = np.argsort(of_node, kind="stable")
            starts = np.searchsorted(of_node[in_order], np.arange(len(first_node)))
            self._domains[path] = Domains(path, of_node, first_node, in_order, starts)
        return self._domains[path]

    def labels_of(self, node: int, path: Path) -> dict[str, str]:
        host = self.hosts[node]
        labels = {HOSTNAME: host.name} | host.labels
        return {level: labels[level] for level in path if level in labels}

    @cached_property
    def _by_hostname(self) -> dict[str, list[int]]:
        return {host.labels.get(HOSTNAME, host.name): [node] for node, host in enumerate(self.hosts)}

    def _meeting(self, requirement: Requirement) -> Bools:
        values, codes = self._label(requirement.key)
        return np.array([requirement.accepts(value) for value in values], dtype=bool)[codes]

    def _label(self, key: str) -> tuple[list[str | None], Ints]:
        if key not in self._labels:
            self._labels[key] = _coded(
                [h.name if key == NODE_NAME else h.labels.get(key) for h in self.hosts]
            )
        return self._labels[key]


def _coded(values: list[T]) -> tuple[list[T], Ints]:
    """The distinct values, and each node's index among them. A rule is then asked once for each value."""
    codes: dict[T, int] = {}
    of_node = np.array([codes.setdefault(value, len(codes)) for value in values], dtype=np.int64)
    return list(codes), of_node
