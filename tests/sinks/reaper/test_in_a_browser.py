"""An owner and a second person, each in a browser, on the live pipeline with the real control plane.

The connectors, the folds, chat and the reaper all run, on a clock that the test moves minute by minute.
"""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from html import unescape

import msgspec
import pytest
from playwright.async_api import expect

from fallow.dashboard import sending, sessions
from fallow.dashboard.app import ROUTES, listening, make_app
from fallow.dashboard.guard import SIGN_IN, SIGN_OUT
from fallow.dashboard.model import Model
from tests.support.browser import open_tab, run_chromium

TOKENS = {name: {"token": f"{name}-token-" * 4, "person": name} for name in ("owner", "other")}
READS = "GET", "HEAD"
URL = "https://fallow.example.com"  # only written in chat's link
RULE = {"name": "lab", "window": "2m", "reclaim_after": "8m", "apply_to_running": True}

_POST = """async ([path, body]) => {
  const { csrf } = document.getElementById("page").dataset;
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": csrf };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  return [response.status, (await response.json()).error];
}"""


class Scene:
    """`notebook` is the owner's, and idle. `training` is the other's, and at work."""

    def __init__(self, bench, pipeline, chat):
        self.bench, self.pipeline, self.chat = bench, pipeline, chat
        people = {"notebook": "owner", "training": "other"}
        self.owners = {
            name: bench.scaled(name, pod=pipeline.here, annotations={"fallow/owner": person})
            for name, person in people.items()
        }
        self.measure(notebook=0, training=90)
        dashboard = {"listen": "127.0.0.1:0", "url": URL, "anonymous": "none", "edit_policies": True}
        pipeline.start(RULE, chat, dashboard=dashboard | {"tokens": TOKENS})
        self.model = Model(bench.settings, bench.bus)
        self.app = make_app(bench.settings, bench.bus, self.model)

    def measure(self, **load):
        self.pipeline.load = {self.bench.pods(name)[0]["metadata"]["name"]: load[name] for name in load}

    def replicas(self):
        return [self.bench.plane.get(each)["spec"]["replicas"] for each in self.owners.values()]

    async def run(self, minutes):
        """Gives the reaper's answers."""
        answers = await self.pipeline.run(minutes)
        await self.model.catch_up()
        return answers

    async def run_until_warned(self):
        """The pod's start has the API server's time, which a slow set-up puts ahead of this clock."""
        for _ in range(30):
            assert await self.run(1) == []
            if messages := self.chat.slack.in_channel("DUOWNER"):
                return messages
        pytest.fail("no warning came")

    async def run_until_shown(self, tab, words):
        """A watch may be any number of this clock's minutes late."""
        async with asyncio.timeout(300):
            await self.run(2)
            while words not in await shown(tab):
                await self.run(1)

    async def refuse_all(self, tab):
        """Each route that is not for reading, with a body that is valid and is about the notebook."""
        served = {each.resource.canonical for each in self.app.router.routes() if each.method not in READS}
        changes = {route.path: route for route in ROUTES if route.method not in READS}
        assert served - {SIGN_IN, SIGN_OUT} == changes.keys()
        values = {"namespace": self.bench.namespace, "kind": "Deployment", "name": "notebook", "seconds": 60}
        values |= {"item": f"reclaim/{self.bench.namespace}/Deployment/notebook", "reason": "mine now"}
        values |= {"rule": "lab", "revision": "1", "priority": 8000, "idle_threshold_seconds": 60}
        before = await self.bench.read(self.bench.topics.control)
        for path, route in changes.items():
            body = {
                each.name: values[each.name] for each in msgspec.structs.fields(route.takes) if each.required
            }
            msgspec.convert(body, route.takes)
            status, error = await tab.page.evaluate(_POST, [path, body])
            cause = "not known to belong to other" if route.role == "owner" else "needs the admin role"
            assert (status, cause in error) == (403, True), (path, error)
        assert await self.bench.read(self.bench.topics.control) == before
        await shown(tab)  # by when the console has told of every refusal
        tab.expect_problem("status of 403")
        assert await buttons(tab) == []


@pytest.fixture
async def scene(bench, pipeline, chat, monkeypatch):
    for module in sending, sessions:
        monkeypatch.setattr(module, "_PATIENCE_SECONDS", 120)
    scene = Scene(bench, pipeline, chat)
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(scene.app))
        browser = await stack.enter_async_context(run_chromium())
        scene.tabs = [await stack.enter_async_context(open_tab(browser, url)) for _ in TOKENS]
        for tab in scene.tabs:
            await tab.skip_charts()
            await tab.page.add_init_script("localStorage.setItem('fallow.refresh', '0')")
        yield scene


async def follow_link(tab, link, person):
    await tab.visit(link)
    await tab.page.get_by_label("Token").fill(TOKENS[person]["token"])
    async with tab.page.expect_navigation():
        await tab.page.get_by_role("button", name="Sign in").click()
    assert tab.page.url.endswith(link)


async def shown(tab):
    """What the page now says will happen."""
    await tab.page.get_by_role("button", name="Refresh", exact=True).click()
    await tab.settle()
    return await tab.text("#next")


async def buttons(tab):
    return await tab.texts("main [data-dialog]")


async def ask(tab, button, confirmation, **choices):
    await tab.page.locator("main [data-dialog]").get_by_text(button, exact=True).click()
    dialog = tab.page.get_by_role("dialog")
    for name, label in choices.items():
        await dialog.locator(f"[name={name}]").select_option(label=label)
    await dialog.get_by_role("button", name=confirmation, exact=True).click()
    await expect(dialog).to_have_count(0)
    await tab.settle()


async def test_a_warned_owner_snoozes_releases_and_restores_and_nobody_else_can(scene):
    bench, (owner, other) = scene.bench, scene.tabs

    (warning,) = await scene.run_until_warned()
    link = unescape(re.search(rf'{URL}(/workload[^\s"|>\\]+)', json.dumps(warning.body))[1])
    await follow_link(owner, link, "owner")
    await follow_link(other, link, "other")
    assert "it is stopped at" in await shown(owner)
    assert await owner.texts("#history .tag") == ["warned"]
    assert await buttons(owner) == ["Release", "Snooze"]
    await scene.refuse_all(other)

    await ask(owner, "Snooze", "Snooze", seconds="1 day")
    assert await scene.run(8) == []  # well past the time that the warning named
    assert "It is snoozed until" in await shown(owner)
    assert (scene.replicas(), sorted(await buttons(owner))) == ([1, 1], ["Lift snooze", "Snooze"])
    await scene.refuse_all(other)

    await ask(owner, "Lift snooze", "Lift snooze")
    assert await scene.run(2) == []
    await shown(owner)
    await ask(owner, "Release", "Release now")
    assert await scene.run(3) == ["applied: stopped"]
    bench.running(0, "notebook")
    scene.measure(training=90)

    await scene.run_until_shown(owner, "has no running pod")
    assert "Fallow scaled Deployment notebook to 0" in await shown(owner)
    assert (scene.replicas(), await buttons(owner)) == ([0, 1], ["Restore"])
    await scene.refuse_all(other)

    await owner.follow("Mine")
    listed = owner.page.locator("#workloads h3", has_text=bench.namespace)  # other tests share the cluster
    await expect(listed).to_have_text([f"{bench.namespace}/notebook"])
    await ask(owner, "Restore", "Restore")
    assert await scene.run(1) == ["restored: requested"]
    assert (scene.replicas(), await owner.visit(link)) == ([1, 1], 200)
    assert "It has been restored" in await shown(owner)
    bench.running(1, "notebook")
    scene.measure(notebook=90, training=90)

    await scene.run_until_shown(owner, "Peak activity 90%")
    await scene.refuse_all(other)
    history = list(zip(await owner.texts("#history .tag"), await owner.texts("#history li p"), strict=True))
    assert {"warned", "applied", "restored"} <= dict(history).keys()
    assert [step for step, words in reversed(history) if words.startswith("owner (dashboard token) ")] == [
        "snoozed",
        "snooze lifted",
        "reclaim requested",
        "restore requested",
    ]
