"""`fallow ledger savings`, on simulated savings."""

import json
from decimal import Decimal

from msgspec.structs import replace
from typer.testing import CliRunner

from common.ids import derive_id
from common.times import MINUTE_MS, format_time, parse_time
from fallow import cli
from schemas.events.ledger import LedgerSaving, Saving
from sinks.ledger.outbox import close_event
from tests.sinks.ledger.statements import START, booked, closed, statement, watched


def saving(kind, amount, spell="s1", *, start=START, currency="USD", **more):
    given = {
        "cluster": "lab",
        "namespace": "lab",
        "workload": f"Job/{spell}",
        "team": "red",
        "node": "n1",
        "gpu_seconds": "1800",
        "list_price": False,
    } | more
    data = Saving(
        summary="",
        id=derive_id(kind, spell, start, given),
        kind=kind,
        spell=spell,
        period_start=start,
        period_end=format_time(parse_time(start) + 30 * MINUTE_MS),
        amount=amount,
        currency=amount and currency,
        **given,
    )
    return LedgerSaving(id=data.id, source="/fallow/lab", subject="", time=start, data=data)


def run(ledger, *words):
    env = {"COLUMNS": "120", "FALLOW_CONFIG": None}
    words = ["ledger", *words, "--ledger", str(ledger.location)]
    return CliRunner().invoke(cli.app, words, env=env, catch_exceptions=False).stdout


def document(ledger, *words):
    return json.loads(run(ledger, "savings", "-o", "json", *words))


def amounts(rows):
    return [(row["currency"], row["released"]["amount"], row["realised"]["amount"]) for row in rows]


def test_every_grouping_adds_up_to_the_cent_and_costs_stay_as_they_were(ledger):
    costs = run(booked(ledger, statement()), "report", "-o", "json")
    events = [
        *(saving("released", "0.335", f"s{n}", team=f"t{n % 2}", node=f"n{n}") for n in range(3)),
        saving("realised", "5.004", "s0", team="t0"),
        saving("realised", "-1.006", "s3", team="", namespace="other", gpu_seconds="-450"),
    ]
    booked(booked(ledger, *events), *events)
    for by, count in {"team": 3, "namespace": 2, "workload": 4, "node": 3, "Action": 4}.items():
        found = document(ledger, "--by", by)
        assert (len(found["rows"]), amounts(found["totals"])) == (count, [("USD", "1.00", "4.00")])
        for kind, total in {"released": 1, "realised": 4}.items():
            assert sum(Decimal(row[kind]["amount"]) for row in found["rows"]) == total
    assert (found["rows"][0]["spell"], found["totals"][0]["realised"]["exact_amount"]) == ("s0", "3.998")
    assert [row["team"] for row in document(ledger)["rows"]] == ["t0", "t1", "(unattributed)"]
    assert run(ledger, "report", "-o", "json") == costs


def test_estimates_and_unpriced_time_are_marked(ledger):
    booked(
        ledger,
        saving("released", "2", team="[red]listed", list_price=True),
        saving("released", "1", team="partly"),
        saving("released", None, team="partly", node="n2"),
        saving("realised", None, team="partly"),
    )
    lines = [line.split() for line in run(ledger, "savings").splitlines()]
    assert ["[red]listed", "0.5", "≈2.00", "0.0", "0.00"] in lines
    assert ["partly", "1.0", "*1.00", "0.5", "unpriced"] in lines
    assert ["Total", "1.5", "*≈3.00", "0.5", "unpriced"] in lines
    assert [line[0] for line in lines[-2:]] == ["≈", "*"]
    assert document(ledger)["totals"][0]["released"] == {
        "gpu_seconds": "5400",
        "amount": "3.00",
        "exact_amount": "3",
        "list_price": True,
        "unpriced_gpu_seconds": "1800",
    }


def test_currencies_stay_apart_and_large_sums_exact(ledger):
    rupiah = [saving("realised", "9000000000.5", f"r{n}", currency="IDR") for n in range(3)]
    booked(ledger, *rupiah, saving("realised", "1"), saving("released", None))
    assert amounts(document(ledger)["totals"]) == [
        (None, None, "0.00"),
        ("IDR", "0.00", "27000000001.50"),
        ("USD", "0.00", "1.00"),
    ]


def test_a_period_is_in_the_billing_time_zone_and_may_be_of_one_cluster(new_ledger):
    ledger = booked(
        new_ledger("Europe/Berlin"),
        statement(cluster="other"),
        saving("released", "1", start="2026-09-30T21:30:00Z"),
        saving("released", "2", start="2026-09-30T22:00:00Z"),
        saving("released", "4", start="2026-09-30T22:00:00Z", cluster="other"),
    )
    for words, amount in {
        "--month 2026-09": "1.00",
        "--from 2026-10-01": "6.00",
        "--to 2026-10-01": "1.00",
        "--month 2026-10 --cluster other": "4.00",
    }.items():
        assert amounts(document(ledger, *words.split())["totals"]) == [("USD", amount, "0.00")]
    assert (
        run(ledger, "savings", "--month", "2026-08") == "No savings are booked (2026-08 in Europe/Berlin).\n"
    )


def test_a_saving_that_comes_after_its_months_close_counts_in_the_open_month(ledger, new_ledger):
    def by_month(ledger):
        found = (document(ledger, "--month", f"2026-{month}")["totals"] for month in ("08", "09", "10", "11"))
        return [totals[0]["released"]["amount"] if totals else None for totals in found]

    last_hour = "2026-09-30T23:00:00Z"
    timely = saving("released", "1"), saving("released", "2", start=last_hour)
    late = (
        saving("released", "4", "s2", start=last_hour),
        saving("released", "8", cluster="newcomer", start="2026-08-17T14:00:00Z"),
        saving("released", "16", start="2026-10-01T00:00:00Z"),
    )
    closes = [closed(booked(ledger, *watched(last_hour, "2026-10-01T00:00Z"), *timely))]
    assert by_month(booked(ledger, *late, *timely)) == [None, "3.00", "28.00", None]
    assert amounts(document(ledger, "--to", "2026-10-01")["totals"]) == [("USD", "15.00", "0.00")]

    november = saving("released", "32", start="2026-11-01T00:00:00Z")
    booked(ledger, *watched("2026-10-31T23:00Z", "2026-11-01T01:00Z"), november)
    closes.append(closed(ledger, "2026-10"))
    assert by_month(ledger) == [None, "3.00", "28.00", "32.00"]

    events = *timely, *late, november
    rebuilt = booked(new_ledger(), *events, *(close_event(each, "lab", 0, []) for each in closes))
    assert by_month(rebuilt) == by_month(ledger)
    older = booked(new_ledger(), *events, close_event(replace(closes[0], savings=None), "lab", 0, []))
    assert by_month(older) == ["8.00", "7.00", "16.00", "32.00"]


def test_a_late_saving_that_an_older_close_holds_is_not_counted_again_after_a_newer_one(ledger, new_ledger):
    hours = watched("2026-09-30T23:00Z", "2026-10-01T00:00Z")
    older = replace(closed(booked(new_ledger(), *hours)), savings=None)
    booked(ledger, *hours, close_event(older, "lab", 0, []))
    closed(booked(ledger, *watched("2026-10-31T23:00Z", "2026-11-01T01:00Z")), "2026-10")
    booked(ledger, saving("released", "1"), saving("released", "2", start="2026-10-01T00:00:00Z"))

    found = (document(ledger, "--month", f"2026-{month}")["totals"] for month in ("09", "10", "11"))
    assert [totals[0]["released"]["amount"] if totals else None for totals in found] == ["1.00", None, "2.00"]


def test_an_older_saving_than_a_close_has_seen_counts_in_the_month_that_is_open(ledger, new_ledger):
    def by_month(ledger):
        found = (document(ledger, "--month", f"2026-{month:02}")["totals"] for month in (8, 9, 10, 11))
        return [totals[0]["released"]["amount"] if totals else None for totals in found]

    def on(day, amount):
        return saving("released", amount, start=f"2026-{day}T10:30:00Z")

    timely = on("09-10", "1"), on("09-25", "2"), on("10-20", "4")
    late, later = (on("08-01", "8"), on("09-17", "16")), (on("09-18", "32"), on("10-05", "64"))
    closes = [closed(booked(ledger, *watched("2026-09-30T23:00Z", "2026-10-01T00:00Z"), *timely))]
    assert by_month(booked(ledger, *late)) == [None, "3.00", "28.00", None]
    closes.append(closed(booked(ledger, *watched("2026-10-31T23:00Z", "2026-11-01T00:00Z")), "2026-10"))
    assert by_month(booked(ledger, *later)) == [None, "3.00", "28.00", "96.00"]

    rebuilt = booked(new_ledger(), *(close_event(each, "lab", 0, []) for each in closes))
    assert by_month(booked(rebuilt, *later, *late, *timely)) == by_month(ledger)
    # A close that does not name its hours holds all before its last.
    older = replace(closes[0], savings={"lab": replace(closes[0].savings["lab"], earlier_hours=None)})
    parts = close_event(older, "lab", 0, []), close_event(closes[1], "lab", 0, [])
    assert by_month(booked(new_ledger(), *parts, *timely, *late, *later)) == [
        "8.00",
        "51.00",
        "4.00",
        "64.00",
    ]
