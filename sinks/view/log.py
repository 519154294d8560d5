"""The log of actions: what the policies and the reaper did, and what people asked for."""

from bisect import bisect_right, insort
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from common.interning import intern
from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, floor_to, format_time, parse_time
from schemas.events.actions import ActionEvent
from schemas.records.control import (
    AboutWorkload,
    Acted,
    ControlRecord,
    Dismissed,
    Edited,
    Paused,
    ReclaimNow,
    Restore,
    Snoozed,
)
from schemas.records.objects import key_of
from schemas.records.ownership import Owner, Patched, workload_key, workload_title
from schemas.settings.policies import Rule
from sinks.reaper.pause import original

MOST_ENTRIES = 50_000

_CLOCKS_APART_MS = 5 * SECOND_MS

_order = attrgetter("time_ms", "rank", "id")
# Of one minute, the older steps of a spell come first.
_RANKS = {"closed": -1, "planned": 1, "refused": 2, "applied": 3, "served": 4, "missed": 4}
# These repeat who asked for the step, but are not that person's doing.
_FALLOWS_OWN = ("closed", "withheld", "refused")
# By when a request has had its answer if it gets any, and what is known of one that gets none.
_UNANSWERED = {
    "reclaim_requested": (
        15 * MINUTE_MS,
        "reclaim {}: it had ended or had no rule, or the request did not reach the policies in time",
    ),
    "restore_requested": (
        HOUR_MS + 5 * MINUTE_MS,
        "restore {}: no action was in force that could be undone, or no reaper was running",
    ),
}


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
    list_price: bool = False
    # The rest is of events alone.
    spell: str = ""
    trigger: str = ""
    will_retry: bool = False
    pods: tuple[str, ...] = ()  # by name
    pod_uid: str = ""  # of the first
    person: str | None = None
    framework: str | None = None
    whole_rule: Rule | None = None
    for_job: str = ""  # namespace/name
    spawner: str | None = None
    patched: Patched | None = None
    search_text: str = ""  # for whoever searches the log to fill in

    @property
    def workload(self) -> str:
        """Its key, if the entry is about one."""
        return workload_key(self.namespace, Owner(self.kind or "", self.name or "")) if self.namespace else ""

    def answers(self, request: "LogEntry") -> bool:
        if request.type == "reclaim_requested":
            return (
                self.type in ("planned", "withheld", "closed")
                and self.trigger == "request"
                and self.time_ms >= request.time_ms
            )
        is_answer = self.type in ("restored", "reverted") or self.reason == "not_restored"
        return is_answer and self.time_ms >= request.time_ms - _CLOCKS_APART_MS


class Log:
    def __init__(self) -> None:
        self.cut_at_ms = 0  # nothing up to then is kept, for lack of room
        self._entries: list[LogEntry] = []  # oldest first
        self._ids: set[str] = set()
        self._of_workload: dict[str, list[LogEntry]] = {}  # likewise
        self._requests: dict[str, LogEntry] = {}  # by id, until they are known to have an outcome
        self._stopped_ms: dict[str, int] = {}  # by pod UID, when the reaper acted on it
        self._snoozes: dict[str, Snoozed] = {}  # as their `keep_in` has them
        self._rules: dict[Rule, Rule] = {}  # so that entries share them

    def take_event(self, event: ActionEvent) -> LogEntry:
        action, kind = event.data, intern(event.type_name().rpartition(".")[2])
        time_ms, job = parse_time(event.time), action.for_job
        if kind == "applied":
            self._note_stop((pod.uid for pod in action.pods), parse_time(action.due or event.time))
        entry = LogEntry(
            id=event.id,
            time_ms=time_ms,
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
            by=None if kind in _FALLOWS_OWN else action.by,
            gpus=action.gpus or None,
            cost_per_hour=action.cost_per_hour,
            currency=action.currency,
            list_price=action.list_price,
            spell=action.spell,
            trigger=action.trigger,
            will_retry=action.will_retry,
            pods=tuple(intern(pod.name) for pod in action.pods),
            pod_uid=action.pods[0].uid if action.pods else "",
            person=action.person,
            framework=action.framework,
            whole_rule=self._rules.setdefault(action.rule, action.rule),
            for_job=key_of(job.namespace, job.name) if job else "",
            spawner=action.spawner,
            patched=action.patched,
        )
        self._add(entry)
        return entry

    def take_record(self, record: ControlRecord) -> None:
        if isinstance(record, Paused):
            if (first := original(record)) is None:
                return
            record = first
        if isinstance(record, Acted):
            self._note_stop(record.pod_uids, record.sent_ms)
        if told := self._snoozed(record) if isinstance(record, Snoozed) else _told(record):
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
        return self._shown(reversed(self._entries[self._count_until(time_ms) :]))

    def about(self, key: str) -> list[LogEntry]:
        """One workload's, newest first."""
        return self._shown(reversed(self._of_workload.get(key, ())))

    def workloads(self) -> Iterable[str]:
        return self._of_workload.keys()

    def last_event(self, key: str) -> LogEntry | None:
        return next((each for each in reversed(self._of_workload.get(key, ())) if each.spell), None)

    def has_stopped(self, pod_uid: str) -> bool:
        return pod_uid in self._stopped_ms

    def for_job(self, *keys: str) -> list[LogEntry]:
        """Of the workloads that were to make room for a job with such a namespace/name, newest first."""
        return self._shown(each for each in reversed(self._entries) if each.for_job and each.for_job in keys)

    def last_naming(self, namespace: str, pod: str) -> LogEntry | None:
        named = (each for each in reversed(self._entries) if pod in each.pods and each.namespace == namespace)
        return next(named, None)

    def unanswered(self) -> dict[str, LogEntry]:
        """By workload, the latest request for a reclaim or a restore that waits for its outcome."""
        waiting = sorted(filter(self._waits, self._requests.values()), key=_order)
        return {each.workload: each for each in waiting}

    def move_on(self, until_ms: int) -> None:
        """Gives an outcome to requests that will get no other. It must have all events up to then."""
        self._snoozes = {key: each for key, each in self._snoozes.items() if each.kept_until_ms > until_ms}
        self._requests = {key: each for key, each in self._requests.items() if self._waits(each)}
        for request in list(self._requests.values()):
            patience_ms, words = _UNANSWERED[request.type]
            if request.time_ms + patience_ms <= until_ms:
                del self._requests[request.id]
                title = f"{request.kind} {request.namespace}/{request.name}"
                self._add(
                    LogEntry(
                        id=f"{request.id}/dropped",
                        time_ms=request.time_ms + patience_ms,
                        type="dropped",
                        summary=f"Nothing came of the request to {words.format(title)}.",
                        namespace=request.namespace,
                        kind=request.kind,
                        name=request.name,
                    )
                )

    def _snoozed(self, record: Snoozed) -> tuple[str, str]:
        """It says what the record came to, beside those before it."""
        who, title, until = record.by or "Somebody", _title(record), _second(record.until_ms)
        before = self._snoozes.get(workload_key(record.namespace, record.owner))
        if (counts := record.keep_in(self._snoozes)).id != record.id:
            stays = f"it stays snoozed until {_second(counts.until_ms)}"
            why = stays if counts.until_ms >= record.until_ms else "a later request has replaced that"
            return "snoozed", f"{who} asked to snooze {title} until {until}, but {why}."
        why = f": {record.reason}" * bool(record.reason)
        if record.until_ms <= record.sent_ms:
            return "snooze_lifted", f"{who} lifted the snooze of {title}{why}."
        is_shorter = before is not None and record.replaces and before.until_ms > record.until_ms
        instead = f", in place of {_second(before.until_ms)}" if before and is_shorter else ""
        return "snoozed", f"{who} snoozed {title} until {until}{instead}{why}."

    def _waits(self, request: LogEntry) -> bool:
        is_answered = any(each.answers(request) for each in self._of_workload.get(request.workload, ()))
        return request.id in self._ids and not is_answered

    def _note_stop(self, uids: Iterable[str], time_ms: int) -> None:
        for uid in uids:
            self._stopped_ms[uid] = min(time_ms, self._stopped_ms.get(uid, time_ms))

    def _shown(self, entries: Iterable[LogEntry]) -> list[LogEntry]:
        """The fold closes a spell when its pods go. If the reaper has stopped them, that is no news."""
        stopped_ms = self._stopped_ms
        return [
            each
            for each in entries
            if each.type != "closed" or each.time_ms < stopped_ms.get(each.pod_uid, each.time_ms + 1)
        ]

    def _add(self, entry: LogEntry) -> None:
        if entry.id in self._ids or entry.time_ms <= self.cut_at_ms:
            return
        self._ids.add(entry.id)
        insort(self._entries, entry, key=_order)
        if key := entry.workload:
            insort(self._of_workload.setdefault(key, []), entry, key=_order)
        if entry.type in _UNANSWERED:
            self._requests[entry.id] = entry
        if len(self._entries) > MOST_ENTRIES:
            self._cut()

    def _cut(self) -> None:
        """All of the oldest instant, so that what is left does not depend on the order of reading."""
        self.cut_at_ms = self._entries[0].time_ms
        count = self._count_until(self.cut_at_ms)
        for entry in self._entries[:count]:
            self._ids.remove(entry.id)
            if key := entry.workload:
                del self._of_workload[key][0]
                if not self._of_workload[key]:
                    del self._of_workload[key]
        del self._entries[:count]
        if len(self._stopped_ms) > 2 * MOST_ENTRIES:
            oldest_ms = self.cut_at_ms - HOUR_MS
            self._stopped_ms = {uid: ms for uid, ms in self._stopped_ms.items() if ms > oldest_ms}

    def _count_until(self, time_ms: int) -> int:
        return bisect_right(self._entries, time_ms, key=attrgetter("time_ms"))


def _told(record: ControlRecord) -> tuple[str, str] | None:
    """Its type and summary, if it is something that a person did."""
    who = record.by or "Somebody"
    why = f": {record.reason}" if isinstance(record, Paused) and record.reason else ""
    match record:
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


def _second(time_ms: int) -> str:
    return format_time(floor_to(time_ms, SECOND_MS))


def _title(record: AboutWorkload) -> str:
    return workload_title(record.namespace, record.owner)
