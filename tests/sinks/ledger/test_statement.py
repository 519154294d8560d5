"""What the statement says beside the teams' costs, and whose cost centre a move charges."""

import json
import zipfile
from decimal import Decimal

import openpyxl
import polars as pl
import pytest
from typer.testing import CliRunner

from common.errors import FallowError
from fallow.cli import app
from schemas.events.ledger import LedgerRemark
from schemas.events.remarks import NodeRemark
from sinks.ledger.selection import Selection
from tests.sinks.ledger.reconciling import Desk, held, line
from tests.sinks.ledger.statements import START, adjusted, booked, costs, move, statement, tenant, watched
from tests.sinks.ledger.test_savings import saving
from tests.sinks.ledger.two_months import close_september
from tests.sinks.ledger.workbooks import SUMMARIES, table, words
from tests.support.command import write_config

SEPTEMBER = Selection("2026-09")
RED, BLUE = (
    tenant("a", "red", workload="", cost_centre="41"),
    tenant("b", "blue", "blue-lab", cost_centre="42"),
)

pytestmark = pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)


@pytest.fixture
def two_teams(ledger):
    hour = statement(cards=8, price="8", held=[(RED, "unmeasured", 3), (BLUE, "idle", 1)])
    return booked(ledger, hour, saving("released", "1.50"), saving("realised", "2", team="blue"))


def columns(sheet, *titles):
    return [tuple(row[title] for title in titles) for row in table(sheet, titles[-1])]


def test_it_names_bare_pods_and_overheads_cost_centre_and_says_what_was_unmeasured_and_saved(
    two_teams, exported
):
    book = openpyxl.load_workbook(exported(two_teams, "a.xlsx", SEPTEMBER, None, "gpu-hours"))

    assert columns(book["red"], "Workload", "Cost centre", "Currency", "Of which unmeasured", "Cost") == [
        ("Pod/a", "41", "USD", 3, 3),
        ("Free GPUs in pool gpu", "41", "USD", None, 3),
        (None, None, "USD", 3, 6),
    ]
    assert columns(book["Cost centres"], "Cost centre", "Cost") == [("41", 6), ("42", 2), ("Total", 8)]
    assert "3.00 GPU-hours were unmeasured" in words(book["Summary"])
    assert columns(book["Savings"], "Team", "Released", "Realised") == [
        ("blue", 0, 2),
        ("red", Decimal("1.5"), 0),
        ("Total", Decimal("1.5"), 2),
    ]


def test_it_says_where_a_nodes_count_of_cards_is_a_guess(two_teams, exported):
    remark = NodeRemark("", "lab", "n1", "uid-n1", "guessed_count", "8 cards", START, None)
    booked(two_teams, LedgerRemark(id="1", source="/fallow/lab", subject="n1", time=START, data=remark))
    assert "8 cards on n1" in words(
        openpyxl.load_workbook(exported(two_teams, "a.xlsx", SEPTEMBER))["Summary"]
    )


def test_a_move_within_the_month_adjusts_the_total_by_nothing(two_teams, exported):
    adjusted(two_teams, move("red", "blue"))
    book = openpyxl.load_workbook(exported(two_teams, "a.xlsx", SEPTEMBER))
    assert columns(book["Summary"], "Team", "Of which late or adjusted", "Cost") == [
        ("(platform)", None, 4),
        ("blue", 3, 4),
        ("red", -3, 0),
        ("Total", None, 8),
    ]


def test_one_teams_export_says_nothing_of_any_other(two_teams, exported):
    booked(two_teams, statement(node="n2", node_pool="blue-pool", team="blue", price=None))
    close_september(booked(two_teams, *watched("2026-09-30T23:00", "2026-10-01T00:00")), "even")

    path = exported(two_teams, "a.xlsx", SEPTEMBER, team="red")

    book = openpyxl.load_workbook(path)
    assert book.sheetnames == [*SUMMARIES, "red"]
    assert columns(book["Cost centres"], "Cost centre", "Cost") == [("41", 5), ("Total", 5)]
    assert "no price" not in words(book["Summary"])
    with zipfile.ZipFile(path) as parts:
        assert not any(b"blue" in parts.read(name) for name in parts.namelist() if "theme" not in name)
    entries = pl.read_parquet(exported(two_teams, "a.parquet", SEPTEMBER, team="red"))
    assert entries.select("team", "kind", "cost").rows() == [("red", "usage", 3), ("red", "overhead", 2)]
    with pytest.raises(FallowError, match=r"'Red' has no costs for 2026-09\. These teams have: blue, red"):
        exported(two_teams, "a.xlsx", SEPTEMBER, team="Red")


def test_it_ties_out_to_each_invoice_but_not_for_one_team(ledger, exported, tmp_path):
    Desk(booked(ledger, *held(0)), tmp_path).give([line("5.25"), line("2", node="other", hour=0)])

    book = openpyxl.load_workbook(exported(ledger, "a.xlsx", SEPTEMBER))

    *parts, billed = columns(book["Invoices"], "Part", "Currency", "Amount")
    assert (parts[0], billed) == (("Teams", "USD", Decimal("5.25")), ("Billed", "USD", Decimal("7.25")))
    assert sum(amount for *_, amount in parts) == billed[-1]
    assert "Invoices" not in openpyxl.load_workbook(exported(ledger, "a.xlsx", SEPTEMBER, team="red"))


@pytest.fixture
def reattribute(two_teams, tmp_path):
    def run(*flags, **settings):
        config = write_config(tmp_path, cluster="lab", ledger={"file": two_teams.location}, **settings)
        words = (
            "ledger",
            "reattribute",
            "--month",
            "2026-09",
            "--team",
            "red",
            "-o",
            "json",
            "-c",
            str(config),
        )
        return CliRunner().invoke(app, [*words, *flags])

    return run


@pytest.mark.parametrize(
    ("flags", "attribution", "payer"),
    [
        ("--to-team blue", [], "blue/42"),
        ("--to-team blue", [{"match": {"namespace": "lab"}, "team": "red", "cost_centre": "41"}], "blue/42"),
        ("--to-team blue --to-cost-centre 7", [], "blue/7"),
        ("--to-team new", [{"match": {"team": "new"}, "cost_centre": "43"}], "new/43"),
        ("--to-team new", [], "new/(unattributed)"),
    ],
)
def test_hours_that_move_to_a_team_take_its_cost_centre(two_teams, reattribute, flags, attribution, payer):
    done = reattribute(*flags.split(), attribution=attribution)

    assert json.loads(done.stdout)["corrected_node_hours"] == 1
    assert costs(two_teams, "team", "cost-centre", "namespace")[f"{payer}/lab"] == "3.00"
    assert ("no known cost centre" in done.stderr) == ("(" in payer)


def test_a_team_with_several_cost_centres_needs_to_be_told_which(two_teams, reattribute):
    booked(two_teams, statement(node="n2", held=[(tenant("c", "blue", cost_centre="44"), "busy", 1)]))
    done = reattribute("--to-team", "blue")
    assert "blue has several cost centres: 42, 44. Say which with --to-cost-centre" in str(done.exception)
    assert costs(two_teams, "team")["red"] == "3.00"
