import csv
from decimal import Decimal

import pytest

from connectors.prices import price_of
from fallow.config import load_settings
from tests.support.command import write_config

TYPE, REGION = "node.kubernetes.io/instance-type", "topology.kubernetes.io/region"
SPOT = {"cloud.google.com/gke-spot": "true"}
T4 = {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"}


@pytest.fixture
def price(tmp_path):
    def find(kind, labels, cards=1, **config):
        return price_of({TYPE: kind} | labels, cards, 0, load_settings(write_config(tmp_path, **config), {}))

    return find


@pytest.mark.parametrize(
    ("kind", "labels", "cards", "amount", "name"),
    [
        ("a3-highgpu-8g", {REGION: "europe-west4"}, 8, "112.540479", ", GCP on-demand list, europe-west4"),
        ("a3-highgpu-8g", {REGION: "us-central1"} | SPOT, 8, "50.609541", ", GCP spot list, us-central1"),
        ("a3-highgpu-8g", {"topology.kubernetes.io/zone": "europe-west4-b"}, 8, "112.540479", "europe-west4"),
        ("a3-highgpu-8g", {REGION: "mars-north1"}, 8, "88.49", "us-central1, 2026-07-30"),
        ("standard_nc24ads_a100_v4", {REGION: "westeurope"}, 1, "4.775", "Azure on-demand list, westeurope"),
        ("Standard_NC24ads_A100_v4", {"kubernetes.azure.com/priority": "spot"}, 1, "3.673", "on-demand"),
        ("ml.p5.48xlarge", {REGION: "us-west-2"}, 8, "55.04", "ml.p5.48xlarge as p5.48xlarge, AWS"),
        ("n1-standard-8", T4, 2, "1.079998", "n1-standard-8 with 2 T4, GCP on-demand list, us-central1"),
        ("n1-standard-8", T4 | SPOT, 2, "0.35402", "spot"),
        (
            "n1-highmem-4",
            {REGION: "europe-west4", "modelName": "Tesla V100-SXM2-16GB"},
            1,
            "2.740472",
            "V100",
        ),
        ("custom-2-4096", T4, 1, "0.4341785", "T4"),
    ],
)
def test_a_list_price_is_an_estimate_and_says_where_it_is_from(price, kind, labels, cards, amount, name):
    found = price(kind, labels, cards)
    assert (found.node_hour, found.source, found.list_price) == (amount, "list", True)
    assert name in found.name


@pytest.mark.parametrize(
    ("kind", "labels"), [("n1-standard-8", {}), ("n1-vcpu", T4), ("n1-t4", T4), ("a4-highgpu-8g", {})]
)
def test_a_machine_is_never_priced_without_its_cards(price, kind, labels):
    assert price(kind, labels) is None


def test_a_rule_of_ones_own_wins_over_the_lists_spot_price(price):
    found = price("g2-standard-4", SPOT, prices=[{"node_hour": 9}])
    assert (found.node_hour, found.source, found.purchase) == ("9", "config", "spot")


@pytest.mark.parametrize("match", [{"modelName": "Tesla T4"}, {"nvidia.com/gpu.product": "Tesla-T4"}])
def test_a_rule_matches_on_the_exporters_model(price, match):
    labels = {"modelName": "Tesla T4", "nvidia.com/gpu.product": "Tesla-T4-SHARED"}
    assert price("", labels, 2, prices=[{"match": match, "gpu_hour": 3}]).node_hour == "6"


def test_every_price_is_its_sources(test_data, tmp_path):
    settings = load_settings(write_config(tmp_path), {})
    for name in ("aws-gpu-prices.csv", "stacks/gcp-gpu-prices.csv", "stacks/azure-gpu-prices.csv"):
        for row in csv.DictReader((test_data / name).read_text().splitlines()):
            for column, more in ("usd_per_hour", {}), ("usd_per_hour_spot", SPOT):
                if row.get(column):
                    found = price_of(
                        {TYPE: row["instance_type"], REGION: row["region"]} | more, 1, 0, settings
                    )
                    assert Decimal(found.node_hour) == Decimal(row[column])
