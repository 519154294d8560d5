"""Writes the resources topic: the CPU and memory that nodes and GPU pods use, from metrics.k8s.io.

Only the dashboard reads it, and no fold waits for it, so a cluster without that API loses nothing else.
"""

import asyncio
import logging
from collections.abc import Iterator

import msgspec

from common.bus import Bus, Message
from common.times import MINUTE_MS
from connectors.clock import next_tick_ms, now_ms, sleep_until
from connectors.kubernetes.api.client import REQUEST_ERRORS, Kubernetes
from connectors.kubernetes.objects import Observation, Part, PodObject
from connectors.kubernetes.sharing.fractions import may_hold_gpus
from schemas.records.batches import encode_timed, pack
from schemas.records.quantities import Quantities, count_of
from schemas.records.usage import Consumption
from schemas.topics import Topics

log = logging.getLogger(__name__)

_API = "/apis/metrics.k8s.io/v1beta1"


class _Name(Part):
    name: str
    namespace: str = ""


class _Usage(Part):
    usage: Quantities


class _Metrics(Part):
    """Of a node, which has `usage`, or of a pod, which has `containers`."""

    metadata: _Name
    usage: Quantities | None = None
    containers: list[_Usage] = []


class ResourceUsageReader:
    def __init__(self, api: Kubernetes, bus: Bus, topics: Topics) -> None:
        self._api, self._bus, self._topic = api, bus, topics.resources
        self._gpu_pods: dict[str, tuple[str, str]] = {}  # namespace and name, by UID
        self._failing: set[str] = set()

    def see(self, observation: Observation) -> None:
        if isinstance(pod := observation.object, PodObject):
            if not observation.deleted and may_hold_gpus(pod):
                self._gpu_pods[pod.metadata.uid] = pod.metadata.namespace, pod.metadata.name
            else:
                self._gpu_pods.pop(pod.metadata.uid, None)

    async def run(self) -> None:
        while True:
            await self.read()
            await sleep_until(next_tick_ms(MINUTE_MS))

    async def read(self) -> None:
        items, time_ms = [*await self._list("nodes"), *await self._list("pods")], now_ms()
        wanted = set(self._gpu_pods.values())
        if records := await asyncio.to_thread(list, _records(items, wanted, time_ms)):
            batches = pack(encode_timed(records), time_ms)
            await self._send([Message(self._topic, 0, None, batch) for batch in batches])

    async def _send(self, messages: list[Message]) -> None:
        try:
            await self._bus.send(messages)
        except Exception as error:  # accounting shares this process, and matters more
            if self._topic not in self._failing:
                log.warning("CPU and memory use could not be written to %s: %r", self._topic, error)
            self._failing.add(self._topic)
        else:
            self._failing.discard(self._topic)

    async def _list(self, plural: str) -> list[object]:
        try:
            answer = msgspec.convert(await self._api.get(f"{_API}/{plural}"), _List)
        except REQUEST_ERRORS as error:
            if plural not in self._failing:
                log.info(
                    "metrics.k8s.io gives no %s, so their CPU and memory use is unknown: %s", plural, error
                )
            self._failing.add(plural)
            return []
        self._failing.discard(plural)
        return answer.items or []


class _List(Part):
    items: list[object] | None = None


def _records(items: list[object], pods: set[tuple[str, str]], time_ms: int) -> Iterator[Consumption]:
    """An item that cannot be read is left out, and so is shown as not known."""
    for item in items:
        try:
            metrics = msgspec.convert(item, _Metrics)
            name, namespace = metrics.metadata.name, metrics.metadata.namespace
            usages = [metrics.usage] if metrics.usage else [each.usage for each in metrics.containers]
            if usages and (not namespace or (namespace, name) in pods):
                cpu, memory = (sum(count_of(key, each[key]) for each in usages) for key in ("cpu", "memory"))
                yield Consumption(
                    time_ms=time_ms, name=name, namespace=namespace, cpu_millicores=cpu, memory_bytes=memory
                )
        except (ValueError, KeyError):
            continue
