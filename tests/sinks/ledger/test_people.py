"""The ledger knows whose each pod was, and what it booked before it did stays as it is."""

import csv
import shutil
from contextlib import closing
from decimal import Decimal

import msgspec
import openpyxl
import pytest

from common.errors import FallowError
from connectors.bus.sqlite import SqliteBus
from fallow.dashboard.queries.costs import month_fields
from schemas.events.ledger import LedgerEvent, LedgerStatement, ledger_key
from schemas.settings.ledger import Assignment
from sinks.ledger.reattribute import by_order
from sinks.ledger.store import Ledger
from sinks.view.books import read_month
from tests.formats.stores import FIXTURES, TOPICS, stored
from tests.sinks.ledger.statements import adjusted, booked, costs, lines_of, statement, tenant, verdict_of
from tests.sinks.ledger.two_months import september
from tests.sinks.ledger.workbooks import table


def hub(ledger):
    """Four cards at 1 an hour each."""
    held = [
        (tenant("a", "", "hub", person="user-1"), "idle", 1),
        (tenant("b", "", "hub", person="=user-2"), "busy", 1),
        (tenant("c", "red"), "busy", 1),
    ]
    return booked(ledger, statement(held=held, cards=4, price="4"))


def test_a_replay_books_each_pod_to_its_person(scene):
    """KubeSpawner writes the name as it is in an annotation, and escaped in a label."""
    user = "hub.jupyter.org/username"
    scene.node("n1", 4)
    scene.pod(
        "hub/jupyter-1", "n1", annotations={user: "User.1@example.com"}, labels={user: "user-2e1-40example"}
    )
    scene.pod("hub/odd", "n1", annotations={"fallow/owner": '=a,"b"\0'})
    scene.pod("hub/nobodys", "n1")
    rows = scene.replay().where(namespace="hub")
    assert {row["pod"]: row["person"] for row in rows} == {
        "jupyter-1": "User.1@example.com",
        "odd": '\'=a,"b"\ufffd',
        "nobodys": "",
    }


def test_reports_the_view_and_the_dashboard_have_the_person(ledger):
    rest = {"(unattributed)": "1.00", "(platform)": "1.00"}
    assert costs(hub(ledger), "person") == {"user-1": "1.00", "=user-2": "1.00"} | rest
    spread = costs(ledger, "person", overhead="even")
    assert spread == {"(unattributed)": "1.50", "user-1": "1.25", "=user-2": "1.25"}
    assert ("a", "user-1") in lines_of(ledger, "pod", "person")
    with ledger.reading() as connection:
        books = read_month(connection, ledger.calendar, "lab", "2026-09", "platform")
    people = {each.person: (each.cost, each.idle_cost) for each in month_fields("2026-09", books)["people"]}
    assert (people["user-1"], people["=user-2"]) == (("1.00", "1.00"), ("1.00", "0.00"))


def test_exports_have_the_person(ledger, exported):
    with exported(hub(ledger), "a.csv", person="=user-2").open(newline="") as file:
        assert [(row["pod"], row["person"]) for row in csv.DictReader(file)] == [("b", "'=user-2")]
    for team, wanted in (
        (None, {"user-1", "=user-2", "(unattributed)", "(platform)"}),
        ("(unattributed)", {"user-1", "=user-2"}),
    ):
        *rows, total = table(openpyxl.load_workbook(exported(ledger, "a.xlsx", team=team))["People"])
        assert {row["Person"]: row["Cost"] for row in rows} == dict.fromkeys(wanted, Decimal(1))
        assert total["Cost"] == len(wanted)
    with pytest.raises(FallowError, match="the person 'user-3' has no costs"):
        exported(ledger, "a.csv", person="user-3")


def test_one_persons_hours_move_to_a_team(ledger):
    adjusted(hub(ledger), by_order(Assignment(team="blue"), lambda *_: "", "user-*"))
    found = costs(ledger, "team", "person")
    assert (found["blue/user-1"], found["(unattributed)/=user-2"]) == ("1.00", "1.00")
    assert verdict_of(ledger).faults == []


def test_a_person_changes_no_id_and_a_pod_that_changes_hands_has_an_entry_for_each():
    def entries(*people):
        held = [(tenant(person=each), "idle", 1) for each in people]
        return {each.person: each.id for each in statement(held=held).entries if each.pod}

    assert entries("")[""] == entries("user-1")["user-1"] == "2d7f485436700ad420d1186f2985dc91"
    assert len(set(entries("user-1", "user-2").values())) == 2


async def test_the_released_topics_statements_keep_their_keys(tmp_path):
    """The key has the digest, by which the ledger knows a statement that it has booked."""
    shutil.unpack_archive(FIXTURES / "topics-v1.1.zip", tmp_path)
    with closing(SqliteBus(tmp_path / "topics.db")) as bus:
        messages = await stored(bus, TOPICS.ledger)
    events = [msgspec.json.decode(each.value, type=LedgerEvent) for each in messages]
    assert any(isinstance(each, LedgerStatement) and not each.data.provisional for each in events)
    assert [ledger_key(each).encode() for each in events] == [each.key for each in messages]


def test_the_released_ledgers_statements_booked_again_change_nothing(tmp_path):
    shutil.unpack_archive(FIXTURES / "ledger-v3.zip", tmp_path)
    with closing(Ledger(tmp_path / "ledger.db")) as ledger:
        before = lines_of(ledger)
        assert lines_of(booked(ledger, *september())) == before
