"""Any adjustment can be taken back, and bills give the same books in any order. All is simulated."""

import zlib
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pytest
import sqlalchemy as sql
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from common.errors import FallowError
from schemas.events.ledger import LedgerEvent
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings
from sinks.ledger.adjust import adjust
from sinks.ledger.extra_charges import book_charge, charge_entry
from sinks.ledger.reprice import Repricer
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from sinks.ledger.tables import outbox
from sinks.ledger.undo import undo
from tests.connectors.bills.simulated import START_MS, a2, at, block_fee, commitment, covered, cur
from tests.sinks.ledger.reconciling import GOOGLE_NODE, OCTOBER, SEPTEMBER, Desk, estimated, hours, line
from tests.sinks.ledger.statements import booked, closed, costs, labels, lines_of, move, watched

USAGE = [
    *hours(0, 1),
    *estimated(hours(2, 3)),
    *hours(0, 1, node="block", capacity_type="capacity-block", instance_type="g5.xlarge", price="30"),
    *hours(0, 1, node="g", cluster="gke", provider_id=GOOGLE_NODE, team="blue"),
    *watched(at(0), at(4)),
    *watched(at(0), at(4), "gke"),
    labels(),
]


def bills(amounts):
    first, second, third = (f"{each / 997:.9f}" for each in amounts)
    next_month = {"bill_billing_period_start_date": "2026-10-01T00:00:00Z"}
    return [
        [line(first, 0), line(second, 1), line("0.1", node="block")],
        [line(third, 2, used="0.4"), cur(f"-{second}", instance="", kind="Credit")],
        [block_fee(first, 0, 3)],
        [line(f"-{third}", 0, 2, kind="EdpDiscount", used=0, **next_month)],
        [each for hour in (0, 1) for each in (covered(a2(hour, **SEPTEMBER)[0]), a2(hour, **SEPTEMBER)[1])],
        [commitment(third, hour, **SEPTEMBER) for hour in range(3)],
        [a2(hour, **OCTOBER)[2] for hour in (0, 1)],
    ]


def corrected(desk, kind, restate):
    adjust(desk.ledger, Selection("2026-09"), desk.adjustment(kind), restate)
    return desk.last


def repriced(desk, node_hour):
    return corrected(
        desk, "reprice", Repricer(desk.ledger, Settings(prices=[PriceRule(node_hour=Decimal(node_hour))]))
    )


def rebuilt(desk, into):
    """From what waits for the topics, one cluster after the other."""
    with desk.ledger.reading() as connection:
        query = sql.select(outbox.c.message).order_by(outbox.c.cluster, outbox.c.key)
        events = [
            msgspec.json.decode(zlib.decompress(each), type=LedgerEvent) for each in connection.scalars(query)
        ]
    return booked(booked(into, *USAGE), *events)


# The same examples in each run. `--hypothesis-seed` draws others.
@settings(max_examples=3, derandomize=True, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    amounts=st.lists(st.integers(1, 10**5), min_size=3, max_size=3),
    order=st.lists(st.integers(0, 6), min_size=1, max_size=2).flatmap(
        lambda more: st.permutations([*range(7), *more])
    ),
    undone=st.integers(0, 6),
)
def test_any_order_and_repetition_gives_the_same_books_and_an_undo_restores_them(
    new_location, amounts, order, undone
):
    with (
        TemporaryDirectory() as name,
        closing(Ledger(new_location())) as ledger,
        closing(Ledger(new_location())) as other,
    ):
        desk, plain = (Desk(booked(each, *USAGE), Path(name), checks=False) for each in (ledger, other))
        files, made = bills(amounts), {}
        for number in order:
            desk.give(files[number])
            made.setdefault(number, desk.last)
        plain.give(*files[:undone], *files[undone + 1 :])
        without = plain.books(), plain.tie_outs()
        plain.give(files[undone])
        assert (desk.books(), desk.tie_outs()) == (plain.books(), plain.tie_outs())
        assert "unexplained" not in desk.tied()
        desk.undo(made[undone]), plain.undo()
        assert (desk.books(), desk.tie_outs()) == (plain.books(), plain.tie_outs()) == without
        desk.check()


def test_each_kind_is_undone_and_done_again_and_the_topics_rebuild_it(desk, new_ledger):
    booked(desk.ledger, *USAGE)
    states, made = [desk.books()], []
    for step in (
        lambda: repriced(desk, 7),
        lambda: desk.give(*bills([1000, 2000, 3000])),
        lambda: corrected(desk, "reattribute", move("red", "green")),
        lambda: book_charge(
            desk.ledger, "lab", START_MS, charge_entry("a", -5, "USD"), desk.adjustment("charge")
        ),
    ):
        step()
        assert desk.books() not in states
        states.append(desk.books())
        made.append(desk.last)
    undos = []
    for adjustment, state in zip(made[::-1], states[-2::-1], strict=True):
        desk.undo(adjustment)
        undos.append(desk.last)
        assert desk.books() == state
    assert not desk.undo(made[0]).is_any and not desk.undo(made[1]).is_any
    for adjustment, state in zip(undos[::-1], states[1:], strict=True):
        desk.undo(adjustment)
        assert desk.books() == state
    copy = Desk(rebuilt(desk, new_ledger()), None)
    assert (lines_of(copy.ledger), copy.tie_outs(), copy.books()) == (
        lines_of(desk.ledger),
        desk.tie_outs(),
        states[-1],
    )


def test_an_undo_keeps_what_later_adjustments_did(sqlite_desk):
    desk = sqlite_desk
    booked(desk.ledger, *hours(0, price="3"), labels())
    price, team = repriced(desk, 6), corrected(desk, "reattribute", move("red", "green"))
    desk.give([line("9")])
    bill, before = desk.last, lines_of(desk.ledger)
    with pytest.raises(FallowError, match=f"{bill.id[:8]} has changed n1's hour .* Undo that first"):
        desk.undo(price)
    assert desk.undo(team, dry_run=True).corrected == 1
    assert lines_of(desk.ledger) == before
    desk.undo(team)
    assert costs(desk.ledger, "team") == {"(platform)": "6.00", "red": "3.00"}
    corrected(desk, "reattribute", move("red", "blue"))
    desk.undo(bill)
    assert costs(desk.ledger, "team") == {"(platform)": "4.00", "blue": "2.00"}
    desk.undo(price)
    assert costs(desk.ledger, "team") == {"(platform)": "2.00", "blue": "1.00"}


def test_a_reissue_is_undone_before_its_bill_and_a_closed_month_stays(sqlite_desk):
    desk = sqlite_desk
    booked(desk.ledger, *hours(0, price="3"), *watched("2026-09-30T23:00:00Z", "2026-10-01T00:00:00Z"))
    desk.give([line("6")])
    first = desk.last
    desk.give([line("9")])
    second = desk.last
    closed(desk.ledger)
    with pytest.raises(FallowError, match=f"{second.id[:8]} has reissued that bill"):
        desk.undo(first)
    desk.undo(second)
    assert costs(desk.ledger, "month") == {"2026-09": "9.00", "2026-10": "-3.00"}
    for text in "", "%", "nothing":
        with pytest.raises(FallowError, match="`fallow ledger history` lists the ids"):
            undo(desk.ledger, text, Settings(), desk.adjustment("undo"))


def test_a_node_that_a_bill_has_ended_is_repriced_for_the_time_that_is_left(sqlite_desk):
    desk = sqlite_desk
    booked(desk.ledger, *hours(0), *estimated(hours(1, 2)), labels())
    desk.give([line("0"), line("0", 1)])
    repriced(desk, 6)
    assert desk.costs() == ["6", "6", "0"]
