"""The kinds of owner that Fallow can stop and start again."""

from typing import Annotated, Any

from msgspec import Meta

from schemas.policies import Framework
from schemas.sections import Section

FieldPath = Annotated[str, Meta(pattern=r"^[\w-]+(\.[\w-]+)*\Z")]


class OwnerKind(Section):
    """An entry of `owner_kinds` in the config, which adds to the table below or replaces one of its kinds.

    A kind with none of the three ways to stop it can be matched by a rule, but is never reclaimed.
    """

    kind: str
    api_version: Annotated[str, Meta(pattern=r"^([a-z0-9.-]+/)?v[a-z0-9]+\Z")]
    plural: Annotated[str, Meta(pattern=r"^[a-z0-9-]+\Z")]
    framework: Framework | None = None
    pod_specs: list[FieldPath] = []  # dotted paths of the pod specs that `share` may change
    replicas_field: FieldPath | None = None  # set to 0
    suspend_field: FieldPath | None = None  # set to true
    stop_annotation: str | None = None  # set to `stop_value`
    stop_value: str = "true"  # {time} stands for the time of the action
    stale_annotations: list[str] = []  # removed when it is started again
    # Fields that make stopping it harmful, and wildcards for the values that do. An unset field is empty.
    refuse_if: dict[FieldPath, list[str]] = {}

    def __post_init__(self) -> None:
        if sum(map(bool, (self.replicas_field, self.suspend_field, self.stop_annotation))) > 1:
            raise ValueError("give only one of replicas_field, suspend_field and stop_annotation")


def _kind(kind: str, api_version: str, framework: Framework | None, **more: Any) -> OwnerKind:
    return OwnerKind(
        kind=kind, api_version=api_version, plural=f"{kind.lower()}s", framework=framework, **more
    )


_TEMPLATE = ["spec.template.spec"]
_REPLICAS, _SUSPEND = "spec.replicas", "spec.suspend"
_CLAIMS_WHEN_SCALED = "persistentVolumeClaimRetentionPolicy.whenScaled"

BUILT_IN = [
    _kind("Deployment", "apps/v1", "serving", replicas_field=_REPLICAS, pod_specs=_TEMPLATE),
    _kind("ReplicaSet", "apps/v1", "serving", replicas_field=_REPLICAS),
    _kind(
        "StatefulSet",
        "apps/v1",
        None,
        replicas_field=_REPLICAS,
        pod_specs=_TEMPLATE,
        refuse_if={f"spec.{_CLAIMS_WHEN_SCALED}": ["Delete"]},
    ),
    _kind(
        "LeaderWorkerSet",
        "leaderworkerset.x-k8s.io/v1",
        "serving",
        replicas_field=_REPLICAS,
        refuse_if={f"spec.leaderWorkerTemplate.{_CLAIMS_WHEN_SCALED}": ["Delete"]},
    ),
    _kind("Job", "batch/v1", "training", suspend_field=_SUSPEND),
    _kind("JobSet", "jobset.x-k8s.io/v1alpha2", "training", suspend_field=_SUSPEND),
    _kind("PyTorchJob", "kubeflow.org/v1", "training", suspend_field="spec.runPolicy.suspend"),
    _kind("TrainJob", "trainer.kubeflow.org/v1alpha1", "training", suspend_field=_SUSPEND),
    _kind("RayCluster", "ray.io/v1", "training", suspend_field=_SUSPEND),
    _kind(
        "RayJob",
        "ray.io/v1",
        "training",
        suspend_field=_SUSPEND,
        # KubeRay finds such a job invalid once it is suspended.
        refuse_if={"spec.shutdownAfterJobFinishes": ["", "false"], "spec.clusterSelector": ["?*"]},
    ),
    _kind(
        "Notebook",
        "kubeflow.org/v1",
        "notebook",
        pod_specs=_TEMPLATE,
        stop_annotation="kubeflow-resource-stopped",
        stop_value="{time}",
        # Or Kubeflow's own culler may stop it again at once.
        stale_annotations=["notebooks.kubeflow.org/last-activity"],
    ),
    _kind(
        "InferenceService",
        "serving.kserve.io/v1beta1",
        "serving",
        pod_specs=["spec.predictor"],
        stop_annotation="serving.kserve.io/stop",
    ),
]
