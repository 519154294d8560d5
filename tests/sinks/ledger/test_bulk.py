"""A large report is worked out in polars, and must be the one that Python gives."""

import random
from datetime import date
from decimal import Decimal

import polars as pl
import pytest
import sqlalchemy as sql
from msgspec.structs import replace
from rich.console import Console

from common.times import HOUR_MS, format_time, parse_time
from fallow.report import terminal
from fallow.report.ledger import print_report
from fallow.report.table import Table
from schemas.records.prices import Price
from schemas.settings.config import Settings
from sinks.ledger import packs
from sinks.ledger.bulk import arrays, frames, outcomes, sums
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import PLATFORM
from sinks.ledger.selection import LINES
from sinks.ledger.tables import entries, postings, prices, tenants
from tests.sinks.ledger.statements import (
    adjusted,
    booked,
    charge,
    closed,
    ending,
    move,
    report_of,
    statement,
    tenant,
    watched,
)

END_MS = parse_time("2026-10-01")
# Equal costs are common, and then the names' repr() settles who gets a spare cent.
NAMES = "a", "a b", "a'", 'a"', "é", "a\\", ""
PERIODS = (
    {"month": "2026-09"},
    {"month": "2026-10"},
    {},
    {"start": "2026-09-30T22:00:00Z", "end": "2026-10-01T01:00:00Z", "clusters": ("lab",)},
)


def hours(rng, numbers, nodes=("n1", "n2", "n3")):
    def holder(pod):
        names = {name: rng.choice(NAMES) for name in ("workload", "person")}
        who = tenant(
            pod,
            rng.choice(["red", "blue", ""]),
            rng.choice("xy"),
            cost_centre=rng.choice(["1", "2", ""]),
            **names,
        )
        return who, rng.choice(["busy", "idle", "unmeasured"]), 1

    prices = "1", "1", "7.0000001", None, Price("900000000", "USD", "list", list_price=True)
    return [
        statement(
            start=format_time(END_MS + number * HOUR_MS),
            node=node,
            cluster="yard" if node == "n3" else "lab",
            node_pool=rng.choice(["small", "large"]),
            cards=7,
            price=rng.choice(prices),
            held=[holder(pod) for pod in rng.sample(NAMES[:-1], rng.randrange(6))],
        )
        for number in numbers
        for node in nodes
    ]


def one_of_everything(ledger):
    rng = random.Random(1)
    booked(ledger, *hours(rng, range(-5, 0)), ending("a", "failed"))
    booked(
        ledger,
        *(
            each
            for name in ("lab", "yard")
            for each in watched("2026-09-30T23:00Z", "2026-10-01T01:00Z", name)
        ),
    )
    # A pool that nobody used, and overhead that is taken back.
    booked(ledger, statement(start="2026-09-30T22:00:00Z", node="n4", node_pool="spare", held=[]))
    adjusted(
        ledger,
        lambda hour: (
            [replace(each, cost=each.cost and "0.1") for each in hour.entries if hour.node == "n2"] or None
        ),
        "reprice",
    )
    adjusted(ledger, move("", "red"))
    closed(ledger, overhead="even")
    booked(
        ledger,
        *hours(rng, range(3)),
        *hours(rng, [-2], ["late"]),
        ending("é", "stopped", "2026-10-02T00:00:00Z"),
    )
    booked(
        ledger,
        statement(15, start="2026-10-01T03:00:00Z"),
        charge("a fee", "5.005"),
        charge("a credit", "-1.111", team="red"),
    )
    adjusted(ledger, move("blue", "green"))
    adjusted(ledger, move("red", "green"), month="2026-10")
    return ledger


@pytest.fixture
def both_ways(ledger, monkeypatch):
    monkeypatch.setattr(sums, "PAGE_ENTRIES", 100)
    monkeypatch.setattr(outcomes, "_LEAST_TO_READ_AHEAD", 12)

    def reports(*by, **options):
        for least in 10**9, 0:
            monkeypatch.setattr(packs, "LEAST_BULK_ENTRIES", least)
            yield report_of(ledger, *by, **options)

    return reports


def test_both_ways_give_the_same_report(ledger, both_ways):
    one_of_everything(ledger)
    splits = (
        "pod",
        "workload",
        "person",
        "outcome",
        "node",
        "hour",
        "team,person,pod,outcome",
        "day,cost-centre,person",
        "kind,node,team",
    )
    for index, by in enumerate(splits):
        for period in PERIODS[index % 2 :: 2]:
            slow, fast = both_ways(by, **period, overhead="gpu-hours" if index % 3 else "platform")
            assert slow.rows and fast == slow, (by, period)
    slow, fast = both_ways("person", month="2026-10", team="green", overhead="gpu-hours")
    assert slow.rows and fast == slow
    for team in "green", PLATFORM:  # where no overhead is spread, as in one team's workbook by default
        slow, fast = both_ways("person", start="2026-10-01T00:00:00Z", team=team)
        assert slow.rows and fast == slow
    slow, fast = both_ways("pod", month="2031-01")
    assert fast == slow


def test_both_ways_give_the_same_in_several_currencies(ledger, both_ways):
    euros = Price("3.3333333", "EUR", "config")
    booked(one_of_everything(ledger), statement(node="n9", price=euros, start="2026-10-01T01:00:00Z"))
    settings = Settings(
        exchange_rates={"EUR": {date(2026, 9, 1): Decimal("1.1"), date(2026, 10, 1): Decimal("1.3")}}
    )
    for conversion in None, Conversion(settings, "EUR"):
        slow, fast = both_ways("team,workload", month="2026-10", conversion=conversion)
        assert len(slow.totals) == (1 if conversion else 3) and fast == slow


def test_a_long_report_shows_the_top_and_still_adds_up(ledger, both_ways):
    held = [(tenant(f"p{cards}"), "idle", cards) for cards in range(1, 6)]
    booked(ledger, statement(held=held, cards=15, price="1"))
    for each in both_ways("pod", top=2):
        with (console := Console(width=100)).capture() as shown:
            print_report(each, console, 2)
        rows = [line.split() for line in shown.get().splitlines() if "." in line][:4]
        assert rows == [
            ["lab", "p5", "5.0", "0.33", "0.33"],
            ["lab", "p4", "4.0", "0.27", "0.27"],
            ["(3", "more)", "6.0", "0.40", "0.40"],
            ["Total", "15.0", "1.00", "1.00"],
        ]
        assert "`--top 0` shows every row" in shown.get()


@pytest.mark.parametrize("most", [1, 100])
def test_endings_that_are_read_ahead_are_those_that_are_looked_up(ledger, both_ways, monkeypatch, most):
    monkeypatch.setattr(outcomes, "_LEAST_TO_READ_AHEAD", 0)
    monkeypatch.setattr(outcomes, "_MOST_READ_AHEAD", most)
    held = [(tenant(pod), "busy", 1) for pod in "abcde"] + [(tenant("a", attempt=1), "idle", 1)]
    booked(
        ledger,
        *(statement(cluster=name, held=held, cards=7) for name in ("lab", "yard")),
        *(ending("a", "retried"), ending("a", "failed", attempt=1), ending("b", "stopped", cluster="yard")),
        *(ending("c", "succeeded", "2026-08-17T00:00:00Z"), ending("d", "failed", "2026-10-17T00:00:00Z")),
    )
    slow, fast = both_ways("cluster,pod,outcome")
    assert len({row.names[-1] for row in slow.rows}) == 6 and fast == slow


def test_sums_beyond_64_bits_stay_exact(ledger, both_ways):
    dear = Price("9000000000", "IDR", "config")
    booked(ledger, *(statement(node=f"n{number}", price=dear) for number in range(4)))
    slow, fast = both_ways("pod")
    assert fast == slow and fast.totals[0].cost == 36_000_000_000


def test_keys_are_found_in_runs_and_scattered(ledger, monkeypatch):
    monkeypatch.setattr(frames, "_LEAST_RUN", 3)
    booked(ledger, *(statement(node=f"n{number}") for number in range(1, 41)))
    keys = [1, 2, 4, 4, 20, 35, 36, 40, 99]
    with ledger.reading() as connection:
        found = frames.read_by_key(connection, sql.select(*postings.c["key", "node"]), pl.Series(keys))
    assert sorted(found.rows()) == [(key, f"n{key}") for key in sorted(set(keys) - {99})]


@pytest.mark.parametrize("names", [("a", "", "b,c é"), ("null", 'a","b', "\\"), ("a\x1fb",), ("\x1e",)])
def test_long_columns_are_read_as_short_ones(ledger, monkeypatch, names):
    booked(
        ledger, *(statement(node=name or "n", team=name, price=None) for name in names), statement(node="z")
    )
    query = sql.select(
        tenants.c.team, prices.c.currency, entries.c.cost_nanos, entries.c.estimated
    ).select_from(LINES)
    with ledger.reading() as connection:
        wanted = sorted(map(tuple, connection.execute(query)), key=repr)
        for least in 3, 10**9:
            monkeypatch.setattr(arrays, "_LEAST_LONG_CHARS", least)
            assert sorted(arrays.read_frame(connection, query).rows(), key=repr) == wanted


def test_a_long_table_is_laid_out_as_a_short_one(monkeypatch):
    rows = [["[b]名前\x1b", "a-name-that-is-too-long-for-its-column", "1,000.00"], ["b", "", "2.00"]]

    def printed(most_drawn):
        monkeypatch.setattr(terminal, "_MOST_DRAWN", most_drawn)
        with (console := Console(width=44)).capture() as shown:
            terminal.print_table(Table("Costs", ["Team", "Pod", "Cost"], rows, 2), console)
        return shown.get()

    assert printed(1) == printed(2)
