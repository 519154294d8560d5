import pytest

from connectors.kubernetes.inventory import inventory
from connectors.kubernetes.nodes import node_record
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.requests import gpu_requests
from schemas.records.lifecycle import Pool
from tests.support.objects import GPU, container, node, pod

SHARED, MIG_1G, MIG_3G = f"{GPU}.shared", "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
A100 = "NVIDIA-A100-SXM4-40GB"
TYPE = "node.kubernetes.io/instance-type"
GKE = "cloud.google.com/gke-"


def gfd(count, product=A100, replicas=1):
    return {f"{GPU}.count": str(count), f"{GPU}.product": product, f"{GPU}.replicas": str(replicas)}


def count(labels, allocatable, capacity=None):
    obj = node("n1", resources=allocatable)
    obj["metadata"]["labels"] = labels
    obj["status"]["capacity"] |= capacity or {}
    found = inventory(parse_object(obj))
    return found.cards, {name: pool for name, pool in found.pools.items() if pool.allocatable}


SETUPS = {
    "plain": (gfd(8), 8, {GPU: Pool(8, 8)}),
    "shared": (gfd(2, f"{A100}-SHARED", 4), 2, {GPU: Pool(8, 2, 4)}),
    "renamed": (gfd(2, A100, 4), 2, {SHARED: Pool(8, 2, 4)}),
    "one card of two renamed": (gfd(2, A100, 4), 2, {GPU: Pool(1, 1), SHARED: Pool(4, 1, 4)}),
    "MIG single": (gfd(14, f"{A100}-MIG-1g.5gb"), 2, {GPU: Pool(14, 14, 1, 1)}),
    "MIG single, shared": (gfd(4, f"{A100}-MIG-3g.20gb-SHARED", 2), 2, {GPU: Pool(8, 4, 2, 3)}),
    "MIG mixed": (gfd(2), 2, {GPU: Pool(1, 1), MIG_1G: Pool(2, 2, 1, 1), MIG_3G: Pool(1, 1, 1, 3)}),
    "MIG mixed, every card": (gfd(2, A100, 0), 2, {MIG_3G: Pool(2, 2, 1, 3)}),
    "MIG mixed, shared": (gfd(1, A100, 0) | {f"{MIG_1G}.replicas": "2"}, 1, {MIG_1G: Pool(14, 7, 2, 1)}),
    "MIG with media engines": (gfd(1, A100, 0), 1, {f"{MIG_1G}.me": Pool(1, 1, 1, 1)}),
    "two models": (gfd(1), 3, {GPU: Pool(3, 3)}),
    "counted as none": (gfd(0), 0, {}),
    "no labels": ({}, 4, {GPU: Pool(4, 4)}),
    "no device plugin": ({TYPE: "p4d.24xlarge"}, 8, {}),
    "shared, by instance type": ({TYPE: "g5.xlarge"}, 1, {GPU: Pool(4, 1, 4, is_inferred=True)}),
    "shared, unknown to discovery": (gfd(1) | {TYPE: "g5.xlarge"}, 1, {GPU: Pool(4, 1, 4, is_inferred=True)}),
    "the node outranks the table": (gfd(4) | {TYPE: "g5.xlarge"}, 4, {GPU: Pool(4, 4)}),
    "Karpenter": ({"karpenter.k8s.aws/instance-gpu-count": "4"}, 4, {}),
    "another maker": (
        {
            "karpenter.k8s.aws/instance-gpu-count": "4",
            "karpenter.k8s.aws/instance-gpu-manufacturer": "habana",
        },
        0,
        {},
    ),
    "GKE shared": ({f"{GKE}max-shared-clients-per-gpu": "3"}, 2, {GPU: Pool(6, 2, 3)}),
    "GKE MIG": ({f"{GKE}gpu-partition-size": "2g.10gb"}, 2, {GPU: Pool(6, 6, 1, 2)}),
    "a label that is no number": (gfd("many", A100, "-1"), 2, {GPU: Pool(2, 2)}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_cards_and_pools(setup):
    labels, cards, pools = SETUPS[setup]
    assert count(labels, {name: pool.allocatable for name, pool in pools.items()}) == (cards, pools)


def test_an_invalid_mig_layout_is_counted_by_the_machine():
    invalid = gfd(0, f"{A100}-MIG-INVALID", 0)
    assert count(invalid, {GPU: 0}, {GPU: "56"}) == (1, {})  # a guess, so that the node has a row
    assert count(invalid | {TYPE: "p4d.24xlarge"}, {GPU: 0}, {GPU: "56"}) == (8, {})


def test_an_unhealthy_card_still_counts():
    assert count({}, {GPU: 7}, {GPU: "8"}) == (8, {GPU: Pool(7, 8)})


def test_resources_of_an_earlier_layout_do_not_count():
    assert count(gfd(1, A100, 0), {MIG_1G: 7, MIG_3G: 0}, {MIG_3G: "2"}) == (1, {MIG_1G: Pool(7, 7, 1, 1)})
    assert count(gfd(2, f"{A100}-SHARED", 4), {GPU: 8, SHARED: 0}) == (2, {GPU: Pool(8, 2, 4)})


PROFILES = {
    A100: "1g.5gb 1g.5gb.me 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    "NVIDIA-A100-SXM4-80GB": "1g.10gb 1g.10gb.me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    "NVIDIA-H100-80GB-HBM3": "1g.10gb 1g.10gb.me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    "NVIDIA-H100-NVL": "1g.12gb 1g.12gb.me 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    "NVIDIA-H200": "1g.18gb 1g.18gb.me 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    "NVIDIA-B200": "1g.23gb 1g.23gb.me 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
    "NVIDIA-GB200": "1g.24gb 1g.24gb.me 1g.47gb 2g.47gb 3g.93gb 4g.93gb 7g.186gb",
    "NVIDIA-A30": "1g.6gb 1g.6gb.me 2g.12gb 2g.12gb.me 4g.24gb",
    "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition": "1g.24gb 1g.24gb.me 2g.48gb 2g.48gb.me 4g.96gb",
}


@pytest.mark.parametrize("model", PROFILES)
def test_eight_cards_of_each_mig_profile(model):
    profiles = PROFILES[model].split()
    card_slices, most = (7, (7, 1, 4, 3, 2, 1, 1)) if len(profiles) == 7 else (4, (4, 1, 2, 1, 1))
    for profile, per_card in zip(profiles, most, strict=True):
        units = 8 * per_card
        found = inventory(parse_object(node("n1", units, labels=gfd(units, f"{model}-MIG-{profile}"))))
        assert found[:4] == (8, card_slices, {GPU: Pool(units, units, 1, int(profile[0]))}, model), profile


def init(units):
    return container({GPU: units})


def sidecar(units):
    return container({GPU: units}, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [init(1), init(2), {"name": "no-resources"}]}, {GPU: 3}),
        ({"initContainers": [init(4), init(2)]}, {GPU: 4}),
        ({"initContainers": [init(1)]}, {GPU: 1}),
        ({"initContainers": [sidecar(2)]}, {GPU: 3}),
        ({"initContainers": [sidecar(1), init(4)]}, {GPU: 5}),
        ({"initContainers": [init(4), sidecar(1)]}, {GPU: 4}),
        ({"initContainers": [init(4)], "overhead": {GPU: "1", "cpu": "250m"}}, {GPU: 5}),
        ({"initContainers": [container({MIG_1G: 2})]}, {GPU: 1, MIG_1G: 2}),
        ({"containers": [{"resources": {"requests": {SHARED: "1k", "memory": "1Gi"}}}]}, {SHARED: 1000}),
        ({"containers": [container({GPU: 0, "nvidia.com/hostdev": 1, "nvidia.com/gpumem": 9})]}, {}),
    ],
)
def test_effective_requests(spec, expected):
    obj = pod("ml/train", "n1")
    obj["spec"] |= spec
    assert gpu_requests(parse_object(obj)) == expected


@pytest.mark.parametrize("amount", ["500m", "-1", "1e9", "two"])
def test_a_bad_amount_names_its_resource(amount):
    with pytest.raises(ValueError, match=f"{GPU} must be a whole number"):
        parse_object(pod("ml/train", "n1", {GPU: amount}))


def record(labels, spec=None):
    return node_record(parse_object(node("n1", 4, labels=labels, spec=spec)), None)


@pytest.mark.parametrize(
    ("labels", "capacity_type"),
    [
        ({"karpenter.sh/capacity-type": "spot"}, "spot"),
        ({"eks.amazonaws.com/capacityType": "ON_DEMAND"}, "on-demand"),
        ({f"{GKE}spot": "true"}, "spot"),
    ],
)
def test_what_tells_one_machine_from_the_next(labels, capacity_type):
    found = record(labels | {"topology.kubernetes.io/region": "r1"}, {"providerID": "aws:///i-1"})
    assert (found.capacity_type, found.region, found.provider_id) == (capacity_type, "r1", "aws:///i-1")


@pytest.mark.parametrize(
    ("spec", "schedulable"),
    [
        ({"taints": [{"key": GPU}]}, True),
        ({"unschedulable": True}, False),
        ({"taints": [{"key": "karpenter.sh/disrupted"}]}, False),
    ],
)
def test_cordons(spec, schedulable):
    assert record({}, spec).schedulable is schedulable
