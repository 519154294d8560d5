"""Every way worth trying of releasing idle pods on one node, as one table for the whole cluster.

The table does not depend on the waiting job, so it is built once and each job only filters it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from schemas.objects import Resident
from schemas.scheduling import is_gpu
from streams.placement.layout import Ints, Layout, Mask

MOST_CHOICES_PER_NODE = 256  # every subset of eight unlike pods

# Disruption is one number, whose fields count for more from right to left:
# pods marked do-not-disrupt, pods, thousandths of a card, and the rank of each pod's priority.
_PROTECTED, _POD, _MILLICARD, _HIGHEST_RANK = 2**50, 2**36, 2**16, 255

Group = tuple[Resident, ...]  # pods that go together or not at all


class _Choice(NamedTuple):
    disruption: int
    groups: tuple[int, ...]
    freed: tuple[int, ...]  # by resource

    def with_also(self, other: "_Choice") -> "_Choice":
        freed = tuple(map(add, self.freed, other.freed))
        return _Choice(self.disruption + other.disruption, self.groups + other.groups, freed)


class Releases:
    """Each row is a choice of groups on one node. The least disruptive rows come first."""

    def __init__(self, layout: Layout, groups: Sequence[Group], now_ms: int) -> None:
        self.groups = groups
        self.complete: Mask = np.ones(len(layout.hosts), dtype=bool)  # nodes whose every choice is here
        pods = [pod for group in groups for pod in group]
        resources = sorted({resource for pod in pods for resource in pod.needs.requests})
        ranks = {priority: rank for rank, priority in enumerate(sorted({pod.priority for pod in pods}))}
        gpus = list(filter(is_gpu, resources))

        def disruption(pod: Resident) -> int:
            node, requests = layout.index[pod.node], pod.needs.requests
            cards = (layout.cards_in(node, gpu, requests[gpu]) for gpu in gpus if gpu in requests)
            millicards = sum(1000 * each.numerator // each.denominator for each in cards)
            protected = now_ms < pod.do_not_disrupt_until_ms
            rank = min(ranks[pod.priority], _HIGHEST_RANK)
            return protected * _PROTECTED + _POD + millicards * _MILLICARD + rank

        singles: dict[int, list[_Choice]] = defaultdict(list)
        for number, group in enumerate(groups):
            whole, names = sum(map(disruption, group)), sorted({pod.node for pod in group})
            for name in names:
                here = [pod.needs.requests for pod in group if pod.node == name]
                amounts = [[requests.get(resource, 0) for resource in resources] for requests in here]
                freed = tuple(map(sum, zip(*amounts, strict=True)))
                singles[layout.index[name]].append(_Choice(whole, (number,), freed))
                # Such a group is counted in full on each of its nodes, which may hide a better plan.
                if len(names) > 1:
                    self.complete[layout.index[name]] = False

        rows = sorted((*choice, node) for node, own in singles.items() for choice in self._choices(node, own))
        self.disruption: list[int] = [row[0] for row in rows]
        self.members: list[tuple[int, ...]] = [row[1] for row in rows]
        self.node: Ints = np.array([row[3] for row in rows], dtype=np.int64)
        freed_table = np.array([row[2] for row in rows], dtype=np.int64).reshape(len(rows), len(resources))
        self.freed: dict[str, Ints] = dict(zip(resources, np.ascontiguousarray(freed_table.T), strict=True))
        self.weight = np.array(self.disruption, dtype=float)

    def _choices(self, node: int, singles: list[_Choice]) -> Iterator[_Choice]:
        # Of pods that free the same, only the least disruptive one, two, three... are worth releasing.
        alike: dict[tuple[int, ...], list[_Choice]] = defaultdict(list)
        singles = sorted(singles)
        for single in singles:
            alike[single.freed].append(single)
        if prod(len(each) + 1 for each in alike.values()) <= MOST_CHOICES_PER_NODE or len(alike) == 1:
            choices: list[_Choice] = []
            for each in alike.values():
                runs = list(accumulate(each, _Choice.with_also))
                choices += [choice.with_also(run) for choice in choices for run in runs] + runs
            yield from choices
            return
        self.complete[node] = False
        yield from singles
        for resource in range(len(singles[0].freed)):
            richest_first = sorted(singles, key=lambda single: -single.freed[resource])
            yield from accumulate(richest_first, _Choice.with_also)
