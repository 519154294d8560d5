"""Findings and reclaims on real utilisation: the Stable Diffusion serving pods of Alibaba's GenTD26 trace."""

import csv
import gzip
from collections import defaultdict

import msgspec
import pytest

from fallow.backtest.figures import column_of
from fallow.backtest.trial import Trial
from schemas.events import Event
from tests.support import objects
from tests.support.scene import Scene, minute_of, ms

# Nearly all of the trace's idle hours fall in this stretch.
FIRST_MINUTE, MINUTES = 15 * 60, 7 * 60
# Counted on all of the raw samples: of 207 runs under 5% that lasted an hour, 103 resumed within the next.
WOKE_SHARE = 0.498


@pytest.fixture(scope="module")
def replayed(tmp_path_factory, test_data):
    scene = Scene(tmp_path_factory.mktemp("trace"))
    scene.config["policies"] = [{"reclaim_after": "1h", "evict_bare_pods": True}]
    with gzip.open(test_data / "genai" / "pod_gpu_duty_cycle_anon.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    first_seconds = min(float(row["timestamp_anon"]) for row in rows) + FIRST_MINUTE * 60
    busy_minutes = defaultdict(list)
    for row in rows:
        name, minute = row["container_ip"], (float(row["timestamp_anon"]) - first_seconds) / 60
        if not 0 <= minute < MINUTES:
            continue
        if name not in busy_minutes:
            scene.node(name)
            scene.pod(f"serving/{name}", name)
        busy_minutes[name] += [minute] * (float(row["value"]) >= 5)
        labels = objects.card_labels(name, 0, f"serving/{name}")
        scene.lines += objects.dcgm_lines(labels, {"DEV_GPU_UTIL": row["value"]}, ms(minute))
    return scene.replay(MINUTES), busy_minutes


def test_no_idle_finding_covers_a_busy_sample(replayed):
    result, busy_minutes = replayed
    spells = {}
    for event in result.told("idle"):
        if event["finding"] == "idle":
            # A closing is decided by the minute before it, which is no longer idle.
            until = event["minute"] - 1 if event["type"] == "closed" else MINUTES
            spells[event["pod"], minute_of(event["since"])] = until
    assert len(spells) > 100
    for (pod, since), until in spells.items():
        assert not [minute for minute in busy_minutes[pod] if since <= minute < until], pod
    assert result.cost() == len(busy_minutes) * MINUTES // 60


def test_about_half_of_the_pods_reclaimed_after_an_hour_would_have_woken(replayed):
    result, busy_minutes = replayed
    trial = Trial(ms(MINUTES))
    for event in result.events:
        trial.add(msgspec.convert(event, Event))
    column = column_of("hourly", trial)
    assert column.total.reclaim.decisions > 150
    assert column.total.reclaim.woke_share == pytest.approx(WOKE_SHARE, abs=0.05)
    for case in (case for case in column.decisions if case.outcome in ("woke", "stayed_idle")):
        start, busy = minute_of(case.time), busy_minutes[case.workload.rpartition("/")[2]]
        assert any(start <= minute < start + 60 for minute in busy) == (case.outcome == "woke"), case
