"""The message of every input topic: many records, and how far their writer has come."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Generic, Protocol, TypeVar

import msgspec

from common.times import Instant

VERSION = 1
BATCH_BYTES = 256 * 1024
MAX_RECORD_BYTES = 640 * 1024  # so that a batch stays under a broker's default limit, even uncompressed
MAX_MESSAGE_BYTES = 16 * 1024 * 1024  # a larger one is not parsed


class Timed(Protocol):
    time_ms: int


R = TypeVar("R")


class Fence(msgspec.Struct):
    """Where a connector's run last made sure that the partition was its own, and the watermark there."""

    offset: Annotated[int, msgspec.Meta(ge=0)]
    watermark_ms: Instant


class Batch(msgspec.Struct, Generic[R], omit_defaults=True):
    """No record in it is newer than `watermark_ms`, and no record after it will be older."""

    version: int
    writer: int  # tells the writers of the fleet topic apart; 0 elsewhere
    watermark_ms: Instant
    records: list[R]
    # The rest is set by live connectors alone.
    epoch: Annotated[int, msgspec.Meta(ge=0)] = 0  # of the connector's run; see schemas/records/epochs.py
    partitions: int = 0  # that it spreads the nodes over
    missed_until_ms: Instant = 0  # it was out from the watermark before this batch until then
    held: Fence | None = None  # so that nobody has to read further back to know which batches count
    missed_from_ms: Instant = 0  # if it was out from earlier on, and did not know


def encode_timed(records: Iterable[Timed]) -> Iterator[tuple[int, bytes]]:
    return ((record.time_ms, msgspec.json.encode(record)) for record in records)


def pack(
    encoded: Iterable[tuple[int, bytes]],
    watermark_ms: int,
    writer: int = 0,
    *,
    epoch: int = 0,
    partitions: int = 0,
    missed_until_ms: int = 0,
    held: Fence | None = None,
    missed_from_ms: int = 0,
) -> Iterator[bytes]:
    """Packs (time, record) pairs, oldest first, into one batch or more.

    Only the last batch carries `watermark_ms`. The others promise no more than their own last
    record, so a writer that dies halfway has promised nothing that it did not send.
    """
    records: list[msgspec.Raw] = []
    size_bytes = 0
    for time_ms, record in encoded:
        records.append(msgspec.Raw(record))
        size_bytes += len(record)
        if size_bytes >= BATCH_BYTES:
            yield msgspec.json.encode(
                Batch(
                    VERSION,
                    writer,
                    time_ms,
                    records,
                    epoch,
                    partitions,
                    missed_until_ms,
                    held,
                    missed_from_ms,
                )
            )
            records, size_bytes, missed_until_ms, missed_from_ms = [], 0, 0, 0
    yield msgspec.json.encode(
        Batch(
            VERSION, writer, watermark_ms, records, epoch, partitions, missed_until_ms, held, missed_from_ms
        )
    )
