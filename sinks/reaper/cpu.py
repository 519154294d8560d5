"""Whether a workload's CPUs are at rest. A notebook that is tokenising is working."""

import msgspec

from connectors.kubernetes.client import ApiError
from connectors.kubernetes.objects import Part, PodObject
from schemas.quantities import Quantities, parse_quantity
from schemas.times import MINUTE_MS, parse_time
from sinks.reaper.live import POD_METRICS, Namespace
from sinks.reaper.refusal import Refusal

_FRESH_MS = 3 * MINUTE_MS  # some clusters measure only once a minute
_WAIVER = "and the rule does not have skip_cpu_check"


class _ContainerMetrics(Part):
    name: str
    usage: Quantities


class _PodMetrics(Part):
    timestamp: str
    containers: list[_ContainerMetrics]


async def check_cpu(pods: list[PodObject], namespace: Namespace, now_ms: int) -> None:
    try:
        metrics = {each.name: each.document for each in await namespace.all(POD_METRICS)}
    except ApiError as error:
        if error.status == 403:
            raise
        raise Refusal("no_cpu_metrics", f"metrics.k8s.io does not answer ({error}), {_WAIVER}") from error
    for pod in (pod for pod in pods if pod.spec.node_name):
        name = pod.metadata.name
        millicores = _millicores(pod, metrics.get(name), now_ms)
        if millicores is None:
            raise Refusal("no_cpu_metrics", f"metrics.k8s.io has no fresh CPU usage of {name}, {_WAIVER}")
        if millicores >= namespace.settings.reaper.cpu_busy_millicores:
            raise Refusal("cpu_busy", f"{name} is using {millicores / 1000:.2f} CPUs")


def _millicores(pod: PodObject, document: object, now_ms: int) -> float | None:
    """None unless every container was measured lately, and since this pod was made."""
    try:
        metrics = msgspec.convert(document, _PodMetrics)
        usage = {each.name: parse_quantity("cpu", each.usage["cpu"]) for each in metrics.containers}
        measured_ms = parse_time(metrics.timestamp)
    except (ValueError, KeyError):
        return None
    is_fresh = abs(now_ms - measured_ms) <= _FRESH_MS and measured_ms >= (pod.created_ms or 0)
    is_whole = all(container.name in usage for container in pod.spec.containers)
    return float(sum(usage.values()) * 1000) if is_fresh and is_whole else None
