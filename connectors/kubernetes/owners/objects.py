"""The parts of workloads and autoscalers that Fallow reads."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from connectors.kubernetes.objects import Object, Part
from schemas.records.ownership import (
    EXEMPT,
    EXEMPT_UNTIL,
    FRAMEWORK,
    PERSON,
    SNOOZE_REASON,
    SNOOZE_SET,
    SNOOZE_UNTIL,
)
from schemas.settings.owner_kinds import OwnerKind

INFERENCE_SERVICE = "serving.kserve.io/inferenceservice"  # a label of its pods
KSERVE_COMPONENTS = ("predictor", "transformer", "explainer")
CONCURRENCY, DRIFT_DETECTION = "spec.concurrencyPolicy", "spec.driftDetection.mode"
BACKOFF_LIMIT, FAILED_PODS = "spec.backoffLimit", "status.failed"
CLAIMS = "spec.persistentVolumeClaimRetentionPolicy"
GCS = "spec.gcsFaultToleranceOptions"
SERVE_CONFIG = "spec.serveConfigV2"
TEMPLATE_ANNOTATIONS = "spec.template.metadata.annotations"
FIELDS_KEY = "fallowFields"

_SERVE_MINIMUM = re.compile(r"^[^#\n]*\bmin_replicas\"?: *([0-9]{1,9})", re.MULTILINE)
_MARKS = EXEMPT, EXEMPT_UNTIL, FRAMEWORK, PERSON, SNOOZE_REASON, SNOOZE_SET, SNOOZE_UNTIL
# Beside those that the table of kinds names.
_READ = {
    "CronJob": [CONCURRENCY],
    "Job": [BACKOFF_LIMIT, FAILED_PODS],
    "HelmRelease": [DRIFT_DETECTION],
    "StatefulSet": [
        *(f"{CLAIMS}.whenScaled", f"{CLAIMS}.whenDeleted"),
        *(f"{TEMPLATE_ANNOTATIONS}.{key}" for key in _MARKS),
    ],
    "RayCluster": [f"{GCS}.backend", f"{GCS}.storage.claimName", f"{GCS}.storage.deletionPolicy"],
    "RayService": [SERVE_CONFIG],
    "InferenceService": [f"spec.{each}.minReplicas" for each in KSERVE_COMPONENTS],
}


class OwnerObject(Object):
    """An object of a kind that has no class of its own, such as a workload or a namespace."""

    api_version: str = ""
    # The text of the fields that matter, by dotted path. One that is not set is empty. One that is not
    # known, as in a recording that has no spec, is absent.
    fields: dict[str, str] = msgspec.field(name=FIELDS_KEY, default={})


class Target(Part):
    name: str
    kind: str = "Deployment"


class WorkerGroup(Part):
    min_replicas: int = 0


class ScalingSpec(Part):
    replicas: int | None = None
    scale_target_ref: Target | None = None
    min_replicas: int = 1  # HPA
    min_replica_count: int = 0  # KEDA
    idle_replica_count: int | None = None  # KEDA
    enable_in_tree_autoscaling: bool = False  # Ray
    worker_group_specs: tuple[WorkerGroup, ...] = ()  # Ray


class ScalingStatus(Part):
    current_replicas: int | None = None


class Scalable(OwnerObject):
    """A workload with a replica count, or an autoscaler of one."""

    spec: ScalingSpec = msgspec.field(default_factory=ScalingSpec)
    status: ScalingStatus = msgspec.field(default_factory=ScalingStatus)


AUTOSCALERS = ("HorizontalPodAutoscaler", "ScaledObject")
SCALABLE = (
    *("Deployment", "ReplicaSet", "StatefulSet", "LeaderWorkerSet", "Rollout", "RayCluster"),
    *AUTOSCALERS,
)


def read_fields(document: dict[str, Any], kind: OwnerKind | None) -> dict[str, str]:
    paths: Iterable[str] = [*_READ.get(document["kind"], ()), *(kind.paths_read() if kind else ())]
    fields = {path: _text(document, path) for path in paths if path.partition(".")[0] in document}
    if SERVE_CONFIG in fields:
        fields[SERVE_CONFIG] = bare_serve_config(fields[SERVE_CONFIG])
    return fields


def serve_minimum(config: str) -> int:
    """The highest of a Ray Serve config, which is YAML in a string."""
    return max(map(int, _SERVE_MINIMUM.findall(config)), default=0)


def bare_serve_config(config: str) -> str:
    """All that Fallow reads of it. The rest has the applications' environment, and so their secrets."""
    return f"min_replicas: {serve_minimum(config)}"


def _text(value: Any, path: str) -> str:
    """In a list, such as of conditions, a key picks the item of that `type`."""
    for key in path.split("."):
        if isinstance(value, list):
            value = next((each for each in value if isinstance(each, dict) and each.get("type") == key), None)
        else:
            value = value.get(key) if isinstance(value, dict) else None
    if value in (None, {}, []):
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)
