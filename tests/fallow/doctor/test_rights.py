"""Service accounts that lack a right, on a real API server."""

import asyncio

import pytest
import yaml

from connectors.kubernetes.api.access import Right, watching
from connectors.kubernetes.api.client import connect
from connectors.kubernetes.api.watch import Resource
from connectors.kubernetes.api.watcher import Watcher, everything
from fallow.config import load_settings
from fallow.doctor.rights import duties
from fallow.roles import Role
from sinks.reaper import live
from sinks.reaper.rights import to_act, to_check
from tests.fallow.doctor.clinic import (
    POLICY,
    SECRET,
    dead_address,
    documented_rules,
    echoing,
    kubeconfig_with,
)
from tests.support.command import eventually, write_config
from tests.support.metrics_api import run_metrics_api
from tests.support.objects import kube

NO_DASHBOARD = {"enabled": False}
REAPER = {"namespaces": ["doctor-*"], "warn_by_event": True}
NO_CPU = POLICY | {"skip_cpu_check": True}


def rights_in(rules):
    return {
        Right(group, resource, verb)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def without(rules, *lacking):
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": [verb]}
        for group, resource, verb in rights_in(rules) - set(lacking)
    ]


@pytest.fixture
def everything_on(tmp_path):
    policies = [POLICY | {"evict_bare_pods": True}]
    return load_settings(write_config(tmp_path, policies=policies, reaper=REAPER, karpenter={}), {})


def test_the_manual_grants_exactly_what_is_checked(everything_on):
    """The reaper's own tests run under the manual's roles, so a right that it comes to need shows here."""
    checked = {duty.name: {need.right for need in duty.needs} for duty in duties(everything_on, list(Role))}
    (sources,), (karpenter,) = documented_rules("sources.md"), documented_rules("karpenter.md")
    reading, acting = documented_rules("owners.md")
    watched = checked.pop("rbac.kubernetes") | checked.pop("rbac.owners") | checked.pop("rbac.gangs")
    assert watched | checked.pop("rbac.metrics-api") == rights_in(sources)
    assert checked == {
        "rbac.karpenter": rights_in(karpenter),
        "rbac.reaper": rights_in(reading),
        "rbac.reaper-actions": rights_in(acting),
    }


def test_every_kind_that_the_reaper_knows_is_checked(everything_on):
    checked = {need.right[:2] for need in to_check(everything_on) + to_act(everything_on)}
    known = {Right.to("", each)[:2] for each in vars(live).values() if isinstance(each, Resource)}
    assert known and known <= checked


def test_a_kind_from_the_config_is_checked(tmp_path):
    kind = {"kind": "Run", "api_version": "example.com/v1", "plural": "runs", "suspend_field": "spec.stop"}
    settings = load_settings(write_config(tmp_path, policies=[POLICY], owner_kinds=[kind]), {})
    needs = watching(everything(settings)) + to_check(settings) + to_act(settings)
    assert {need.right.verb for need in needs if need.right.resource == "runs"} == {"list", "watch", "patch"}


def test_one_missing_verb_is_named_and_the_rule_that_is_printed_mends_it(check, account):
    (rules,) = documented_rules("sources.md")
    account.grant(without(rules, Right("apps", "replicasets", "watch")))
    checks = check("kubernetes", kubernetes=account.section)
    found = checks["rbac.kubernetes"]
    assert (found.status, found.subjects) == ("fault", ["watch replicasets.apps"])
    assert found.paste == '- {apiGroups: ["apps"], resources: [replicasets], verbs: [watch]}'
    assert account.user in checks["kubernetes"].summary

    account.grant(yaml.safe_load(found.paste))
    assert check("kubernetes", kubernetes=account.section)["rbac.kubernetes"].status == "ok"


def test_a_kind_that_fallow_can_run_without_is_only_a_warning(check, account):
    (rules,) = documented_rules("sources.md")
    account.grant(without(rules, Right("batch", "cronjobs", "watch")))
    checks = check("kubernetes", kubernetes=account.section, policies=[POLICY], dashboard=NO_DASHBOARD)
    assert (checks["rbac.kubernetes"].status, checks["rbac.owners"].status) == ("ok", "warning")


def test_the_rules_printed_for_an_account_with_none_are_enough_for_the_connector(
    check, account, cluster, tmp_path
):
    checks = check("kubernetes", kubernetes=account.section, dashboard=NO_DASHBOARD)
    assert checks.unwell() == {"rbac.kubernetes": "fault", "rbac.owners": "warning"}
    assert checks["nodes"].status == "skipped"
    # Another test on this control plane may have installed it.
    groups = {each["name"] for each in cluster.request("GET", "/apis")["groups"]}
    assert ("watch jobsets.jobset.x-k8s.io" in checks["rbac.kubernetes"].subjects) == (
        "jobset.x-k8s.io" in groups
    )
    account.grant(yaml.safe_load(checks["rbac.kubernetes"].paste))
    settings = load_settings(tmp_path / "fallow.yaml", {})

    async def watch():
        async with connect(settings.kubernetes) as api, asyncio.TaskGroup() as tasks:
            watcher = Watcher(api, everything(settings), pytest.fail)
            running = tasks.create_task(watcher.run())  # which raises if a right is lacking
            await watcher.until_listed()
            running.cancel()

    asyncio.run(watch())


def test_the_dcgm_role_alone_needs_only_nodes_and_pods(check, account):
    account.grant([{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]}])
    assert check("dcgm", kubernetes=account.section)["rbac.dcgm"].subjects == ["watch nodes", "watch pods"]


def test_the_reapers_rights_are_asked_for_in_each_namespace_where_it_acts(check, account, cluster):
    reading, acting = documented_rules("owners.md")
    account.grant([*reading, {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]}])
    for name in ("doctor-a", "doctor-b"):
        cluster.create(kube("v1", "Namespace", name))
    account.grant_in("doctor-a", acting)
    account.grant_in("doctor-b", without(acting, Right("batch", "jobs", "patch")))

    def lacks_only_that():
        checks = check("reaper", kubernetes=account.section, policies=[NO_CPU], reaper=REAPER)
        assert checks.unwell() == {"rbac.reaper-actions": "fault"}
        return checks["rbac.reaper-actions"].subjects == ["patch jobs.batch in doctor-b"]

    eventually(lacks_only_that, "the roles to be in force")


def test_a_dry_run_needs_no_right_to_act(check, account):
    account.grant(documented_rules("owners.md")[0])
    checks = check("reaper", kubernetes=account.section, policies=[NO_CPU])
    assert (checks.unwell(), checks["rbac.reaper"].status) == ({}, "ok")


def test_namespaces_that_cannot_be_listed_are_not_passed(check, account):
    checks = check("reaper", kubernetes=account.section, policies=[NO_CPU], reaper=REAPER)
    assert checks["rbac.reaper-actions"].status == "skipped"
    assert "doctor-*" in checks["rbac.reaper-actions"].summary


@pytest.mark.parametrize(
    ("role", "config", "status", "words"),
    [
        ("reaper", {"policies": [POLICY], "reaper": REAPER}, "fault", "refuse every action of idle"),
        ("reaper", {"policies": [POLICY]}, "warning", "refuse every action of idle"),
        ("kubernetes", {"dashboard": {}}, "warning", "no CPU or memory"),
    ],
)
def test_no_metrics_api(check_cluster, role, config, status, words):
    found = check_cluster(role, **config)["metrics-api"]
    assert found.status == status
    assert words in found.summary


def test_without_the_right_to_metrics_only_the_dashboard_loses(check, account, cluster):
    account.grant(without(*documented_rules("sources.md"), Right("metrics.k8s.io", "nodes", "list")))
    with run_metrics_api(cluster):
        checks = check("kubernetes", kubernetes=account.section)
    found = checks["rbac.metrics-api"]
    assert (found.status, found.subjects) == ("warning", ["list nodes.metrics.k8s.io"])
    assert "fault" not in checks.unwell().values()


def test_an_exec_plugin_that_fails(check, cluster, tmp_path):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}
    found = check("kubernetes", kubernetes=kubeconfig_with(cluster, tmp_path / "k", exec=plugin))[
        "kubernetes"
    ]
    assert found.status == "fault"
    assert "cannot load Kubernetes credentials" in found.summary


def test_credentials_that_are_refused(check, cluster, tmp_path):
    checks = check("kubernetes", kubernetes=kubeconfig_with(cluster, tmp_path / "k", token=SECRET))
    assert checks.unwell() == {"kubernetes": "fault"}
    assert "does not accept the credentials" in checks["kubernetes"].summary


@pytest.mark.parametrize(("server", "words"), [(dead_address, "refused"), (lambda: echoing(502), "HTTP 502")])
def test_an_api_server_that_cannot_be_reached(check, cluster, tmp_path, server, words):
    with server() as address:
        section = kubeconfig_with(cluster, tmp_path / "k", server=f"http://{address}", token=SECRET)
        checks = check("kubernetes", "dcgm", kubernetes=section)
    assert checks.unwell() == {"kubernetes": "fault"}
    assert words in checks["kubernetes"].summary


def test_a_broken_kubeconfig_is_not_quoted(check, tmp_path):
    (tmp_path / "k").write_text(f'users:\n- user: {{token: "{SECRET}" x}}\n')
    assert check("kubernetes", kubernetes={"kubeconfig": tmp_path / "k"}).unwell() == {"kubernetes": "fault"}


def test_the_reapers_rights_are_asked_for_where_its_selector_matches(check, account, cluster):
    reading, _ = documented_rules("owners.md")
    account.grant([*reading, {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]}])
    cluster.create(kube("v1", "Namespace", "selected", labels={"reclaim": "on"}))
    reaper = {"namespace_selector": {"match_labels": {"reclaim": "on"}}}
    checks = check("reaper", kubernetes=account.section, policies=[NO_CPU], reaper=reaper)
    assert checks.unwell() == {"config.reaper": "fault", "rbac.reaper-actions": "fault"}
    assert {each.rpartition(" in ")[2] for each in checks["rbac.reaper-actions"].subjects} == {"selected"}
