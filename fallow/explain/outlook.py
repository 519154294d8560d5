"""What happens next to a workload, and when, or why nothing will. It is cheap enough to ask of them all."""

from collections.abc import Iterator
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from common.times import (
    DAY_MS,
    LATEST_MS,
    MINUTE_MS,
    SECOND_MS,
    Timestamp,
    ceil_to,
    floor_to,
    format_time,
    parse_time,
)
from common.words import counted
from fallow.explain.holds import Hold, hold_of
from fallow.explain.known import Known
from schemas.events.actions import Action, Step, Trigger
from schemas.records.ownership import Owner, workload_key
from schemas.settings.policies import Rule
from sinks.reaper.quiet_hours import lead_ends_ms
from sinks.reaper.reaper import PATIENCE_MS
from sinks.view.log import LogEntry
from streams.cluster.pod_index import PodIndex
from streams.folds.fleet.reclaim.guards import obstacles
from streams.folds.fleet.reclaim.spells import Spell, due_ms_of
from streams.folds.fleet.reclaim.triggers import step_key_of, timed_steps
from streams.folds.fleet.reclaim.wording import for_whom
from streams.folds.fleet.reclaim.workloads import OwnedPods
from streams.rules.obstacles import Obstacle

# Of a workload's steps, the one whose kind comes first here speaks for it.
OutlookKind = Literal[
    "requested",  # somebody has asked for a reclaim, which the policies have yet to answer
    "due",  # the step's time has come, and the reaper has not answered yet
    "scheduled",  # the step comes at `due`, if nothing changes
    "refused",  # its time has come, and the reaper has held back
    "on_demand",  # only if a job waits for its GPUs
    "not_idle",  # it is at work or not measured, so no clock is running
    "withheld",  # never, while `reason` holds
    "reported",  # never: no rule has a step for it
    "waiting",  # for GPUs
    "stopped",  # by the reaper
    "restoring",
    "ended",
]

_RESTORING_MS = 5 * MINUTE_MS  # for a restored workload's pods to show
_SILENCE_MS = 3 * MINUTE_MS  # by then a running reaper has answered
_ORDER = {kind: place for place, kind in enumerate(get_args(OutlookKind))}
_AS_GOOD_AS_NEVER_MS = LATEST_MS - 2000 * DAY_MS  # so that a lead time still fits
_RESTLESS = "replica_not_idle"
_GATES = ("paused", "breaker", "dry_run")


class Outlook(Struct, frozen=True, kw_only=True):
    """What happens next."""

    kind: OutlookKind
    summary: str  # all of the rest, in sentences
    step: Step | None = None
    due: Timestamp | None = None  # when the step comes or came due
    warning: Timestamp | None = None  # when its owner is warned, if that is still to come
    hold: Hold | None = None  # the reaper changes nothing, whatever is due
    reason: str | None = None  # of what withholds or puts off the step, or of the reaper's refusal
    refusal: str | None = None  # the reaper's latest answer, once `due` has passed
    on_demand: bool = False  # a waiting job may take its GPUs sooner


_NO_RULE = Outlook(kind="reported", summary="No rule applies to it, so its findings are only reported.")
_NO_STEP = Outlook(kind="reported", summary="Its rule has no step, so its findings are only reported.")
_ONLY_TOLD = Outlook(kind="reported", step="notify", summary="Its rule only notifies, and stops nothing.")


class Forecast:
    """Of one minute."""

    def __init__(self, known: Known) -> None:
        self.known, self._log, self._now_ms = known, known.reclaims.log, known.until_ms
        self._spells = known.fleet.reclaim.spells.open
        self._why_paused = known.reclaims.switch.why_paused()
        self._requests = self._log.unanswered()
        self._holds: dict[str, tuple[Hold | None, str]] = {}
        self.acted = known.reclaims.standing.acted()
        cluster = known.fleet.cluster
        self._bound = cluster.view(PodIndex).of_owner
        self._waiting = {
            workload_key(pod.namespace, pod.owner or Owner("Pod", pod.name))
            for pod in cluster.pending_pods.values()
        }
        self._open_spells = {spell.action.spell for spell in self._spells.values() if spell.action.due}

    def of(self, key: str, unit: OwnedPods | None) -> Outlook:
        """`unit` is None if it has no running pod."""
        if unit is None or self.is_stopped(unit):
            return self._without_pods(key)
        steps = self.steps(unit)
        first = min(steps, key=lambda each: (_ORDER[each.kind], each.due or "", each.step != "reclaim"))
        if first.kind == "scheduled" and any(each.kind == "on_demand" for each in steps):
            sooner = " A waiting job may take its GPUs sooner."
            first = replace(first, on_demand=True, summary=first.summary + sooner)
        return self.with_hold(first, unit.namespace)

    def steps(self, unit: OwnedPods) -> list[Outlook]:
        """One for each way to a step, at least one, and as yet with no word of a pause or a dry run."""
        if (rule := unit.rule) is None:
            return [_NO_RULE]
        steps = [*self._requested(unit, rule)]
        steps += [self._timed(unit, rule, step, after_ms) for step, after_ms in timed_steps(rule).items()]
        return [*steps, self._demanded(unit, rule)] if rule.on_demand else steps or [_NO_STEP]

    def restoring(self) -> list[LogEntry]:
        """An entry for each workload whose pods may be about to come back."""
        recent = self._log.after(self._now_ms - _RESTORING_MS)
        asked = (each for each in self._requests.values() if each.type == "restore_requested")
        return [*asked, *(each for each in recent if each.type in ("restored", "reverted"))]

    def hold(self, namespace: str) -> tuple[Hold | None, str]:
        """With its sentence."""
        if namespace not in self._holds:
            self._holds[namespace] = hold_of(
                namespace, self._why_paused, is_dry_run=self.known.is_dry_run(namespace)
            )
        return self._holds[namespace]

    def hold_on(self, entry: LogEntry) -> Hold | None:
        """Of an entry of the log that announces a step which is still to come."""
        is_open = entry.type in ("warned", "planned") and entry.spell in self._open_spells
        return self.hold(entry.namespace or "")[0] if is_open else None

    def obstacles(self, unit: OwnedPods, step: Step, rule: Rule) -> Iterator[Obstacle]:
        """A snooze that has been lifted since the fold's minute is none."""
        for each in obstacles(unit, step, rule, self._now_ms):
            if each.reason != "snoozed" or unit.protections.snooze_at(self._now_ms):
                yield each

    def with_hold(self, outlook: Outlook, namespace: str) -> Outlook:
        if outlook.kind not in ("requested", "due", "scheduled", "refused", "on_demand"):
            return outlook
        hold, words = self.hold(namespace)
        if hold is None:
            return outlook
        is_said = outlook.kind == "refused" and outlook.reason in (
            ("dry_run",) if hold == "dry_run" else _GATES
        )
        return replace(outlook, hold=hold, summary=outlook.summary + f" {words}" * (not is_said))

    def why_no_request(self, unit: OwnedPods | None) -> str | None:
        """Why the fold would not grant a request to reclaim it now."""
        if unit is None or self.is_stopped(unit):
            return "it has no running pod"
        if unit.rule is None:
            return "no rule applies to it"
        if not unit.quiet_members("reclaim"):
            return "not all of its pods have been found idle"
        return next((each.words for each in self.obstacles(unit, "reclaim", unit.rule)), None)

    def _requested(self, unit: OwnedPods, rule: Rule) -> Iterator[Outlook]:
        request = self._requests.get(unit.key)
        spell = self._open_spell(unit, "reclaim", "request")
        if not (request or spell) or self.why_no_request(unit):
            return
        if request and request.type == "reclaim_requested" and not (spell and not spell.is_planned):
            summary = f"{request.by or 'Somebody'} has asked to reclaim it, and Fallow is checking that."
            yield Outlook(kind="requested", step="reclaim", summary=summary)
        elif spell:
            yield self.of_spell(spell)

    def _timed(self, unit: OwnedPods, rule: Rule, step: Step, after_ms: int) -> Outlook:
        if step == "share" and not unit.can_be_shared():
            words = "that takes one whole GPU, outside the shared pool, and a template that can change"
            return _never(unit, step, rule, Obstacle("not_shareable", words))
        lasting, passing, free_ms = self._first_obstacles(unit, step, rule)
        clock_ms = unit.clock_ms(step, rule)
        if lasting or clock_ms is None:
            return _ONLY_TOLD if step == "notify" else _never(unit, step, rule, lasting)
        if not passing and (spell := self._open_spell(unit, step, "time")):
            return self.of_spell(spell)
        from_ms = max(clock_ms + rule.warning_ms(after_ms), free_ms, self._now_ms + MINUTE_MS)
        warning_ms = ceil_to(from_ms, MINUTE_MS)
        first = f"{passing.words[0].upper()}{passing.words[1:].rstrip('.')}. " if passing else ""
        warning, reason = format_time(warning_ms), passing.reason if passing else None
        if step == "notify":
            summary = f"{first}If it stays idle, its owner is told at {warning}. Its rule stops nothing."
            return Outlook(kind="reported", step=step, warning=warning, reason=reason, summary=summary)
        since_ms = max(unit.start_ms(member, step) or 0 for member in unit.members)
        lead_ms = rule.lead_time_ms(after_ms)
        due_ms = due_ms_of(since_ms, clock_ms + after_ms, warning_ms + lead_ms)
        due = format_time(self._acting_ms(due_ms, warning_ms, lead_ms))
        then = f"it is {_done(unit.owner, step)} at {due}"
        summary = f"{first}If nothing changes, its owner is warned at {warning}, and {then}."
        return Outlook(kind="scheduled", step=step, due=due, warning=warning, reason=reason, summary=summary)

    def _demanded(self, unit: OwnedPods, rule: Rule) -> Outlook:
        lasting, passing, free_ms = self._first_obstacles(unit, "reclaim", rule)
        if lasting:
            return _never(unit, "reclaim", rule, lasting)
        spell = self._open_spell(unit, "reclaim", "demand")
        if spell and not passing:
            return self.of_spell(spell)
        least = unit.standing + (not rule.equal_priority)
        job = f"a job of priority {least} or more waits, and would then start"
        summary = f"It is {_done(unit.owner, 'reclaim')} if {job}"
        summary += (
            f", but not before {format_time(free_ms)}: {passing.words.rstrip('.')}." if passing else "."
        )
        reason = passing.reason if passing else None
        return Outlook(kind="on_demand", step="reclaim", reason=reason, on_demand=True, summary=summary)

    def _first_obstacles(
        self, unit: OwnedPods, step: Step, rule: Rule
    ) -> tuple[Obstacle | None, Obstacle | None, int]:
        """The first that has no end, work last of all, or else the one that ends last, with its end."""
        ends_ms = {each: _end_ms(unit, each.reason) for each in self.obstacles(unit, step, rule)}
        if lasting := [each for each, end_ms in ends_ms.items() if end_ms is None]:
            return min(lasting, key=lambda each: each.reason == _RESTLESS), None, 0
        last = max(ends_ms, key=lambda each: ends_ms[each] or 0, default=None)
        return None, last, (ends_ms[last] or 0) if last else 0

    def _open_spell(self, unit: OwnedPods, step: Step, trigger: Trigger) -> Spell | None:
        """Unless a snooze has voided it, which the fold has yet to meet."""
        spell = self._spells.get(step_key_of(unit, step, trigger))
        return None if spell is None or spell.is_voided_by(unit.protections) else spell

    def of_spell(self, spell: Spell) -> Outlook:
        action, step = spell.action, spell.action.action
        if action.due is None:
            return Outlook(
                kind="reported", step=step, summary="Its owner has been told. Its rule stops nothing."
            )
        due_ms, lead_ms = parse_time(action.due), action.lead_seconds * SECOND_MS
        if action.trigger != "request":
            delivered_ms = self.known.reclaims.delivered_ms.get(action.spell, due_ms - lead_ms)
            due_ms = self._acting_ms(due_ms, delivered_ms, lead_ms)
        due, what = format_time(due_ms), _done(action.owner, step) + for_whom(action)
        if not spell.is_planned or due_ms > self._now_ms:
            is_delivered = action.spell in self.known.reclaims.delivered_ms
            if not is_delivered and self._is_awaited(spell):
                summary = (
                    f"It is to be {what} at {due}, but no warning has reached its owner. The reaper waits "
                    "until one has, and then for its whole lead time."
                )
                return Outlook(kind="scheduled", step=step, due=due, reason="not_warned", summary=summary)
            warned = "Its owner has been warned. " if is_delivered else "A warning has been issued. "
            warned *= action.trigger != "request"
            summary = f"{warned}If nothing changes, it is {what} at {due}."
            return Outlook(kind="scheduled", step=step, due=due, summary=summary)
        was_due = f"It was to be {what} at {due}."
        if refusal := self._refusal(action):
            why = refusal.summary.partition(": ")[2] or refusal.summary
            again = " It will try again." * (refusal.will_retry and refusal.reason not in _GATES)
            summary = f"{was_due} The reaper held back at {_second(refusal.time_ms)}: {why}{again}"
            return Outlook(
                kind="refused",
                step=step,
                due=due,
                reason=refusal.reason,
                refusal=refusal.summary,
                summary=summary,
            )
        is_silent = self.known.is_live and self._now_ms >= due_ms + _SILENCE_MS and not self._why_paused
        then = (
            "The reaper has not answered, so see that it is running."
            if is_silent
            else "The reaper checks again before it acts."
        )
        return Outlook(kind="due", step=step, due=due, summary=f"{was_due} {then}")

    def _is_awaited(self, spell: Spell) -> bool:
        """Whether the reaper needs a receipt for its warning, which should have come by now."""
        action, known = spell.action, self.known
        is_needed = known.is_live and action.trigger != "request" and not known.is_dry_run(action.namespace)
        return is_needed and self._now_ms >= spell.warned_ms + _SILENCE_MS

    def _acting_ms(self, due_ms: int, delivered_ms: int, lead_ms: int) -> int:
        """The reaper gives a warning its whole lead time, from its delivery and outside quiet hours."""
        ends_ms = lead_ends_ms(delivered_ms, lead_ms, self.known.settings.reaper.quiet_hours)
        return floor_to(ends_ms, SECOND_MS) if ends_ms > due_ms + PATIENCE_MS else due_ms

    def _refusal(self, action: Action) -> LogEntry | None:
        """The latest, of those that are not known to have been lifted."""
        holds = {"dry_run": self.known.is_dry_run(action.namespace)} | dict.fromkeys(
            ("paused", "breaker"), bool(self._why_paused)
        )
        history = self._log.about(workload_key(action.namespace, action.owner))
        refusals = (each for each in history if each.spell == action.spell and each.type == "refused")
        return next((each for each in refusals if holds.get(each.reason or "", True)), None)

    def is_stopped(self, unit: OwnedPods) -> bool:
        """The fold hears of it only when the pods go."""
        return all(self._log.has_stopped(member.pod.uid) for member in unit.members) and (
            unit.owner.kind == "Pod" or unit.key in self.acted
        )

    def _without_pods(self, key: str) -> Outlook:
        is_ending = key in self._bound
        acted, request = self.acted.get(key), self._requests.get(key)
        asked = _asked_to_restore(request) if request and request.type == "restore_requested" else None
        if acted and asked:
            return asked
        if key in self._waiting:
            return Outlook(kind="waiting", summary="It waits for GPUs. A rule applies once its pods run.")
        still = " Its pods are still ending." * is_ending
        if acted:
            when = _second(acted.sent_ms)
            summary = f"At {when}, Fallow {acted.did}.{still} It stays so until somebody restores it."
            return Outlook(kind="stopped", step=acted.action, summary=summary)
        history = self._log.about(key)
        last = next((each for each in history if each.type in ("applied", "restored", "reverted")), None)
        if (
            last
            and last.type == "applied"
            and last.kind == "Pod"
            and not any(each.type == "warned" and each.time_ms > last.time_ms for each in history)
        ):
            when = _second(last.time_ms)
            summary = f"At {when}, Fallow evicted it.{still} It had no controller, so it cannot be restored."
            return Outlook(kind="stopped", step="reclaim", summary=summary)
        if last and last.type != "applied" and self._now_ms < last.time_ms + _RESTORING_MS:
            return Outlook(
                kind="restoring", summary="It has been restored. Its pods show once they ask for GPUs."
            )
        summary = "Its pods are ending." if is_ending else "It holds no GPU now."
        return asked or Outlook(kind="ended", summary=summary)


def _asked_to_restore(request: LogEntry) -> Outlook:
    summary = f"{request.by or 'Somebody'} has asked to restore it, and the reaper has yet to answer."
    return Outlook(kind="restoring", summary=summary)


def _second(time_ms: int) -> str:
    return format_time(floor_to(time_ms, SECOND_MS))


def _end_ms(unit: OwnedPods, reason: str) -> int | None:
    """When an obstacle ends by itself, if it does."""
    if reason == "snoozed":
        end_ms = unit.snooze.until_ms if unit.snooze else LATEST_MS
        return end_ms if end_ms < _AS_GOOD_AS_NEVER_MS else None
    bars = (bar for member in unit.members for bar in member.ownership.bars if bar.reason == reason)
    end_ms = max((LATEST_MS if bar.until_ms is None else bar.until_ms for bar in bars), default=LATEST_MS)
    if reason == "exempt":
        end_ms = min(end_ms, unit.protections.cap_ends_ms("exemption") or end_ms)
    return end_ms if end_ms < _AS_GOOD_AS_NEVER_MS else None


def _done(owner: Owner, step: Step) -> str:
    if step == "reclaim":
        return "evicted for good" if owner.kind == "Pod" else "stopped"
    return "moved to the shared pool" if step == "share" else "reported"


def _never(unit: OwnedPods, step: Step, rule: Rule, obstacle: Obstacle | None) -> Outlook:
    """Or not before it is idle."""
    start = f"It will not be {_done(unit.owner, step).removesuffix(' for good')}"
    if obstacle and (obstacle.reason != _RESTLESS or unit.quiet_members(step)):
        kind: OutlookKind = "not_idle" if obstacle.reason == _RESTLESS else "withheld"
        summary = f"{start}, because {obstacle.words.rstrip('.')}."
        return Outlook(kind=kind, step=step, reason=obstacle.reason, summary=summary)
    wanted = "under the threshold" if rule.takes_light_use else "idle"
    wanted = "idle or underused" if step == "share" else wanted
    summary = (
        f"{start} until it has been measured {wanted} for {counted(rule.window_minutes, 'minute')} on end."
    )
    return Outlook(kind="not_idle", step=step, summary=summary)
