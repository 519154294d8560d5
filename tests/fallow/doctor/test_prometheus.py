"""One real Prometheus, with a simulated cluster for each fault."""

import json

import pytest
import yaml

from connectors.clock import now_ms
from tests.fallow.doctor.clinic import SECRET, card_lines, dead_address, echoing, old_pod
from tests.support import amd, objects
from tests.support.prometheus import run_prometheus

POD = "default/train"
SCRAPED = {"namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x", "container": "nvidia-dcgm-exporter"}
HELD = SCRAPED | {"exported_namespace": "default", "exported_pod": "train"}
STATE = [
    "kube_node_info",
    "kube_node_status_allocatable",
    "kube_pod_info",
    "kube_pod_container_resource_requests",
    "kube_pod_owner",
    "kube_pod_status_phase",
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The samples run on into the future, so that they are fresh however slowly the tests go."""
    now_seconds, lines = now_ms() // 1000, []

    def dcgm(name, labels, every_seconds=60, until_seconds=540, **fields):
        for seconds in range(now_seconds - 1200, now_seconds + until_seconds, every_seconds):
            lines.extend(card_lines(labels=labels | {"cluster": name}, timestamp=seconds, **fields))

    def state(name, metrics, node_label):
        for seconds in range(now_seconds - 60, now_seconds + 540, 120):
            lines.extend(f'{metric}{{cluster="{name}"}} 1 {seconds}' for metric in metrics)
            lines.append(f'kube_node_labels{{cluster="{name}",{node_label}="x"}} 1 {seconds}')

    dcgm("well", HELD)
    dcgm("unlabelled", SCRAPED)
    dcgm("blind", HELD, DEV_GPU_UTIL=None, PROF_GR_ENGINE_ACTIVE=None)
    dcgm("rare", HELD, every_seconds=300)
    dcgm("late", HELD, until_seconds=-600)
    for seconds in range(now_seconds - 300, now_seconds + 540, 60):
        lines += amd.device_lines(amd.device_labels("n1", 0, POD, cluster="amd"), 80, seconds)
        lines += [f'{name}{{cluster="amd"}} 1 {seconds}' for name in ("xpum_engine_ratio", "job:gpu_util")]
    state("well", STATE, "label_zone")
    state("unlabelled", STATE[:-1], "node")
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), "\n".join(lines)) as prometheus:
        yield prometheus.url


@pytest.fixture
def ask(check_cluster, cluster, url):
    cluster.create(objects.node("n1"))
    cluster.create(old_pod(POD, "n1"))

    def ask(name, **config):
        return check_cluster("dcgm", dcgm={"prometheus": {"url": url, "match": {"cluster": name}}}, **config)

    return ask


def test_all_is_well(ask):
    checks = ask("well")
    assert {check.status for check in checks.values()} == {"ok"}
    assert {"dcgm.prometheus", "dcgm.pod-labels", "dcgm.fields", "kube-state-metrics"} <= set(checks)
    assert "every 1m" in checks["dcgm.interval"].summary


def test_amds_exporter_beside_one_that_is_not_understood(ask):
    checks = ask("amd")
    unwell = {name for name in checks.unwell() if name.startswith("dcgm")}
    assert unwell == {"dcgm.fields.point-readings", "dcgm.unread"}
    assert (checks["dcgm.unread"].subjects, checks["dcgm.pod-labels"].status) == (["xpum_engine_ratio"], "ok")
    assert "every 1m" in checks["dcgm.interval"].summary


def test_the_only_pod_label_is_the_exporters_own(ask):
    found = ask("unlabelled")["dcgm.pod-labels"]
    assert (found.status, found.subjects) == ("fault", [POD])
    assert "exported_pod" in found.remedy


def test_a_missing_field(ask):
    assert ask("blind")["dcgm.fields.activity"].status == "fault"


def test_scrapes_that_are_too_rare_and_the_key_that_mends_it(ask):
    found = ask("rare")["dcgm.interval"]
    assert found.status == "fault"
    assert ask("rare", **yaml.safe_load(found.remedy.split("`")[1]))["dcgm.interval"].status == "ok"


def test_samples_that_come_late(ask):
    assert ask("late")["dcgm.delay"].status == "warning"


def test_a_match_that_finds_nothing(ask):
    checks = ask("typo")
    assert checks.unwell() == {"dcgm.prometheus": "fault", "kube-state-metrics": "warning"}
    assert "dcgm.prometheus.match" in checks["dcgm.prometheus"].remedy
    assert "kube_pod_info" in checks["kube-state-metrics"].subjects


def test_what_kube_state_metrics_lacks(ask):
    checks = ask("unlabelled")
    assert checks["kube-state-metrics"].subjects == ["kube_pod_status_phase"]
    assert "metricLabelsAllowlist" in checks["kube-state-metrics.labels"].paste


@pytest.mark.parametrize(("name", "status"), [("well", "skipped"), ("unlabelled", "warning")])
def test_with_no_cluster_the_samples_are_still_judged(check, url, name, status):
    checks = check("dcgm", dcgm={"prometheus": {"url": url, "match": {"cluster": name}}})
    assert (checks["dcgm.fields"].status, checks["dcgm.pod-labels"].status) == ("ok", status)


def test_a_wrong_path(check, url):
    found = check("dcgm", dcgm={"prometheus": {"url": f"{url}/api/v1"}})["dcgm.prometheus"]
    assert (found.status, found.summary) == ("fault", f"Cannot query {url}/api/v1: HTTP 404.")


@pytest.mark.parametrize(
    ("server", "words"),
    [
        (dead_address, "connection refused"),
        (lambda: echoing(401), "bearer token"),
        (lambda: echoing(200), "not Prometheus's"),
    ],
)
@pytest.mark.parametrize(
    ("user", "more"), [(f"u:{SECRET}@", {}), ("", {"headers": {"X-Api-Key": SECRET}})], ids=["url", "header"]
)
def test_a_store_that_cannot_be_asked_gives_away_no_credentials(check, server, words, user, more):
    with server() as address:
        found = check("dcgm", dcgm={"prometheus": {"url": f"http://{user}{address}", **more}})[
            "dcgm.prometheus"
        ]
    assert found.status == "fault"
    assert words in found.summary + found.remedy


def test_a_password_with_a_slash_is_not_shown_as_a_port(check):
    with dead_address() as address:
        checks = check("dcgm", dcgm={"prometheus": {"url": f"http://u:{SECRET}/x@{address}"}})
    assert checks["dcgm.prometheus"].status == "fault"


def test_real_answers_in_which_most_series_name_the_exporter(
    check_cluster, cluster, start_prometheus, test_data
):
    now_seconds, lines = now_ms() // 1000, []
    for name in ("gpu-util", "fb-used", "power-usage"):
        answer = json.loads((test_data / "dcgm" / f"aicr-h100-query-{name}.json").read_text())
        for series in answer["data"]["result"]:
            field = {series["metric"].pop("__name__").removeprefix("DCGM_FI_"): series["value"][1]}
            for seconds in range(now_seconds - 120, now_seconds + 300, 60):
                lines += objects.dcgm_lines(series["metric"], field, seconds)
    for name in ("gpu-node-1", "gpu-node-2"):
        cluster.create(objects.node(name, 8))
    cluster.create(objects.kube("v1", "Namespace", "dynamo-workload"))
    cluster.create(old_pod("dynamo-workload/vllm-agg-0-vllmdecodeworker-s65j5", "gpu-node-1"))
    cluster.create(old_pod(POD, "gpu-node-2"))
    checks = check_cluster("dcgm", dcgm={"prometheus": {"url": start_prometheus("\n".join(lines)).url}})
    assert [checks[f"dcgm.{name}"].status for name in ("placement", "coverage")] == ["ok", "ok"]
    assert (checks["dcgm.pod-labels"].status, checks["dcgm.pod-labels"].subjects) == ("warning", [POD])
