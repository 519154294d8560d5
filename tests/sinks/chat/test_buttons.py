"""Presses, over a real Socket Mode connection."""

import pytest

from common.times import DAY_MS
from schemas.records.control import AboutWorkload, ReclaimNow, Restore, Snoozed
from schemas.records.ownership import Owner

WEB = Owner("Deployment", "web", "apps/v1", "owner-web")


@pytest.fixture
async def warned(world):
    action = await world.warn(team="vision", namespace="research-a", person="owner")
    await world.run()
    return action


@pytest.mark.parametrize("user", ["UOWNER", "UMATE", "UGROUPED", "UADMIN"])
async def test_the_owner_the_team_and_admins_may_snooze(world, warned, user):
    (message,) = world.slack.messages
    await world.press(message, "Snooze 7d", user)
    (snooze,) = await world.control(Snoozed)
    assert (snooze.namespace, snooze.owner) == ("research-a", WEB)
    assert snooze.until_ms == world.clock.time_ms + 7 * DAY_MS and user in snooze.by
    await world.run()
    assert "Snoozed until Thu 24 Sep 12:00 UTC by" in message.text and "will be reclaimed" not in message.text


@pytest.mark.parametrize("label", ["Snooze 4h", "Reclaim now"])
@pytest.mark.parametrize("user", ["USTRANGER", "URESEARCH"])  # the team's members outrank the namespace's
async def test_anyone_else_is_refused_in_private(world, user, label):
    await world.warn(team="vision", namespace="research-a")
    await world.run()
    (message,) = world.slack.messages
    await world.press(message, label, user)
    await world.run()
    ((channel, told, text),) = world.slack.whispers
    assert (channel, told) == ("CVISION", user) and text.startswith("Only this workload's owner")
    assert not await world.control(AboutWorkload)
    assert (len(world.slack.messages), message.edits) == (1, 0)


async def test_a_group_that_cannot_be_read_lets_nobody_in(world, warned):
    world.slack.fail("usergroups.users.list", 429)
    await world.press(world.slack.messages[0], "Reclaim now", "UGROUPED")
    assert "could not check" in world.slack.whispers[0][2]
    assert not await world.control(AboutWorkload)


async def test_reclaim_now_asks_first_and_a_repeated_press_counts_once(world, warned):
    (message,) = world.slack.messages
    assert "You would lose what is in memory." in message.buttons["Reclaim now"]["confirm"]["text"]["text"]
    snooze = world.slack.press_of(message, "Snooze 4h", "UOWNER")
    reclaim = world.slack.press_of(message, "Reclaim now", "UOWNER")
    await world.push(reclaim)
    await world.run()
    assert "Reclaim requested by uowner (Slack UOWNER)." in message.text
    await world.push(reclaim)
    await world.push(snooze)
    await world.push(snooze)
    assert [each.owner for each in await world.control(ReclaimNow)] == [WEB]
    assert len({each.id for each in await world.control(Snoozed)}) == 1


async def test_the_workload_and_the_length_never_come_from_the_payload(world, warned):
    await world.warn("other")
    await world.run()
    mine, others = world.slack.messages
    for press in (
        world.slack.press_of(others, "Reclaim now", "UOWNER"),
        world.slack.press_of(mine, "Snooze 7d", "UOWNER"),
    ):
        press["container"] |= {"channel_id": mine.channel, "message_ts": mine.ts}
        press["actions"][0]["action_id"] += "0" * press["actions"][0]["action_id"].startswith("snooze")
        await world.push(press)
    assert len(world.slack.whispers) == 2 and not await world.control(AboutWorkload)


@pytest.mark.parametrize("shown_yet", [False, True])
async def test_a_press_on_an_outdated_message_does_not_reclaim_a_newer_spell(world, warned, shown_yet):
    press = world.slack.press_of(world.slack.messages[0], "Reclaim now", "UOWNER")
    await world.emit("action.closed", warned)
    await world.emit("action.warned", warned | {"spell": "newer"})
    await world.run(6 * shown_yet)
    await world.push(press)
    assert "out of date" in world.slack.whispers[0][2]
    assert not await world.control(AboutWorkload)


async def test_restore_is_offered_only_after_a_reversible_action(world, warned):
    bare = await world.warn("bare", kind="Pod")
    await world.run()
    _, pod = world.slack.messages
    assert "cannot be undone" in pod.buttons["Reclaim now"]["confirm"]["text"]["text"]
    for action in (warned, bare):
        await world.emit("action.applied", action)
    await world.run()
    await world.later(10 * 24 * 60)
    await world.run(40)
    deployment, pod = (world.slack.in_channel(each)[1] for each in ("DUOWNER", "CDEFAULT"))
    assert not pod.buttons
    await world.press(deployment, "Restore", "UMATE")
    assert [(each.namespace, each.owner) for each in await world.control(Restore)] == [("research-a", WEB)]


async def test_restore_goes_once_the_workload_is_back(world, warned):
    await world.emit("action.applied", warned)
    await world.later(5)
    await world.emit("action.warned", warned | {"spell": "next", "pods": world.action("new")["pods"]})
    await world.run()
    assert "Restore" not in world.slack.messages[-1].buttons and "is idle" in world.slack.messages[-1].text


@pytest.mark.parametrize("ending", ["refresh", "close"])
async def test_the_socket_comes_back_through_a_rate_limit(world, warned, ending):
    slack = world.slack
    await world.until(lambda: slack.sockets)
    (first,) = slack.sockets
    slack.fail("apps.connections.open", 429)
    await (
        first.send_json({"type": "disconnect", "reason": "refresh_requested"})
        if ending == "refresh"
        else first.close()
    )
    began_ms = world.clock.time_ms
    await world.until(lambda: slack.sockets and first not in slack.sockets, step_ms=1000)
    assert world.clock.time_ms - began_ms >= 40_000 and slack.calls.count("apps.connections.open") == 3
    await world.press(slack.messages[0], "Snooze 4h", "UOWNER")
    assert len(await world.control(Snoozed)) == 1


async def test_an_interaction_of_another_kind_is_acknowledged_and_ignored(world, warned):
    await world.until(lambda: world.slack.sockets)
    envelope_id = await world.slack.push({"type": "view_submission", "user": {"id": "UOWNER"}})
    await world.press(world.slack.messages[0], "Snooze 4h", "UOWNER")
    assert envelope_id in world.slack.acknowledged and len(await world.control(AboutWorkload)) == 1


async def test_an_old_reclaim_does_not_come_back_when_a_later_spell_is_forgotten(world, warned):
    await world.emit("action.applied", warned)
    await world.later(5)
    later = warned | {"spell": "next", "pods": world.action("new")["pods"]}
    await world.emit("action.warned", later)
    await world.run()
    await world.emit("action.closed", later | {"summary": "It is at work."})
    await world.run()
    await world.later(3 * 24 * 60)
    assert world.slack.messages[-1].text.endswith("It is at work.")
