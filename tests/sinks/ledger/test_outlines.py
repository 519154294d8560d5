"""A large correction skims the hours' outlines, and must book and say what reading them in full does."""

import random
from decimal import Decimal

import pytest

from common.times import parse_time
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings
from sinks.ledger import adjust, packs, stated
from sinks.ledger.reprice import Repricer
from sinks.ledger.selection import Selection
from sinks.ledger.store import Damaged
from tests.connectors.bills.simulated import at
from tests.sinks.ledger.reconciling import Desk, estimated, line
from tests.sinks.ledger.statements import booked, labels, lines_of, move, statement, tenant, watched

HOURS, NODES = range(6), ("n1", "n2", "lost")


def fill(ledger, rng):
    def holders():
        pods = rng.sample("abcd", rng.randrange(4))
        return [(tenant(pod, rng.choice(["red", "blue"])), rng.choice(["busy", "idle"]), 1) for pod in pods]

    for node in NODES:
        prices = (rng.choice(["1.006", "7.0000001", None]) for _ in HOURS)
        own = [
            statement(start=at(hour), node=node, price=price, held=holders())
            for hour, price in enumerate(prices)
        ]
        booked(ledger, labels(node), *own[:3], *(estimated(own[3:]) if node == "lost" else own[3:]))
    return booked(ledger, *watched(at(0), at(len(HOURS))), statement(20, start=at(len(HOURS))))


def steps(desk, rng):
    """Yields all that each command gives."""

    def bill():
        hours = ((node, hour) for node in NODES for hour in HOURS if node != "lost" or hour < 4)
        return [line(rng.choice(["2", "0.7"]), hour, node=node) for node, hour in hours if rng.random() < 0.8]

    def adjusted(kind, restate):
        return adjust.adjust(desk.ledger, Selection("2026-09"), desk.adjustment(kind), restate)

    def repriced(node_hour):
        repricer = Repricer(desk.ledger, Settings(prices=[PriceRule(node_hour=Decimal(node_hour))]))
        return adjusted("reprice", repricer), repricer.left_alone

    early = Selection(None, parse_time(at(0)), parse_time(at(2)))
    yield desk.give(bill(), selection=early)
    yield repriced("1.006")
    yield desk.give()
    yield desk.give(selection=early)
    yield adjusted("reattribute", move("red", "green"))
    yield desk.give()
    yield desk.give(bill(), meant="reissue")
    yield desk.undo()
    yield repriced("3")


@pytest.mark.parametrize(
    ("new_location", "seed"), [("sqlite", 0), ("postgresql", 1)], indirect=["new_location"]
)
def test_both_ways_book_and_say_the_same(new_ledger, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(stated, "_PAGE_ENTRIES", 40)
    read_hours, read = adjust.read_hours, []
    monkeypatch.setattr(adjust, "read_hours", lambda *given: read.extend(given[1]) or read_hours(*given))

    def told(least_bulk_entries):
        monkeypatch.setattr(packs, "LEAST_BULK_ENTRIES", least_bulk_entries)
        rng = random.Random(seed)
        read.clear()
        desk = Desk(fill(new_ledger(), rng), tmp_path, checks=False)
        said = list(steps(desk, rng))
        desk.check()
        return (said, lines_of(desk.ledger), desk.tie_outs()), len(read)

    (slow, read_slowly), (fast, read_in_full) = told(10**9), told(0)
    assert fast == slow
    assert 0 < read_in_full < read_slowly


def test_an_hour_whose_pack_is_gone_is_not_taken_for_empty(sqlite_desk, monkeypatch):
    monkeypatch.setattr(packs, "LEAST_BULK_ENTRIES", 0)
    with booked(sqlite_desk.ledger, statement(start=at(0)), statement(start=at(1))).writing() as connection:
        connection.exec_driver_sql("DELETE FROM packs WHERE key = 1")
    with pytest.raises(Damaged, match="is in no pack"):
        sqlite_desk.give([line("2"), line("2", 1)])
