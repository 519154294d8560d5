"""Reads a document as the class of its kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from common.ids import derive_id
from connectors.kubernetes import cluster_autoscaler
from connectors.kubernetes.dra.objects import CLASSES as DRA_CLASSES
from connectors.kubernetes.gangs import groups
from connectors.kubernetes.interning import slim
from connectors.kubernetes.karpenter.objects import CLASSES as KARPENTER_CLASSES
from connectors.kubernetes.kueue.objects import CLASSES as KUEUE_CLASSES
from connectors.kubernetes.objects import NodeObject, Object, PodObject
from connectors.kubernetes.owners.objects import SCALABLE, OwnerObject, Scalable, read_fields
from connectors.kubernetes.requests import effective_requests, gpu_units, spec_as_held
from connectors.kubernetes.sharing import fractions
from schemas.records.gpu_resources import CONFIGURED_PREFIX
from schemas.records.quantities import to_resources
from schemas.records.scheduling import is_gpu
from schemas.settings.owner_kinds import BUILT_IN, OwnerKind

_KEPT_ANNOTATIONS = (
    "fallow/",
    "argocd.argoproj.io/tracking-id",
    "kustomize.toolkit.fluxcd.io/",
    "helm.toolkit.fluxcd.io/",
    "hub.jupyter.org/username",
    "karpenter.sh/",
    "kueue.x-k8s.io/",
    *groups.ANNOTATIONS,
    *fractions.ANNOTATIONS,
    "controller.kubernetes.io/pod-deletion-cost",
    cluster_autoscaler.ANNOTATIONS,
    "autoscaling.keda.sh/paused",
    "autoscaling.knative.dev/min",
    "serving.kserve.io/autoscalerClass",
    "ray.io/kuberay-version",
    "notebooks.kubeflow.org/creator",
    "notebooks.kubeflow.org/last-activity",
)

_CLASSES: dict[str, type[Object]] = {
    "Pod": PodObject,
    "Node": NodeObject,
    "PriorityClass": groups.PriorityClassObject,
    **dict.fromkeys(SCALABLE, Scalable),
    **DRA_CLASSES,
    **KARPENTER_CLASSES,
    **KUEUE_CLASSES,
}
Table = Mapping[str, OwnerKind]
BUILT_IN_TABLE: Table = {each.kind: each for each in BUILT_IN}
_LABELS = ("metadata", "nodeSelector", "nodeLabels", "matchLabels")
_NAMESPACED = (
    "Pod",
    "Workload",
    "LocalQueue",
    "PodGroup",
    "PodDisruptionBudget",
    "ResourceClaim",
    "ResourceClaimTemplate",
)


def parse_object(
    document: Any, kind: str | None = None, table: Table = BUILT_IN_TABLE, gpu_resources: Sequence[str] = ()
) -> Object:
    """Raises ValueError, naming the field. Items of a list from the API have no `kind` of their own.

    `table` says which fields of an owner to keep, and `gpu_resources` are the config's.
    """
    if not isinstance(document, dict):
        raise ValueError("a Kubernetes object must be a mapping")
    document = {"kind": kind} | document
    if names := {name: CONFIGURED_PREFIX + name for name in gpu_resources if not is_gpu(name)}:
        document = _renamed(document, names)
    try:
        parsed = msgspec.convert(document, _class_of(document))
    except msgspec.ValidationError:  # the search for nulls takes longer than all the rest
        parsed = msgspec.convert(_without_nulls(document), _class_of(document))
    metadata = parsed.metadata
    if parsed.kind in _NAMESPACED:
        metadata.namespace = metadata.namespace or "default"
    metadata.uid = metadata.uid or derive_id(
        parsed.kind, metadata.namespace, metadata.name, parsed.created_ms
    )
    metadata.annotations = kept_annotations(metadata.annotations)
    # Checked now, so that a bad amount is a fault of this object and of nothing later.
    parsed.check()
    if isinstance(parsed, NodeObject):
        status = parsed.status
        gpu_units(status.capacity), gpu_units(status.allocatable), to_resources(status.allocatable)
        cluster_autoscaler.date_taints(parsed)
    elif isinstance(parsed, PodObject):
        effective_requests(spec_as_held(parsed))
    elif isinstance(parsed, OwnerObject):
        # One that was parsed before, and then written down, brings its own.
        parsed.fields = read_fields(document, table.get(parsed.kind)) | parsed.fields
    slim(parsed)
    return parsed


def kept_annotations(annotations: dict[str, str]) -> dict[str, str]:
    """`owner` is Kubeflow's, on the namespace of a profile."""
    return {
        key: text for key, text in annotations.items() if key.startswith(_KEPT_ANNOTATIONS) or key == "owner"
    }


def _class_of(document: dict[str, Any]) -> type[Object]:
    kind, group = str(document["kind"]), str(document.get("apiVersion") or "").partition("/")[0]
    found = groups.CLASSES.get((group, kind)) or _CLASSES.get(kind, OwnerObject)
    return OwnerObject if group and found.groups and group not in found.groups else found


def _renamed(value: Any, names: dict[str, str], depth: int = 12) -> Any:
    """A resource is a key among amounts, or the `name` of a quota. Labels and taints may share its name."""
    if depth and isinstance(value, list):
        return [_renamed(item, names, depth) if isinstance(item, dict) else item for item in value]
    if not (depth and isinstance(value, dict)):
        return value
    renamed = {
        names.get(key, key): item if key in _LABELS else _renamed(item, names, depth - 1)
        for key, item in value.items()
    }
    is_quota = isinstance(name := value.get("name"), str) and name in names
    return renamed | {"name": names[value["name"]]} if is_quota else renamed


def _without_nulls(value: Any, depth: int = 12) -> Any:
    """Serialisers write an empty field as null. Nothing that Fallow reads lies deeper than `depth`."""
    if depth and isinstance(value, dict):
        return {
            key: _without_nulls(item, depth - 1)
            for key, item in value.items()
            if item is not None and key != "managedFields"
        }
    if depth and isinstance(value, list):
        return [_without_nulls(item, depth) if isinstance(item, dict) else item for item in value]
    return value
