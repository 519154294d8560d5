"""A backfill books what the ledger lacks, mends what a live run was blind to, and leaves the rest."""

import asyncio

import pytest
from msgspec.structs import replace
from rich.progress import Progress

from common.errors import FallowError
from connectors.recording.period import Period
from fallow.config import load_settings
from fallow.offline.backfill import backfill
from fallow.offline.pipeline import Source
from schemas.events.ledger import Adjustment
from schemas.records.control import Acted
from schemas.records.objects import Reported
from schemas.records.ownership import Owner
from sinks.ledger.tables import positions
from tests.sinks.ledger.reconciling import estimated, line
from tests.sinks.ledger.statements import (
    booked,
    closed,
    costs,
    hour,
    lines_of,
    statement,
    tenant,
    verdict_of,
    watched,
)
from tests.sinks.ledger.test_savings import document, saving
from tests.support.command import fallow
from tests.support.scene import Scene, at, ms

ADJUSTMENT = Adjustment("abcdef12", "backfill", "2026-10-03T09:00:00Z", "finance", "an outage")


def filled(ledger, scene, start=0, end=60, relayed=(), **options):
    scene.write()
    source, settings = (
        Source(scene.recording, relayed=relayed),
        load_settings(scene.folder / "fallow.yaml", {}),
    )
    period, before = Period(ms(start), ms(end)), lines_of(ledger, "id", "cost_nanos")
    said = asyncio.run(
        backfill(source, period, settings, ledger, ADJUSTMENT, Progress(disable=True), **options)
    )
    assert set(before) <= set(lines_of(ledger, "id", "cost_nanos"))
    assert verdict_of(ledger).faults == []
    return " ".join(said)


def test_it_ends_where_the_live_run_began_in_mid_hour(ledger, scene):
    scene.node("n1", 3)
    live = statement(40, start=at(80), price="30", held=[])
    booked(ledger, live, replace(hour(at(60)), period_start=at(80)))
    said = filled(ledger, scene, end=120, dry_run=True)
    assert "Would book 2 node-hours" in said and "cannot take them back" in said
    assert costs(ledger, "cluster") == {"lab": "20.00"}
    assert ["Booked 2 node-hours" in filled(ledger, scene, end=120) for _ in range(2)] == [True, False]
    assert (costs(ledger, "cluster"), verdict_of(ledger).gaps) == ({"lab": "24.00"}, [])


def test_it_leaves_what_a_live_run_that_is_behind_has_yet_to_book(ledger, scene):
    scene.node("n1", 3)
    booked(ledger, statement(start=at(60), price="30", held=[]), hour(at(60)))
    topic = load_settings(None, {"FALLOW_CLUSTER": "lab"}).topics().ledger
    with ledger.writing() as connection:
        connection.execute(positions.insert(), {"topic": topic, "last_offset": 1, "last_digest": b""})
    assert f"from {at(120)} is left to `fallow run`" in filled(ledger, scene, end=300)
    assert costs(ledger, "cluster") == {"lab": "33.00"}


def test_an_outage_is_mended_at_the_cost_and_to_the_team_that_were_booked(ledger, scene):
    scene.node("n1", 3)
    stayed = scene.pod("lab/stayed", "n1")
    scene.gpu("n1", 0, "lab/stayed", 0)
    scene.pod("lab/came-and-went", "n1", start=10, end=40)
    scene.gpu("n1", 1, "lab/came-and-went", 90, start=10, end=40)
    scene.node("unseen", 1, start=15, end=45)
    holder = replace(tenant("stayed", "red"), uid=stayed["metadata"]["uid"])
    booked(ledger, statement(price="30", held=[(holder, "unmeasured", 1)]), hour())

    assert "Corrected 1 of 1 node-hours" in filled(ledger, scene)
    assert costs(ledger, "node", "team", "state") == {
        "n1/red/idle": "10.00",
        "n1/(unattributed)/busy": "5.00",
        "n1/(platform)/free": "15.00",
        "unseen/(platform)/free": "0.50",
    }
    assert costs(ledger, "pod", "outcome")["lab/came-and-went/stopped"] == "5.00"
    mended = lines_of(ledger)
    filled(ledger, scene)
    assert lines_of(ledger) == mended


def test_a_pod_that_went_unseen_is_no_longer_charged_after_its_end(ledger, scene):
    scene.node("n1", 3)
    scene.pod("lab/a", "n1", end=15)
    blind = statement(price="12", held=[(tenant(), "unmeasured", 1)])
    blind.entries = [replace(each, estimated=bool(each.pod)) for each in blind.entries]
    filled(booked(ledger, blind, hour()), scene)
    assert costs(ledger, "state") == {"unmeasured": "1.00", "free": "11.00"}
    assert verdict_of(ledger).estimates == []


@pytest.mark.parametrize(("node_end", "words"), [(None, "Nothing to correct"), (50, "when their node came")])
def test_a_history_that_knows_no_more_or_other_times_changes_nothing(ledger, scene, node_end, words):
    scene.node("n1", 3, end=node_end)
    scene.pod("lab/a", "n1")
    scene.gpu("n1", 0, "lab/a", 90, end=45)
    before = lines_of(
        booked(ledger, statement(held=[(tenant(), "unmeasured" if node_end else "idle", 1)]), hour())
    )
    assert words in filled(ledger, scene)
    assert lines_of(ledger, "kind") == [("usage",)] * len(before)


@pytest.mark.parametrize(("start", "cost"), [(0, "18.00"), (120, "24.00")])
def test_a_history_ends_a_node_that_left_unseen(desk, scene, start, cost):
    ledger = desk.ledger
    scene.node("n1", 1, end=90)
    scene.node("n2", 1)
    ghost, other = (
        [
            statement(start=at(minute), node=node, cards=1, price=price, held=[])
            for minute in range(0, 240, 60)
        ]
        for node, price in (("n1", "12"), ("n2", "1"))
    )
    booked(ledger, ghost[0], *estimated(ghost[1:]), *other, *watched(at(0), at(240)))
    assert "estimated GPU-hours go" in filled(ledger, scene, start, 180)
    assert costs(ledger, "node") == {"n1": cost, "n2": "4.00"}
    assert "Nothing to correct" in filled(ledger, scene, start, 180)
    desk.undo(ADJUSTMENT)
    assert costs(ledger, "node") == {"n1": "48.00", "n2": "4.00"}


def test_another_clusters_history_is_refused(ledger, scene):
    scene.node("elsewhere", 3)
    before = lines_of(booked(ledger, statement(), hour()))
    with pytest.raises(FallowError, match="another cluster"):
        filled(ledger, scene)
    assert lines_of(ledger) == before


def test_a_closed_month_keeps_its_outcomes(ledger, scene):
    scene.node("n1", 3)
    pod = scene.pod("lab/a", "n1", end=90)
    holder = replace(tenant(), uid=pod["metadata"]["uid"])
    booked(ledger, statement(price="3", held=[(holder, "busy", 1)]), hour())
    closed(booked(ledger, *watched("2026-09-30T23:00", "2026-10-01")))
    assert "1 of them are of a closed month, and land in 2026-10" in filled(ledger, scene, end=120)
    assert costs(ledger, "outcome", month="2026-09") == {"running": "1.00", "(platform)": "2.00"}
    assert costs(ledger, "outcome", month="2026-10", compare=False) == {
        "stopped": "0.50",
        "(platform)": "2.50",
    }


def test_a_closed_month_keeps_its_savings(ledger, scene):
    scene.node("n1", 3)
    uid = scene.pod("lab/a", "n1", end=20)["metadata"]["uid"]
    about = {"namespace": "lab", "owner": Owner("Pod", "a"), "pod_uids": [uid], "spell": "s"}
    acted = Acted(id="1", sent_ms=ms(20), by="the reaper", action="reclaim", did="evicted it", **about)
    last_hour = "2026-09-30T23:00:00Z"
    closed(booked(ledger, *watched(last_hour, "2026-10-01"), saving("released", "1", start=last_hour)))
    as_closed = document(ledger, "--month", "2026-09")
    assert "Booked 2" in filled(ledger, scene, end=120, relayed=[Reported(time_ms=ms(20), control=acted)])
    assert document(ledger, "--month", "2026-09") == as_closed
    assert document(ledger, "--month", "2026-10")["totals"][0]["released"]["gpu_seconds"] == "2400"


def test_an_import_books_nothing_beyond_what_was_recorded(tmp_path):
    scene = Scene(tmp_path)
    scene.node("n1", 1)
    scene.pod("lab/a", "n1", end=120)
    scene.write()
    command = "ledger", "import", "recording", "-c", "fallow.yaml"
    assert "lies outside" in fallow(*command, "--from", "2026-09-18", cwd=tmp_path).stderr
    done = fallow(*command, "--from", "2026-09-01", "--to", "2026-10-01", cwd=tmp_path)
    assert f"{at(0)} to {at(120)}" in done.stdout and "Booked 2 node-hours" in done.stdout


def test_the_teams_part_of_a_tie_out_follows_a_backfill_and_its_undoing(sqlite_desk, scene):
    scene.node("n1", 3)
    scene.pod("lab/unseen", "n1")
    scene.gpu("n1", 0, "lab/unseen", 90)
    booked(sqlite_desk.ledger, statement(held=[]), hour())
    sqlite_desk.give([line("3", 14)])
    assert sqlite_desk.tied() == {"platform": "3"}
    filled(sqlite_desk.ledger, scene)
    assert sqlite_desk.tied() == {"teams": "1", "platform": "2"}
    assert not sqlite_desk.give()[0].is_any
    sqlite_desk.undo(ADJUSTMENT)
    assert sqlite_desk.tied() == {"platform": "3"}
