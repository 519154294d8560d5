"""Where things are: finds the node of a sample, and the exporters to scrape."""

from collections import deque
from typing import NamedTuple

from connectors.dcgm.series import Series
from connectors.dcgm.vendors import VENDORS
from connectors.dcgm.vendors.vendor import PodNames, Vendor
from connectors.kubernetes.objects import NodeObject, Observation, PodObject

_NAME_LABELS = ("app", "app.kubernetes.io/name")


class _Place(NamedTuple):
    created_ms: int
    namespace: str
    node: str


class _Deleted(NamedTuple):
    seen_ms: int
    is_pod: bool
    name: str
    uid: str


class Directory:
    def __init__(self, keep_deleted_ms: int | None = None) -> None:
        """Samples arrive after their pod or node is gone, so it is kept a while, or with None for good."""
        self._keep_deleted_ms = keep_deleted_ms
        self._nodes: dict[str, str] = {}  # name: UID
        self._addresses: dict[str, str] = {}  # address of a node: its name
        self._had: dict[str, tuple[str, ...]] = {}  # by node: the addresses that it has had
        self._pods: dict[str, dict[str, _Place]] = {}  # by name, then UID
        self._exporters: dict[str, tuple[str, _Place]] = {}  # UID: URL and place
        self._deleted: deque[_Deleted] = deque()

    def see(self, observation: Observation) -> None:
        obj, metadata = observation.object, observation.object.metadata
        if isinstance(obj, NodeObject):
            # A new list reports a deletion after the node that has taken over its name or address.
            if not (observation.deleted and metadata.name in self._nodes):
                self._nodes[metadata.name] = metadata.uid
                addresses = {each.address.lower(): metadata.name for each in obj.status.addresses}
                self._addresses |= addresses
                self._had[metadata.name] = tuple({*self._had.get(metadata.name, ()), *addresses})
        elif isinstance(obj, PodObject) and obj.spec.node_name:
            place = _Place(obj.created_ms or 0, metadata.namespace, obj.spec.node_name)
            self._pods.setdefault(metadata.name, {})[metadata.uid] = place
            self._exporters.pop(metadata.uid, None)
            if not observation.deleted and (url := _exporter_url(obj)):
                self._exporters[metadata.uid] = (url, place)
        else:
            return
        if self._keep_deleted_ms is not None:
            if observation.deleted:
                self._deleted.append(
                    _Deleted(observation.seen_ms, observation.is_pod, metadata.name, metadata.uid)
                )
            while self._deleted and self._deleted[0].seen_ms + self._keep_deleted_ms < observation.seen_ms:
                self._forget(self._deleted.popleft())

    def locate(self, series: Series, time_ms: int) -> str | None:
        for name in (*series.targets, series.hostname, series.address):
            if node := self.node_at(name):
                return node
        # An exporter that is not told its node gives its own pod's name as the Hostname.
        node = self._node_of_pod(None, series.hostname, time_ms)
        if node is None and series.exporter:
            node = self._node_of_pod(*series.exporter, time_ms)
        if node is None and series.holder:
            node = self._node_of_pod(series.holder.namespace, series.holder.pod, time_ms)
        return node

    def node_at(self, host: str) -> str | None:
        """The node with this name or address."""
        return host if host in self._nodes else self._addresses.get(host)

    def exporters(self, namespace: str | None) -> dict[str, str]:
        """The URL of each running exporter, with its node."""
        return {
            url: place.node for url, place in self._exporters.values() if namespace in (None, place.namespace)
        }

    def _node_of_pod(self, namespace: str | None, name: str, time_ms: int) -> str | None:
        places = [
            place for place in self._pods.get(name, {}).values() if namespace in (None, place.namespace)
        ]
        # A name can be used again: the pod meant is the last one created by then.
        started = [place for place in places if place.created_ms <= time_ms]
        place = max(started) if started else min(places, default=None)
        return place.node if place else None

    def _forget(self, deleted: _Deleted) -> None:
        if deleted.is_pod:
            self._pods.get(deleted.name, {}).pop(deleted.uid, None)
            if not self._pods.get(deleted.name):
                self._pods.pop(deleted.name, None)
        elif self._nodes.get(deleted.name) == deleted.uid:
            del self._nodes[deleted.name]
            for address in self._had.pop(deleted.name):
                if self._addresses.get(address) == deleted.name:
                    del self._addresses[address]


def _exporter_url(pod: PodObject) -> str | None:
    if pod.status.phase != "Running" or not pod.status.pod_ip:
        return None
    metadata = pod.metadata
    names = [metadata.name, *(metadata.labels.get(label, "") for label in _NAME_LABELS)]
    called = PodNames(metadata.namespace, names, [each.name for each in pod.spec.containers], metadata.labels)
    if not (vendor := next((each for each in VENDORS if each.runs_in(called)), None)):
        return None
    host = f"[{pod.status.pod_ip}]" if ":" in pod.status.pod_ip else pod.status.pod_ip
    return f"http://{host}:{_port(pod, vendor)}/metrics"


def _port(pod: PodObject, vendor: Vendor) -> int:
    containers = pod.spec.containers
    named = [
        port
        for each in containers
        for port in each.ports
        if "metrics" in port.name or "exporter" in port.name
    ]
    own = [port for each in containers if vendor.pod_word in each.name for port in each.ports]
    return next((port.container_port for port in named + own), vendor.port)
