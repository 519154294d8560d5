"""Snooze and reclaim, from an admin's request to the fold's decision. tests/reaper takes them further."""

import logging

import pytest

from fallow.dashboard.model import Model
from tests.fallow.dashboard.visits import OTHER_ADMIN, bearer, configured, control_records, visiting

RULE = {"name": "lab", "window": "2m", "reclaim_after": "1d", "evict_bare_pods": True}


def about(name, **more):
    return {"namespace": "lab", "kind": "Pod", "name": name} | more


async def outcomes(pipeline):
    return [(each.type_name().rpartition(".")[2], each.data.reason) for each in await pipeline.events()]


@pytest.fixture
async def visitor(pipeline):
    """Its dashboard has read the first five minutes, and reads on only when `look` is called."""

    async def look():
        await pipeline.events()
        await model.catch_up()

    await pipeline.start(settings := configured([RULE], edit_policies=True))
    for name, activity in {"idle": 0.0, "busy": 0.9, "dark": None}.items():
        pipeline.add_pod(name, activity)
    await pipeline.run_to(5)
    async with visiting(settings, pipeline.bus, model := Model(settings, pipeline.bus)) as visitor:
        visitor.look = look
        await look()
        yield visitor


async def test_only_an_idle_workload_can_be_asked_for(pipeline, visitor):
    for name, status in {"busy": 409, "dark": 409, "typo": 404}.items():
        assert (await visitor.post("/actions/reclaim", about(name)))[0] == status
    assert await control_records(pipeline.settings, pipeline.bus) == []

    status, answer = await visitor.post("/actions/reclaim", about("idle"))
    assert status == 202
    assert "The reaper is not switched on for lab" in answer["message"]
    await pipeline.run_to(8)
    assert await pipeline.stories() == {"idle": [(6, "planned")]}


@pytest.mark.parametrize(
    ("activity", "minutes_before"),
    [(0.9, 0), (0.9, 0.5), (0.9, 3), (0.05, 0), (None, 1.5), (None, 3)],
)
async def test_a_request_from_a_stale_page_is_dropped_for_good(pipeline, visitor, activity, minutes_before):
    """The pod works, or goes unmeasured, until a minute after the request. Then it is idle again."""
    pipeline.set_activity("idle", activity)
    await pipeline.run_to(5 + minutes_before)
    assert (await visitor.post("/actions/reclaim", about("idle")))[0] == 202
    await pipeline.run_to(pipeline.minute + 1)
    pipeline.set_activity("idle", 0.0)
    await pipeline.run_to(20)
    assert await outcomes(pipeline) == [("withheld", "not_idle")]


async def test_a_request_does_not_come_back_with_the_connector(pipeline, visitor):
    await pipeline.stop()
    assert (await visitor.post("/actions/reclaim", about("idle")))[0] == 202
    await pipeline.start(pipeline.settings)
    pipeline.set_activity("idle", 0.9)
    await pipeline.run_to(6)
    pipeline.set_activity("idle", 0.0)
    await pipeline.run_to(11)
    await pipeline.start(pipeline.settings)  # which relays it again
    await pipeline.run_to(20)
    assert await outcomes(pipeline) == [("withheld", "not_idle")]


@pytest.mark.parametrize(
    ("activity", "back_at", "stories"),
    [(0.0, 11, {"idle": [(12, "planned")]}), (0.9, 11, {"idle": [(12, "withheld")]}), (0.0, 15, {})],
)
async def test_a_held_up_request_lasts_ten_idle_minutes(pipeline, visitor, activity, back_at, stories):
    pipeline.is_watching = False
    assert (await visitor.post("/actions/reclaim", about("idle")))[0] == 202
    pipeline.set_activity("idle", activity)
    await pipeline.run_to(6)
    pipeline.set_activity("idle", 0.0)
    await pipeline.run_to(back_at)
    pipeline.is_watching = True
    await pipeline.run_to(20)
    assert await pipeline.stories() == stories


async def test_a_snooze_outranks_a_request(pipeline, visitor):
    assert (await visitor.post("/actions/snooze", about("idle", seconds=3600)))[0] == 202
    assert (await visitor.post("/actions/reclaim", about("idle")))[0] == 202
    await pipeline.run_to(8)
    assert await pipeline.stories() == {"idle": [(6, "withheld")]}
    await visitor.look()
    status, answer = await visitor.post("/actions/reclaim", about("idle"))
    assert (status, "is snoozed until" in answer["error"]) == (409, True)


async def test_each_change_is_in_both_logs_with_who_made_it(pipeline, visitor, caplog):
    caplog.set_level(logging.INFO)
    on_call = bearer(OTHER_ADMIN)
    answers = [
        await visitor.post("/actions/reclaim", about("idle")),
        await visitor.post("/actions/snooze", about("busy", seconds=60, reason="a demo\nat noon"), on_call),
        await visitor.edit("lab", priority=9000),
        await visitor.edit("lab", on_call, priority=8000),
    ]
    await pipeline.run_to(8)
    await visitor.look()
    by_id = {row["id"]: row["by"] for row in await visitor.log()}
    for (_, answer), name in zip(answers, ("ops", "on-call") * 2, strict=True):
        (line,) = [each for each in caplog.messages if answer["id"] in each]
        assert line.startswith(f"{name} (dashboard token) ") and "\n" not in line
        assert by_id[answer["id"]] == f"{name} (dashboard token)"

    await visitor.post("/actions/reclaim", about("busy"), on_call)
    assert "refused POST '/api/v1/actions/reclaim' by on-call (dashboard token)" in caplog.text


async def test_with_no_policies_there_is_nothing_to_ask_for(bus):
    async with visiting(configured(), bus) as visitor:
        status, answer = await visitor.post("/actions/snooze", about("idle", seconds=60))
    assert (status, "no policies" in answer["error"]) == (403, True)
