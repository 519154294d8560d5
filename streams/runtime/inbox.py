"""Holds one input partition's records until their minute can be folded, on disk if they run far ahead."""

import sqlite3
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import msgspec

from common.errors import FallowError
from common.times import LATEST_MS, MINUTE_MS, floor_to
from schemas.records.batches import MAX_MESSAGE_BYTES, VERSION, Batch
from schemas.records.dead_letters import DeadLetter
from schemas.records.epochs import is_superseded, objection
from schemas.records.fleet import Outage
from schemas.topics import source_of
from streams.runtime.validation import fault_of

# A topic with several writers must be read on for the slowest. Past both of these, the others wait on disk.
DRIFT_BYTES = 8 * 1024 * 1024
DRIFT_MS = 5 * MINUTE_MS


class Spill:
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


class Cursor(msgspec.Struct):
    """The first message that is not wholly folded, and each writer's watermark before it."""

    offset: int
    watermarks_ms: list[int]
    checksum: int | None = None  # of the message before it, to notice a topic that was made anew
    epoch: int = 0  # of the connector's newest run before it

    def of(self, writers: int) -> Self:
        """Only the fleet topic has several writers, one for each partition."""
        if len(self.watermarks_ms) != writers:
            raise FallowError(
                f"the checkpoints were made with kafka.partitions: {len(self.watermarks_ms)}, and the config "
                f"now has {writers}. See 'Changing the partitions' in docs/operations.md."
            )
        return self


class _Held(NamedTuple):
    writer: int
    watermark_ms: int
    newest_ms: int
    size_bytes: int
    checksum: int
    epoch: int


class _Version(msgspec.Struct):
    version: int


class Inbox:
    """Messages must be offered in order. One that was offered before is skipped."""

    def __init__(self, topic: str, partition: int, record_type: Any, cursor: Cursor) -> None:
        self.topic = topic
        self.partition = partition
        self.cursor = cursor
        self.held_bytes = 0
        self._watermarks_ms = list(cursor.watermarks_ms)
        self.watermark_ms = min(self._watermarks_ms)
        self._epoch = cursor.epoch
        self._held: deque[_Held] = deque()
        self._minutes: dict[int, list[Any]] = defaultdict(list)
        self._spill = Spill(record_type) if len(self._watermarks_ms) > 1 else None
        self._decode_batch = msgspec.json.Decoder(Batch[record_type]).decode
        self._decode_record = msgspec.json.Decoder(record_type).decode

    @property
    def next_offset(self) -> int:
        return self.cursor.offset + len(self._held)

    def offer(self, offset: int, message: bytes, folded_until_ms: int) -> list[DeadLetter]:
        checksum = zlib.crc32(message)
        last_checksum = self._held[-1].checksum if self._held else self.cursor.checksum
        if offset == self.next_offset - 1 and checksum != last_checksum:
            raise self.lost(f"has another message at offset {offset} than it had")
        if offset < self.next_offset:
            return []
        if offset > self.next_offset:
            raise self.lost(f"jumps from offset {self.next_offset} to {offset}")
        faults: list[tuple[str, bytes]] = []
        batch = self._admit(offset, message, faults)
        passed_ms, newest_ms = self._watermarks_ms[batch.writer], -1
        oldest_ms = max(passed_ms, folded_until_ms)
        minutes: dict[int, list[Any]] = defaultdict(list)
        if 0 < oldest_ms == passed_ms < batch.missed_until_ms:
            newest_ms = floor_to(passed_ms, MINUTE_MS)
            source, until_ms = source_of(self.topic), batch.missed_until_ms
            since_ms = min(batch.missed_from_ms or passed_ms, passed_ms)
            minutes[newest_ms].append(
                Outage(time_ms=newest_ms, source=source, since_ms=since_ms, until_ms=until_ms)
            )
        for record in batch.records:
            if record.time_ms > batch.watermark_ms:
                faults.append(("the record is newer than its batch's watermark", msgspec.json.encode(record)))
            elif fault := fault_of(record):
                faults.append((fault, msgspec.json.encode(record)))
            # Anything older than its writer's own promise is a repeat.
            elif record.time_ms >= oldest_ms:
                minutes[floor_to(record.time_ms, MINUTE_MS)].append(record)
                newest_ms = max(newest_ms, record.time_ms)
        self._watermarks_ms[batch.writer] = max(passed_ms, batch.watermark_ms)
        self.watermark_ms = min(self._watermarks_ms)
        self._keep(minutes)
        self._held.append(
            _Held(batch.writer, batch.watermark_ms, newest_ms, len(message), checksum, self._epoch)
        )
        self.held_bytes += len(message)
        return [DeadLetter.of(f"{self.topic}/{self.partition}", offset, *fault) for fault in faults]

    def lost(self, symptom: str) -> FallowError:
        return FallowError(
            f"{self.topic}/{self.partition} {symptom}. If a restart does not cure this, input was lost to "
            "retention or the topic was deleted: see 'Lost input' in docs/operations.md."
        )

    def first_minute_ms(self) -> int:
        on_disk = self._spill.minutes_ms if self._spill else ()
        return min(min(self._minutes, default=LATEST_MS), min(on_disk, default=LATEST_MS))

    def take(self, start_ms: int) -> list[Any]:
        records = self._minutes.pop(start_ms, [])
        return records + self._spill.take(start_ms) if self._spill else records

    def release(self, folded_until_ms: int) -> None:
        """Moves the cursor past the messages whose records are all folded."""
        while self._held and self._held[0].newest_ms < folded_until_ms:
            writer, watermark_ms, _, size_bytes, self.cursor.checksum, self.cursor.epoch = (
                self._held.popleft()
            )
            self.cursor.offset += 1
            self.cursor.watermarks_ms[writer] = max(self.cursor.watermarks_ms[writer], watermark_ms)
            self.held_bytes -= size_bytes

    def _keep(self, minutes: dict[int, list[Any]]) -> None:
        spill = self._spill if self.held_bytes >= DRIFT_BYTES else None
        for minute_ms, records in minutes.items():
            if spill and minute_ms > self.watermark_ms + DRIFT_MS:
                spill.put(minute_ms, records)
            else:
                self._minutes[minute_ms] += records

    def _admit(self, offset: int, message: bytes, faults: list[tuple[str, bytes]]) -> Batch[Any]:
        """The message's batch, or one that says nothing if it does not count."""
        batch = self._decode(message, faults)
        if batch and not is_superseded(batch, self._epoch):
            why = objection(batch, offset, self._epoch, self._watermarks_ms[batch.writer])
            if why is None:
                self._epoch = batch.epoch
                return batch
            faults.append((why, message))
        return Batch(VERSION, 0, 0, [])

    def _decode(self, message: bytes, faults: list[tuple[str, bytes]]) -> Batch[Any] | None:
        if len(message) > MAX_MESSAGE_BYTES:
            faults.append((f"the message is larger than {MAX_MESSAGE_BYTES // 2**20} MiB", message))
            return None
        try:
            try:
                batch: Batch[Any] = self._decode_batch(message)
                self._check_version(batch.version)
            except msgspec.ValidationError:
                self._check_version(msgspec.json.decode(message, type=_Version).version)
                batch = self._salvage(message, faults)
            if 0 <= batch.writer < len(self._watermarks_ms):
                return batch
            faults.append((f"there is no writer {batch.writer}", message))
        except (ValueError, RecursionError) as error:
            faults.append((f"not a batch of records: {error}", message))
        return None

    def _salvage(self, message: bytes, faults: list[tuple[str, bytes]]) -> Batch[Any]:
        """Decodes record by record, so that a bad one costs no other."""
        batch: Batch[Any] = msgspec.json.decode(message, type=Batch[msgspec.Raw])
        raw_records, batch.records = batch.records, []
        for raw in raw_records:
            try:
                batch.records.append(self._decode_record(raw))
            except ValueError as error:
                faults.append((str(error), bytes(raw)))
        return batch

    def _check_version(self, version: int) -> None:
        # Such a batch is not invalid, so skipping it would lose good records.
        if version > VERSION:
            raise FallowError(
                f"{self.topic}/{self.partition} holds records of version {version}, from a newer Fallow. "
                "Upgrade the workers before the connectors."
            )
