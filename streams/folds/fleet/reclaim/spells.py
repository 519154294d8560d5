"""Takes each workload that is due for a step from its warning to its decision, and says so in events."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from common.ids import derive_id
from common.times import LATEST_MS, MINUTE_MS, SECOND_MS, ceil_to, format_time, parse_time
from schemas.events.actions import (
    Action,
    ActionClosed,
    ActionEvent,
    ActionPlanned,
    ActionWarned,
    ActionWithheld,
    Surge,
)
from schemas.events.cloudevents import envelope
from schemas.records.protections import Protections
from schemas.records.samples import FROZEN_AFTER_MS
from streams.cluster.registers import Register
from streams.folds.fleet.reclaim import wording
from streams.rules.obstacles import Obstacle

# An exporter that froze on a busy pod's idle moment is found out within this.
_LEAST_SPELL_MS = FROZEN_AFTER_MS + MINUTE_MS


class DueStep(NamedTuple):
    """A step that is near enough for its warning to be due."""

    action: Action
    earliest_ms: int  # for the decision, by the rule's own times
    obstacle: Obstacle | None


class Spell(Struct, frozen=True):
    action: Action  # as it was warned of
    is_planned: bool = False
    warned_ms: int = LATEST_MS

    def is_voided_by(self, protections: Protections) -> bool:
        """Whoever has snoozed it no longer expects the step, however soon that snooze was over."""
        snooze = protections.snooze()
        return snooze is not None and snooze.until_ms > self.warned_ms

    def is_due(self, now_ms: int) -> bool:
        return self.action.due is not None and parse_time(self.action.due) <= now_ms

    def covers(self, due: DueStep) -> bool:
        """Whether its warning is still true. Pods may leave, as they do while the step is carried out."""
        warned, now = self.action, due.action
        return (
            due.obstacle is None
            and not self.is_voided_by(now.protections)
            and warned.rule.is_like(now.rule)
            and warned.for_job == now.for_job
            and {pod.uid for pod in now.pods} <= {pod.uid for pod in warned.pods}
            and parse_time(now.since) <= parse_time(warned.since)
        )


class Spells(Struct):
    """Both are by step key: a workload's key, then a step and its trigger."""

    open: Register[Spell] = {}
    withheld: Register[Action] = {}

    def advance(
        self,
        step_keys: Set[str],
        due_steps: Mapping[str, DueStep],
        why_over: Callable[[Spell, DueStep | None], Obstacle | str],
        surge_of: Callable[[Action], Surge],
        cluster: str,
        end_ms: int,
    ) -> list[ActionEvent]:
        """Of `step_keys` alone, which include those of the due steps. Any other stays as it is.

        Closings come first, so that a subscriber never sees two spells open for one step key.
        """
        told: list[tuple[type[ActionEvent], Action]] = []
        for step_key, spell in self._open_in(step_keys):
            if not ((due := due_steps.get(step_key)) and spell.covers(due)):
                del self.open[step_key]
                told.append((ActionClosed, wording.closing(spell.action, why_over(spell, due))))
        withheld_before = {
            step_key: self.withheld.pop(step_key) for step_key in step_keys if step_key in self.withheld
        }
        for step_key, due in sorted(due_steps.items()):
            action = replace(due.action, spell=derive_id(cluster, step_key, end_ms))
            if due.obstacle:
                earlier = withheld_before.get(step_key)
                withheld = wording.withholding(action, due.obstacle)
                is_news = earlier is None or action.trigger == "request" or _differ(earlier, withheld)
                self.withheld[step_key] = earlier if earlier and not is_news else withheld
                told += [(ActionWithheld, self.withheld[step_key])] if is_news else []
                continue
            if step_key not in self.open:
                lead_ends_ms = end_ms + action.lead_seconds * SECOND_MS
                due_ms = due_ms_of(parse_time(action.since), due.earliest_ms, lead_ends_ms)
                self.open[step_key] = Spell(
                    replace(action, due=None if action.action == "notify" else format_time(due_ms)),
                    warned_ms=end_ms,
                )
                if action.trigger != "request":
                    told.append((ActionWarned, wording.warning(self.open[step_key].action)))
        # Half of a job's victims would make no room, so they wait for the one that was warned last.
        spells = self._open_in(step_keys)
        unready = {s.action.for_job.uid for _, s in spells if s.action.for_job and not s.is_due(end_ms)}
        for step_key, spell in spells:
            action = due_steps[step_key].action
            waits = action.for_job and action.for_job.uid in unready
            if not spell.is_planned and spell.is_due(end_ms) and not waits:
                self.open[step_key] = replace(spell, is_planned=True)
                decided = replace(
                    action, spell=spell.action.spell, due=spell.action.due, surge=surge_of(action)
                )
                told.append((ActionPlanned, wording.decision(decided)))
        return [event_of(kind, data, cluster, end_ms) for kind, data in told]

    def void(
        self, step_keys: Set[str], why_void: Callable[[Action], str | None], cluster: str, end_ms: int
    ) -> list[ActionEvent]:
        """Closes spells whose warning no longer counts. If the step is still due, `advance` warns again."""
        events = []
        for step_key, spell in self._open_in(step_keys):
            if reason := why_void(spell.action):
                del self.open[step_key]
                events.append(event_of(ActionClosed, wording.closing(spell.action, reason), cluster, end_ms))
        return events

    def _open_in(self, step_keys: Set[str]) -> list[tuple[str, Spell]]:
        return sorted((step_key, self.open[step_key]) for step_key in step_keys if step_key in self.open)


def due_ms_of(since_ms: int, earliest_ms: int, lead_ends_ms: int) -> int:
    """When a step is planned: by its rule's times, and once its warning has been out for long enough."""
    return ceil_to(max(earliest_ms, since_ms + _LEAST_SPELL_MS, lead_ends_ms), MINUTE_MS)


def _differ(earlier: Action, withheld: Action) -> bool:
    """In their reason, or in when a snooze or a capped exemption ends."""
    before, now = earlier.protections, withheld.protections
    if earlier.reason == withheld.reason == "snoozed":
        return (before.snooze(), before.cut_short()) != (now.snooze(), now.cut_short())
    is_cut_anew = withheld.reason == "exempt" and before.cut_short() != now.cut_short()
    return earlier.reason != withheld.reason or is_cut_anew


def event_of(kind: type[ActionEvent], data: Action, cluster: str, end_ms: int) -> ActionEvent:
    return kind(
        **envelope(kind, data.spell, f"{data.namespace}/{data.owner.name}", end_ms, cluster), data=data
    )
