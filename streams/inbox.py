"""Holds one input partition's records until their minute can be folded."""

import zlib
from collections import defaultdict, deque
from typing import Any, NamedTuple

import msgspec

from schemas.batches import VERSION, Batch
from schemas.dead_letters import DeadLetter
from schemas.errors import FallowError
from schemas.times import LATEST_MS, MINUTE_MS, floor_to


class Cursor(msgspec.Struct):
    """The first message that is not wholly folded, and each writer's watermark before it."""

    offset: int
    watermarks_ms: list[int]
    checksum: int | None = None  # of the message before it, to notice a topic that was made anew


class _Held(NamedTuple):
    writer: int
    watermark_ms: int
    newest_ms: int
    size_bytes: int
    checksum: int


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
        self._held: deque[_Held] = deque()
        self._minutes: dict[int, list[Any]] = defaultdict(list)
        self._decode_batch = msgspec.json.Decoder(Batch[record_type]).decode
        self._decode_record = msgspec.json.Decoder(record_type).decode

    @property
    def next_offset(self) -> int:
        return self.cursor.offset + len(self._held)

    @property
    def watermark_ms(self) -> int:
        return min(self._watermarks_ms)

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
        batch = self._decode(message, faults)
        passed_ms, newest_ms = self._watermarks_ms[batch.writer], -1
        for record in batch.records:
            if record.time_ms > batch.watermark_ms:
                faults.append(("the record is newer than its batch's watermark", msgspec.json.encode(record)))
            # Anything older than its writer's own promise is a repeat.
            elif record.time_ms >= max(passed_ms, folded_until_ms):
                self._minutes[floor_to(record.time_ms, MINUTE_MS)].append(record)
                newest_ms = max(newest_ms, record.time_ms)
        self._watermarks_ms[batch.writer] = max(passed_ms, batch.watermark_ms)
        self._held.append(_Held(batch.writer, batch.watermark_ms, newest_ms, len(message), checksum))
        self.held_bytes += len(message)
        return [DeadLetter.of(f"{self.topic}/{self.partition}", offset, *fault) for fault in faults]

    def lost(self, symptom: str) -> FallowError:
        return FallowError(
            f"{self.topic}/{self.partition} {symptom}. If a restart does not cure this, input was lost to "
            "retention or the topic was deleted: see 'Lost input' in docs/operations.md."
        )

    def first_minute_ms(self) -> int:
        return min(self._minutes, default=LATEST_MS)

    def take(self, start_ms: int) -> list[Any]:
        return self._minutes.pop(start_ms, [])

    def release(self, folded_until_ms: int) -> None:
        """Moves the cursor past the messages whose records are all folded."""
        while self._held and self._held[0].newest_ms < folded_until_ms:
            writer, watermark_ms, _, size_bytes, self.cursor.checksum = self._held.popleft()
            self.cursor.offset += 1
            self.cursor.watermarks_ms[writer] = max(self.cursor.watermarks_ms[writer], watermark_ms)
            self.held_bytes -= size_bytes

    def _decode(self, message: bytes, faults: list[tuple[str, bytes]]) -> Batch[Any]:
        try:
            self._check_version(msgspec.json.decode(message, type=_Version).version)
            try:
                batch: Batch[Any] = self._decode_batch(message)
            except msgspec.ValidationError:
                batch = self._salvage(message, faults)
            if 0 <= batch.writer < len(self._watermarks_ms):
                return batch
            faults.append((f"there is no writer {batch.writer}", message))
        except (ValueError, RecursionError) as error:
            faults.append((f"not a batch of records: {error}", message))
        return Batch(VERSION, 0, 0, [])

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
