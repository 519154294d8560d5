"""Parts, reissues and late lines add up to the same books, and each invoice ties out. All is simulated."""

from datetime import date
from decimal import Decimal

import pytest

from common.errors import FallowError
from connectors.bills import fingerprint
from schemas.records.prices import Price
from schemas.settings.config import Settings
from sinks.ledger import adjust
from sinks.ledger.close import NotAccepted
from sinks.ledger.invoices import CUT_SHORT, tie_outs
from sinks.ledger.rates import Rate, at_rates
from sinks.ledger.reconcile import run
from sinks.ledger.tables import entries
from sinks.ledger.tie_outs import tie_out_rows
from tests.connectors.bills.simulated import a2, at, cur, focus
from tests.sinks.ledger.reconciling import GOOGLE_NODE, OCTOBER, SEPTEMBER, Desk, estimated, held, hours, line
from tests.sinks.ledger.statements import adjusted, booked, closed, costs, lines_of, verdict_of, watched

MONTH_END = watched("2026-09-30T23:00:00Z", "2026-10-01T00:00:00Z")


@pytest.fixture
def desk(sqlite_desk):
    return sqlite_desk


def three_hours(desk, **more):
    booked(desk.ledger, *held(0, 1, 2, **more), *watched(at(0), at(3)))


def test_late_lines_wait_for_their_own_months_invoice_and_then_add(desk):
    three_hours(desk, provider_id=GOOGLE_NODE, price="4")
    desk.give([a2(hour, **OCTOBER)[2] for hour in range(3)])
    assert (desk.costs(), desk.tied()) == (["4"] * 3, {"unexplained": "1.08"})
    desk.give([each for hour in range(3) for each in a2(hour, **SEPTEMBER)[:2]])
    assert (desk.costs(), [each.teams for each in desk.tie_outs()]) == (["3.67"] * 3, ["9.93", "1.08"])


def test_a_correction_changes_its_hour_and_never_stands_for_it(desk):
    three_hours(desk)
    desk.give([focus("-0.5", resource="i-n1", ChargeClass="Correction", **OCTOBER)])
    assert (desk.costs()[0], desk.tied()) == ("1.006", {"unexplained": "-0.5"})
    desk.give([focus("2", resource="i-n1", **SEPTEMBER)])
    assert (desk.costs()[0], desk.tied()) == ("1.5", {"teams": "1.5"})


def test_parts_add_a_repeat_books_nothing_and_the_last_version_stands(desk):
    three_hours(desk)
    box = [line("2", hour) for hour in range(3)]
    licence = [line("0.1", hour, line_item_usage_type="USE2-EBSOptimized:g5.xlarge") for hour in range(3)]
    desk.give(box), desk.give(licence)
    before = lines_of(desk.ledger)
    assert not desk.give(box[::-1], box)[0].is_any
    assert (desk.costs(), lines_of(desk.ledger)) == (["2.1"] * 3, before)
    cheaper = [line("1", hour) for hour in range(3)]
    assert len(desk.give(cheaper)[1].replaced) == 1
    assert desk.costs() == ["1.1"] * 3
    desk.give(cheaper, box)
    assert desk.costs() == ["2.1"] * 3
    desk.give(cheaper[:1] + licence[1:], cheaper[1:] + licence[:1])
    assert desk.tied() == {"teams": "3.3"}


@pytest.mark.parametrize(
    ("second", "as_part", "as_reissue"),
    [
        ([line("3", 1), line("3", 2)], ["2", "5", "3"], ["1.006", "3", "3"]),
        ([line("3", 1)], ["2", "5", "1.006"], ["1.006", "3", "1.006"]),
        ([focus("3", 2, resource="i-n1")], ["2", "2", "3"], ["1.006", "1.006", "3"]),
        ([line("3", -1, 24, used=3)], ["1.4"] * 3, ["1", "1", "1"]),
    ],
)
def test_a_file_that_could_be_either_needs_a_flag(desk, second, as_part, as_reissue):
    three_hours(desk)
    desk.give([line("2"), line("2", 1)])
    before = lines_of(desk.ledger)
    with pytest.raises(FallowError, match=r"bill-0\.csv, which the ledger has. Add --part .* or --reissue"):
        desk.give(second)
    assert lines_of(desk.ledger) == before
    desk.give(second, meant="part")
    assert desk.costs() == as_part
    desk.undo()
    desk.give(second, meant="reissue")
    assert desk.costs() == as_reissue


@pytest.mark.parametrize(
    ("row", "changed"),
    [
        (focus, {"Tags": '{"team": "blue"}'}),
        (focus, {"ChargeDescription": "$3 per Instance Hour"}),
        (cur, {"line_item_operation": "RunInstances"}),
        (cur, {"line_item_resource_id": "arn:aws:ec2:us-east-1:1:instance/i-n1"}),
    ],
)
def test_a_reissue_that_describes_its_lines_otherwise_is_not_added(sqlite_desk, row, changed):
    booked(sqlite_desk.ledger, *hours(0))
    usual = {"ChargeDescription": "$2 per Instance Hour"} if row is focus else {}
    sqlite_desk.give([row("2", 0, 1, "i-n1") | usual])
    sqlite_desk.give([row("3", 0, 1, "i-n1") | usual | changed])
    assert sqlite_desk.costs() == ["3"]


def test_the_covered_and_the_uncovered_half_of_an_hour_do_not_replace_each_other(desk):
    booked(desk.ledger, *hours(0))
    plan = {"kind": "SavingsPlanCoveredUsage", "savings_plan_savings_plan_effective_cost": "0.6"}
    covered, rest = [line("1", used=0.5, **plan)], [line("1", used=0.5)]
    with pytest.raises(FallowError, match="--part"):
        desk.give(covered, rest)
    desk.give(covered)
    with pytest.raises(FallowError, match="--part"):
        desk.give(rest)
    desk.give(rest, meant="part")
    assert desk.costs() == ["1.6"]


def test_an_hour_that_a_later_version_covers_whole_is_reissued(desk):
    booked(desk.ledger, *hours(0))
    desk.give([line("2")])
    desk.give([line("2", kind="SavingsPlanCoveredUsage", savings_plan_savings_plan_effective_cost="1.2")])
    assert desk.costs() == ["1.2"]


def test_a_month_to_date_export_grows_and_its_older_version_is_a_repeat(desk):
    three_hours(desk)
    desk.give([line("3")]), desk.give([line("2"), line("2", 1)])
    assert (desk.give([line("3")])[0].is_any, desk.costs()) == (False, ["2", "2", "1.006"])


def test_a_part_does_not_erase_a_bill_that_an_older_fallow_booked(desk):
    booked(desk.ledger, *held(0, provider_id=GOOGLE_NODE))
    billed = Rate("uid-n1", Price("3.31", "USD", "bill"), 1, 3_310_000_000)
    adjusted(desk.ledger, lambda hour: at_rates(hour.entries, [billed]), "reconcile")
    with pytest.raises(FallowError, match="Give the earlier files too, or add --reissue"):
        desk.give(a2(0)[2:])
    desk.give(a2(0)[2:], a2(0)[:2])
    assert desk.costs() == ["3.67"]


def test_two_exports_of_one_invoice_are_not_added_up(desk):
    with pytest.raises(FallowError, match="are different exports of AWS 2026-09"):
        desk.give([line("2")], [focus("2", resource="i-n1")])


def test_versions_are_told_from_parts_by_a_sample_of_the_other_lines(desk, monkeypatch):
    monkeypatch.setattr(fingerprint, "MOST_OTHER_LINES", 32)

    def buckets(cost, numbers):
        return [cur(cost, number, instance="a-bucket") for number in numbers]

    with pytest.raises(FallowError, match="have the same lines"):
        desk.give(buckets("1", range(150)), buckets("2", range(300)))
    desk.give(buckets("1", range(100))), desk.give(buckets("1", range(100, 150)))
    assert desk.tied() == {"outside": "150"}
    desk.give(buckets("2", range(300)))
    assert desk.tied() == {"outside": "600"}


def test_a_bill_that_came_before_its_hours_is_booked_by_the_next_run(desk):
    desk.give([line("2", hour) for hour in range(3)])
    three_hours(desk)
    desk.give()
    assert desk.tied() == {"teams": "6"}


def test_every_part_of_an_invoice_has_its_place(desk):
    booked(desk.ledger, *hours(0, 1), *watched(at(0), at(2)))
    unused = {"savings_plan_total_commitment_to_date": "3", "savings_plan_used_commitment": "2.1"}
    desk.give(
        [
            line("3", -1),
            line("3", 0),
            line("-0.3", 0, kind="EdpDiscount", used=0),
            line("3", 1, kind="SavingsPlanCoveredUsage", savings_plan_savings_plan_effective_cost="2.1"),
            line("-3", 1, kind="SavingsPlanNegation"),
            line("3", 2),
            cur("1", 1, instance="", kind="SavingsPlanRecurringFee", **unused),
            cur("-0.5", instance="", kind="Credit"),
            cur("7", instance="", kind="Tax"),
        ]
    )
    rows = [(part, what, str(cost)) for part, what, cost in tie_out_rows(*desk.tie_outs())]
    assert rows == [
        ("Billed", "", "16.20"),
        ("Teams", "GPUs that pods held", "1.60"),
        ("Platform", "GPUs that no pod held", "3.20"),
        ("Platform", "unused commitments", "0.90"),
        ("Platform", "credits", "-0.50"),
        ("Outside Fallow's scope", "tax", "7.00"),
        ("Outside Fallow's scope", "time before Fallow watched (most on i-n1)", "3.00"),
        ("Outside Fallow's scope", "paid in advance, less what is spread over this invoice's use", "-2.00"),
        ("Unexplained", "time that the ledger has not booked (most on i-n1)", "3.00"),
    ]
    assert costs(desk.ledger, "team") == {"(platform)": "3.60", "red": "1.60"}
    with pytest.raises(NotAccepted, match="with --accept unexplained"):
        closed(booked(desk.ledger, *MONTH_END), accept=["gaps"])


def test_a_closed_month_keeps_its_tie_out_and_a_reissue_lands_in_the_next(desk):
    three_hours(desk)
    desk.give([line("2"), cur("-1", instance="", kind="Credit")])
    close = closed(booked(desk.ledger, *MONTH_END))
    desk.give([line("3"), cur("-1.5", instance="", kind="Credit")])
    with desk.ledger.reading() as connection:
        assert tie_outs(connection, "2026-09") == close.tie_outs
        assert [each.billed for each in (*close.tie_outs, *tie_outs(connection, "2026-10"))] == ["1", "1.5"]
    assert costs(desk.ledger, "month") == {"2026-09": "3.01", "2026-10": "0.50"}


def test_verify_notices_entries_that_the_tie_outs_do_not_have(desk):
    three_hours(desk)
    desk.give([line("2")])
    with desk.ledger.writing() as connection:
        connection.execute(
            entries.update().where(entries.c.cost_nanos == 2 * 10**9).values(cost_nanos=3 * 10**9)
        )
    assert "+1.00 USD from bills that no tie-out has" in verdict_of(desk.ledger).unexplained[0]


def test_an_invoice_keeps_the_rates_of_its_days(desk):
    booked(desk.ledger, *held(0, 24, price=Price("1", "EUR", "config")))
    bill, rates = [line("2"), line("2", 24)], {date(2026, 9, 18): Decimal("0.8")}
    desk.settings = Settings(currency="EUR", exchange_rates={"USD": rates})
    with pytest.raises(FallowError, match="no exchange rate for USD on 2026-09-17"):
        desk.give(bill)
    assert desk.tie_outs() == []
    rates[date(2026, 9, 1)] = Decimal("0.9")
    desk.give(bill)
    desk.settings = Settings(currency="EUR", exchange_rates={"USD": Decimal("0.5")})
    assert (desk.give(bill)[0].is_any, desk.costs()) == (False, ["1.8", "1.6"])
    desk.give(new_rates=True)
    assert desk.costs() == ["1", "1"]
    desk.undo()
    assert (desk.give()[0].is_any, desk.costs()) == (False, ["1.8", "1.6"])


def test_one_clouds_bill_does_not_list_the_others_nodes(desk):
    elsewhere = held(0, node="g", provider_id=GOOGLE_NODE, cluster="gke") + held(
        0, provider_id="", cluster="yard"
    )
    booked(desk.ledger, *held(0), *held(0, node="other"), *elsewhere)
    assert [each.node for each in desk.give([line("2")])[1].booked_not_billed] == ["other"]


def test_a_bill_ends_a_node_that_left_unseen_until_another_part_says_otherwise(desk):
    booked(desk.ledger, *held(0), *estimated(held(1, 2, 3)), *watched(at(0), at(4)))
    before = desk.books()
    change, _ = desk.give([line("2"), line("1", 1, used="0.5")])
    first = desk.last
    assert (desk.costs(), change.removed_microseconds) == (["2", "1", "0", "0"], 9000 * 10**6)
    assert not desk.give()[0].is_any
    desk.give([line("2", 2)])
    assert (desk.costs(), desk.tied()) == (["2", "1", "2", "0"], {"teams": "5"})
    desk.undo(), desk.undo(first)
    assert desk.books() == before


@pytest.mark.parametrize(
    ("now", "rows", "after"),
    [
        ("2026-09-18T00:00:00Z", [line("2"), line("2", 1)], []),  # the bill may only lag
        ("2026-11-05T00:00:00Z", [line("2")], []),  # it lacks an hour that was seen
        ("2026-11-05T00:00:00Z", [line("2"), line("2", 1)], held(4)),  # only the pod went
    ],
)
def test_a_bill_ends_no_node_without_evidence(desk, now, rows, after):
    desk.now = now
    booked(desk.ledger, *held(0, 1), *estimated(held(2, 3)), *after)
    assert desk.give(rows)[0].removed_microseconds == 0


def test_a_node_that_was_lost_over_a_months_end_stays_ended(desk):
    last = 14 * 24 - 1
    booked(
        desk.ledger,
        *held(last - 20),
        *estimated(held(*range(last - 19, last + 9))),
        *held(last + 8, node="n2"),
    )
    desk.give([line("2", last - 20)]), desk.give([line("3", last + 8, node="n2")])
    assert costs(desk.ledger, "month") == {"2026-09": "2.00", "2026-10": "3.00"}


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_run_that_is_cut_short_shows_and_the_next_finishes_it(desk, monkeypatch, writes):
    three_hours(desk)
    desk.give([line("2", hour) for hour in range(3)])
    monkeypatch.setattr("sinks.ledger.stated._HOURS_AT_ONCE", 2)
    left, book = [writes], adjust.book_and_post

    def failing(*arguments):
        left[0] -= 1
        refusals = book(*arguments)
        if left[0] < 0:
            raise KeyboardInterrupt
        return refusals

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(adjust, "book_and_post", failing)
        patch.setattr(run, "book_and_post", failing)
        desk.give([line("3"), cur("-1", instance="", kind="Credit")], meant="reissue")
    assert CUT_SHORT in verdict_of(desk.ledger).unexplained[0]
    desk.give()
    assert (desk.costs(), desk.tied()) == (["3", "1.006", "1.006"], {"teams": "3", "platform": "-1"})


def test_of_two_runs_at_once_the_slower_stops_and_nothing_is_lost(desk, tmp_path, monkeypatch):
    three_hours(desk)

    def after_another(*arguments, **options):
        monkeypatch.undo()
        Desk(desk.ledger, tmp_path / "other", "2026-11-06T00:00:00Z").give([line("3", 1)])
        return adjust.adjust(*arguments, **options)

    monkeypatch.setattr(run, "adjust", after_another)
    with pytest.raises(FallowError, match="another reconciliation has run meanwhile"):
        desk.give([line("2")])
    assert desk.tied() == {"teams": "5"}
