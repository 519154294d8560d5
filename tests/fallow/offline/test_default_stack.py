"""Audits of Prometheus and VictoriaMetrics, with a default kube-prometheus-stack's simulated series."""

import pytest
import yaml
from typer.testing import CliRunner

from common.errors import FallowError
from fallow.cli import app
from fallow.commands import history
from tests.fallow.backtest.backtests import answer_of
from tests.fallow.offline.stores import audit
from tests.support import objects
from tests.support.autoscaled import SHAPES, Amounts, AutoscaledFleet
from tests.support.default_stack import GPU, DefaultStack, load
from tests.support.prometheus import run_prometheus
from tests.support.scene import at, ms
from tests.support.victoria_metrics import flush, run_victoria_metrics

HOURS, MINUTES = 3, 60
STORES = ["Prometheus", "VictoriaMetrics"]
T4, OWN_NAME = "Tesla T4", "example.com/fast.Card"
GROUP = "gce://lab/us-central1-a/gke-lab-spot-0a1b2c3d"


def stack_of(cluster):
    return DefaultStack(ms(0), ms(MINUTES), cluster=cluster)


def held(stack, node, name, **options):
    stack.card(node, 0, T4, name)
    return stack.pod(name, node, {GPU: 1}, **options)


def waits():
    """Each of two nodes has one card free, and half of its CPUs."""
    stack = stack_of("waits")
    for name in ("n1", "n2"):
        node = stack.node(name, "", {GPU: 2, "cpu": 8})
        held(stack, node, f"ml/on-{name}")
        stack.card(node, 1, T4)
        agent = stack.pod(f"ops/agent-{name}", node, {"cpu": 2})
        agent("init_container_resource_requests", {"container": "mesh", "resource": "cpu"}, 2)
        agent("init_container_info", {"container": "mesh", "restart_policy": "Always"})
    stack.taint(node, "team", "vision", ms(21), ms(45))
    gated = stack.pod("ml/gated", None, {GPU: 2}, ms(2), ms(20), priority_class="urgent")
    gated("status_reason", {"reason": "SchedulingGated"}, until_ms=ms(10))
    stack.pod("ml/tolerant", None, {GPU: 2}, ms(25), ms(30))(
        "tolerations", {"key": "team", "value": "vision"}
    )
    stack.pod("ml/intolerant", None, {GPU: 2}, ms(35), ms(50))
    stack.pod("ml/hungry", None, {GPU: 1, "cpu": 5}, ms(53), ms(58))
    return stack


def machines():
    """No provider ID tells apart the first two, which have one name and address."""
    stack = stack_of("machines")
    for kind, cards, life in ("g4dn.xlarge", 1, (0, ms(20))), ("g4dn.12xlarge", 4, (ms(30), ms(90))):
        node = stack.node("reused", "", {GPU: cards}, *life, address="10.9.0.1", ec2_type=kind)
        held(stack, node, f"ml/on-{cards}")
    metal = stack.node("metal", "", {OWN_NAME: 1})
    stack.pod("ml/owned", metal, {OWN_NAME: 1})
    blank = stack.card(metal, 0, "NVIDIA L40S", "ml/owned")
    stack.add("DCGM_FI_DEV_XID_ERRORS", blank, 2**63 - 16)
    spot = stack.node("spot", "aws:///us-east-1a/i-1", {GPU: 1})
    said = {"instance": "10.0.0.7:8080", "node_name": "spot", "resource_type": "cpu", "capacity_type": "spot"}
    stack.add("karpenter_nodes_allocatable", said | {"instance_type": "g6.xlarge"}, 4)
    labels = stack.card(spot, 0, "NVIDIA L4", "ml/broken")
    stack.pod("ml/broken", spot, {GPU: 1})
    stack.add("DCGM_FI_DEV_XID_ERRORS", labels, 79)
    stack.add("habanalabs_utilization", {"instance": "10.0.0.8:41611"}, 0)

    costed = stack.node("costed", "gce://lab/us-central1-a/x", {GPU: 1})
    stack.card(costed, 0, "NVIDIA L4")
    said = {"instance": "costed", "node": "costed", "instance_type": "g2-standard-4", "region": "us-central1"}
    stack.add("node_gpu_count", said, 1)
    stack.add("kubecost_node_is_spot", said, 1)
    stack.add("node_total_hourly_cost", said, lambda times_ms: 2 + 2 * (times_ms > ms(29.5)), ms(5))
    return stack


def shares():
    """Each node has one card that is shared. Only one pod has its annotations allowed."""
    stack = stack_of("shares")
    for name in ("hami", "hami-told"):
        node = stack.node(name, "", {GPU: 10})
        uuid = stack.card(node, 0, T4)["UUID"]
        half = stack.pod(f"ml/half-on-{name}", node, {GPU: 1, "nvidia.com/gpumem": 7680})
        stack.pod(f"ml/fifth-on-{name}", node, {GPU: 1, "nvidia.com/gpumem-percentage": 20})
    half("annotations", {"annotation_hami_io_vgpu_devices_allocated": f"{uuid},NVIDIA,3840,0:;"})

    node = stack.node("volcano", "", {"volcano.sh/vgpu-number": 10, "volcano.sh/vgpu-memory": 1536})
    stack.card(node, 0, T4)
    stack.pod("ml/on-volcano", node, {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 512})
    return stack


def reservations(cluster, *, allowed):
    stack, holder = stack_of(cluster), "kai-resource-reservation/gpu-reservation-0"
    node = stack.node("kai", "", {GPU: 1})
    uuid = stack.card(node, 0, T4, holder)["UUID"]
    pods = {"run_ai_reserve_for_gpu_index": (stack.pod(holder, node, {GPU: 1}), uuid)}
    pods["gpu_fraction"] = stack.pod("ml/sharer", node, {"cpu": 1}), "0.25"
    for key, (more, text) in pods.items() if allowed else ():
        more("labels", {"label_runai_gpu_group": "g1"})
        more("annotations", {f"annotation_{key}": text})
    return stack


def group():
    stack = stack_of("group")
    for name, end in ("stay", 90), ("gone", 40):
        node = stack.node(name, f"{GROUP}-{name}", {GPU: 1}, 0, ms(end))
        held(stack, node, f"default/on-{name}", priority_class="urgent", owner=f"Job/on-{name}")
    return stack


@pytest.fixture(scope="module")
def fleet():
    return AutoscaledFleet(ms(0), HOURS, 2 * len(SHAPES), cluster="fleet")


@pytest.fixture(scope="module")
def urls(tmp_path_factory, fleet):
    with (
        run_prometheus(tmp_path_factory.mktemp("prometheus")) as prometheus,
        run_victoria_metrics(tmp_path_factory.mktemp("victoria-metrics")) as victoria_url,
    ):
        kai = [reservations("kai", allowed=False), reservations("kai-told", allowed=True)]
        load([prometheus.url, victoria_url], fleet.stack, waits(), machines(), shares(), group(), *kai)
        flush(victoria_url)
        yield dict(zip(STORES, [prometheus.url, victoria_url], strict=True))


@pytest.fixture
def audit_of(scene, urls):
    def run(cluster, *more, store="Prometheus", minutes=MINUTES, kubeconfig=None, **config):
        prometheus = {"url": urls[store], "match": {"cluster": cluster}}
        scene.config |= {"dcgm": {"prometheus": prometheus}, "prices": []} | config
        return audit(scene, urls[store], minutes, *more, kubeconfig=kubeconfig)

    return run


@pytest.mark.parametrize("store", STORES)
def test_a_fleet_of_which_half_the_nodes_leave(audit_of, fleet, store):
    result = audit_of("fleet", store=store, minutes=60 * HOURS)
    found, truth = Amounts.of_ledger(result.folder / "ledger.csv"), fleet.truth
    for key in ("all", "held", "idle", *{row["node"] for row in result.rows}):
        assert found.hours[key] == pytest.approx(truth.hours[key], rel=0.005), key
        assert found.cost[key] == pytest.approx(truth.cost[key], rel=0.005), key
    dearest = [key for key, _ in truth.cost.most_common() if key.startswith("book-")]
    assert all(f"ml/{name} " in result.printed for name in dearest[:3])
    assert {row["instance_type"] for row in result.rows} >= {"ml.g5.xlarge", "n1-standard-8"}
    assert result.dead_letters == []
    assert "out of range" not in result.printed


@pytest.mark.parametrize("store", STORES)
def test_gates_taints_and_cpu_requests_decide_what_is_stranded(audit_of, store):
    result = audit_of("waits", store=store)
    opened = [(each["name"], each["cause"], each["minute"]) for each in result.told("stranded.opened")]
    assert opened == [
        (name, cause, pytest.approx(minute, abs=1))
        for name, cause, minute in [
            ("gated", "topology", 12),
            ("tolerant", "topology", 26),
            ("intolerant", "topology", 47),
            ("hungry", "cpu", 54),
        ]
    ]
    assert "PriorityClasses are not known, and count as 0: urgent" in result.printed


@pytest.mark.parametrize("store", STORES)
def test_what_says_which_machine_a_node_was(audit_of, store):
    prices = [
        {"match": {f"{GPU}.product": "NVIDIA-L40S"}, "gpu_hour": 7},
        {"match": {"node.kubernetes.io/instance-type": "g6.xlarge"}, "purchase": "spot", "node_hour": 5},
    ]
    result = audit_of("machines", store=store, prices=prices, kubernetes={"gpu_resources": [OWN_NAME]})
    assert float(result.cost(node="reused")) == pytest.approx(0.526 / 3 + 3.912 / 2, rel=0.002)
    assert (result.cost(pod="owned"), result.cost(node="spot")) == (7, 5)
    assert "GCP spot list" in result.where(node="costed")[0]["price_name"]
    assert "Xid 79" in next(each["summary"] for each in result.told("idle.opened") if each["pod"] == "broken")
    assert "add --opencost" in result.printed
    assert "Intel Gaudi are not understood" in result.printed
    assert "match no node" not in result.printed


def test_opencosts_prices_for_an_audit_and_as_rules(audit_of, scene, monkeypatch):
    result = audit_of("machines", "--opencost")
    assert result.cost(node="costed") == 3
    assert float(result.cost(node="spot")) == 0.8048

    monkeypatch.setattr(history, "now_ms", lambda: ms(MINUTES + 5))
    ran = CliRunner().invoke(app, ["prices", "--opencost", "--config", str(scene.folder / "fallow.yaml")])
    (rule,) = yaml.safe_load(ran.stdout)["prices"]
    assert (list(rule["match"].values()), rule["purchase"]) == (["g2-standard-4", "us-central1"], "spot")
    assert audit_of("machines", prices=[rule]).cost(node="costed") == 4
    with pytest.raises(FallowError, match="has no node_total_hourly_cost"):
        audit_of("group", "--opencost")


def test_hami_and_volcano_pods_are_booked_their_shares(audit_of):
    result = audit_of("shares")
    pods = ("half-on-hami", "fifth-on-hami", "half-on-hami-told", "on-volcano")
    assert [sum(result.minutes(pod=pod).values()) for pod in pods] == [30, 12, 15, 20]
    assert result.minutes(pod="half-on-hami-told") == {"idle": 15}
    assert sum(result.minutes().values()) == 3 * MINUTES
    assert "which cards HAMi gave to 3 pods" in result.printed
    assert "pods=[volcano.sh/vgpu-ids-new]" in result.printed


def test_kais_sharers_are_booked_or_said_to_be_missing(audit_of):
    told = audit_of("kai-told")
    assert told.minutes(pod="sharer") == {"idle": 15}
    assert "reservation pod" not in told.printed
    untold = audit_of("kai")
    assert untold.story() == []
    assert "shared cards through 1 reservation pod" in untold.printed


def test_a_backtest_reads_what_an_audit_does_from_the_cluster(audit_of, scene, cluster, monkeypatch):
    node = objects.node("stay", 1, labels={"tier": "gold", "cloud.google.com/gke-spot": "true"})
    cluster.create(node | {"spec": {"providerID": f"{GROUP}-stay"}})
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    cluster.create(urgent | {"value": 9000})
    policies = [{"reclaim_after": "20m"}]
    prices = [{"match": {"tier": "gold"}, "node_hour": 60}]
    result = audit_of("group", kubeconfig=cluster.kubeconfig, policies=policies, prices=prices)
    assert float(result.cost(node="gone")) == pytest.approx(40, rel=0.01)
    assert {row["purchase"] for row in result.rows} == {"spot"}
    assert "PriorityClasses" not in result.printed

    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    answer = answer_of("--config", scene.folder / "fallow.yaml", "--from", at(0), "--to", at(MINUTES))
    costs = [float(each["released"]["cost"]) for each in answer["columns"]["config"]["decisions"]]
    assert len(costs) == len(result.told("action.planned")) == 2
    assert sorted(costs) == pytest.approx([20, 40], abs=1)
