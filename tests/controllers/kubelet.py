"""Stands in for every node's kubelet and GPU exporter. A pod's cards work unless it has the label `IDLE`."""

import threading
import time
from contextlib import contextmanager

from common.times import format_time
from connectors.clock import now_ms
from tests.support.kubernetes import Refused
from tests.support.objects import GPU, card_labels, dcgm_lines

IDLE = {"simulated/idle": "true"}
STOP_SECONDS = "simulated/stop-seconds"  # a pod's label: how long it takes to end, by default 2
_POLL_SECONDS = 2


class Kubelet:
    def __init__(self, cluster):
        self._cluster = cluster
        self._stopping_since = {}  # by pod UID
        self._holders = {}  # by node, each card's pod or None

    @contextmanager
    def running(self):
        stop = threading.Event()

        def loop():
            while not stop.wait(_POLL_SECONDS):
                self._sync()

        thread = threading.Thread(target=loop)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def metrics(self):
        for node, holders in self._holders.items():
            for card, pod in enumerate(holders):
                about = pod["metadata"] if pod else None
                works = bool(about) and not IDLE.items() <= about.get("labels", {}).items()
                fields = {
                    "DEV_GPU_UTIL": 90 * works,
                    "PROF_GR_ENGINE_ACTIVE": 0.9 * works,
                    "DEV_TOTAL_ENERGY_CONSUMPTION": now_ms() % 10**9 * 50,  # a flat counter is a frozen card
                }
                holder = about and f"{about['namespace']}/{about['name']}"
                yield from dcgm_lines(card_labels(node, card, holder), fields)

    def _sync(self):
        nodes, pods = self._cluster.items("v1", "Node"), self._cluster.items("v1", "Pod")
        for obj in [*nodes, *pods]:
            try:
                (self._sync_node if obj["kind"] == "Node" else self._sync_pod)(obj)
            except Refused as error:
                if error.status not in (404, 409):  # else it has changed since the list
                    raise
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        self._holders = {node["metadata"]["name"]: self._assign_cards(node, running) for node in nodes}

    def _sync_node(self, node):
        """Karpenter's provider writes a claim's requests as the capacity."""
        if not node["status"].get("conditions"):
            status = {"conditions": _true("Ready"), "capacity": node["status"]["allocatable"]}
            self._cluster.patch(node, {"status": status}, "status")

    def _sync_pod(self, pod):
        about, status = pod["metadata"], pod["status"]
        if about.get("deletionGracePeriodSeconds"):
            since = self._stopping_since.setdefault(about["uid"], time.monotonic())
            if time.monotonic() - since >= int(about.get("labels", {}).get(STOP_SECONDS, 2)):
                self._cluster.patch(pod, {"status": {"phase": "Failed"}}, "status")
                self._cluster.delete(pod)
        elif pod["spec"].get("nodeName") and status["phase"] == "Pending":
            now = format_time(now_ms())
            state = {
                "imageID": "",
                "ready": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": now}},
            }
            started = {
                "phase": "Running",
                "startTime": now,
                "conditions": status.get("conditions", []) + _true("Initialized", "ContainersReady", "Ready"),
                "containerStatuses": [
                    {"name": each["name"], "image": each["image"], **state}
                    for each in pod["spec"]["containers"]
                ],
            }
            self._cluster.patch(pod, {"status": started}, "status")

    def _assign_cards(self, node, running):
        """A pod keeps the cards that it has."""
        name = node["metadata"]["name"]
        here = {pod["metadata"]["uid"]: pod for pod in running if pod["spec"]["nodeName"] == name}
        before = self._holders.get(name) or [None] * int(node["status"]["allocatable"].get(GPU, 0))
        holders = [pod and here.get(pod["metadata"]["uid"]) for pod in before]
        for pod in here.values():
            wanted = sum(
                int(each["resources"].get("limits", {}).get(GPU, 0)) for each in pod["spec"]["containers"]
            )
            for _ in range(min(wanted - holders.count(pod), holders.count(None))):
                holders[holders.index(None)] = pod
        return holders


def _true(*types):
    return [{"type": each, "status": "True", "lastTransitionTime": format_time(now_ms())} for each in types]
