"""GPU pods, gathered under the owner that an action would stop."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from typing import NamedTuple

from msgspec import Struct

from schemas.actions import Step
from schemas.custody import Custody, Owner, Snooze, workload_key
from schemas.events import OpenFinding
from schemas.fleet import Ruled
from schemas.objects import Named, Resident, key_of
from schemas.policies import Rule
from streams.folds.cluster import Cluster
from streams.folds.lookup import Lookup, owner_key

MOST_PODS = 512  # that an event lists, so that it stays well within a Kafka message


class Quiet(Struct):
    """A pod's open finding."""

    finding: OpenFinding
    since_ms: int
    low_since_ms: int  # since when it has been either idle or underused

    def start_ms(self, step: Step) -> int | None:
        """Since when it has called for the step, if it does."""
        if step == "share" and self.finding.finding in ("idle", "underused"):
            return self.low_since_ms
        return self.since_ms if self.finding.finding == "idle" else None


class Member(NamedTuple):
    pod: Resident
    custody: Custody
    quiet: Quiet | None
    rule: Rule | None

    def start_ms(self, step: Step) -> int | None:
        return self.quiet.start_ms(step) if self.quiet else None


@dataclass
class Unit:
    """All the GPU pods of one top owner, less those that are terminating."""

    namespace: str
    owner: Owner
    members: list[Member] = field(default_factory=list)
    # Its other GPU pods, by UID: those that wait for a node, and those that terminate and may be at work.
    others: dict[str, str] = field(default_factory=dict)
    shares_workload: bool = False  # with another owner's pods, which Kueue would stop too
    stirred_ms: int = 0  # when a pod that was not idle last left it
    snooze: Snooze | None = None

    @cached_property
    def key(self) -> str:
        return workload_key(self.namespace, self.owner)

    @cached_property
    def rule(self) -> Rule | None:
        """Replicas that started under different rules get the most lenient."""
        rules = list(dict.fromkeys(member.rule for member in self.members if member.rule))
        return reduce(Rule.gentler, rules) if rules else None

    @cached_property
    def standing(self) -> int:
        """What a waiting job must outrank."""
        return max(max(each.pod.priority, each.rule.priority if each.rule else 0) for each in self.members)

    def not_idle(self) -> list[str]:
        """The UIDs of its GPU pods that may be at work."""
        return sorted(
            [*self.others, *(each.pod.uid for each in self.members if each.start_ms("reclaim") is None)]
        )

    def quiet_members(self, step: Step) -> list[Member]:
        return [member for member in self.members if member.start_ms(step) is not None]

    def clock_ms(self, step: Step, rule: Rule) -> int | None:
        """When the step's time began to run: at the last of its pods to fall quiet, and after the grace."""
        starts_ms = [
            max(member.start_ms(step) or 0, member.pod.bound_ms + rule.grace_ms, self.stirred_ms)
            for member in self.quiet_members(step)
        ]
        return max(starts_ms, default=None)

    def can_be_shared(self) -> bool:
        """A shared pool gives a pod one share of one card."""
        return all(
            m.custody.shareable and m.pod.needs.gpus == 1 and not (m.quiet and m.quiet.finding.gpus < 1)
            for m in self.members
        )


def units_of(
    cluster: Cluster,
    keys: Iterable[str],
    findings: Mapping[str, Quiet],
    rulings: Mapping[str, Ruled],
    snoozes: Iterable[tuple[str, Snooze]],
) -> dict[str, Unit]:
    """Those of `keys` that exist, in the order of their first pods' names.

    `snoozes` are those from outside the cluster, each with its unit's key.
    """
    lookup = cluster.view(Lookup)
    units: dict[str, Unit] = {}
    others: list[tuple[Named, str | None]] = [(pod, owner_key(pod)) for pod in cluster.pending_pods.values()]
    every_snooze = list(snoozes)
    pods = ((name, key, pod) for key in keys for name, pod in lookup.of_owner.get(key, {}).items())

    @cache
    def has_many_owners(workload: str) -> bool:
        owners = {owner_key(pod) for pod in lookup.of_workload[workload].values() if not pod.terminating}
        return len(owners - {None}) > 1

    for _, key, pod in sorted(pods):
        if (custody := pod.custody) is None:
            continue
        if pod.terminating:
            is_idle = pod.uid in findings and findings[pod.uid].start_ms("reclaim") is not None
            others += [] if is_idle else [(pod, key)]
            continue
        ruled = rulings.get(pod.uid)
        unit = units.get(key) or units.setdefault(key, Unit(pod.namespace, custody.owner))
        unit.members.append(Member(pod, custody, findings.get(pod.uid), ruled.rule if ruled else None))
        if pod.workload and has_many_owners(key_of(pod.namespace, pod.workload)):
            unit.shares_workload = True
        if custody.snooze:
            every_snooze.append((key, custody.snooze))
    for other, owner in others:
        if owner in units:
            units[owner].others[other.uid] = other.name
    for key, snooze in sorted(every_snooze, key=lambda each: each[1].until_ms):
        if key in units:
            units[key].snooze = snooze
    return units
