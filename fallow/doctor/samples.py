"""What one round of samples says, from either source: whose they are, and which node's."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from common.times import MINUTE_MS
from common.words import counted
from connectors.dcgm.exporters import EXPORTERS
from connectors.dcgm.samples import Counts, Samples
from connectors.dcgm.series import Series
from connectors.dcgm.unread import unread_notes
from connectors.dcgm.vendors import VENDORS
from connectors.dcgm.vendors.nvidia import NVIDIA
from connectors.dcgm.vendors.vendor import Vendor
from fallow.doctor.cards import as_sampled, check_cards
from fallow.doctor.checks import Check, by_extent, few, ok, skipped
from fallow.doctor.cluster import Look
from fallow.doctor.fields import SampledDevice, check_fields
from fallow.offline.node_listing import GpuNode
from schemas.records.dead_letters import DeadLetter
from schemas.records.lifecycle import Pod
from schemas.records.samples import Holder, Scrape, one_for_each_device
from schemas.settings.config import Settings

_POD_LABELS, _SHARERS = "dcgm.pod-labels", "dcgm.time-slicing"
_ADD_ENV = "Add to dcgmExporter.env in the GPU Operator's Helm values, or to its container's env:"
_LABELLED_AFTER_MS = 3 * MINUTE_MS  # of a pod's binding: the exporter collects, and is then scraped
_VENDORS = {vendor.name: vendor for vendor in VENDORS}
_NODE_NAME = "- name: NODE_NAME\n  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}"


class Sampled:
    def __init__(self, look: Look | None) -> None:
        self.look = look
        self.devices: dict[str, SampledDevice] = {}
        self.holders: dict[str, set[Holder]] = defaultdict(set)  # by node, for each that has samples
        self.scrapes: dict[str, list[Scrape]] = defaultdict(list)  # likewise
        self.has_holders = False
        self.counts = Counts()
        self.unplaced: list[DeadLetter] = []
        self.malformed: list[DeadLetter] = []
        self.told_of: set[str] = set()  # nodes whose silence another check explains

    def new_samples(self, source: str) -> Samples:
        return Samples(source, self.malformed.append, self.counts)

    def take(self, samples: Samples, time_ms: int, node: str | None = None) -> None:
        def locate(series: Series, at_ms: int) -> str | None:
            return node or (self.look.directory.locate(series, at_ms) if self.look else None)

        cards = {series.uuid: series for _, series in samples.rows}
        rows = [series.reading(dict(values)) for (_, series), values in samples.rows.items() if values]
        for reading in one_for_each_device(rows):
            series = cards[reading.uuid]
            where = locate(series, time_ms) or series.hostname or series.uuid
            self.devices[reading.device] = SampledDevice(where, _VENDORS[series.vendor], reading)
            self.has_holders |= bool(reading.holders)
        samples.reject = self.unplaced.append
        for scrape in samples.scrapes(locate, time_ms):
            self.scrapes[scrape.node].append(scrape)
            self.holders[scrape.node].update(each for labels in scrape.labels() for each in labels.holders)


def check_samples(sampled: Sampled, settings: Settings, time_ms: int) -> list[Check]:
    checks = _malformed(sampled.malformed) + check_unread(sampled.counts.unread)
    if not sampled.devices:
        return checks
    if sampled.look:
        checks += _placement(sampled, settings)
        nodes = [as_sampled(node, sampled.scrapes) for node in sampled.look.nodes]
        checks += _coverage(sampled, nodes) + check_cards(sampled.look.nodes, nodes)
        holdings = _holdings(sampled, nodes, time_ms)
        checks += _pod_labels(sampled, holdings, settings) + _sharers(sampled, holdings)
    elif sampled.has_holders:
        checks.append(skipped(_POD_LABELS, "Some samples name a pod. Comparing needs the cluster's pods."))
    else:
        summary = "No sample names a pod. If pods hold GPUs now, their time is unmeasured."
        checks.append(Check(_POD_LABELS, "warning", summary, *_labelling([], settings)))
    return checks + check_fields(sampled.devices, settings)


def check_unread(names: Collection[str]) -> list[Check]:
    remedy = f"Fallow reads only {EXPORTERS}. If one of them shows the same cards, nothing is lost."
    summary = " ".join(unread_notes(names))
    return [Check("dcgm.unread", "warning", summary, remedy, subjects=sorted(names))] if names else []


def vendor_of(node: GpuNode) -> Vendor:
    """By its resources' names. Those of other domains are layers over NVIDIA's cards."""
    domains = {resource.partition("/")[0] for resource in node.record.pools}
    return next((each for each in VENDORS if any(name.endswith(each.domain) for name in domains)), NVIDIA)


def _malformed(letters: list[DeadLetter]) -> list[Check]:
    summary = f"Fallow cannot read {counted(len(letters), 'sample')}. The first is at"
    remedy = f"Keep the exporter's own labels in any relabelling, and scrape nothing but {EXPORTERS}."
    return [Check("dcgm.format", "warning", f"{summary} {first}.", remedy) for first in letters[:1]]


def _placement(sampled: Sampled, settings: Settings) -> list[Check]:
    if not sampled.unplaced:
        return [ok("dcgm.placement", "Every sample belongs to a node.")]
    cards = sorted({letter.excerpt for letter in sampled.unplaced})
    remedy = "Give the exporter its node's name. In its container's env:"
    if settings.dcgm.prometheus:
        remedy = f"If the store holds other clusters too, set dcgm.prometheus.match. {remedy}"
    return [
        Check(
            "dcgm.placement",
            "warning" if sampled.holders else "fault",
            f"The samples of {counted(len(cards), 'GPU')} belong to no node, and are dropped. "
            f"There is {sampled.unplaced[0].reason}.",
            remedy,
            _NODE_NAME,
            cards,
        )
    ]


def _coverage(sampled: Sampled, nodes: list[GpuNode]) -> list[Check]:
    # A node that is starting or broken has no exporter yet, and nothing is to be changed for that.
    in_use = [node for node in nodes if node.record.schedulable or node.pods]
    silent = [node for node in in_use if node.record.node not in sampled.holders]
    if not silent:
        return [ok("dcgm.coverage", "Every GPU node in use has samples.")]
    if not (silent := [node for node in silent if node.record.node not in sampled.told_of]):
        return []
    names = [node.record.node for node in silent]
    remedy, paste = "See why no exporter runs or is scraped there:", f"kubectl describe node {names[0]}"
    if taints := sorted({taint.key for node in silent for taint in node.host.taints}):
        where = "; and to ".join(sorted({vendor_of(node).advice.to_tolerate for node in silent}))
        remedy = f"They have taints. Unless the exporter tolerates those already, add to {where}:"
        paste = "\n".join(f"- {{key: {key}, operator: Exists}}" for key in taints)
    summary = (
        f"There are no samples from {len(names):,} of {counted(len(in_use), 'GPU node')}, "
        f"so what pods hold there is unmeasured: {few(names)}."
    )
    return [Check("dcgm.coverage", by_extent(len(names), len(in_use)), summary, remedy, paste, names)]


class _Holding(NamedTuple):
    pod: Pod
    node: GpuNode
    is_time_sliced: bool


def _holdings(sampled: Sampled, nodes: list[GpuNode], time_ms: int) -> list[_Holding]:
    """Those that the samples should name by now."""
    shown = Counter(device.where for device in sampled.devices.values())
    return [
        _Holding(pod, node, _is_time_sliced(pod, node, shown[node.record.node]))
        for node in nodes
        for pod in node.pods
        if node.record.node in sampled.holders
        and pod.bound_ms + _LABELLED_AFTER_MS <= time_ms
        and _needs_label(pod, node)
    ]


def _pod_labels(sampled: Sampled, holdings: list[_Holding], settings: Settings) -> list[Check]:
    if not holdings:
        return [skipped(_POD_LABELS, "No pod that needs them has held a GPU for 3 minutes.")]
    unnamed = [each for each in holdings if not _is_named(each, sampled.holders[each.pod.node])]
    if not unnamed:
        return [ok(_POD_LABELS, "The samples name the pods that hold GPUs.")]
    names = [f"{pod.namespace}/{pod.name}" for pod, _, _ in unnamed]
    summary = (
        f"No sample names {len(names):,} of {counted(len(holdings), 'GPU pod')}, "
        f"whose time is therefore unmeasured and never found idle: {few(names)}."
    )
    status = by_extent(len(unnamed), len(holdings))
    return [Check(_POD_LABELS, status, summary, *_labelling(unnamed, settings), names)]


def _sharers(sampled: Sampled, holdings: list[_Holding]) -> list[Check]:
    sharers = [each for each in holdings if each.is_time_sliced]
    unnamed = [each for each in sharers if not _is_among(each.pod, sampled.holders[each.pod.node])]
    if not unnamed:
        return [ok(_SHARERS, "The samples name every pod on a time-sliced card.")] if sharers else []
    names, places = (
        [f"{pod.namespace}/{pod.name}" for pod, _, _ in unnamed],
        {pod.node for pod, _, _ in unnamed},
    )
    summary = (
        f"On {counted(len(places), 'time-sliced node')}, the exporter leaves {len(names):,} of "
        f"{counted(len(sharers), 'pod')} unnamed: {few(names)}. Until it names such a pod, that pod is "
        "measured only while its node's shared cards are all busy or all quiet."
    )
    remedy = f"Use dcgm-exporter 4.8.2 or later: with this, older ones leave out free cards. {_ADD_ENV}"
    variables = {"KUBERNETES_VIRTUAL_GPUS": "true"} | _resource_names(unnamed)
    return [Check(_SHARERS, "warning", summary, remedy, _env(variables), names)]


def _is_time_sliced(pod: Pod, node: GpuNode, shown: int) -> bool:
    """Where no label says, a node with several units for each device that its exporter shows is."""
    record = node.record
    has_surplus = record.is_open and 0 < 2 * shown <= sum(pool.devices for pool in record.pools.values())
    return not pod.devices and all(has_surplus or record.pool(each).replicas > 1 for each in pod.requests)


def _needs_label(pod: Pod, node: GpuNode) -> bool:
    """Under DRA or a sharing layer, Kubernetes itself says which card."""
    return bool(pod.plain_requests()) or any(
        not device.card or node.record.pool(device.resource).slices
        for device in pod.devices
        if not device.share
    )


def _is_named(holding: _Holding, holders: set[Holder]) -> bool:
    # A shared device names only one of its pods.
    return bool(holders) if holding.pod.devices or holding.is_time_sliced else _is_among(holding.pod, holders)


def _is_among(pod: Pod, holders: set[Holder]) -> bool:
    return any((holder.namespace, holder.pod) == (pod.namespace, pod.name) for holder in holders)


def _labelling(unnamed: list[_Holding], settings: Settings) -> tuple[str, str | None]:
    advice = ["See that the exporter mounts the kubelet's /var/lib/kubelet/pod-resources."]
    if settings.dcgm.prometheus:
        advice.append("See that no relabelling drops pod, namespace, exported_pod or exported_namespace.")
    if unnamed and not (unnamed := [each for each in unnamed if vendor_of(each.node) is NVIDIA]):
        return " ".join(advice), None  # only dcgm-exporter has to be told to name pods
    variables = {"DCGM_EXPORTER_KUBERNETES": "true"} | _resource_names(unnamed)
    if any(pod.devices for pod, _, _ in unnamed):
        variables["KUBERNETES_ENABLE_DRA"] = "true"
    if any("cloud.google.com/gke-accelerator" in node.host.labels for _, node, _ in unnamed):
        variables["DCGM_EXPORTER_KUBERNETES_GPU_ID_TYPE"] = "device-name"
    if any(node.record.pool(resource).slices for pod, node, _ in unnamed for resource in pod.requests):
        advice.append("For MIG instances, use dcgm-exporter 4.8.3 or later.")
    return " ".join([*advice, _ADD_ENV]), _env(variables)


def _resource_names(unnamed: list[_Holding]) -> dict[str, str]:
    """dcgm-exporter names the pods of no other resource unless it is told to."""
    resources = {resource for pod, _, _ in unnamed for resource in pod.plain_requests()}
    others = sorted(
        each for each in resources if each != "nvidia.com/gpu" and not each.startswith("nvidia.com/mig-")
    )
    return {"NVIDIA_RESOURCE_NAMES": ",".join(others)} if others else {}


def _env(variables: dict[str, str]) -> str:
    return "\n".join(f'- {{name: {key}, value: "{text}"}}' for key, text in variables.items())
