"""Folds some nodes' columns, a step of time after another. This is all that a second process loads."""

import gc
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from connectors.recording.columns import StoredSamples
from connectors.recording.period import Period
from schemas.records.batches import encode_timed
from schemas.records.lifecycle import LifecycleRecord
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold

Changes = dict[int, list[bytes]]  # encoded lifecycle records, by minute
Outputs = list[tuple[int, bytes]]  # encoded, each with its time, oldest first

SHARE_FILE = "share"

_decode = msgspec.json.Decoder(LifecycleRecord).decode


class Share(NamedTuple):
    changes: dict[str, Changes]  # by node
    shelves: dict[str, StoredSamples]
    rules: list[LifecycleRecord]
    steps: list[Period]
    sampled: Period


def fold_share(share: Share) -> Iterator[dict[str, Outputs]]:
    """For each step, by node."""
    folds = {node: NodeFold() for node in share.changes}
    for fold in folds.values():
        fold.step(0, share.rules)
    for step in share.steps:
        yield {node: _fold_node(fold, node, share, step) for node, fold in folds.items()}


def _fold_node(fold: NodeFold, node: str, share: Share, step: Period) -> Outputs:
    changes = {
        minute_ms: list(map(_decode, records))
        for minute_ms, records in share.changes[node].items()
        if step.start_ms <= minute_ms < step.end_ms
    }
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
