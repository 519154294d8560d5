"""Simulated series, shaped as a kube-prometheus-stack with its default values stores them.

kube-state-metrics 2.20 has its labels honoured, and no allow-lists. node-exporter is on the node's network,
and its series name no node. dcgm-exporter's labels are not honoured. Times are in milliseconds.
"""

import re
from dataclasses import dataclass
from itertools import count
from zlib import crc32

import numpy as np

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS
from tests.support import amd
from tests.support.prometheus import STALE
from tests.support.remote_write import SCRAPE_MS, Series, write_series

GPU, GIB = "nvidia.com/gpu", 2**30
BOOT_MS = 3 * MINUTE_MS  # until the driver is up
_STATE = {"job": "kube-state-metrics", "instance": "10.0.0.9:8080", "endpoint": "http", "service": "kps-ksm"}
_STATE_POD = {"namespace": "monitoring", "pod": "kps-ksm-7d9c-x2k4f", "container": "kube-state-metrics"}
_UNITS = {"cpu": "core", "memory": "byte"}
_AT_ONCE_MS = HOUR_MS // 2  # Prometheus refuses a sample that is an hour older than its newest


@dataclass
class Node:
    name: str
    address: str
    provider_id: str
    start_ms: int
    end_ms: int


class DefaultStack:
    def __init__(self, start_ms, end_ms, **external_labels):
        self.start_ms, self.end_ms = start_ms, end_ms
        self._external = external_labels
        self._tracks = []
        self._numbers = count(1)

    def add(self, name, labels, value, start_ms=0, end_ms=LATEST_MS):
        """`value` may be a function of an array of times. Each target is scraped at instants of its own."""
        phase_ms = crc32(labels["instance"].encode()) % SCRAPE_MS
        self._tracks.append(({"__name__": name} | labels | self._external, value, start_ms, end_ms, phase_ms))

    def state(self, name, labels, value=1, start_ms=0, end_ms=LATEST_MS):
        self.add(f"kube_{name}", _STATE_POD | labels | _STATE, value, start_ms, end_ms)

    def node(
        self, name, provider_id, resources, start_ms=0, end_ms=LATEST_MS, *, address=None, ec2_type=None
    ):
        """Without `ec2_type`, its firmware says nothing of its type, as on GCP and Azure."""
        number, start_ms = next(self._numbers), start_ms or self.start_ms - HOUR_MS
        node = Node(name, address or f"10.1.{number // 250}.{number % 250}", provider_id, start_ms, end_ms)
        own, life, ready_ms = {"node": name}, (start_ms, end_ms), start_ms + MINUTE_MS
        self.state("node_info", own | {"provider_id": provider_id, "internal_ip": node.address}, 1, *life)
        self.state("node_created", own, start_ms // 1000, *life)
        self.state("node_spec_unschedulable", own, 0, *life)
        ready = own | {"condition": "Ready", "status": "true"}
        self.state("node_status_condition", ready, lambda times_ms: times_ms >= ready_ms, *life)
        for resource, amount in (resources | {"pods": 110}).items():
            since_ms = start_ms + BOOT_MS * ("/" in resource)
            for metric in ("capacity", "allocatable"):
                self.state(f"node_status_{metric}", own | _resource(resource), amount, since_ms, end_ms)
        firmware = {"system_vendor": "Google", "product_name": "Google Compute Engine"}
        if ec2_type:
            tag = re.search(r"i-\w+$", provider_id)
            firmware = {
                "system_vendor": "Amazon EC2",
                "product_name": ec2_type,
                "board_asset_tag": tag and tag[0],
            }
        target = {
            "job": "node-exporter",
            "instance": f"{node.address}:9100",
            "pod": f"kps-node-exporter-{number}",
        }
        self.add("node_dmi_info", firmware | target | {"namespace": "monitoring"}, 1, ready_ms, end_ms)
        return node

    def taint(self, node, key, value="", start_ms=0, end_ms=LATEST_MS):
        labels = {"node": node.name, "key": key, "value": value, "effect": "NoSchedule"}
        self.state("node_spec_taint", labels, 1, max(start_ms, node.start_ms), min(end_ms, node.end_ms))

    def pod(self, name, node, requests, start_ms=0, end_ms=LATEST_MS, *, owner=None, priority_class=""):
        """With no node it waits. Returns a function that adds a series of this pod."""
        namespace, _, name = name.partition("/")
        start_ms = start_ms or (node.start_ms + BOOT_MS if node else self.start_ms - HOUR_MS)
        end_ms = min(end_ms, node.end_ms) if node else end_ms
        own = {"namespace": namespace, "pod": name, "uid": f"uid-{next(self._numbers)}"}

        def more(metric, labels=None, value=1, since_ms=start_ms, until_ms=end_ms):
            self.state(f"pod_{metric}", own | (labels or {}), value, since_ms, until_ms)

        placed = {"node": node.name if node else ""}
        more("info", placed | {"priority_class": priority_class})
        more("created", value=start_ms // 1000)
        more("status_scheduled_time", value=start_ms // 1000) if node else more("status_unschedulable")
        for phase in ("Succeeded", "Failed"):
            more("status_phase", {"phase": phase}, 0)
        kind, _, owner_name = (owner or "").partition("/")
        more(
            "owner",
            {"owner_kind": kind, "owner_name": owner_name, "owner_is_controller": "true" * bool(owner)},
        )
        for key in ("not-ready", "unreachable"):
            more(
                "tolerations",
                {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"},
            )
        for resource, amount in requests.items():
            more("container_resource_requests", placed | {"container": "main"} | _resource(resource), amount)
        return more

    def card(self, node, index, model, holder=None, percent=0, start_ms=0, end_ms=LATEST_MS, **labels):
        """The exporter's series of a card, or with GPU_I_ID of an instance, while one pod or none has it."""
        life = max(start_ms, node.start_ms + BOOT_MS), min(end_ms, node.end_ms)
        seed = crc32(f"{node.name}/{node.start_ms}".encode())
        if model.startswith("AMD"):
            own = amd.device_labels(node.name, index, holder, serial_number=f"{seed}{index}")
            target = {"job": "amd-metrics-exporter", "instance": f"{node.address}:5000"}
            for name, own_labels, value in amd.device_series(own, percent):
                if own_labels.get("xcc_index", "7") == "7":
                    self.add(name, own_labels | target, _energy(1000) if "energy" in name else value, *life)
            return None
        uuid = f"GPU-{seed:08x}-0000-4000-8000-{index:012x}"
        namespace, _, pod = (holder or "/").partition("/")
        labels |= {"gpu": str(index), "UUID": uuid, "modelName": model, "Hostname": node.name}
        labels |= {
            "exported_namespace": namespace,
            "exported_pod": pod,
            "exported_container": "main" * bool(pod),
        }
        labels |= {"job": "nvidia-dcgm-exporter", "instance": f"10.2.{seed % 250}.{seed % 241}:9400"}
        labels |= {"namespace": "gpu-operator", "pod": f"nvidia-dcgm-exporter-{seed:x}"}
        used_mib = 6000 * bool(holder or percent)
        fields = {"PROF_GR_ENGINE_ACTIVE": percent / 100, "DEV_TOTAL_ENERGY_CONSUMPTION": _energy(1)}
        fields |= {"DEV_FB_USED": used_mib, "DEV_FB_FREE": 15_000 - used_mib, "DEV_FB_RESERVED": 360}
        fields |= {} if "GPU_I_ID" in labels else {"DEV_GPU_UTIL": percent}
        for name, value in fields.items():
            self.add(f"DCGM_FI_{name}", labels, value, *life)
        return labels

    def series(self, start_ms, end_ms):
        """A series that has gone is marked stale by the next scrape."""
        for labels, value, since_ms, until_ms, phase_ms in self._tracks:
            low_ms, high_ms = (
                max(start_ms, since_ms),
                min(end_ms, until_ms + SCRAPE_MS, self.end_ms + MINUTE_MS),
            )
            first_ms = low_ms + (phase_ms - low_ms) % SCRAPE_MS
            if first_ms < high_ms:
                times_ms = np.arange(first_ms, high_ms, SCRAPE_MS)
                values = np.full(len(times_ms), value(times_ms) if callable(value) else value, np.float64)
                values[times_ms >= until_ms] = np.frombuffer(STALE)[0]
                yield Series(labels, first_ms, values)


def load(urls, *stacks):
    """All begin a little before the first one's period, and end within it."""
    for start_ms in range(stacks[0].start_ms - 10 * MINUTE_MS, stacks[0].end_ms + MINUTE_MS, _AT_ONCE_MS):
        series = [each for stack in stacks for each in stack.series(start_ms, start_ms + _AT_ONCE_MS)]
        for url in urls:
            for first in range(0, len(series), 2000):
                write_series(url, series[first : first + 2000])


def _resource(name):
    return {"resource": re.sub(r"\W", "_", name), "unit": _UNITS.get(name, "integer")}


def _energy(per_millijoule):
    return lambda times_ms: times_ms % 10**9 * 50 * per_millijoule
