"""A dashboard that nobody looks at does no work, and its next visitor still sees the present."""

import asyncio

import aiohttp
import pytest

from fallow.dashboard import attention, model
from fallow.dashboard.app import listening, make_app
from fallow.dashboard.context import MODEL
from fallow.dashboard.responses.control import PodQuery
from tests.fallow.dashboard.visits import configured
from tests.support.scene import at


@pytest.mark.parametrize("reads_meanwhile", [False, True])
async def test_it_draws_nothing_until_a_visitor_comes(pipeline, monkeypatch, tmp_path, reads_meanwhile):
    monkeypatch.setattr(attention, "REST_SECONDS", 0.01 if reads_meanwhile else 300)
    monkeypatch.setattr(attention, "WATCHED_SECONDS", 0)
    monkeypatch.setattr(model, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(model, "_WAKE_SECONDS", 120)
    settings = configured()
    settings.state_dir = str(tmp_path)
    pipeline.add_pod("notebook")
    await pipeline.start(settings)
    await pipeline.run_to(2)
    await pipeline.events()

    app = make_app(settings, pipeline.bus)

    async def drawn():
        return (await app[MODEL].freshness()).sources[1].as_of

    async with listening(app) as url, aiohttp.ClientSession(url) as http, asyncio.timeout(120):
        reading = asyncio.create_task(app[MODEL].run())
        while await drawn() != at(2):
            await asyncio.sleep(0.01)
        if reads_meanwhile:
            while not app[MODEL]._attention.is_deserted:
                await asyncio.sleep(0.01)
        await pipeline.run_to(4)
        await pipeline.events()
        await asyncio.sleep(0.2)
        assert await drawn() == at(2)
        # Else, with these times, the visit would be forgotten before it is answered.
        monkeypatch.setattr(attention, "REST_SECONDS", 300)
        await asyncio.sleep(0.2)
        async with http.get("/api/v1/freshness") as answer:
            assert (await answer.json())["sources"][1]["as_of"] == at(4)
        reading.cancel()


async def test_one_that_starts_deserted_holds_no_cluster_and_its_first_visitor_misses_nothing(
    pipeline, monkeypatch, tmp_path
):
    monkeypatch.setattr(model, "_FIRST_WAKE_SECONDS", 120)
    settings = configured()
    settings.state_dir = str(tmp_path)
    pipeline.add_pod("early", 0.5)
    await pipeline.start(settings)
    deserted, watched = (model.Model(settings, pipeline.bus, may_rest=True) for _ in range(2))
    deserted.desert()
    for minute in 3, 9, 12:
        await pipeline.run_to(minute)
        await pipeline.events()
        await deserted.catch_up()
        await watched.catch_up()
        assert not (deserted.snapshot.sites or deserted._checkpoint.fold.cluster.hosts)
        pipeline.add_pod(f"after-{minute}", 0.25)

    reading = asyncio.create_task(deserted.run())
    await deserted.wake()
    for name in "early", "after-3":
        query = PodQuery(namespace="lab", name=name, range="1h")
        shown, expected = await deserted.pod(query), await watched.pod(query)
        assert (shown.pod, shown.chart) == (expected.pod, expected.chart)
    reading.cancel()
