"""Where a rehearsal puts a job that has a choice. A policy scores the nodes, and the lowest score wins."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from schemas.records.scheduling import GPU
from streams.placement.capacity import Capacity
from streams.placement.fragmentation import CARD_MILLI, ByCpu, Mix, Spare
from streams.placement.gangs import Gang

Policy = Literal["pack", "spread", "least-fragmentation"]

MODEL = f"{GPU}.product"


class Gauge:
    """The expected fragmentation of each node. Nodes with the same free cards are worked out together."""

    def __init__(self, capacity: Capacity, mix: Mix) -> None:
        self._capacity = capacity
        models = [host.labels.get(MODEL, "") for host in capacity.layout.hosts]
        self._models, self._model = np.unique(models, return_inverse=True)
        self._mix = sorted(mix)
        self._by_cpu = cache(self._work_out)
        self._milli = np.zeros(len(models))
        for node in range(len(models)):
            self.update(node)

    def update(self, node: int) -> None:
        cpu_milli, cards = (int(self._capacity.free(resource)[node]) for resource in ("cpu", GPU))
        self._milli[node] = self._by_cpu(cards, int(self._model[node])).milli(cpu_milli)

    def cards(self) -> float:
        return float(self._milli.sum()) / CARD_MILLI

    def growth_milli(self, gang: Gang) -> NDArray[np.float64]:
        """By node, what one more of the gang's pods would add. It is 0 where there is no room for one."""
        needs, roomy = gang.pod_set.needs, np.flatnonzero(gang.slots(self._capacity))
        cpu_milli = self._capacity.free("cpu") - needs.requests.get("cpu", 0)
        states = (self._capacity.free(GPU)[roomy] - needs.gpus) * len(self._models) + self._model[roomy]
        after = self._milli.copy()
        for state in np.unique(states).tolist():
            nodes = roomy[states == state]
            after[nodes] = self._by_cpu(*divmod(state, len(self._models))).milli(cpu_milli[nodes])
        return after - self._milli

    def _work_out(self, cards: int, model: int) -> ByCpu:
        return ByCpu(Spare(0, cards, models=frozenset([str(self._models[model])])), self._mix)


def preference(policy: Policy, gang: Gang, capacity: Capacity, gauge: Gauge) -> NDArray[np.float64] | None:
    """None leaves it to the engine, which takes the tightest fit."""
    if policy == "pack":
        return None
    cpu = capacity.free("cpu")
    emptiness: NDArray[np.float64] = capacity.free(GPU) + cpu / (cpu.max() + 1)  # GPUs first, and then CPU
    if policy == "spread":
        return -emptiness
    # Among equals the fullest node is taken, which keeps empty ones for the jobs that the mix leaves out.
    scores: NDArray[np.float64] = np.rint(gauge.growth_milli(gang)) + emptiness / (emptiness.max() + 1)
    return scores
