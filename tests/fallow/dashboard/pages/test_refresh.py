"""What changes a page in place: refreshing, the time range, a table's controls and the theme."""

import pytest
from playwright.async_api import expect

from schemas.records.control import Paused
from tests.fallow.dashboard.pages.lab import END_MS

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def log_something(lab, reason):
    record = Paused(id=reason, sent_ms=END_MS, paused=True, reason=reason)
    await lab.bus.send([record.message(lab.settings.topics())])
    await lab.model.catch_up()


async def test_it_refreshes_on_a_timer_or_by_hand_and_keeps_what_is_being_typed(own_lab):
    lab, tab = await own_lab()
    page, log, search = tab.page, tab.page.locator("#actions"), tab.page.get_by_role("searchbox")
    await page.clock.install()
    await tab.visit("/actions")
    await search.fill("half a wo")
    await log_something(lab, "the first")
    await page.clock.fast_forward("30")
    await expect(log).to_contain_text("the first")
    await expect(search).to_be_focused()
    await expect(search).to_have_value("half a wo")

    await page.get_by_label("Automatic refresh").select_option("by hand")
    await tab.visit("/actions")
    await expect(page.get_by_label("Automatic refresh")).to_have_value("0")
    await log_something(lab, "the second")
    await page.clock.fast_forward("10:00")
    await expect(page.locator("#old")).to_be_visible()
    await tab.settle()
    await expect(log).not_to_contain_text("the second")
    await page.get_by_role("button", name="Refresh").click()
    await expect(log).to_contain_text("the second")
    await expect(page.locator("#old")).to_be_hidden()


async def test_it_keeps_its_figures_and_says_so_while_fallow_is_away(tab):
    await tab.visit("/topology")
    await tab.page.context.set_offline(True)
    await tab.page.set_viewport_size({"width": 900, "height": 300})
    await tab.follow("7d", "#shapes")  # at the foot of the page
    await expect(tab.page.locator("#unreachable")).to_contain_text("Fallow cannot be reached.")
    await expect(tab.page.locator("#unreachable")).to_be_in_viewport()
    assert await tab.texts(".rack .name") == ["n1", "n2", "n3", "n4"]
    tab.expect_problem("ERR_INTERNET_DISCONNECTED")

    await tab.page.context.set_offline(False)
    await tab.page.route(
        "**/topology*", lambda route: route.fulfill(status=502, body="<h1>nginx</h1>"), times=1
    )
    await tab.page.get_by_role("button", name="Try again").click()
    await expect(tab.page.locator("#unreachable")).to_contain_text("Fallow is not answering the proxy")
    tab.expect_problem("status of 502")
    await tab.page.get_by_role("button", name="Try again").click()
    await expect(tab.page.locator("#unreachable")).to_be_hidden()


async def test_the_time_range_redraws_the_charts_and_is_in_the_history(tab):
    async def drawn():
        start = await tab.page.locator("#gpu-use").evaluate("chart => chart.layout.xaxis.range[0]")
        return start[:16].replace("T", " "), {*(await tab.series("#gpu-use"))["Running tasks"]}

    await tab.visit("/")
    whole_day = await drawn()
    assert whole_day[0] == "2026-09-16 16:00"
    assert whole_day[1] >= {None, 16, 20, 40}

    await tab.follow("1h")
    assert await drawn() == ("2026-09-17 15:00", {40})
    assert tab.page.url.endswith("/?range=1h")

    await tab.page.go_back()
    await expect(tab.page.locator(".segments [aria-current]")).to_have_text("24h")
    await tab.settle()
    assert await drawn() == whole_day


async def test_a_table_is_sorted_paged_and_searched_apart_from_the_other(tab):
    async def nodes():
        await tab.settle()
        return await tab.texts("#nodes td:first-child")

    await tab.skip_charts()
    await tab.visit("/?nodes.page_size=2")
    await tab.follow("Node", "#nodes")
    assert await nodes() == ["n1", "n2"]
    await tab.follow("Node", "#nodes")
    assert await nodes() == ["plain", "n4"]
    await tab.follow("Last", "#nodes")
    assert await nodes() == ["n1"]
    assert (await tab.text("#nodes footer")).startswith("5 to 5 of 5 nodes")

    await tab.page.get_by_role("searchbox", name="Name, model or pod").fill("a10g")
    await tab.page.keyboard.press("Enter")
    assert await nodes() == ["n3", "n2"]  # from the first page again, and in the same order
    assert len(await tab.rows("#workloads")) == 3

    await tab.page.keyboard.press("Escape")  # which empties the box, as its cross does
    await expect(tab.page.locator("#nodes td:first-child")).to_have_text(["plain", "n4"])
    assert "search" not in tab.page.url


async def test_the_theme_follows_the_system_until_one_is_chosen(tab):
    light, dark = "rgb(255, 255, 255)", "rgb(24, 28, 34)"

    async def is_in(colour):
        await expect(tab.page.locator("#figures")).to_have_css("background-color", colour)
        await expect(tab.page.locator("#usage .main-svg").first).to_have_css("background-color", colour)

    await tab.visit("/pod?namespace=vision&name=trainer-0")
    await is_in(light)
    await tab.page.emulate_media(color_scheme="dark")
    await is_in(dark)
    await tab.page.get_by_label("Theme").select_option("Light")
    await is_in(light)
    await tab.page.reload()
    await is_in(light)
