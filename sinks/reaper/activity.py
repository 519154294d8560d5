"""What the GPUs have done since the folds last looked."""

import struct
from collections import defaultdict
from statistics import fmean

import msgspec

from common.bus import Bus
from common.times import LATEST_MS, MINUTE_MS, floor_to, format_time, parse_time
from connectors.bus.reader import read_backwards
from schemas.events.actions import Action, ActionPod
from schemas.records.batches import Batch
from schemas.records.epochs import vouches
from schemas.records.samples import FROZEN_AFTER_MS, Reading, Scrape, Values, activity_of, sees_compute
from schemas.records.scheduling import is_gpu
from schemas.settings.config import Settings
from schemas.settings.policies import Rule
from sinks.reaper.refusal import Refusal
from streams.rules.work import (
    AT_REST_UNDER,
    CONTRADICTIONS,
    WORKED,
    Peaks,
    contradicted,
    filled,
    has_moved,
    has_only_point_readings,
    marks_of,
    pulse_of,
)

# The last minutes that the folds saw are looked at again, where their samples are still there.
_OVERLAP_MS = 2 * MINUTE_MS

History = dict[str, list[tuple[int, Reading]]]  # by device, oldest first


async def check_activity(
    action: Action, bus: Bus, settings: Settings, watermark_ms: int, now_ms: int
) -> None:
    histories = await _histories(bus, settings, {pod.node for pod in action.pods}, watermark_ms)
    gap_ms = settings.max_sample_gap.ms
    stored_ms = now_ms - (prometheus.delay.ms if (prometheus := settings.dcgm.prometheus) else 0)
    for pod in action.pods:
        history = histories[pod.node]
        since_ms = min(parse_time(pod.since), watermark_ms)
        devices = _devices_of(pod, action.namespace, history, since_ms)
        if action.action == "reclaim" or pod.finding == "idle":
            _check_idle(pod, devices, history, since_ms, action.rule)
        else:
            _check_underused(
                pod, [history.get(each, []) for each in devices], watermark_ms, action.rule.threshold
            )
        for device in devices or ["its GPU"]:
            if not _is_measured(history.get(device, []), watermark_ms, stored_ms, gap_ms):
                raise Refusal("unmeasured", f"there are no fresh samples of {device} for {pod.name}")
        _check_believable(pod, devices, history, settings.threshold_percent / 100)
        if action.action == "reclaim" and action.rule.needs_profiling(action.framework):
            _check_profiled(pod, devices, history)


def _devices_of(pod: ActionPod, namespace: str, history: History, since_ms: int) -> list[str]:
    """Where the evidence names only a resource, the pod may be on any device of its node."""
    devices = {name for name in pod.devices if not is_gpu(name)}
    for device, readings in history.items():
        holders = {(h.namespace, h.pod) for ms, each in readings if ms >= since_ms for h in each.holders}
        if (namespace, pod.name) in holders or any(map(is_gpu, pod.devices)):
            devices.add(device)
    return sorted(devices)


def _check_idle(pod: ActionPod, devices: list[str], history: History, since_ms: int, rule: Rule) -> None:
    given = {name for name in pod.devices if not is_gpu(name)}
    for device in devices:
        is_other = bool(given) and device not in given and any(map(is_gpu, pod.devices))
        for time_ms, reading in history.get(device, []):
            activity, when = activity_of(reading.values), format_time(time_ms)
            has_worked = marks_of(filled(reading.values)) & WORKED
            if time_ms < since_ms:
                continue
            if has_worked and is_other:
                raise Refusal("unmeasured", f"{device} worked at {when}, and {pod.name} may be on it")
            if activity >= rule.threshold:
                raise Refusal("gpu_busy", f"{device} of {pod.name} was {activity:.0%} active at {when}")
            if has_worked and not rule.takes_light_use:
                raise Refusal("gpu_busy", f"{device} of {pod.name} did light work at {when}")
            # No finding goes by this, but with no kernel running it can only be a copy.
            if not has_worked and reading.values.get("dram", 0) >= AT_REST_UNDER:
                raise Refusal("gpu_busy", f"the memory of {device} of {pod.name} was active at {when}")


def _check_believable(pod: ActionPod, devices: list[str], history: History, threshold: float) -> None:
    minutes: dict[int, dict[str, list[Values]]] = defaultdict(lambda: defaultdict(list))
    for device, readings in history.items():
        for time_ms, reading in readings:
            minutes[floor_to(time_ms, MINUTE_MS)][device].append(reading.values)
    for minute in minutes.values():
        peaks = {key: Peaks.of(values, history[key][-1][1].limit_watts) for key, values in minute.items()}
        for device, reason in contradicted(peaks, threshold).items():
            if device in devices:
                raise Refusal("unmeasured", f"{device} of {pod.name} {CONTRADICTIONS[reason]}")


def _check_profiled(pod: ActionPod, devices: list[str], history: History) -> None:
    for device in devices:
        # Fields may come in separate readings.
        last_ms, values = history[device][-1][0], Values()
        for time_ms, reading in history[device]:
            values |= reading.values if time_ms > last_ms - MINUTE_MS else {}
        if has_only_point_readings(marks_of(filled(values))):
            why = f"{device} of {pod.name} gives only point readings, which miss most of a server's requests"
            raise Refusal("point_readings", why)


def _check_underused(
    pod: ActionPod, devices: list[list[tuple[int, Reading]]], since_ms: int, threshold: float
) -> None:
    """Some device of its own must still be under the threshold on average."""
    are_used = []
    for readings in filter(None, devices):
        recent = [each for time_ms, each in readings if time_ms >= since_ms] or [readings[-1][1]]
        are_used.append(fmean(activity_of(each.values) for each in recent) >= threshold)
    may_be_on_any = any(map(is_gpu, pod.devices))
    if any(are_used) and (may_be_on_any or all(are_used)):
        raise Refusal("gpu_busy", f"{pod.name} has made use of its GPUs since {format_time(since_ms)}")


def _is_measured(readings: list[tuple[int, Reading]], start_ms: int, end_ms: int, gap_ms: int) -> bool:
    """Whether readings that can prove idleness cover the time, each standing for `gap_ms`."""
    times_ms, pulse, flat_since_ms, frozen_ms = [], None, 0, LATEST_MS
    has_counter = any("energy_mj" in reading.values for _, reading in readings)
    for time_ms, reading in readings:
        signals = filled(values := reading.values)
        if ("energy_mj" if has_counter else "power_watts") in values:
            if has_moved(pulse, pulse_of(signals), signals):
                pulse, flat_since_ms, frozen_ms = pulse_of(signals), time_ms, time_ms + gap_ms
            else:
                frozen_ms = flat_since_ms + min(gap_ms, FROZEN_AFTER_MS)
        if sees_compute(values, is_mig=reading.is_mig):
            times_ms.append(time_ms)
    # While a card's pulse is flat, the exporter repeats an old reading.
    if not times_ms or frozen_ms < end_ms:
        return False
    covered_ms = start_ms + gap_ms  # the reading that stood at the start may have been discarded
    for time_ms in times_ms:
        if time_ms > covered_ms:
            return False
        covered_ms = max(time_ms, start_ms) + gap_ms
    return times_ms[-1] + gap_ms >= end_ms


async def _histories(bus: Bus, settings: Settings, nodes: set[str], watermark_ms: int) -> dict[str, History]:
    topics, scrapes = settings.topics(), []
    start_ms = watermark_ms - _OVERLAP_MS
    for partition in sorted({topics.partition_of(node) for node in nodes}):
        is_whole = False
        held_offsets: dict[int, int] = {}  # by epoch
        async for offset, _, value in read_backwards(bus, topics.samples, partition):
            try:
                batch = msgspec.json.decode(value, type=Batch[Scrape])
                wanted = (each for each in batch.records if each.node in nodes and each.time_ms >= start_ms)
                scrapes += [(each.time_ms, each.node, each.readings()) for each in wanted]
            except (ValueError, RecursionError, struct.error):
                continue  # the worker writes its dead letter
            first_ms = min((each.time_ms for each in batch.records), default=batch.watermark_ms)
            is_whole = offset == 0 or first_ms <= watermark_ms
            # Newer samples may lie before a batch that is void, and before a claim that was long on its way.
            if held := vouches(batch, offset):
                counts = offset < held_offsets.setdefault(batch.epoch, held.offset)
            else:
                counts = not (batch.epoch or held_offsets)
            if counts and first_ms < start_ms:
                break
        if not is_whole:
            raise Refusal("unmeasured", f"samples since {format_time(watermark_ms)} are missing")
    histories: dict[str, History] = {node: defaultdict(list) for node in nodes}
    for time_ms, node, readings in sorted(scrapes, key=lambda each: each[0]):
        for reading in readings:
            histories[node][reading.device].append((time_ms, reading))
    return histories
