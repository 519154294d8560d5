"""Expected fragmentation: how many free GPUs the next task will probably be unable to use.

The measure is that of Weng et al., "Beware of Fragmentation: Scheduling GPU-Sharing Workloads with
Fragmentation Gradient Descent", USENIX ATC '23. It looks at one node and one task at a time, and at CPU but
not memory. A task with no GPU counts every free GPU as lost, so even an empty cluster can score above zero:
it is a gauge, and is never billed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from math import fsum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.records.columns import Ints
from schemas.records.objects import BoundPod
from schemas.records.scheduling import MAX_AMOUNT, Needs, Selector, Toleration
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition
from streams.placement.capacity import CapacityCache
from streams.placement.layout import Layout

CARD_MILLI = 1000
_COVERED_PERCENT = 95


class Task(NamedTuple):
    cpu_milli: int
    card_milli: int  # of each card that it takes; 0 if it takes none
    cards: int
    models: tuple[str, ...] = ()  # any will do if there are none


class Spare(NamedTuple):
    """What is free on one node."""

    cpu_milli: int
    whole_cards: int
    shares_milli: tuple[int, ...] = ()  # of each card that is partly taken
    models: frozenset[str] = frozenset()  # the names by which a task may ask for its cards


Mix = Sequence[tuple[Task, float]]  # each class of task, with the chance that the next one is of it


def mix_of(tasks: Mapping[Task, int]) -> Mix:
    """From a count of tasks, the most common classes that together cover 95% of them."""
    kept, covered, total = [], 0, sum(tasks.values())
    for count, task in sorted(((count, task) for task, count in tasks.items()), reverse=True):
        if covered * 100 >= total * _COVERED_PERCENT:
            break
        kept.append((task, count))
        covered += count
    return [(task, count / covered) for task, count in kept]


def of_node(spare: Spare, mix: Mix) -> float:
    """In thousandths of a card."""
    return fsum(chance * _unusable_milli(spare, task) for task, chance in mix)


class ByCpu:
    """`of_node` for a node with these cards, at any free CPU. A large mix is then gone through only once."""

    def __init__(self, cards: Spare, mix: Mix) -> None:
        """The mix is in order of CPU, since a task fits from its own CPU on, or never."""
        self._cpu_milli = np.array([task.cpu_milli for task, _ in mix], dtype=np.int64)
        none, ample = (cards._replace(cpu_milli=cpu_milli) for cpu_milli in (-1, MAX_AMOUNT))
        gains = [p * (_unusable_milli(none, task) - _unusable_milli(ample, task)) for task, p in mix]
        self._milli = np.maximum(of_node(none, mix) - np.cumsum([0, *gains]), 0)

    def milli(self, cpu_milli: Ints | int) -> NDArray[np.float64]:
        milli: NDArray[np.float64] = self._milli[self._cpu_milli.searchsorted(cpu_milli, side="right")]
        return milli


def of_cluster(cluster: Cluster) -> float | None:
    """As a share of all GPUs, for the mix of pods that run on GPU nodes or wait. None if there is none.

    The scheduler hands out whole units, be they cards, MIG instances or time slices. So each unit is taken
    for a card, and then weighed by its share of one. GPUs on a node that takes no pods are not free.
    """
    alike = cluster.view(_Asks).of_gpu_nodes() + Counter(
        _ask(pod.needs) for pod in cluster.pending_pods.values()
    )
    cards = sum([host.cards for host in cluster.hosts.values()])
    if not cards or not alike:
        return None
    capacity = cluster.view(CapacityCache).capacity()
    layout = capacity.layout
    tasks, reaches = _tasks_of(layout, alike)
    mix = mix_of(tasks)
    reaches = {model: reaches[model] for task, _ in mix for model in task.models}

    pools: Counter[tuple[Spare, float]] = Counter()
    for resource, shares in layout.card_shares.items():
        own = {name: reach.usable for name, reach in reaches.items() if reach.resource == resource}
        free = (np.maximum(capacity.free(name), 0).tolist() for name in ("cpu", resource))
        for (share, cpu_milli, units, *flags), count in Counter(
            zip(shares, *free, *own.values(), strict=True)
        ).items():
            if share:
                pools[Spare(cpu_milli, units, models=frozenset(compress(own, flags))), share] += count
    milli = fsum(count * share * of_node(spare, mix) for (spare, share), count in pools.items())
    return milli / CARD_MILLI / cards


class _Reach(NamedTuple):
    """The GPUs that a pod may use, by its resource, selector, affinity and tolerations."""

    resource: str
    usable: bytes  # a flag for each node


_Ask = tuple[int, str | None, int, Selector, tuple[Selector, ...] | None, tuple[Toleration, ...]]


def _ask(pod: Needs) -> _Ask:
    return pod.requests.get("cpu", 0), pod.gpu_resource, pod.gpus, pod.selector, pod.affinity, pod.tolerations


class _Asks:
    """Counts what pods ask for. A node's are counted again only after a change there."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_node: dict[str, list[_Ask]] = {}
        self._total: Counter[_Ask] = Counter()

    def follow(self, transition: Transition) -> None:
        for thing in filter(None, transition[:2]):
            self._total.subtract(
                self._by_node.pop(thing.node if isinstance(thing, BoundPod) else thing.name, ())
            )

    def of_gpu_nodes(self) -> Counter[_Ask]:
        """Elsewhere in a cluster most pods want no GPU, and the measure would only show their share."""
        hosts, on_node = self._cluster.hosts, self._cluster.view(PodIndex).on_node
        for name in hosts.keys() - self._by_node.keys():
            pods = on_node.get(name, {}).values() if hosts[name].cards else ()
            self._by_node[name] = [_ask(pod.needs) for pod in pods if not pod.is_daemon]
            self._total.update(self._by_node[name])
        self._total = +self._total
        return self._total


def _tasks_of(layout: Layout, alike: Counter[_Ask]) -> tuple[Counter[Task], dict[str, _Reach]]:
    """Each distinct reach stands in for a model."""
    tasks: Counter[Task] = Counter()
    asks: Counter[tuple[int, int, _Reach]] = Counter()
    for (cpu_milli, resource, units, selector, affinity, tolerations), count in alike.items():
        if resource:
            usable = layout.usable(Needs({}, selector, affinity, tolerations))
            asks[cpu_milli, units, _Reach(resource, usable.tobytes())] += count
        else:
            tasks[Task(cpu_milli, 0, 0)] += count
    models = {reach: str(index) for index, reach in enumerate(sorted({reach for _, _, reach in asks}))}
    for (cpu_milli, units, reach), count in asks.items():
        tasks[Task(cpu_milli, CARD_MILLI, units, (models[reach],))] = count
    return tasks, {model: reach for reach, model in models.items()}


def _unusable_milli(spare: Spare, task: Task) -> int:
    too_small = [milli for milli in spare.shares_milli if milli < task.card_milli]
    fits = (
        task.card_milli > 0
        and (not task.models or not spare.models.isdisjoint(task.models))
        and spare.cpu_milli >= task.cpu_milli
        and spare.whole_cards + len(spare.shares_milli) - len(too_small) >= task.cards
    )
    return sum(too_small) if fits else spare.whole_cards * CARD_MILLI + sum(spare.shares_milli)
