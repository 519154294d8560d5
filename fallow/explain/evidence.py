"""What a pod's verdict rests on, or why it has none, in sentences."""

from collections.abc import Iterator

from common.times import format_time
from schemas.events.idle import GpuEvidence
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


def evidence_of(node: NodeState | None, uid: str, now_ms: int, settings: Settings) -> Iterator[str]:
    if not (node and (holding := node.occupancy.holdings.get(uid))):
        yield _UNMEASURED
        return
    if not (devices := holding.window.evidence()):
        yield _UNMEASURED
        yield from _distrusted(node, holding, now_ms, settings)
    for each in devices:
        yield _measured(each, holding.window.minutes())
    if holding.window.has_only_point_readings():
        yield (
            "These are point readings. Each covers a second at most, so they miss most short requests. "
            "On an NVIDIA card, DCGM_FI_PROF_GR_ENGINE_ACTIVE would cover the time between them."
        )
    if (machine := node.occupancy.machine) and holding.pod.sees_all_cards(machine.node):
        why = "It is privileged or names its own devices" if holding.pod.privileged else "It runs under MPS"
        yield f"{why}, so it can work on any card of its node. It is quiet only while they all rest."


def _measured(gpu: GpuEvidence, minutes: int) -> str:
    work = f"work showed in {gpu.worked_minutes} of them" if gpu.worked_minutes else "no work showed"
    signals = ", ".join(_SIGNALS[each] for each in gpu.signals) or "signals that came and went"
    memory = "" if gpu.peak_memory_mib is None else f", with up to {gpu.peak_memory_mib:,.0f} MiB in use"
    return (
        f"{gpu.device}: measured for the last {minutes} min by {signals}; {work}. "
        f"Peak activity {gpu.peak_percent:.4g}%{memory}."
    )


def _distrusted(node: NodeState, holding: Holding, now_ms: int, settings: Settings) -> Iterator[str]:
    """What is wrong with the last readings of the devices that name the pod."""
    pod, devices = holding.pod, node.devices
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
