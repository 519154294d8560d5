"""Stores a stage's snapshot in a table of bytes, so that no crash or stale writer can spoil it.

A snapshot is cut into pieces under `partition/minute/digest/N`, and sealed by `partition/minute/digest`,
which is written last. The digest is of the content, so a key's value never changes. A crash halfway
leaves pieces with no seal, and a worker that wakes from a freeze adds only older minutes.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from schemas.bus import Bus
from schemas.errors import FallowError

FORMAT_VERSION = 1
PIECE_BYTES = 512 * 1024


class _Seal(msgspec.Struct):
    version: int
    pieces: int


def save(
    table: Mapping[bytes, bytes], partition: int, minute_ms: int, snapshot: object
) -> list[tuple[bytes, bytes | None]]:
    data = zlib.compress(msgspec.msgpack.encode(snapshot), level=1)
    name = f"{partition}/{minute_ms}/{hashlib.sha256(data).hexdigest()[:16]}"
    pieces = [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]
    return [
        *((f"{name}/{index}".encode(), piece) for index, piece in enumerate(pieces)),
        (name.encode(), msgspec.json.encode(_Seal(FORMAT_VERSION, len(pieces)))),
        *((key, None) for older_ms, key in _keys(table, partition) if older_ms < minute_ms),
    ]


def load(table: Mapping[bytes, bytes], partition: int, snapshot_type: Any) -> Any:
    """The partition's newest sealed snapshot, or None."""
    seals = [key for _, key in _keys(table, partition) if key.count(b"/") == 2]
    if not seals:
        return None
    name = seals[-1].decode()
    seal = msgspec.json.decode(table[seals[-1]], type=_Seal)
    if seal.version > FORMAT_VERSION:
        raise FallowError(
            f"checkpoint {name} has format {seal.version}, from a newer Fallow. Upgrade to open it."
        )
    try:
        data = b"".join(table[f"{name}/{index}".encode()] for index in range(seal.pieces))
    except KeyError:
        raise FallowError(f"checkpoint {name} was replaced while it was being read. Start again.") from None
    return msgspec.msgpack.decode(zlib.decompress(data), type=snapshot_type)


def apply(table: dict[bytes, bytes], key: bytes | None, value: bytes | None) -> None:
    """Keeps a copy of the table in step with a write to its topic."""
    if key and value:
        table[key] = value
    elif key:
        table.pop(key, None)


async def read_table(bus: Bus, topic: str, partitions: Iterable[int]) -> dict[bytes, bytes]:
    table: dict[bytes, bytes] = {}
    for partition in partitions:
        offset = 0
        while messages := await bus.fetch(topic, partition, offset):
            offset = messages[-1].offset + 1
            for message in messages:
                apply(table, message.key, message.value)
    return table


def _keys(table: Mapping[bytes, bytes], partition: int) -> list[tuple[int, bytes]]:
    """The partition's keys with their minutes, oldest first."""
    prefix = f"{partition}/".encode()
    return sorted(
        (int(key.split(b"/")[1]), key) for key, value in table.items() if value and key.startswith(prefix)
    )
