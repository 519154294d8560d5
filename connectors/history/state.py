"""Reads what kube-state-metrics said of the GPU pods, their owners and the nodes.

Its series hardly ever change, so Prometheus is asked only for the minutes in which one did.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from connectors.dcgm.series import is_exporter
from connectors.history.client import Client, Series, together
from connectors.recording.period import Period
from schemas.times import HOUR_MS, MINUTE_MS

_PAGE_MS = 6 * HOUR_MS
# Where these narrow the DCGM series, they name the exporter and not the cluster.
_OF_A_TARGET = ("job", "instance", "namespace", "service", "pod", "container", "endpoint")
_GPUS = 'resource=~"nvidia_com_(gpu|mig_).*"'
_NODE_RESOURCES = 'resource=~"nvidia_com_(gpu|mig_).*|cpu|memory|pods"'


class Metric(NamedTuple):
    """`name` follows the kind's prefix. An object has one series for each value of the labels in `by`."""

    name: str
    matcher: str = ""
    by: tuple[str, ...] = ()


class Kind(NamedTuple):
    name: str
    name_label: str
    metrics: tuple[Metric, ...]
    ends: bool = False  # whether it matters when one is deleted. Its `info` series then says.

    def metric_name(self, name: str) -> str:
        return f"kube_{self.name.lower()}_{name}"


_METADATA = Metric("labels"), Metric("annotations")
_OWNER = Metric("owner", 'owner_is_controller!="false"')
POD = Kind(
    "Pod",
    "pod",
    (
        Metric("container_resource_requests", _GPUS, ("container", "resource")),  # says which pods matter
        *map(Metric, ("info", "created", "start_time", "completion_time", "deletion_timestamp")),
        *map(Metric, ("status_unschedulable", "status_scheduled_time", "nodeselectors")),
        Metric("status_phase", 'phase=~"Succeeded|Failed"', ("phase",)),
        _OWNER,
        *_METADATA,
    ),
    ends=True,
)
NODE = Kind(
    "Node",
    "node",
    (
        *map(Metric, ("info", "created", "labels", "spec_unschedulable")),
        Metric("status_capacity", _NODE_RESOURCES, ("resource",)),
        Metric("status_allocatable", _NODE_RESOURCES, ("resource",)),
        Metric("status_condition", 'condition="Ready",status="true"'),
    ),
    ends=True,
)
KINDS = (
    NODE,
    POD,
    Kind("Namespace", "namespace", _METADATA),
    Kind("ReplicaSet", "replicaset", (_OWNER,)),
    Kind("Deployment", "deployment", (Metric("spec_replicas"), _OWNER, *_METADATA)),
    Kind("StatefulSet", "statefulset", (Metric("replicas"), *_METADATA)),
    Kind("Job", "job_name", (_OWNER, *_METADATA)),
    Kind(
        "HorizontalPodAutoscaler",
        "horizontalpodautoscaler",
        tuple(map(Metric, ("info", "spec_min_replicas", "status_current_replicas"))),
        ends=True,
    ),
)
QUERIED_METRICS = sum(len(kind.metrics) for kind in KINDS)


class Identity(NamedTuple):
    kind: str
    namespace: str
    name: str
    uid: str  # only pods have one here


class Fact(NamedTuple):
    """It stands from its time until another takes its slot."""

    time_ms: int
    slot: tuple[str, ...]  # the metric's name, and the values of its `by`
    labels: dict[str, str]
    value: float


@dataclass
class Life:
    facts: list[Fact] = field(default_factory=list)
    # When an `info` series began, and when it was last stored if it has ended. A restarted or second
    # kube-state-metrics has series of its own.
    spans: list[tuple[int, int | None]] = field(default_factory=list)


class State:
    def __init__(self, client: Client, match: dict[str, str], period: Period) -> None:
        self.lives: dict[Identity, Life] = defaultdict(Life)
        self.found: set[str] = set()  # the metrics that had any series, also of objects that do not matter
        self._client = client
        self.period = period
        self._matchers = [
            f"{key}={json.dumps(value, ensure_ascii=False)}"
            for key, value in match.items()
            if key not in _OF_A_TARGET
        ]
        self.namespaces: set[str] = set()  # that have had GPU pods

    async def read(self, advance: Callable[[float], None]) -> None:
        """`advance` is told of each metric that has been read. The period then starts with the first node."""

        async def read(kind: Kind, metric: Metric) -> None:
            await self._read(kind, metric)
            advance(1)

        for kind in KINDS:
            first, *others = kind.metrics
            await read(kind, first)
            if kind is NODE and self.lives:
                first_ms = (
                    min(fact.time_ms for life in self.lives.values() for fact in life.facts) - MINUTE_MS
                )
                self.period = self.period._replace(start_ms=max(first_ms, self.period.start_ms))
            await together(read(kind, metric) for metric in others)

    async def _read(self, kind: Kind, metric: Metric) -> None:
        name = kind.metric_name(metric.name)
        now = f"{name}{{{','.join(filter(None, [metric.matcher, *self._matchers]))}}}"
        before, start_ms, end_ms = f"{now} offset 1m", *self.period
        begun = await self._points(kind, metric, now, start_ms - MINUTE_MS, start_ms)
        begun += await self._points(kind, metric, f"{now} unless {now} == {before}", start_ms, end_ms)
        for life, fact in begun:
            life.facts.append(fact)
        if kind.ends and metric.name == "info":
            # A series lingers for five minutes unless it is marked stale, so take its last sample's own time.
            ended = await self._points(kind, metric, f"timestamp({before}) unless {now}", start_ms, end_ms)
            ends: dict[frozenset[tuple[str, str]], list[Fact]] = defaultdict(list)
            for _, fact in ended:
                ends[frozenset(fact.labels.items())].append(fact)
            for life, fact in begun:
                later = (end for end in ends[frozenset(fact.labels.items())] if end.time_ms > fact.time_ms)
                last_ms = next((max(fact.time_ms, round(end.value * 1000)) for end in later), None)
                life.spans.append((fact.time_ms, last_ms))

    async def _points(
        self, kind: Kind, metric: Metric, query: str, start_ms: int, end_ms: int
    ) -> list[tuple[Life, Fact]]:
        points = []
        read = partial(self._client.by_minute, query)
        async for page in self._client.pages(read, Period(start_ms, end_ms), _PAGE_MS, _PAGE_MS):
            for series in page:
                self.found.add(kind.metric_name(metric.name))
                labels = _own_labels(series)
                if life := self._life(kind, metric, labels):
                    slot = (metric.name, *(labels.get(key, "") for key in metric.by))
                    points += [
                        (life, Fact(round(seconds * 1000), slot, labels, float(value)))
                        for seconds, value in series.values
                    ]
        return points

    def _life(self, kind: Kind, metric: Metric, labels: dict[str, str]) -> Life | None:
        """None for an object that has nothing to do with GPUs."""
        namespace, name = labels.get("namespace", ""), labels.get(kind.name_label, "")
        identity = Identity(
            kind.name,
            "" if kind.name in ("Node", "Namespace") else namespace,
            name,
            labels.get("uid", "") if kind is POD else "",
        )
        if kind is not POD:
            matters = kind is NODE or namespace in self.namespaces
        elif matters := metric.matcher == _GPUS:
            self.namespaces.add(namespace)
        else:  # an exporter's pod may be all that says which node a sample is from
            matters = identity in self.lives or is_exporter(name)
        return self.lives[identity] if name and matters else None


def _own_labels(series: Series) -> dict[str, str]:
    """Unless told to honour labels, Prometheus puts its target's in their place and moves them aside."""
    labels = {key: text for key, text in series.metric.items() if key != "__name__"}
    moved = {
        key.removeprefix("exported_"): text for key, text in labels.items() if key.startswith("exported_")
    }
    return labels | moved
