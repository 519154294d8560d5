"""What a pod's verdict rests on, or why it has none, in sentences."""

from collections.abc import Iterator, Mapping, Sequence

from common.times import format_time
from common.words import counted
from fallow.explain.known import Known
from schemas.events.idle import GpuEvidence
from schemas.records.objects import BoundPod
from schemas.records.samples import FROZEN_AFTER_MS, Signal
from schemas.settings.config import Settings
from streams.folds.node.occupancy import Holding
from streams.folds.node.state import NodeState
from streams.rules.work import CONTRADICTIONS, Peaks, contradicted

_SIGNALS: dict[Signal, str] = {
    "gpu": "GPU utilisation",
    "graphics": "graphics activity",
    "sm": "SM activity",
    "tensor": "tensor activity",
}
_UNMEASURED = "In the last minute its GPUs were not all measured throughout. Nothing is done to such a pod."
_NOT_READ = "Its readings have not been fetched yet. Look again in a moment."


def evidence_of(
    known: Known, pods: Sequence[BoundPod], nodes: Mapping[str, NodeState], *, of_pods: int
) -> Iterator[str]:
    """`pods` are some of `of_pods`. One pod alone is told device by device."""
    remarks: list[str] = []
    for pod in pods:
        name = f"{pod.name}: " * (of_pods > 1)
        node, quiet = nodes.get(pod.node), known.fleet.reclaim.findings.get(pod.uid)
        holding = node.occupancy.holdings.get(pod.uid) if node else None
        if holding and (devices := holding.window.evidence()):
            period = f"for the last {holding.window.minutes()} min"
        elif node is None and quiet:
            devices = quiet.finding.evidence.devices
            period = f"for the {quiet.finding.evidence.window_minutes} min that its finding rests on"
        else:
            yield name + (_UNMEASURED if node else _NOT_READ)
            yield from _distrusted(node, holding, known.until_ms, known.settings) if node and holding else ()
            continue
        if of_pods > 1:
            yield name + _measured(devices, period)
        else:
            yield from (f"{each.device}: {_measured([each], period)}" for each in devices)
        if node and holding:
            remarks += _remarks(node, holding)
    yield from dict.fromkeys(remarks)
    if of_pods > len(pods):
        yield f"Each of its {counted(of_pods - len(pods), 'other pod')} has evidence of its own."


def _remarks(node: NodeState, holding: Holding) -> Iterator[str]:
    if holding.window.has_only_point_readings():
        yield (
            "These are point readings. Each covers a second at most, so they miss most short requests. "
            "On an NVIDIA card, DCGM_FI_PROF_GR_ENGINE_ACTIVE would cover the time between them."
        )
    if (machine := node.occupancy.machine) and holding.pod.sees_all_cards(machine.node):
        why = "It is privileged or names its own devices" if holding.pod.privileged else "It runs under MPS"
        yield f"{why}, so it can work on any card of its node. It is quiet only while they all rest."


def _measured(gpus: Sequence[GpuEvidence], period: str) -> str:
    """Of several, the most that any shows."""
    worked = max(each.worked_minutes or 0 for each in gpus)
    work = f"work showed in {worked} of them" if worked else "no work showed"
    common = (words for signal, words in _SIGNALS.items() if all(signal in each.signals for each in gpus))
    peak_mib = max((each.peak_memory_mib for each in gpus if each.peak_memory_mib is not None), default=None)
    memory = "" if peak_mib is None else f", with up to {peak_mib:,.0f} MiB in use"
    return (
        f"measured {period} by {', '.join(common) or 'signals that came and went'}; {work}. "
        f"Peak activity {max(each.peak_percent for each in gpus):.4g}%{memory}."
    )


def _distrusted(node: NodeState, holding: Holding, now_ms: int, settings: Settings) -> Iterator[str]:
    """What is wrong with the last readings of the devices that name the pod."""
    pod, devices = holding.pod, node.devices
    if not devices:
        yield f"No sample comes from its node {pod.node}. `fallow doctor` checks the exporters."
    peaks = {
        key: Peaks.of([values for _, values in each.standing], each.limit_watts)
        for key, each in devices.items()
        if each.standing
    }
    reasons = contradicted(peaks, settings.threshold_percent / 100)
    for key, device in sorted(devices.items()):
        is_named = any((each.namespace, each.pod) == (pod.namespace, pod.name) for each in device.holders)
        if not (is_named or any(each.card == key for each in pod.devices)):
            continue
        if device.flat_seen_ms is not None and device.flat_since_ms + FROZEN_AFTER_MS <= now_ms:
            yield f"{key} has repeated one reading since {format_time(device.flat_since_ms)}."
        elif key in reasons:
            yield f"{key} {CONTRADICTIONS[reasons[key]]}."
