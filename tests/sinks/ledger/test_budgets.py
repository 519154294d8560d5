"""Budgets, on simulated days: their figures, their forecast, and one event for each crossing."""

import json
from contextlib import closing
from datetime import date, timedelta
from decimal import Decimal

import msgspec
import pytest
from typer.testing import CliRunner

from benchmarks import forecast as simulated
from common import metrics
from common.bus import Message
from common.errors import FallowError
from common.times import DAY_MS, format_time, parse_time
from connectors.bus.reader import read_topic
from connectors.bus.sqlite import SqliteBus
from fallow.cli import app
from fallow.config import load_settings
from schemas.events.budgets import BudgetEvent, Forecast
from schemas.records.prices import Price
from sinks.ledger.budgets import watch
from sinks.ledger.budgets.forecast import outlook
from sinks.ledger.budgets.standings import read_standings
from sinks.ledger.sink import book_topic
from tests.sinks.ledger.statements import adjusted, booked, charge, event, hour, move, statement, tenant
from tests.support.command import write_config

RED = tenant(cost_centre="41")
on_sqlite = pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)


def days(first, count, price="30", cluster="lab"):
    """Each has one hour's cost, of which red holds a third, and is watched to its end."""
    starts_ms = [parse_time(first) + index * DAY_MS for index in range(count)]
    own = {"price": price, "cluster": cluster, "held": [(RED, "busy", 1)]}
    last_hour = hour(format_time(starts_ms[-1] + DAY_MS * 23 // 24), 0, cluster)
    return [*(statement(start=format_time(each), **own) for each in starts_ms), last_hour]


@pytest.fixture
def configured(tmp_path):
    def load(*budgets, **more):
        return load_settings(write_config(tmp_path, **{"cluster": "lab", "budgets": budgets} | more), {})

    return load


def standings(ledger, settings, month="2026-09"):
    with ledger.reading() as connection:
        return read_standings(connection, ledger.calendar, settings, month)


def exactly(amount):
    return Forecast(amount, amount, amount, is_rough=False)


def test_spend_is_the_reports_and_only_what_recurs_is_projected(ledger, configured):
    booked(ledger, *days("2026-09-01", 10), *days("2026-09-01", 10, Price("3", "EUR", "config"), "eu"))
    booked(ledger, charge("support", "7", "2026-09-09T00:00:00Z", team="red"))
    budgets = {"team": "red"}, {"cost_centre": 41, "cluster": "lab"}, {"cluster": "eu", "currency": "EUR"}
    rates = {"EUR": {"2026-09-01": 2}}

    found, problems = standings(
        ledger,
        configured(
            *(each | {"amount": 500} for each in budgets), exchange_rates=rates, ledger={"overhead": "even"}
        ),
    )

    assert [(each.budget, each.spent, each.currency, each.forecast) for each in found] == [
        ("team red", "367.00", "USD", exactly("1087.00")),
        ("cost centre 41 in cluster lab", "300.00", "USD", exactly("900.00")),
        ("cluster eu", "30.00", "EUR", exactly("90.00")),
    ]
    assert (found[0].as_of, problems) == ("2026-09-11T00:00:00Z", [])
    found, problems = standings(ledger, configured(*(each | {"amount": 500} for each in budgets)))
    assert (len(found), len(problems)) == (2, 1)
    assert "team red cannot be worked out: the config has no exchange rate for EUR" in problems[0]


@on_sqlite
def test_a_forecast_draws_on_the_month_before_but_not_on_unwatched_or_partial_days(ledger, configured):
    settings = configured({"team": "red", "amount": 500})
    booked(ledger, statement(start="2026-08-20T23:00:00Z", price="3"), *days("2026-08-21", 4))
    booked(ledger, *days("2026-09-01", 1))

    (september,), (august,) = (standings(ledger, settings, month).budgets for month in ("2026-09", "2026-08"))

    assert (september.forecast, august.spent, august.forecast) == (exactly("300.00"), "41.00", None)


def test_a_forecast_knows_weekends_and_follows_a_resized_fleet():
    month = [date(2026, 9, 1) + timedelta(index) for index in range(30)]
    office = {day: 20 if day.weekday() >= 5 else 100 for day in month[:25]}
    assert outlook(office, dict.fromkeys(month[25:], 1)) == pytest.approx((340, 340, 340), rel=0.02)
    resized = {day: 100 if day.day < 18 else 200 for day in month[:20]}
    assert outlook(resized, dict.fromkeys(month[20:], 1)).expected == pytest.approx(2000, rel=0.05)


def test_the_range_holds_in_about_four_simulated_months_of_five():
    held = [simulated.measure(kind, 16, days_gone=12, days_before=14, seed=1)[0] for kind in simulated.KINDS]
    assert 0.7 < sum(held) / len(held) < 0.92


@on_sqlite
def test_the_command(ledger, configured, tmp_path):
    booked(ledger, *days("2026-09-01", 2))
    configured({"team": "red", "amount": 250}, {"team": "rde", "amount": 1}, ledger={"file": ledger.location})

    text, document = (
        CliRunner(env={"COLUMNS": "120"})
        .invoke(app, ["ledger", "budgets", "-c", f"{tmp_path}/fallow.yaml", *more])
        .stdout
        for more in ((), ("-o", "json"))
    )

    assert "team red heading over USD 250.00 20.00 8% ~300 20 580" in " ".join(text.split())
    assert "Nothing is booked to rde in this month." in text
    assert json.loads(document)["budgets"][0]["forecast"]["is_rough"]


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ([{"amount": 1}], "say whose budget it is"),
        ([{"team": "a", "cost_centre": "b", "amount": 1}], "not both"),
        ([{"team": "a", "amount": 0}], "above 0"),
        ([{"team": "a", "amount": "20.000"}], "Write thousands with no separator"),
        ([{"team": "a", "amount": 1, "alert_at_percent": [0.8]}], "alert_at_percent"),
        ([{"team": "a", "amount": 1}] * 2, "a second budget for team a"),
    ],
)
def test_a_budget_that_is_unclear_is_refused(configured, budgets, message):
    with pytest.raises(FallowError, match=message):
        configured(*budgets)


@pytest.fixture
def bus(tmp_path):
    """It does not compact, so that an event that is sent twice shows."""
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as opened:
        yield opened


@pytest.fixture(autouse=True)
def _own_metrics(monkeypatch):
    for metric in metrics.TEAM_SPEND, metrics.BUDGET_SPENT, metrics.BUDGET_FORECAST:
        monkeypatch.setattr(metric, "values", {})


async def told(bus, settings):
    batches = [messages async for messages in read_topic(bus, settings.topics().budget_events)]
    events = [msgspec.json.decode(each.value, type=BudgetEvent) for messages in batches for each in messages]
    return [(each.data.month, each.data.percent or "forecast") for each in events]


async def test_each_crossing_is_one_event_through_crashes_and_a_rebuild(
    new_ledger, configured, bus, monkeypatch
):
    ledger, settings = new_ledger(), configured({"team": "red", "amount": 200, "alert_at_percent": [25, 50]})
    send = bus.send

    async def looked(*records, into=ledger):
        """By a process that has just started."""
        await watch.BudgetWatch(settings, bus, booked(into, *records)).look()
        return await told(bus, settings)

    async def crash(messages):
        await send(messages[:1])
        raise KeyboardInterrupt

    assert await looked(*days("2026-09-01", 2)) == []  # a rough forecast alerts nobody
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bus, "send", crash)
        await looked(*days("2026-09-03", 3))
    first = [("2026-09", 25), ("2026-09", "forecast")]
    assert await looked() == await looked() == first
    for teams in ("red", "blue"), ("blue", "red"):  # under the share, and over it again
        adjusted(ledger, move(*teams))
        assert await looked() == first
    assert await looked(*days("2026-09-01", 6), into=new_ledger()) == first
    # September's invoice comes in October.
    late = await looked(*days("2026-10-01", 1), charge("support", "50", "2026-09-30T00:00:00Z", team="red"))
    assert late == [*first, ("2026-09", 50), ("2026-10", "forecast")]


async def test_of_clusters_that_share_a_ledger_and_a_budget_one_announces_it(ledger, configured, bus):
    booked(ledger, *days("2026-09-01", 1))
    both = [configured({"team": "red", "amount": 12}, cluster=name) for name in ("lab", "prod")]
    for settings in both:
        await watch.BudgetWatch(settings, bus, ledger).look()
    assert [await told(bus, settings) for settings in both] == [[("2026-09", 80)], []]


@on_sqlite
async def test_a_ledger_that_is_catching_up_announces_nothing_yet(ledger, configured, bus):
    settings = configured({"team": "red", "amount": 12})
    watching, topics = (
        watch.BudgetWatch(settings, bus, booked(ledger, *days("2026-09-01", 1))),
        settings.topics(),
    )
    await bus.send(
        [Message(topics.ledger, 0, b"key", msgspec.json.encode(event(hour("2026-09-02T00:00:00Z"))))]
    )

    await watching.look()
    assert await told(bus, settings) == []
    await book_topic(bus, topics, ledger)
    await watching.look()
    assert await told(bus, settings) == [("2026-09", 80)]


@on_sqlite
async def test_the_metric_has_a_bounded_number_of_teams_and_all_of_the_spend(
    ledger, configured, bus, monkeypatch
):
    monkeypatch.setattr(watch, "MOST_TEAMS", 2)
    held = [(tenant(f"p{cards}", f"team-{cards}"), "busy", cards) for cards in range(1, 5)]
    booked(ledger, statement(cards=10, price="10", held=held), statement(cluster="other"))

    await watch.BudgetWatch(configured({"team": "team-1", "amount": Decimal(4)}), bus, ledger).look()

    assert metrics.TEAM_SPEND.values == {("team-4", "USD"): 4, ("team-3", "USD"): 3, ("(others)", "USD"): 3}
    assert metrics.BUDGET_SPENT.values == {("team team-1",): 0.25}
