"""What the GPUs have done since the folds last looked."""

import struct
from collections import defaultdict
from statistics import fmean

import msgspec

from connectors.bus.reader import read_backwards
from schemas.actions import Action, ActionPod
from schemas.batches import Batch
from schemas.bus import Bus
from schemas.samples import FROZEN_AFTER_MS, Reading, Scrape, activity_of, sees_compute
from schemas.scheduling import is_gpu
from schemas.settings import Settings
from schemas.succession import vouches
from schemas.times import LATEST_MS, MINUTE_MS, format_time, parse_time
from sinks.reaper.refusal import Refusal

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
            for device in devices:
                _check_idle(pod, history.get(device, []), since_ms, action.rule.threshold)
        else:
            _check_underused(
                pod, [history.get(each, []) for each in devices], watermark_ms, action.rule.threshold
            )
        for device in devices or ["its GPU"]:
            if not _is_measured(history.get(device, []), watermark_ms, stored_ms, gap_ms):
                raise Refusal("unmeasured", f"there are no fresh samples of {device} for {pod.name}")


def _devices_of(pod: ActionPod, namespace: str, history: History, since_ms: int) -> list[str]:
    """Where the evidence names only a resource, the pod may be on any device of its node."""
    devices = {name for name in pod.devices if not is_gpu(name)}
    for device, readings in history.items():
        holders = {(h.namespace, h.pod) for ms, each in readings if ms >= since_ms for h in each.holders}
        if (namespace, pod.name) in holders or any(map(is_gpu, pod.devices)):
            devices.add(device)
    return sorted(devices)


def _check_idle(pod: ActionPod, readings: list[tuple[int, Reading]], since_ms: int, threshold: float) -> None:
    for time_ms, reading in readings:
        activity = activity_of(reading.values)
        if time_ms >= since_ms and activity >= threshold:
            raise Refusal(
                "gpu_busy",
                f"{reading.device} of {pod.name} was {activity:.0%} active at {format_time(time_ms)}",
            )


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
    times_ms, energy_mj, flat_since_ms, frozen_ms = [], None, 0, LATEST_MS
    for time_ms, reading in readings:
        values = reading.values
        if "energy_mj" in values and values["energy_mj"] != energy_mj:
            energy_mj, flat_since_ms, frozen_ms = values["energy_mj"], time_ms, time_ms + gap_ms
        elif "energy_mj" in values:
            frozen_ms = flat_since_ms + min(gap_ms, FROZEN_AFTER_MS)
        if sees_compute(values, is_instance=bool(reading.instance)):
            times_ms.append(time_ms)
    # A powered card always draws energy. While its counter is flat, the exporter repeats an old reading.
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
