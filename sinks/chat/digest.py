"""The daily digest: for each channel, the pods that waste GPUs and that no warning covers."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct

from common.ids import derive_id
from common.times import SECOND_MS, parse_time, to_ms
from common.words import counted
from schemas.events.idle import IS_LOW_USE, OpenFinding
from schemas.settings.chat import ChatSettings
from sinks.chat.dry_run import DryRun
from sinks.chat.notice import Audience, Notice
from sinks.chat.state import ChatState
from sinks.chat.store import Store
from sinks.chat.wording import cost, moment

_MOST_ROWS = 10  # of each kind
_HEADINGS = {
    "idle": "Idle, with no step announced:",
    "underused": "Underused, so a smaller or a shared GPU may do:",
    "standby": "On standby by somebody's decision:",
}


class Edition(Struct):
    due_ms: int
    lines: dict[str, list[str]]  # by channel


class Digest:
    def __init__(
        self, store: Store, state: ChatState, chat: ChatSettings, dry_run: DryRun, cluster: str, began_ms: int
    ) -> None:
        self._editions = store.shelf("digest", Edition)
        self._state = state
        self._chat = chat
        self._dry_run = dry_run
        self._cluster = cluster
        self._zone = ZoneInfo(chat.time_zone)
        # With new state nobody knows whether today's has gone out, so the first is the next one due.
        self._editions.setdefault("latest", Edition(began_ms, {}))

    def notices(self, now_ms: int) -> Iterator[Notice]:
        """Those of the latest edition, which is written now if it is due. Missed days are skipped."""
        if self._chat.digest_at == "never":
            return
        if (due_ms := last_due_ms(self._chat, now_ms)) > self._editions["latest"].due_ms:
            self._editions["latest"] = Edition(due_ms, self._write())
        edition = self._editions["latest"]
        for channel, lines in edition.lines.items():
            yield Notice(
                id=derive_id(self._cluster, "digest", channel, edition.due_ms),
                kind="digest",
                audience=Audience(channel=channel),
                title=f"Daily digest of GPUs in {self._cluster} that do little or nothing",
                lines=lines,
                alarms={"digest"},
            )

    def _write(self) -> dict[str, list[str]]:
        spells = [
            spell
            for workload in self._state.workloads.values()
            for spell in workload.spells.values()
            if self._state.stands(spell)
        ]
        warned = {pod.uid for spell in spells if spell.stage != "withheld" for pod in spell.action.pods}
        advice = {pod.uid: spell.action.advice for spell in spells for pod in spell.action.pods}
        rows: dict[str, dict[tuple[str, str], list[OpenFinding]]] = defaultdict(lambda: defaultdict(list))
        for uid, each in self._state.findings.items():
            channel = self._dry_run.channel_of(Audience(each.namespace, each.team))
            if channel and IS_LOW_USE[each.finding] and uid not in warned:
                kind = "standby" if each.standby else each.finding
                rows[channel][kind, f"{each.namespace}/{each.workload or each.pod}"].append(each)
        return {channel: list(self._lines(own, advice)) for channel, own in rows.items()}

    def _lines(
        self, rows: dict[tuple[str, str], list[OpenFinding]], advice: dict[str, str | None]
    ) -> Iterator[str]:
        for kind, heading in _HEADINGS.items():
            named = [(name, pods) for (of_kind, name), pods in rows.items() if of_kind == kind]
            named.sort(key=lambda row: (-(_cost_per_hour(row[1]) or 0), -_gpus(row[1]), row[0]))
            if named:
                yield heading
            for name, pods in named[:_MOST_ROWS]:
                first = pods[0]
                since = moment(min(parse_time(pod.since) for pod in pods), self._zone)
                price = cost(_cost_per_hour(pods), first.currency, list_price=any(p.list_price for p in pods))
                why = f" ({first.standby_reason})" if first.standby_reason else ""
                row = f"• {name}: {counted(_gpus(pods), 'GPU')} since {since}{why}, {price}."
                yield f"{row} {advice.get(first.pod_uid) or ''}".rstrip()
            if rest := named[_MOST_ROWS:]:
                yield f"• and {len(rest)} more, with {counted(sum(_gpus(pods) for _, pods in rest), 'GPU')}."


def last_due_ms(chat: ChatSettings, now_ms: int, weekday: int | None = None) -> int:
    """When `digest_at` last came, on any day or on that one."""
    hour, minute = map(int, chat.digest_at.split(":"))
    at, zone = time(hour, minute), ZoneInfo(chat.time_zone)
    today = datetime.fromtimestamp(now_ms // SECOND_MS, zone).date()
    days = (today - timedelta(days=back) for back in range(8))
    times_ms = (to_ms(datetime.combine(day, at, zone)) for day in days if weekday in (None, day.weekday()))
    return next((time_ms for time_ms in times_ms if time_ms <= now_ms), 0)


def _gpus(pods: list[OpenFinding]) -> float:
    return sum(pod.gpus for pod in pods)


def _cost_per_hour(pods: list[OpenFinding]) -> Decimal | None:
    costs = [Decimal(pod.cost_per_hour) for pod in pods if pod.cost_per_hour is not None]
    return sum(costs, Decimal(0)) if len(costs) == len(pods) else None
