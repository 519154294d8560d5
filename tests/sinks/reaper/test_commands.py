"""`fallow snooze`, `restore` and `pause`, as people use and misuse them."""

import json

import pytest

from common.errors import FallowError
from common.times import HOUR_MS
from sinks.reaper import by_hand
from tests.sinks.reaper.bench import RBAC, command, wait_for


def kubeconfig_of_account(bench, name):
    bench.create("v1", "ServiceAccount", name)
    path = f"/api/v1/namespaces/{bench.namespace}/serviceaccounts/{name}/token"
    kubeconfig = json.loads(bench.plane.kubeconfig_for("fallow").read_text())
    kubeconfig["users"][0]["user"]["token"] = bench.plane.request("POST", path, {"spec": {}})["status"][
        "token"
    ]
    (file := bench.folder / f"{name}.kubeconfig").write_text(json.dumps(kubeconfig))
    return file


async def test_a_snooze_by_a_pods_name_goes_on_its_owner_and_can_be_lifted(bench):
    web = bench.scaled()
    pod = bench.pods()[0]["metadata"]["name"]
    done = bench.command("snooze", f"{bench.namespace}/{pod}", "--for", "4h", "--reason", "a demo")
    assert done.startswith(f"Snoozed Deployment web in {bench.namespace} until ")
    assert bench.plane.get(web)["metadata"]["annotations"]["fallow/snooze-reason"] == "a demo"
    await bench.plan(web)
    assert await bench.turn(239) == ["refused: snoozed"]

    def on_replica_set():
        path = f"/apis/apps/v1/namespaces/{bench.namespace}/replicasets"
        return bench.plane.request("GET", path)["items"][0]["metadata"]["annotations"].get(
            "fallow/snooze-until"
        )

    snoozed = wait_for(on_replica_set, "the controller's copy")
    assert bench.command("snooze", f"{bench.namespace}/web", "--lift").startswith("Lifted")
    wait_for(lambda: on_replica_set() < snoozed, "the copy to follow")
    assert await bench.turn(1) == ["refused: lapsed"]
    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]


async def test_a_target_that_is_not_clear_is_refused(bench):
    for kind in ("RayCluster", "RayJob"):
        bench.create("ray.io/v1", kind, "twin")
    place = bench.namespace
    with pytest.raises(FallowError, match="HTTP 403"):
        await by_hand.snooze(bench.settings, f"{place}/twin", HOUR_MS, "")
    bench.settings.kubernetes.kubeconfig = str(bench.plane.kubeconfig)
    for target, message in {
        "twin": "is not NAMESPACE/NAME",
        f"{place}/../twin": "is not NAMESPACE/NAME",
        f"{place}/Thing/twin": "the kind Thing is not one of Pod, Deployment",
        f"{place}/nobody": "found no pod or workload",
        f"{place}/twin": f"may mean {place}/RayCluster/twin or {place}/RayJob/twin",
    }.items():
        with pytest.raises(FallowError, match=message):
            await by_hand.snooze(bench.settings, target, HOUR_MS, "")
    with pytest.raises(FallowError, match="nothing to restore"):
        await by_hand.restore(bench.settings, f"{place}/twin")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["pause"], "found no Fallow for cluster default"), (["snooze", "lab/web"], "give --for")],
)
def test_a_command_that_can_do_nothing_fails(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FallowError, match=message):
        command(*arguments)
    assert not list(tmp_path.iterdir())


async def test_lift_claims_only_what_it_did(bench):
    """A snooze from a button does not show in the cluster."""
    bench.create("ray.io/v1", "RayCluster", "ray")
    said = bench.command("snooze", f"{bench.namespace}/ray", "--lift")
    assert "if it had one" in said and "none that is on a pod or the namespace" in said


async def test_a_restore_needs_no_rights_beyond_the_workload(bench):
    """The API server answers 403 for KEDA's and Kueue's kinds even where they are not installed."""
    web, target = bench.scaled(), f"{bench.namespace}/web"
    rules = [{"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["get", "patch"]}]
    bench.create(RBAC, "Role", "developer", rules=rules)
    user = f"system:serviceaccount:{bench.namespace}:developer"
    subjects, role = [{"kind": "User", "name": user}], {"kind": "Role", "name": "developer"}
    bench.create(RBAC, "RoleBinding", "developer", roleRef=role, subjects=subjects)
    wait_for(lambda: bench.may("apps", "deployments", "patch", user), "the role")
    own = {"KUBECONFIG": str(kubeconfig_of_account(bench, "developer"))}
    with pytest.raises(FallowError, match="scaledobjects"):
        command("restore", target, **own)

    await bench.plan(web)
    assert await bench.turn() == ["applied: stopped"]
    assert command("restore", target, **own).startswith("Restored Deployment web")
    assert bench.plane.get(web)["spec"]["replicas"] == 1
