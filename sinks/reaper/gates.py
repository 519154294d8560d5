"""The checks that need neither the cluster nor samples. Each raises a Refusal."""

from collections.abc import Iterable

from common.times import HOUR_MS, SECOND_MS, floor_to, format_time, parse_time
from schemas.events.actions import Action
from schemas.records.control import snoozes_of
from schemas.records.ownership import workload_key
from schemas.records.protections import Protections
from schemas.settings.config import Settings
from sinks.deliveries import DRY_RUN
from sinks.reaper.quiet_hours import lead_ends_ms
from sinks.reaper.refusal import Refusal
from sinks.reaper.state import ReaperState, SpellState
from streams.rules.obstacles import snoozed


def is_current(watermark_ms: int, settings: Settings, now_ms: int) -> bool:
    return abs(now_ms - watermark_ms) <= settings.reaper.max_lag.ms


def warns_by_event(settings: Settings) -> bool:
    return settings.chat is None and settings.reaper.warn_by_event


def check_gates(
    spell: SpellState, memory: ReaperState, watermark_ms: int, settings: Settings, now_ms: int
) -> None:
    action = spell.action
    if not is_current(watermark_ms, settings, now_ms):
        raise Refusal(
            "pipeline_behind",
            f"the pipeline has got to {format_time(watermark_ms)}, so the decision may no longer hold",
        )
    memory.switch.check()
    key = workload_key(action.namespace, action.owner)
    setback = memory.setbacks.get(key)
    if setback and now_ms < (until_ms := setback.time_ms + settings.reaper.back_off.ms):
        raise Refusal("backing_off", f"{setback.why}, so it is left alone until {format_time(until_ms)}")
    protections = _protections(action, memory, settings)
    if (snooze := protections.snooze()) and now_ms < snooze.until_ms:
        raise Refusal("snoozed", snoozed(snooze, protections).words)
    if action.trigger != "request":
        _check_warning(spell, memory, settings, now_ms)


def _protections(action: Action, memory: ReaperState, settings: Settings) -> Protections:
    """With the snoozes that the fold has not met yet."""
    snoozes = snoozes_of(workload_key(action.namespace, action.owner), memory.snoozes)
    return action.protections.with_snoozes(snoozes).under(settings.caps().of(action.namespace))


def check_caps(namespace: str, acted: Iterable[tuple[int, str]], settings: Settings, now_ms: int) -> None:
    """Each of `acted` is a time and a namespace."""
    recent = [place for time_ms, place in acted if now_ms - time_ms < HOUR_MS]
    if len(recent) >= (cap := settings.reaper.actions_per_hour):
        raise Refusal("hourly_cap", f"the cap of {cap} an hour has been reached")
    if recent.count(namespace) >= (cap := settings.reaper.actions_per_namespace_hour):
        raise Refusal("namespace_cap", f"the cap of {cap} an hour in one namespace has been reached")


def announced_ms(spell: SpellState, delivered_ms: int | None, settings: Settings) -> int:
    """The time from which its owner was told to expect the step."""
    action = spell.action
    due_ms = parse_time(action.due) if action.due else spell.planned_ms
    if delivered_ms is None:
        return due_ms
    lead_ms = action.lead_seconds * SECOND_MS
    return max(due_ms, lead_ends_ms(delivered_ms, lead_ms, settings.reaper.quiet_hours))


def why_lapsed(spell: SpellState, memory: ReaperState, settings: Settings, now_ms: int) -> str | None:
    """Whatever held it up, people take a step that does not come for one that is off."""
    snooze = _protections(spell.action, memory, settings).snooze()
    if "snoozed" in spell.refused_ms or (snooze and snooze.until_ms > (spell.warned_ms or spell.planned_ms)):
        is_request = spell.action.trigger == "request"
        return "it has been snoozed since" + ", so its owner gets a new warning first" * (not is_request)
    time_ms = announced_ms(spell, memory.delivered_ms.get(spell.action.spell), settings)
    if now_ms <= time_ms + settings.reaper.warning_lasts.ms:
        return None
    time = format_time(floor_to(time_ms, SECOND_MS))
    if spell.action.trigger == "request":
        return f"the request of {time} is too old"
    return f"that was announced for {time}, so its owner gets a new warning first"


def _check_warning(spell: SpellState, memory: ReaperState, settings: Settings, now_ms: int) -> None:
    action = spell.action
    acts = settings.reaper.acts_in(action.namespace, is_selected=action.selected)
    delivered_ms = memory.delivered_ms.get(action.spell)
    if not acts and warns_by_event(settings):
        delivered_ms = spell.warned_ms  # when a dry run would have posted the Event
    elif not acts:
        delivered_ms = delivered_ms or memory.delivered_ms.get(action.spell + DRY_RUN)
    is_switched_on = acts and "dry_run" in spell.refused_ms
    if delivered_ms is None and is_switched_on and "switched_on" not in spell.refused_ms:
        # Told at once, since chat calls it a dry run until it hears otherwise.
        raise Refusal("switched_on", "the dry run is over, and its owner gets a new warning first")
    if delivered_ms is None:
        has_means = settings.chat or warns_by_event(settings)
        hint = "" if has_means else " (configure chat, or set reaper.warn_by_event)"
        raise Refusal("not_warned", f"no warning has been delivered{hint}")
    # People learn that the warnings of a dry run lead to nothing, so the time starts over.
    if is_switched_on:
        delivered_ms = max(delivered_ms, spell.refused_ms.get("switched_on", now_ms))
    ends_ms = lead_ends_ms(delivered_ms, action.lead_seconds * SECOND_MS, settings.reaper.quiet_hours)
    if now_ms < ends_ms:
        why = f"its owner has until {format_time(floor_to(ends_ms, SECOND_MS))} to answer the warning"
        if is_switched_on:
            raise Refusal("switched_on", f"the dry run is over, and {why}")
        raise Refusal("lead_time", why)
