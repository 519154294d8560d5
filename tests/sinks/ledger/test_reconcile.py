"""Simulated bills against simulated statements."""

import json
from collections import Counter
from decimal import Decimal

import hypothesis
import pytest
import sqlalchemy as sql
import typer
from hypothesis import strategies as st
from msgspec.structs import replace
from typer.testing import CliRunner

from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS, parse_time
from connectors.bills.sums import Charge
from fallow.commands.ledger.bills import reconcile as reconcile_command
from schemas.events.invoices import Invoice
from schemas.events.ledger import Adjustment
from schemas.records.prices import Price
from schemas.settings.config import Settings
from sinks.ledger.close import DOUBTS, Request, close_month
from sinks.ledger.reconcile.accounts import Accounts
from sinks.ledger.reconcile.booked import Booked, Cluster, Machine, Stretch
from sinks.ledger.reconcile.shares import Billed, Sharer
from sinks.ledger.selection import Selection
from sinks.ledger.stated import stated_hours
from sinks.ledger.tables import entries
from tests.connectors.bills.simulated import START_MS, at, cur, focus, google, write
from tests.sinks.ledger.reconciling import GOOGLE_NODE, hours, line
from tests.sinks.ledger.statements import booked, statement, watched

ADJUSTMENT = Adjustment("adjustment", "reconcile", "2026-10-05T00:00:00Z", "finance", "")


@pytest.fixture
def reconcile(desk):
    def reconcile(*rows, selection=None, dry_run=False, **settings):
        desk.settings = Settings(**settings)
        return desk.give(rows, selection=selection, dry_run=dry_run)

    return reconcile


def stated(ledger):
    with ledger.reading() as connection:
        return list(stated_hours(connection, ledger.calendar, Selection()))


def costs(ledger):
    """Of each statement, in order of time."""
    return [str(sum(Decimal(entry.cost) for entry in hour.entries).normalize()) for hour in stated(ledger)]


def rows_of(ledger):
    with ledger.reading() as connection:
        return set(connection.execute(sql.select(entries)))


def unbooked(found):
    return [(each.instance, each.why, each.cost) for each in found.bill.gpu_instances]


def test_the_bill_replaces_a_list_price_by_appending(ledger, reconcile):
    booked(ledger, *hours(0, 1, price=Price("3", "USD", "list", list_price=True)))
    before = rows_of(ledger)
    covered = line("3", 1, kind="SavingsPlanCoveredUsage", savings_plan_savings_plan_effective_cost="2.1")
    change, found = reconcile(line("1.2", line_item_usage_type="SpotUsage:g5.12xlarge"), covered)
    (total,) = found.totals
    assert (total.booked_before, total.billed, total.difference, change.corrected) == ("6", "3.3", "-2.7", 2)
    assert before < rows_of(ledger)
    now = [entry for hour in stated(ledger) for entry in hour.entries]
    assert {(e.price_source, e.list_price) for e in now} == {("bill", False)}
    assert [(e.purchase, e.node_hour_price, e.cost) for e in now if e.team == "red"] == [
        ("spot", "1.2", "0.4"),
        ("committed", "2.1", "0.7"),
    ]


def test_a_dry_run_and_a_second_run_book_nothing(ledger, desk, reconcile):
    booked(ledger, *hours(0, 1, 2))
    before, bill = rows_of(ledger), line("1", hours=3)
    would, foreseen = reconcile(bill, dry_run=True)
    assert (rows_of(ledger), desk.tie_outs()) == (before, [])
    did, found = reconcile(bill)
    assert (did, found.matched, found.tie_outs[0].booked) == (
        would,
        foreseen.matched,
        foreseen.tie_outs[0].booked,
    )
    assert costs(ledger) == ["0.333333334", "0.333333333", "0.333333333"]
    after = rows_of(ledger)
    change, found = reconcile(bill)
    assert (change.corrected, found.totals[0].difference, rows_of(ledger)) == (0, "0", after)


def test_a_newer_bill_books_only_the_difference(ledger, reconcile):
    booked(ledger, *hours(0, 1, 2))
    reconcile(line("2"), line("2", 1))
    change, found = reconcile(line("2"), line("1.5", 1), line("2", 2))
    assert (change.corrected, found.totals[0].difference) == (2, "0.494")
    assert costs(ledger) == ["2", "1.5", "2"]


def test_booting_and_shutting_down_are_absorbed(ledger, reconcile):
    booked(
        ledger,
        statement(57, start=at(1.05)),
        statement(start=at(2)),
        statement(start=at(1.5), minutes=30, node="n2"),
    )
    edges = [line("0.05", 0, used="0.05"), line("0.1", 3, used="0.1")]
    _, found = reconcile(*edges, line("1", 1), line("1", 2), line("0.6", 1, node="n2", used="0.6"))
    assert (costs(ledger), unbooked(found)) == (["1.05", "0.6", "1.1"], [])


def test_a_few_minutes_never_become_the_cost_of_a_whole_hour(ledger, reconcile):
    booked(ledger, *hours(1))
    _, found = reconcile(line("0.05", 0, used="0.05"), line("1", 2, node="n2"))
    assert costs(ledger) == ["1.006"]
    assert ("i-n1", "more time than is booked", "0.05") in unbooked(found)


def test_only_the_booked_share_is_taken_until_the_ledger_catches_up(ledger, reconcile):
    booked(ledger, statement(30, start=at(0.5)), *hours(1), statement(20, start=at(2)))
    day = line("8", hours=24, used=4)
    _, found = reconcile(day)
    assert (costs(ledger), unbooked(found)) == (["1", "2"], [("i-n1", "more time than is booked", "5")])
    booked(ledger, *hours(2, 3))
    change, found = reconcile(day)
    assert (change.corrected, unbooked(found)) == (2, [("i-n1", "more time than is booked", "1")])


def test_a_line_that_is_not_complete_yet_covers_the_first_hours(ledger, reconcile):
    booked(ledger, *hours(*range(4)))
    _, found = reconcile(line("4", hours=720, used=2))
    assert costs(ledger) == ["2", "2", "1.006", "1.006"]
    assert [(each.why, each.cost) for each in found.booked_not_billed] == [("no line", "2.012")]


def test_a_bill_with_no_hours_is_taken_whole_where_the_cluster_was_watched(ledger, reconcile):
    halves = [statement(30, start=at(hour + 0.5), provider_id=GOOGLE_NODE) for hour in (0, 2)]
    booked(ledger, *halves, *watched(at(2), at(3)))
    _, found = reconcile(google("4", 0), google("2", 2))
    assert (costs(ledger), [each.cost for each in found.bill.gpu_instances]) == (["2", "2"], ["2"])


def test_what_does_not_match_is_listed_on_either_side(ledger, reconcile):
    booked(
        ledger,
        *hours(0, 5),
        *hours(0, node="metal", provider_id="", price=None),
        *hours(0, node="other"),
        *hours(0, node="block", price="30"),
    )
    _, found = reconcile(
        line("2"),
        line("0", node="block"),
        line("5", node="notebook"),
        line("0.1", node="cpu", line_item_usage_type="BoxUsage:m7g.large"),
        line("0.3", pricing_unit="GB"),
        cur("7", instance="", kind="Tax"),
        selection=Selection("2026-09"),
    )
    assert [(each.node, each.why, each.cost) for each in found.booked_not_billed] == [
        ("block", "billed at nothing", "30"),
        ("n1", "outside the bill's period", "1.006"),
        ("other", "no line", "1.006"),
        ("metal", "no provider ID", None),
    ]
    assert unbooked(found) == [("i-notebook", "not in the ledger", "5")]
    assert (found.bill.matched, [each.cost for each in found.bill.rest]) == ("2", ["7", "0.3", "0.1"])


def test_a_selection_changes_no_share(ledger, reconcile):
    booked(ledger, *hours(0, 1, 2), *hours(3, cluster="other"))
    bill = line("8", hours=4)
    _, found = reconcile(bill, selection=Selection(None, START_MS + HOUR_MS, None, ("lab",)))
    assert costs(ledger) == ["1.006", "2", "2", "1.006"]
    assert unbooked(found) == [("i-n1", "outside the selection", "4")]
    assert (reconcile(bill)[0].corrected, costs(ledger)) == (2, ["2"] * 4)


def test_a_name_that_passes_to_another_instance(ledger, reconcile):
    old, new = (
        statement(30, start=at(0), node="old", held=[]),
        statement(30, start=at(0.5), node="new", held=[]),
    )
    both = {"capacity": old.capacity + new.capacity, "entries": old.entries + new.entries}
    booked(ledger, replace(new, period_start=at(0), gpu_seconds="10800", cost="1.006", **both))
    reconcile(line("4", node="new", used="0.5"))
    assert {entry.node_uid: entry.cost for entry in stated(ledger)[0].entries} == {
        "uid-old": "0.503",
        "uid-new": "4",
    }


def test_another_currency_needs_a_rate_before_anything_is_booked(ledger, reconcile):
    booked(ledger, *hours(0), *hours(1, price=Price("1", "EUR", "config")), *hours(2, price=None))
    before, bill = rows_of(ledger), [line("2", hour) for hour in range(3)]
    with pytest.raises(FallowError, match=r"bill is in USD and .* in EUR, but .* Set `exchange_rates: \{USD"):
        reconcile(*bill, currency="EUR")
    assert rows_of(ledger) == before
    settings = {"currency": "EUR", "exchange_rates": {"USD": Decimal("0.9")}}
    _, found = reconcile(*bill, **settings)
    assert [(t.currency, t.billed, t.unpriced_gpu_seconds) for t in found.totals] == [
        ("EUR", "3.6", "10800"),
        ("USD", "2", "0"),
    ]
    assert stated(ledger)[1].entries[0].price_name == "bill (USD at 0.9)"
    assert reconcile(*bill, **settings)[0].corrected == 0


def test_a_closed_months_difference_lands_in_the_open_one(ledger, reconcile):
    booked(ledger, *hours(0), *watched("2026-09-30T23:00:00Z", "2026-10-01T01:00:00Z"))
    close_month(ledger, Request("2026-09", "finance", parse_time(ADJUSTMENT.made), accept=DOUBTS))
    change, _ = reconcile(line("2"))
    assert change.landed == Counter({("2026-09", "2026-10"): 1})
    assert reconcile(line("2"))[0].corrected == 0


def test_the_command(ledger, tmp_path):
    booked(ledger, *hours(0), *hours(0, node="other"))
    rows = [focus("2.5", resource="i-n1"), focus("4", resource="a-bucket"), focus("3", resource="i-notebook")]
    app = typer.Typer()
    app.command()(reconcile_command)
    arguments = [str(write(tmp_path / "bill.csv", rows)), "--ledger", ledger.location]
    text = (
        CliRunner()
        .invoke(app, [*arguments, "--dry-run"], env={"COLUMNS": "100"}, catch_exceptions=False)
        .stdout
    )
    lines = [" ".join(each.split()) for each in text.splitlines()]
    for expected in [
        "USD 3.00 1.01 2.50 +1.49",
        "no line other USD 3.00 1.01",
        "i-notebook g5.xlarge not in the ledger 3.00",
        "Outside Fallow's scope other services 4.00",
        "Would correct 1 of 2 node-hours, for 3.00 GPU-hours.",
    ]:
        assert expected in lines
    answer = json.loads(CliRunner().invoke(app, [*arguments, "-o", "json"], catch_exceptions=False).stdout)
    assert (answer["matched"][0]["difference"], answer["bill"]["total"]) == ("1.494", "9.5")
    assert (answer["corrected_node_hours"], costs(ledger)) == (1, ["2.5", "1.006"])


@hypothesis.given(
    minutes=st.lists(st.integers(0, 60), min_size=12, max_size=12).filter(any),
    lines=st.lists(st.tuples(st.integers(1, 10**12), st.integers(1, 4 * 60)), min_size=3, max_size=3),
    watched_hours=st.integers(0, 12),
)
@hypothesis.settings(derandomize=True)
def test_all_that_was_billed_has_a_place_and_it_is_the_hours_where_the_times_agree(
    minutes, lines, watched_hours
):
    machine, invoice = (
        Machine("lab", "n1", "uid", "i-n1", "AWS", "", ""),
        Invoice("2026-09", "AWS", "", "USD"),
    )
    stretches = [
        Stretch(
            machine, index * HOUR_MS, index * HOUR_MS + length * MINUTE_MS, length * MINUTE_MS, 0, "USD", 0
        )
        for index, length in enumerate(minutes)
        if length
    ]
    charges = [
        Charge(
            4 * at * HOUR_MS,
            4 * (at + 1) * HOUR_MS,
            nanos,
            meters=(("box", used * MINUTE_MS),),
            is_priced=True,
        )
        for at, (nanos, used) in enumerate(lines)
    ]
    watched_ms = Counter({("lab", hour * HOUR_MS): HOUR_MS for hour in range(watched_hours)})
    ledger, accounts = (
        Booked({"lab": Cluster(0, "USD", set())}, {}, {"i-n1": stretches}, watched_ms),
        Accounts(),
    )
    Sharer("i-n1", ledger, accounts).share([Billed(invoice, each) for each in charges], [])
    booked_minutes = [sum(minutes[start : start + 4]) for start in (0, 4, 8)]
    whole = [
        nanos for (nanos, used), own in zip(lines, booked_minutes, strict=True) if own and used <= own + 20
    ]
    shared = sum(each.billed_nanos[invoice] for each in stretches if each.billed_nanos)
    others = accounts.platform.total() + sum(each.total() for each in accounts.unexplained.values())
    assert sum(whole) <= shared == sum(nanos for nanos, _ in lines) - others


def test_an_hour_reissued_at_nothing_costs_nothing(sqlite_desk):
    booked(sqlite_desk.ledger, *hours(0, 1))
    sqlite_desk.give([line("2"), line("2", 1)])
    sqlite_desk.give([line("2"), line("0", 1)])
    assert sqlite_desk.costs() == ["2", "0"]
