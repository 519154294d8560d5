"""Shortening and lifting a snooze, and its cap, from a request to the fold's decision."""

import pytest
from msgspec.structs import replace

from common.times import MINUTE_MS, Duration
from fallow.dashboard.model import Model
from tests.fallow.dashboard.test_actions import RULE, about
from tests.fallow.dashboard.visits import configured, control_records, visiting
from tests.support.scene import at


@pytest.fixture
async def visitor(pipeline):
    """Both pods have been idle for five minutes, and `idle` has been warned."""

    async def at_minute(minute):
        await pipeline.run_to(minute)
        await pipeline.events()
        await model.catch_up()

    rule = RULE | {"warn_after": "3m", "reclaim_after": "8m"}
    settings = replace(configured([rule]), max_snooze=Duration(10 * MINUTE_MS))
    await pipeline.start(settings)
    pipeline.add_pod("idle")
    pipeline.add_pod("marked", annotations={"fallow/snooze-until": at(11)})
    async with visiting(settings, pipeline.bus, model := Model(settings, pipeline.bus)) as visitor:
        visitor.at_minute = at_minute
        await at_minute(5)
        yield visitor


async def until(visitor, name="idle"):
    return (await visitor.get(f"/workloads/lab/Pod/{name}"))[1]["workload"]["snoozed_until"]


async def can_lift(visitor, name):
    return (await visitor.get(f"/workloads/lab/Pod/{name}"))[1]["workload"]["can_lift"]


async def test_it_is_shortened_and_lifted_and_a_new_warning_follows(pipeline, visitor):
    assert (await visitor.post("/actions/lift", about("idle")))[0] == 409
    for minute, seconds in ((5, 540), (6, 180)):
        assert (await visitor.post("/actions/snooze", about("idle", seconds=seconds)))[0] == 202
        await visitor.at_minute(minute + 1)
        assert await until(visitor) == at(minute + seconds / 60)
    assert await can_lift(visitor, "idle")
    assert (await visitor.post("/actions/lift", about("idle")))[0] == 202
    await visitor.at_minute(7)
    assert await until(visitor) is None
    assert (await visitor.get("/workloads/lab/Pod/idle"))[1]["workload"]["can_reclaim"]
    await visitor.at_minute(15)
    steps = [each for each in (await pipeline.stories())["idle"] if each[1] != "withheld"]
    assert steps == [(3, "warned"), (6, "closed"), (8, "warned"), (13, "planned")]
    told = [row["summary"] for row in await visitor.log() if row["by"]]
    assert "lifted the snooze" in told[2] and f"until {at(9)}, in place of {at(14)}" in told[1]


async def test_what_would_change_nothing_is_refused_and_not_logged(pipeline, visitor):
    for path, body in (("snooze", about("marked", seconds=60)), ("lift", about("marked"))):
        status, answer = await visitor.post(f"/actions/{path}", body)
        assert status == 409 and f"stays snoozed until {at(11)}: that is the annotation" in answer["error"]
    assert await control_records(pipeline.settings, pipeline.bus) == []
    assert not await can_lift(visitor, "marked")


async def test_the_cap_shortens_it_and_then_refuses_it(visitor):
    status, answer = await visitor.post("/actions/snooze", about("idle", seconds=3600))
    assert status == 202 and f"until {at(15)}. That is as long as the cap of 10m" in answer["message"]
    await visitor.at_minute(17)
    status, answer = await visitor.post("/actions/snooze", about("idle", seconds=60))
    assert status == 409 and "it has reached the cap of 10m" in answer["error"]
