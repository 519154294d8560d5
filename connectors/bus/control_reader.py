"""Reads the control topic, and picks out what the fold needs."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import msgspec

from common.bus import Bus
from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS
from connectors.bus.reader import read_topic
from schemas.records.control import Acted, ControlRecord, Declined, Dismissed, ReclaimNow, Snoozed, Undone
from schemas.records.dead_letters import DeadLetter, Reject
from schemas.records.objects import Relayed, Reported
from schemas.topics import Topics

REQUEST_LASTS_MS = 10 * MINUTE_MS  # after that, whoever pressed the button may be at work again
_DECLINE_LASTS_MS = HOUR_MS
_PREPARED_LASTS_MS = HOUR_MS  # by then the savings fold has either met it or given its pods up


class _Head(msgspec.Struct):
    type: str
    id: str
    version: Annotated[int, msgspec.Meta(le=999)]  # beyond that it is garbage, which must stop nothing


class ControlReader:
    """Starts at the topic's beginning, since a snooze from weeks ago may still hold."""

    def __init__(self, bus: Bus, topics: Topics, reject: Reject) -> None:
        self._bus = bus
        self._topic = topics.control
        self._reject = reject
        self._offset = 0

    async def new_records(self) -> AsyncIterator[ControlRecord]:
        async for messages in read_topic(self._bus, self._topic, self._offset):
            for offset, _, value in messages:
                self._refuse_newer(value)
                self._offset = offset + 1
                try:
                    record: ControlRecord = msgspec.json.decode(value, type=ControlRecord)
                except (ValueError, RecursionError) as error:
                    self._reject(DeadLetter.of(f"{self._topic}/0", offset, str(error), value))
                else:
                    yield record

    def _refuse_newer(self, value: bytes) -> None:
        """It may be a pause or a snooze, which must not be skipped."""
        with suppress(ValueError, RecursionError):
            if (version := msgspec.json.decode(value, type=_Head).version) > 1:
                raise FallowError(
                    f"{self._topic} holds records of version {version}, from a newer Fallow. Upgrade."
                )


def relayed(record: ControlRecord, now_ms: int) -> Relayed | Reported | None:
    """None if the fold has no use for the record, or no longer has."""
    match record:
        case Snoozed():
            until_ms = record.kept_until_ms
        case ReclaimNow():
            until_ms = min(record.sent_ms, now_ms) + REQUEST_LASTS_MS
        case Declined():
            until_ms = min(record.sent_ms, now_ms) + _DECLINE_LASTS_MS
        case Acted() if now_ms < record.sent_ms + _PREPARED_LASTS_MS:
            return Reported(time_ms=now_ms, control=record)
        case Undone() | Dismissed():  # however old, since the saving or the item may still stand
            return Reported(time_ms=now_ms, control=record)
        case _:
            return None
    return Relayed(time_ms=now_ms, until_ms=until_ms, control=record) if now_ms < until_ms else None
