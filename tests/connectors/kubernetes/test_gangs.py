"""Gangs, watched on a real API server under the manual's role, recorded, and replayed."""

import json

import pytest

from connectors.recording.recorder import Recorder
from streams.folds.fleet.fold import FleetFold
from tests.connectors.kubernetes.test_live import documented_rules
from tests.connectors.kubernetes.test_objects_topic import fold, watching
from tests.support.command import eventually, fallow
from tests.support.gangs import hypernode, kai_group, kai_queue, members, volcano_group, volcano_queue
from tests.support.objects import kube, node

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
NO_TOPOLOGY = [("PodSchedulingErrors", "Requested topology x does not exist")]


@pytest.fixture
def gangs(cluster):
    """The definitions go again, since other tests count on a cluster with no gang scheduler."""
    volcano = volcano_group("lab/volcano", 2, networkTopology={"highestTierAllowed": 1})
    kai, held = kai_group("lab/kai", 1, priorityClassName="urgent"), kai_group("lab/held", 1, NO_TOPOLOGY)
    custom = [volcano, kai, held, volcano_queue(), kai_queue(limit=4)]
    custom += [hypernode(f"leaf-{name}", 1, name) for name in ("n1", "n2")]
    kinds = {(*each["apiVersion"].split("/"), each["kind"]) for each in custom}
    for kind in kinds:
        cluster.define_crd(*kind)
    yield [*custom, *members(volcano, 2, 4), *members(kai, 1, 8), *members(held, 1, 8)]
    names = {f"{kind.lower()}s.{group}" for group, _, kind in kinds}
    for name in names:
        cluster.request("DELETE", f"{DEFINITIONS}/{name}")
    eventually(
        lambda: names.isdisjoint(d["metadata"]["name"] for d in cluster.request("GET", DEFINITIONS)["items"]),
        "the definitions to go",
    )


async def test_a_recording_tells_of_gangs_what_the_live_cluster_did(cluster, gangs, tmp_path):
    cluster.grant("fallow", documented_rules())
    urgent = kube("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=700)
    for each in kube("v1", "Namespace", "lab"), urgent, node("n1", 4), node("n2", 4), *gangs:
        cluster.create(each)
    (recording := tmp_path / "recording").mkdir()
    recorder = Recorder(recording)
    async with watching(tmp_path, cluster, recorder) as output:
        await output.catch_up()
    recorder.close()
    expected = {
        "volcano": ("topology.volcano.sh/tier-1", False, 0),
        "kai": ("kubernetes.io/hostname", True, 700),
    }
    live = {name: each.data for name, each in fold(FleetFold(), list(output.records)).items()}
    assert {name: (job.level, job.quota_blocked, job.priority) for name, job in live.items()} == expected

    assert fallow("replay", recording, "--out", tmp_path / "out", cwd=tmp_path).returncode == 0
    lines = (tmp_path / "out" / "events.jsonl").read_text().splitlines()
    jobs = [each["data"] for each in map(json.loads, lines) if ".stranded." in each["type"]]
    assert {job["name"]: (job["level"], job["quota_blocked"], job["priority"]) for job in jobs} == expected
