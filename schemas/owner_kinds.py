"""The kinds of owner that Fallow can stop and start again."""

from schemas.policies import Framework
from schemas.sections import Section


class OwnerKind(Section):
    """An entry of `owner_kinds` in the config, which adds to the table below or replaces one of its kinds."""

    kind: str
    api_version: str
    plural: str
    framework: Framework | None = None
    pod_specs: list[str] = []  # dotted paths of the pod specs that `share` may change


_TEMPLATE = ["spec.template.spec"]


def _kind(kind: str, api_version: str, framework: Framework | None, pod_specs: list[str]) -> OwnerKind:
    return OwnerKind(
        kind=kind,
        api_version=api_version,
        plural=f"{kind.lower()}s",
        framework=framework,
        pod_specs=pod_specs,
    )


BUILT_IN = [
    _kind("Deployment", "apps/v1", "serving", _TEMPLATE),
    _kind("ReplicaSet", "apps/v1", "serving", []),
    _kind("StatefulSet", "apps/v1", None, _TEMPLATE),
    _kind("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", "serving", []),
    _kind("Job", "batch/v1", "training", []),
    _kind("JobSet", "jobset.x-k8s.io/v1alpha2", "training", []),
    _kind("PyTorchJob", "kubeflow.org/v1", "training", []),
    _kind("TrainJob", "trainer.kubeflow.org/v1alpha1", "training", []),
    _kind("RayCluster", "ray.io/v1", "training", []),
    _kind("RayJob", "ray.io/v1", "training", []),
    _kind("Notebook", "kubeflow.org/v1", "notebook", _TEMPLATE),
    _kind("InferenceService", "serving.kserve.io/v1beta1", "serving", ["spec.predictor"]),
]
