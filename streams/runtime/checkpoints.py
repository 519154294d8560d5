"""Stores a stage's snapshot in a table of bytes, so that no crash or stale writer can spoil it.

A snapshot is cut into pieces under `partition/minute/digest/`, and sealed by `partition/minute/digest`,
which is written last. The digest is of the content, so a key's value never changes. A crash halfway
leaves pieces with no seal, and a worker that wakes from a freeze adds only older minutes.

Registers are most of a large cluster's state. Each checkpoint adds only a layer with their changes, and
its seal lists the layers that it stands on. A stage builds only on layers that it wrote itself, and deletes
nothing until it has sealed something newer. So one sealed checkpoint is always whole.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import cramjam
import msgspec

from common.bus import Bus
from common.errors import FallowError
from streams.runtime import checkpoint_deltas

FORMAT_VERSION = 3
PIECE_BYTES = 256 * 1024
MOST_LAYERS = 60


class _Blob(msgspec.Struct, array_like=True):
    name: str
    size_bytes: int

    def piece_keys(self) -> list[bytes]:
        return [f"{self.name}/{index}".encode() for index in range(-(-self.size_bytes // PIECE_BYTES))]

    def read(self, table: Mapping[bytes, bytes]) -> bytes:
        return bytes(cramjam.zstd.decompress(b"".join(table[key] for key in self.piece_keys())))


class _Seal(msgspec.Struct):
    version: int
    blobs: list[_Blob] = []  # the layers, oldest first, and then the rest of the snapshot


Chain = list[_Blob]  # the layers of one stage's last checkpoint


def save(
    table: Mapping[bytes, bytes], partition: int, minute_ms: int, snapshot: object, chain: Chain | None = None
) -> list[tuple[bytes, bytes | None]]:
    """The writes, in order. Give all snapshots of one fold the same `chain`, which starts empty."""
    chain = [] if chain is None else chain
    has_outgrown = len(chain) >= MOST_LAYERS or (
        chain and sum(each.size_bytes for each in chain[1:]) > chain[0].size_bytes
    )
    if has_outgrown or not _is_whole(table, chain):
        chain.clear()
    layer = checkpoint_deltas.take_layer(snapshot, whole=not chain)
    rest = msgspec.msgpack.encode(checkpoint_deltas.without_registers(snapshot))
    parts = [bytes(cramjam.zstd.compress(part, level=1)) for part in (layer, rest) if part]
    digest = hashlib.sha256(b"".join([msgspec.json.encode(chain), *parts])).hexdigest()[:16]
    name = f"{partition}/{minute_ms}/{digest}"
    blobs = [_Blob(f"{name}/{index}", len(part)) for index, part in enumerate(parts)]
    kept = {key for blob in chain for key in blob.piece_keys()}
    chain += blobs[:-1]
    return [
        *(
            (key, part[index * PIECE_BYTES : (index + 1) * PIECE_BYTES])
            for blob, part in zip(blobs, parts, strict=True)
            for index, key in enumerate(blob.piece_keys())
        ),
        (name.encode(), msgspec.json.encode(_Seal(FORMAT_VERSION, [*chain, blobs[-1]]))),
        *((key, None) for key in _keys(table, partition) if minute_of(key) < minute_ms and key not in kept),
    ]


def load(table: Mapping[bytes, bytes], partition: int, snapshot_type: Any, after_ms: int = -1) -> Any:
    """The partition's newest whole snapshot, or None if it has none of a minute after `after_ms`."""
    seals = [key for key in _keys(table, partition) if is_seal(key)]
    for key in reversed(seals):
        if minute_of(key) <= after_ms:
            return None
        name, seal = key.decode(), msgspec.json.decode(table[key], type=_Seal)
        if seal.version > FORMAT_VERSION:
            raise FallowError(
                f"checkpoint {name} has format {seal.version}, from a newer Fallow. Upgrade to open it."
            )
        # A stale writer's may stand on layers that its successor has deleted.
        if _is_whole(table, seal.blobs):
            *saved_layers, rest = (blob.read(table) for blob in seal.blobs)
            snapshot = msgspec.msgpack.decode(rest, type=snapshot_type)
            checkpoint_deltas.fill(snapshot, saved_layers)
            return snapshot
    if seals:
        raise FallowError(f"checkpoint {name} was replaced while it was being read. Start again.")
    return None


def prune(table: dict[bytes, bytes], partition: int) -> bool:
    """Drops what is older than the newest seal and is not needed by it. A follower may never see a deletion.

    Returns False, and drops nothing, if the table lacks part of that checkpoint.
    """
    keys = _keys(table, partition)
    if newest := next(filter(is_seal, reversed(keys)), None):
        blobs = msgspec.json.decode(table[newest], type=_Seal).blobs
        if not _is_whole(table, blobs):
            return False
        for key in set(keys).difference(*(blob.piece_keys() for blob in blobs)):
            if minute_of(key) < minute_of(newest):
                del table[key]
    return True


def newest_minute_ms(table: Mapping[bytes, bytes], partition: int) -> int | None:
    return max((minute_of(key) for key in _keys(table, partition) if is_seal(key)), default=None)


def is_seal(key: bytes) -> bool:
    return key.count(b"/") == 2


def minute_of(key: bytes) -> int:
    return int(key.split(b"/")[1])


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


def _is_whole(table: Mapping[bytes, bytes], blobs: Iterable[_Blob]) -> bool:
    return all(table.get(key) for blob in blobs for key in blob.piece_keys())


def _keys(table: Mapping[bytes, bytes], partition: int) -> list[bytes]:
    """Those of the partition, oldest first."""
    prefix = f"{partition}/".encode()
    own = (key for key, value in table.items() if value and key.startswith(prefix))
    return sorted(own, key=lambda key: (minute_of(key), key))
