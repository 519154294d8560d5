"""What a recording keeps of the objects that carry other people's settings."""

import gzip
import json
from contextlib import closing

from connectors.kubernetes.kueue.reasons import wait_of
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.recording.recorder import Recorder
from tests.support.objects import kube

SECRET = "hunter2"


def test_chart_values_and_a_serve_config_lose_their_secrets_and_keep_what_is_read(tmp_path):
    chart = {"values": {"password": SECRET}, "driftDetection": {"mode": "enabled"}}
    serve = f"runtime_env: {{env_vars: {{TOKEN: {SECRET}}}}}\nautoscaling_config: {{min_replicas: 2}}"
    documents = [
        kube("helm.toolkit.fluxcd.io/v2", "HelmRelease", "lab/a", spec=chart),
        kube("ray.io/v1", "RayService", "lab/b", spec={"serveConfigV2": serve}),
    ]
    with closing(Recorder(tmp_path)) as recorder:
        for document in documents:
            recorder.observation(Observation(parse_object(document), 1), document)
            recorder.observation(Observation(parse_object(document), 2, True, 1), None)  # it went unseen
    text = gzip.decompress((tmp_path / "cluster.jsonl.gz").read_bytes()).decode()
    assert SECRET not in text
    fields = [parse_object(json.loads(line)["object"]).fields for line in text.splitlines()]
    assert [each["spec.driftDetection.mode"] for each in fields[:2]] == ["enabled"] * 2
    assert [each["spec.serveConfigV2"] for each in fields[2:]] == ["min_replicas: 2"] * 2


def recorded(folder, document):
    with closing(Recorder(folder)) as recorder:
        recorder.observation(Observation(parse_object(document), 1), document)
    text = gzip.decompress((folder / "cluster.jsonl.gz").read_bytes()).decode()
    assert SECRET not in text
    return parse_object(json.loads(text)["object"])


def test_a_pod_that_sees_other_cards_still_does(tmp_path):
    env = [{"name": "TOKEN", "value": SECRET}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    pod = kube("v1", "Pod", "lab/a", spec={"containers": [{"name": "main", "env": env}]})
    assert recorded(tmp_path, pod).spec.sees_other_cards()


def test_a_preempted_workload_still_waits_for_kueues_next_try(tmp_path):
    said = {"message": "Preempted to accommodate a workload"}
    conditions = [
        said | {"type": "QuotaReserved", "status": "False", "reason": "Pending"},
        said | {"type": "Evicted", "status": "True", "reason": "Preempted"},
    ]
    workload = kube("kueue.x-k8s.io/v1beta2", "Workload", "lab/a", status={"conditions": conditions})
    assert wait_of(recorded(tmp_path, workload)).waits_for == "decision"
