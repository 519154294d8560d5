"""What stands against an action in the live cluster, and what a dry run says."""

import pytest

from common.times import HOUR_MS, format_time
from schemas.events.actions import WaitingJob
from sinks.reaper import reaper
from tests.sinks.reaper.bench import wait_for

RAY = "ray.io/v1"


def budget(bench, app, allowed, **spec):
    """Returns once the disruption controller has counted."""
    spec |= {"selector": {"matchLabels": {"app": app}}}
    made = bench.create("policy/v1", "PodDisruptionBudget", app, spec=spec)
    counted(bench, made, allowed)
    return made


def counted(bench, pdb, allowed):
    def is_counted():
        now = bench.plane.get(pdb)
        status = now["status"]
        is_current = status.get("observedGeneration") == now["metadata"]["generation"]
        return is_current and status["currentHealthy"] and status["disruptionsAllowed"] == allowed

    wait_for(is_counted, "the budget's status")


def meanwhile(monkeypatch, change):
    """Makes a change after the reaper has checked the cluster, and before it writes."""
    check = reaper.check_activity

    async def check_and_change(*arguments):
        monkeypatch.setattr(reaper, "check_activity", check)
        await check(*arguments)
        if later := change():
            await later

    monkeypatch.setattr(reaper, "check_activity", check_and_change)


async def test_a_dry_run_says_what_would_happen_and_writes_nothing(bench):
    bench.configure(reaper={"namespaces": []})
    job = WaitingJob("pod", bench.namespace, "gone", 9000)
    await bench.plan(pod := bench.pod("idle"), [pod])
    await bench.plan(other := bench.pod("other"), [other], trigger="demand", for_job=job)
    assert await bench.turn() == ["refused: dry_run"] * 2
    summaries = [event["data"]["summary"] for event in await bench.read(bench.topics.action_events)]
    assert summaries[-2].endswith("this is a dry run. Fallow would have evicted Pod idle.")
    assert summaries[-1].endswith(f"held back, because {bench.namespace}/gone no longer waits for GPUs.")
    assert await bench.turn(5) == []
    assert ([bench.plane.get(pod), bench.plane.get(other)], bench.kube_events()) == ([pod, other], [])
    assert "declined" not in [record["type"] for record in await bench.read(bench.topics.control)]

    bench.configure()
    assert await bench.turn() == ["refused: switched_on"] * 2
    bench.restart()
    assert await bench.turn(9) == []
    assert await bench.turn(1.1) == ["applied: evicted", "refused: not_needed"]


async def test_without_the_right_to_write(bench):
    bench.forbid_writes()
    bench.configure(reaper={"namespaces": ["other"]})
    owner = bench.create(RAY, "RayCluster", "ray")
    pod = bench.pod(owner=owner)
    await bench.plan(owner)
    assert await bench.turn() == ["refused: dry_run"]
    assert "would have suspended RayCluster ray" in bench.last["summary"]

    bench.configure()
    await bench.plan(owner, [pod])
    assert await bench.turn() == ["refused: switched_on", "refused: forbidden"]
    assert 'cannot patch resource "rayclusters"' in bench.last["summary"]


async def test_a_budget_refuses_an_eviction(bench, monkeypatch):
    await bench.plan(pod := bench.pod(labels={"app": "nb"}))
    budgets = []
    meanwhile(monkeypatch, lambda: budgets.append(budget(bench, "nb", 0, minAvailable=1)))
    assert await bench.turn() == ["refused: budget"]
    assert "HTTP 429" in bench.last["summary"]
    assert await bench.turn(1) == []
    assert bench.kube_events() == [("GpuIdle", "Pod")]
    bench.plane.delete(budgets[0])
    assert await bench.turn(1) == ["applied: evicted"]
    assert bench.plane.get(pod) is None


async def test_a_budget_also_refuses_scaling(bench):
    web = bench.scaled(replicas=2)
    pdb = budget(bench, "web", 1, maxUnavailable=1)
    await bench.plan(web)
    assert await bench.turn() == ["refused: budget"]
    assert "allows 1 of its pods to go, and this takes 2" in bench.last["summary"]
    bench.plane.patch(pdb, {"spec": {"maxUnavailable": 2}})
    counted(bench, pdb, 2)
    assert await bench.turn(1) == ["applied: stopped"]


@pytest.mark.parametrize(("most_down", "answer"), [("25%", "applied: shared"), (2, "refused: budget")])
async def test_a_move_takes_from_a_budget_what_its_rolling_update_may(bench, most_down, answer):
    web = bench.scaled(replicas=2, spec={"strategy": {"rollingUpdate": {"maxUnavailable": most_down}}})
    budget(bench, "web", 1, maxUnavailable=1)
    await bench.plan(web, action="share")
    assert await bench.turn() == [answer]


async def test_two_actions_cannot_spend_one_allowance(bench):
    for name in "ab":
        owner = bench.create(RAY, "RayCluster", name)
        await bench.plan(owner, [bench.pod(name, owner=owner, labels={"app": "ray"})])
    budget(bench, "ray", 1, minAvailable=1)
    assert await bench.turn() == ["applied: stopped", "refused: budget"]


@pytest.mark.parametrize("at_the_last_moment", [False, True])
async def test_a_replaced_pod_of_the_same_name_survives(bench, monkeypatch, at_the_last_moment):
    await bench.plan(old := bench.pod())

    def replace_it():
        bench.plane.delete(old)
        bench.pod()

    meanwhile(monkeypatch, replace_it) if at_the_last_moment else replace_it()
    assert await bench.turn() == ["refused: gone"]
    bench.restart()
    assert await bench.turn(5) == []
    assert bench.plane.get(old)["metadata"]["uid"] != old["metadata"]["uid"]


async def test_a_snooze_at_the_last_moment_wins(bench, monkeypatch):
    owner = bench.create(RAY, "RayCluster", "ray", spec={})
    bench.pod(owner=owner)
    await bench.plan(owner)
    until = format_time(bench.clock() + HOUR_MS)
    meanwhile(monkeypatch, lambda: bench.annotate(owner, {"fallow/snooze-until": until}))
    assert await bench.turn() == []
    assert await bench.turn(0.1) == ["refused: snoozed"]
    assert bench.plane.get(owner)["spec"] == {}


async def test_every_pod_of_the_owner_counts(bench):
    owner = bench.create(RAY, "RayCluster", "ray")
    bench.pod("worker", owner=owner)
    head = bench.pod("head", owner=owner, spec={"gpus": 0})
    await bench.plan(owner)
    new = bench.pod("new", owner=owner)
    assert await bench.turn() == ["refused: other_pods"]
    bench.plane.delete(new)

    bench.annotate(head, {"karpenter.sh/do-not-disrupt": "true"})
    assert await bench.turn(1) == ["refused: no_consent"]
    bench.annotate(head, {"karpenter.sh/do-not-disrupt": None})
    bench.annotate(bench.home, {"fallow/exempt": "a demo"})
    assert await bench.turn(1) == ["refused: standby"]
    bench.annotate(bench.home, {"fallow/exempt-until": "2020-01-01T00:00:00Z"})

    bench.cpu["head"] = None
    assert await bench.turn(1) == ["refused: no_cpu_metrics"]
    bench.cpu["head"] = "980000000n"
    assert await bench.turn(1) == ["refused: cpu_busy"]
    assert bench.last["summary"].endswith("head is using 0.98 CPUs.")
    del bench.cpu["head"]
    assert await bench.turn(9) == []
    assert await bench.turn(1) == ["applied: stopped"]


async def test_consents_and_owners_are_read_from_the_live_objects(bench):
    bare, adopted = bench.pod("bare"), bench.pod("adopted")
    await bench.plan(bare, [bare], consents=())
    scratch = bench.pod("scratch", spec={"volumes": [{"name": "work", "emptyDir": {}}]})
    await bench.plan(scratch, [scratch])
    synced = bench.create(RAY, "RayCluster", "synced", labels={"argocd.argoproj.io/instance": "apps"})
    await bench.plan(synced, [bench.pod("worker", owner=synced)])
    await bench.plan(adopted, [adopted])
    reference = {"apiVersion": "example.com/v1", "kind": "Thing", "name": "t", "uid": "1", "controller": True}
    bench.plane.patch(adopted, {"metadata": {"ownerReferences": [reference]}})
    assert await bench.turn() == ["refused: no_consent"] * 3 + ["refused: owner_changed"]

    await bench.plan(scratch, [scratch], consents=("evict_bare_pods", "discard_empty_dirs"))
    assert await bench.turn() == ["applied: evicted"]


async def test_an_ephemeral_volume_needs_the_consent_of_an_empty_dir(bench):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    pod = bench.pod(
        spec={"volumes": [{"name": "work", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]}
    )
    await bench.plan(pod)
    assert await bench.turn() == ["refused: no_consent"]
    assert "volume work would be lost, and the rule" in bench.last["summary"]


async def test_without_fresh_cpu_metrics_it_abstains_unless_the_rule_waives_them(bench):
    pod = bench.pod()
    old = bench.pod_metrics()
    bench.metrics[bench.namespace] = lambda: old
    await bench.plan(pod)
    assert await bench.turn(4) == ["refused: no_cpu_metrics"]
    del bench.metrics[bench.namespace]
    await bench.plan(pod)
    assert await bench.turn() == ["refused: no_cpu_metrics"]
    assert "does not answer" in bench.last["summary"]
    await bench.plan(pod, consents=("evict_bare_pods", "skip_cpu_check"))
    assert await bench.turn() == ["applied: evicted"]


async def test_a_pod_that_is_only_tied_to_a_config_map_is_bare_as_it_is_for_the_fold(bench):
    tie = bench.create("v1", "ConfigMap", "session")
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "session", "uid": tie["metadata"]["uid"]}
    pod = bench.pod()
    bench.plane.patch(pod, {"metadata": {"ownerReferences": [reference]}})
    await bench.plan(pod)
    assert await bench.turn() == ["applied: evicted"]


async def test_a_change_while_it_is_checked_only_puts_the_action_off(bench, monkeypatch):
    web = bench.scaled()
    await bench.plan(web)
    meanwhile(monkeypatch, lambda: bench.annotate(web, {"note": "unrelated"}))
    assert await bench.turn() == ["applied: stopped"]
    assert bench.ahead_ms, "the first turn must have backed off"


async def test_a_reservation_pod_is_never_touched(bench):
    reserving = {"run.ai/reserve_for_gpu_index": "GPU-1"}
    bench.annotate(holder := bench.pod("reservation"), reserving)
    await bench.plan(holder, [holder])
    assert await bench.turn() == ["refused: system"]
