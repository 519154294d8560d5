"""Steps that come after a time, and all that forbids them."""

import pytest

from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running, story
from tests.support.objects import GPU, container, kube
from tests.support.queues import admitted, pod_set, waiting_pod, workload
from tests.support.scene import at

POOL = {"node_selector": {"gpu-tier": "shared"}}


@pytest.mark.parametrize(
    ("rule", "warned", "planned"),
    [
        ({"reclaim_after": "1h"}, 35, 65),
        ({"reclaim_after": "25m"}, 18, 30),
        ({"reclaim_after": "15m"}, 15, 20),
        ({"reclaim_after": "5m"}, 15, 16),
        ({"reclaim_after": "10m", "window": "2m"}, 10, 15),
        ({"reclaim_after": "1h", "warn_after": "50m"}, 55, 65),
        ({"reclaim_after": "1h", "lead_time": "45m"}, 20, 65),
        ({"reclaim_after": "20m", "lead_time": "30m"}, 15, 45),
        ({"reclaim_after": "20m", "grace": "30m"}, 45, 55),
    ],
)
def test_when_the_warning_and_the_decision_come(scene, rule, warned, planned):
    scene.config["policies"] = [rule | BARE]
    running(scene, "lab/a", start=5)
    result = scene.replay(end=100)
    assert story(result, "due") == [(warned, "warned", at(planned)), (planned, "planned", at(planned))]
    assert len({each["spell"] for each in result.told("action.")}) == 1


def test_work_or_a_hole_in_the_samples_starts_the_clock_again(scene):
    scene.config["policies"] = [{"reclaim_after": "30m"} | BARE]
    running(scene, "lab/a", lambda minute: {25: 60}.get(minute, None if 50 <= minute < 53 else 0))
    assert story(scene.replay(end=90), "reason") == [
        (15, "warned", "idle"),
        (26, "closed", "active"),
        (41, "warned", "idle"),
        (52, "closed", "unmeasured"),
        (68, "warned", "idle"),
        (83, "planned", "idle"),
    ]


@pytest.mark.parametrize(
    ("match", "matches"),
    [
        ({"namespace": "la*"}, True),
        ({"namespace": ["x", "lab"], "owner_kind": "deployment"}, True),
        ({"labels": {"tier": "dev", "app": "web"}}, True),
        ({"framework": "serving"}, True),
        ({"framework": ["notebook", "training"]}, False),
        ({"namespace": "lab", "labels": {"tier": "prod"}}, False),
        ({"owner_kind": "ReplicaSet"}, False),
    ],
)
def test_the_first_rule_that_matches_wins(scene, match, matches):
    scene.config["policies"] = [{"name": "first", "match": match, "warn_after": "0s"}, {"warn_after": "20m"}]
    running(scene, "lab/a", owner=deployment(scene, labels={"tier": "dev"}), labels={"app": "web"})
    (notice,) = scene.replay().told("action.")
    assert (notice["minute"], notice["rule"]["name"]) == ((10, "first") if matches else (20, "policies[1]"))
    assert (notice["action"], notice["due"], notice["owner"]["name"]) == ("notify", None, "web")


def test_a_rule_has_its_own_threshold_and_the_ledger_keeps_the_clusters(scene):
    scene.config["policies"] = [{"reclaim_after": "20m", "threshold_percent": 1} | BARE]
    running(scene, "lab/a", 3)
    result = scene.replay()
    assert (result.events, result.minutes()) == ([], {"idle": 60})


def test_a_jupyterhub_pod_is_a_notebook_with_a_person(scene):
    scene.config["policies"] = [{"match": {"framework": "notebook"}, "reclaim_after": "20m"} | BARE]
    running(
        scene,
        "lab/jupyter-1",
        annotations={"hub.jupyter.org/username": "user-1"},
        labels={"component": "singleuser-server"},
    )
    warning = scene.replay().told("action.")[0]
    assert (warning["person"], warning["cost_per_hour"], warning["lead_seconds"]) == ("user-1", "1", 600)
    assert "the pod itself" in warning["losses"][-1]


def guarded(scene, kind):
    annotations = {
        "exempt": {"fallow/exempt": "launch day"},
        "snoozed": {"fallow/snooze-until": at(600), "fallow/snooze-reason": "back after lunch"},
        "gitops": {"argocd.argoproj.io/tracking-id": "web:apps/Deployment:lab/web"},
    }
    owner = deployment(
        scene, "kube-system/web" if kind == "system" else "lab/web", annotations=annotations.get(kind)
    )
    if kind == "standby":
        spec = {"scaleTargetRef": {"name": "web"}, "minReplicas": 1}
        scene.add(kube("autoscaling/v2", "HorizontalPodAutoscaler", "lab/web", spec=spec))
    volumes = [
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        *[{"name": "work", "emptyDir": {"medium": "Memory"}}] * (kind == "empty_dir"),
    ]
    running(
        scene,
        f"{owner['metadata']['namespace']}/a",
        owner=None if kind == "bare_pod" else owner,
        annotations={"karpenter.sh/do-not-disrupt": "true"} if kind == "do_not_disrupt" else {},
        spec={
            "volumes": volumes,
            "containers": [container({GPU: 1}, volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])],
        },
    )


CONSENTS = {
    "bare_pod": "evict_bare_pods",
    "empty_dir": "discard_empty_dirs",
    "do_not_disrupt": "override_do_not_disrupt",
    "gitops": "override_gitops",
}


@pytest.mark.parametrize("kind", ["system", "exempt", "snoozed", "standby"])
def test_what_no_consent_allows(scene, kind):
    scene.config["policies"] = [{"reclaim_after": "20m"} | dict.fromkeys(CONSENTS.values(), True)]
    guarded(scene, kind)
    result = scene.replay()
    assert story(result, "reason") == [(10, "withheld", kind)]
    assert ("minimum to 0" in str(result.told("action.")[0]["advice"])) == (kind == "standby")


@pytest.mark.parametrize(("kind", "consent"), CONSENTS.items())
def test_what_needs_its_own_consent(scene, kind, consent):
    guarded(scene, kind)
    scene.config["policies"] = [
        {"reclaim_after": "20m"} | {each: each != consent for each in CONSENTS.values()}
    ]
    assert story(scene.replay(), "reason") == [(10, "withheld", kind)]
    scene.config["policies"] = [{"reclaim_after": "20m", consent: True}]
    assert story(scene.replay()) == [(10, "warned"), (20, "planned")]


def test_a_warning_says_whether_jupyterhub_started_the_pod(scene):
    scene.config["policies"] = [{"reclaim_after": "40m"} | BARE]
    running(scene, "lab/a", labels={"component": "singleuser-server"})
    running(scene, "lab/b", labels={"fallow/framework": "notebook"})
    assert story(scene.replay(end=25), "spawner") == [(20, "warned", "JupyterHub"), (20, "warned", None)]


def test_a_snooze_ends_a_warning_and_a_whole_new_one_follows_it(scene):
    scene.config["policies"] = [{"reclaim_after": "40m"} | BARE]
    pod = running(scene, "lab/a")
    pod["metadata"]["annotations"] = {"fallow/snooze-until": at(50)}
    scene.see(30, "MODIFIED", pod)
    result = scene.replay(end=90)
    assert story(result) == [
        (20, "warned"),
        (31, "closed"),
        (31, "withheld"),
        (50, "warned"),
        (70, "planned"),
    ]
    assert result.minutes() == {"idle": 90}


@pytest.mark.parametrize("other", ["busy", "unmeasured", "underused", "pending", "same workload"])
def test_one_replica_that_is_not_idle_spares_them_all(scene, other):
    scene.config["policies"] = [{"reclaim_after": "20m"} | BARE]
    owner, mark = deployment(scene), {"kueue.x-k8s.io/workload": "group"}
    running(scene, "lab/a", owner=owner, annotations=mark if other == "same workload" else {})
    if other == "pending":
        scene.add(waiting_pod("lab/b", {GPU: 1}, owner=owner))
    elif other == "same workload":
        scene.add(workload("lab/group", pod_set(2), status=admitted({"n-a": 1, "n-b": 1})))
        running(scene, "lab/b", 90, annotations=mark)
    else:
        percent = {"busy": 90, "unmeasured": None, "underused": lambda minute: 20 * (minute % 8 == 0)}[other]
        running(scene, "lab/b", percent, owner=owner)
    assert story(scene.replay(), "reason") == [
        (10, "withheld", "shared_workload" if other == "same workload" else "replica_not_idle")
    ]


def test_an_owner_is_planned_once_from_when_its_last_replica_fell_idle(scene):
    scene.config["policies"] = [{"reclaim_after": "40m"}]
    owner = deployment(scene)
    running(scene, "lab/a", owner=owner, end=51)
    running(scene, "lab/b", lambda minute: 90 * (minute < 8), owner=owner, end=53)
    running(scene, "lab/other", 90)
    result = scene.replay()
    assert story(result, "gpus") == [(28, "warned", 2), (48, "planned", 2), (54, "closed", 2)]
    assert result.told("action.planned")[0]["surge"] == {"pods": 1, "of_pods": 3}


def test_a_stalled_pod_is_never_planned(scene):
    scene.config |= {"policies": [{"share_after": "15m", "reclaim_after": "20m"}], "shared_pool": POOL}
    scene.node("n1")
    scene.pod("lab/a", "n1", owner=deployment(scene))

    def fields(minute):
        work = 0.4 * (minute < 5)
        return {"PROF_PIPE_TENSOR_ACTIVE": work, "PROF_DRAM_ACTIVE": work, "DEV_POWER_USAGE": 90 + 800 * work}

    scene.gpu("n1", 0, "lab/a", 100, fields=fields)
    result = scene.replay()
    assert ([each["finding"] for each in result.told("idle.")], story(result)) == (["stalled"], [])


def test_an_underused_pod_is_shared_and_never_reclaimed(scene):
    scene.config |= {"policies": [{"share_after": "40m", "reclaim_after": "50m"}], "shared_pool": POOL}
    # Between its bursts it is idle for a while, which does not start the share's clock again.
    running(scene, "lab/a", lambda minute: 20 * (minute % 15 == 0), owner=deployment(scene))
    assert story(scene.replay(end=100), "action") == [(20, "warned", "share"), (40, "planned", "share")]


@pytest.mark.parametrize("why", ["a Job", "two GPUs", "there already"])
def test_what_cannot_be_shared_goes_on_to_be_reclaimed(scene, why):
    scene.config |= {"policies": [{"share_after": "20m", "reclaim_after": "40m"}], "shared_pool": POOL}
    job = scene.add(
        kube("batch/v1", "Job", "lab/nightly-1", owner=scene.add(kube("batch/v1", "CronJob", "lab/nightly")))
    )
    spec = {"nodeSelector": POOL["node_selector"]} if why == "there already" else {}
    running(
        scene,
        "lab/a",
        gpus=1 + (why == "two GPUs"),
        owner=job if why == "a Job" else deployment(scene),
        spec=spec,
    )
    result = scene.replay()
    assert story(result, "action") == [(20, "warned", "reclaim"), (40, "planned", "reclaim")]
    assert result.told("action.")[0]["owner"]["kind"] == ("Job" if why == "a Job" else "Deployment")


def test_a_pod_that_takes_over_a_name_is_not_covered_by_the_old_warning(scene):
    scene.config["policies"] = [{"reclaim_after": "30m"} | BARE]
    running(scene, "lab/a", end=25)
    running(scene, "lab/a", start=25, node="n-a")
    assert story(scene.replay()) == [(15, "warned"), (26, "closed"), (40, "warned"), (55, "planned")]


@pytest.mark.parametrize("busy", ["leader", "worker", None])
def test_a_leader_and_the_workers_that_it_owns_are_one_workload(scene, busy):
    scene.config["policies"] = [{"reclaim_after": "20m"} | BARE]
    labels = {"leaderworkerset.sigs.k8s.io/name": "llm"}
    top = scene.add(kube("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "lab/llm"))
    leaders = scene.add(kube("apps/v1", "StatefulSet", "lab/llm", owner=top))
    leader = running(scene, "lab/llm-0", 90 * (busy == "leader"), owner=leaders, labels=labels)
    workers = scene.add(kube("apps/v1", "StatefulSet", "lab/llm-0", owner=leader))
    running(scene, "lab/llm-0-1", 90 * (busy == "worker"), owner=workers, labels=labels)
    planned = scene.replay().told("action.planned")
    assert [(each["owner"]["kind"], len(each["pods"])) for each in planned] == [("LeaderWorkerSet", 2)] * (
        not busy
    )


def test_a_job_set_is_known_by_its_label_where_its_jobs_were_not_seen(scene):
    scene.config["policies"] = [{"reclaim_after": "20m"}]
    for name, percent in (("a", 0), ("b", 90)):
        job = kube("batch/v1", "Job", f"lab/{name}")
        job["metadata"]["uid"] = name
        running(scene, f"lab/{name}-0", percent, owner=job, labels={"jobset.sigs.k8s.io/jobset-name": "both"})
    assert story(scene.replay(), "reason") == [(10, "withheld", "replica_not_idle")]


def test_a_pod_that_a_pod_or_a_config_map_owns_is_not_safe_to_reclaim(scene):
    scene.config["policies"] = [{"reclaim_after": "20m"}]
    running(scene, "lab/executor", owner=scene.pod("lab/driver", "cpu-1", {}))
    running(scene, "lab/tied", owner=scene.add(kube("v1", "ConfigMap", "lab/lease")))
    del scene.events[-1]["object"]["metadata"]["ownerReferences"][0]["controller"]
    assert sorted(story(scene.replay(), "reason")) == [
        (10, "withheld", "bare_pod"),
        (10, "withheld", "owned_by_pod"),
    ]


def test_the_clock_starts_when_the_last_working_rank_has_left(scene):
    scene.config["policies"] = [{"reclaim_after": "30m", "lead_time": "2m"}]
    owner = deployment(scene)
    running(scene, "lab/a", owner=owner)
    leaving = running(scene, "lab/b", 90, owner=owner, end=39.5)
    leaving["metadata"]["deletionTimestamp"] = at(20)
    scene.see(20, "MODIFIED", leaving)
    assert story(scene.replay(end=80)) == [(15, "withheld"), (55, "warned"), (70, "planned")]


def test_nothing_is_planned_for_a_pod_that_went_while_nobody_watched(scene):
    scene.config["policies"] = [{"reclaim_after": "30m"} | BARE]
    running(scene, "lab/a", lambda minute: 90 * (minute > 20), end=45)
    scene.events[-1]["missedSince"] = at(20)
    assert story(scene.replay()) == [(15, "warned"), (21, "closed")]


def test_a_replica_stays_idle_when_the_exporter_starts_to_name_it(scene):
    scene.config["policies"] = [{"reclaim_after": "30m"} | BARE]
    scene.node("n1", labels={f"{GPU}.replicas": "2"}, resources={GPU: 2})
    scene.pod("lab/a", "n1", end=20)
    scene.pod("lab/b", "n1")
    scene.gpu("n1", 0, "lab/a", 0, end=20)
    scene.gpu("n1", 0, "lab/b", 0, start=20)
    assert [(each["minute"], each["pod"]) for each in scene.replay().told("action.planned")] == [(30, "b")]
