"""The short run of the fault suite, and proof that its check notices each way of going wrong."""

import asyncio
import copy
import json
import math
from contextlib import closing
from functools import partial, update_wrapper

import pytest

from sinks.ledger import tables
from sinks.ledger.store import Ledger
from tests.faults import accelerated, faults
from tests.faults.check import output_of
from tests.faults.suite import report, run_suite

# A test that is killed must not leave a mount behind.
no_broker = update_wrapper(partial(accelerated.no_broker, may_mount=False), accelerated.no_broker)

PLANS = {
    accelerated.scram_and_postgresql: {
        faults.kill_worker: 1,
        faults.kill_ledger: 1,
        faults.freeze_worker: 1,
        faults.join_and_leave: 1,
        faults.stop_postgresql: 1,
        faults.restart_broker: 1,
    },
    no_broker: {faults.kill_single_process: 3, faults.fill_single_process_disk: 1},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    tracks = [[plan] for plan in PLANS.items()]
    suite = run_suite(tracks, tmp_path_factory.mktemp("faults"), seed=0, limit_seconds=math.inf)
    return {run.name: run for run in asyncio.run(suite)}


@pytest.fixture
def evidence(runs):
    """Of a run that went well, to be spoilt."""
    (sound,) = runs["no_broker-1"].evidence
    spoilt = copy.copy(sound)
    spoilt.found = copy.copy(sound.found)
    spoilt.found.messages = copy.deepcopy(sound.found.messages)
    return spoilt


@pytest.mark.parametrize("scenario", PLANS)
def test_nothing_is_lost_or_doubled(runs, scenario):
    run = runs[f"{scenario.__name__}-1"]
    assert not run.failures, report([run])
    assert run.injected.total() >= sum(PLANS[scenario].values())
    (evidence,) = run.evidence
    assert all(evidence.found.messages[topic, 0] for topic in (*evidence.topics.events, evidence.topics.jobs))
    assert run.compared["ledger entries"] > 500


def changed(value, **fields):
    return json.dumps(json.loads(value) | fields).encode()


@pytest.mark.parametrize(
    ("spoil", "difference"),
    [
        (lambda sent: sent.pop(), "is None, and in the replay"),
        (lambda sent: sent.pop(3), "event 3 is"),
        (lambda sent: sent.insert(3, sent.pop(4)), "event 3 is"),
        (lambda sent: sent.append(changed(sent[3], id="another")), "and in the replay None"),
        (lambda sent: sent.insert(3, changed(sent.pop(3), subject="another")), "event 3 is"),
        (lambda sent: sent.append(changed(sent[3], subject="another")), "is not like the first"),
    ],
    ids=[
        "the last lost",
        "one lost",
        "out of order",
        "doubled under a new id",
        "changed",
        "a changed repeat",
    ],
)
def test_the_check_notices_wrong_events(evidence, spoil, difference):
    spoil(evidence.found.messages[evidence.topics.idle_events, 0])
    (found,) = evidence.differences()
    assert difference in found


def test_the_check_allows_a_faithful_repeat(evidence):
    sent = evidence.found.messages[evidence.topics.idle_events, 0]
    sent += sent[3:7]
    assert (evidence.differences(), evidence.sizes()["repeats"]) == ([], 4)


@pytest.mark.parametrize(
    ("damage", "differences"),
    [
        (
            tables.entries.update().values(gpu_microseconds=tables.entries.c.gpu_microseconds + 1),
            ["does not verify", "entries has", "too few", "too many"],
        ),
        # Everything still adds up, so only the replay can tell.
        (tables.tenants.update().values(pod="another"), ["entries has"]),
        (tables.hours.delete(), ["hours has 24 too few"]),
    ],
    ids=["a microsecond more", "another pod charged", "hours lost"],
)
def test_the_check_notices_a_wrong_ledger(runs, evidence, tmp_path, damage, differences):
    with (
        closing(Ledger(runs["no_broker-1"].folder / "disk" / "ledger.db")) as sound,
        sound.engine.connect() as db,
    ):
        db.exec_driver_sql("VACUUM INTO ?", (str(tmp_path / "ledger.db"),))
    with closing(Ledger(tmp_path / "ledger.db")) as ledger:
        with ledger.writing() as connection:
            connection.execute(damage)
        evidence.found = output_of(evidence.found.messages, ledger)
    found = "\n".join(evidence.differences())
    assert all(words in found for words in differences), found
