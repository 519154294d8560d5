"""Rate limits, outages, restarts and lost state."""

import asyncio
import logging
import sqlite3
from contextlib import closing, suppress

import pytest

from common import metrics
from common.bus import Message
from common.errors import FallowError
from common.times import DAY_MS, SECOND_MS
from connectors.bus.sqlite import SqliteBus
from schemas.records.batches import pack
from schemas.records.control import Delivered, Snoozed
from sinks.chat.sink import run_chat
from sinks.chat.store import FORMAT_VERSION
from tests.support.slack import APP_TOKEN, BOT_TOKEN, HOOK_KEY, TICKET, Posted


async def test_a_429_is_waited_out_and_only_the_real_post_counts(world, monkeypatch):
    for counter in (metrics.DELIVERIES, metrics.CHAT_FAILURES):
        monkeypatch.setattr(counter, "values", {})
    world.slack.fail("chat.postMessage", 429, times=2)
    await world.warn()
    await world.run(40)
    assert world.slack.calls.count("chat.postMessage") == 1
    await world.run(40)
    assert world.slack.calls.count("chat.postMessage") == 2
    assert not world.slack.messages and not await world.control(Delivered)
    await world.run()
    (receipt,), (message,) = await world.control(Delivered), world.slack.messages
    assert receipt.sent_ms // SECOND_MS == int(float(message.ts))
    assert (metrics.CHAT_FAILURES.values["slack",], metrics.DELIVERIES.values["slack",]) == (2, 1)


async def test_a_limit_on_edits_holds_all_edits_and_no_warning(world):
    actions = [await world.warn("one"), await world.warn("two", team="vision")]
    await world.run()
    world.slack.fail("chat.update", 429)
    for action in actions:
        await world.emit("action.closed", action)
        await world.run(2)
    await world.warn("three")
    await world.run()
    assert (world.slack.calls.count("chat.update"), len(world.slack.messages)) == (1, 3)
    await world.run(40)
    assert [message.edits for message in world.slack.messages] == [1, 1, 0]


async def test_an_outage_backs_off_and_then_sends_only_what_is_still_true(world):
    world.slack.fail("chat.postMessage", 503, times=1000)
    passing, _ = await world.warn("passing"), await world.warn("lasting")
    await world.run(600)
    assert 5 < world.slack.calls.count("chat.postMessage") < 12
    assert not await world.control(Delivered)
    await world.emit("action.closed", passing)
    world.slack.mend()
    await world.later(5)
    await world.later(5)
    assert ["shop/lasting" in message.text for message in world.slack.messages] == [True]


async def test_a_rejected_message_or_a_wrong_channel_holds_up_no_other(world):
    world.slack.channels.remove("CVISION")
    world.slack.fail("chat.postMessage", "invalid_blocks")
    for name, team in (("lost", "vision"), ("rejected", None), ("fine", None)):
        await world.warn(name, team=team)
    await world.run(8)
    assert [each.spell for each in await world.control(Delivered)] == ["spell-fine", "spell-rejected"]


async def test_posts_to_one_channel_are_a_second_apart(world):
    for number in range(5):
        await world.warn(f"web{number}")
    await world.run(2)
    for _ in range(3):
        await world.chat.tick()
        await world.chat.lanes.finish()
    assert len(world.slack.messages) == 2


@pytest.mark.parametrize("crash", [False, True])
async def test_a_post_whose_answer_was_lost_is_found_and_not_repeated(world, crash):
    world.slack.fail("chat.postMessage", "lose_answer")
    action = await world.warn()
    await world.run(2)
    (message,) = world.slack.messages
    assert not await world.control(Delivered)
    if crash:
        await world.stop()
    await world.run(8)
    await world.emit("action.closed", action | {"summary": "It is at work."})
    await world.run()
    assert world.slack.messages == [message] and message.text.endswith("It is at work.")
    assert len(await world.control(Delivered)) == 1


async def test_another_apps_message_does_not_pass_for_a_warning(world):
    world.slack.fail("chat.postMessage", "lose_answer")
    await world.warn()
    await world.run(2)
    world.slack.messages[0].bot_id = "BOTHER"
    await world.run(8)
    assert len(world.slack.messages) == 2


async def test_a_restart_makes_no_request_about_old_news(world):
    await world.warn(person="owner")
    await world.run()
    await world.stop()
    world.slack.calls.clear()
    await world.later(1)
    assert set(world.slack.calls) <= {"apps.connections.open"}
    assert len(await world.control(Delivered)) == 1


@pytest.mark.parametrize("may_read_history", [True, False])
async def test_lost_state_repeats_no_warning(world, may_read_history):
    await world.warn()
    await world.run()
    (message,) = world.slack.messages
    world.slack.messages += [Posted("CDEFAULT", message.ts, {}, bot_id=None)] * 450
    await world.stop(lose_state=True)
    world.slack.fail("conversations.history", "missing_scope", times=not may_read_history)
    await world.later(1)
    assert world.slack.calls.count("chat.postMessage") == 1
    await world.press(message, "Snooze 4h", "UADMIN")
    assert len(await world.control(Snoozed)) == may_read_history


async def test_a_days_backlog_gives_one_message_for_each_thing_that_is_still_true(world):
    await world.run(1)
    await world.stop()
    for number in range(200):
        action = await world.warn(f"web{number % 20}", spell=f"spell-{number}")
        world.clock.time_ms += DAY_MS // 200
        if number != 190:
            await world.emit("action.closed", action)
    await world.run(40)
    (message,) = world.slack.messages
    assert "shop/web10" in message.text
    assert "reclaimed from Fri 18 Sep 12:30 UTC" in message.text  # the lead time starts only now
    assert [each.spell for each in await world.control(Delivered)] == ["spell-190"]


async def test_it_waits_for_a_worker_that_is_catching_up(world):
    async def emit_yesterday(type_name, action):
        world.clock.time_ms -= DAY_MS
        await world.emit(type_name, action)
        world.clock.time_ms += DAY_MS
        await world.run(10)

    for number in range(5):
        action = world.action(spell=f"spell-{number}")
        await emit_yesterday("action.warned", action)
        await emit_yesterday("action.closed", action)
    await emit_yesterday("action.warned", world.action(spell="last"))
    await world.run(30)
    assert [each.spell for each in await world.control(Delivered)] == ["last"]
    assert len(world.slack.messages) == 1


async def test_a_worker_that_stays_behind_silences_it_for_half_an_hour_at_most(world):
    world.clock.time_ms -= DAY_MS
    await world.warn("web")
    (batch,) = pack([], world.clock.time_ms)
    await world.bus.send([Message(world.topics.relay, 0, None, batch)])
    world.clock.time_ms += DAY_MS
    await world.run()
    await world.later(29)
    assert world.slack.messages == []
    await world.later(1)
    assert len(world.slack.messages) == 1


async def test_replaced_topics_are_read_from_their_start(world):
    await world.warn("old")
    await world.run()
    await world.stop()
    with closing(SqliteBus(world.folder / "new.db", durable=False)) as world.bus:
        await world.warn("new")
        await world.run()
        await world.stop()
    old, new = world.slack.messages
    assert old.text == "This notice no longer applies." and "shop/new" in new.text


async def test_bad_events_become_dead_letters_and_the_rest_is_told(world):
    await world.bus.send([Message(world.topics.action_events, 0, None, b"{not json")])
    await world.warn("undated", due="soon")
    await world.warn()
    await world.run()
    letters = await world.bus.fetch(world.topics.dead_letters, 0, 0)
    assert len(letters) == 2 and b"'soon' is not a time" in letters[1].value
    assert len(world.slack.messages) == 1


async def test_state_from_a_newer_version_is_refused(world):
    await world.run(1)
    await world.stop()
    with closing(sqlite3.connect(world.folder / "state" / "chat.db")) as db:
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(FallowError, match="from a newer Fallow"):
        await run_chat(world.settings, world.bus, world.clock)


async def test_the_role_outlives_every_failure_and_logs_no_secret(world, caplog, capfd, monkeypatch):
    """The role's own loop, with every logger at its lowest level."""
    caplog.set_level(logging.DEBUG)
    slack, hooks = world.slack, ("hanging", "flaky")
    world.configure(
        webhooks={name: {"kind": "mattermost", "url": slack.hook_url(name)} for name in hooks},
        namespaces={name: {"channel": name} for name in hooks},
    )
    slack.fail("hanging", "hang")
    for fault in (500, 429, 302, "lose_answer"):
        slack.fail("flaky", fault)
    for method in ("apps.connections.open", "chat.postMessage"):
        for fault in (502, "garble", "invalid_auth", 429):
            slack.fail(method, fault)
    for namespace in (*hooks, "shop"):
        await world.warn(namespace, namespace=namespace)
    end_offset = world.bus.end_offset

    async def fail_once(*_):
        monkeypatch.setattr(world.bus, "end_offset", end_offset)
        raise OSError(f"no route to {slack.hook_url('flaky')}")

    monkeypatch.setattr(world.bus, "end_offset", fail_once)
    role = asyncio.create_task(run_chat(world.settings, world.bus, world.clock))
    await world.until(
        lambda: slack.messages and len(slack.hooked["flaky"]) == 2 and slack.sockets, step_ms=1000
    )
    await world.until(lambda: slack.calls.count("hanging") == 1)
    await world.press(slack.messages[0], "Reclaim now", "USTRANGER")
    assert not role.done() and not slack.hooked["hanging"]
    role.cancel()
    with suppress(asyncio.CancelledError):
        await role
    letters = await world.bus.fetch(world.topics.dead_letters, 0, 0)
    state = b"".join(path.read_bytes() for path in (world.folder / "state").iterdir())
    written = f"{caplog.text} {capfd.readouterr()} {letters} {state}"
    for told in ("flaky: HTTP 500", "CDEFAULT: invalid_auth", "buttons are down", "chat starts again"):
        assert told in written
    for secret in (BOT_TOKEN, APP_TOKEN, HOOK_KEY, TICKET):
        assert secret not in written
