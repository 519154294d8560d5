"""A team's cost is the same wherever it is read, for every overhead rule, on both databases."""

import csv
import json
import random
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import openpyxl
import polars as pl
import pytest

from common.times import HOUR_MS, format_time, parse_time
from fallow.dashboard.queries.costs import month_fields
from fallow.frames import read_ledger
from fallow.report.spend import Spend
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings
from schemas.settings.ledger import LedgerSettings
from sinks.ledger.overhead import RULES
from sinks.ledger.reprice import Repricer
from sinks.ledger.selection import Selection
from sinks.ledger.totals import Totals
from sinks.view.books import read_month
from tests.fallow.report.reading import Report
from tests.sinks.ledger.statements import (
    adjusted,
    booked,
    charge,
    closed,
    costs,
    labels,
    move,
    report_of,
    statement,
    tenant,
    watched,
)
from tests.sinks.ledger.workbooks import SUMMARIES, table
from tests.support.command import fallow, write_config

MONTH_END_MS = parse_time("2026-10-01")
TEAMS, CENTRES, NODES = ("red", "blue", "Grün", ""), ("41", "42", ""), ("n1", "n2", "n3")


def simulated_hours(rng, hours):
    """Of three nodes in two pools, around September's end. Some hours have no pod at all."""

    def holder(index):
        own = {"cost_centre": rng.choice(CENTRES), "workload": rng.choice(["", "Job/a", "Job/b"])}
        who = tenant(f"p{index}", rng.choice(TEAMS), rng.choice("xy"), **own)
        return who, rng.choice(["busy", "idle", "unmeasured"]), rng.randint(1, 2)

    return [
        statement(
            start=format_time(MONTH_END_MS + hour * HOUR_MS),
            node=node,
            cards=7,
            node_pool="small" if node == "n3" else "large",
            price=rng.choice(["1", f"{rng.uniform(0, 99):.7f}"]),
            held=[holder(index) for index in range(rng.randrange(4))],
        )
        for hour in hours
        for node in NODES
    ]


def summed(pairs):
    sums = Counter()
    for name, amount in pairs:
        sums[name] += amount or 0
    return {name: amount for name, amount in sums.items() if amount}


def team_of(line):
    return line["team"] or ("(unattributed)" if line["namespace"] else "(platform)")


def by_the_rule(statements, rule):
    """Each team's exact cost, worked out apart from the ledger."""
    entries = [entry for each in statements for entry in each.entries]
    owed = Counter()
    for entry in entries:
        held = [each for each in entries if each.pod]
        users = summed(
            (each.team or "(unattributed)", Fraction(each.gpu_seconds))
            for each in [it for it in held if it.node_pool == entry.node_pool] or held
        )
        if entry.pod or rule == "platform":
            users = {entry.team or ("(unattributed)" if entry.pod else "(platform)"): 1}
        weights = dict.fromkeys(users, 1) if rule == "even" else users
        owed.update(
            {team: Fraction(entry.cost) * own / sum(weights.values()) for team, own in weights.items()}
        )
    return owed


def check_reports(ledger, month, rule, exact, cents):
    for by in ("hour", "pod", "cost-centre", "node", "state", "kind"):
        rows = report_of(ledger, "team", by, month=month, overhead=rule, compare=False).rows
        assert summed((row.names[0], row.figures.nanos) for row in rows) == exact, by
        assert summed((row.names[0], row.cost) for row in rows) == cents, by


def check_entries(ledger, exported, month, rule, exact):
    def nanos(lines):
        return summed((team_of(line), Decimal(line["cost"] or 0) * 10**9) for line in lines)

    def written(name, wanted=None):
        return exported(ledger, name, Selection(month), wanted, rule)

    with (path := written("a.csv")).open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert nanos(lines) == exact
    assert len({line["id"] for line in lines}) == len(lines)
    assert nanos(pl.read_parquet(written("a.parquet")).to_dicts()) == exact
    focus = pl.read_parquet(written("b.parquet", "focus"))
    assert (
        nanos(focus.select(team="x_Team", namespace="SubAccountName", cost="BilledCost").to_dicts()) == exact
    )
    config = write_config(path.parent, ledger={"overhead": rule})
    assert nanos(read_ledger(ledger.location, month=month, config=config).to_dicts()) == exact


def check_statement(ledger, exported, month, rule, cents):
    book = openpyxl.load_workbook(exported(ledger, "a.xlsx", Selection(month), None, rule))
    (*teams, total), (*centres, same_total) = table(book["Summary"]), table(book["Cost centres"])
    lines = [(sheet.title, line) for sheet in book.worksheets[len(SUMMARIES) :] for line in table(sheet)[:-1]]
    by_centre = report_of(ledger, "cost-centre", month=month, overhead=rule)

    assert summed((row["Team"], row["Cost"]) for row in teams) == cents
    assert summed((row["Cost centre"], row["Cost"]) for row in centres) == summed(
        (row.names[0], row.cost) for row in by_centre.rows
    )
    parts = {
        "Cost": "nanos",
        "Of which late or adjusted": "adjusted_nanos",
        "Of which overhead": "overhead_nanos",
    }
    for title, name in (parts | {"Of which unmeasured": "unmeasured_nanos"}).items():
        whole = round(Decimal(getattr(by_centre.totals[0].figures, name)) / 10**9, 2)
        assert (
            sum(row[title] or 0 for row in teams) == (total[title] or 0) == (same_total[title] or 0) == whole
        )
        assert summed((team, line[title]) for team, line in lines) == summed(
            (it["Team"], it[title]) for it in teams
        )
        assert summed((line["Cost centre"], line[title]) for _, line in lines) == summed(
            (row["Cost centre"], row[title]) for row in centres
        )

    alone = openpyxl.load_workbook(exported(ledger, "b.xlsx", Selection(month), None, rule, team="red"))
    assert table(alone["red"]) == table(book["red"])
    assert table(alone["Summary"])[:-1] == [row for row in teams if row["Team"] == "red"]


def check_dashboard(ledger, month, rule, cents):
    with ledger.reading() as connection:
        page = month_fields(month, read_month(connection, ledger.calendar, "lab", month, rule))
    assert summed((row.team, Decimal(row.cost)) for row in page["teams"]) == cents
    bars = ((row.team, Decimal(bar or 0)) for row in page["teams"] for bar in row.cost_over_time)
    assert summed(bars) == cents
    return page["step"]


def check_month(ledger, exported, month, rule):
    """Returns each team's nanos, and the step of the dashboard's chart."""
    rows = report_of(ledger, "team", month=month, overhead=rule).rows
    exact, cents = (
        summed((row.names[0], row.figures.nanos) for row in rows),
        summed((row.names[0], row.cost) for row in rows),
    )
    check_reports(ledger, month, rule, exact, cents)
    check_entries(ledger, exported, month, rule, exact)
    check_statement(ledger, exported, month, rule, cents)
    return exact, check_dashboard(ledger, month, rule, cents)


@pytest.mark.parametrize("rule", RULES)
def test_every_report_page_and_export_agrees(ledger, exported, rule, request):
    """`--hypothesis-seed` draws other histories."""
    rng = random.Random(f"{request.config.getoption('hypothesis_seed')} {request.node.name}")
    september = simulated_hours(rng, (-26, -25, -2, -1))
    booked(ledger, *september, *map(labels, NODES), *watched("2026-09-30T23:00", "2026-10-01T00:00"))

    exact, step = check_month(ledger, exported, "2026-09", rule)
    owed = by_the_rule(september, rule)
    assert (step, exact.keys()) == ("hour", owed.keys())
    assert all(abs(owed[team] * 10**9 - nanos) < 5 for team, nanos in exact.items())
    # The parts of a month add up to it, but for each part's own rounding.
    cut = format_time(MONTH_END_MS - rng.choice((25, 24, 1)) * HOUR_MS)
    parts = [report_of(ledger, "team", overhead=rule, **{end: cut}).rows for end in ("start", "end")]
    in_parts = summed((row.names[0], row.figures.nanos) for rows in parts for row in rows)
    assert all(abs(in_parts[team] - nanos) < 9 for team, nanos in exact.items())
    totals = Totals(LedgerSettings(overhead=rule))
    for each in september:
        totals.add(each)
    page = {team.whole.name: str(team.whole.cost) for team in Spend(totals).teams}
    assert page == costs(ledger, "team", month="2026-09", overhead=rule)

    closed(ledger, overhead=rule)
    booked(ledger, *simulated_hours(rng, (-3, 0, 1)), charge("a credit", "-7.005"))
    booked(ledger, charge("support", "12.345", team=rng.choice(TEAMS[:3]), cost_centre=rng.choice(CENTRES)))
    adjusted(ledger, Repricer(ledger, Settings(prices=[PriceRule(node_hour=Decimal("3.7"))])), "reprice")
    for month in ("2026-09", "2026-10"):
        adjusted(ledger, move("blue", rng.choice(["red", "violet"]), "43"), month=month)

    other = rng.choice([each for each in RULES if each != rule])
    check_entries(ledger, exported, "2026-09", other, exact)
    assert costs(ledger, "team", month="2026-09", overhead=other) == page
    check_month(ledger, exported, "2026-10", rule)


def test_a_replays_page_spreads_overhead_as_the_ledger_does_also_across_a_months_end(scene):
    end = (13 * 24 + 10) * 60  # of September, in the scene's minutes
    scene.config["ledger"] = {"overhead": "gpu-hours"}
    scene.node("n1", 4, start=end - 300)
    scene.pod("lab/a", "n1", labels={"team": "red"}, start=end - 300)
    scene.pod("lab/b", "n1", labels={"team": "blue"}, start=end + 240)

    page = Report(scene.replay(end + 300, end - 300))

    # Red bears all of September's 15, and 5/6 of October's 14.
    assert {team: row["Cost, USD"] for team, row in page.rows("teams").items()} == {
        "red": "36.67",
        "blue": "3.33",
        "Total": "40.00",
    }
    assert RULES["gpu-hours"] in page.text("teams")


@pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)
def test_a_closed_month_has_one_statement_whatever_flags_are_given(ledger, out):
    booked(ledger, statement(price="3"), *watched("2026-09-30T23:00", "2026-10-01T00:00"))
    closed(ledger, overhead="even")
    asked = "--month", "2026-09", "--overhead", "platform", "--ledger", ledger.location

    written = fallow("ledger", "export", "a.xlsx", *asked, cwd=out)
    reported = fallow("ledger", "report", "-o", "json", *asked, cwd=out)

    assert (
        written.stderr == reported.stderr == "note: 2026-09 is closed, and keeps its overhead rule, even.\n"
    )
    assert [(row["team"], row["cost"]) for row in json.loads(reported.stdout)["rows"]] == [("red", "3.00")]
    assert [row["Cost"] for row in table(openpyxl.load_workbook(out / "a.xlsx")["Summary"])] == [3, 3]
