"""What the chart makes of values, with no cluster."""

import re
import tomllib
from collections import defaultdict

import pytest
import yaml

from compose.helm import values_schema
from connectors.kubernetes.api.access import Right
from fallow.config import load_settings
from fallow.doctor.rights import EVERYWHERE, duties
from fallow.roles import Role
from fallow.run import roles_to_run
from tests.compose.helm.chart import CHART, EVERY_ROLE, KAFKA, ROOT, SINGLE, helm, output_of, render, secret
from tests.fallow.monitoring.compose import RULES_FILE

both_modes = pytest.mark.parametrize("mode", [SINGLE, KAFKA], ids=["single", "kafka"])

# By a word of the variable's name, a value that Fallow accepts.
_SECRETS = {
    "LEDGER": "postgresql://db/fallow",
    "BOT_TOKEN": "xoxb-1",
    "APP_TOKEN": "xapp-1",
    "URL": "https://chat.example.com/hook",
    "": "only-for-tests-0123456789",
}


def config(**keys):
    return {"config": keys}


def settings_by_role(manifest, folder):
    """As each pod's Fallow loads them."""
    found = {}
    for role, pod in manifest.pods().items():
        path = folder / f"{role}.yaml"
        path.write_text(
            manifest.named("ConfigMap", pod["volumes"][0]["configMap"]["name"])["data"]["fallow.yaml"]
        )
        variables = {name: next(v for k, v in _SECRETS.items() if k in name) for name in secrets_of(pod)}
        found[role] = load_settings(path, variables)
    return found


def secrets_of(pod):
    return [each["name"] for each in pod["containers"][0]["env"] if "valueFrom" in each]


def granted(manifest):
    """By account, each right with its namespace."""
    rights = defaultdict(set)
    for binding in manifest.all("RoleBinding", "ClusterRoleBinding"):
        (subject,) = binding["subjects"]
        for rule in manifest.named("ClusterRole", binding["roleRef"]["name"])["rules"]:
            rights[subject["name"]] |= {
                (Right(group, resource, verb), binding["metadata"].get("namespace", EVERYWHERE))
                for group in rule["apiGroups"]
                for resource in rule["resources"]
                for verb in rule["verbs"]
            }
    return rights


@both_modes
def test_it_passes_lint(mode):
    output_of(helm("lint", "--strict", CHART, values=[mode, EVERY_ROLE]))


def test_the_values_schema_is_up_to_date():
    assert values_schema.PATH.read_text() == values_schema.render(), "run `make schemas`"


def test_it_deploys_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert render(SINGLE).pods()["single"]["containers"][0]["image"] == f"fallow:{version}"
    digest = "sha256:" + "0" * 64
    pod = render(SINGLE, {"image": {"digest": digest}}).pods()["single"]
    assert pod["containers"][0]["image"] == f"fallow@{digest}"


_OTHER_KINDS = [
    {
        "kind": "Workspace",
        "api_version": "kubeflow.org/v1beta1",
        "plural": "workspaces",
        "suspend_field": "a",
    },
    {"kind": "Job", "api_version": "batch.volcano.sh/v1alpha1", "plural": "jobs"},
    {"kind": "ReplicationController", "api_version": "v1", "plural": "rcs", "replicas_field": "a"},
]
_ON = {"namespaces": ["lab", "2026", "lab"]}
_CONFIGS = {
    "defaults": {},
    "every role": EVERY_ROLE,
    "no dashboard": config(dashboard={"enabled": False}, karpenter={"namespace": "karpenter"}),
    "a dry run": config(policies=[{"on_demand": {}, "evict_bare_pods": True}]),
    "no policies": config(reaper=_ON, karpenter=None),
    "other kinds": config(
        policies=[{"reclaim_after": "1h", "skip_cpu_check": True}], reaper=_ON, owner_kinds=_OTHER_KINDS
    ),
}


@both_modes
@pytest.mark.parametrize("values", _CONFIGS.values(), ids=_CONFIGS)
def test_each_account_has_exactly_the_rights_that_doctor_asks_for(mode, values, tmp_path):
    manifest = render(mode, values)
    rights, settings = granted(manifest), settings_by_role(manifest, tmp_path)
    if mode is KAFKA:
        assert set(settings) == set(roles_to_run(settings.get("chat", settings["worker"]), []))
    for role, pod in manifest.pods().items():
        roles = roles_to_run(settings[role], [] if role == "single" else [Role(role)])
        needed = {
            (need.right, namespace)
            for duty in duties(settings[role], roles)
            for need in duty.needs
            for namespace in duty.namespaces
        }
        assert rights.pop(pod["serviceAccountName"], set()) == needed, role
        assert pod["automountServiceAccountToken"] == bool(needed)
        writes = any(right.verb not in ("get", "list", "watch") for right, _ in needed)
        assert not writes or pod["serviceAccountName"] == "fallow-reaper"
    assert not rights


_BY_LABEL = {"namespace_selector": {"match_labels": {"app.kubernetes.io/part-of": "kubeflow-profile"}}}


@both_modes
@pytest.mark.parametrize("reaper", [{"namespaces": ["kf-*", "lab"]}, {"namespaces": []} | _BY_LABEL])
@pytest.mark.parametrize(("binding", "places"), [("cluster", {""}), ("none", set())])
def test_a_wildcard_or_a_selector_gets_the_binding_that_was_chosen(mode, reaper, binding, places, tmp_path):
    manifest = render(mode, EVERY_ROLE, config(reaper=reaper), {"reaperBinding": binding})
    writers = {
        (account, place)
        for account, rights in granted(manifest).items()
        for right, place in rights
        if right.verb in ("patch", "create")
    }
    assert writers == {("fallow-reaper", place) for place in places}
    assert manifest.named("ClusterRole", "fallow-reaper-actions.fallow-system")
    for settings in settings_by_role(manifest, tmp_path).values():
        assert settings.reaper.acts_in("kf-a", is_selected=True) and not settings.reaper.acts_in("other")


def test_the_cluster_wide_right_is_not_given_in_a_dry_run():
    manifest = render(SINGLE, EVERY_ROLE, config(reaper={"namespaces": []}), {"reaperBinding": "cluster"})
    assert {right.verb for rights in granted(manifest).values() for right, _ in rights} <= {
        "get",
        "list",
        "watch",
    }


def test_a_secret_goes_only_to_the_roles_that_need_it(tmp_path):
    keys = ["kafka.sasl.password", "chat.slack.bot_token", "dcgm.prometheus.headers.X-Api-Key"]
    values = config(
        kafka={"sasl": {"mechanism": "SCRAM-SHA-512", "username": "fallow"}},
        dcgm={"prometheus": {"url": "http://prometheus:9090"}},
        chat={"teams": {"vision": {"members": ["UMATE"]}}},
    )
    values["secrets"] = {key: secret("k") for key in [*keys, "dashboard.tokens.service.token"]}
    manifest = render(KAFKA, EVERY_ROLE, values)
    assert {
        role: sorted({name.removeprefix("FALLOW_").partition("__")[0] for name in secrets_of(pod)})
        for role, pod in manifest.pods().items()
    } == {
        "kubernetes": ["KAFKA"],
        "dcgm": ["DCGM", "KAFKA"],
        "karpenter": ["KAFKA"],
        "worker": ["KAFKA"],
        "ledger": ["KAFKA", "LEDGER"],
        "reaper": ["CHAT", "KAFKA"],
        "chat": ["CHAT", "KAFKA"],
        "dashboard": ["DASHBOARD", "KAFKA", "LEDGER"],
    }
    settings = settings_by_role(manifest, tmp_path)
    assert settings["dcgm"].dcgm.prometheus.headers == {"x-api-key": _SECRETS[""]}
    assert set(settings["dashboard"].dashboard.tokens) == {"ops", "service"}
    assert settings["dashboard"].dashboard.chat.teams["vision"].members == ["UMATE"]
    assert not manifest.all("Secret")


def test_only_workers_overlap_in_an_update_and_the_shards_stop_together():
    manifest = render(KAFKA, EVERY_ROLE, {"roles": {"dcgm": {"shards": 3}, "worker": {"replicas": 4}}})
    specs = {role: each["spec"] for role, each in manifest.deployments().items()}
    assert specs.pop("worker")["replicas"] == 4
    assert {(spec["replicas"], spec["strategy"]["type"]) for spec in specs.values()} == {(1, "Recreate")}
    shards = manifest.pods()["dcgm"]["containers"]
    assert [each["args"][-1] for each in shards] == ["--shard=0/3", "--shard=1/3", "--shard=2/3"]
    assert len({each["ports"][0]["containerPort"] for each in shards}) == 3


def test_a_pod_rolls_when_its_own_config_changes():
    def templates(*values):
        found = render(KAFKA, EVERY_ROLE, *values).deployments()
        return {role: each["spec"]["template"] for role, each in found.items()}

    before = templates()

    def rolled(values):
        return {role for role, template in templates(values).items() if template != before[role]}

    assert rolled({}) == set()
    assert rolled(config(window="5m")) == set(Role)
    assert rolled(config(chat={"digest_at": "never"})) == {"chat", "reaper"}


@both_modes
def test_by_default_the_dashboard_is_on_loopback_and_in_no_service(mode, tmp_path):
    manifest = render(mode)
    assert all(each.dashboard.is_on_loopback() for each in settings_by_role(manifest, tmp_path).values())
    assert [each["metadata"]["name"] for each in manifest.all("Service")] == ["fallow-metrics"]


@both_modes
def test_the_services_lead_to_every_port(mode):
    manifest = render(mode, EVERY_ROLE, {"roles": {"dcgm": {"shards": 2}}}, release="gpu.cost")

    def ports_behind(selector):
        return {
            (role, port["name"])
            for role, each in manifest.deployments().items()
            if selector.items() <= each["spec"]["template"]["metadata"]["labels"].items()
            for container in each["spec"]["template"]["spec"]["containers"]
            for port in container["ports"]
        }

    def reached(service, names):
        targets = {port["targetPort"] for port in service["spec"]["ports"] if port["name"] in names}
        return {each for each in ports_behind(service["spec"]["selector"]) if each[1] in targets}

    (monitor,) = (each["spec"] for each in manifest.all("ServiceMonitor"))
    wanted = monitor["selector"]["matchLabels"].items()
    (service,) = (each for each in manifest.all("Service") if wanted <= each["metadata"]["labels"].items())
    assert service["metadata"]["name"] == "fallow-gpu-cost-metrics"  # the job's name, which the alerts match
    scraped = reached(service, [each["port"] for each in monitor["endpoints"]])
    (pages,) = reached(manifest.named("Service", "fallow-gpu-cost-dashboard"), ["http"])
    assert ports_behind({}) - scraped == {pages}


def test_a_packaged_chart_carries_the_alert_rules(tmp_path):
    output_of(helm("package", CHART, "--destination", tmp_path))
    (package,) = tmp_path.iterdir()
    done = helm("template", package, "--show-only", "templates/monitoring.yaml", values=[SINGLE, EVERY_ROLE])
    (rule,) = (each for each in yaml.safe_load_all(output_of(done)) if each["kind"] == "PrometheusRule")
    assert rule["spec"] == yaml.safe_load(RULES_FILE.read_text())


def test_a_role_adds_to_what_every_pod_has():
    values = {
        "pod": {"nodeSelector": {"pool": "system", "zone": "a"}, "tolerations": [{"key": "system"}]},
        "roles": {"worker": {"nodeSelector": {"pool": "large"}, "tolerations": [{"key": "large"}]}},
    }
    pods = render(KAFKA, values).pods()
    assert pods["worker"]["nodeSelector"] == {"pool": "large", "zone": "a"}
    assert pods["worker"]["tolerations"] == [{"key": "system"}, {"key": "large"}]
    assert {key: pods["ledger"][key] for key in values["pod"]} == values["pod"]


def test_a_claim_of_ones_own_is_used_as_it_is():
    manifest = render(SINGLE, {"roles": {"single": {"storage": {"existingClaim": "restored"}}}})
    assert not manifest.all("PersistentVolumeClaim")
    assert manifest.pods()["single"]["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "restored"}


def test_prices_and_text_reach_fallow_unchanged(tmp_path):
    prices = [{"match": {"size": 8, "note": "{{ .Release.Name }}: #1"}, "node_hour": 98.320001}]
    values = config(prices=[*prices, {"node_hour": 12000000}, {"gpu_hour": 0.0000001}])
    first, large, small = settings_by_role(render(SINGLE, values), tmp_path)["single"].prices
    assert first.match == {"size": "8", "note": "{{ .Release.Name }}: #1"}
    assert f"{first.node_hour:f} {large.node_hour:f} {small.gpu_hour:f}" == "98.320001 12000000 0.0000001"


def test_the_manuals_values_work(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "helm.md").read_text(), re.DOTALL)
    manifest = render(*map(yaml.safe_load, examples))
    assert set(settings_by_role(manifest, tmp_path)) == set(Role) - {Role.KARPENTER}


_HIDDEN = "hunter2"
_REFUSED = [
    ([], "image.repository is required"),
    ([SINGLE, {"mode": "cluster"}], r"/mode'.*'single', 'kafka'"),
    ([SINGLE, {"replicas": 2}], "'replicas' not allowed"),
    ([KAFKA, {"roles": {"reaper": {"replicas": 2}}}], r"/roles/reaper'.*'replicas' not allowed"),
    ([SINGLE, config(policies=[{"reclaim_afer": "1h"}])], r"/config/policies/0'.*'reclaim_afer' not allowed"),
    ([SINGLE, config(threshold_percent=500)], r"/config/threshold_percent'.*maximum"),
    ([SINGLE, {"secrets": {"ledger.uri": secret("k")}}], "'ledger.uri' not allowed"),
    ([SINGLE, {"secrets": {"ledger.url": _HIDDEN}}], r"/secrets/ledger.url'.*want object"),
    ([SINGLE, {"pod": {"env": [{"name": "FALLOW_REAPER__NAMESPACES"}]}}], "env may not set FALLOW_REAPER"),
    ([KAFKA, {"mode": "single"}], "Mode single uses no broker"),
    ([SINGLE, {"mode": "kafka"}], r"needs config.kafka.brokers.\n- Mode kafka needs PostgreSQL"),
    ([KAFKA, {"roles": {"worker": {"replicas": 9}}}], "worker.replicas may be at most .* which is 8"),
    (
        [KAFKA, config(kafka={"partitions": 2}), {"roles": {"dcgm": {"shards": 3}}}],
        "dcgm.shards may be at most",
    ),
    ([SINGLE, config(state_dir="/data")], "Leave out config.state_dir"),
    ([SINGLE, config(dashboard={"listen": "0.0.0.0:80"})], "Leave out config.dashboard.listen"),
    ([SINGLE, config(ledger={"url": f"postgresql://u:{_HIDDEN}@db/f"})], "ledger.url would put a secret"),
    ([SINGLE, config(chat={"slack": {"bot_token": _HIDDEN}})], "bot_token would put a secret"),
    ([SINGLE, config(dashboard={"tokens": {"a": {"token": _HIDDEN}}})], "tokens.a.token would put a secret"),
    (
        [SINGLE, config(dcgm={"prometheus": {"url": "http://p", "headers": {"Authorization": _HIDDEN}}})],
        "headers.Authorization would put a secret",
    ),
    ([KAFKA, config(kafka={"sasl": {"mechanism": "PLAIN"}})], "needs kafka.sasl.password under `secrets`"),
    ([SINGLE, EVERY_ROLE, config(reaper={"namespaces": ["team-*"]})], r'"team-\*". RBAC has no wildcards'),
    ([SINGLE, EVERY_ROLE, config(reaper=_BY_LABEL)], "cannot go by labels. Set `reaperBinding: cluster`"),
    ([SINGLE, {"reaperBinding": "cluster"}, config(reaper={"namespace_selector": {}})], "needs match_labels"),
    ([SINGLE, EVERY_ROLE, config(reaper={"namespaces": ["lab other"]})], '"lab other"'),
    ([SINGLE, EVERY_ROLE, config(reaper={"namespaces": ["default"]})], "could patch Fallow's own pods"),
    ([SINGLE, {"dashboardService": {"enabled": True}}], "would open the dashboard to every pod"),
    ([SINGLE, EVERY_ROLE, config(dashboard={"anonymous": "admin"})], "anonymous must be none"),
]


@pytest.mark.parametrize(("values", "message"), _REFUSED, ids=[message for _, message in _REFUSED])
def test_bad_values_are_refused_with_their_cause(values, message):
    done = helm("template", "fallow", CHART, values=values)
    assert done.returncode == 1
    assert re.search(message, done.stderr), done.stderr
    assert _HIDDEN not in done.stderr
