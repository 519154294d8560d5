"""A simulated fleet's history, as dcgm-exporter and kube-state-metrics would have left it in Prometheus.

Nodes have eight cards. Pods of 1 to 8 cards come and go every few hours: training jobs, bursty servers,
notebooks, forgotten pods and hung jobs. Now and then an exporter is down, or repeats an old reading.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tests.support.prometheus import STALE
from tests.support.remote_write import SCRAPE_MS, Series

CARDS = 8
_SHARES = [(8,), (4, 4), (4, 2, 1, 1), (2, 2, 1, 1, 1, 1), (1,) * 8]
_KINDS = {"train": 0.45, "serve": 0.2, "notebook": 0.22, "forgotten": 0.1, "hung": 0.03}
_TEAMS = "vision", "speech", "search", "ads", "research", "platform"
_STATE_TARGET = {"job": "kube-state-metrics", "instance": "10.0.0.9:8080"}

Floats = NDArray[np.float64]


class Shape(NamedTuple):
    job_scrapes: int = 0  # if all pods last as long, and follow closely on one another
    replicas: int = 1  # of a time-sliced card
    instances: int = 1  # of a card under MIG
    node_scrapes: int = 0  # the mean, if nodes are taken away and replaced


SHAPES = {
    "usual": Shape(),
    "short-jobs": Shape(job_scrapes=4),
    "time-sliced": Shape(replicas=4),
    "mig": Shape(instances=7),
    "spot": Shape(node_scrapes=240),
}


class _Pod(NamedTuple):
    name: str
    kind: str
    team: str
    units: range
    start: int  # in scrapes
    end: int


class SimulatedNode:
    def __init__(self, number: int, start_ms: int, life: range, shape: Shape) -> None:
        """`life` is in scrapes from `start_ms`."""
        self._life, self._shape = life, shape
        self._units = CARDS * shape.replicas * shape.instances
        self._name, self._number, self._start_ms = f"gpu-{number:04}", number, start_ms
        self._chance = chance = np.random.default_rng(number)
        self._phase_ms = int(chance.integers(SCRAPE_MS))
        self._energy_mj = np.full(CARDS * shape.instances, 1e9)
        self._pods: list[_Pod] = []
        first = 0
        for units in _SHARES[number % len(_SHARES)] if self._units == CARDS else (1,) * self._units:
            at = life.start + (int(chance.integers(shape.job_scrapes)) if shape.job_scrapes else 0)
            while at < life.stop:
                kind = str(chance.choice(list(_KINDS), p=list(_KINDS.values())))
                # The median is three hours.
                end = at + (shape.job_scrapes or 10 + int(chance.lognormal(np.log(360), 1.2)))
                name, team = f"{kind}-{number}-{len(self._pods)}", str(chance.choice(_TEAMS))
                self._pods.append(_Pod(name, kind, team, range(first, first + units), at, end))
                at = end + 1 + int(chance.exponential(1 if shape.job_scrapes else 100))
            first += units

    def series(self, start: int, end: int) -> Iterator[Series]:
        """From one scrape up to another. Calls must follow on from one another."""
        start, is_last, end = max(start, self._life.start), self._life.stop < end, min(end, self._life.stop)
        for each in (*self._state(start, end), *self._samples(start, end)) if start < end else ():
            yield each._replace(values=_ended(each.values, is_last and not np.isnan(each.values[-1])))

    def _samples(self, start: int, end: int) -> Iterator[Series]:
        shape = self._shape
        trouble = self._chance.integers(start, end) + np.array([0, self._chance.integers(4, 40)])
        is_down, is_frozen = self._chance.random(2) < (end - start) / 20_000  # each about once a week
        present = [pod for pod in self._pods if pod.start < end and start < pod.end]
        for device in range(CARDS * shape.instances):
            pods = [pod for pod in present if any(unit // shape.replicas == device for unit in pod.units)]
            holders, load, hung = np.full(end - start, -1), np.zeros(end - start), np.zeros(end - start, bool)
            for index, pod in enumerate(pods):
                own = slice(max(pod.start - start, 0), pod.end - start)
                age = np.arange(start, end)[own] - pod.start
                holders[own], load[own] = index, np.maximum(load[own], self._load(pod, age))
                hung[own] = (pod.kind == "hung") & (age > 120)
            fields = self._fields(device, load, hung, holders >= 0)
            if shape.instances > 1:
                fields = {name: values for name, values in fields.items() if not name.endswith("_UTIL")}
            troubled = slice(*(trouble - start))
            for values in fields.values() if is_frozen else ():
                values[troubled] = values[troubled][0]
            if is_down:
                holders[troubled] = -2
            cuts = [0, *(np.flatnonzero(np.diff(holders)) + 1).tolist(), end - start]
            for low, high in pairwise(cuts):
                if holders[low] != -2:
                    labels = self._device_labels(device, pods[holders[low]] if holders[low] >= 0 else None)
                    first_ms = self._start_ms + (start + low) * SCRAPE_MS + self._phase_ms
                    for name, values in fields.items():
                        stored = _ended(values[low:high], high < end - start)
                        yield Series({"__name__": f"DCGM_FI_{name}"} | labels, first_ms, stored)

    def _load(self, pod: _Pod, age: NDArray[np.int64]) -> Floats:
        chance, size = self._chance, len(age)
        # The cards of one pod work and rest together.
        spells = np.random.default_rng([self._number, pod.start, pod.units[0]]).random(age[-1] // 40 + 1)
        spell = spells[age // 40]
        if pod.kind in ("train", "hung"):  # it loads its data, and pauses for checkpoints
            is_training = age > 0 if self._shape.job_scrapes else (age > 6) & (age % 120 > 2)
            load = chance.normal(0.85, 0.08, size) * is_training
        elif pod.kind == "serve":
            load = chance.uniform(0.05, 0.7, size) * (chance.random(size) < spell)
        else:
            load = chance.uniform(0, 0.6, size) * (spell < (0.25 if pod.kind == "notebook" else 0))
        return np.clip(load, 0, 1)

    def _fields(
        self, device: int, load: Floats, hung: NDArray[np.bool_], held: NDArray[np.bool_]
    ) -> dict[str, Floats]:
        def noise(spread: float) -> Floats:
            return self._chance.uniform(1 - spread, 1, len(load))

        work, load = load * ~hung, np.where(hung, 1.0, load)
        watts = ((75 + 600 * work + 40 * hung) * noise(0.05)).round(3)
        energy_mj = self._energy_mj[device] + np.cumsum((watts * SCRAPE_MS).round())
        self._energy_mj[device] = energy_mj[-1]
        return {
            "DEV_GPU_UTIL": (100 * load).round(),
            "DEV_ENC_UTIL": np.zeros(len(load)),
            "DEV_DEC_UTIL": np.zeros(len(load)),
            "DEV_FB_USED": (held * 30_000 + 20_000 * work).round(-2),
            "DEV_POWER_USAGE": watts,
            "DEV_TOTAL_ENERGY_CONSUMPTION": energy_mj,
            "PROF_GR_ENGINE_ACTIVE": (load * noise(0.1)).round(6),
            "PROF_PIPE_TENSOR_ACTIVE": (0.5 * work * noise(0.3)).round(6),
            "PROF_DRAM_ACTIVE": (0.4 * work * noise(0.3)).round(6),
        }

    def _device_labels(self, device: int, pod: _Pod | None) -> dict[str, str]:
        card, instance = divmod(device, self._shape.instances)
        of_mig = {"GPU_I_ID": str(instance), "GPU_I_PROFILE": "1g.10gb"} if self._shape.instances > 1 else {}
        return {
            **of_mig,
            "UUID": f"GPU-{self._number:08x}-0000-4000-8000-{card:012x}",
            "gpu": str(card),
            "device": f"nvidia{card}",
            "modelName": "NVIDIA H100 80GB HBM3",
            "Hostname": self._name,
            "job": "dcgm-exporter",
            "instance": f"10.1.{self._number // 250}.{self._number % 250}:9400",
        } | ({"namespace": pod.team, "pod": pod.name, "container": "main"} if pod else {})

    def _state(self, start: int, end: int) -> Iterator[Series]:
        def constant(name: str, labels: dict[str, str], value: float, low: int, high: int) -> Series:
            low = max(low, start)
            values = _ended(np.full(min(high, end) - low, float(value)), high < end)
            first_ms = self._start_ms + low * SCRAPE_MS + 7000
            return Series({"__name__": f"kube_{name}"} | labels | _STATE_TARGET, first_ms, values)

        gpu = "nvidia_com_mig_1g_10gb" if self._shape.instances > 1 else "nvidia_com_gpu"
        amounts = {gpu: self._units, "cpu": 192, "memory": 2**41, "pods": 110}
        of_node: list[tuple[str, dict[str, str], float]] = [
            ("info", {"provider_id": f"aws:///us-east-1a/i-{self._number:017x}"}, 1),
            (
                "created",
                {},
                (self._start_ms + self._life.start * SCRAPE_MS) // 1000 - 3600 * (not self._life.start),
            ),
            ("labels", {"label_node_kubernetes_io_instance_type": "p5.48xlarge"}, 1),
            ("spec_unschedulable", {}, 0),
            ("status_condition", {"condition": "Ready", "status": "true"}, 1),
            *(
                (f"status_{what}", {"resource": resource}, amount)
                for what in ("capacity", "allocatable")
                for resource, amount in amounts.items()
            ),
        ]
        for name, labels, value in of_node:
            yield constant(f"node_{name}", {"node": self._name} | labels, value, start, end)
        for pod in self._pods:
            if pod.start < end and start < pod.end:
                created = (self._start_ms + pod.start * SCRAPE_MS) // 1000
                owner = {"owner_kind": "StatefulSet" if pod.kind in ("notebook", "serve") else "Job"}
                request = {"container": "main", "resource": gpu}
                of_pod: list[tuple[str, dict[str, str], float]] = [
                    ("info", {"node": self._name}, 1),
                    ("created", {}, created),
                    ("start_time", {}, created),
                    ("labels", {"label_team": pod.team}, 1),
                    ("owner", owner | {"owner_name": pod.name, "owner_is_controller": "true"}, 1),
                    ("container_resource_requests", request, len(pod.units)),
                    ("status_phase", {"phase": "Succeeded"}, 0),
                    ("status_phase", {"phase": "Failed"}, 0),
                ]
                own = {"namespace": pod.team, "pod": pod.name, "uid": f"uid-{pod.name}"}
                for name, labels, value in of_pod:
                    yield constant(f"pod_{name}", own | labels, value, pod.start, pod.end)


def simulated_fleet(gpus: int, start_ms: int, scrapes: int, shape: Shape) -> list[SimulatedNode]:
    nodes: list[SimulatedNode] = []
    chance = np.random.default_rng(0)
    for _ in range(gpus // CARDS):
        at = 0
        while at < scrapes:
            length = 10 + int(chance.exponential(shape.node_scrapes)) if shape.node_scrapes else scrapes
            nodes.append(SimulatedNode(len(nodes), start_ms, range(at, at + length), shape))
            at += length + 6
    return nodes


def _ended(values: Floats, has_ended: bool) -> Floats:
    return np.concatenate([values, np.frombuffer(STALE)]) if has_ended else values
