"""Reports: their periods, their groupings, and who bears the overhead."""

from decimal import Decimal

import pytest

from schemas.records.prices import Price, PriceRule
from schemas.settings.config import Settings
from sinks.ledger.reprice import Repricer
from tests.sinks.ledger.statements import (
    adjusted,
    booked,
    closed,
    costs,
    ending,
    labels,
    move,
    report_of,
    statement,
    tenant,
    watched,
)

RED, BLUE, NOBODY = (
    tenant("a", "red", cost_centre="41"),
    tenant("b", "blue", "prod"),
    tenant("c", "", workload=""),
)


def test_what_has_no_team_is_unattributed_and_what_no_pod_held_is_the_platforms(ledger):
    booked(
        ledger,
        statement(cards=8, price="8", held=[(RED, "busy", 3), (BLUE, "idle", 2), (NOBODY, "standby", 1)]),
    )
    assert costs(ledger, "team") == {
        "red": "3.00",
        "blue": "2.00",
        "(platform)": "2.00",
        "(unattributed)": "1.00",
    }
    assert costs(ledger, "cost center") == {"41": "3.00", "(unattributed)": "3.00", "(platform)": "2.00"}
    assert costs(ledger, "workload").keys() >= {"lab/Job/a", "prod/Job/b", "lab/(unattributed)"}
    assert costs(ledger, "GPU_model,state")["A10G/free"] == "2.00"


def test_the_cents_add_up_to_the_total(ledger):
    booked(ledger, statement(price="1", held=[(each, "busy", 1) for each in (RED, BLUE, NOBODY)]))
    report = report_of(ledger, "team")
    assert sorted(str(row.cost) for row in report.rows) == ["0.33", "0.33", "0.34"]
    assert report.totals[0].cost == Decimal("1.00")


def test_unpriced_time_is_never_zero_and_currencies_are_never_added(ledger):
    booked(ledger, statement(price="3"), statement(node="n2", price=None, team="blue"))
    rows = {row.names[0]: row for row in report_of(ledger, "team").rows}
    assert [rows[name].is_unpriced for name in ("red", "blue", "(platform)")] == [False, True, False]
    booked(ledger, statement(cluster="eu", price=Price("6", "EUR", "config")))
    totals = report_of(ledger, "team").totals
    assert [(each.currency, each.cost, each.is_unpriced) for each in totals] == [
        ("", 0, True),
        ("EUR", 6, False),
        ("USD", 3, False),
    ]


def test_the_change_is_from_the_month_or_the_range_before(ledger):
    booked(
        ledger,
        statement(start="2026-08-31T23:00:00Z", price="6", team="gone"),
        statement(start="2026-09-01T01:00:00Z", price="3"),
    )
    for period in {"month": "2026-09"}, {"start": "2026-09-01T00:00", "end": "2026-09-01T02:00"}:
        report = report_of(ledger, "team", **period)
        assert {row.names[0]: (row.cost, row.change) for row in report.rows} == {
            "red": (1, 1),
            "gone": (0, -2),
            "(platform)": (2, -2),
        }
        assert report.totals[0].change == -3
    assert report_of(ledger, "team", month="2026-08").totals[0].change is None


@pytest.mark.parametrize(
    ("zone", "last_hour", "first_hour"),
    [
        ("America/New_York", "2026-10-01T03:00:00Z", "2026-10-01T04:00:00Z"),
        ("Asia/Kolkata", "2026-09-30T18:00:00Z", "2026-09-30T19:00:00Z"),  # its midnight is at 18:30
    ],
)
def test_a_month_ends_in_the_billing_time_zone(new_ledger, zone, last_hour, first_hour):
    ledger = booked(
        new_ledger(zone), statement(start=last_hour, price="1"), statement(start=first_hour, price="2")
    )
    assert costs(ledger, "month") == {"2026-09": "1.00", "2026-10": "2.00"}


def test_overhead_goes_to_those_who_used_the_pool_or_else_the_cluster(ledger):
    booked(
        ledger,
        statement(cards=8, price="8", held=[(RED, "busy", 3), (BLUE, "idle", 1)]),
        statement(node="n2", cards=2, price="20", node_pool="dear", held=[(BLUE, "busy", 1)]),
        statement(node="n3", cards=1, price="1", node_pool="unused", held=[]),
        statement(node="n4", cards=1, price="7", cluster="empty", held=[]),
    )
    assert costs(ledger, "team") == {"red": "3.00", "blue": "11.00", "(platform)": "22.00"}
    assert costs(ledger, "team", overhead="gpu-hours") == {
        "red": "6.60",
        "blue": "22.40",
        "(platform)": "7.00",
    }
    assert costs(ledger, "team", overhead="even") == {"red": "5.50", "blue": "23.50", "(platform)": "7.00"}
    assert costs(ledger, "team", "state", overhead="even")["red/free"] == "2.50"
    assert costs(ledger, "pod", overhead="even")["lab/a"] == "5.50"


def test_a_closed_month_keeps_its_overhead_rule(ledger):
    booked(ledger, statement(price="3"), *watched("2026-09-30T23:00", "2026-10-01T00:00"))
    closed(ledger, overhead="even")
    assert costs(ledger, "team", month="2026-09", overhead="platform") == {"red": "3.00"}


def test_charges_split_by_how_the_pod_had_ended_by_the_months_end(ledger):
    held = [
        (RED, "busy", 1),
        (tenant("a", attempt=1), "busy", 2),
        (BLUE, "unmeasured", 3),
        (NOBODY, "busy", 4),
    ]
    booked(
        ledger,
        statement(cards=10, price="10", held=held),
        ending("a", "retried"),
        ending("b", "failed_start"),
    )
    booked(
        ledger,
        ending("a", "succeeded", "2026-10-01T00:00:00Z", attempt=1),
        ending("c", "preempted", "2026-10-01T00:01:00Z"),
    )
    assert costs(ledger, "outcome") == {
        "retried": "1.00",
        "succeeded": "2.00",
        "failed_start": "3.00",
        "running": "4.00",
    }


@pytest.fixture
def spread_september(ledger):
    """Red and blue share 4.00 of overhead in a closed September. Only green uses October."""
    booked(
        ledger,
        statement(cards=8, price="8", held=[(RED, "busy", 3), (BLUE, "idle", 1)]),
        labels(),
        statement(start="2026-10-05T00:00:00Z", price="30", team="green"),
        *watched("2026-09-30T23:00", "2026-10-01T00:00"),
    )
    closed(ledger, overhead="gpu-hours")
    return ledger


def test_a_late_price_for_a_closed_month_is_borne_by_that_months_users_and_rule(spread_september):
    ledger = spread_september
    adjusted(ledger, Repricer(ledger, Settings(prices=[PriceRule(node_hour=Decimal(16))])), "reprice")
    october = {"green": "10.00", "(platform)": "20.00", "red": "6.00", "blue": "2.00"}
    assert costs(ledger, "team", month="2026-10") == october
    assert costs(ledger, "usage-month", month="2026-10") == {"2026-09": "8.00", "2026-10": "30.00"}
    words = report_of(ledger, "team", month="2026-10").overhead_in_words()
    assert [each[:21] for each in words] == ["For hours of 2026-09:", "For hours of 2026-10:"]


def test_a_teams_overhead_moves_with_its_hours_of_a_closed_month(spread_september):
    ledger = spread_september
    adjusted(ledger, move("red", "blue"))
    assert costs(ledger, "team", month="2026-09") == {"red": "6.00", "blue": "2.00"}
    october = costs(ledger, "team", month="2026-10", overhead="even")
    assert october == {"green": "30.00", "blue": "6.00", "red": "-6.00"}
    assert costs(ledger, "team", start="2026-09-01", end="2026-10-01") == {"blue": "8.00"}
    assert costs(ledger, "month", "team", overhead="even").items() >= {
        (f"2026-10/{team}", cost) for team, cost in october.items()
    }


def test_settling_a_closed_months_estimate_hides_no_estimate_of_the_open_one(ledger):
    listed = Price("9", "USD", "list", list_price=True)
    booked(ledger, statement(price=listed), labels(), *watched("2026-09-30T23:00", "2026-10-01T00:00"))
    closed(ledger)
    booked(ledger, statement(start="2026-10-05T00:00:00Z", price=listed))
    adjusted(ledger, Repricer(ledger, Settings(prices=[PriceRule(node_hour=Decimal(3))])), "reprice")
    assert report_of(ledger, "team", month="2026-10").doubts == [
        "9.00 USD is at list prices, and so an estimate."
    ]
