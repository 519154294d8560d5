"""Gathers what kube-state-metrics said of the nodes, the pods that bear on GPUs, and those pods' owners."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct

from common.interning import intern_values
from common.tasks import together
from common.times import LATEST_MS, MINUTE_MS, merged
from connectors.dcgm.series import is_exporter
from connectors.history.changes import Changes, End, News, Point, SeriesId, Wanted
from connectors.history.keys import Keys
from connectors.history.kinds import (
    ALLOCATABLE,
    CAPACITY,
    INFO,
    INIT_REQUESTS,
    NODE,
    OF_ANY_POD,
    OWNERS,
    POD,
    REQUESTS,
    Kind,
    StateMetric,
)

_FRACTION_ANNOTATIONS = ("annotation_gpu_fraction", "annotation_gpu_memory")  # of KAI and Run:ai


class Identity(NamedTuple):
    kind: str
    namespace: str
    name: str
    uid: str  # only pods have one here


class Fact(Struct, frozen=True, gc=False):
    """It stands from its time until another takes its slot."""

    time_ms: int
    slot: tuple[str, ...]  # the metric's name, and the values of its `by`
    labels: dict[str, str]  # but for those that name its object. Like facts share them.
    value: float


@dataclass(slots=True)
class ObjectLife:
    facts: list[Fact] = field(default_factory=list)
    # From when an `info` series began until it was last stored, or LATEST_MS. Oldest first, with no overlaps.
    spans: list[tuple[int, int]] = field(default_factory=list)
    interval_ms: int = 0  # between scrapes, when it went

    def of(self, *metrics: StateMetric) -> list[Fact]:
        names = [metric.name for metric in metrics]
        return [fact for fact in self.facts if fact.slot[0] in names]

    def first_seen_ms(self, time_ms: int) -> int | None:
        """That instant if the object was being reported then, or else when it next was."""
        return next((max(time_ms, start_ms) for start_ms, end_ms in self.spans if time_ms <= end_ms), None)


class KubeState:
    def __init__(self, changes: Changes, keys: Keys) -> None:
        self.lives: dict[Identity, ObjectLife] = defaultdict(ObjectLife)
        self.found: set[str] = set()  # the metrics that had any series, also of objects that do not matter
        self.namespaces: set[str] = set()  # of the pods that matter
        self.gpu_nodes: set[str] = set()
        self.gpu_pods: set[Identity] = set()  # that asked for GPUs, or for a fraction of one
        self._changes = changes
        self._keys = keys
        self._alike: dict[tuple[str, ...], tuple[tuple[str, ...], dict[str, str]]] = {}
        self._shared: dict[Any, Any] = {}  # one copy of each slot and each minute

    def each(self, kind: Kind) -> Iterator[tuple[Identity, ObjectLife]]:
        return ((identity, life) for identity, life in self.lives.items() if identity.kind == kind.name)

    def asks_for_fraction(self, pod: Identity) -> bool:
        return any(key in fact.labels for fact in self.lives[pod].facts for key in _FRACTION_ANNOTATIONS)

    async def find_nodes(self, advance: Callable[[float], None]) -> None:
        """`advance` is told of each metric that has been read. The period then starts with the first node."""
        await self._read(NODE, INFO)
        advance(1)
        if times_ms := [fact.time_ms for life in self.lives.values() for fact in life.facts]:
            period = self._changes.period
            self._changes.period = period._replace(start_ms=max(min(times_ms) - MINUTE_MS, period.start_ms))

    async def read(self, advance: Callable[[float], None]) -> None:
        """All the rest, after `find_nodes`."""

        async def read(kind: Kind, metrics: Iterable[StateMetric]) -> None:
            async def one(metric: StateMetric) -> None:
                await self._read(kind, metric)
                advance(1)

            await together(map(one, metrics))

        await read(NODE, NODE.metrics[1:])
        self.gpu_nodes = {node.name for node, life in self.each(NODE) if self._has_gpus(life)}
        for metric in OF_ANY_POD:
            await read(POD, [metric])
        self._choose_pods()
        await read(POD, POD.metrics[len(OF_ANY_POD) :])
        for kind in OWNERS:
            await read(kind, kind.metrics)
        self._alike.clear()

    def drain(self) -> Iterator[tuple[Identity, ObjectLife]]:
        """Forgets each as it gives it, which makes room for what is made of it."""
        self.gpu_pods.clear()
        return ((identity, self.lives.pop(identity)) for identity in list(self.lives))

    def _has_gpus(self, life: ObjectLife) -> bool:
        amounts = life.of(CAPACITY, ALLOCATABLE, REQUESTS, INIT_REQUESTS)
        return any(fact.value and self._keys.is_gpu(fact.slot[-1]) for fact in amounts)

    def _choose_pods(self) -> None:
        """Pods without GPUs take a GPU node's CPUs. An exporter's may be all that names a sample's node."""
        for pod, life in list(self.each(POD)):
            if self._has_gpus(life) or self.asks_for_fraction(pod):
                self.gpu_pods.add(pod)
            is_beside = any(fact.labels.get("node") in self.gpu_nodes for fact in life.of(INFO))
            if is_beside or pod in self.gpu_pods:
                self.namespaces.add(pod.namespace)
            elif not is_exporter(pod.name):
                del self.lives[pod]

    async def _read(self, kind: Kind, metric: StateMetric) -> None:
        def matters(labels: dict[str, str]) -> bool:
            return self._matters(kind, metric, _identity(kind, labels), labels)

        name, is_life = kind.metric_name(metric.name), kind.ends and metric is INFO
        ends = matters if is_life or metric.fleeting else None
        wanted, kept = Wanted(metric.may_change, ends, kind.name_label * is_life), News([])
        async for news in self._changes.news(name, metric.matcher, wanted):
            self.found.update([name] if news.begun else [])
            for point in news.begun:
                if self._matters(kind, metric, identity := _identity(kind, point.labels), point.labels):
                    self.lives[identity].facts.append(self._fact(kind, metric, point))
                    if ends:
                        kept.begun.append(point)
            kept.ended += news.ended
            news.begun.clear()  # or each metric would hold a page's labels while it waits for its next
        if is_life:
            self._add_spans(kind, kept.begun, kept.ended)
        elif metric.fleeting:
            self._add_ends(kind, metric, kept.begun, [each.missed for each in kept.ended])

    def _fact(self, kind: Kind, metric: StateMetric, point: Point) -> Fact:
        labels, shared = point.labels.copy(), self._shared.setdefault
        for name in _naming_labels(kind.name_label):
            labels.pop(name, None)
        if not (alike := self._alike.get(key := (metric.name, *labels, *labels.values()))):
            slot = _slot(metric, labels)
            alike = self._alike[key] = shared(slot, slot), intern_values(labels)
        return Fact(shared(point.time_ms, point.time_ms), *alike, point.value)

    def _matters(self, kind: Kind, metric: StateMetric, identity: Identity, labels: dict[str, str]) -> bool:
        if not identity.name or kind is NODE:
            return bool(identity.name)
        if kind is not POD:
            return labels.get("namespace") in self.namespaces
        if metric is INFO:
            return (
                labels.get("node", "") in self.gpu_nodes
                or not labels.get("node")
                or is_exporter(identity.name)
            )
        return identity in self.lives

    def _add_spans(self, kind: Kind, begun: list[Point], ends: list[End]) -> None:
        """A restarted or second kube-state-metrics has series of its own."""
        by_series: dict[SeriesId, list[tuple[int, int]]] = defaultdict(list)
        for missed, last_ms, interval_ms in ends:
            by_series[missed.series].append((missed.time_ms, last_ms))
            self.lives[_identity(kind, missed.labels)].interval_ms = interval_ms
        for point in begun:
            later = (last_ms for missed_ms, last_ms in by_series[point.series] if missed_ms > point.time_ms)
            life = self.lives[_identity(kind, point.labels)]
            life.spans = merged([*life.spans, (point.time_ms, max(point.time_ms, next(later, LATEST_MS)))])

    def _add_ends(self, kind: Kind, metric: StateMetric, begun: list[Point], missed: list[Point]) -> None:
        """A slot is emptied once it has no series left, but not while its whole object is missing."""
        standing: dict[tuple[Identity, tuple[str, ...]], set[SeriesId]] = defaultdict(set)
        news = [*((point, False) for point in begun), *((point, True) for point in missed)]
        for point, is_end in sorted(news, key=lambda each: (each[0].time_ms, each[1])):
            identity, slot = _identity(kind, point.labels), _slot(metric, point.labels)
            series, life = standing[identity, slot], self.lives[identity]
            (series.discard if is_end else series.add)(point.series)
            if not series and (time_ms := life.first_seen_ms(point.time_ms)):
                life.facts.insert(0, Fact(time_ms, slot, {}, 0))  # first, so a series of that minute wins


def _identity(kind: Kind, labels: dict[str, str]) -> Identity:
    namespace = "" if kind.name in ("Node", "Namespace") else labels.get("namespace", "")
    return Identity(
        kind.name, namespace, labels.get(kind.name_label, ""), labels.get("uid", "") * (kind is POD)
    )


@cache
def _naming_labels(name_label: str) -> frozenset[str]:
    return frozenset(
        f"{moved}{key}" for key in (name_label, "namespace", "uid") for moved in ("", "exported_")
    )


def _slot(metric: StateMetric, labels: dict[str, str]) -> tuple[str, ...]:
    return metric.name, *(labels.get(key, "") for key in metric.by)
