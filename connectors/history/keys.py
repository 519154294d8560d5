"""Undoes what kube-state-metrics does to names. That loses detail, so a key must be known to be found."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

from connectors.kubernetes.cluster_autoscaler import SAFE_TO_EVICT, SCALE_DOWN_DISABLED
from connectors.kubernetes.owners.chain import JOB_SET, LEADER_WORKER_SET
from connectors.kubernetes.owners.minimums import KNATIVE_REVISION, MIN_SCALE
from connectors.kubernetes.owners.objects import INFERENCE_SERVICE
from connectors.kubernetes.sharing import fractions
from connectors.kubernetes.sharing.registers import LAYERS
from connectors.prices.labels import TRAITS
from schemas.records.ownership import EXEMPT, EXEMPT_UNTIL, FRAMEWORK, PERSON, SNOOZE_REASON, SNOOZE_UNTIL
from schemas.records.scheduling import GPU, HOSTNAME, is_gpu

# The labels, annotations and resources that the Kubernetes connector reads, whatever the config says.
_READ = (
    *(key for keys in TRAITS.values() for key in keys),
    *(EXEMPT, EXEMPT_UNTIL, FRAMEWORK, PERSON, SNOOZE_REASON, SNOOZE_UNTIL, HOSTNAME),
    *(f"{GPU}.{name}" for name in ("count", "memory", "present", "product", "replicas", "sharing-strategy")),
    "nvidia.com/mps.capable",
    *(f"karpenter.k8s.aws/instance-gpu-{name}" for name in ("count", "manufacturer", "memory", "name")),
    *(f"eks.amazonaws.com/instance-gpu-{name}" for name in ("count", "manufacturer", "memory", "name")),
    *(f"cloud.google.com/gke-{name}" for name in ("gpu-partition-size", "gpu-sharing-strategy", "spot")),
    "cloud.google.com/gke-max-shared-clients-per-gpu",
    "cloud.google.com/gke-preemptible",
    "cloud.google.com/gke-provisioning",
    "eks.amazonaws.com/capacityType",
    "kubernetes.azure.com/priority",
    "kubernetes.azure.com/scalesetpriority",
    "karpenter.sh/capacity-type",
    "karpenter.sh/do-not-disrupt",
    "karpenter.sh/initialized",
    *("pod-template-hash", JOB_SET, LEADER_WORKER_SET),
    "hub.jupyter.org/username",
    *(SAFE_TO_EVICT, SCALE_DOWN_DISABLED, INFERENCE_SERVICE, *MIN_SCALE, KNATIVE_REVISION),
    *fractions.ANNOTATIONS,
    *("gpu-fraction-num-devices", "runai-gpu-group"),
    *(resource for layer in LAYERS for resource in layer.resources),
    *(f"amd.com/gpu.{name}" for name in ("product-name", "compute-memory-partition")),
    *(f"karpenter.azure.com/sku-gpu-{name}" for name in ("count", "manufacturer")),
    "notebook-name",
    "notebooks.kubeflow.org/workspace-name",
    "argocd.argoproj.io/instance",
    "argocd.argoproj.io/tracking-id",
    "kustomize.toolkit.fluxcd.io/name",
    "kustomize.toolkit.fluxcd.io/reconcile",
    "helm.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/namespace",
    "helm.toolkit.fluxcd.io/driftDetection",
)
_NVIDIA = "nvidia_com_"
_DOMAIN = re.compile(r"(.+?_(?:com|io|sh|ai|org|net|dev))_(.+)")
# What an underscore most likely stood for, after each domain. Elsewhere it is a hyphen.
_SEPARATORS = {"nvidia.com": ".", "amd.com": "_"}
_OF_A_GROUP = "runai_gpu_group_"  # KAI gives a pod one label for each of its cards


class Keys:
    def __init__(self, more: Iterable[str], gpu_resources: Collection[str] = ()) -> None:
        """`more` are keys, and `gpu_resources` the config's."""
        self._gpu_resources = gpu_resources
        self._by_sanitised: dict[str, list[str]] = defaultdict(list)
        for key in sorted({*_READ, *more, *gpu_resources}):
            self._by_sanitised[sanitised(key)].append(key)
        self.resource = cache(self._resource)

    def restore(self, labels: dict[str, str], prefix: str) -> dict[str, str]:
        """Those of a series' labels that start so. A key that is not known stays as it came."""
        if not labels:
            return {}
        found = {name.removeprefix(prefix): text for name, text in labels.items() if name.startswith(prefix)}
        return {key: text for name, text in found.items() for key in self._originals(name)}

    def is_gpu(self, resource: str) -> bool:
        return is_gpu(name := self.resource(resource)) or name in self._gpu_resources

    def _resource(self, name: str) -> str:
        return self._by_sanitised.get(sanitised(name), [resource_name(name)])[0]

    def _originals(self, name: str) -> list[str]:
        if name.startswith(_OF_A_GROUP):
            return ["runai-gpu-group/" + name.removeprefix(_OF_A_GROUP).replace("_", "-")]
        is_of_mig = name.startswith(f"{_NVIDIA}mig_")  # such as nvidia.com/mig-1g.10gb.replicas
        return self._by_sanitised.get(name) or [resource_name(name) if is_of_mig else name]


def sanitised(key: str) -> str:
    return re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"[^a-zA-Z0-9_]", "_", key)).lower()


def resource_name(name: str) -> str:
    if not (parts := _DOMAIN.fullmatch(name)):
        return name
    domain = parts[1].replace("_", ".")
    return f"{domain}/{re.sub('^mig_', 'mig-', parts[2]).replace('_', _SEPARATORS.get(domain, '-'))}"
