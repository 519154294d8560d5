"""Finds what would make a stop or a move do harm, or do nothing. docs/owners.md has the reason for each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from connectors.kubernetes.bound_pods import protected_until_ms
from connectors.kubernetes.cluster_autoscaler import SAFE_TO_EVICT
from connectors.kubernetes.gangs.volcano import VolcanoJob
from connectors.kubernetes.node_info import DO_NOT_DISRUPT
from connectors.kubernetes.objects import Object, PodObject
from connectors.kubernetes.owners.chain import Owners, exemption_of
from connectors.kubernetes.owners.minimums import is_under_knative
from connectors.kubernetes.owners.objects import CLAIMS, CONCURRENCY, GCS, OwnerObject
from schemas.records.ownership import Bar, Owner
from schemas.settings.owner_kinds import OwnerKind

KEDA_PAUSED, KEDA_PAUSED_AT = "autoscaling.keda.sh/paused", "autoscaling.keda.sh/paused-replicas"
KUBERAY_VERSION = "ray.io/kuberay-version"
_SUSPENDS_SERVICES = (1, 7)  # an older KubeRay's API drops the field without a word
_MOST_CHARS = 80


def of_pod(pod: PodObject, lineage: Sequence[Object], owners: Owners) -> Iterator[Bar]:
    """Those that any pod of a workload puts up for all of it, whether or not it holds GPUs."""
    for exemption in filter(None, map(exemption_of, lineage)):
        yield Bar("exempt", f"it is {exemption.reason}", until_ms=exemption.until_ms)
    for holder, least, is_reached, remedy in owners.minimums(pod):
        if is_reached:
            yield Bar("standby", f"{holder} is at its minimum of {least}", remedy=remedy)
        else:
            yield Bar("standby", f"{holder} keeps a minimum of {least}", "reclaim", remedy=remedy)
    if until_ms := protected_until_ms(pod):
        yield Bar("do_not_disrupt", f"it is marked {DO_NOT_DISRUPT}", until_ms=until_ms)
    if pod.metadata.annotations.get(SAFE_TO_EVICT) == "false":
        yield Bar("do_not_disrupt", f'it is marked {SAFE_TO_EVICT}: "false"')


def of_owner(
    owner: Owner, kind: OwnerKind | None, lineage: Sequence[Object], owners: Owners
) -> Iterator[Bar]:
    """`kind` is the owner's entry in the table. Of an object that has not been seen, nothing is assumed."""
    if owner.kind == "Pod":
        return
    if any(isinstance(each, VolcanoJob) and not each.survives_restart for each in lineage):
        yield Bar("no_retries", "its Volcano Job has used its retries, so a resume would fail it")
    if kind is None or not kind.can_stop:
        yield unknown_owner(owner)
    if kind is None:
        return
    objects = [each for each in lineage if isinstance(each, OwnerObject)]
    top = next(
        (each for each in objects if (each.kind, each.metadata.name) == (owner.kind, owner.name)), None
    )
    fields = top.fields if top else {}
    for state in _matching(fields, kind.refuse_if):
        yield Bar("unsafe", f"it cannot be stopped safely while {state}", "reclaim")
    for state in _matching(fields, kind.no_share_if()):
        yield Bar("not_shareable", f"a new pod template would not move it while {state}", "share")
    if kind.pod_specs and is_under_knative(lineage):
        yield Bar("not_shareable", "Knative refuses a node selector unless a feature flag allows it", "share")
    for each in objects:
        if words := _harm_through(each, owner):
            yield Bar("unsafe", words, "reclaim")
    if kind.replicas_field:
        yield from _of_keda(owners.scaled_objects(lineage[0].metadata.namespace, owner))


def unknown_owner(owner: Owner) -> Bar:
    version = f" ({owner.api_version})" if owner.api_version else ""
    return Bar("unknown_owner", f"Fallow does not know how to stop a {owner.kind}{version}", "reclaim")


def _matching(fields: Mapping[str, str], refusals: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for path, patterns in refusals.items():
        if (text := fields.get(path)) is None:
            continue
        is_spared = any(fnmatchcase(text, each[1:]) for each in patterns if each.startswith("!"))
        if not is_spared and any(fnmatchcase(text, each) for each in patterns):
            yield f"{path} is {text[:_MOST_CHARS] or 'not set'}"


def _harm_through(obj: OwnerObject, owner: Owner) -> str | None:
    """What stopping the owner would do by way of another object of the pod's chain."""
    fields, name = obj.fields, obj.metadata.name
    if (obj.kind, name) == (owner.kind, owner.name):
        return None
    if fields.get(CONCURRENCY) == "Forbid":
        return f"CronJob {name} forbids concurrent runs, so a suspended Job would block every later one"
    # A group's workers belong to its leader pod, so their StatefulSet is deleted and not scaled.
    goes_with_pod = obj.controller is not None and obj.controller.kind == "Pod"
    if fields.get(f"{CLAIMS}.{'whenDeleted' if goes_with_pod else 'whenScaled'}") == "Delete":
        return f"the volume claims of StatefulSet {name} would be deleted"
    is_kept = (
        fields.get(f"{GCS}.storage.claimName") or fields.get(f"{GCS}.storage.deletionPolicy") == "Retain"
    )
    if fields.get(f"{GCS}.backend") == "rocksdb" and not is_kept:
        return f"RayCluster {name} would be deleted, and with it the volume claim of its GCS"
    version = re.match(r"v?(\d{1,4})\.(\d{1,4})", obj.metadata.annotations.get(KUBERAY_VERSION, ""))
    if owner.kind == "RayService" and version and tuple(map(int, version.groups())) < _SUSPENDS_SERVICES:
        return f"KubeRay {version[0]} cannot suspend a RayService"
    return None


def _of_keda(scalers: Sequence[Object]) -> Iterator[Bar]:
    names = [f"ScaledObject {each.metadata.name}" for each in scalers]
    if len(names) > 1:
        yield Bar("ambiguous", f"both {names[0]} and {names[1]} manage it", "reclaim")
    for name, scaler in zip(names, scalers, strict=True):
        marks = scaler.metadata.annotations
        # At 0 replicas the pause may be Fallow's own, and the pods are on their way out.
        if marks.get(KEDA_PAUSED, "false") != "false" or marks.get(KEDA_PAUSED_AT, "0") != "0":
            yield Bar("already_stopped", f"somebody has paused {name}", "reclaim")
