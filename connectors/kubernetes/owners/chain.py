"""What stands behind a pod: its team, its top owner, and anybody's decision that it may sit idle."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from common.times import parse_time
from connectors.kubernetes.objects import Object, OwnerReference, PodObject
from connectors.kubernetes.owners.gitops import Release
from connectors.kubernetes.owners.minimums import Minimum, minimums
from connectors.kubernetes.owners.objects import (
    AUTOSCALERS,
    DRIFT_DETECTION,
    INFERENCE_SERVICE,
    TEMPLATE_ANNOTATIONS,
    OwnerObject,
    Scalable,
)
from schemas.records.lifecycle import Standby
from schemas.records.ownership import EXEMPT, EXEMPT_UNTIL, Owner
from schemas.settings.owner_kinds import same_group

log = logging.getLogger(__name__)

JOB_SET, LEADER_WORKER_SET = "jobset.sigs.k8s.io/jobset-name", "leaderworkerset.sigs.k8s.io/name"
_NAMED_BY_LABEL = {
    "Job": ("JobSet", JOB_SET),
    **dict.fromkeys(("Pod", "StatefulSet"), ("LeaderWorkerSet", LEADER_WORKER_SET)),
    **dict.fromkeys(("Revision", "Configuration", "Service"), ("InferenceService", INFERENCE_SERVICE)),
}
# Suspending one of these would leave the job that runs as it is, so that job is the top owner.
SCHEDULES = ("CronJob", "RayCronJob")
# A controller copies its annotations to this kind of child, and may never take them away again.
_COPIES = {("Deployment", "ReplicaSet"), ("RayJob", "RayCluster"), ("RayService", "RayCluster")}
_MAX_REASON_CHARS = 200

Key = tuple[str, str]  # kind and name, within a namespace
_Links = dict[Key, tuple[OwnerReference, Object | None]]  # nearest first, with those that are known


@dataclass(slots=True)
class _Ancestry:
    pod: Object
    links: _Links
    lineage: list[Object]
    top: Owner | None = None  # these two once they have been asked for
    minimums: list[Minimum] | None = None


class Owners:
    """The namespaces, workloads and autoscalers of the cluster."""

    def __init__(self, team_labels: list[str]) -> None:
        self._team_labels = team_labels
        self._objects: dict[str, dict[Key, Object]] = defaultdict(dict)  # by namespace
        # By their namespace and target, and then by their own key.
        self._autoscalers: dict[tuple[str, Key], dict[Key, Scalable]] = {}
        self.correcting: set[Release] = set()  # the HelmReleases whose drift Flux undoes
        self._last: _Ancestry | None = None  # one record asks a dozen questions about the same pod

    def update(self, obj: Object, *, deleted: bool) -> list[tuple[str, Key]]:
        """Returns what has changed for the pods that have it in their lineage, each with its namespace."""
        self._last = None
        namespace = obj.metadata.name if obj.kind == "Namespace" else obj.metadata.namespace
        key = (obj.kind, obj.metadata.name)
        if obj.kind == "HelmRelease" and isinstance(obj, OwnerObject):
            return self._update_release(obj, deleted=deleted)
        slot = _slot(key, obj.api_version if isinstance(obj, OwnerObject) else "")
        earlier = self._objects.get(namespace, {}).get(slot)
        if deleted and (earlier is None or earlier.metadata.uid != obj.metadata.uid):
            return []
        changed = [(namespace, key)]
        if target := _target_of(earlier):
            changed.append(target)
            del self._autoscalers[target][key]
            if not self._autoscalers[target]:
                del self._autoscalers[target]
        if deleted:
            del self._objects[namespace][slot]
            if not self._objects[namespace]:
                del self._objects[namespace]
            return changed
        obj.metadata.resource_version = ""  # so that a change to the status alone compares as none
        self._objects[namespace][slot] = obj
        if isinstance(obj, Scalable) and (target := _target_of(obj)):
            changed.append(target)
            self._autoscalers.setdefault(target, {})[key] = obj
        return [] if obj == earlier else list(dict.fromkeys(changed))

    def _update_release(self, obj: OwnerObject, *, deleted: bool) -> list[tuple[str, Key]]:
        """What it has installed may be in any namespace."""
        release = obj.metadata.namespace, obj.metadata.name
        if (release in self.correcting) == (obj.fields.get(DRIFT_DETECTION) == "enabled" and not deleted):
            return []
        self.correcting ^= {release}
        return [(namespace, ("Namespace", namespace)) for namespace in self._objects]

    def team(self, pod: Object) -> str:
        return self.label(pod, self._team_labels)

    def label(self, pod: Object, keys: list[str]) -> str:
        """The first of these that the pod has, or else that its namespace has."""
        for holder in (pod, *self._namespace_of(pod)) if keys else ():
            if found := next(filter(None, map(holder.metadata.labels.get, keys)), ""):
                return found
        return ""

    def top_name(self, pod: Object) -> str:
        """The last of the pod's chain, as Kind/name. Empty for a bare pod."""
        return "/".join(next(reversed(self._links(pod)), ()))

    def chain(self, pod: Object) -> list[Key]:
        """The pod's owners, nearest first, as far as they are known."""
        return list(self._links(pod))

    def references(self, pod: Object) -> list[OwnerReference]:
        """To each owner of its chain. One that only the pod's labels name has no version and no UID."""
        return [reference for reference, _ in self._links(pod).values()]

    def lineage(self, pod: Object) -> list[Object]:
        """The pod, those of its owners that are known, and its namespace, each with its own marks alone."""
        return list(self._ancestry(pod).lineage)

    def top(self, pod: Object) -> Owner:
        ancestry = self._ancestry(pod)
        ancestry.top = ancestry.top or _top(pod, ancestry.links)
        return ancestry.top

    def standby(self, pod: PodObject) -> Standby | None:
        found = [
            Standby(f"{each.holder} is at its minimum of {each.least}")
            for each in self.minimums(pod)
            if each.is_reached
        ]
        found += filter(None, map(exemption_of, self.lineage(pod)))
        return max(found, key=lambda standby: standby.until_ms or float("inf"), default=None)

    def minimums(self, pod: PodObject) -> Sequence[Minimum]:
        if (ancestry := self._ancestry(pod)).minimums is None:
            ancestry.minimums = self._minimums(pod, ancestry.links)
        return ancestry.minimums

    def _minimums(self, pod: PodObject, links: _Links) -> list[Minimum]:
        scalings = [
            (scaler, target)
            for target in links
            for scaler in self._autoscalers.get((pod.metadata.namespace, target), {}).values()
        ]
        scalings.sort(key=lambda each: (each[0].kind, each[0].metadata.name))
        return minimums([pod, *(obj for _, obj in links.values() if obj)], scalings)

    def scaled_objects(self, namespace: str, owner: Owner) -> list[Scalable]:
        scalers = self._autoscalers.get((namespace, (owner.kind, owner.name)), {})
        return [scalers[key] for key in sorted(scalers) if key[0] == "ScaledObject"]

    def _links(self, pod: Object) -> _Links:
        return self._ancestry(pod).links

    def _ancestry(self, pod: Object) -> _Ancestry:
        if (last := self._last) and last.pod is pod:
            return last
        objects = self._objects.get(pod.metadata.namespace, {})
        links: _Links = {}
        named = pod.controller
        while named and (key := (named.kind, named.name)) not in links:
            obj = objects.get(_slot(key, named.api_version))
            if isinstance(obj, OwnerObject) and not same_group(obj.api_version, named.api_version):
                obj = None
            links[key] = named, obj
            named = obj.controller if obj else _implied_owner(named, pod.metadata.labels)
        found = [pod, *(obj for _, obj in links.values() if obj)]
        own = [_without_copies(obj, found[index + 1 :]) for index, obj in enumerate(found)]
        self._last = ancestry = _Ancestry(pod, links, [*own, *self._namespace_of(pod)])
        return ancestry

    def _namespace_of(self, pod: Object) -> list[Object]:
        """Empty while it is not known."""
        name = pod.metadata.namespace
        found = self._objects.get(name, {}).get(("Namespace", name))
        return [found] if found else []


def _top(pod: Object, links: _Links) -> Owner:
    if not (below := list(takewhile(lambda link: link[0].kind not in SCHEDULES, links.values()))):
        return Owner(pod.kind, pod.metadata.name, "v1", pod.metadata.uid)
    named, obj = below[-1]
    return Owner(named.kind, named.name, named.api_version, named.uid or (obj.metadata.uid if obj else ""))


def _slot(key: Key, api_version: str) -> Key:
    """Volcano's Jobs are watched beside Kubernetes', and one of each may have the same name."""
    return (api_version, key[1]) if api_version.startswith("batch.volcano.sh/") else key


def _target_of(obj: Object | None) -> tuple[str, Key] | None:
    if isinstance(obj, Scalable) and obj.kind in AUTOSCALERS and (target := obj.spec.scale_target_ref):
        return obj.metadata.namespace, (target.kind, target.name)
    return None


def _implied_owner(unseen: OwnerReference, labels: dict[str, str]) -> OwnerReference | None:
    """What a pod's labels say of an owner that is not seen yet, is deleted, is not watched, or is a pod."""
    kind, name = unseen.kind, unseen.name
    if kind == "ReplicaSet" and name.endswith(suffix := f"-{labels.get('pod-template-hash', '?')}"):
        return OwnerReference("Deployment", name.removesuffix(suffix))
    implied, label = _NAMED_BY_LABEL.get(kind, ("", ""))
    return OwnerReference(implied, labels[label]) if label in labels else None


def _without_copies(obj: Object, above: list[Object]) -> Object:
    """A mark that is removed from the owner must end, though its controller has left a copy below."""
    annotations = obj.metadata.annotations
    if not (annotations and above):
        return obj
    parent = above[0]
    if (parent.kind, obj.kind) in _COPIES:
        own = {key: text for key, text in annotations.items() if key.startswith("ray.io/")}
    elif above[-1].kind == "Notebook" and isinstance(parent, OwnerObject):
        # They reach the pod through its StatefulSet's template, where nobody else writes.
        copied = parent.fields
        own = {
            k: text for k, text in annotations.items() if copied.get(f"{TEMPLATE_ANNOTATIONS}.{k}") != text
        }
    else:
        return obj
    return replace(obj, metadata=replace(obj.metadata, annotations=own))


def exemption_of(obj: Object) -> Standby | None:
    annotations = obj.metadata.annotations
    reason = annotations.get(EXEMPT, "").strip()
    if not reason or reason.lower() == "false":
        return None
    until_ms = None
    if EXEMPT_UNTIL in annotations:
        try:
            until_ms = parse_time(annotations[EXEMPT_UNTIL].strip())
        except ValueError as error:
            # A typo must not take somebody's protection away.
            log.warning(
                "%s %s: %s: %s. The exemption does not expire.",
                obj.kind,
                obj.metadata.name,
                EXEMPT_UNTIL,
                error,
            )
    return Standby(f"exempt: {reason[:_MAX_REASON_CHARS]}", until_ms)
