"""A simulated month of three clusters is closed at its invoices' total, by the commands that finance runs."""

import json
from decimal import Decimal

import openpyxl
import pytest
from typer.testing import CliRunner

from common.errors import FallowError
from fallow.commands.ledger import app
from schemas.records.prices import Price
from tests.connectors.bills.simulated import a2, at, commitment, covered, cur, write
from tests.sinks.ledger.reconciling import GOOGLE_NODE, OCTOBER, SEPTEMBER, held, hours, line
from tests.sinks.ledger.statements import booked, watched
from tests.support.command import write_config

# Each node runs for an hour on every day of September.
DAYS = [24 * (day - 16) + 12 for day in range(30)]
EURO = {"BillingCurrency": "EUR"}


@pytest.fixture
def run(sqlite_desk, tmp_path):
    config = write_config(
        tmp_path,
        cluster="east",
        ledger={"file": sqlite_desk.ledger.location},
        state_dir=tmp_path / "state",
        exchange_rates={"EUR": {"2026-09-01": "1.10", "2026-09-16": "1.20"}},
        attribution=[{"match": {"team": "red"}, "cost_centre": "4100"}],
    )

    def run(*arguments):
        done = CliRunner().invoke(
            app, [*map(str, arguments), "-c", str(config)], env={"COLUMNS": "200"}, catch_exceptions=False
        )
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "json" in arguments else " ".join(done.stdout.split())

    return run


def aws_invoice():
    plan = {"savings_plan_total_commitment_to_date": "2.5", "savings_plan_used_commitment": "2.113"}
    rows = [cur("-17.77", -16 * 24, 720, instance="", kind="Credit")]
    for hour in DAYS:
        rows += [
            line(
                "3.007",
                hour,
                kind="SavingsPlanCoveredUsage",
                savings_plan_savings_plan_effective_cost="2.113",
            ),
            line("-3.007", hour, kind="SavingsPlanNegation"),
            cur("2.5", hour, instance="", kind="SavingsPlanRecurringFee", **plan),
            line("5.672", hour, node="n2"),
            line("-0.5672", hour, node="n2", kind="EdpDiscount", used=0),
        ]
    return rows


def google_invoices():
    september, late = [], []
    for hour in DAYS:
        card, cores, memory = a2(hour, **EURO, **SEPTEMBER)
        september += [
            covered(card),
            cores,
            *(commitment("1.847", hour + each, **EURO, **SEPTEMBER) for each in (0, 1)),
        ]
        (september if hour < DAYS[-2] else late).append(memory | ({} if hour < DAYS[-2] else OCTOBER))
    return september, late


def test_the_month_closes_at_the_invoices_total(sqlite_desk, run, tmp_path):
    ledger, clusters = sqlite_desk.ledger, ("east", "west", "gke")
    booked(ledger, *hours(*DAYS, cluster="east"), *held(*DAYS, node="n2", cluster="west", team="blue"))
    booked(
        ledger,
        *held(*DAYS, node="g", cluster="gke", provider_id=GOOGLE_NODE, price=Price("4", "EUR", "config")),
    )
    booked(ledger, *(each for name in clusters for each in watched(at(-16 * 24), at(14 * 24), name)))
    aws, (google, late) = aws_invoice(), google_invoices()
    for number, rows in enumerate([late, aws[76:], google, aws[:76]]):
        said = run("reconcile", write(tmp_path / f"{number}.csv", rows))
    assert "Platform unused commitments 11.61 Platform credits -17.77 Unexplained 0.00" in said

    dollars = sum(Decimal(row["line_item_unblended_cost"]) for row in aws)
    euros = [(row["ChargePeriodStart"], Decimal(row["EffectiveCost"])) for row in google + late]
    assert "Tie-out of Google Cloud 2026-10" in run("verify", "--month", "2026-09")
    assert "Tie-out of AWS 2026-09" in run("close", "2026-09", "--accept", "gaps", "--dry-run")
    close = run("close", "2026-09", "--accept", "gaps", "-o", "json")
    assert [(each["unexplained"], each["outside"]) for each in close["tie_outs"]] == [([], [])] * 3
    run("export", tmp_path / "september.xlsx", "--month", "2026-09")
    cells = {
        cell
        for sheet in openpyxl.load_workbook(tmp_path / "september.xlsx")
        for row in sheet.values
        for cell in row
    }
    assert "unused commitments" in cells
    totals = run("report", "--month", "2026-09", "-o", "json")["totals"]
    assert {each["currency"]: Decimal(each["exact_cost"]) for each in totals} == {
        "USD": dollars,
        "EUR": sum(cost for _, cost in euros),
    }
    (total,) = run("report", "--month", "2026-09", "--currency", "USD", "-o", "json")["totals"]
    converted = sum(cost * Decimal("1.10" if start < "2026-09-16" else "1.20") for start, cost in euros)
    assert Decimal(total["cost"]) == round(dollars + converted, 2)


def test_a_charge_is_booked_once_and_undone_by_its_id(sqlite_desk, run):
    booked(sqlite_desk.ledger, *held(0, cluster="east", price="10"))
    credit = "charge", "--amount", "-2.50", "--month", "2026-09", "--team", "red", "--reason", "An outage"
    said = run(*credit)
    assert "-2.50 USD" in said and "booked already" in run(*credit)
    run("charge", "--amount", "4", "--day", "2026-09-30", "--reason", "Support")
    rows = run("report", "--by", "team,cost-centre", "-o", "json")["rows"]
    assert {(row["team"], row["cost_centre"]): row["cost"] for row in rows} == {
        ("red", "(unattributed)"): "10.00",
        ("red", "4100"): "-2.50",
        ("(platform)", "(platform)"): "4.00",
    }
    short_id = said.partition("undo ")[2][:8]
    run("undo", short_id)
    assert run("report", "-o", "json")["totals"][0]["cost"] == "14.00"
    assert f"undo of {short_id}: 1 charge" in run("history")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"--reason": " "}, "with --reason"),
        ({"--amount": "1,200"}, "is not a number"),
        ({"--amount": "0"}, "is not a number"),
        ({"--day": "2026-09-31"}, "is not a date"),
        ({"--day": "2199-01-01"}, "has not begun"),
        ({"--month": "2026-09"}, "either --month or --day"),
        ({"--currency": "$"}, "not a currency's code"),
        ({"--cost-centre": "4100"}, "needs --team"),
        ({"--cluster": "west"}, "give --currency"),
        ({"--cluster": "west", "--currency": "EUR"}, "has no cluster west"),
    ],
)
def test_a_charge_that_is_unclear_is_refused(run, change, message):
    options = {"--amount": "5", "--day": "2026-09-17", "--reason": "Support"} | change
    with pytest.raises(FallowError, match=message):
        run("charge", *(each for pair in options.items() for each in pair))
