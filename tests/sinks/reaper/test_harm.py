"""Stops that would do harm, or nothing. Where Kubernetes' own controllers do the harm, it is shown too."""

from types import SimpleNamespace

import pytest

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, format_time
from tests.sinks.reaper.bench import template, wait_for
from tests.support.traps import API, CASES, NOT_SAFE

_REFUSALS = {"exempt": "standby"} | dict.fromkeys(("empty_dir", "do_not_disrupt", "gitops"), "no_consent")


@pytest.mark.parametrize(("make", "reason"), CASES.values(), ids=CASES)
async def test_the_reaper_refuses_just_what_the_fold_withholds(bench, make, reason):
    def served(name, owner, labels, spec):
        pods = template(name, **spec)
        pods["metadata"]["labels"] |= labels
        bench.scaled(name, owner=owner, spec={"template": pods})

    lab = SimpleNamespace(namespace=bench.namespace, create=bench.create, pod=bench.pod, served=served)
    await bench.plan(make(lab))
    answer = f"refused: {_REFUSALS.get(reason, reason)}" if reason else "applied: stopped"
    assert await bench.turn() == [answer]


async def test_scaling_below_an_autoscalers_minimum_would_switch_it_off(bench):
    web = bench.scaled(replicas=3)
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
    spec = {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 4}
    scaler = bench.create("autoscaling/v2", "HorizontalPodAutoscaler", "web", spec=spec)
    await bench.plan(web)
    assert await bench.turn() == ["refused: standby"]
    assert "keeps a minimum of 2" in bench.last["summary"]
    assert len(bench.pods()) == 3

    bench.plane.patch(web, {"spec": {"replicas": 0}})
    wait_for(lambda: "ScalingDisabled" in str(bench.plane.get(scaler)["status"]), "the autoscaler to give up")


@pytest.mark.parametrize("policy", ["Forbid", "Allow", "Replace"])
async def test_a_suspended_job_must_not_block_its_cron_jobs_later_runs(bench, policy):
    run = {"spec": {"template": template("job", restartPolicy="Never")}}
    spec = {"schedule": "0 0 29 2 *", "concurrencyPolicy": policy, "jobTemplate": run}
    cron = bench.create("batch/v1", "CronJob", "hourly", spec=spec)

    def miss_a_run(minute):
        """Which the controller makes up for at once."""
        long_ago = {"status": {"lastScheduleTime": format_time(bench.clock() - DAY_MS)}}
        bench.plane.patch(cron, {"spec": {"suspend": True, "schedule": f"{minute} * * * *"}})
        bench.plane.patch(cron, long_ago, "status")
        bench.plane.patch(cron, {"spec": {"suspend": False}})

    def listed(path):
        return bench.plane.request("GET", path.format(f"namespaces/{bench.namespace}"))["items"]

    miss_a_run(1)
    bench.running(1)
    wait_for(lambda: bench.plane.get(cron)["status"].get("active"), "the run to be noted")
    job = listed("/apis/batch/v1/{}/jobs")[0] | {"apiVersion": "batch/v1", "kind": "Job"}
    await bench.plan(job)
    if policy == "Forbid":
        assert await bench.turn() == ["refused: unsafe"]
        bench.plane.patch(job, {"spec": {"suspend": True}})
        miss_a_run(2)
        wait_for(lambda: "JobAlreadyActive" in str(listed("/api/v1/{}/events")), "the next run to be skipped")
    else:
        assert await bench.turn() == ["applied: stopped"]
        miss_a_run(2)
        assert bench.running(1)[0]["metadata"]["ownerReferences"][0]["uid"] != job["metadata"]["uid"]


def with_claim(bench, name, policy, **metadata):
    """A StatefulSet with a volume claim, and that claim."""
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    spec = {
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        "persistentVolumeClaimRetentionPolicy": policy,
    }
    made = bench.scaled(name, kind="StatefulSet", spec=spec, pod={"nodeName": "gpu-1"}, **metadata)
    metadata = {"name": f"data-{name}-0", "namespace": bench.namespace}
    return made, {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}


def is_deleted(bench, obj):
    return "deletionTimestamp" in bench.plane.get(obj)["metadata"]


@pytest.mark.parametrize("when", ["whenScaled", "whenDeleted"])
async def test_a_stateful_set_keeps_its_claims(bench, when):
    db, claim = with_claim(bench, "db", {when: "Delete"})
    await bench.plan(db)
    assert await bench.turn() == ["refused: unsafe" if when == "whenScaled" else "applied: stopped"]
    assert not is_deleted(bench, claim)


async def test_scaling_a_leader_worker_set_would_delete_its_workers_claims(bench):
    top = bench.create(API["LeaderWorkerSet"], "LeaderWorkerSet", "llm", spec={"replicas": 1})
    leaders = bench.scaled("llm", kind="StatefulSet", owner=top)
    leader = bench.pods()[0] | {"apiVersion": "v1", "kind": "Pod"}
    _, claim = with_claim(bench, "llm-0", {"whenDeleted": "Delete"}, owner=leader)
    wait_for(lambda: bench.plane.get(claim)["metadata"].get("ownerReferences"), "the claim to be adopted")
    await bench.plan(top)
    assert await bench.turn() == ["refused: unsafe"]
    assert not is_deleted(bench, claim)

    bench.plane.patch(leaders, {"spec": {"replicas": 0}})  # all that its controller does with a 0
    wait_for(lambda: is_deleted(bench, claim), "the garbage collector")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("Deployment", {"paused": True}),
        ("StatefulSet", {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}}),
        ("StatefulSet", {"updateStrategy": {"rollingUpdate": {"partition": 1}}}),
    ],
)
async def test_what_a_new_template_would_not_move_can_still_be_stopped(bench, kind, change):
    web = bench.scaled(kind=kind)
    bench.plane.patch(web, {"spec": change})
    await bench.plan(web, action="share")
    assert await bench.turn() == ["refused: not_shareable"]
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
    assert bench.pods() == []


async def test_an_exemption_ends_though_the_replica_set_keeps_its_copy(bench):
    marks = {"fallow/exempt": "a demo", "fallow/snooze-until": format_time(bench.clock() + DAY_MS)}
    web = bench.scaled(annotations=marks)
    await bench.plan(web)
    assert await bench.turn() == ["refused: snoozed"]
    bench.annotate(web, dict.fromkeys(marks))
    assert await bench.turn(1) == ["refused: lapsed"]
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
    (below,) = bench.plane.request("GET", f"/apis/apps/v1/namespaces/{bench.namespace}/replicasets")["items"]
    assert marks.items() <= below["metadata"]["annotations"].items()


async def test_a_pod_that_is_not_safe_to_evict_needs_the_consent(bench):
    await bench.plan(pod := bench.pod(annotations=NOT_SAFE))
    assert await bench.turn() == ["refused: no_consent"]
    await bench.plan(pod, consents=("evict_bare_pods", "override_do_not_disrupt"))
    assert await bench.turn() == ["applied: evicted"]


async def test_a_notebook_that_was_just_in_use_is_waited_for(bench):
    def used(ago_ms):
        return {"notebooks.kubeflow.org/last-activity": format_time(bench.clock() - ago_ms)}

    notebook = bench.create(API["Notebook"], "Notebook", "nb", annotations=used(3 * MINUTE_MS))
    bench.scaled("nb", kind="StatefulSet", owner=notebook)
    await bench.plan(notebook)
    assert await bench.turn() == ["refused: in_use"]
    bench.annotate(notebook, used(HOUR_MS))
    assert await bench.turn(1) == ["applied: stopped"]
