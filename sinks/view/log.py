"""The log of actions: what the policies and the reaper did, and what people asked for."""

from bisect import bisect_right, insort
from operator import attrgetter
from sys import intern

from msgspec import Struct

from common.times import SECOND_MS, floor_to, format_time, parse_time
from schemas.events.actions import ActionEvent
from schemas.records.control import (
    AboutWorkload,
    ControlRecord,
    Dismissed,
    Edited,
    Paused,
    ReclaimNow,
    Restore,
    Snoozed,
)
from schemas.records.ownership import workload_title
from sinks.reaper.pause import original

MOST_ENTRIES = 50_000

_order = attrgetter("time_ms", "rank", "id")
# Of one minute, the older steps of a spell come first.
_RANKS = {"closed": -1, "planned": 1, "refused": 2, "applied": 3, "served": 4, "missed": 4}


class LogEntry(Struct, kw_only=True, gc=False):
    id: str
    time_ms: int
    type: str
    summary: str
    rank: int = 0
    action: str | None = None
    reason: str | None = None
    namespace: str | None = None
    kind: str | None = None
    name: str | None = None
    team: str | None = None
    rule: str | None = None
    by: str | None = None
    gpus: float | None = None
    cost_per_hour: str | None = None
    currency: str | None = None


class Log:
    def __init__(self) -> None:
        self.cut_at_ms = 0  # nothing up to then is kept, for lack of room
        self._entries: list[LogEntry] = []  # oldest first
        self._ids: set[str] = set()

    def take_event(self, event: ActionEvent) -> None:
        action, kind = event.data, intern(event.type_name().rpartition(".")[2])
        self._add(
            LogEntry(
                id=event.id,
                time_ms=parse_time(event.time),
                type=kind,
                rank=_RANKS.get(kind, 0),
                summary=f"{action.summary} {action.advice}"
                if kind == "missed" and action.advice
                else action.summary,
                action=action.action,
                reason=action.reason,
                namespace=action.namespace,
                kind=action.owner.kind,
                name=action.owner.name,
                team=action.team,
                rule=action.rule.name,
                by=action.by,
                gpus=action.gpus,
                cost_per_hour=action.cost_per_hour,
                currency=action.currency,
            )
        )

    def take_record(self, record: ControlRecord) -> None:
        if isinstance(record, Paused):
            if (first := original(record)) is None:
                return
            record = first
        if told := _told(record):
            entry = LogEntry(id=record.id, time_ms=record.sent_ms, type=told[0], summary=told[1])
            entry.by = record.by or None
            if isinstance(record, AboutWorkload):
                entry.namespace, entry.kind, entry.name = (
                    record.namespace,
                    record.owner.kind,
                    record.owner.name,
                )
            if isinstance(record, Snoozed | Paused | Dismissed):
                entry.reason = record.reason or None
            if isinstance(record, Edited):
                entry.rule = record.rule
            self._add(entry)

    def after(self, time_ms: int) -> list[LogEntry]:
        """Newest first."""
        return self._entries[self._count_until(time_ms) :][::-1]

    def _add(self, entry: LogEntry) -> None:
        if entry.id in self._ids or entry.time_ms <= self.cut_at_ms:
            return
        self._ids.add(entry.id)
        insort(self._entries, entry, key=_order)
        if len(self._entries) > MOST_ENTRIES:
            # All of that instant, so that what is left does not depend on the order of reading.
            self.cut_at_ms = self._entries[0].time_ms
            count = self._count_until(self.cut_at_ms)
            self._ids.difference_update(each.id for each in self._entries[:count])
            del self._entries[:count]

    def _count_until(self, time_ms: int) -> int:
        return bisect_right(self._entries, time_ms, key=attrgetter("time_ms"))


def _told(record: ControlRecord) -> tuple[str, str] | None:
    """Its type and summary, if it is something that a person did."""
    who = record.by or "Somebody"
    why = f": {record.reason}" if isinstance(record, Snoozed | Paused) and record.reason else ""
    match record:
        case Snoozed():
            until = format_time(floor_to(record.until_ms, SECOND_MS))
            return "snoozed", f"{who} snoozed {_title(record)} until {until}{why}."
        case ReclaimNow():
            return "reclaim_requested", f"{who} asked to reclaim {_title(record)}."
        case Restore():
            return "restore_requested", f"{who} asked to restore {_title(record)}."
        case Paused():
            verb = "paused" if record.paused else "resumed"
            return verb, f"{who} {verb} the reaper{why}."
        case Edited():
            return "edited", record.summary()
        case Dismissed(reason=""):
            return "brought_back", f"{who} brought back the advice {record.item}."
        case Dismissed():
            return "dismissed", f"{who} dismissed the advice {record.item}: {record.reason}."
    return None


def _title(record: AboutWorkload) -> str:
    return workload_title(record.namespace, record.owner)
