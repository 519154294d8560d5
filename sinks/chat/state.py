"""What is true now, as far as chat cares: the sum of the events and control records so far."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from common.times import DAY_MS, parse_time
from schemas.events.actions import NO_EFFECT, Action, ActionEvent, ActionMissed, ActionServed
from schemas.events.advice import AdviceEvent, AdviceReviewed
from schemas.events.budgets import BudgetAlert, BudgetEvent
from schemas.events.consolidation import ConsolidationAdvice, ConsolidationBlocked, ConsolidationEvent
from schemas.events.idle import IS_LOW_USE, IdleClosed, IdleEvent, OpenFinding
from schemas.events.stranded import StrandedClosed, StrandedEvent
from schemas.records.control import ControlRecord, Delivered, Dismissed, Paused, ReclaimNow, Restore, Snoozed
from schemas.records.ownership import workload_key
from sinks.advice_items import AdviceItems, ItemState
from sinks.chat.notice import Audience
from sinks.chat.store import Store
from sinks.deliveries import DRY_RUN, note_delivery
from sinks.reaper.pause import is_trip, overrules

_ENDED_KEPT_MS = 2 * DAY_MS
_APPLIED_KEPT_MS = 30 * DAY_MS  # and so for how long the restore button works
_BUDGET_KEPT_MS = 35 * DAY_MS  # a month may cross its budget by an invoice, weeks after its end
_UNDONE = ("reverted", "restored")


class ShownSpell(Struct):
    stage: str  # the last word of an event's type
    action: Action
    began_ms: int
    changed_ms: int
    trouble: str = ""  # what went wrong once the reaper had written to the cluster
    outcome: list[str] = field(default_factory=list)  # in words, whether the job that it was for has started
    is_missed: bool = False


class ShownWorkload(Struct):
    spells: dict[str, ShownSpell] = field(default_factory=dict)


class Alert(Struct, kw_only=True):
    """One episode of a stranded job, a blocked node or a stalled workload."""

    kind: Literal["stranded", "blocked", "stalled"]
    key: str
    name: str
    since_ms: int
    summary: str = ""
    details: list[str] = field(default_factory=list)
    audience: Audience | None = None  # None is the SRE channel
    pod_uids: set[str] = field(default_factory=set)
    ended_ms: int | None = None


class ChatState:
    def __init__(self, store: Store) -> None:
        self.workloads = store.shelf("workloads", ShownWorkload)
        self.findings = store.shelf("findings", OpenFinding)  # by pod UID
        self.alerts = store.shelf("alerts", Alert)
        self.budgets = store.shelf("budgets", BudgetAlert)  # by the event's id
        self.delivered_ms = store.shelf("delivered", int)  # by the spell that a receipt names
        self.snoozes = store.shelf("snoozes", Snoozed)  # by workload, like the next two
        self.reclaims = store.shelf("reclaims", ReclaimNow)
        self.restores = store.shelf("restores", Restore)
        self.selected = store.shelf("selected", bool)  # by namespace, whether its labels switch the reaper on
        self.breaker_ms = store.shelf("breaker", int)  # when it last tripped, and was last reset
        self._switch = store.shelf("switch", Paused)
        self.advice = AdviceItems(store.shelf("advice", ItemState), store.shelf("dismissals", Dismissed))

    def clear(self) -> None:
        for shelf in vars(self).values():
            shelf.clear()

    def take_action(self, event: ActionEvent) -> None:
        action, time_ms = event.data, parse_time(event.time)
        _check_times(action.since, action.due)
        stage = event.type_name().rpartition(".")[2]
        key = workload_key(action.namespace, action.owner)
        workload = self.workloads.get(key, ShownWorkload())
        if stage in ("warned", "withheld") and action.selected != self.selected.get(action.namespace, False):
            self.selected[action.namespace] = action.selected
        if isinstance(event, ActionServed | ActionMissed):
            if shown := workload.spells.get(action.spell):
                shown.outcome = list(filter(None, [action.summary, action.advice]))
                shown.is_missed = isinstance(event, ActionMissed)
                self.workloads[key] = workload
            return
        if action.spell not in workload.spells:  # nothing closes a `withheld`, but a later spell replaces it
            workload.spells = {
                name: each
                for name, each in workload.spells.items()
                if (each.stage, each.action.action) != ("withheld", action.action)
                or action.trigger == "request"
            }
        spell = workload.spells.setdefault(action.spell, ShownSpell(stage, action, time_ms, time_ms))
        if _may_follow(spell.stage, stage):
            spell.stage, spell.action, spell.changed_ms = stage, action, time_ms
        # The fold closes a spell whose pods were replaced, before or after the reaper gives up on it.
        if stage == "refused" and (spell.stage == "applied" or action.reason == NO_EFFECT):
            spell.trouble = action.summary
        self.workloads[key] = workload

    def take_finding(self, event: IdleEvent) -> None:
        finding, time_ms, since_ms = event.data, parse_time(event.time), parse_time(event.data.since)
        if not isinstance(event, IdleClosed):
            self.findings[finding.pod_uid] = event.data
        elif (known := self.findings.get(finding.pod_uid)) and known.finding == finding.finding:
            del self.findings[finding.pod_uid]
        if IS_LOW_USE[finding.finding]:
            return
        # One alert for all the ranks of a job.
        name = f"{finding.namespace}/{finding.workload or finding.pod}"
        alert = self._alert("stalled", name, name, since_ms)
        alert.summary, alert.audience = finding.summary, Audience(finding.namespace, finding.team)
        if isinstance(event, IdleClosed):
            alert.pod_uids.discard(finding.pod_uid)
        else:
            alert.pod_uids.add(finding.pod_uid)
        self._keep(alert, None if alert.pod_uids else time_ms)

    def take_stranded(self, event: StrandedEvent) -> None:
        job, time_ms = event.data, parse_time(event.time)
        name = f"{job.namespace}/{job.name}" if job.namespace else job.name
        alert = self._alert("stranded", f"{job.kind}/{name}/{job.uid}", name, parse_time(job.since))
        alert.summary = job.summary
        alert.details = [f"{each.namespace}/{each.pod}" for each in job.unblock]
        self._keep(alert, time_ms if isinstance(event, StrandedClosed) else None)

    def take_consolidation(self, event: ConsolidationEvent) -> None:
        if isinstance(event, ConsolidationAdvice):
            return
        node, time_ms = event.data, parse_time(event.time)
        alert = self._alert("blocked", node.node, node.node, parse_time(node.since))
        alert.summary = node.summary
        alert.details = [
            f"{each.kind} {each.namespace and each.namespace + '/'}{each.name} ({each.why.replace('_', ' ')})"
            for each in node.blockers
        ]
        self._keep(alert, None if isinstance(event, ConsolidationBlocked) else time_ms)

    def take_budget(self, event: BudgetEvent) -> None:
        _check_times(event.data.as_of)
        self.budgets[event.id] = event.data

    def take_advice(self, event: AdviceEvent) -> None:
        if not isinstance(event, AdviceReviewed):
            self.advice.take_event(event)

    def take_control(self, record: ControlRecord) -> None:
        match record:
            case Delivered():
                note_delivery(self.delivered_ms, record)
            case Snoozed():
                record.keep_in(self.snoozes)
            case ReclaimNow():
                self.reclaims[workload_key(record.namespace, record.owner)] = record
            case Restore():
                self.restores[workload_key(record.namespace, record.owner)] = record
            case Dismissed():
                self.advice.take_request(record)
            case Paused():
                if overrules(record, self._switch.get("position")):
                    self._switch["position"] = record
                if is_trip(record) or not record.paused:
                    key = "tripped" if record.paused else "reset"
                    self.breaker_ms[key] = max(record.sent_ms, self.breaker_ms.get(key, 0))

    def is_paused(self) -> bool:
        return "position" in self._switch and self._switch["position"].paused

    def stands(self, spell: ShownSpell) -> bool:
        """Whether its step is still to come, or still withheld."""
        if spell.stage == "withheld":
            return any(pod.uid in self.findings for pod in spell.action.pods)
        return spell.stage in ("warned", "planned", "refused")

    def expire(self, now_ms: int) -> None:
        self.advice.expire(now_ms)
        ended_before_ms = now_ms - _ENDED_KEPT_MS
        for key, workload in self.workloads.items():
            kept = {
                name: spell
                for name, spell in workload.spells.items()
                if self.stands(spell) or now_ms - spell.changed_ms < _kept_ms(spell, workload)
            }
            if not kept:
                del self.workloads[key]
            elif len(kept) < len(workload.spells):
                self.workloads[key] = ShownWorkload(kept)
        spells = {name for workload in self.workloads.values() for name in workload.spells}
        for name, sent_ms in self.delivered_ms.items():
            if name.removesuffix(DRY_RUN) not in spells and sent_ms < ended_before_ms:
                del self.delivered_ms[name]
        for key, alert in self.alerts.items():
            if alert.ended_ms and alert.ended_ms < ended_before_ms:
                del self.alerts[key]
        for key, budget in self.budgets.items():
            if parse_time(budget.as_of) < now_ms - _BUDGET_KEPT_MS:
                del self.budgets[key]
        for key, snooze in self.snoozes.items():
            if snooze.kept_until_ms < now_ms:
                del self.snoozes[key]
        for requests in (self.reclaims, self.restores):
            for key in requests:
                if requests[key].sent_ms < ended_before_ms:
                    del requests[key]

    def _alert(
        self, kind: Literal["stranded", "blocked", "stalled"], subject: str, name: str, since_ms: int
    ) -> Alert:
        key = f"{kind}/{subject}"
        return self.alerts.get(key) or Alert(kind=kind, key=key, name=name, since_ms=since_ms)

    def _keep(self, alert: Alert, ended_ms: int | None) -> None:
        if ended_ms is None:
            self.alerts[alert.key] = alert
        elif self.alerts.pop(alert.key, None):  # which frees the key for the next episode
            alert.ended_ms = ended_ms
            self.alerts[f"{alert.key}@{alert.since_ms}"] = alert


def has_come_back(spell: ShownSpell, spells: Iterable[ShownSpell]) -> bool:
    """Whether the spell ended in a reclaim, and the workload has had other pods since."""
    if (spell.stage, spell.action.action) != ("applied", "reclaim"):
        return False
    taken = {pod.uid for pod in spell.action.pods}
    later = (each for each in spells if each.began_ms > spell.changed_ms)
    return any(pod.uid not in taken for each in later for pod in each.action.pods)


def _kept_ms(spell: ShownSpell, workload: ShownWorkload) -> int:
    """A reclaim must not outlast the later spell which shows that it is over."""
    is_in_force = spell.stage == "applied" and not has_come_back(spell, workload.spells.values())
    return _APPLIED_KEPT_MS if is_in_force else _ENDED_KEPT_MS


def _may_follow(stage: str, next_stage: str) -> bool:
    """The fold and the reaper write independently, so their events can cross."""
    if stage in _UNDONE:
        return False
    if stage == "applied":
        return next_stage in _UNDONE
    return stage != "closed" or next_stage in ("applied", *_UNDONE)


def _check_times(*times: str | None) -> None:
    """So that a bad one makes a dead letter now, and not a failure each time that it is shown."""
    for time in times:
        if time is not None:
            parse_time(time)
