"""Stages and nodes sleep while nothing can change, and that shows in no output."""

import io
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from common.times import MINUTE_MS
from fallow.offline.replay import ReplayLedger
from schemas.events.ledger import LedgerStatement
from schemas.records.fleet import Repeat
from schemas.records.lifecycle import Pod, Rules
from schemas.records.objects import NodeBudget, NodeInfo, NodePool, Removed
from sinks.ledger.totals import Totals
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.fleet.fold import FleetFold
from streams.folds.node import fold as node
from streams.folds.node.state import NodeState
from streams.runtime.stage import AbridgedFleetStage, Stage
from tests.streams.folds.delivery import deliver
from tests.streams.folds.histories import START_MS, histories
from tests.support.scene import at

some = settings(max_examples=30, suppress_health_check=list(HealthCheck))
_TIMES = ("time_ms", "noticed_ms", "bound_ms", "created_ms", "until_ms")


def slowed(record, factor):
    times = {name: getattr(record, name) for name in _TIMES if getattr(record, name, None)}
    record = replace(record, **{name: START_MS + (ms - START_MS) * factor for name, ms in times.items()})
    if isinstance(record, Pod) and record.standby:
        record.standby = slowed(record.standby, factor)
    return record


@st.composite
def long_histories(draw):
    """Hours long, with samples only at the start, if at all. Some changes fall exactly on an hour."""
    changes, scrapes, objects = draw(histories())
    factor, every = draw(st.sampled_from([10, 23])), draw(st.sampled_from([0, 0, 0, 25, 60]))
    changes = [
        replace(each, provisional_minutes=every) if isinstance(each, Rules) else each for each in changes
    ]
    if draw(st.booleans()):
        budgets = (NodeBudget("0", schedule="0 16 * * *", duration_ms=45 * MINUTE_MS),)
        pool = {"uid": "p", "name": "gpu", "policy": "WhenEmpty", "consolidate_after_ms": 9 * MINUTE_MS}
        objects.append(NodePool(time_ms=START_MS, sequence=1000, budgets=budgets, **pool))
    host = draw(st.sampled_from([each for each in objects if isinstance(each, NodeInfo)]))
    if draw(st.booleans()):
        objects.append(
            Removed(time_ms=host.time_ms + 5000, sequence=1001, of="host", uid=host.uid, name=host.name)
        )
    if draw(st.booleans()):  # or else nothing is Karpenter's
        objects = [replace(each, labels={}) if isinstance(each, NodeInfo) else each for each in objects]
    objects = sorted(
        (each for each in objects if each.time_ms <= changes[-1].time_ms), key=lambda r: r.time_ms
    )
    return (
        [slowed(each, factor) for each in changes],
        draw(st.sampled_from([[], scrapes])),
        [slowed(each, factor) for each in objects],
    )


def sleepless(history):
    with (
        patch.object(Stage, "_next_minute_ms", lambda stage: max(stage.folded_until_ms, START_MS)),
        patch.object(NodeState, "due_ms", lambda state, _: state.asleep_since_ms),
    ):
        return deliver(history)


def written(ledger_topic):
    file, totals = io.StringIO(), Totals()
    ledger = ReplayLedger(file, totals)
    for message in ledger_topic:
        if not (isinstance(message, LedgerStatement) and message.data.provisional):
            ledger.take(message)
    ledger.finish()
    by_hour = {
        hour: {state: total for state, total in each.states.items() if total.gpu_seconds}
        for hour, each in totals.hours.items()
    }
    return file.getvalue(), totals.overall, totals.teams(), totals.estimated, by_hour


@some
@given(long_histories(), st.integers(0, 2**32))
def test_sleeping_changes_no_output_even_across_crashes(history, seed):
    wanted = sleepless(history)
    assert deliver(history) == wanted
    assert deliver(history, seed) == wanted


@some
@given(long_histories())
def test_an_abridged_ledger_gives_the_same_csv_and_totals(history):
    assert written(deliver(history, fleet=AbridgedFleetStage)[1]) == written(deliver(history)[1])


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
def test_the_histories_are_rich_enough_to_strand_a_node_whose_hours_repeat():
    def is_rich(history):
        repeating, states = set(), set()
        for each in deliver(history, fleet=AbridgedFleetStage)[1]:
            if isinstance(each, Repeat) and each.draft:
                repeating.add(each.node)
            elif isinstance(each, LedgerStatement) and each.data.node in repeating:
                states |= {entry.state for entry in each.data.entries}
        return "stranded" in states

    rarely = settings(some, max_examples=500, phases=["generate"], derandomize=True)
    assert find(long_histories(), is_rich, settings=rarely)


@pytest.mark.parametrize("noticed", [119.5, 120, 299.5, 300, 310])
def test_a_sleeping_node_wakes_for_an_end_that_it_was_told_of_hours_before(scene, noticed):
    scene.node("n1", end=noticed + 240)
    scene.events[-1]["missedSince"] = at(5)
    scene.pod("ml/a", "n1", end=noticed)
    scene.events[-1]["missedSince"] = at(5)
    assert scene.replay(end=800).minutes() == {"unmeasured": noticed, "free": 240}


def test_a_quiet_month_takes_a_step_an_hour_in_the_cluster_folds_and_a_few_in_the_node_fold(scene):
    def counted(fold):
        return patch.object(fold, "step", autospec=True, side_effect=fold.step)

    scene.node("n1", 2)
    scene.pod("ml/a", "n1", end=20 * 1440 + 30)
    with counted(node.NodeFold) as nodes, counted(FleetFold) as fleet, counted(ConsolidationFold) as last:
        result = scene.replay(end=30 * 1440)
    assert result.minutes() == {"unmeasured": 20 * 1440 + 30, "free": 40 * 1440 - 30}
    assert len({row["id"] for row in result.rows}) == len(result.rows) == 720 + 481
    assert max(nodes.call_count, last.call_count - 720, fleet.call_count - 720) < 10
    hours = result.summary.totals.hours
    assert (len(hours), {each.total.gpu_hours for each in hours.values()}) == (720, {2})
