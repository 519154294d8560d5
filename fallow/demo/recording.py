"""Writes the simulated fleet in the formats of dcgm-exporter, the Kubernetes API and Karpenter."""

import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.times import MINUTE_MS
from connectors.fabric.store import add_tests
from fallow.demo.fleet import (
    CARD_MEMORY_MIB,
    CONFIG,
    DAY_MINUTES,
    FABRIC,
    FLEET,
    Load,
    SimulatedNode,
    SimulatedPod,
)
from fallow.demo.objects import START_MS, at, fleet_events
from fallow.demo.scheduling import karpenter_log, scheduling_events

_FABRIC = "fabric.json"


def write_demo(out: Path, fleet: Sequence[SimulatedNode] = FLEET) -> tuple[Path, Path]:
    """Returns the recording's folder, and its config. One that is there already is kept, with its edits."""
    folder, config = out / "recording", out / "fallow.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "cluster.jsonl").open("w", encoding="utf-8") as file:
        for minute, change, obj in sorted(
            [*scheduling_events(), *fleet_events(fleet)], key=lambda event: event[0]
        ):
            print(json.dumps({"time": at(max(minute, 0)), "type": change, "object": obj}), file=file)
    with gzip.open(folder / "dcgm.prom.gz", "wt", encoding="utf-8", compresslevel=1) as file:
        for minute in range(DAY_MINUTES):
            time_ms = START_MS + minute * MINUTE_MS
            file.write("".join(line for node in fleet for line in exposition(node, minute, time_ms)))
    (folder / "karpenter.log").write_text(
        "".join(f"{json.dumps(line)}\n" for line in karpenter_log()), "utf-8"
    )
    add_tests(out / _FABRIC, [FABRIC])
    if not config.exists():
        config.write_bytes(demo_config(out))
    return folder, config


def demo_config(out: Path) -> bytes:
    return f"{CONFIG}fabric_file: {json.dumps(str(out.resolve() / _FABRIC), ensure_ascii=False)}\n".encode()


def exposition(node: SimulatedNode, minute: int, time_ms: int) -> Iterator[str]:
    """What its exporter shows in that minute of the day."""
    if minute in node.exporter_down or not node.runs_in(minute):
        return
    # Of the pods that share a card, the exporter names only the last.
    holders = {device: pod for pod in node.pods if pod.runs_in(minute) for device in pod.devices}
    for device in range(len(node.mig_profiles) or node.cards):
        card = 0 if node.mig_profiles else device
        labels = f'gpu="{card}",UUID="GPU-{node.name}-{card}",device="nvidia{card}",Hostname="{node.name}"'
        if node.mig_profiles:
            labels += f',GPU_I_PROFILE="{node.mig_profiles[device]}",GPU_I_ID="{device + 1}"'
        if pod := holders.get(device):
            namespace, _, name = pod.name.partition("/")
            labels += f',container="main",namespace="{namespace}",pod="{name}"'
        load, memory_mib = Load(0), 0
        if pod and device not in pod.unused:
            load, memory_mib = pod.behaviour(minute), _memory_mib(node, device, pod, minute)
        values = _fields(load, minute, memory_mib)
        if node.mig_profiles:
            del values["DEV_GPU_UTIL"]
        for field, value in values.items():
            yield f"DCGM_FI_{field}{{{labels}}} {value} {time_ms}\n"


def _memory_mib(node: SimulatedNode, device: int, pod: SimulatedPod, minute: int) -> int:
    """A model stays loaded, whether or not it works."""
    if pod.memory_mib:
        return pod.memory_mib - 100 * (minute % 4)
    share = {"research": 0.85, "serving": 0.7, "search": 0.45, "notebooks": 0.2}[pod.name.partition("/")[0]]
    if node.mig_profiles:
        return round(share * 1024 * int(node.mig_profiles[device].partition(".")[2].removesuffix("gb")))
    return round(share * CARD_MEMORY_MIB[node.product])


def _fields(load: Load, minute: int, memory_mib: int) -> dict[str, float]:
    work = 0 if load.hung else load.percent / 100
    return {
        "DEV_GPU_UTIL": load.percent,
        "PROF_GR_ENGINE_ACTIVE": load.percent / 100 or 0.00004,
        "PROF_PIPE_TENSOR_ACTIVE": round(0.4 * work, 6),
        "PROF_DRAM_ACTIVE": round(0.3 * work, 6),
        "DEV_FB_USED": memory_mib,
        "DEV_POWER_USAGE": round(60 + 320 * work, 1),
        "DEV_TOTAL_ENERGY_CONSUMPTION": 46_000_000_000 + 6_000_000 * minute,
    }
