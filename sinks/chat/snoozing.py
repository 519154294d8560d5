"""The part of a workload's notice that tells of its snoozes and caps, and offers to change a snooze."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from common.times import MINUTE_MS, Duration
from schemas.events.actions import Action
from schemas.records.protections import Protections
from schemas.settings.chat import ChatSettings
from sinks.chat.notice import Button, Notice
from sinks.chat.wording import moment


def cap_lines(protections: Protections, now_ms: int) -> Iterator[str]:
    for kind in protections.cut_short():
        if protections.is_used_up(kind, now_ms):
            yield f"Its {kind} was cut short, since it has reached {protections.caps[kind]}."
    if protections.is_used_up("snooze", now_ms):
        yield "It cannot be snoozed again until it has worked."


def offer_snoozes(
    notice: Notice, action: Action, protections: Protections, chat: ChatSettings, now_ms: int
) -> None:
    """Only what would take effect as its label says."""
    latest_ms, owner = protections.latest_snooze_ms(now_ms), action.owner
    lengths_ms = sorted({each.ms for each in chat.snoozes})
    allowed_ms = [each for each in lengths_ms if latest_ms is None or now_ms + each <= latest_ms]
    left_ms = 0 if latest_ms is None or allowed_ms == lengths_ms else latest_ms - now_ms
    ends_ms = protections.cap_ends_ms("snooze")
    if left_ms and not ends_ms:  # none of the cap is used yet
        allowed_ms = sorted({*allowed_ms, left_ms})
    offers = {each: Button("snooze", str(each), f"Snooze {Duration(each)}", owner) for each in allowed_ms}
    if left_ms >= MINUTE_MS and ends_ms:
        label = f"Snooze until {moment(ends_ms, ZoneInfo(chat.time_zone))}"
        offers[left_ms] = Button("snooze_until", str(ends_ms), label, owner)
    command = f"fallow snooze {action.namespace}/{owner.name}"
    if protections.snooze_at(now_ms):
        offers[0] = Button("snooze", "0", "Lift snooze", owner)
        notice.commands.append(f"To lift the snooze: {command} --lift")
    elif offers:
        length_ms = chat.snoozes[0].ms if chat.snoozes[0].ms in offers else min(offers)
        notice.commands.append(f"To keep it: {command} --for {Duration(length_ms - length_ms % MINUTE_MS)}")
    press_ms = notice.snooze_set_ms = protections.next_set_ms(now_ms)
    notice.buttons += [
        button
        for length_ms, button in offers.items()
        if not protections.outlasting(press_ms + length_ms, press_ms)
    ]
