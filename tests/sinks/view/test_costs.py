"""Costs, savings and exports are the ledger's own, on both of its databases."""

import asyncio
import json
import re
import threading
from contextlib import AsyncExitStack, closing
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from connectors.bus.sqlite import SqliteBus
from fallow.cli import app
from fallow.config import load_settings
from fallow.dashboard.model import Model
from fallow.dashboard.queries import ledger_reader
from fallow.dashboard.responses.costs import CostsQuery, ExportQuery
from schemas.records.prices import Price
from sinks.ledger.store import Ledger
from tests.fallow.dashboard.visits import visiting
from tests.sinks.ledger.statements import booked, closed, statement, watched
from tests.sinks.ledger.test_savings import saving
from tests.sinks.ledger.two_months import LATER, two_months
from tests.support.command import write_config


class Books:
    def __init__(self, folder, bus, ledger):
        self.folder, self.bus, self.ledger = folder, bus, ledger

    async def model(self, **ledger):
        place = {"file" if self.ledger.is_sqlite else "url": self.ledger.location}
        dashboard = {"listen": "127.0.0.1:0"}
        self.config = write_config(self.folder, cluster="lab", ledger=place | ledger, dashboard=dashboard)
        model = Model(load_settings(self.config, {}), self.bus)
        await model.catch_up()
        return model

    def command(self, *words):
        done = CliRunner().invoke(app, ["ledger", *words, "-c", str(self.config), "--cluster", "lab"])
        assert done.exit_code == 0, done.output
        return done.stdout

    def told(self, *words):
        return json.loads(self.command(*words, "-o", "json"))


@pytest.fixture
def books(request, tmp_path):
    is_postgresql = getattr(request, "param", "") == "postgresql"
    location = request.getfixturevalue("postgresql").new_schema() if is_postgresql else tmp_path / "ledger.db"
    with closing(SqliteBus(tmp_path / "topics.db")) as bus, closing(Ledger(str(location))) as ledger:
        yield Books(tmp_path, bus, ledger)


@pytest.mark.parametrize(
    ("books", "overhead"), [("sqlite", "gpu-hours"), ("postgresql", "platform")], indirect=["books"]
)
async def test_each_month_is_what_the_commands_say(books, overhead):
    booked(
        two_months(booked(books.ledger, saving("released", "0.505"))),
        saving("realised", "2", start=LATER, team="gone"),
        saving("realised", "1", start="2026-09-18T00:00:00Z", team="gone"),  # after September's close
    )
    model = await books.model(overhead=overhead)
    newest = await model.costs(CostsQuery())
    assert (newest.month, newest.months, newest.closed) == ("2026-10", ["2026-10", "2026-09"], False)
    assert newest.periods == ["2026-09-17", "2026-09-18", "2026-10-02"]
    assert ("to the platform" in newest.overhead[-1]) == (overhead == "platform")

    for month in newest.months:
        answer = await model.costs(CostsQuery(month=month))
        report, teams = books.told("report", "--month", month), {each.team: each for each in answer.teams}
        assert len(report["rows"]) > 2
        for told, shown in [
            *((row, teams[row["team"]]) for row in report["rows"]),
            (*report["totals"], *answer.totals),
        ]:
            assert (shown.cost, shown.cost_before) == (told["cost"], told["cost_before"])
            assert shown.gpu_hours == pytest.approx(float(told["gpu_seconds"]) / 3600, abs=0.001)
            for part in "idle_cost", "overhead_cost":
                assert abs(Decimal(getattr(shown, part) or 0) - Decimal(told[part])) < Decimal("0.01")
        for row in books.told("report", "--month", month, "--by", "day,team")["rows"]:
            assert teams[row["team"]].cost_over_time[answer.periods.index(row["day"])] == row["cost"]
        by_state = books.told("report", "--month", month, "--by", "state")["rows"]
        states = [row for row in by_state if row["gpu_seconds"] != "0"]  # those are of the month before
        assert [(each.state, each.cost) for each in answer.states] == [
            (it["state"], it["cost"]) for it in states
        ]

        (saved,) = books.told("savings", "--month", month)["rows"]
        shown = teams[saved["team"]]
        assert [shown.released or "0.00", shown.realised or "0.00"] == [
            saved[kind]["amount"] for kind in ("released", "realised")
        ]
    (gone,) = [each for each in newest.teams if each.team == "gone"]
    assert (gone.cost, gone.realised, gone.realised_over_time) == ("0.00", "3.00", [None, "1.00", "2.00"])


async def test_a_young_month_goes_by_the_hour_and_follows_the_ledger(books):
    booked(books.ledger, statement(price="3"), statement(start="2026-09-17T16:00:00Z", node="n2", price=None))
    model = await books.model()
    answer = await model.costs(CostsQuery())
    assert (answer.step, answer.periods) == ("hour", [f"2026-09-17T{hour}:00" for hour in (14, 15, 16)])
    assert [(each.team, each.cost, each.idle_cost, each.unpriced_gpu_hours) for each in answer.teams] == [
        ("(platform)", "2.00", "0.00", 2),
        ("red", "1.00", "1.00", 1),
    ]
    assert answer.totals[0].cost_over_time == ["3.00", None, None]
    assert answer.freshness.as_of == "2026-09-17T17:00:00Z"

    booked(books.ledger, statement(30, start="2026-09-21T00:00:00Z", price="3"))
    await model.catch_up()
    answer = await model.costs(CostsQuery())
    assert (answer.step, answer.totals[0].cost_over_time) == ("day", ["3.00", None, None, None, "1.50"])
    assert answer.freshness.as_of == "2026-09-21T00:30:00Z"

    booked(books.ledger, statement(45, start="2026-09-21T00:00:00Z", price="3"), saving("released", "7"))
    await model.catch_up()
    (total,) = (await model.costs(CostsQuery())).totals
    assert (total.cost, total.released, total.released_over_time[0]) == ("5.25", "7.00", "7.00")

    empty = await model.costs(CostsQuery(month="2025-01"))
    assert (empty.month, empty.months, empty.teams, empty.problem) == ("2025-01", ["2026-09"], [], None)


@pytest.mark.parametrize(
    ("start", "step", "first", "last"),
    [
        ("2026-09-20T10:00:00Z", "day", "2026-09-20", "2026-10-01"),  # late
        ("2026-10-01T01:00:00Z", "hour", "2026-10-01T01:00", "2026-10-01T03:00"),
        ("2026-10-01T05:00:00Z", "hour", "2026-10-01T03:00", "2026-10-01T05:00"),  # the last node has left
        ("2026-10-09T00:00:00Z", "day", "2026-10-01", "2026-10-09"),
    ],
)
async def test_the_chart_has_a_saving_from_a_time_with_no_cost(books, start, step, first, last):
    closed(booked(books.ledger, statement(), *watched("2026-09-30T23:00", "2026-10-01")))
    booked(books.ledger, statement(start="2026-10-01T03:00:00Z"), saving("realised", "7", start=start))
    answer = await (await books.model()).costs(CostsQuery())
    assert (answer.step, answer.periods[0], answer.periods[-1]) == (step, first, last)
    (total,) = answer.totals
    assert list(filter(None, total.realised_over_time)) == [total.realised] == ["7.00"]


async def test_a_ledger_that_is_away_is_named_and_its_last_figures_stay(books, tmp_path):
    booked(books.ledger, statement(price="3")).close()
    model, path = await books.model(), tmp_path / "ledger.db"
    path.rename(tmp_path / "away.db")
    await model.catch_up()
    kept = await model.costs(CostsQuery())
    assert (kept.totals[0].cost, kept.freshness.status) == ("3.00", "stale")
    assert "there is no ledger at" in kept.freshness.sources[-1].note

    model = await books.model()
    assert "there is no ledger at" in (await model.costs(CostsQuery())).problem
    assert not path.exists()
    (tmp_path / "away.db").rename(path)
    await model.catch_up()
    assert (await model.costs(CostsQuery())).totals[0].cost == "3.00"


async def test_any_fault_in_reading_the_ledger_stays_on_the_costs_page(books, caplog):
    booked(books.ledger, statement(price="3"))
    with books.ledger.writing() as connection:
        connection.exec_driver_sql("DELETE FROM calendar")
    model = await books.model()
    await model.catch_up()
    assert "the log says why" in (await model.costs(CostsQuery())).problem
    assert caplog.text.count("the dashboard has no new costs") == 1


async def test_a_slow_ledger_holds_up_no_request(books, monkeypatch):
    booked(books.ledger, statement(price="3"))
    model, read_month, began, may_end = (
        await books.model(),
        ledger_reader.read_month,
        threading.Event(),
        threading.Event(),
    )

    def slowly(*arguments):
        began.set()
        assert may_end.wait(120)
        return read_month(*arguments)

    monkeypatch.setattr(ledger_reader, "read_month", slowly)
    booked(books.ledger, statement(node="n2", price="3"))
    reading = asyncio.create_task(model.catch_up())
    assert await asyncio.to_thread(began.wait, 120)
    assert (await model.costs(CostsQuery())).totals[0].cost == "3.00"
    just_started = Model(model.settings, books.bus)
    assert "still being read" in (await just_started.costs(CostsQuery())).problem
    may_end.set()
    await reading
    assert (await model.costs(CostsQuery())).totals[0].cost == "6.00"


async def test_exports_are_the_commands_files(books, tmp_path):
    two_months(books.ledger)
    model = await books.model()
    async with visiting(model.settings, books.bus, model) as visitor:
        files = {}
        for each in (await visitor.get("/costs?month=2026-09"))[1]["exports"]:
            async with visitor.http.get(each["url"]) as response:
                files[response.content_disposition.filename] = await response.read()
        assert (await visitor.get("/costs/export?month=2026-01"))[0] == 404
        assert (await visitor.get("/costs/export?month=2026-09&format=pdf"))[0] == 400

    assert files["fallow-lab-2026-09.xlsx"].startswith(b"PK")
    for name, form in ("csv", "csv"), ("parquet", "parquet"), ("focus.csv", "focus"):
        books.command("export", str(path := tmp_path / f"own.{name}"), "--month", "2026-09", "--format", form)
        assert files[f"fallow-lab-2026-09.{name}"] == path.read_bytes()


async def test_only_a_few_exports_may_be_under_way_and_none_leaves_a_file(books):
    booked(books.ledger, statement())
    model = await books.model()
    async with visiting(model.settings, books.bus, model) as visitor:
        async with AsyncExitStack() as stack:
            paths = [
                await stack.enter_async_context(model.export(ExportQuery(month="2026-09"))) for _ in range(4)
            ]
            status, body = await visitor.get("/costs/export?month=2026-09")
            assert (status, "4 exports are under way" in body["error"]) == (503, True)
        assert not any(path.parent.exists() for path in paths)
        async with visitor.http.get("/api/v1/costs/export?month=2026-09") as response:
            assert (response.status, response.content_type) == (200, "text/csv")


async def test_the_costs_page_shows_each_budget_as_the_command_does(books):
    booked(
        books.ledger,
        statement(price="30", team="<b>red"),
        statement(cluster="eu", price=Price("1", "EUR", "config")),
    )
    budgets = [{"team": "<b>red", "cluster": "lab", "amount": 8}, {"team": "red", "amount": 1}]
    config = write_config(
        books.folder, cluster="lab", ledger={"file": books.ledger.location}, budgets=budgets
    )
    model = Model(settings := load_settings(config, {"FALLOW_DASHBOARD__LISTEN": "127.0.0.1:0"}), books.bus)
    await model.catch_up()

    async with visiting(settings, books.bus, model) as visitor, visitor.http.get("/costs") as response:
        page, (_, answer) = await response.text(), await visitor.get("/costs")

    done = CliRunner().invoke(app, ["ledger", "budgets", "-c", str(config), "-o", "json"])
    assert (done.exit_code, answer["budgets"]) == (1, json.loads(done.stdout)["budgets"])
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    assert "team &lt;b&gt;red in cluster lab over 10.00 125% 8.00 USD 3,220 rough 10 to 6,430" in text
    assert "The budget of team red cannot be worked out" in text
