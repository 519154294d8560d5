"""Each kind of owner, down and back. The custom kinds are minimal CRDs that no controller serves."""

import pytest

from schemas.records.control import Restore
from schemas.settings.owner_kinds import BUILT_IN
from sinks.reaper import by_hand
from tests.sinks.reaper.bench import POOL, RBAC, owner_of, pod_spec, template, wait_for
from tests.support.objects import kube

API = {kind.kind: kind.api_version for kind in BUILT_IN}
KEDA, KUEUE = "keda.sh/v1alpha1", "kueue.x-k8s.io/v1beta1"


async def press_restore(bench, obj, **more):
    bench.ahead_ms += 10_000
    fields = {"id": f"press-{bench.clock()}", "sent_ms": bench.clock(), "by": "U123"} | more
    await bench.control(Restore(**fields, namespace=bench.namespace, owner=owner_of(obj)))
    return await bench.turn()


def annotations(bench, obj):
    found = bench.plane.get(obj)["metadata"].get("annotations", {})
    return {key: value for key, value in found.items() if not key.startswith("fallow/")}


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "ReplicaSet"])
async def test_scaled_kinds(bench, kind):
    obj = bench.scaled(replicas=2, kind=kind)
    await bench.plan(obj)
    assert await bench.turn() == ["applied: stopped"]
    assert bench.last["summary"] == f"Fallow scaled {kind} web to 0 in {bench.namespace}."
    bench.running(0)

    assert await press_restore(bench, obj) == ["restored: requested"]
    assert (bench.last["by"], len(bench.running(2))) == ("U123", 2)
    assert bench.kube_events() == [("GpuIdle", kind), ("Reclaimed", kind), ("Restored", kind)]
    assert await bench.turn(2) == []


async def test_a_job_also_under_a_cron_job(bench):
    spec = {"template": template("job", restartPolicy="Never")}
    cron = bench.create(
        "batch/v1", "CronJob", "nightly", spec={"schedule": "@daily", "jobTemplate": {"spec": spec}}
    )
    job = bench.create("batch/v1", "Job", "train", spec=spec, owner=cron)
    bench.running(1)
    await bench.plan(job)
    assert await bench.turn() == ["applied: stopped"]
    bench.running(0)
    assert await press_restore(bench, job) == ["restored: requested"]
    bench.running(1)
    assert not bench.plane.get(job)["status"].get("failed")


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("LeaderWorkerSet", {"replicas": 3}, {"replicas": 0}),
        ("JobSet", {"suspend": False}, {"suspend": True}),
        (
            "PyTorchJob",
            {"runPolicy": {"backoffLimit": 1}},
            {"runPolicy": {"backoffLimit": 1, "suspend": True}},
        ),
        ("TrainJob", {}, {"suspend": True}),
        ("MPIJob", {"runPolicy": {}}, {"runPolicy": {"suspend": True}}),
        ("RayCluster", {"suspend": False}, {"suspend": True}),
        ("RayService", {}, {"suspend": True}),
        ("RayJob", {"shutdownAfterJobFinishes": True}, {"shutdownAfterJobFinishes": True, "suspend": True}),
    ],
)
async def test_custom_kinds_with_a_field(bench, kind, before, after):
    obj = bench.create(API[kind], kind, "it", spec=before)
    between = (
        bench.create(API["RayCluster"], "RayCluster", "its", owner=obj)
        if kind in ("RayJob", "RayService")
        else obj
    )
    bench.pod(owner=between)
    await bench.plan(obj)
    assert await bench.turn() == ["applied: stopped"]
    assert bench.plane.get(obj)["spec"] == after
    assert await press_restore(bench, obj) == ["restored: requested"]
    assert bench.plane.get(obj)["spec"] == before


async def test_kuberay_resumes_a_cluster_only_when_told_false(bench):
    cluster = bench.create(API["RayCluster"], "RayCluster", "ray", spec={})
    bench.pod(owner=cluster)
    await bench.plan(cluster)
    assert await bench.turn() == ["applied: stopped"]
    assert await press_restore(bench, cluster) == ["restored: requested"]
    assert bench.plane.get(cluster)["spec"] == {"suspend": False}


async def test_a_leader_worker_set_is_found_above_its_leader_pod(bench):
    top = bench.create(API["LeaderWorkerSet"], "LeaderWorkerSet", "llm", spec={"replicas": 1})
    bench.scaled("llm", kind="StatefulSet", owner=top)
    leader = bench.pods()[0] | {"apiVersion": "v1", "kind": "Pod"}
    bench.scaled("llm-0", kind="StatefulSet", owner=leader)
    await bench.plan(top, [leader])
    assert await bench.turn() == ["refused: other_pods"]
    await bench.plan(top)
    assert await bench.turn() == ["applied: stopped"]


async def test_a_notebook_is_stopped_above_its_stateful_set(bench):
    stale = {"notebooks.kubeflow.org/last-activity": "2026-01-01T00:00:00Z"}
    notebook = bench.create(API["Notebook"], "Notebook", "nb", annotations=stale)
    below = bench.scaled("nb", kind="StatefulSet", owner=notebook)
    await bench.plan(notebook)
    assert await bench.turn() == ["applied: stopped"]
    assert annotations(bench, notebook)["kubeflow-resource-stopped"].endswith("Z")
    assert "fallow/reclaimed" not in str(bench.plane.get(below))
    assert await press_restore(bench, notebook) == ["restored: requested"]
    assert annotations(bench, notebook) == {}


async def test_an_inference_service_is_stopped_above_its_deployment(bench):
    service = bench.create(API["InferenceService"], "InferenceService", "llm")
    bench.scaled("llm-predictor", owner=service)
    await bench.plan(service)
    assert await bench.turn() == ["applied: stopped"]
    assert annotations(bench, service) == {"serving.kserve.io/stop": "true"}
    assert await press_restore(bench, service) == ["restored: requested"]
    assert annotations(bench, service) == {}


async def test_a_kind_from_the_config(bench):
    api = "kubeflow.org/v1beta1"
    workspace = bench.create(api, "Workspace", "mine", spec={})
    bench.pod(owner=workspace)
    await bench.plan(workspace)
    assert await bench.turn() == ["refused: unknown_owner"]
    assert "Add it to owner_kinds" in bench.last["summary"]
    assert not bench.last["will_retry"]

    rules = [{"apiGroups": ["kubeflow.org"], "resources": ["workspaces"], "verbs": ["list", "patch"]}]
    bench.plane.create(kube(RBAC, "ClusterRole", "workspaces", rules=rules))
    bench.allow("workspaces", "kubeflow.org", "workspaces", "patch")
    kind = {"kind": "Workspace", "api_version": api, "plural": "workspaces", "suspend_field": "spec.paused"}
    bench.configure(owner_kinds=[kind])
    await bench.plan(workspace)
    assert await bench.turn() == ["applied: stopped"]
    assert bench.plane.get(workspace)["spec"] == {"paused": True}


async def test_another_groups_job_is_not_taken_for_a_job(bench):
    volcano = {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": "v", "uid": "1"},
    }
    bench.pod(owner=volcano)
    await bench.plan(volcano)
    assert await bench.turn() == ["refused: unknown_owner"]


async def test_under_keda_the_scaled_object_is_paused(bench):
    web = bench.scaled()
    scaler = bench.create(KEDA, "ScaledObject", "by-queue", spec={"scaleTargetRef": {"name": "web"}})
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
    assert annotations(bench, scaler) == {"autoscaling.keda.sh/paused-replicas": "0"}
    assert bench.last["patched"] == {"kind": "ScaledObject", "name": "by-queue"}
    assert "fallow/reclaimed" not in str(bench.plane.get(web))
    assert await press_restore(bench, web) == ["restored: requested"]
    assert annotations(bench, scaler) == {}

    bench.annotate(scaler, {"autoscaling.keda.sh/paused-replicas": "1"})
    await bench.plan(web)
    assert await bench.turn() == ["refused: already_stopped"]
    bench.plane.patch(scaler, {"spec": {"minReplicaCount": 1}})
    assert await bench.turn(1) == ["refused: standby"]


async def test_under_kueue_the_workload_is_deactivated(bench):
    spec = {"template": template("job", restartPolicy="Never")}
    job = bench.create("batch/v1", "Job", "train", spec=spec, labels={"kueue.x-k8s.io/queue-name": "main"})
    bench.running(1)
    await bench.plan(job)
    assert await bench.turn() == ["refused: ambiguous"]

    outgrown = {"conditions": [{"type": "Finished", "status": "True"}]}
    bench.create(KUEUE, "Workload", "job-train-0", status=outgrown, owner=job)
    workload = bench.create(KUEUE, "Workload", "job-train-1", spec={"active": True}, owner=job)
    assert await bench.turn(1) == ["applied: stopped"]
    assert bench.plane.get(workload)["spec"] == {"active": False}
    assert bench.last["patched"] == {"kind": "Workload", "name": "job-train-1"}
    assert "fallow/reclaimed" not in str(bench.plane.get(job))
    assert await press_restore(bench, job) == ["restored: requested"]
    assert bench.plane.get(workload)["spec"] == {"active": True}


async def test_share_moves_a_deployment_to_the_pool_and_back(bench):
    own = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    web = bench.scaled(pod={"tolerations": own})
    await bench.plan(web, action="share")
    assert await bench.turn() == ["applied: shared"]
    (moved,) = bench.running(1, node="shared-1")
    assert moved["spec"]["nodeSelector"] == POOL["node_selector"]

    assert await press_restore(bench, web) == ["restored: requested"]
    bench.running(1, node="gpu-1")
    assert bench.plane.get(web)["spec"]["template"] == web["spec"]["template"]


async def test_each_restore_undoes_one_action_and_is_never_repeated(bench):
    spec = {"template": {"spec": pod_spec(nodeSelector={"gpu-tier": "whole"})}}
    notebook = bench.create(API["Notebook"], "Notebook", "nb", spec=spec)
    bench.pod(owner=notebook)
    await bench.plan(notebook, action="share")
    assert await bench.turn() == ["applied: shared"]
    await bench.plan(notebook)
    assert await bench.turn(1) == ["applied: stopped"]

    assert await press_restore(bench, notebook) == ["restored: requested"]
    assert bench.last["action"] == "reclaim"
    bench.restart()
    assert await bench.turn(1) == []
    assert bench.plane.get(notebook)["spec"]["template"]["spec"]["nodeSelector"] == POOL["node_selector"]

    bench.settings.kubernetes.kubeconfig = str(bench.plane.kubeconfig)
    assert "Fallow had moved" in await by_hand.restore(bench.settings, f"{bench.namespace}/nb")
    assert bench.plane.get(notebook)["spec"] == spec
    assert await bench.turn(1) == ["restored: requested"]


async def test_a_bare_pod_cannot_be_restored(bench):
    pod = bench.pod()
    await bench.plan(pod)
    assert await bench.turn() == ["applied: evicted"]
    wait_for(lambda: not bench.pods(), "the pod to go")
    assert await press_restore(bench, pod) == ["refused: not_restored"]
    assert bench.kube_events() == [("Evicting", "Pod"), ("GpuIdle", "Pod")]


async def test_who_scales_it_up_again_is_not_fought(bench):
    web = bench.scaled()
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
    bench.running(0)
    bench.plane.patch(web, {"spec": {"replicas": 1}})
    bench.running(1)
    assert await bench.turn(1) == ["reverted: undone"]
    assert await press_restore(bench, web) == []

    bench.restart()
    await bench.plan(web)
    assert await bench.turn(23 * 60) == ["refused: backing_off"]
    assert await bench.turn(60) == ["refused: lapsed"]
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
