"""Gathers pods under their top owners, with the rules, snoozes and actions that apply to each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from common.times import SECOND_MS, format_time
from fallow.dashboard.queries.nodes import OTHER, Holder, Site, total_load
from fallow.dashboard.queries.tables import in_cards
from fallow.dashboard.responses.overview import Reclaimed, WorkloadRow, WorkloadStatus
from schemas.records.control import Acted
from schemas.records.objects import PendingPod
from schemas.records.ownership import Owner, workload_key
from schemas.records.protections import Snooze
from schemas.settings.owner_kinds import OwnerKind
from schemas.settings.policies import Rule
from sinks.view.standing import Standing
from streams.folds.fleet.fold import FleetFold
from streams.folds.fleet.reclaim.workloads import OwnedPods

_BUSIEST_FIRST: tuple[WorkloadStatus, ...] = (
    "running",
    "unmeasured",
    "idle",
    "standby",
    "pending",
    "reclaimed",
)


class Group(NamedTuple):
    row: WorkloadRow
    holders: list[Holder]  # by name
    rules: list[Rule]  # one for each pod that has any
    pending: list[PendingPod]


@dataclass
class _Parts:
    namespace: str
    owner: Owner
    holders: list[Holder] = field(default_factory=list)
    pending: list[PendingPod] = field(default_factory=list)
    acted: Acted | None = None
    reclaim_due: str | None = None


def groups_of(
    fold: FleetFold, sites: list[Site], standing: Standing, kinds: Mapping[str, OwnerKind], until_ms: int
) -> dict[str, Group]:
    units, groups = fold.reclaim.workloads(fold.cluster), {}
    for key, parts in sorted(_gather(fold, sites, standing).items()):
        parts.holders.sort(key=lambda holder: holder.row.name)
        unit, kind = units.get(key), kinds.get(parts.owner.kind)
        if parts.holders:
            framework = parts.holders[0].row.framework
        else:
            framework = (
                (parts.acted and standing.framework_of(parts.acted)) or (kind and kind.framework) or OTHER
            )
        snooze = standing.protections(key, unit.protections if unit else None).snooze_at(until_ms)
        rules = [member.rule for member in unit.members if member.rule] if unit else []
        row = _row(parts, unit, framework, snooze, until_ms)
        groups[key] = Group(row, parts.holders, rules, parts.pending)
    return groups


def busiest(statuses: Iterable[str]) -> WorkloadStatus | None:
    present = set(statuses)
    return next((status for status in _BUSIEST_FIRST if status in present), None)


def _gather(fold: FleetFold, sites: list[Site], standing: Standing) -> dict[str, _Parts]:
    gathered: dict[str, _Parts] = {}

    def parts_of(namespace: str, owner: Owner) -> _Parts:
        key = workload_key(namespace, owner)
        return gathered.get(key) or gathered.setdefault(key, _Parts(namespace, owner))

    for holder in (holder for site in sites for holder in site.holders):
        parts_of(holder.row.namespace, Owner(holder.row.owner_kind, holder.row.owner_name)).holders.append(
            holder
        )
    for pod in fold.cluster.pending_pods.values():
        parts_of(pod.namespace, pod.owner or Owner("Pod", pod.name)).pending.append(pod)
    for acted in standing.acted().values():
        parts_of(acted.namespace, acted.owner).acted = acted
    for action in (spell.action for spell in fold.reclaim.spells.open.values()):
        parts = gathered.get(workload_key(action.namespace, action.owner))
        if parts and action.action == "reclaim" and action.due:
            parts.reclaim_due = min(action.due, parts.reclaim_due or action.due)
    return gathered


def _row(
    parts: _Parts, unit: OwnedPods | None, framework: str, snooze: Snooze | None, until_ms: int
) -> WorkloadRow:
    holders, acted, rule = parts.holders, parts.acted, unit.rule if unit else None
    pods, bound_pods = [each.row for each in holders], [each.bound_pod for each in holders]
    started_ms = min((pod.bound_ms for pod in bound_pods), default=None)
    load = total_load(each.load for each in holders)
    states = ["running" if pod.state == "busy" else pod.state for pod in pods]
    teams = [
        *(pod.team for pod in pods),
        *(pod.team for pod in parts.pending),
        acted.team if acted else "",
    ]
    # Pods that metrics.k8s.io leaves out would make the sum look too low.
    is_metered = bool(pods) and all(pod.cpu_used_cores is not None for pod in pods)
    is_idle = bool(pods) and all(pod.finding == "idle" for pod in pods)
    return WorkloadRow(
        namespace=parts.namespace,
        kind=parts.owner.kind,
        name=parts.owner.name,
        team=next(filter(None, teams), None),
        person=next(filter(None, (pod.ownership.person for pod in bound_pods if pod.ownership)), None),
        framework=framework,
        status=busiest(states) or ("pending" if parts.pending else "reclaimed"),
        started=None if started_ms is None else format_time(started_ms),
        runtime_seconds=None if started_ms is None else max(0, until_ms - started_ms) // SECOND_MS,
        pods=len(pods),
        pending_pods=len(parts.pending),
        cards=in_cards(sum(sum(each.usage.cards.values()) for each in holders)),
        gpu_percent=load.gpu_percent,
        gpu_memory_percent=load.memory_percent,
        cpu_requested_cores=sum(pod.needs.requests.get("cpu", 0) for pod in bound_pods) / 1000,
        cpu_used_cores=round(sum(pod.cpu_used_cores or 0 for pod in pods), 3) if is_metered else None,
        memory_requested_bytes=sum(pod.needs.requests.get("memory", 0) for pod in bound_pods),
        memory_used_bytes=sum(pod.memory_used_bytes or 0 for pod in pods) if is_metered else None,
        idle_since=max(pod.finding_since or "" for pod in pods) if is_idle else None,
        rule=rule.name if rule else None,
        priority=rule.priority if rule else None,
        idle_threshold_seconds=60 * rule.window_minutes if rule else None,
        snoozed_until=format_time(snooze.until_ms) if snooze else None,
        snooze_reason=snooze.reason or None if snooze else None,
        reclaim_due=parts.reclaim_due,
        reclaimed=Reclaimed(acted.action, format_time(acted.sent_ms), acted.did, acted.spell)
        if acted
        else None,
        can_reclaim=is_idle and rule is not None and "standby" not in states,
        can_restore=acted is not None,
    )
