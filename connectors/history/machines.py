"""Finds what other series say of a node's machine. By default kube-state-metrics keeps none of its labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from common.times import LATEST_MS, MINUTE_MS
from connectors.clouds.instance_types import known_instance_type
from connectors.dcgm.series import Series
from connectors.history import opencost
from connectors.history.changes import LINGERS_MS, Changes, Point
from connectors.history.kinds import CREATED, INFO, NODE, POD
from connectors.history.state import KubeState, ObjectLife
from connectors.kubernetes import objects
from connectors.kubernetes.directory import Directory
from connectors.prices.labels import INSTANCE_TYPE_LABELS, NODE_POOL_LABELS, REGION_LABELS

TYPE, REGION, CAPACITY_TYPE = INSTANCE_TYPE_LABELS[0], REGION_LABELS[0], "karpenter.sh/capacity-type"


class _Source(NamedTuple):
    metric: str
    matcher: str
    node_keys: tuple[str, ...]  # labels that may have the node's name or address
    gives: dict[str, str]  # a node's label for each of the series' own


_OPENCOST = _Source(opencost.COST, "", ("node",), opencost.NODE_LABELS)
_OPENCOST_SPOT = _Source(opencost.IS_SPOT, "", ("node",), {})
# Only EC2 puts the instance type there. kube-prometheus-stack gives node-exporter's series no node label.
_DMI = _Source(
    "node_dmi_info", "", ("node", "nodename", "kubernetes_node", "instance"), {"product_name": TYPE}
)
_KARPENTER = _Source(
    "karpenter_nodes_allocatable",
    'resource_type="cpu"',
    ("node_name",),
    {
        "instance_type": TYPE,
        "region": REGION,
        "capacity_type": CAPACITY_TYPE,
        "nodepool": NODE_POOL_LABELS[0],
    },
)
_SOURCES = (_DMI, _OPENCOST, _OPENCOST_SPOT, _KARPENTER)  # a later one wins


@dataclass
class Machine:
    """One of the nodes that have had a name."""

    name: str
    life: ObjectLife
    created_ms: int
    since_ms: int  # the minute of its first facts
    until_ms: int = LATEST_MS  # and of its successor's
    info: dict[str, str] = field(default_factory=dict)  # the labels of kube_node_info
    labels: dict[str, str] = field(default_factory=dict)  # that it must have had
    annotations: dict[str, str] = field(default_factory=dict)  # likewise
    prices: list[tuple[int, Decimal]] = field(default_factory=list)  # OpenCost's, each from a minute on
    cards: dict[str, tuple[Series, int]] = field(
        default_factory=dict
    )  # by UUID: a series, and a sample's time

    @property
    def provider_id(self) -> str:
        return self.info.get("provider_id", "")

    @property
    def model(self) -> str:
        """Empty if its cards differ."""
        models = {series.model for series, _ in self.cards.values()} - {""}
        return models.pop() if len(models) == 1 else ""


class Machines:
    def __init__(self, state: KubeState) -> None:
        self.all = [each for node, life in state.each(NODE) for each in _machines(node.name, life)]
        self._state = state
        self._by_id = {each.provider_id.rpartition("/")[2]: each for each in self.all if each.provider_id}
        self._by_host: dict[str, list[Machine]] = defaultdict(list)
        for each in self.all:
            for host in {each.name, each.info.get("internal_ip", each.name)}:
                self._by_host[host].append(each)

    def at(self, host: str, time_ms: int) -> Machine | None:
        """Names and addresses are used again: the one meant is the last that was created by then."""
        started = [each for each in self._by_host.get(host, ()) if each.created_ms <= time_ms]
        last = max(started, key=lambda each: each.created_ms, default=None)
        return last if last and last.life.first_seen_ms(time_ms - LINGERS_MS) else None

    async def read(self, changes: Changes) -> None:
        for source in _SOURCES:
            async for point in changes.begun(source.metric, source.matcher):
                if machine := self._machine_of(source, point):
                    _take(machine, source, point)

    def find_cards(self, sampled: Iterable[tuple[Series, int]]) -> None:
        """Takes each of the exporter's series with a time at which it had a sample."""
        directory = Directory()
        for obj in self._places():
            directory.see(objects.Observation(obj, 0))
        for series, time_ms in sampled:
            host = directory.locate(series, time_ms) or ""
            is_known = len(own := self._by_host.get(host, [])) == 1 and series.uuid in own[0].cards
            if not is_known and (machine := self.at(host, time_ms)):
                machine.cards.setdefault(series.uuid, (series, time_ms))

    def _machine_of(self, source: _Source, point: Point) -> Machine | None:
        labels = point.labels
        hosts = (re.sub(r":\d+$", "", labels[key]).strip("[]") for key in source.node_keys if key in labels)
        found = next(filter(None, (self.at(host, point.time_ms) for host in hosts)), None)
        return self._by_id.get(labels.get("board_asset_tag", "")) or found  # on EC2, the instance's ID

    def _places(self) -> Iterator[objects.Object]:
        for each in sorted(self.all, key=lambda each: each.created_ms):
            addresses = [objects.Address(address=each.info.get("internal_ip", each.name))]
            metadata = objects.Metadata(name=each.name)
            yield objects.NodeObject(
                kind="Node", metadata=metadata, status=objects.NodeStatus(addresses=addresses)
            )
        for pod, life in self._state.each(POD):
            if bound := [
                (fact.time_ms, fact.labels["node"]) for fact in life.of(INFO) if "node" in fact.labels
            ]:
                time_ms, node = min(bound)
                metadata = objects.Metadata(name=pod.name, namespace=pod.namespace, uid=pod.uid)
                metadata.creation_timestamp = datetime.fromtimestamp((time_ms - MINUTE_MS) / 1000, UTC)
                yield objects.PodObject(kind="Pod", metadata=metadata, spec=objects.PodSpec(node_name=node))


def _machines(name: str, life: ObjectLife) -> list[Machine]:
    first_ms = min(fact.time_ms for fact in life.facts)
    machines: list[Machine] = []
    for fact in sorted(life.of(CREATED), key=lambda fact: fact.time_ms):
        created_ms = round(fact.value * 1000)
        if not machines:
            machines.append(Machine(name, life, created_ms, first_ms))
        elif created_ms != machines[-1].created_ms:
            machines[-1].until_ms = fact.time_ms
            machines.append(Machine(name, life, created_ms, fact.time_ms))
    machines = machines or [Machine(name, life, first_ms - LINGERS_MS, first_ms)]
    infos = sorted(life.of(INFO), key=lambda fact: fact.time_ms)
    for each in machines:
        each.info = next((fact.labels for fact in reversed(infos) if fact.time_ms < each.until_ms), {})
    return machines


def _take(machine: Machine, source: _Source, point: Point) -> None:
    labels = point.labels
    is_type = labels.get("system_vendor") == "Amazon EC2" or known_instance_type(
        labels.get("product_name", "")
    )
    if source is not _DMI or is_type:
        machine.labels |= {key: labels[own] for own, key in source.gives.items() if labels.get(own)}
    if source is _OPENCOST_SPOT and point.value:
        machine.labels[CAPACITY_TYPE] = "spot"
    if source is _OPENCOST and (price := opencost.price_in(point)):
        machine.prices.append((point.time_ms, price))
