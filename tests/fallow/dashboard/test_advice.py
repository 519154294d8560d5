"""The advice routes, from the events to the control topic and back."""

import random
import time

import pytest

from common.times import DAY_MS, HOUR_MS
from fallow.dashboard import sending
from fallow.dashboard.model import Model
from tests.fallow.dashboard.visits import VIEWER, bearer, configured, control_records, visiting
from tests.support.advice import item, message, pool_item, review
from tests.support.scene import ms

WEB = {"item": item("web")["id"]}


@pytest.fixture
async def visitor(bus, monkeypatch):
    """Of a Fallow with no policies, which advises all the same."""

    async def tell(*events):
        await bus.send([message(settings.topics(), *each) for each in events])

    async def advice(query=""):
        await model.catch_up()
        return (await visitor.get(f"/advice?{query}"))[1]

    async def names(query=""):
        answer = await advice(query)
        dismissed = [(each["item"]["name"], each["note"]) for each in answer["dismissed"]["rows"]]
        return [each["name"] for each in answer["items"]["rows"]], dismissed

    settings, clock = configured(), iter(range(ms(1), ms(2)))
    monkeypatch.setattr(sending, "now_ms", lambda: next(clock))
    async with visiting(settings, bus, model := Model(settings, bus)) as visitor:
        visitor.tell, visitor.advice, visitor.names = tell, advice, names
        yield visitor


@pytest.mark.parametrize("seed", range(3))
async def test_the_newest_event_of_each_item_counts_in_any_order(visitor, seed):
    events = [
        (ms(0) - DAY_MS, "opened", item("web", "9000")),
        (ms(0), "updated", item("web", "99.5", team="vision")),
        (ms(0), "opened", item("unpriced", None, risk="high")),
        (ms(0), "opened", pool_item("general")),
        (ms(0), "closed", item("again", "100", reason="dismissed")),
        (ms(0), "opened", item("again", "100")),
        (ms(0) - DAY_MS, "opened", item("gone")),
        (ms(0), "closed", item("gone", reason="taken")),
        (ms(0) - 9 * DAY_MS, "opened", item("never-sent-again")),
        (ms(-60), "reviewed", review(ms(-60), bill_per_month="1")),
        (ms(0), "reviewed", review(ms(0))),
    ]
    await visitor.tell(*random.Random(seed).sample(2 * events, 2 * len(events)))
    assert await visitor.names() == (["general", "again", "web", "unpriced"], [])
    for query, name in {
        "search=VISION": "web",
        "risk=high": "unpriced",
        "kind=remove_nodes": "general",
    }.items():
        assert await visitor.names(query) == ([name], [])
    answer = await visitor.advice("risk=high")
    assert (answer["evidence_hours"], answer["review"]["bill_per_month"]) == (48, "8030")
    assert answer["worth"] == {
        "items": 4,
        "freed_gpus": 6,
        "freed_per_month": "199.5",
        "nodes": 1,
        "saving_per_month": "1460",
        "nodes_with_advice": 2,
        "saving_with_advice_per_month": "2920",
        "currency": "USD",
        "list_price": False,
    }


async def test_a_dismissal_needs_an_admin_a_reason_and_an_open_item(visitor, bus):
    await visitor.tell((ms(0), "opened", item("web")))
    await visitor.advice()
    assert (await visitor.post("/advice/dismiss", WEB | {"reason": "no"}, bearer(VIEWER)))[0] == 403
    for body, status in [
        (WEB | {"reason": " "}, 400),
        (WEB | {"reason": "x" * 501}, 400),
        ({"item": "typo", "reason": "no"}, 404),
    ]:
        assert (await visitor.post("/advice/dismiss", body))[0] == status
    assert (await visitor.post("/advice/bring-back", WEB))[0] == 409
    assert await control_records(configured(), bus) == []


async def test_requests_show_at_once_and_the_fold_has_the_last_word(visitor):
    await visitor.tell((ms(0), "opened", item("web")))
    await visitor.advice()
    assert (await visitor.post("/advice/dismiss", WEB | {"reason": "a launch"}))[0] == 202
    assert await visitor.names() == ([], [("web", "ops (dashboard token): a launch")])
    await visitor.tell((ms(2), "closed", item("web", reason="dismissed", note="the fold's note")))
    assert await visitor.names() == ([], [("web", "the fold's note")])

    assert (await visitor.post("/advice/bring-back", WEB))[0] == 202
    assert await visitor.names() == (["web"], [])
    await visitor.tell(
        (later_ms := ms(0) + 3 * HOUR_MS, "reviewed", review(later_ms))
    )  # it did not open again
    assert await visitor.names() == ([], [])


async def test_a_dismissed_item_returns_when_its_evidence_changes(visitor):
    await visitor.tell((ms(0), "opened", item("web")))
    await visitor.advice()
    await visitor.post("/advice/dismiss", WEB | {"reason": "a launch"})
    await visitor.tell((ms(60), "opened", item("web", gpus=8)))
    assert await visitor.names() == (["web"], [])


async def test_thousands_of_items_cost_a_page_little(visitor):
    await visitor.tell(*((ms(0), "opened", item(f"web-{number}", str(number))) for number in range(5000)))
    await visitor.http.get("/advice")  # which compiles the templates
    assert (await visitor.advice())["items"]["total"] == 5000
    began = time.thread_time()
    async with visitor.http.get("/advice?search=web-4") as response:
        assert "shop/web-4999" in await response.text()
    assert time.thread_time() - began < 0.5
