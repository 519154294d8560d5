"""A running Fallow's advice over days."""

import msgspec
import pytest

from common.times import DAY_MS
from schemas.records.ownership import Bar
from tests.streams.advice.running import ITEM, Run


@pytest.fixture
def advised():
    run = Run()
    run.scale(2)
    run.run(26)
    assert run.told == [(24, "opened")]
    assert (run.item.id, run.item.gpus, run.item.per_month) == (ITEM, 2, "2920")
    run.told.clear()
    return run


def test_an_item_lapses_when_the_workload_works(advised):
    advised.run(1, works=True)
    advised.run(25)
    assert advised.told == [(27, "lapsed"), (51, "opened")]
    assert advised.review.taken == []


def test_a_taken_item_shows_what_it_really_freed(advised):
    advised.scale(0)
    advised.run(6)
    advised.scale(1)
    advised.run(6, works=True)
    (taken,) = (each for each in advised.review.taken if each.item.namespace)
    assert advised.told == [(27, "taken")]
    assert (taken.item.gpus, taken.freed_gpus, taken.freed_per_month) == (2, 1.5, "2190")


def test_a_dismissed_item_stays_away_until_its_evidence_changes(advised):
    advised.dismiss("kept for the launch")
    advised.run(8 * 24)
    advice = advised.fold.advisor.advice(advised.fold.cluster)
    assert ITEM not in [each.id for each in advice.items]
    assert [each.note for each in advice.dismissed] == ["ops: kept for the launch"]
    advised.scale(4)
    advised.run(1)
    advised.dismiss("kept for the launch", sent_hour=26)  # relayed again after a restart
    advised.run(1)
    assert advised.told == [(26, "dismissed"), (195, "dismissed"), (219, "opened")]


def test_a_dismissed_item_lapses_too(advised):
    advised.dismiss("kept for the launch")
    advised.run(2, works=True)
    assert advised.told == [(26, "dismissed"), (27, "lapsed")]


def test_a_dismissal_outlasts_a_restart_over_the_hours_end(advised):
    advised.dismiss("kept for the launch")
    advised.scale(0)
    advised.run(1)
    advised.scale(2)
    advised.run(2)
    assert advised.told == [(26, "dismissed"), (27, "lapsed"), (28, "dismissed")]


def test_a_dismissal_does_not_outlast_new_work(advised):
    advised.dismiss("kept for the launch")
    advised.run(1, works=True)
    advised.run(24)
    assert advised.told == [(26, "dismissed"), (27, "lapsed"), (51, "opened")]


def test_a_dismissal_outlasts_a_risk_that_changes_with_time_alone():
    run = Run(period_ms=DAY_MS)
    run.scale(1)
    run.run(1, works=True)
    run.run(25)
    run.dismiss("kept for the launch")
    run.run(24)
    assert run.told == [(25, "opened"), (26, "dismissed")]


def test_a_restart_over_the_hours_end_has_freed_nothing(advised):
    advised.scale(0)
    advised.run(1)
    advised.scale(2)
    advised.run(1)
    assert [each for each in advised.review.taken if each.item.namespace] == []


def test_a_dismissal_can_be_taken_back(advised):
    advised.dismiss("a mistake")
    advised.run(1)
    advised.dismiss("")
    advised.run(1)
    assert advised.told == [(26, "dismissed"), (28, "opened")]


def test_the_quiet_hours_of_an_office_week():
    run = Run(bars=(Bar("standby", "ScaledObject api is at its minimum of 1"),))
    run.scale(1)
    for _ in range(5):
        run.run(8)
        run.run(10, works=True)
        run.run(6)
    assert "A schedule could stop it" in run.review.leads[0].summary
    run.run(48)
    item = run.fold.advisor.advice(run.fold.cluster).items
    (hours,) = (each.evidence.quiet_hours for each in item if each.kind == "scale_to_zero")
    assert (len(hours), hours[0], hours[-1]) == (5, "Mon 18:00 to Tue 08:00", "Fri 18:00 to Mon 08:00")


def test_the_state_is_bounded_by_the_period():
    run, sizes = Run(period_ms=DAY_MS), []
    run.scale(1)
    for _ in range(6):
        for _ in range(12):
            run.scale(2)
            run.run(1)
            run.scale(1)
            run.run(1)
        sizes.append(len(msgspec.msgpack.encode(run.fold.advisor)))
    assert sizes[-1] <= sizes[2] + 50
