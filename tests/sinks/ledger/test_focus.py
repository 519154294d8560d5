"""The FOCUS export, judged by the FinOps Foundation's validator and by what the validator cannot know."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from sinks.ledger.exports.export import export
from sinks.ledger.exports.formats import FileFormat
from sinks.ledger.selection import Selection
from tests.sinks.ledger.statements import booked, charge, statement
from tests.sinks.ledger.two_months import OCTOBER, SEPTEMBER, move, two_months
from tests.support.focus_validator import rules_file, validate

NULL_INVOICE, SOME_INVOICE = "InvoiceId-C-004-C", "InvoiceId-C-005-C"

# The validator takes seconds, and both databases give it the same bytes.
on_sqlite = pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)


def focus(ledger, path, selection=None, overhead="platform"):
    export(ledger, selection or Selection(), path, FileFormat.FOCUS, overhead)
    return pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path, infer_schema=False)


@pytest.fixture
def charges(ledger, tmp_path):
    two_months(ledger)
    return lambda selection=None: focus(ledger, tmp_path / "focus.parquet", selection)


@pytest.mark.parametrize(
    ("new_location", "name"),
    [("sqlite", "focus.csv"), ("postgresql", "focus.parquet")],
    indirect=["new_location"],
)
def test_the_validator_passes_every_rule_but_the_one_that_it_has_wrong(ledger, tmp_path, name):
    booked(two_months(ledger), charge("support", "5", team="red"), charge("a credit", "-2"))
    rows = focus(ledger, tmp_path / name, overhead="even")
    assert set(rows["x_CostBasis"]) == {"Rate", "Estimate", "Unpriced", "Overhead"}
    assert set(rows["x_Kind"]) == {"usage", "late", "reattribute", "overhead", "charge"}
    assert set(rows["ChargeCategory"]) == {"Usage", "Adjustment", "Credit"}

    verdicts = validate(tmp_path / name)

    assert verdicts["FAIL"] == {SOME_INVOICE}
    # The rule that it is one half of, and the column as a whole.
    assert {NULL_INVOICE, "InvoiceId-C-003-C", "InvoiceId-C-000-O"} <= verdicts["PASS"]
    judged = {rule.partition("-")[0] for rule in verdicts["PASS"]}
    assert {name for name in rows.columns if not name.startswith("x_")} - judged == {
        "CommitmentDiscountStatus"
    }


def test_no_file_can_pass_both_rules_for_invoice_id():
    """FOCUS wants it null without an invoice, and not null with one. The validator wants both, always."""
    rules = json.loads(rules_file().read_text())["ModelRules"]
    for rule, check in (NULL_INVOICE, "CheckValue"), (SOME_INVOICE, "CheckNotValue"):
        criteria = rules[rule]["ValidationCriteria"]
        assert "null when the charge is" in criteria["MustSatisfy"]
        assert criteria["Requirement"] == {"CheckFunction": check, "ColumnName": "InvoiceId", "Value": None}
        assert criteria["Condition"] == {}


@on_sqlite
def test_the_validator_finds_each_fault_of_a_spoiled_export(ledger, tmp_path):
    first = pl.int_range(pl.len()) == 0
    faults = {"BilledCost": None, "BillingCurrency": "dollars", "ChargeClass": "Late", "Tags": "{team"}
    focus(two_months(ledger), tmp_path / "focus.csv").with_columns(
        *(pl.when(first).then(pl.lit(bad)).otherwise(name).alias(name) for name, bad in faults.items()),
        InvoiceId=pl.lit("invoice-1"),
    ).drop("ProviderName").write_csv(tmp_path / "spoiled.csv")

    failed = validate(tmp_path / "spoiled.csv")["FAIL"]

    assert {rule.partition("-")[0] for rule in failed} >= {*faults, "ProviderName"}
    # An invoice only trades one of the two rules for the other.
    assert {rule for rule in failed if rule.startswith("InvoiceId")} == {NULL_INVOICE}


def test_only_what_corrects_a_closed_month_is_a_correction(ledger, charges):
    move(ledger, "red", "pink", OCTOBER)
    rows = charges(OCTOBER)

    assert set(rows.select(pl.col("ChargePeriodStart").dt.month(), "x_Kind", "ChargeClass").rows()) == {
        (9, "late", "Correction"),
        (9, "reattribute", "Correction"),
        (10, "usage", None),
        (10, "reattribute", None),
    }
    assert set(rows["BillingPeriodStart"]) == {datetime(2026, 10, 1, tzinfo=UTC)}
    assert set(charges(SEPTEMBER)["ChargeClass"]) == {None}


def test_estimates_and_unpriced_time_say_what_they_are(charges):
    rows = charges(SEPTEMBER).filter(x_State="free")
    columns = "x_CostBasis", "ChargeDescription", "PricingCategory", "BillingCurrency", "BilledCost"

    assert rows.select(columns).rows() == [
        ("Rate", "GPU time, free (rate)", "Committed", "USD", Decimal("1.666666667")),
        ("Estimate", "GPU time, free (estimate)", "Dynamic", "USD", Decimal("1.890666667")),
        ("Rate", "GPU time, free (rate)", "Standard", "USD", Decimal("0.670666667")),
        ("Unpriced", "GPU time, free (unpriced)", "Other", "XXX", Decimal(0)),
    ]


def test_a_charge_names_its_node_and_its_holder(charges):
    rows = charges(SEPTEMBER)
    row = rows.row(by_predicate=pl.col("x_Team") == "blue", named=True)

    assert (row["ResourceId"], row["ResourceName"]) == ("aws:///us-east-1a/i-N2", "N2")
    assert (row["BillingAccountId"], row["SubAccountId"], row["x_Outcome"]) == ("lab", "lab/lab", "preempted")
    assert (row["ConsumedQuantity"], row["PricingQuantity"]) == (3600, 1)
    assert json.loads(row["Tags"]) == {
        "fallow/team": "blue",
        "fallow/cost_centre": "4711",
        "fallow/workload": "Job/b",
    }
    owned = rows.filter(BillingAccountId="Yard", x_State="free")
    assert owned.select("ResourceId", "RegionId", "SubAccountId", "Tags").rows() == [
        ("Yard/n1", None, None, None)
    ]
    assert not rows.select(pl.any_horizontal(pl.col(pl.String) == "").any()).item()


def test_periods_are_whole_seconds_in_utc_and_follow_the_billing_time_zone(new_ledger, tmp_path):
    ledger = booked(new_ledger("Europe/Berlin"), statement(0.01, start="2026-09-30T22:00:00.250Z"))

    row = focus(ledger, tmp_path / "focus.csv").row(0, named=True)

    assert (row["BillingPeriodStart"], row["BillingPeriodEnd"]) == (
        "2026-09-30T22:00:00Z",
        "2026-10-31T23:00:00Z",
    )
    assert (row["ChargePeriodStart"], row["ChargePeriodEnd"]) == (
        "2026-09-30T22:00:00Z",
        "2026-09-30T22:00:01Z",
    )
    assert (row["ConsumedQuantity"], row["PricingQuantity"]) == ("0.600000", "0.000166667")
