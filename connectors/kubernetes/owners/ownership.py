"""Finds out whose a pod or Workload is, which rule it falls under, and what protects it."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple, get_args

from common.times import LATEST_MS, MINUTE_MS, ceil_to, parse_time
from connectors.kubernetes.karpenter.objects import PodBudgetObject
from connectors.kubernetes.karpenter.records import disruption_budget_record
from connectors.kubernetes.objects import Object, PodObject
from connectors.kubernetes.owners import obstacles
from connectors.kubernetes.owners.chain import SCHEDULES, Owners
from connectors.kubernetes.owners.gitops import gitops_of
from connectors.kubernetes.owners.objects import INFERENCE_SERVICE
from connectors.kubernetes.sharing.reservations import is_placeholder
from schemas.records.ownership import (
    FRAMEWORK,
    LAST_ACTIVITY,
    PERSON,
    SNOOZE_REASON,
    SNOOZE_SET,
    SNOOZE_UNTIL,
    Allowance,
    Bar,
    Owner,
    Ownership,
)
from schemas.records.protections import Snooze
from schemas.records.scheduling import MAX_AMOUNT, Selector, selects
from schemas.settings.config import Settings
from schemas.settings.owner_kinds import same_group
from schemas.settings.policies import Framework, Rule, Traits

log = logging.getLogger(__name__)

_JUPYTERHUB_USER = "hub.jupyter.org/username"
_KUBEFLOW_CREATOR = "notebooks.kubeflow.org/creator"
_NOTEBOOK_LABELS = ("notebook-name", "notebooks.kubeflow.org/workspace-name")
_FRAMEWORKS = get_args(Framework)
_SYSTEM_PRIORITY = 2_000_000_000
_MOST_CHARS = 200
_ACTIVITY_STEP_MS = 5 * MINUTE_MS  # Kubeflow writes the time each minute, and each change is a record


# Injected by these tools, and filled again at each start.
_DISPOSABLE = {
    *("workload-socket", "credential-socket", "workload-certs", "istio-envoy", "istio-data"),  # Istio
    *("ray-logs", "shared-mem"),  # KubeRay
    *("kserve-provision-location", "knative-var-log"),
    "mpi-job-kubectl",  # Kubeflow's training operator
}
_OF_KSERVE = {"model-dir", "mnt-models"}  # names that anybody else might use too


class DisruptionBudgets:
    def __init__(self) -> None:
        self._budgets: dict[str, dict[str, tuple[Selector, int]]] = {}  # by namespace, then by name

    def update(self, obj: PodBudgetObject, *, deleted: bool) -> bool:
        """Returns whether anything has changed."""
        record, allowed = disruption_budget_record(obj), obj.status.disruptions_allowed
        if allowed is None and not record.allows_eviction:
            allowed = 0
        budgets = self._budgets.setdefault(record.namespace, {})
        earlier = budgets.pop(record.name, None)
        if not (deleted or record.selector is None or allowed is None):
            budgets[record.name] = record.selector, min(max(allowed, 0), MAX_AMOUNT)
        if not budgets:
            del self._budgets[record.namespace]
        return budgets.get(record.name) != earlier

    def covering(self, pod: PodObject) -> tuple[tuple[str, int], ...]:
        budgets = self._budgets.get(pod.metadata.namespace)
        if not (budgets and pod.spec.node_name) or pod.metadata.deletion_timestamp:
            return ()
        return tuple(
            (name, allowed)
            for name, (selector, allowed) in sorted(budgets.items())
            if selects(selector, pod.metadata.labels)
        )


class Marks(NamedTuple):
    """What one pod holds against stopping its whole workload."""

    snoozes: tuple[Snooze, ...] = ()
    empty_dirs: tuple[str, ...] = ()
    system: bool = False
    bars: tuple[Bar, ...] = ()
    budgets: tuple[tuple[str, int], ...] = ()  # each that covers it, and how many pods that lets go


class OwnershipResolver:
    def __init__(self, settings: Settings, owners: Owners) -> None:
        self.budgets = DisruptionBudgets()
        self._settings = settings
        self._owners = owners
        self._kinds = settings.kinds()
        self._is_system = lru_cache(maxsize=1024)(partial(is_system, settings=settings))
        self.use(settings.reclaim_rules())

    def use(self, rules: list[Rule]) -> None:
        """One for each of the config's policies."""
        self._rules = list(zip(self._settings.policies, rules, strict=True))

    def ownership(self, pod: PodObject, companions: Sequence[Marks] = ()) -> Ownership:
        """`companions` are the marks of its owner's pods that hold no GPU."""
        owner, lineage = self._top(pod), self._owners.lineage(pod)
        kind, pool = self._kinds.get(owner.kind), self._settings.shared_pool
        if kind and not same_group(kind.api_version, owner.api_version):
            kind = None
        own = self._marks(pod, lineage)
        marks = list(dict.fromkeys([own, *companions]))
        bars = [bar for each in marks for bar in each.bars]
        bars += obstacles.of_owner(owner, kind, lineage, self._owners)
        snooze, dated_snooze = _longest([snooze for each in marks for snooze in each.snoozes])
        # No tool looks after a Job that a CronJob has made.
        applied = takewhile(lambda each: each.kind not in ("Namespace", *SCHEDULES), lineage)
        return Ownership(
            owner=owner,
            framework=self._framework(lineage, owner),
            person=_person(lineage, owner),
            snooze=snooze,
            dated_snooze=dated_snooze,
            empty_dirs=tuple(dict.fromkeys(name for each in marks for name in each.empty_dirs)),
            gitops=next(filter(None, (gitops_of(each, self._owners.correcting) for each in applied)), ""),
            system=any(each.system for each in marks),
            shareable=bool(
                kind
                and kind.pod_specs
                and pool
                and not pool.node_selector.items() <= pod.spec.node_selector.items()
            ),
            bars=tuple(dict.fromkeys(bars)),
            allowances=_allowances(own, companions),
            spawner="JupyterHub" if _is_of_jupyterhub(pod) else "",
            active_ms=max(map(_last_activity_ms, lineage)),
        )

    def marks(self, pod: PodObject) -> Marks:
        return self._marks(pod, self._owners.lineage(pod))

    def _marks(self, pod: PodObject, lineage: list[Object]) -> Marks:
        return Marks(
            snoozes=tuple(filter(None, map(snooze_of, lineage))),
            empty_dirs=scratch_volumes(pod, self._settings.disposable_volumes),
            system=pod.spec.priority >= _SYSTEM_PRIORITY
            or is_placeholder(pod)
            or self._is_system(pod.metadata.namespace),
            bars=tuple(obstacles.of_pod(pod, lineage, self._owners)),
            budgets=self.budgets.covering(pod),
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

    def person(self, pod: PodObject) -> str:
        return _person(self._owners.lineage(pod), self._top(pod))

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
        for metadata in (each.metadata for each in lineage):
            if (
                said := metadata.annotations.get(FRAMEWORK, metadata.labels.get(FRAMEWORK, ""))
            ) in _FRAMEWORKS:
                return said
        labels = lineage[0].metadata.labels
        if _is_of_jupyterhub(lineage[0]) or not labels.keys().isdisjoint(_NOTEBOOK_LABELS):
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
    reason = annotations.get(SNOOZE_REASON, "")[:_MOST_CHARS]
    set_at, _, set_until = annotations.get(SNOOZE_SET, "").partition("/")
    # One on a namespace is not the word of any workload's owner, so it neither replaces nor is replaced.
    if set_until == text and obj.kind != "Namespace":
        with suppress(ValueError):
            return Snooze(until_ms, reason, parse_time(set_at), replaces=True)
    return Snooze(until_ms, reason)


def _longest(snoozes: list[Snooze]) -> tuple[Snooze | None, Snooze | None]:
    """Of those that do not say when they were set, and the newest of those that do."""
    if not snoozes:
        return None, None
    return (
        max((each for each in snoozes if not each.set_ms), default=None),
        max((each for each in snoozes if each.set_ms), key=attrgetter("set_ms", "until_ms"), default=None),
    )


def _allowances(own: Marks, companions: Sequence[Marks]) -> tuple[Allowance, ...]:
    if not (own.budgets or companions):
        return ()
    taken = Counter(budget for each in companions for budget in each.budgets)
    return tuple(
        Allowance(name, allowed - taken[name, allowed], (name, allowed) in own.budgets)
        for name, allowed in sorted({*own.budgets, *taken})
    )


def _last_activity_ms(obj: Object) -> int:
    if text := obj.metadata.annotations.get(LAST_ACTIVITY):
        with suppress(ValueError):
            return min(ceil_to(parse_time(text), _ACTIVITY_STEP_MS), LATEST_MS - 1)
    return 0


def _person(lineage: list[Object], owner: Owner) -> str:
    for each in lineage:
        said = each.metadata.annotations
        if person := said.get(PERSON) or _jupyterhub_user(each) or said.get(_KUBEFLOW_CREATOR):
            return person[:_MOST_CHARS]
    # Outside Kubeflow, a namespace's `owner` may as well be a team or a cost centre.
    home = lineage[-1].metadata
    is_profile = home.labels.get("app.kubernetes.io/part-of") == "kubeflow-profile"
    is_kubeflow = is_profile or owner.kind == "Notebook" or "kubeflow.org/" in owner.api_version
    return (
        home.annotations.get("owner", "")[:_MOST_CHARS]
        if is_kubeflow and lineage[-1].kind == "Namespace"
        else ""
    )


def _is_of_jupyterhub(pod: Object) -> bool:
    labels = pod.metadata.labels
    return labels.get("component") == "singleuser-server" or _JUPYTERHUB_USER in labels


def _jupyterhub_user(obj: Object) -> str:
    """The annotation has the name as it is. The label has it escaped."""
    return obj.metadata.annotations.get(_JUPYTERHUB_USER) or obj.metadata.labels.get(_JUPYTERHUB_USER, "")


def scratch_volumes(pod: PodObject, disposable: Sequence[str]) -> tuple[str, ...]:
    """`disposable` has wildcards for further names that hold nothing of the user's."""
    if not pod.spec.volumes:
        return ()
    # Nearly every training pod has an emptyDir for shared memory, which is no more than its memory.
    mounts = [mount for container in pod.spec.containers for mount in container.volume_mounts]
    shared_memory = {mount.name for mount in mounts if mount.mount_path.rstrip("/") == "/dev/shm"}
    injected = _DISPOSABLE | _OF_KSERVE if INFERENCE_SERVICE in pod.metadata.labels else _DISPOSABLE
    names = (
        each.name
        for each in pod.spec.volumes
        if each.ephemeral
        or (
            each.empty_dir
            and each.name not in injected
            and not (each.empty_dir.medium == "Memory" and each.name in shared_memory)
        )
    )
    return tuple(name for name in names if not any(fnmatchcase(name, each) for each in disposable))
