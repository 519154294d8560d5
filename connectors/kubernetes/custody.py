"""Finds out whose a pod or Workload is, and which rule it falls under."""

import logging
from fnmatch import fnmatchcase
from typing import get_args

from connectors.kubernetes.objects import Object, PodObject, PodSpec
from connectors.kubernetes.owners import Owners
from schemas.custody import FRAMEWORK, PERSON, SNOOZE_REASON, SNOOZE_UNTIL, Custody, Owner, Snooze
from schemas.policies import Framework, Rule, Traits
from schemas.settings import Settings
from schemas.times import LATEST_MS, parse_time

log = logging.getLogger(__name__)

_JUPYTERHUB_USER = "hub.jupyter.org/username"
_NOTEBOOK_LABELS = (_JUPYTERHUB_USER, "notebook-name", "notebooks.kubeflow.org/workspace-name")
_SYSTEM_PRIORITY = 2_000_000_000
_MOST_CHARS = 200


class Custodian:
    def __init__(self, settings: Settings, owners: Owners) -> None:
        self._settings = settings
        self._owners = owners
        self._kinds = settings.kinds()
        self.use(settings.reclaim_rules())

    def use(self, rules: list[Rule]) -> None:
        """One for each of the config's policies."""
        self._rules = list(zip(self._settings.policies, rules, strict=True))

    def custody(self, pod: PodObject) -> Custody:
        owner, lineage = self._top(pod), self._owners.lineage(pod)
        kind, pool = self._kinds.get(owner.kind), self._settings.shared_pool
        people = (each.metadata.annotations.get(PERSON) or _jupyterhub_user(each) for each in lineage)
        return Custody(
            owner=owner,
            framework=self._framework(lineage, owner),
            person=next(filter(None, people), "")[:_MOST_CHARS],
            snooze=max(filter(None, map(snooze_of, lineage)), key=lambda each: each.until_ms, default=None),
            empty_dirs=_scratch_volumes(pod.spec),
            gitops=next(filter(None, (gitops_of(each) for each in lineage if each.kind != "Namespace")), ""),
            system=pod.spec.priority >= _SYSTEM_PRIORITY or is_system(pod.metadata.namespace, self._settings),
            shareable=bool(
                kind
                and kind.pod_specs
                and pool
                and not pool.node_selector.items() <= pod.spec.node_selector.items()
            ),
        )

    def rule(self, obj: Object, more_labels: dict[str, str] | None = None) -> Rule | None:
        """The first that matches. Labels are those of the object over those of its owners."""
        if not self._rules:
            return None
        owner, lineage = self._top(obj), self._owners.lineage(obj)
        labels = dict(more_labels or {})
        for each in reversed(lineage):
            labels |= each.metadata.labels if each.kind != "Namespace" else {}
        traits = Traits(obj.metadata.namespace, labels, owner.kind, self._framework(lineage, owner))
        return next((rule for policy, rule in self._rules if policy.match.matches(traits)), None)

    def standing(self, obj: Object, priority: int, more_labels: dict[str, str] | None = None) -> int:
        """What a waiting job's claim on idle GPUs counts for."""
        rule = self.rule(obj, more_labels)
        return max(priority, rule.priority) if rule else priority

    def _top(self, obj: Object) -> Owner:
        """A reference that only ties the pod's life to, say, a ConfigMap brings nothing back."""
        if (nearest := obj.controller) and not nearest.controller and nearest.kind not in self._kinds:
            return Owner(obj.kind, obj.metadata.name, "v1", obj.metadata.uid)
        return self._owners.top(obj)

    def _framework(self, lineage: list[Object], owner: Owner) -> str:
        for each in lineage:
            if (said := (each.metadata.labels | each.metadata.annotations).get(FRAMEWORK, "")) in get_args(
                Framework
            ):
                return said
        labels = lineage[0].metadata.labels
        if labels.get("component") == "singleuser-server" or not labels.keys().isdisjoint(_NOTEBOOK_LABELS):
            return "notebook"
        kind = self._kinds.get(owner.kind)
        return kind.framework or "" if kind else ""


def is_system(namespace: str, settings: Settings) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in settings.system_namespaces)


def snooze_of(obj: Object) -> Snooze | None:
    annotations = obj.metadata.annotations
    if not (text := annotations.get(SNOOZE_UNTIL, "").strip()):
        return None
    try:
        until_ms = parse_time(text)
    except ValueError as error:
        # A typo must not take somebody's protection away.
        log.warning(
            "%s %s: %s: %s. The snooze does not expire.", obj.kind, obj.metadata.name, SNOOZE_UNTIL, error
        )
        until_ms = LATEST_MS - 1
    return Snooze(until_ms, annotations.get(SNOOZE_REASON, "")[:_MOST_CHARS])


def gitops_of(obj: Object) -> str:
    """Argo CD's oldest mark, app.kubernetes.io/instance, is on all that Helm makes, and so says nothing."""
    marks = obj.metadata.labels | obj.metadata.annotations
    if "argocd.argoproj.io/tracking-id" in marks or "argocd.argoproj.io/instance" in marks:
        return "Argo CD"
    kustomized = (
        "kustomize.toolkit.fluxcd.io/name" in marks
        and marks.get("kustomize.toolkit.fluxcd.io/reconcile") != "disabled"
    )
    helmed = (
        "helm.toolkit.fluxcd.io/name" in marks
        and marks.get("helm.toolkit.fluxcd.io/driftDetection") != "disabled"
    )
    return "Flux" if kustomized or helmed else ""


def _scratch_volumes(spec: PodSpec) -> tuple[str, ...]:
    """Nearly every training pod has an emptyDir for shared memory, which is no more than its memory."""
    mounts = [mount for container in spec.containers for mount in container.volume_mounts]
    shared_memory = {mount.name for mount in mounts if mount.mount_path.rstrip("/") == "/dev/shm"}
    return tuple(
        each.name
        for each in spec.volumes
        if each.ephemeral
        or (each.empty_dir and not (each.empty_dir.medium == "Memory" and each.name in shared_memory))
    )


def _jupyterhub_user(obj: Object) -> str:
    """The annotation has the name as it is. The label has it escaped."""
    return obj.metadata.annotations.get(_JUPYTERHUB_USER) or obj.metadata.labels.get(_JUPYTERHUB_USER, "")
