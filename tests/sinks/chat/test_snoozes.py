"""Buttons that shorten and lift a snooze, and what an owner is told of the caps."""

import pytest

from common.times import DAY_MS, HOUR_MS, LATEST_MS
from schemas.records.control import Delivered, Snoozed
from tests.sinks.chat.world import NOON_MS


def capped(kind, length_ms, since_ms=None, **more):
    return {"protections": {"caps": {kind: {"length_ms": length_ms, "since_ms": since_ms}}, **more}}


async def test_a_snooze_is_shortened_lifted_and_set_again_on_one_message(world):
    await world.warn(person="owner")
    await world.run()
    (message,) = world.slack.messages
    for label, words in (
        ("Snooze 7d", "Snoozed until Thu 24 Sep 12:00 UTC by uowner"),
        ("Snooze 4h", "Snoozed until Thu 17 Sep 16:00 UTC by uowner"),
        ("Lift snooze", "Nothing is done without a new warning."),
        ("Snooze 7d", "Snoozed until Thu 24 Sep 12:00 UTC by uowner"),
    ):
        await world.press(message, label, "UOWNER")
        await world.run()
        assert words in message.text and "will be reclaimed" not in message.text
    await world.press(message, "Lift snooze", "USTRANGER")
    assert len(await world.control(Snoozed)) == 4


async def test_a_warning_goes_out_once_the_command_has_lifted_a_snooze_from_a_button(world):
    action = await world.warn(person="owner")
    await world.run()
    await world.press(world.slack.messages[0], "Snooze 7d", "UOWNER")
    await world.emit("action.closed", action)
    await world.later(5)
    lift = {"until_ms": world.clock.time_ms, "set_ms": world.clock.time_ms, "replaces": True}
    await world.later(1)
    await world.warn(person="owner", spell="next", protections={"snoozes": [lift]})
    await world.run()
    assert [each.spell for each in await world.control(Delivered)] == ["spell-web", "next"]


async def test_a_press_replaces_a_snooze_from_a_clock_that_is_a_little_ahead(world):
    ahead = {"until_ms": NOON_MS + DAY_MS, "set_ms": NOON_MS + 30_000, "replaces": True}
    await world.warn(person="owner")
    await world.run()
    await world.emit("idle.opened", world.finding())
    held = world.action(spell="held", reason="snoozed", person="owner", protections={"snoozes": [ahead]})
    await world.emit("action.withheld", held)
    await world.run()
    await world.press(message := world.slack.messages[0], "Snooze 7d", "UOWNER")
    await world.run()
    assert "Snoozed until Thu 24 Sep" in message.text


async def test_no_button_offers_to_shorten_what_it_cannot(world):
    action = await world.warn()
    await world.run()
    await world.emit("idle.opened", world.finding())
    await world.emit("action.closed", action)
    by_hand = {"snoozes": [{"until_ms": NOON_MS + 2 * DAY_MS}]}
    await world.emit("action.withheld", world.action(spell="held", reason="snoozed", protections=by_hand))
    await world.run()
    assert list(world.slack.messages[0].buttons) == ["Snooze 7d"]


@pytest.mark.parametrize(
    ("since_ms", "labels"),
    [
        (None, ["Snooze 4h", "Snooze 12h"]),
        (NOON_MS - 10 * HOUR_MS, ["Snooze until Thu 17 Sep 14:00 UTC"]),
        (NOON_MS - 12 * HOUR_MS, []),
    ],
)
async def test_the_buttons_offer_what_the_cap_has_left(world, since_ms, labels):
    await world.warn(person="owner", **capped("snooze", 12 * HOUR_MS, since_ms))
    await world.run()
    (message,) = world.slack.messages
    assert list(message.buttons) == [*labels, "Reclaim now"]
    assert ("cannot be snoozed again" in message.text) == (not labels)
    if labels:
        await world.press(message, labels[-1], "UOWNER")
        (snooze,) = await world.control(Snoozed)
        assert snooze.until_ms == (since_ms or snooze.sent_ms) + 12 * HOUR_MS


@pytest.mark.parametrize(
    ("kind", "reason", "asked"),
    [
        ("snooze", "snoozed", {"snoozes": [{"until_ms": NOON_MS + DAY_MS}]}),
        ("exemption", "exempt", {"exempt_until_ms": LATEST_MS - 1}),
    ],
)
async def test_the_owner_hears_that_it_will_be_cut_short_and_again_when_it_was(world, kind, reason, asked):
    facts = capped(kind, HOUR_MS, NOON_MS, **asked) | {"person": "owner"}
    await world.emit("idle.opened", world.finding())
    await world.emit("action.withheld", world.action(spell="held", reason=reason, **facts))
    await world.run()
    assert len(world.slack.messages) == 1
    await world.later(60)
    await world.warn(**facts)
    await world.run()
    _, warning = world.slack.messages
    assert f"Its {kind} was cut short, since it has reached the cap of 1h" in warning.text
