"""From an admin's edit, through the connector, to the fold's decisions."""

import asyncio
import logging
from contextlib import closing
from uuid import uuid4

import pytest
from msgspec.structs import replace

from common.bus import Message
from common.times import DAY_MS
from connectors.bus.kafka import kafka_bus
from connectors.bus.kafka_topics import ensure_topics
from connectors.bus.reader import read_topic
from connectors.bus.rule_edits import Edits, Keeper
from connectors.bus.sqlite import SqliteBus
from connectors.bus.writer import Writer
from fallow.dashboard import sending
from fallow.explain.sources import Target, from_topics
from schemas.records.control import Edited, Kept
from schemas.settings.config import KafkaSettings
from schemas.settings.policies import Tuning
from schemas.topics import TopicSpec
from tests.fallow.dashboard.visits import OTHER_ADMIN, bearer, configured, control_records, visiting
from tests.support.objects import GPU
from tests.support.queues import waiting_pod
from tests.support.scene import at, ms

LAB = {"name": "lab", "match": {"namespace": "lab"}, "evict_bare_pods": True}
TIMED = LAB | {"warn_after": "0s", "reclaim_after": "30m", "window": "10m"}  # warns when the finding opens


def editable(*policies):
    return configured(policies, edit_policies=True)


async def edit(pipeline, name="lab", **changes):
    async with visiting(pipeline.settings, pipeline.bus) as visitor:
        status, answer = await visitor.edit(name, **changes)
        assert status == 202, answer


async def warned_at(pipeline):
    return {name: story[0][0] for name, story in (await pipeline.stories()).items()}


@pytest.mark.parametrize("more", [{}, {"apply_to_running": True}])
async def test_a_shorter_threshold_is_for_pods_that_start_afterwards(pipeline, more):
    await pipeline.start(editable(TIMED | more))
    await pipeline.run_to(1)
    pipeline.add_pod("just-before")
    await edit(pipeline, idle_threshold_seconds=61)
    await pipeline.run_to(3)
    pipeline.add_pod("after")
    await pipeline.run_to(15)
    assert await warned_at(pipeline) == {"just-before": 11, "after": 5}

    settings = pipeline.settings
    assert (await from_topics(pipeline.bus, settings, Target("lab", "just-before"))).policy[2:] == [
        "It is older than rule lab, and keeps what was more lenient before.",
        f"At {at(1)}, ops (dashboard token) set rule lab to priority 8000 and an idle threshold of 2m. "
        "The config has priority 8000 and an idle threshold of 10m.",
    ]


async def test_a_longer_threshold_reaches_a_running_pod_and_a_reset_only_new_ones(pipeline):
    await pipeline.start(editable(TIMED))
    pipeline.add_pod("running")
    await pipeline.run_to(3)
    await edit(pipeline, idle_threshold_seconds=20 * 60)
    await pipeline.run_to(6)
    async with visiting(pipeline.settings, pipeline.bus) as visitor:
        body = {"rule": "lab", "revision": (await visitor.rule("lab"))["revision"]}
        assert (await visitor.post("/policies/reset", body))[0] == 202
        assert (await visitor.rule("lab"))["edited_by"] is None
    await pipeline.run_to(8)
    pipeline.add_pod("new")
    await pipeline.run_to(22)
    assert await warned_at(pipeline) == {"running": 20, "new": 18}


async def test_a_longer_threshold_does_not_cut_a_running_pod_s_warning_short(pipeline):
    await pipeline.start(editable(TIMED))
    pipeline.add_pod("running")
    await pipeline.run_to(3)
    await edit(pipeline, idle_threshold_seconds=29 * 60)
    await pipeline.run_to(50)
    assert await pipeline.stories() == {"running": [(29, "warned"), (49, "planned")]}


async def test_nor_that_of_a_pod_that_starts_afterwards(pipeline):
    await pipeline.start(editable(TIMED))
    await edit(pipeline, idle_threshold_seconds=30 * 60)
    await pipeline.run_to(2)
    pipeline.add_pod("new")
    await pipeline.run_to(53)
    assert await pipeline.stories() == {"new": [(32, "warned"), (52, "planned")]}


async def test_a_stricter_edit_leaves_a_warning_as_it_was_given(pipeline):
    await pipeline.start(editable(TIMED | {"priority": 9000}))
    pipeline.add_pod("warned")
    await pipeline.run_to(12)
    await edit(pipeline, idle_threshold_seconds=60, priority=8000)
    await pipeline.run_to(31)
    assert await pipeline.stories() == {"warned": [(10, "warned"), (30, "planned")]}
    assert {(e.data.rule.priority, e.data.rule.window_minutes) for e in await pipeline.events()} == {
        (9000, 10)
    }


async def test_folding_the_inputs_again_meets_the_edit_at_the_same_minute(pipeline, tmp_path):
    await pipeline.start(editable(TIMED))
    pipeline.add_pod("before")
    await pipeline.run_to(1)
    await edit(pipeline, idle_threshold_seconds=120)
    await pipeline.run_to(3)
    pipeline.add_pod("after")
    await pipeline.run_to(12)
    topics = pipeline.settings.topics()
    with closing(SqliteBus(tmp_path / "again.db", durable=False)) as again:
        for topic in (topics.samples, topics.lifecycle, topics.objects, topics.karpenter):
            async for messages in read_topic(pipeline.bus, topic):
                await again.send([Message(topic, 0, each.key, each.value) for each in messages])
        first = await pipeline.events()
        pipeline.bus = again
        assert await pipeline.events() == first
        assert await warned_at(pipeline) == {"before": 10, "after": 5}


async def test_a_raised_priority_reaches_a_waiting_job_and_an_idle_pod(pipeline):
    await pipeline.start(editable(LAB | {"on_demand": True, "lead_time": "10m"}, {"name": "rest"}))
    pipeline.add_pod("idle")
    pipeline.add(waiting_pod("prod/next", {GPU: 1}))
    await pipeline.run_to(10)
    await edit(pipeline, "rest", priority=9000)
    await pipeline.run_to(14)
    await edit(pipeline, priority=9500)
    await pipeline.run_to(25)
    assert await pipeline.stories() == {"idle": [(12, "warned"), (16, "closed")]}


async def test_an_edit_adds_no_step_and_no_consent(pipeline):
    await pipeline.start(editable(TIMED | {"evict_bare_pods": False}))
    await edit(pipeline, priority=10000, idle_threshold_seconds=60)
    await pipeline.run_to(2)
    pipeline.add_pod("bare")
    await pipeline.run_to(5)
    (event,) = await pipeline.events()
    (rule,) = pipeline.settings.reclaim_rules()
    assert event.data.reason == "bare_pod"
    assert event.data.rule == replace(rule, id=event.data.rule.id, priority=10000, window_minutes=1)


async def test_an_edit_outlasts_a_restart_with_its_rule_moved(pipeline):
    await pipeline.start(editable(TIMED))
    await edit(pipeline, idle_threshold_seconds=240)
    await pipeline.run_to(2)
    pipeline.add_pod("before")
    await pipeline.run_to(4)
    await pipeline.start(editable({"match": {"namespace": "other"}}, TIMED))
    await pipeline.run_to(5)
    pipeline.add_pod("after")
    await pipeline.run_to(10)
    assert await warned_at(pipeline) == {"before": 6, "after": 9}


@pytest.mark.parametrize(
    ("meanwhile", "why"),
    [
        (editable(TIMED | {"reclaim_after": "1h"}), "the config has changed the rule"),
        (configured([TIMED]), "editing is switched off"),
    ],
)
async def test_an_edit_lapses_for_good(pipeline, meanwhile, why):
    await pipeline.start(editable(TIMED))
    await edit(pipeline, idle_threshold_seconds=120)
    await pipeline.run_to(2)
    await pipeline.start(meanwhile)
    await pipeline.run_to(3)
    pipeline.add_pod("meanwhile")
    await pipeline.run_to(4)
    await pipeline.start(editable(TIMED))
    await pipeline.run_to(5)
    pipeline.add_pod("afterwards")
    await pipeline.run_to(16)
    assert await warned_at(pipeline) == {"meanwhile": 13, "afterwards": 15}
    _, lapse = await control_records(meanwhile, pipeline.bus)
    assert lapse.summary() == f"The edit of rule lab lapsed, since {why}."


async def test_a_connector_that_was_replaced_lets_no_edit_lapse(pipeline):
    """It has the older config, and has yet to learn of its successor."""
    await pipeline.start(configured([TIMED]))
    newer = editable(TIMED)
    await Writer(pipeline.bus, newer.topics(), newer.topics().objects, [0]).resume(ms(0))
    async with visiting(newer, pipeline.bus) as visitor:
        assert (await visitor.edit("lab", idle_threshold_seconds=120))[0] == 202
    await pipeline.run_to(1)
    (only,) = await control_records(newer, pipeline.bus)
    assert only.tuning


def test_an_edit_outlasts_the_topic_s_retention():
    settings = editable(TIMED)
    (rule,) = settings.reclaim_rules()
    first = Edited(
        id="1", sent_ms=ms(0), by="ops", rule="lab", rule_id=rule.id, revision=1, tuning=Tuning(9000, 2)
    )
    rival = replace(first, id="2", tuning=Tuning(8500, 1))
    keeper, topic = Keeper(settings), [first, rival]
    for record in topic:
        keeper.see(record, ms(0))
    for now_ms in range(ms(0), ms(0) + 40 * DAY_MS, DAY_MS // 4):
        for record in keeper.upkeep(now_ms):
            topic.append(record)
            keeper.see(record, now_ms)
    assert len(topic) == 2 + 39

    def in_force(records):
        edits = Edits(settings)
        for record in records:
            edits.see(record)
        return edits.on(rule)

    assert in_force(topic) == in_force(topic[1:]) == in_force(topic[-1:]) == first
    newer = replace(rival, revision=2)
    assert in_force([first, newer, Kept(id="crossed", sent_ms=ms(1), edit=first)]) == newer


async def test_the_second_of_two_admins_is_told_of_the_first(bus, caplog):
    caplog.set_level(logging.INFO)
    settings = editable(TIMED)
    async with visiting(settings, bus) as visitor:
        seen = (await visitor.rule("lab"))["revision"]
        assert (await visitor.edit("lab", priority=9000))[0] == 202
        status, answer = await visitor.edit("lab", bearer(OTHER_ADMIN), revision=seen, priority=8500)
        assert status == 409
        assert "priority 9000 and an idle threshold of 10m, from ops (dashboard token)" in answer["error"]
        rule = await visitor.rule("lab")
    assert (rule["priority"], rule["configured_priority"]) == (9000, 8000)
    assert rule["edited_by"] == "ops (dashboard token)"
    assert [each.by for each in await control_records(settings, bus)] == ["ops (dashboard token)"]
    assert "ops (dashboard token) set rule lab to priority 9000" in caplog.text


async def test_of_two_dashboards_that_write_at_once_one_wins(bus, monkeypatch):
    both_have_read, send = asyncio.Barrier(2), bus.send

    async def send_together(messages):
        await both_have_read.wait()
        await send(messages)

    monkeypatch.setattr(bus, "send", send_together)
    async with visiting(editable(TIMED), bus) as one, visiting(editable(TIMED), bus) as other:
        answers = await asyncio.gather(one.edit("lab", priority=9000), other.edit("lab", priority=9500))
        priorities = {status: priority for (status, _), priority in zip(answers, (9000, 9500), strict=True)}
        assert priorities.keys() == {202, 409}
        assert {(await each.rule("lab"))["priority"] for each in (one, other)} == {priorities[202]}


async def test_what_an_edit_may_not_be(bus):
    async with visiting(configured([TIMED]), bus) as visitor:
        status, answer = await visitor.edit("lab", priority=9000)
        assert (status, "dashboard.edit_policies" in answer["error"]) == (403, True)
    async with visiting(editable(TIMED), bus) as visitor:
        for key, value in (("priority", 7999), ("priority", 10001), ("idle_threshold_seconds", 59)):
            status, answer = await visitor.edit("lab", **{key: value})
            assert (status, key in answer["error"]) == (400, True)
    assert await control_records(configured(), bus) == []


async def test_an_edit_that_the_bus_does_not_take_is_not_called_accepted(bus, monkeypatch):
    async def fail(_messages):
        raise OSError("disk full")

    monkeypatch.setattr(bus, "send", fail)
    async with visiting(editable(TIMED), bus) as visitor:
        assert (await visitor.edit("lab", priority=9000))[0] == 503
        assert (await visitor.rule("lab"))["priority"] == 8000


async def test_a_broker_that_hangs_leaves_nobody_waiting(bus, monkeypatch):
    async with visiting(editable(TIMED), bus) as visitor:
        body = {"rule": "lab", "revision": (await visitor.rule("lab"))["revision"]}
        with monkeypatch.context() as patch:
            patch.setattr(sending, "_PATIENCE_SECONDS", 0.01)
            patch.setattr(bus, "end_offset", lambda *_: asyncio.Event().wait())
            answers = await asyncio.gather(visitor.get("/policies"), visitor.post("/policies/reset", body))
        assert [status for status, _ in answers] == [503, 503]
        assert (await visitor.edit("lab", priority=9000))[0] == 202


async def test_through_kafka_each_copy_of_the_dashboard_sees_the_other_s_edit(kafka):
    broker = KafkaSettings(brokers=kafka.brokers, prefix=f"t{uuid4().hex}")
    settings = replace(editable(TIMED), kafka=broker)
    await ensure_topics(broker, [TopicSpec(settings.topics().control, 1, DAY_MS)])
    async with kafka_bus(broker) as bus, visiting(settings, bus) as one, visiting(settings, bus) as other:
        unedited = (await other.rule("lab"))["revision"]
        assert (await one.edit("lab", priority=9000))[0] == 202
        assert (await other.edit("lab", revision=unedited, priority=8500))[0] == 409
        assert (await other.edit("lab", priority=9500))[0] == 202
        assert (await one.rule("lab"))["priority"] == 9500
