"""The least number of replicas that an autoscaler is told to keep."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from common import kubectl
from connectors.kubernetes.objects import Object
from connectors.kubernetes.owners.objects import (
    KSERVE_COMPONENTS,
    SERVE_CONFIG,
    OwnerObject,
    Scalable,
    serve_minimum,
)

MIN_SCALE = "autoscaling.knative.dev/min-scale", "autoscaling.knative.dev/minScale"
KSERVE_AUTOSCALER = "serving.kserve.io/autoscalerClass"
KNATIVE_REVISION = "serving.knative.dev/revision"

Scaling = tuple[Scalable, tuple[str, str]]  # an autoscaler, with the kind and name of its target


class Minimum(NamedTuple):
    holder: str  # the object that sets it
    least: int
    is_reached: bool = False  # there are no more replicas than that, so the ledger books them as standby
    remedy: str = ""  # the command that sets it to 0. An HPA has none without a feature gate.


def minimums(lineage: Sequence[Object], scalings: Sequence[Scaling]) -> list[Minimum]:
    """Those above 0, for the pod whose lineage this is."""
    found = [*_of_scalers(lineage, scalings), *_of_model_server(lineage), *_of_ray(lineage)]
    return [each for each in found if each.least > 0]


def is_under_knative(lineage: Sequence[Object]) -> bool:
    return KNATIVE_REVISION in lineage[0].metadata.labels or any(
        each.controller and each.controller.kind == "Revision" for each in lineage
    )


def _of_scalers(lineage: Sequence[Object], scalings: Sequence[Scaling]) -> Iterator[Minimum]:
    # KEDA drives an HPA whose minimum is never under 1, so only KEDA's own minimum counts.
    keda = [(scaler, target) for scaler, target in scalings if scaler.kind == "ScaledObject"]
    for scaler, target in keda or scalings:
        if (owner := scaler.controller) and owner.kind == "ScaledObject":
            continue
        spec = scaler.spec
        least = spec.min_replicas
        if keda:
            least = spec.min_replica_count if spec.idle_replica_count is None else spec.idle_replica_count
        counts = _counts([each for each in lineage if (each.kind, each.metadata.name) == target])
        counts += [other.status.current_replicas for other, same in scalings if same == target]
        to_zero = {"spec.minReplicaCount": 0} | (
            {} if spec.idle_replica_count is None else {"spec.idleReplicaCount": None}
        )
        yield Minimum(
            _title(scaler), least, _is_reached(least, counts), _patch(scaler, to_zero) if keda else ""
        )


def _of_model_server(lineage: Sequence[Object]) -> Iterator[Minimum]:
    """Knative's own word counts first. KServe derives it from the component's `minReplicas`."""
    for each in lineage:
        said = next(filter(None, map(each.metadata.annotations.get, MIN_SCALE)), "")
        if each.kind != "Namespace" and (least := _number(said)) is not None:
            counts = _counts([each for each in lineage if each.kind == "Deployment"])
            yield Minimum("Knative's autoscaler", least, _is_reached(least, counts))
            return
    component = lineage[0].metadata.labels.get("component")
    path = f"spec.{component if component in KSERVE_COMPONENTS else 'predictor'}.minReplicas"
    for each in lineage:
        is_scaled = each.metadata.annotations.get(KSERVE_AUTOSCALER) not in ("none", "external")
        if isinstance(each, OwnerObject) and path in each.fields and is_scaled:
            least = _number(each.fields[path])
            # Unset means 1. Outside Knative, the autoscaler that KServe makes says so itself.
            least = int(is_under_knative(lineage)) if least is None else least
            yield Minimum(_title(each), least, remedy=_patch(each, {path: 0}))


def _of_ray(lineage: Sequence[Object]) -> Iterator[Minimum]:
    for each in lineage:
        if isinstance(each, Scalable) and each.spec.enable_in_tree_autoscaling:
            least = sum(group.min_replicas for group in each.spec.worker_group_specs)
            yield Minimum(f"the autoscaler of {_title(each)}", least)
        elif isinstance(each, OwnerObject) and (config := each.fields.get(SERVE_CONFIG)):
            yield Minimum(f"the autoscaler of {_title(each)}", serve_minimum(config))


def _counts(targets: Sequence[Object]) -> list[int | None]:
    return [each.spec.replicas for each in targets if isinstance(each, Scalable)]


def _is_reached(least: int, counts: Sequence[int | None]) -> bool:
    """Where no count is known the pod is given the benefit of the doubt."""
    return 0 < next((count for count in counts if count is not None), least) <= least


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _patch(obj: Object, fields: Mapping[str, object]) -> str:
    return kubectl.patch(obj.kind, obj.metadata.namespace, obj.metadata.name, fields)


def _title(obj: Object) -> str:
    return f"{obj.kind} {obj.metadata.name}"
