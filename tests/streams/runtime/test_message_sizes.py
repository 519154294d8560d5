"""No message may near a broker's default limit of 1 MB, however large the cluster.

Records travel in batches and checkpoints in pieces, which have tests of their own. These are the events
that can grow with the cluster, for one job on 2,000 nodes.
"""

import msgspec
import pytest

from benchmarks.fleet import CARDS, START_MS, settings_of
from common.ids import derive_id
from common.times import DAY_MS, format_time
from schemas.events.idle import Evidence, GpuEvidence, IdleOpened, OpenFinding
from schemas.records.fleet import FindingRecord, RuleAssigned
from schemas.records.objects import BoundPod, NodeInfo, Workload
from schemas.records.ownership import Owner, Ownership
from schemas.records.scheduling import GPU, Needs, PodSet
from streams.folds.fleet.fold import FleetFold
from streams.folds.fleet.reclaim.workloads import MOST_PODS

NODES = 2000
WHOLE_NODE = Needs({GPU: CARDS, "pods": 1})
SETTINGS = settings_of()


def idle_rank(number):
    node, uid = f"ip-10-0-{number // 250}-{number % 250}.eu-west-1.compute.internal", derive_id(number)
    name, since = f"pretrain-worker-{number}", format_time(START_MS - DAY_MS)
    dated = {"time_ms": START_MS, "sequence": 2 * number + 2}
    yield NodeInfo(
        **dated, uid=node, name=node, labels={}, allocatable={GPU: CARDS + 7, "pods": 110}, cards=15
    )
    dated["sequence"] += 1
    ownership = Ownership(Owner("PyTorchJob", "pretrain"))
    yield BoundPod(
        **dated, uid=uid, namespace="lab", name=name, node=node, needs=WHOLE_NODE, ownership=ownership
    )
    devices = [GpuEvidence(f"GPU-{derive_id(number, card)}", 0, 0, 0, 0) for card in range(CARDS)]
    about = "", "lab", name, uid, node, None, None, "idle", since, False, None, CARDS, "16", "USD", False
    finding = OpenFinding(*about, Evidence(10, 5, devices))
    yield FindingRecord(
        time_ms=START_MS, event=IdleOpened(id=uid, source="", subject=name, time=since, data=finding)
    )
    yield RuleAssigned(time_ms=START_MS, uid=uid, rule=SETTINGS.reclaim_rules()[0])


@pytest.fixture(scope="module")
def events():
    pod_sets = (PodSet("workers", NODES * 7 // 8, WHOLE_NODE),)
    waiting = Workload(
        time_ms=START_MS,
        sequence=1,
        uid="w",
        name="next",
        queue="",
        pod_sets=pod_sets,
        state="pending",
        waits_for="room",
    )
    records = [
        SETTINGS.fleet_rules(START_MS),
        waiting,
        *(each for n in range(NODES) for each in idle_rank(n)),
    ]
    told = FleetFold().step(START_MS, records)
    return {each.type_name(): each for each in told if hasattr(each, "type_name")}


def test_no_event_is_over_half_the_limit(events):
    assert max(len(msgspec.json.encode(each)) for each in events.values()) < 500_000


def test_a_workload_with_more_pods_than_an_event_lists_is_not_acted_on(events):
    action = events["fallow.action.withheld"].data
    assert (action.reason, len(action.pods), action.gpus) == ("too_large", MOST_PODS, NODES * CARDS)
    assert "fallow.action.warned" not in events


def test_a_plan_that_is_cut_short_still_counts_all_its_pods(events):
    stranded = events["fallow.stranded.opened"].data
    assert len(stranded.unblock) == MOST_PODS
    assert f"and {NODES * 7 // 8 - 3:,} more" in stranded.summary
