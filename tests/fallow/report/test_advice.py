"""The advice in a report and in its summary, against sums worked out by hand."""

import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from fallow.report.advice import in_reading_order, outlook_of, title_of, worth_of
from fallow.report.html import _whole
from fallow.report.terminal import print_summary
from tests.fallow.report.advised import DAY, advised_fleet
from tests.fallow.report.reading import Report, outlines, text_of
from tests.support.browser import run_chromium
from tests.support.scene import Scene

OUTLOOK = [
    "Giving back nodes would save 2,920 USD a month (20% of the bill), "
    "or 4,380 USD a month (30% of the bill) once the workloads are changed.",
    "Changing 2 workloads would free 3 GPUs, worth 2,190 USD a month. "
    "A freed GPU lowers the bill only once its node goes.",
]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return advised_fleet(Scene(tmp_path_factory.mktemp("fleet"))).replay(DAY)


@pytest.fixture(scope="module")
def report(result):
    return Report(result)


def printed(summary, **options):
    print_summary(summary, Console(width=120, file=(out := io.StringIO()), **options))
    return out.getvalue()


def test_it_opens_with_three_things_and_a_node_that_is_paid_for_is_none_of_them(report, result):
    assert result.summary.advice.items[0].name == "owned"  # the largest `per_month`
    first = list(report.part("first").iter("a"))
    assert [[text_of(link.find(f".//{tag}")) for tag in ("h3", "strong")] for link in first] == [
        ["Give back 2 nodes of the pool rented", "Saves 2,920 USD a month"],
        ["Let ml/warm scale to zero", "Frees 2 GPUs"],
        ["Stop ml/old", "Frees 1 GPU"],
    ]
    for link in first:
        assert report.text(link.get("href")[1:]).startswith(text_of(link.find(".//h3")))
    assert [text_of(each) for each in report.part("first").findall("p")] == OUTLOOK
    assert "Saves nothing since that is 2 GPUs already paid for" in report.text("item-4")


def test_the_summary_opens_with_the_same(result):
    opening = printed(result.summary).partition("Where the GPU money went")[0].splitlines()
    assert opening[1].endswith("Another 48.0 sat unused on standby.")
    assert [line.rsplit(". ", 1)[0] for line in opening[4:10:2]] == [
        "1. Give back 2 nodes of the pool rented",
        "2. Let ml/warm scale to zero",
        "3. Stop ml/old",
    ]
    assert opening[-3:-1] == OUTLOOK


def test_every_item_has_its_command_and_the_nodes_that_could_go_are_the_items(report, result):
    commands = {each.text for each in report.part("advice").iter("pre")}
    assert commands == {item.change for item in result.summary.advice.items}
    assert report.tiles["nodes"] == ["3", "4 once the workloads are changed."]
    assert "2 nodes could go, and 3 once the workloads are changed." in report.text("nodes")
    assert "on purpose" not in report.source


def test_a_pools_chart_has_its_held_and_busy_cards_against_its_size(report):
    charts = {text_of(each.find(".//h3")): each.find("svg") for each in report.part("nodes").iter("figure")}
    for layer, gpus in ("size", 8), ("idle", 4), ("busy", 1):
        (outline,) = outlines(charts["rented"], layer, DAY)
        assert set(outline) == {(0, 0), (0, gpus), (DAY, gpus), (DAY, 0)}


def test_a_small_saving_leads_and_one_that_must_wait_comes_last(result):
    advice = result.summary.advice
    pool, warm = (next(item for item in advice.items if item.name == name) for name in ("rented", "warm"))
    small = replace(pool, saving_per_month="5")
    waiting = replace(pool, nodes=0, gpus=0, per_month="0", saving_per_month="0")
    unpriced = replace(warm, per_month=None, currency=None)
    assert in_reading_order([waiting, unpriced, warm, small]) == [small, warm, unpriced, waiting]
    assert title_of(waiting) == "Later, give back 3 nodes of the pool rented"
    assert (worth_of(waiting)[0], worth_of(unpriced)[1]) == ("Saves nothing yet", "with no price")
    saving, freed = outlook_of(replace(advice, items=[waiting, warm, unpriced]))
    assert "but only once" in saving
    partly_priced = replace(pool, saving_with_advice_per_month=None)
    assert outlook_of(replace(advice, items=[partly_priced]))[0].endswith("a month (20% of the bill).")
    assert "4 GPUs, worth at least 1,460" in freed


def test_under_a_day_it_says_why_no_workload_has_an_item(scene):
    scene.node("n1")
    scene.pod("ml/a", "n1")
    scene.gpu("n1", 0, "ml/a", 0)
    result = scene.replay()
    why = "Advice on workloads needs a day of history, except for a hung job, and there is only 1 hour."
    assert why in Report(result).text("first")
    assert why in printed(result.summary)


def test_a_command_is_text_and_is_never_cut_short():
    assert _whole(f"# <b>\n{'x' * 900}") == f"# &lt;b&gt;\n{'x' * 900}"


async def test_on_a_phone_the_three_things_are_on_the_first_screen(result):
    async with run_chromium() as browser:
        page = await browser.new_page(viewport={"width": 360, "height": 640})
        await page.goto((result.folder / "report.html").as_uri())
        box = await page.locator("#first li").nth(2).bounding_box()
        assert box["y"] + box["height"] <= 640
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
