"""Keeps records on disk while they are too far ahead to wait in memory."""

import sqlite3
import weakref
import zlib
from collections.abc import Collection
from typing import Any

import msgspec


class Overflow:
    """Nothing here must last: after a restart the records are read from their topic again."""

    def __init__(self, record_type: Any) -> None:
        self._decode = msgspec.json.Decoder(list[record_type]).decode
        self._minutes_ms: set[int] = set()
        # With no name it is a temporary file, which goes with the process however that ends.
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE waiting (minute_ms INTEGER, records BLOB);"
            "CREATE INDEX by_minute ON waiting (minute_ms);"
        )

    @property
    def minutes_ms(self) -> Collection[int]:
        return self._minutes_ms

    def put(self, minute_ms: int, records: list[Any]) -> None:
        packed = zlib.compress(msgspec.json.encode(records), level=1)
        self._db.execute("INSERT INTO waiting VALUES (?, ?)", (minute_ms, packed))
        self._minutes_ms.add(minute_ms)

    def take(self, minute_ms: int) -> list[Any]:
        self._minutes_ms.discard(minute_ms)
        rows = self._db.execute("DELETE FROM waiting WHERE minute_ms = ? RETURNING records", (minute_ms,))
        return [record for (packed,) in rows for record in self._decode(zlib.decompress(packed))]
