"""What a workload's owner is told, and where."""

import pytest

from common.times import MINUTE_MS
from schemas.records.control import Delivered, Paused
from tests.sinks.chat.world import NOON_MS


async def test_a_warning_says_what_since_when_the_cost_the_step_and_the_loss(world):
    await world.warn(person="owner")
    await world.run()
    (message,) = world.slack.messages
    assert message.channel == "DUOWNER"
    assert message.text.splitlines() == [
        "Deployment shop/web in lab is idle",
        "2 GPUs idle since Thu 17 Sep 11:30 UTC, in web-0.",
        "Cost: 2.01 USD an hour, 48.29 a day.",
        "It will be reclaimed from Thu 17 Sep 12:45 UTC on, unless it gets back to work.",
        "What would be lost: what is in memory.",
    ]
    assert list(message.buttons) == ["Snooze 4h", "Snooze 1d", "Snooze 7d", "Reclaim now"]
    (receipt,) = await world.control(Delivered)
    assert receipt.spell == "spell-web"
    assert receipt.sent_ms // 1000 == int(float(message.ts))


async def test_a_warning_tells_of_a_pause_for_as_long_as_it_lasts(world):
    async def switch(name, paused):
        await world.bus.send([Paused(id=name, sent_ms=NOON_MS, paused=paused).message(world.topics)])
        await world.run()

    await switch("pause", True)
    action = await world.warn(person="owner")
    await world.run()
    (message,) = world.slack.messages
    assert "12:45 UTC on, unless it gets back to work.\nThe reaper is paused" in message.text
    refusal = {"reason": "paused", "will_retry": True, "summary": "The reaper was paused."}
    await world.emit("action.refused", action | refusal)
    await world.stop()
    await world.run()
    assert message.text.count("paused") == 1
    await switch("resume", False)
    await switch("copy:pause", True)  # which crossed the resume
    assert "paused" not in message.text and len(world.slack.messages) == 1


@pytest.mark.parametrize(
    ("facts", "channel"),
    [
        ({"person": "owner", "team": "vision"}, "DUOWNER"),
        ({"person": "mailed@example.com"}, "DUMAILED"),
        ({"person": "mailed"}, "DUMAILED"),
        ({"person": "unknown", "team": "vision", "namespace": "research-a"}, "CVISION"),
        ({"person": "left", "team": "vision"}, "CVISION"),
        ({"person": "CSRE", "team": "other", "namespace": "research-a"}, "CRESEARCH"),
        ({}, "CDEFAULT"),
    ],
)
async def test_it_goes_to_the_person_else_the_team_else_the_namespace(world, facts, channel):
    world.configure(email_domain="example.com")
    world.slack.emails |= {"mailed@example.com": "UMAILED", "left@example.com": "ULEFT"}
    world.slack.deactivated.add("ULEFT")
    await world.warn(**facts)
    await world.run()
    assert [message.channel for message in world.slack.messages] == [channel]


async def test_with_no_route_nothing_is_delivered_and_the_log_says_so_once(world, caplog):
    world.configure(default_channel=None)
    await world.warn()
    await world.run()
    assert not world.slack.messages and not await world.control(Delivered)
    assert caplog.text.count("chat.default_channel") == 1


async def test_one_message_follows_the_warning_and_a_new_one_the_stop(world):
    action = await world.warn()
    await world.run()
    (message,) = world.slack.messages
    await world.emit("action.planned", action)
    await world.emit("action.refused", action | {"summary": "A budget forbids it.", "will_retry": True})
    await world.run()
    assert "A budget forbids it." in message.text
    await world.emit("action.applied", action | {"summary": "Scaled to 0."})
    await world.emit("action.closed", action | {"summary": "It has ended.", "reason": "gone"})
    await world.run()
    warning, message = world.slack.messages
    assert (warning.text, warning.buttons) == ("A newer message has replaced this one.", {})
    assert "was reclaimed" in message.text and "Scaled to 0." in message.text
    assert list(message.buttons) == ["Restore"]
    await world.emit("action.restored", action | {"summary": "Scaled back to 2."})
    await world.run()
    await world.later(60)
    assert "Scaled back to 2." in message.text and not message.buttons
    assert (len(world.slack.messages), message.edits) == (2, 1)


@pytest.mark.parametrize(("outcome", "posts"), [("served", 2), ("missed", 3)])
async def test_the_owner_hears_whether_the_job_started_and_can_still_restore(world, outcome, posts):
    action = await world.warn()
    await world.run()
    await world.emit("action.applied", action | {"summary": "Scaled to 0."})
    await world.run()
    await world.emit(f"action.{outcome}", action | {"summary": "So it went.", "advice": "Do this."})
    await world.run()
    message = world.slack.messages[-1]
    assert all(words in message.text for words in ("Scaled to 0.", "So it went.", "Do this."))
    assert (len(world.slack.messages), list(message.buttons)) == (posts, ["Restore"])


async def test_a_later_step_and_a_later_spell_each_get_a_post_that_notifies(world):
    share = await world.warn(action="share", spell="share")
    await world.run()
    reclaim = await world.warn(spell="reclaim")
    await world.run()
    first, second = world.slack.messages
    assert (first.text, first.buttons) == ("A newer message has replaced this one.", {})
    assert "will be moved to the shared pool" in second.text and "will be reclaimed" in second.text
    for action in (share, reclaim):
        await world.emit("action.closed", action | {"summary": "It is at work."})
    await world.run()
    assert second.text.endswith("It is at work.") and not second.buttons
    await world.warn(spell="again")
    await world.run()
    assert len(world.slack.messages) == 3
    assert [each.spell for each in await world.control(Delivered)] == ["share", "reclaim", "again"]


async def test_a_late_refusal_or_a_repeated_event_does_not_revive_a_spell(world):
    action = world.action()
    warned = await world.emit("action.warned", action)
    await world.run()
    await world.emit("action.closed", action | {"summary": "It is at work."})
    await world.emit("action.refused", action | {"will_retry": True})
    await world.bus.send([warned])
    await world.run()
    (message,) = world.slack.messages
    assert message.text.endswith("It is at work.")


async def test_a_dry_run_threatens_nothing_and_switching_on_warns_afresh(world):
    world.configure(switched_on=["research-*"])
    await world.warn()
    await world.run()
    (message,) = world.slack.messages
    assert "This is a dry run, so nothing happens." in message.text and "will be" not in message.text
    assert "Reclaim now" not in message.buttons
    await world.stop()
    world.configure(switched_on=["sh*"])
    await world.later(40)
    assert "It will be reclaimed from Thu 17 Sep 13:10 UTC" in world.slack.messages[1].text
    dry, receipt = await world.control(Delivered)
    assert (dry.spell, receipt.spell) == ("spell-web/dry-run", "spell-web")
    assert receipt.sent_ms >= NOON_MS + 40 * MINUTE_MS


async def test_a_dry_runs_answer_brings_no_second_post(world):
    world.configure(switched_on=[])
    action = await world.warn()
    await world.run()
    await world.emit("action.planned", action)
    await world.later(5)
    await world.emit("action.refused", action | {"reason": "dry_run"})
    await world.run()
    (receipt,), (message,) = await world.control(Delivered), world.slack.messages
    assert receipt.spell == "spell-web/dry-run" and receipt.sent_ms < NOON_MS + MINUTE_MS
    assert "nothing happens" in message.text


async def test_the_time_of_the_step_allows_for_quiet_hours_and_is_local(world):
    quiet = {"time_zone": "Europe/Berlin", "start": "14:10", "end": "18:00"}
    world.configure(time_zone="Europe/Berlin", reaper={"quiet_hours": quiet})
    await world.warn(cost_per_hour=None, currency=None)
    await world.run()
    assert "reclaimed from Thu 17 Sep 18:20 CEST" in world.slack.messages[0].text
    assert "Cost: no known price." in world.slack.messages[0].text


async def test_a_notice_with_no_step_behind_it_announces_none(world):
    await world.warn(action="notify", due=None, losses=[])
    await world.run()
    (message,) = world.slack.messages
    assert "only a notice" in message.text and "reclaimed" not in message.text
    assert "Reclaim now" not in message.buttons


async def test_advice_is_given_once_and_ends_with_the_finding(world):
    withheld = {"reason": "gitops", "summary": "Argo CD would put it back.", "advice": "Ignore the field."}
    await world.emit("idle.opened", world.finding())
    for spell in ("first", "second"):
        await world.emit("action.withheld", world.action(spell=spell, **withheld))
        await world.run()
    (message,) = world.slack.messages
    assert message.text.endswith("Argo CD would put it back.\nIgnore the field.") and not message.buttons
    await world.emit("idle.closed", world.finding(reason="active"))
    await world.run()
    assert message.text.endswith("It is no longer idle.")
    assert not await world.control(Delivered)


@pytest.mark.parametrize("reason", ["standby", "exempt", "snoozed", "system"])
async def test_what_is_idle_on_purpose_gets_no_post(world, reason):
    await world.emit("idle.opened", world.finding())
    await world.emit("action.withheld", world.action(reason=reason))
    await world.run()
    assert not world.slack.messages


async def test_a_deleted_message_is_not_posted_again_until_there_is_news(world):
    action = await world.warn()
    await world.run()
    world.slack.messages.clear()
    await world.emit("action.refused", action | {"will_retry": True})
    await world.run()
    assert not world.slack.messages
    await world.emit("action.applied", action)
    await world.run()
    assert [list(message.buttons) for message in world.slack.messages] == [["Restore"]]


async def test_without_an_app_token_the_command_stands_in_for_the_buttons(world):
    world.configure(buttons=False)
    await world.warn()
    await world.run()
    (message,) = world.slack.messages
    assert message.text.endswith("fallow snooze shop/web --for 4h") and not message.buttons
    assert "apps.connections.open" not in world.slack.calls


async def test_the_longest_names_stay_within_slacks_limits(world):
    action = world.action("w" * 253, losses=[f"the volume {'v' * 63}"] * 200)
    await world.emit("action.warned", action | {"pods": action["pods"] * 500})
    await world.run()
    assert "Reclaim now" in world.slack.messages[0].buttons
