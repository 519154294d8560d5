"""Whatever people write in names, labels and annotations stays text."""

from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from tests.fallow.dashboard.visits import control_records

pytestmark = pytest.mark.asyncio(loop_scope="module")

# For HTML's attributes and text, for plotly's own tags, entities and templates, and for Jinja.
MARKUP = "\"'><img src=x onerror=console.error(1)><b>&amp;%{y}$x$<a href=x>{{7*7}}"
_MADE_BY_IT = "img[src=x], b, a[href=x], .chart a, .chart tspan[style*=bold]"


async def shown(tab):
    """The page's text, once it is known that the markup has made no element."""
    await expect(tab.page.locator(_MADE_BY_IT)).to_have_count(0)
    return " ".join(await tab.texts("main"))


async def click(tab, text):
    await tab.page.locator("main a", has_text=text).first.click()
    await tab.page.wait_for_load_state()
    await tab.settle()


async def test_on_every_page_and_through_every_link(own_lab):
    _, tab = await own_lab(suffix=MARKUP)
    for path, names in {
        "/": ["n1", "A10G", "trainer", "vision"],
        "/topology": ["n1", "b", "big", "notebook-0"],
        "/costs": ["speech"],
        "/actions": ["notebook", "speech"],
        "/control": ["speech", "dark"],
    }.items():
        await tab.visit(path)
        text = await shown(tab)
        assert [name for name in names if name + MARKUP not in text] == [], path

    assert await tab.page.locator(".coming small[title]").get_attribute("title") == f"a demo{MARKUP}"
    await click(tab, "dark")
    assert f"a demo{MARKUP}" in await shown(tab)
    await click(tab, "dark-0")
    assert f"n1{MARKUP}" in await shown(tab)
    assert await tab.page.title() == f"vision{MARKUP}/dark-0{MARKUP} · Fallow · lab"
    await click(tab, "n1")
    assert await tab.text("h1") == f"Pods on n1{MARKUP}"
    assert f"trainer-0{MARKUP}" in await shown(tab)


async def test_in_a_charts_legend_and_hover_text(own_lab):
    _, tab = await own_lab(suffix=MARKUP)
    await tab.visit("/costs")
    assert list(await tab.series("#cost-USD")) == ["(platform)", f"vision{MARKUP}", f"speech{MARKUP}"]

    await tab.page.locator("#cost-USD .point").first.hover(force=True)
    await expect(tab.page.locator("#cost-USD .hoverlayer .legendtext")).to_have_text(
        ["(platform) : 5.48 USD", f"vision{MARKUP} : 3.00 USD", f"speech{MARKUP} : 2.52 USD"]
    )
    await shown(tab)


async def test_in_dialogs_and_their_answers(own_lab):
    lab, tab = await own_lab(suffix=MARKUP, anonymous="admin")
    page, about = tab.page, f"StatefulSet speech{MARKUP}/notebook{MARKUP}"
    await tab.skip_charts()
    await tab.visit("/control")
    await page.locator("[data-dialog=snooze]").first.click()
    assert await tab.text("#snooze h2") == f"Snooze {about}"
    await page.get_by_label("Reason").fill(f"why{MARKUP}")
    await page.keyboard.press("Enter")
    await expect(page.locator("#feedback")).to_contain_text(about)
    await tab.settle()
    await shown(tab)
    assert (await control_records(lab.settings, lab.bus))[-1].owner.name == f"notebook{MARKUP}"

    await lab.model.catch_up()
    await tab.visit("/actions")
    assert f"why{MARKUP}" in await shown(tab)


async def test_in_the_address(own_lab):
    _, tab = await own_lab(tokens={"ops": {"token": "t" * 32}})
    await tab.visit(f"/actions?{urlencode({'search': MARKUP, MARKUP: MARKUP})}")
    await expect(tab.page.get_by_role("searchbox")).to_have_value(MARKUP)
    await shown(tab)
    await tab.visit(f"/sign-in?{urlencode({'next': MARKUP})}")
    await expect(tab.page.locator("[name=next]")).to_have_value(MARKUP)
    await shown(tab)
    await tab.visit(f"/pod?{urlencode({'namespace': 'a', 'name': MARKUP})}")
    assert MARKUP in await shown(tab)
    tab.expect_problem("status of 404")
