"""Compressed files of a topic's old messages, which keep the SQLite file of the topics small."""

import os
from pathlib import Path

import cramjam
import msgspec

from common.bus import Stored
from common.errors import FallowError
from connectors.files.atomic_write import replacing

_LEVEL = 9


def write_block(path: Path, messages: list[Stored]) -> None:
    """Returns once the file would outlast a loss of power, since its messages are then deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(cramjam.zstd.compress(msgspec.msgpack.encode(messages), level=_LEVEL))
    for folder in path.parents[:3]:  # the month's and the archive's may be new too
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_block(path: Path) -> list[Stored]:
    try:
        return msgspec.msgpack.decode(bytes(cramjam.zstd.decompress(path.read_bytes())), type=list[Stored])
    except (OSError, cramjam.DecompressionError, msgspec.DecodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise FallowError(
            f"cannot read {path}, which holds a part of the ledger's history: {why}. "
            "Put the file back, or restore a newer copy of the ledger."
        ) from error
