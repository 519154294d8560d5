"""Advice from the first half of a real serving trace, judged on its second half.

The trace is Alibaba's GenTD26, in the folder that FALLOW_TEST_DATA names. A half lasts under 12 hours,
so time is stretched until it is a day. The trace has no memory, so every pod is given little. It has no
owners either, so each pod is a Deployment of its own on an H100, with a minimum of one replica.
"""

import csv
import gzip
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from streams.advice.smaller import MOST_LOAD
from tests.support import objects
from tests.support.scene import Scene, ms

HALF_MINUTES = 25 * 60
_H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}

Series = dict[str, list[tuple[float, float]]]  # by pod: minutes and values


def read(name: str) -> Series:
    series: Series = defaultdict(list)
    with gzip.open(Path(os.environ["FALLOW_TEST_DATA"], "genai", f"{name}_anon.csv.gz"), "rt") as file:
        for row in csv.DictReader(file):
            series[row["container_ip"]].append((float(row["timestamp_anon"]) / 60, float(row["value"])))
    return {pod: sorted(own) for pod, own in series.items()}


def stretched(series: Series, first: float, factor: float) -> Series:
    return {pod: [((minute - first) * factor, value) for minute, value in own] for pod, own in series.items()}


def advise(percents: Series, folder: Path) -> list[dict[str, str]]:
    scene = Scene(folder)
    scene.config["max_sample_gap"] = "7m"  # the trace's usual gaps, stretched
    for name, own in percents.items():
        start, end = own[0][0], own[-1][0] + 2
        if start >= HALF_MINUTES:
            continue
        scene.node(name, labels=_H100)
        top = scene.add(objects.kube("apps/v1", "Deployment", f"serving/{name}", spec={"replicas": 1}))
        spec = {"scaleTargetRef": {"name": name}, "minReplicaCount": 1}
        scene.add(objects.kube("keda.sh/v1alpha1", "ScaledObject", f"serving/{name}", spec=spec))
        scene.pod(f"serving/{name}", name, owner=top, start=start, end=end if end < HALF_MINUTES else None)
        labels = objects.card_labels(name, 0, f"serving/{name}")
        for minute, percent in (each for each in own if each[0] < HALF_MINUTES):
            scene.lines += objects.dcgm_lines(
                labels, {"DEV_GPU_UTIL": percent, "DEV_FB_USED": 4000}, ms(minute)
            )
    items: list[dict[str, str]] = json.loads((scene.replay(HALF_MINUTES).folder / "advice.json").read_text())
    return items


def main() -> None:
    percents, requests = read("pod_gpu_duty_cycle"), read("pipeline_inference_data")
    first = min(own[0][0] for own in percents.values())
    factor = 2 * HALF_MINUTES / (max(own[-1][0] for own in percents.values()) - first)
    percents, requests = stretched(percents, first, factor), stretched(requests, first, factor)
    with tempfile.TemporaryDirectory() as folder:
        items = advise(percents, Path(folder))
    verdicts: dict[str, list[bool]] = {"scale_to_zero": [], "smaller_gpu": []}
    for item in (each for each in items if each["kind"] in verdicts):
        later = [percent for minute, percent in percents[item["name"]] if minute >= HALF_MINUTES]
        if item["kind"] == "scale_to_zero":
            has_served = any(minute >= HALF_MINUTES for minute, _ in requests.get(item["name"], ()))
            verdicts["scale_to_zero"].append(has_served or any(later))
        elif later:
            most_percent = 100 * MOST_LOAD * int(item["to"][0]) / 7
            verdicts["smaller_gpu"].append(np.percentile(later, 99, method="higher") > most_percent)
    print(f"{len(percents)} pods, with time stretched {factor:.2f} times")
    for kind, own in verdicts.items():
        print(f"{kind}: {sum(own)} of {len(own)} would have been regretted")


if __name__ == "__main__":
    main()
