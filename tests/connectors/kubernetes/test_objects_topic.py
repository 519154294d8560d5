"""The objects topic, from a real API server, under the documented role."""

import json

from common.times import MINUTE_MS, floor_to
from connectors.recording.recorder import Recorder
from fallow.roles import Role
from fallow.sources import run_sources
from schemas.events.stranded import StrandedEvent
from schemas.records.objects import Notice, ObjectRecord, Swept
from schemas.settings.config import KubernetesSettings, Settings
from streams.folds.fleet.fold import FleetFold
from tests.connectors.dcgm.reading import running
from tests.connectors.kubernetes.test_live import documented_rules
from tests.support.command import fallow
from tests.support.objects import GPU, kube, node
from tests.support.queues import RACK, V1BETA1, condition, pod_set, queues, waiting_pod, workload


def watching(folder, cluster, recorder=None):
    settings = Settings(kubernetes=KubernetesSettings(kubeconfig=str(cluster.kubeconfig_for("fallow"))))
    topics = settings.topics()
    return running(
        folder,
        topics,
        topics.objects,
        ObjectRecord,
        lambda bus: run_sources(settings, bus, [Role.KUBERNETES], [], recorder),
    )


def fold(folding, records):
    """As one minute, so that the test need not wait for the clock."""
    outputs = folding.step(floor_to(records[-1].time_ms, MINUTE_MS), records)
    return {each.data.name: each for each in outputs if isinstance(each, StrandedEvent)}


async def test_an_older_kueue_a_restart_and_a_recording(cluster, tmp_path):
    # The definitions are all namespaced, which Fallow overlooks for the kinds that are not.
    for kind in ("Workload", "LocalQueue", "ClusterQueue", "ResourceFlavor"):
        cluster.define_crd("kueue.x-k8s.io", "v1beta1", kind)
    cluster.grant("fallow", documented_rules())
    cluster.create(kube("v1", "Namespace", "lab"))
    for name in ("n1", "n2"):
        cluster.create(node(name, 4, labels={RACK: name}))
    for each in queues(api=V1BETA1)[1:]:
        cluster.create(each)
    said = condition(
        "QuotaReserved", status="False", message="insufficient unused quota for cpu in flavor gpu"
    )
    cluster.create(
        workload("lab/gang", pod_set(8, required=RACK), api=V1BETA1, status={"conditions": [said]})
    )
    wide = cluster.create(waiting_pod("lab/wide", {GPU: 8}))
    for source in ("karpenter", "kubelet"):
        about = {"kind": "Node", "name": "n1"}
        more = {"reason": "DisruptionBlocked", "message": source, "source": {"component": source}}
        cluster.create(kube("v1", "Event", f"default/{source}", involvedObject=about, **more))

    (recording := tmp_path / "recording").mkdir()
    folding, recorder = FleetFold(), Recorder(recording)
    async with watching(tmp_path, cluster, recorder) as output:
        await output.catch_up()
    recorder.close()
    events = fold(folding, first := list(output.records))
    assert {name: (each.data.level, each.data.quota_blocked) for name, each in events.items()} == {
        "gang": (RACK, True),
        "wide": ("kubernetes.io/hostname", None),
    }
    assert [each.message for each in first if isinstance(each, Notice)] == ["karpenter"]

    cluster.delete(wide)
    async with watching(tmp_path, cluster) as output:
        await output.until(lambda: sum(isinstance(each, Swept) for each in output.records) == 4)
    events = fold(folding, output.records[len(first) :])
    assert {name: each.data.reason for name, each in events.items()} == {"wide": "gone"}

    assert fallow("replay", recording, "--out", tmp_path / "out", cwd=tmp_path).returncode == 0
    replayed = [
        json.loads(line)["data"] for line in (tmp_path / "out" / "events.jsonl").read_text().splitlines()
    ]
    assert {job["name"]: job["quota_blocked"] for job in replayed if "name" in job} == {
        "gang": True,
        "wide": None,
    }
