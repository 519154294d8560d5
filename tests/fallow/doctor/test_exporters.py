"""Samples from the exporter stand-in, held against the pods of a real API server."""

import pytest
import yaml

from tests.connectors.kubernetes.dra import objects as dra
from tests.fallow.doctor.clinic import SECRET, card_lines, dead_address, echoing, exporter_pod, old_pod
from tests.support import amd, objects
from tests.support.exporter import run_exporter
from tests.support.objects import GPU
from tests.support.scene import START_MS

POD = "default/train"


@pytest.fixture(scope="module")
def exporter():
    """Its port, and the list of lines that it serves."""
    lines = []
    with run_exporter(lambda: lines) as port:
        yield port, lines


@pytest.fixture
def scrape(check_cluster, cluster, exporter):
    """Checks a cluster in which the exporter of n1 serves these lines."""
    port, served = exporter
    cluster.create(exporter_pod("n1", port))

    def scrape(lines, **config):
        served[:] = lines
        return check_cluster("dcgm", **config)

    return scrape


@pytest.fixture
def held_card(cluster):
    cluster.create(objects.node("n1"))
    cluster.create(old_pod(POD, "n1"))


def test_counts_that_are_guesses_and_unknown_accelerators_are_named(scrape, cluster):
    undiscovered = {f"{GPU}.count": None, f"{GPU}.product": None}
    for name, resource in ("n1", GPU), ("silent", GPU), ("tpu", "google.com/tpu"):
        cluster.create(objects.node(name, labels=undiscovered, resources={resource: 4}))
    checks = scrape(card_lines())
    assert (checks["dcgm.cards"].status, checks["dcgm.cards"].subjects) == ("warning", ["silent"])
    assert checks["nodes.accelerators"].subjects == ["tpu"]
    assert yaml.safe_load(checks["nodes.accelerators"].paste) == {
        "kubernetes": {"gpu_resources": ["google.com/tpu"]}
    }


@pytest.mark.usefixtures("held_card")
class TestOneCard:
    def test_all_is_well(self, scrape):
        checks = scrape(card_lines(holder=POD))
        assert {check.status for check in checks.values()} == {"ok"}
        assert {"dcgm.exporters", "dcgm.coverage", "dcgm.pod-labels", "dcgm.fields"} <= set(checks)

    @pytest.mark.parametrize("holder", [None, "default/dcgm-exporter-n1", "default/long-gone"])
    def test_no_pod_labels(self, scrape, holder):
        checks = scrape(card_lines(holder=holder))
        found = checks["dcgm.pod-labels"]
        assert (checks.unwell(), found.subjects) == ({"dcgm.pod-labels": "fault"}, [POD])
        assert yaml.safe_load(found.paste) == [{"name": "DCGM_EXPORTER_KUBERNETES", "value": "true"}]

    @pytest.mark.parametrize(
        ("missing", "name", "status"),
        [
            (["DEV_GPU_UTIL", "PROF_GR_ENGINE_ACTIVE"], "activity", "fault"),
            (["PROF_GR_ENGINE_ACTIVE"], "bursts", "warning"),
            (["DEV_DEC_UTIL"], "video", "warning"),
            (["DEV_TOTAL_ENERGY_CONSUMPTION"], "energy", "warning"),
            (["PROF_DRAM_ACTIVE"], "stalled", "warning"),
        ],
    )
    def test_a_missing_field(self, scrape, missing, name, status):
        checks = scrape(card_lines(holder=POD, **dict.fromkeys(missing)))
        assert checks.unwell() == {f"dcgm.fields.{name}": status}
        rows = checks[f"dcgm.fields.{name}"].paste.splitlines()
        assert [row.split(",")[0] for row in rows] == [f"DCGM_FI_{field}" for field in missing]

    def test_without_tensor_activity_one_short_request_cannot_be_seen(self, scrape):
        checks = scrape(card_lines(holder=POD, PROF_PIPE_TENSOR_ACTIVE=None))
        assert checks["dcgm.fields.requests"].paste.startswith("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE,")

    def test_readings_that_contradict_each_other(self, scrape):
        quiet = dict.fromkeys(["DEV_GPU_UTIL", "PROF_GR_ENGINE_ACTIVE", "PROF_PIPE_TENSOR_ACTIVE"], 0)
        drawing = card_lines(holder=POD, labels={"modelName": "Tesla T4"}, **quiet, DEV_POWER_USAGE=65)
        assert scrape(drawing).unwell() == {"dcgm.readings.power": "warning"}
        latched = card_lines(holder=POD, **quiet | {"DEV_GPU_UTIL": 100}, DEV_FB_USED=0)
        assert scrape(latched).unwell() == {"dcgm.readings.memory": "warning"}

    def test_a_rescaled_utilisation_and_the_key_that_mends_it(self, scrape):
        lines = card_lines(holder=POD, DEV_GPU_UTIL=0.8)
        assert (checks := scrape(lines)).unwell() == {"dcgm.fields.scale": "fault"}
        assert scrape(lines, **yaml.safe_load(checks["dcgm.fields.scale"].paste)).unwell() == {}
        assert scrape(card_lines(holder=POD, DEV_GPU_UTIL=1)).unwell() == {}

    def test_scrapes_that_are_too_rare_and_the_key_that_mends_it(self, scrape):
        lines = card_lines(holder=POD)
        assert (checks := scrape(lines, dcgm={"interval": "5m"})).unwell() == {"dcgm.interval": "fault"}
        assert scrape(lines, **yaml.safe_load(checks["dcgm.interval"].paste)).unwell() == {}

    @pytest.mark.parametrize(
        ("lines", "words"),
        [(["node_load1 0.5"], "no GPU field"), (card_lines(holder=POD, timestamp=START_MS), "timestamps")],
    )
    def test_an_answer_of_no_use(self, scrape, lines, words):
        assert (checks := scrape(lines)).unwell() == {"dcgm.exporters": "fault"}
        assert words in checks["dcgm.exporters"].summary

    def test_another_accelerators_series_are_named(self, scrape):
        checks = scrape([*card_lines(holder=POD), 'habanalabs_utilization{UUID="01P0"} 7'])
        assert checks.unwell() == {"dcgm.unread": "warning"}
        assert checks["dcgm.unread"].subjects == ["habanalabs_utilization"]

    def test_a_sample_with_no_device(self, scrape):
        lines = card_lines(holder=POD) + card_lines(labels={"UUID": None})
        assert scrape(lines).unwell() == {"dcgm.format": "warning"}

    def test_exporters_in_another_namespace(self, scrape):
        found = scrape(card_lines(holder=POD), dcgm={"namespace": "gpu-operator"})["dcgm.exporters"]
        assert found.status == "fault"
        assert "dcgm.namespace" in found.remedy

    def test_no_exporter(self, check_cluster):
        assert check_cluster("dcgm").unwell() == {"dcgm.exporters": "fault"}

    def test_one_exporter_of_two_is_down(self, scrape, cluster):
        cluster.create(objects.node("n2"))
        with dead_address() as address:
            cluster.create(exporter_pod("n2", int(address.partition(":")[2])))
            checks = scrape(card_lines(holder=POD))
        assert (checks.unwell(), checks["dcgm.exporters"].subjects) == ({"dcgm.exporters": "warning"}, ["n2"])

    def test_a_tainted_node_with_no_exporter(self, scrape, cluster):
        cluster.create(objects.node("n2", spec={"taints": [{"key": "team", "effect": "NoSchedule"}]}))
        cluster.create(objects.node("cordoned", spec={"unschedulable": True}))
        found = scrape(card_lines(holder=POD))["dcgm.coverage"]
        assert (found.status, found.subjects) == ("warning", ["n2"])
        assert yaml.safe_load(found.paste) == [{"key": "team", "operator": "Exists"}]

    def test_samples_that_belong_to_no_node(self, scrape, exporter):
        urls = [f"http://127.0.0.1:{exporter[0]}/metrics"]
        found = scrape(card_lines("3f2a9c"), dcgm={"urls": urls})["dcgm.placement"]
        assert found.status == "fault"
        assert "NODE_NAME" in found.paste


def test_a_pod_that_has_just_started_needs_no_label_yet(scrape, cluster):
    cluster.create(objects.node("n1"))
    cluster.create(objects.pod(POD, "n1"))
    assert scrape(card_lines())["dcgm.pod-labels"].status == "skipped"


def test_a_shared_card_names_one_pod_and_only_if_its_resource_is_listed(scrape, cluster):
    shared = f"{GPU}.shared"
    cluster.create(objects.node("n1", labels={f"{GPU}.replicas": "4"}, resources={shared: 4}))
    for name in (POD, "default/other"):
        cluster.create(old_pod(name, "n1", {shared: 1}))
    checks = scrape(card_lines(holder=POD))
    found = checks["dcgm.time-slicing"]
    assert (checks.unwell(), found.subjects) == ({"dcgm.time-slicing": "warning"}, ["default/other"])
    assert "leaves 1 of 2 pods unnamed" in found.summary
    assert {"name": "KUBERNETES_VIRTUAL_GPUS", "value": "true"} in yaml.safe_load(found.paste)
    assert scrape(card_lines(holder=POD) + card_lines(holder="default/other")).unwell() == {}
    variables = yaml.safe_load(scrape(card_lines())["dcgm.pod-labels"].paste)
    assert {"name": "NVIDIA_RESOURCE_NAMES", "value": shared} in variables


def test_time_slicing_that_no_label_shows(scrape, cluster):
    cluster.create(objects.node("n1", 4, labels={f"{GPU}.count": None}))
    for name in (POD, "default/b", "default/c"):
        cluster.create(old_pod(name, "n1"))
    checks = scrape(card_lines(holder=POD))
    assert "leaves 2 of 3 pods unnamed" in checks["dcgm.time-slicing"].summary
    assert checks["dcgm.pod-labels"].status == "ok"


def test_amds_partitions(scrape, cluster):
    labels = dict.fromkeys([f"{GPU}.count", f"{GPU}.product"])
    cluster.create(objects.node("n1", labels=labels, resources={"amd.com/gpu": 2}))
    cluster.create(old_pod(POD, "n1", {"amd.com/gpu": 1}))

    def lines(holder):
        parts = (amd.device_labels("n1", 0, each, "dpx", n) for n, each in enumerate([None, holder]))
        return [line for part in parts for line in amd.device_lines(part, 50)]

    def unwell(checks):
        return {name for name in checks.unwell() if name.startswith("dcgm")} - {"dcgm.fields.point-readings"}

    assert unwell(scrape(lines(POD))) == set()
    checks = scrape([line for line in lines(None) if "gfx_busy" not in line])
    assert unwell(checks) == {"dcgm.pod-labels", "dcgm.fields.activity.amd"}
    assert checks["dcgm.fields.activity.amd"].paste == '"GPU_GFX_BUSY_INSTANTANEOUS",'
    assert "DCGM_" not in repr(checks)


def test_a_whole_card_from_dra_needs_no_label(scrape, cluster):
    cluster.create(dra.bare_node())
    cluster.create(dra.resource_slice(dra.card(0)))
    pod = cluster.create(dra.claimant(POD, "gpu") | {"status": old_pod(POD, "n1")["status"]})
    claim = cluster.create(dra.claim("default/gpu"))
    cluster.patch(claim, {"status": dra.allocation(["gpu-0"], [pod])}, "status")
    checks = scrape(card_lines())
    assert checks.unwell() == {}
    assert "1 GPU pod" in checks["nodes"].summary


def test_a_mig_instance_needs_a_profiling_field(scrape, cluster):
    cluster.create(objects.node("n1", resources={"nvidia.com/mig-1g.5gb": 7}))
    labels = {"GPU_I_ID": 7, "GPU_I_PROFILE": "1g.5gb"}
    checks = scrape(card_lines(labels=labels, DEV_GPU_UTIL=0, PROF_GR_ENGINE_ACTIVE=None))
    assert checks.unwell() == {"dcgm.fields.mig": "fault"}


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("url", ["u:{0}@{1}/metrics?key={0}", "u:a {0}@{1}/", "{1}/?{0}"])
def test_credentials_in_a_url_are_not_shown(check, url, status):
    with echoing(status) as address:
        checks = check("dcgm", dcgm={"urls": ["http://" + url.format(SECRET, address)]})
    assert checks["dcgm.exporters"].status == "fault"
    assert address in checks["dcgm.exporters"].summary


@pytest.mark.parametrize(
    ("name", "cards", "holder", "lacks"),
    [
        ("cncf-upcloud-l40s-scrape", 1, None, {}),
        ("runai-a100-mig-off-scrape-1", 1, None, {}),
        ("runai-a100-mig-3-instances", 1, None, {}),
        ("runai-a100-mig-idle-instance", 1, None, {}),
        ("runai-a100-mig-on-no-instances", 1, None, {}),
        ("runai-t4-reservation-pod", 2, None, {}),
        # Cut to four fields by its publisher.
        (
            "aicr-h100-scrape-partial",
            8,
            "dynamo-workload/vllm-agg-0-vllmdecodeworker-s65j5",
            dict.fromkeys(["bursts", "video", "energy", "stalled"], "warning"),
        ),
    ],
)
def test_real_captures(scrape, cluster, test_data, name, cards, holder, lacks):
    cluster.create(objects.node("n1", cards))
    if holder:
        cluster.create(objects.kube("v1", "Namespace", holder.partition("/")[0]))
        cluster.create(old_pod(holder, "n1"))
    checks = scrape((test_data / "dcgm" / f"{name}.prom").read_text().splitlines())
    assert checks.unwell() == {f"dcgm.fields.{lack}": status for lack, status in lacks.items()}
    assert checks["dcgm.pod-labels"].status == ("ok" if holder else "skipped")


def test_a_real_capture_with_no_pod_labels_from_a_card_that_is_held(scrape, held_card, test_data):
    lines = (test_data / "dcgm" / "cncf-upcloud-l40s-scrape.prom").read_text().splitlines()
    assert scrape(lines).unwell() == {"dcgm.pod-labels": "fault"}
