"""Whether these credentials may do all that each role will, and whether metrics.k8s.io answers."""

import asyncio
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from common.words import counted
from connectors.kubernetes.api.access import Need, Right, is_allowed, rules_yaml, watching
from connectors.kubernetes.api.client import ApiError, Kubernetes
from connectors.kubernetes.api.watch import Resource, is_installed, list_once
from connectors.kubernetes.api.watcher import GANGS, OWNERS, PLACES, POD_GROUPS, everything
from fallow.doctor.checks import Check, Status, few, ok, reason, skipped
from fallow.roles import Role
from schemas.settings.config import Settings
from schemas.settings.reaper import NamespaceSelector
from sinks.reaper import rights as reaper
from sinks.reaper.live import POD_METRICS
from sinks.reaper.rights import policies_that_check_cpu

EVERYWHERE = ""
_AT_ONCE = 8
_MOST_NAMESPACES = 50  # to ask about one by one
_KARPENTER_LOG = [Need(Right("", "pods", "list")), Need(Right("", "pods/log", "get"))]
_USAGE = [
    Need(Right.to("list", POD_METRICS._replace(plural=each)), POD_METRICS) for each in ("nodes", "pods")
]


NAME = "metrics-api"
_WAIVE = "With `skip_cpu_check: true`, a policy does without, and may reclaim a pod that works only its CPUs."


class Duty(NamedTuple):
    name: str
    needs: list[Need]
    namespaces: list[str]  # which may have wildcards
    without: str  # what follows if a right is lacking
    status: Status = "fault"
    selector: NamespaceSelector | None = None  # for further namespaces


def reads_usage(settings: Settings, roles: Collection[Role]) -> bool:
    return Role.KUBERNETES in roles and settings.dashboard.enabled


def duties(settings: Settings, roles: Collection[Role]) -> list[Duty]:
    found, stops = [], "Fallow will stop at its start"
    if Role.KUBERNETES in roles:
        needed = [each for each in everything(settings) if not each.dispensable]
        found.append(Duty("rbac.kubernetes", watching(needed), [EVERYWHERE], stops))
        if further := [each for each in everything(settings) if each.dispensable and each not in GANGS]:
            blind = "owners may be warned of reclaims that the reaper then refuses"
            found.append(Duty("rbac.owners", watching(further), [EVERYWHERE], blind, "warning"))
        single = "the gangs of Volcano or KAI may be seen as single pods, or with the wrong priority"
        found.append(Duty("rbac.gangs", _for_gangs(), [EVERYWHERE], single, "warning"))
    elif Role.DCGM in roles:  # in one process, the two share their watches
        found.append(Duty("rbac.dcgm", watching(PLACES), [EVERYWHERE], stops))
    if reads_usage(settings, roles):
        blank = "the dashboard shows no CPU or memory use"
        found.append(Duty("rbac.metrics-api", _USAGE, [EVERYWHERE], blank, "warning"))
    if Role.KARPENTER in roles and settings.karpenter and not settings.karpenter.file:
        found.append(Duty("rbac.karpenter", _KARPENTER_LOG, [settings.karpenter.namespace], stops))
    if Role.REAPER in roles:
        refuses = "the reaper will refuse the actions that need them"
        found.append(Duty("rbac.reaper", reaper.to_check(settings), _policed(settings), refuses))
        if settings.reaper.is_switched_on:
            named, selector = settings.reaper.namespaces, settings.reaper.namespace_selector
            found.append(
                Duty("rbac.reaper-actions", reaper.to_act(settings), named, refuses, "fault", selector)
            )
    return found


def _for_gangs() -> list[Need]:
    """Every cluster has PriorityClasses, but they matter only beside a gang scheduler."""
    return [
        Need(right, only_with)
        for right, kind in watching(GANGS)
        for only_with in (POD_GROUPS if right.resource == "priorityclasses" else [kind])
    ]


def _policed(settings: Settings) -> list[str]:
    matched = [policy.match.namespace or "*" for policy in settings.policies]
    patterns = [name.lower() for each in matched for name in ([each] if isinstance(each, str) else each)]
    return [EVERYWHERE] if "*" in patterns else patterns


async def check_rights(api: Kubernetes, settings: Settings, duty: Duty) -> list[Check]:
    return await _Reviewer(api, settings).check(duty)


class _Reviewer:
    def __init__(self, api: Kubernetes, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._turn = asyncio.Semaphore(_AT_ONCE)

    async def check(self, duty: Duty) -> list[Check]:
        needs = list(dict.fromkeys(duty.needs))
        kinds = list({need.only_with for need in needs if need.only_with})
        installed = dict(zip(kinds, await asyncio.gather(*map(self._is_installed, kinds)), strict=True))
        rights = list(dict.fromkeys(right for right, kind in needs if kind is None or installed[kind]))
        if not rights:
            return []
        denied = {EVERYWHERE: await self._denied(rights, EVERYWHERE)}
        unasked: list[str] = []
        if (lacking := denied[EVERYWHERE]) and duty.namespaces != [EVERYWHERE]:
            names, unasked = await self._expand(duty.namespaces, duty.selector)
            denied = {name: await self._denied(lacking, name) for name in names}
        if denied := {name: each for name, each in denied.items() if each}:
            return [_refused(duty, denied)]
        if unasked:
            return [skipped(duty.name, f"Not granted cluster-wide, and not asked for {few(unasked)}.")]
        return [ok(duty.name, f"Granted: all {counted(len(rights), 'right')}.")]

    async def _is_installed(self, resource: Resource) -> bool:
        async with self._turn:
            try:
                return await is_installed(self._api, resource)
            except ApiError:  # an API that is registered but down, as metrics-server often is
                return True

    async def _denied(self, rights: list[Right], namespace: str) -> list[Right]:
        async def ask(right: Right) -> bool:
            async with self._turn:
                return await is_allowed(self._api, right, namespace)

        answers = await asyncio.gather(*map(ask, rights))
        return [right for right, allowed in zip(rights, answers, strict=True) if not allowed]

    async def _expand(
        self, patterns: list[str], selector: NamespaceSelector | None
    ) -> tuple[list[str], list[str]]:
        """The namespaces to ask about, and those or the patterns that cannot be."""
        wild = [pattern for pattern in patterns if re.search(r"[*?\[]", pattern)]
        names = [pattern for pattern in patterns if pattern not in wild]
        if wild or selector:
            try:
                listed = await list_once(
                    self._api, [r for r in OWNERS if r.kind == "Namespace"], lambda _: None
                )
            except ApiError:
                return names, wild + (["reaper.namespace_selector"] if selector else [])
            names += [
                each.name
                for each in (observation.object.metadata for observation in listed)
                if _matches(each.name, wild) or (selector and selector.matches(each.labels))
                if not _matches(each.name, self._settings.system_namespaces)
            ]
        names = list(dict.fromkeys(names))
        return names[:_MOST_NAMESPACES], names[_MOST_NAMESPACES:]


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _refused(duty: Duty, denied: dict[str, list[Right]]) -> Check:
    rights = sorted({right for each in denied.values() for right in each})
    if EVERYWHERE in denied:
        where, role = "cluster-wide", "a ClusterRole that a ClusterRoleBinding gives to these credentials"
    else:
        where, role = f"in {few(denied)}", "a role that a RoleBinding there gives to these credentials"
    return Check(
        duty.name,
        duty.status,
        f"Not allowed {where}: {few(map(str, rights))}. So {duty.without}.",
        f"Add to the rules of {role}:",
        rules_yaml(rights),
        [f"{right} in {space}" if space else str(right) for space, each in denied.items() for right in each],
    )


async def check_cpu_metrics(api: Kubernetes, settings: Settings, roles: Collection[Role]) -> list[Check]:
    policies = policies_that_check_cpu(settings) if Role.REAPER in roles else []
    if not (policies or reads_usage(settings, roles)):
        return []
    try:
        await api.get(POD_METRICS.api_path)
    except ApiError as error:
        trouble, remedy, paste = "is not installed", "Install metrics-server.", None
        if error.status != 404:
            trouble, remedy = f"does not answer ({reason(error)})", "See why metrics-server is unavailable:"
            paste = "kubectl describe apiservice v1beta1.metrics.k8s.io"
    else:
        return [ok(NAME, "metrics.k8s.io answers.")]
    if not policies:
        summary = f"metrics.k8s.io {trouble}, so the dashboard shows no CPU or memory use."
        return [Check(NAME, "warning", summary, remedy, paste)]
    names = [each.name or f"policies[{settings.policies.index(each)}]" for each in policies]
    summary = f"metrics.k8s.io {trouble}, so the reaper will refuse every action of {', '.join(names)}."
    status: Status = "fault" if settings.reaper.is_switched_on else "warning"
    return [Check(NAME, status, summary, f"{_WAIVE} {remedy}", paste, names)]
