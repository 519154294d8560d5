"""Replays recordings of real Kueue: those of its two plays, and those of FALLOW_TEST_DATA."""

import gzip
import json
from collections import Counter

from tests.controllers.admission import judge
from tests.controllers.kueue_scenes import OUTCOMES, outcomes
from tests.controllers.recorded import RECORDINGS, told_of


async def test_every_scene_ends_as_it_did_live():
    told = await told_of(RECORDINGS / "kueue-racks")
    assert outcomes(told["action"]) == OUTCOMES
    last = {each["namespace"]: each for each in told["stranded"] if "train" in each["name"]}
    assert "could take the room first" in last["rival"]["summary"]
    assert "could take" not in last["two-victims"]["summary"]
    assert last["no-host-level"]["unmodelled"] and last["over-quota"]["quota_blocked"]
    assert not {"hold", "strict"} & last.keys()


def verdicts(folder):
    files = sorted(folder.glob("*.json.gz"))
    cases = (
        case for file in files for case in judge(json.loads(gzip.decompress(file.read_bytes()))["items"])
    )
    return Counter(case.verdict for case in cases)


def test_random_workloads_fit_where_kueue_admitted_them():
    found = verdicts(RECORDINGS / "kueue-admission")
    assert found["both admit"] > 30 and found["both refuse"] > 30
    assert [verdict for verdict in found if verdict.startswith("wrong")] == []


def test_workloads_of_two_pod_sets_match_kueue_or_are_flagged(test_data):
    found = verdicts(test_data / "controllers" / "kueue-two-pod-sets")
    assert found == {"both admit": 2, "both refuse": 2, "flagged: only Fallow admits": 1}
