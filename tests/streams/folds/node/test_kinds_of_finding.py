"""Every kind of finding opens and closes on each path through the node fold, and is in every table."""

import ast
from collections import defaultdict
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest

from common.times import MINUTE_MS
from schemas.events.idle import IS_LOW_USE, Finding, IdleClosed, IdleOpened
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Node, Pod, Pool, Rules
from schemas.records.samples import Holder, Reading, Scrape
from schemas.records.scheduling import GPU
from streams.folds.node.fast import across_nodes as fast_path
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold
from streams.folds.node.state import NodeState
from streams.offline import steps
from tests.streams.folds.node.test_across_time import columns_of
from tests.support.scene import ms

KINDS = get_args(Finding)
ROOT = Path(__file__).parents[4]
WINDOW_MINUTES = 3
PHASE_MINUTES = 12  # so long that a fast path has stopped deciding

AT_WORK = {"graphics": 0.9, "tensor": 0.5, "dram": 0.5, "power_watts": 400.0, "memory_mib": 40_000.0}
# What a card reads that leads to each kind, where that differs from AT_WORK.
SCENES = {
    "idle": {"graphics": 0.0, "tensor": 0.0, "dram": 0.0, "power_watts": 70.0},
    "underused": {"graphics": 0.02, "tensor": 0.02},
    "stalled": {"tensor": 0.0, "dram": 0.0, "power_watts": 100.0},
}


def history(kind):
    """Each signal leaves the scene and comes back alone, so that no other's change prompts a decision."""
    assert kind in SCENES, f"add to SCENES what a card reads when it is {kind}"
    scene = AT_WORK | SCENES[kind]
    phases = [AT_WORK, scene]
    for signal in SCENES[kind]:
        phases += [scene | {signal: AT_WORK[signal]}, scene]
    phases.append(AT_WORK)
    start_ms, end_ms = ms(0), ms(len(phases) * PHASE_MINUTES)
    same = {"time_ms": start_ms, "node": "n"}
    rules = Rules(
        time_ms=start_ms,
        cluster="lab",
        threshold=0.05,
        window_minutes=WINDOW_MINUTES,
        max_sample_gap_ms=2 * MINUTE_MS,
        provisional_minutes=0,
    )
    inventory = {"cards": 1, "card_slices": 7, "pools": {GPU: Pool(1, 1)}}
    changes = [
        Node(**same, **inventory, sequence=1, uid="n", schedulable=True, price=None),
        Pod(**same, sequence=2, uid="a", namespace="ml", name="a", bound_ms=start_ms, requests={GPU: 1}),
    ]
    scrapes = []
    for time_ms in range(start_ms, end_ms, 30_000):
        values = phases[(time_ms - start_ms) // (PHASE_MINUTES * MINUTE_MS)] | {"energy_mj": float(time_ms)}
        scrapes.append(Scrape.of(time_ms, "n", [Reading("GPU-0", values, holders=(Holder("ml", "a"),))]))
    return rules, changes, scrapes, end_ms


def across_nodes(rules, changes, scrapes, end_ms):
    return [each for outputs in steps(NodeFold(), [rules, *changes, *scrapes], end_ms) for each in outputs]


def sample_by_sample(*history):
    with mock.patch.object(fast_path, "steady_exporter_of", return_value=None):
        return across_nodes(*history)


def across_time(rules, changes, scrapes, end_ms):
    fold = NodeFold()
    fold.step(0, [rules])
    with mock.patch.object(fast_path, "steady_exporter_of", return_value=None):
        return fold_columns(
            fold, Stored("n", {rules.time_ms: changes}, columns_of(scrapes), rules.time_ms, end_ms)
        )


def fold_by(path, kind):
    """The findings, and the starts of the minutes that were taken sample by sample."""
    with mock.patch.object(NodeState, "decide", autospec=True, side_effect=NodeState.decide) as decide:
        records = [each for each in path(*history(kind)) if isinstance(each, FindingRecord)]
    return records, {call.args[2] for call in decide.call_args_list}


@pytest.mark.parametrize("path", [sample_by_sample, across_nodes, across_time])
@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_and_closes(kind, path):
    records, slow_ms = fold_by(path, kind)
    is_slow = path is sample_by_sample
    own = {
        type(each.event)
        for each in records
        if each.event.data.finding == kind and (each.time_ms in slow_ms) == is_slow
    }
    remedy = "see verdict and _is_plainly_at_work" if is_slow else "moods_of must show what it depends on"
    assert own >= {IdleOpened, IdleClosed}, f"{path.__name__} does not open and close {kind}: {remedy}"
    assert records == fold_by(sample_by_sample, kind)[0], f"{path.__name__} misses a change: {remedy}"
    assert is_slow or max(slow_ms) < ms(PHASE_MINUTES), f"the scene for {kind} leaves {path.__name__}"


def test_every_table_by_kind_has_every_kind():
    tables = defaultdict(list)
    for package in ("connectors", "fallow", "schemas", "sinks", "streams"):
        for file in (ROOT / package).rglob("*.py"):
            if '"underused":' in (source := file.read_text(encoding="utf-8")):
                for table in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Dict)):
                    if "underused" in (keys := {getattr(key, "value", None) for key in table.keys}):
                        tables[file.relative_to(ROOT).as_posix()].append(keys)
    assert {"schemas/events/idle.py", "streams/folds/node/findings.py"} <= tables.keys()
    # The digest lists only low use.
    wanted = {"sinks/chat/digest.py": {kind for kind in KINDS if IS_LOW_USE.get(kind)}}
    lacking = {
        (file, kind) for file in tables for keys in tables[file] for kind in wanted.get(file, {*KINDS}) - keys
    }
    assert not lacking
