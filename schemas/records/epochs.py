"""Which batches of a connector's partition count, judged by the partition's own messages.

Each run of a connector marks its batches with an epoch, higher than any before it. From its first
batch on, those of earlier runs are void. The order of the log decides, so the worker, a replay and
the next run all come to the same result. Kafka's transactions fence in this way too, but leave holes in the
offsets, which is how lost input is found, and the SQLite bus has none.
"""

import secrets
from typing import Any

from msgspec import Struct

from common.times import DAY_MS, format_time
from schemas.records.batches import Batch, Fence

LONGEST_OUTAGE_MS = 31 * DAY_MS  # a longer leap is taken for a wrong clock
_TIE_BITS = 20


class Heartbeat(Struct):
    """A reaper's. The one with the highest epoch acts."""

    epoch: int


def new_epoch(end_offset: int) -> int:
    """The random part decides between runs that start at the same moment."""
    return (end_offset + 1) << _TIE_BITS | secrets.randbits(_TIE_BITS)


def is_superseded(batch: Batch[Any], epoch: int) -> bool:
    return 0 < batch.epoch < epoch


def vouches(batch: Batch[Any], offset: int) -> Fence | None:
    """Up to where the batches of this one's run are known to count, whether or not it does itself."""
    held = batch.held
    return held if held and 0 < batch.epoch >> _TIE_BITS <= held.offset <= offset else None


def objection(batch: Batch[Any], offset: int, epoch: int, passed_ms: int) -> str | None:
    """Why a batch cannot follow those that have brought its partition to `epoch` and `passed_ms`."""
    if (epoch and not batch.epoch) or batch.epoch >> _TIE_BITS > offset + 1:
        return "the batch is not from the connector that writes this partition"
    # A recording has no epoch, and may be silent for any time.
    if batch.epoch and 0 < passed_ms < batch.watermark_ms - LONGEST_OUTAGE_MS:
        return (
            f"time leaps from {format_time(passed_ms)} to {format_time(batch.watermark_ms)}, by more than "
            f"{LONGEST_OUTAGE_MS // DAY_MS} days. Set the connector's clock right. "
            "If it is right, see 'Lost input' in docs/operations.md."
        )
    return None
