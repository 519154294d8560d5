"""Advice on the pages. Its names have markup, which must stay text."""

import pytest
from playwright.async_api import expect

from common.times import HOUR_MS, format_time
from tests.fallow.dashboard.pages.lab import END_MS
from tests.fallow.dashboard.pages.test_changes import confirm, press
from tests.fallow.dashboard.pages.test_markup import MARKUP, shown
from tests.support.advice import item, message, pool_item, review

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOTEBOOK = item("notebook", "1500", "speech", "StatefulSet", change=f"# {MARKUP}\nkubectl get pods")
POOL = {
    "name": MARKUP,
    "since": format_time(END_MS - 2 * HOUR_MS),
    "step_minutes": 60,
    "size_gpus": [11, 11],
    "held_gpus": [5.5, 5],
    "busy_gpus": [2, 1.5],
    "cost_per_month": "8030",
    "floor_gpus": 3,
    "floor_per_month": "2190",
}
TAKEN = {
    "item": item("old"),
    "summary": "",
    "since": POOL["since"],
    "freed_gpus": 1,
    "freed_per_month": "365",
}
LEAD = {"namespace": "shop", "name": "llm", "team": MARKUP, "summary": "It may fit a slice.", "gpus": 1}


async def test_from_the_first_page_to_an_item_that_is_copied_dismissed_and_brought_back(own_lab):
    lab, tab = await own_lab(anonymous="admin")
    assert "Fallow has 2 hours of evidence so far." in await (await tab.page.request.get("/advice")).text()
    events = [("opened", NOTEBOOK), ("opened", pool_item(MARKUP))]
    events += [("reviewed", review(END_MS, pools=[POOL], taken=[TAKEN], leads=[LEAD]))]
    await lab.bus.send([message(lab.settings.topics(), END_MS, *each) for each in events])
    await lab.model.catch_up()

    await tab.visit("/")
    assert await tab.figures("#spend") == {
        "Spent so far": "22.00 USD",
        "A month at this rate": "8,030 USD",
        "Wasted: held, not working": "4.52 USD 21%, idle or standby",
        "Wasted: held by nobody": "7.48 USD 34%, free or stranded",
    }
    assert [each.split()[0] for each in await tab.texts("#first .worth")] == ["Saves", "Frees"]
    await tab.follow("All advice (2)")
    assert list((await tab.figures("#worth")).values()) == [
        "8,030 USD at the period's mean",
        "1,460 USD 1 node",
        "2,920 USD 2 nodes",
        "2 GPUs worth 1,500 USD a month",
    ]
    lines = {"Busy": [2, 1.5], "Held": [5.5, 5], "Size": [11, 11], "Floor": [3, 3]}
    assert await tab.series("#pool-1") == lines
    assert await tab.figures("#taken") == {
        "Promised": "2 GPUs, 730 USD a month",
        "Freed": "1 GPU, 365 USD a month",
    }
    assert f"It may fit a slice.holds 1 GPU, team {MARKUP}" in await shown(tab)
    await tab.page.set_viewport_size({"width": 360, "height": 700})
    await tab.page.wait_for_function("() => document.documentElement.scrollWidth == 360")

    await tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await tab.page.get_by_role("button", name="Copy").last.click()
    assert await tab.page.evaluate("navigator.clipboard.readText()") == NOTEBOOK["change"]

    await tab.follow("Stop speech/notebook")
    await press(tab, "Dismiss the advice for speech/notebook")
    await tab.page.get_by_label("Why it does not apply").fill(MARKUP)
    assert (await confirm(tab, "Dismiss")).startswith("Dismissed.")
    await lab.model.catch_up()
    await tab.follow("Advice", "header.top")
    assert f"anonymous (dashboard): {MARKUP}" in await shown(tab)
    await expect(tab.page.locator("#items .item")).to_have_count(1)

    await press(tab, "Bring back the advice for speech/notebook")
    await confirm(tab, "Bring back")
    await lab.model.catch_up()
    await press(tab, "Refresh")
    await expect(tab.page.locator("#items .item")).to_have_count(2)
    assert "brought back the advice" in await (await tab.page.request.get("/actions")).text()
