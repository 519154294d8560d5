"""Runs Karpenter on a cluster, with its provider of simulated nodes."""

import json
import os
from contextlib import contextmanager

from tests.controllers.build import KARPENTER, manifests
from tests.controllers.isolation import require_isolation
from tests.support.objects import GPU, kube
from tests.support.processes import Server, free_ports, open_url

TYPE = "node.kubernetes.io/instance-type"
_TYPES = {"g5.xlarge": (1, 1.006), "m5.xlarge": (0, 0.192)}  # cards, and the price of an hour
PRICES = [{"match": {TYPE: name}, "node_hour": price} for name, (_, price) in _TYPES.items()]
_MODULE = "sigs.k8s.io/karpenter"
_NODE_CLASS = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"}


def _one_of(key, *values):
    return {"key": key, "operator": "In", "values": values}


# With any other capacity type allowed, a replacement makes the provider panic.
_ON_DEMAND = _one_of("karpenter.sh/capacity-type", "on-demand")


@contextmanager
def run_karpenter(cluster):
    """Yields the path of its log."""
    require_isolation()
    cluster.install([crd for api in ("pkg", "kwok") for crd in manifests(_MODULE, f"{api}/apis/crds/*.yaml")])
    node_class = f"{_NODE_CLASS['group']}/v1alpha1", _NODE_CLASS["kind"], _NODE_CLASS["name"]
    cluster.create(kube(*node_class, spec={"nodeRegistrationDelay": "5s"}))
    types, log = cluster.folder / "instance-types.json", cluster.folder / "karpenter.log"
    types.write_text(json.dumps([_instance_type(name, *rest) for name, rest in _TYPES.items()]))
    metrics_port, health_port = free_ports(2)
    arguments = [
        "--disable-leader-election",
        f"--metrics-port={metrics_port}",
        f"--health-probe-port={health_port}",
        f"--instance-types-file-path={types}",
        f"--log-output-paths={log}",
    ]
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig), "GOGC": "400"}

    def is_ready():
        with open_url(f"http://127.0.0.1:{health_port}/readyz"):
            return True

    with Server([KARPENTER, *arguments], cluster.folder / "karpenter.out", is_ready, env=environment):
        yield log


def node_pool(name, types, **disruption):
    """Its nodes have the label `scene`, with its name."""
    spec = {"nodeClassRef": _NODE_CLASS, "requirements": [_one_of(TYPE, *types), _ON_DEMAND]}
    template = {"metadata": {"labels": {"scene": name}}, "spec": spec}
    return kube("karpenter.sh/v1", "NodePool", name, spec={"template": template, "disruption": disruption})


def _instance_type(name, cards, price):
    where = [_ON_DEMAND, _one_of("topology.kubernetes.io/zone", "us-east-1a")]
    resources = {"cpu": "4", "memory": "16Gi", "ephemeral-storage": "20Gi"}
    return {
        "name": name,
        "architecture": "amd64",
        "operatingSystems": ["linux"],
        "resources": resources | ({GPU: str(cards)} if cards else {}),
        "offerings": [{"Price": price, "Available": True, "Requirements": where}],
    }
