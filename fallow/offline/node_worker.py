"""Folds some nodes' columns, a step of time after another. This is all that a second process loads."""

import gc
import os
import pickle
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cramjam
import msgspec

from connectors.recording.columns import StoredSamples
from connectors.recording.period import Period
from schemas.records.batches import encode_timed
from schemas.records.lifecycle import LifecycleRecord
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold

Changes = dict[int, list[msgspec.Raw]]  # lifecycle records, by minute
Outputs = list[tuple[int, bytes]]  # encoded, each with its time, oldest first

SHARE_FILE = "share"

_decode = msgspec.json.Decoder(dict[int, list[LifecycleRecord]]).decode


class Share(NamedTuple):
    changes: dict[str, list[bytes]]  # by node, as `by_step` gives them
    shelves: dict[str, StoredSamples]
    rules: list[LifecycleRecord]
    steps: list[Period]
    sampled: Period


def by_step(changes: Changes, steps: list[Period]) -> list[bytes]:
    """Compressed, since a worker holds those of the whole period."""
    parts: list[Changes] = [{} for _ in steps]
    ends_ms = [step.end_ms for step in steps]
    for minute_ms, records in changes.items():
        parts[bisect_right(ends_ms, minute_ms)][minute_ms] = records
    return [bytes(cramjam.lz4.compress_block(msgspec.json.encode(part))) for part in parts]


def fold_share(share: Share) -> Iterator[dict[str, Outputs]]:
    """For each step, by node."""
    folds = {node: NodeFold() for node in share.changes}
    for fold in folds.values():
        fold.step(0, share.rules)
    for number in range(len(share.steps)):
        yield {node: _fold_node(fold, node, share, number) for node, fold in folds.items()}


def _fold_node(fold: NodeFold, node: str, share: Share, number: int) -> Outputs:
    step, changes = share.steps[number], _decode(cramjam.lz4.decompress_block(share.changes[node][number]))
    read = max(step.start_ms, share.sampled.start_ms), min(step.end_ms, share.sampled.end_ms)
    columns = share.shelves[node].columns(*read) if node in share.shelves else []
    return list(encode_timed(fold_columns(fold, Stored(node, changes, columns, *step))))


def serve(folder: Path, objects_between_collections: int) -> None:
    """Both sides write to files, and then send a line. So neither waits for the other to read."""
    gc.set_threshold(objects_between_collections)
    if not sys.stdin.readline():
        return
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        for number, outputs in enumerate(fold_share(pickle.loads((folder / SHARE_FILE).read_bytes()))):
            (folder / str(number)).write_bytes(pickle.dumps(outputs))
            print(number, flush=True)
    except OSError as error:
        sys.exit(f"error: {error}")
    os._exit(0)  # to free each object first would take a core from the parent


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
