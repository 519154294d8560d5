"""Runs Kueue on a cluster, and makes the objects that its plays share."""

import base64
import json
import os
from contextlib import contextmanager

from tests.controllers.build import KUEUE, manifests
from tests.support.objects import GPU, kube, node
from tests.support.processes import Server, free_ports
from tests.support.queues import V1BETA2

_MODULE = "sigs.k8s.io/kueue"
_CONVERTED = ("LocalQueue", "ClusterQueue", "Cohort", "Workload", "MultiKueueCluster")  # as it is shipped
_OWN_HOOKS = ("clusterqueue", "cohort", "resourceflavor", "workload")
_CERTIFICATES = "/etc/kueue/metrics/certs"  # where it insists on a pair, so it gets an /etc of its own
_WITH_OWN_ETC = (
    f"mount -t tmpfs none /etc && mkdir -p {_CERTIFICATES} && "
    f'cp server.pem {_CERTIFICATES}/tls.crt && cp server.key {_CERTIFICATES}/tls.key && exec "$@"'
)


@contextmanager
def run_kueue(cluster, frameworks=("batch/job",)):
    """Its webhooks use the API server's certificate, which is for 127.0.0.1."""
    hook_port, health_port = free_ports(2)
    authority = base64.b64encode((cluster.folder / "ca.pem").read_bytes()).decode()

    def client(path):
        return {"url": f"https://127.0.0.1:{hook_port}{path}", "caBundle": authority}

    crds = manifests(_MODULE, "config/components/crd/bases/*.yaml")
    for crd in (each for each in crds if each["spec"]["names"]["kind"] in _CONVERTED):
        hook = {"clientConfig": client("/convert"), "conversionReviewVersions": ["v1"]}
        crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": hook}
    cluster.install(crds)
    cluster.create(kube("v1", "Namespace", "kueue-system"))
    kinds = {*_OWN_HOOKS, *(each.rpartition("/")[2] for each in frameworks)}
    for hooks in manifests(_MODULE, "config/components/webhook/manifests.yaml"):
        hooks["webhooks"] = [
            hook | {"clientConfig": client(hook["clientConfig"]["service"]["path"]), "timeoutSeconds": 30}
            for hook in hooks["webhooks"]
            if hook["name"][1:].partition(".")[0] in kinds  # such as mjob.kb.io
        ]
        cluster.create(hooks)
    config = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{health_port}"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": hook_port, "certDir": _CERTIFICATES},
        "internalCertManagement": {"enable": False},
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"qps": 500, "burst": 1000},
        "featureGates": {"VisibilityOnDemand": False},
        "integrations": {"frameworks": frameworks},
    }
    (cluster.folder / "kueue.json").write_text(json.dumps(config))
    command = ["unshare", "--mount", "sh", "-c", _WITH_OWN_ETC, "sh", KUEUE, "--config=kueue.json"]
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig), "GOGC": "400"}

    def answers():
        return cluster.create(kube(V1BETA2, "ResourceFlavor", "probe"))

    with Server(command, cluster.folder / "kueue.log", answers, cwd=cluster.folder, env=environment):
        yield


def gpu_node(name, labels, cards=8, cpus=64):
    resources = {"cpu": cpus, "memory": "512Gi", "pods": 110, "ephemeral-storage": "900Gi", GPU: cards}
    return node(name, cards, labels=labels, resources=resources)


def gpu_queue(name, quotas, **spec):
    """A ClusterQueue. `quotas` has the GPUs of each flavor, and CPU and memory are never short."""
    plenty = {"cpu": 10_000, "memory": "100Ti"}
    flavors = [
        {
            "name": flavor,
            "resources": [{"name": k, "nominalQuota": v} for k, v in (plenty | {GPU: gpus}).items()],
        }
        for flavor, gpus in quotas.items()
    ]
    group = {"coveredResources": [*plenty, GPU], "flavors": flavors}
    return kube(
        V1BETA2, "ClusterQueue", name, spec={"namespaceSelector": {}, "resourceGroups": [group]} | spec
    )


def kueues_word(workload):
    """Its QuotaReserved condition, or None if Kueue has not tried it."""
    conditions = workload.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == "QuotaReserved"), None)
