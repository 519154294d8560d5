"""Exports, on both databases. test_focus.py has what is particular to FOCUS."""

import csv
import io
import re
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import polars as pl
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape

from common.errors import FallowError
from schemas.records.prices import Price
from sinks.ledger import csv_file
from sinks.ledger.dimensions import Dimension
from sinks.ledger.exports import lines, workbook
from sinks.ledger.exports import statement as statement_module
from sinks.ledger.exports.batch import Batch
from sinks.ledger.exports.tabular import write_parquet
from sinks.ledger.report import build_report
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from tests.sinks.ledger.statements import booked, ending, statement, tenant
from tests.sinks.ledger.two_months import (
    LATER,
    OCTOBER,
    SEPTEMBER,
    close_september,
    fill_october,
    move,
    september,
    two_months,
)
from tests.sinks.ledger.workbooks import SUMMARIES, table, words
from tests.support.command import fallow, write_config

ALL = Selection()
EVERY_FORMAT = [
    ("a.csv", None),
    ("a.parquet", None),
    ("a.xlsx", None),
    ("a.csv", "focus"),
    ("a.parquet", "focus"),
]
FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", "\r=1"]


def csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode(), newline="")))


def with_teams(ledger, teams, price="1.006"):
    held = [(tenant(f"p{index}", team, workload=team), "idle", 1) for index, team in enumerate(teams)]
    return booked(ledger, statement(held=held, cards=len(teams), price=price))


def test_csv_has_the_cells_of_a_replays_ledger_csv(ledger, exported):
    held = [(tenant('a, "b"\nç', "=red"), "idle", 1)]
    statements = [
        statement(held=held, price="0.3333333333333333333333"),
        statement(node="n2", price=None),
        statement(node="n3", price="0"),
        statement(7.001, node="n4", price="1200"),
    ]
    replayed = csv_file.LedgerCsv(text := io.StringIO(newline=""))
    for each in statements:
        replayed.write(each)

    rows = csv_rows(exported(booked(ledger, *statements), "a.csv"))

    text.seek(0)
    assert [{name: row[name] for name in csv_file.COLUMNS} for row in rows] == list(csv.DictReader(text))


def test_late_usage_and_adjustments_point_back(ledger, exported):
    rows = csv_rows(exported(two_months(ledger), "a.csv", OCTOBER))
    (corrected,) = {
        row["statement_id"] for row in csv_rows(exported(ledger, "b.csv", SEPTEMBER)) if row["node"] == "N2"
    }

    moved = [row for row in rows if row["kind"] == "reattribute"]
    assert [(row["team"], row["gpu_seconds"], row["cost"]) for row in moved] == [
        ("blue", "-3600", "-1.890666667"),
        ("violet", "3600", "1.890666667"),
    ]
    expected = {
        "statement_id": corrected,
        "usage_month": "2026-09",
        "billing_month": "2026-10",
        "outcome": "preempted",
        "adjustment_id": "blue-violet",
        "adjustment_made": LATER,
        "adjustment_by": "finance",
        "adjustment_reason": "a typo",
    }
    assert all(row.items() >= expected.items() for row in moved)
    assert {(row["node"], row["usage_month"]) for row in rows if row["kind"] == "late"} == {("n4", "2026-09")}


@pytest.mark.parametrize("wanted", ["csv", "focus"])
def test_a_closed_month_is_the_same_bytes_later_and_from_another_ledger(
    ledger, exported, tmp_path, monkeypatch, wanted
):
    first = exported(close_september(booked(ledger, *september())), "a.csv", SEPTEMBER, wanted).read_bytes()
    booked(fill_october(ledger), ending("a", "failed", LATER))
    other = Ledger(tmp_path / "other.db")
    for record in reversed(september()):  # so that every key differs
        booked(other, record)
    monkeypatch.setattr(lines, "BATCH_ROWS", 2)

    assert first.count(b"\r\n") == 10
    assert exported(ledger, "b.csv", SEPTEMBER, wanted).read_bytes() == first
    assert exported(close_september(other), "c.csv", SEPTEMBER, wanted).read_bytes() == first
    other.close()


def test_parquet_keeps_digits_that_a_float_would_lose(ledger, exported, monkeypatch):
    monkeypatch.setattr(lines, "BATCH_ROWS", 1)
    price = Price("999999999.999999999", "IDR", "config")

    frame = pl.read_parquet(
        exported(booked(ledger, statement(price=price), statement(node="n2", price=None)), "a.parquet")
    )

    assert frame["cost"].to_list() == [
        *map(Decimal, ("333333333.333333333", "666666666.666666666")),
        None,
        None,
    ]
    assert frame["node_hour_price"][0] == Decimal(price.node_hour)
    assert not any(dtype.is_float() for dtype in frame.dtypes)


@pytest.mark.parametrize(("wanted", "column"), [("csv", "team"), ("focus", "x_Team")])
def test_no_csv_cell_is_a_formula(ledger, exported, wanted, column):
    move(with_teams(ledger, [*FORMULAS, "plain"]), "plain", "=2")

    rows = csv_rows(exported(ledger, "a.csv", ALL, wanted))

    assert {row[column] for row in rows} == {"plain", "'=2", *(f"'{name}" for name in FORMULAS)}
    signed = [cell for row in rows for cell in row.values() if cell.startswith(csv_file.FORMULA_STARTS)]
    assert signed
    assert all(re.fullmatch(r"-[\d.]+", cell) for cell in signed)


def test_another_reader_finds_the_documented_types_and_the_order_in_parquet(ledger, exported, monkeypatch):
    monkeypatch.setattr(lines, "BATCH_ROWS", 1)
    booked(ledger, *(statement(node=f"n{number}") for number in range(6)))

    table = pyarrow.parquet.read_table(exported(ledger, "a.parquet"))

    assert table["id"].to_pylist() == [row["id"] for row in csv_rows(exported(ledger, "a.csv"))]
    assert [str(table[name].type) for name in ("period_start", "gpu_seconds", "cost", "node_hour_price")] == [
        "timestamp[ms, tz=UTC]",
        *(f"decimal128(38, {digits})" for digits in (6, 9, 18)),
    ]


def test_parquet_on_a_full_disk_is_an_error_of_the_system():
    with Path("/dev/full").open("wb", buffering=0) as full, pytest.raises(OSError, match="No space left"):
        write_parquet(iter([Batch(pl.DataFrame({"a": range(100_000)}), [], ["a"])]), full)


def test_parquet_keeps_names_as_they_are(ledger, exported):
    assert set(pl.read_parquet(exported(with_teams(ledger, FORMULAS), "a.parquet"))["team"]) == set(FORMULAS)


def test_any_team_name_stays_text_and_gets_a_sheet_of_its_own(ledger, exported):
    teams = [
        *FORMULAS,
        "#N/A",
        "007",
        "Summary",
        "history",
        "red",
        "RED",
        "a/b",
        "a:b",
        "'quoted'",
        " ",
        "bell\x07",
    ]
    teams += ["_x0041_", "x" * 40, "x" * 41, "🚀" * 20, "<b>&"]
    path = exported(with_teams(ledger, teams), "a.xlsx")

    book = openpyxl.load_workbook(path)

    names = book.sheetnames
    assert len({name.casefold() for name in names}) == len(teams) + len(SUMMARIES)
    assert all(re.fullmatch(r"(?!')[^\[\]:*?/\\\x00-\x1f]+(?<!')", name) for name in names)
    assert max(len(name.encode("utf-16-le")) for name in names) == 2 * 31
    assert "history" not in names
    links = {unescape(cell.value): cell.hyperlink.location for cell in book["Summary"]["A"] if cell.hyperlink}
    assert links.keys() == set(teams)
    for team, place in links.items():
        sheet = book[place.removesuffix("!A1")[1:-1].replace("''", "'")]
        assert unescape(sheet["A1"].value) == unescape(table(sheet)[0]["Workload"]) == team
    with zipfile.ZipFile(path) as parts:
        assert not any(re.search(rb'<f[ >]|t="e"', parts.read(part)) for part in parts.namelist())


@pytest.mark.parametrize("overhead", ["platform", "gpu-hours", "even"])
def test_the_statement_adds_up_to_the_report_to_the_cent(ledger, exported, overhead):
    held = [(tenant(f"p{index}", ("red", "blue", "")[index % 3]), "idle", 1) for index in range(20)]
    booked(two_months(ledger), statement(start=LATER, node="big", held=held, cards=23, price="0.1"))
    with ledger.reading() as connection:
        report = build_report(connection, ledger.calendar, OCTOBER, [Dimension.TEAM], overhead)

    book = openpyxl.load_workbook(exported(ledger, "a.xlsx", OCTOBER, None, overhead))

    *teams, total = table(book["Summary"])
    assert [(row["Team"], row["Cost"], row["Change"]) for row in (*teams, total)] == [
        ((row.names or ["Total"])[0], row.cost, row.change) for row in (*report.rows, *report.totals)
    ]
    money = [title for title in total if title.startswith(("Cost", "Of which"))]
    for title in money:
        assert sum(row[title] or 0 for row in teams) == (total[title] or 0)
    assert book.sheetnames[len(SUMMARIES) :] == [row["Team"] for row in teams if row["GPU-hours"]]
    for row in (row for row in teams if row["GPU-hours"]):
        *items, own_total = table(book[row["Team"]])
        assert sum(item["GPU-hours"] for item in items) == pytest.approx(row["GPU-hours"])
        for title in money:
            assert sum(item[title] or 0 for item in items) == (own_total[title] or 0) == (row[title] or 0)
    small = [item["Cost"] for item in table(book["red"]) if (item["Workload"] or "").startswith("Job/p")]
    assert set(small) == {0, Decimal("0.01")}  # each is 0.0043
    assert table(book["blue"])[-1]["Cost"] < 0
    assert report.overhead_in_words()[0] in words(book["Summary"])


def test_the_summary_says_how_far_the_figures_can_be_trusted(ledger, exported):
    closed, still_open = (
        openpyxl.load_workbook(exported(each, "a.xlsx", selection))
        for each, selection in ((two_months(ledger), SEPTEMBER), (ledger, OCTOBER))
    )

    assert closed.sheetnames == [*SUMMARIES, "(platform)", "(unattributed)", "blue", "red", "green"]
    for line in (
        "2026-09, from 2026-09-01 00:00 to 2026-10-01 00:00 (UTC)",
        "Closed by finance on 2026-10-02 08:00",
        "5.67 USD is at list prices, and so an estimate.",
        "3.00 GPU-hours have no price",
        "Accepted at the close: unpriced",
    ):
        assert line in words(closed["Summary"])
    assert [(row["Cost"], row["Unpriced GPU-hours"]) for row in table(closed["green"])] == [
        ("unpriced", 1)
    ] * 2
    assert "Open. These figures can still change." in words(still_open["red"])
    assert "0.75 GPU-hours are provisional" in words(still_open["Summary"])


def test_currencies_are_never_added_together(ledger, exported):
    euros = Price("3", "EUR", "config")
    booked(
        ledger, statement(price="6"), statement(cluster="eu", price=euros), statement(node="n2", price=None)
    )

    book = openpyxl.load_workbook(exported(ledger, "a.xlsx"))

    def totals(sheet):
        return {(row["Cost"], row["Currency"]) for row in table(sheet) if "Total" in row.values()}

    assert totals(book["Summary"]) == {(3, "EUR"), (6, "USD"), ("unpriced", None)}
    assert totals(book["red"]) == {(1, "EUR"), (2, "USD"), ("unpriced", None)}


def test_a_team_with_more_lines_than_a_sheet_holds_goes_on_in_the_next(ledger, exported, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 20)
    booked(
        ledger,
        statement(held=[(tenant(f"p{index}"), "busy", 1) for index in range(40)], cards=41, price="41"),
    )

    book = openpyxl.load_workbook(exported(ledger, "a.xlsx"))

    assert book.sheetnames == [*SUMMARIES, "red", "red (2)", "red (3)", "(platform)"]
    assert max(sheet.max_row for sheet in book) == 20
    assert [row["Cost"] for sheet in book.worksheets[-4:-1] for row in table(sheet)] == [1] * 40 + [40]


def test_an_empty_period_gives_files_with_no_rows(ledger, exported):
    for wanted, column in ("csv", "cost"), ("focus", "BilledCost"):
        frame = pl.read_csv(exported(ledger, "a.csv", OCTOBER, wanted))
        assert (frame.height, column in frame.columns) == (0, True)
    for wanted, column in ("parquet", "cost"), ("focus", "BilledCost"):
        frame = pl.read_parquet(exported(ledger, "a.parquet", OCTOBER, wanted))
        assert (frame.height, frame.schema[column]) == (0, pl.Decimal(38, 9))
    assert "Nothing is booked" in words(
        openpyxl.load_workbook(exported(ledger, "a.xlsx", OCTOBER))["Summary"]
    )


def test_an_export_is_of_one_moment(ledger, exported, monkeypatch):
    booked(ledger, statement(15), statement(15, node="n2"))
    before, described = exported(ledger, "a.csv").read_bytes(), lines._described

    def after_booking(*arguments):
        booked(ledger, statement(node="n2", team="blue"))  # which withdraws the provisional statement
        return described(*arguments)

    monkeypatch.setattr(lines, "BATCH_ROWS", 1)
    monkeypatch.setattr(lines, "_described", after_booking)

    assert exported(ledger, "b.csv").read_bytes() == before


@pytest.mark.parametrize(("name", "wanted"), EVERY_FORMAT)
def test_a_failure_halfway_leaves_only_the_earlier_file(ledger, exported, out, monkeypatch, name, wanted):
    def fail_second(module, function):
        real, calls = getattr(module, function), []

        def failing(*arguments):
            calls.append(None)
            if len(calls) == 2:
                raise OSError(28, "No space left on device")
            return real(*arguments)

        monkeypatch.setattr(module, function, failing)

    earlier = exported(booked(ledger, statement()), name, ALL, wanted).read_bytes()
    monkeypatch.setattr(tempfile, "tempdir", str(out))
    monkeypatch.setattr(lines, "BATCH_ROWS", 1)
    fail_second(lines, "_described")
    fail_second(statement_module, "_write_items")

    with pytest.raises(FallowError, match=f"cannot write .*{name}: No space left on device"):
        exported(ledger, name, ALL, wanted)

    assert {path.name: path.read_bytes() for path in out.iterdir()} == {name: earlier}


def test_a_file_that_is_replaced_keeps_its_mode_and_its_links(ledger, exported, out):
    (out / "private.csv").touch(0o600)
    (out / "latest.csv").symlink_to("private.csv")

    exported(booked(ledger, statement()), "latest.csv")

    assert len(csv_rows(out / "private.csv")) == 2
    assert (out / "private.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "wanted", "message"),
    [
        ("a.txt", None, "does not end in .csv, .parquet or .xlsx"),
        ("a.xlsx", "focus", "should end in .csv or .parquet"),
        ("a.CSV", "parquet", "should end in .parquet"),
        ("missing/a.csv", None, "No such file or directory"),
        (".", "csv", "not a plain file"),
        ("ledger.db", "csv", "is the ledger itself"),
    ],
)
def test_a_bad_target_is_refused(exported, out, name, wanted, message):
    ledger = Ledger(out / "ledger.db")
    with pytest.raises(FallowError, match=message):
        exported(ledger, name, ALL, wanted)
    ledger.close()
    assert [path.name for path in out.iterdir()] == ["ledger.db"]


def test_the_command(ledger, out):
    where = "--ledger", two_months(ledger).location
    config = write_config(out, ledger={"overhead": "even"})

    entries = fallow(
        "ledger", "export", "a", "--format", "csv", "--month", "2026-09", "--cluster", "Yard", *where, cwd=out
    )
    sheets = fallow("ledger", "export", "a.xlsx", "--from", "2026-10-01", "--config", config, *where, cwd=out)

    assert (entries.stdout, entries.stderr) == ("Wrote a, with 2 entries for 2026-09.\n", "")
    assert {row["cluster"] for row in csv_rows(out / "a")} == {"Yard"}
    assert sheets.returncode == 0, sheets.stderr
    assert openpyxl.load_workbook(out / "a.xlsx").sheetnames == [*SUMMARIES, "red"]
