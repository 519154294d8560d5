"""GPU pods, gathered under the owner that an action would stop."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from typing import NamedTuple

from msgspec import Struct

from common.times import MINUTE_MS, parse_time
from schemas.events.actions import Step
from schemas.events.idle import IS_LOW_USE, OpenFinding
from schemas.records.control import Snoozed, snoozes_of
from schemas.records.fleet import RuleAssigned
from schemas.records.objects import BoundPod, Named, key_of
from schemas.records.ownership import Owner, Ownership, workload_key
from schemas.records.protections import Protections, Snooze
from schemas.settings.policies import Rule
from streams.cluster.pod_index import PodIndex, owner_key
from streams.cluster.state import Cluster
from streams.placement.releases import is_tied

MOST_PODS = 512  # that an event lists, so that it stays well within a Kafka message


class QuietPod(Struct):
    """A pod's open finding."""

    finding: OpenFinding
    since_ms: int
    low_since_ms: int  # since when its findings have all been of low use
    light_since_ms: int | None = None  # since when every reading has been under the threshold
    profiled_since_ms: int = 0  # where it had only point readings before

    @classmethod
    def of(cls, finding: OpenFinding, end_ms: int, earlier: "QuietPod | None") -> "QuietPod":
        """`earlier` is the finding that this one updates, or that closed to make way for it."""
        since_ms, evidence = parse_time(finding.since), finding.evidence
        window_ms = end_ms - evidence.window_minutes * MINUTE_MS
        quiet = cls(finding, since_ms, since_ms, window_ms if finding.is_light else None)
        if earlier is None or not IS_LOW_USE[earlier.finding.finding]:
            return quiet
        quiet.low_since_ms = earlier.low_since_ms
        # What held under a higher threshold says nothing of this one.
        if finding.is_light and evidence.threshold_percent >= earlier.finding.evidence.threshold_percent:
            quiet.light_since_ms = earlier.light_start_ms() or window_ms
        was_blind = earlier.finding.evidence.basis == "point_readings"
        quiet.profiled_since_ms = window_ms if was_blind else earlier.profiled_since_ms
        return quiet

    def light_start_ms(self) -> int | None:
        return self.light_since_ms or (self.since_ms if self.finding.finding == "idle" else None)

    def start_ms(self, step: Step, rule: Rule | None) -> int | None:
        """Since when it has called for the step, if it does."""
        if step == "share" and IS_LOW_USE[self.finding.finding]:
            return self.low_since_ms
        if rule and rule.takes_light_use:
            return self.light_start_ms()
        return self.since_ms if self.finding.finding == "idle" else None


class Member(NamedTuple):
    pod: BoundPod
    ownership: Ownership
    quiet: QuietPod | None
    rule: Rule | None


@dataclass
class OwnedPods:
    """All the GPU pods of one top owner, less those that are terminating."""

    namespace: str
    owner: Owner
    members: list[Member] = field(default_factory=list)
    # Its other GPU pods, by UID: those that wait for a node, and those that terminate and may be at work.
    others: dict[str, str] = field(default_factory=dict)
    shares_workload: bool = False  # with another owner's pods, which Kueue would stop too
    shares_gang: bool = False  # with another owner's pods, which may end with its own
    queue_priority: int = 0  # the highest that a queue gives its pods, which need not reach the pods
    worker_left_ms: int = 0  # when a pod that was not idle last left it
    protections: Protections = field(default_factory=Protections)

    @property
    def snooze(self) -> Snooze | None:
        """It may be over."""
        return self.protections.snooze()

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
        own = (max(each.pod.priority, each.rule.priority if each.rule else 0) for each in self.members)
        return max(self.queue_priority, *own)

    @cached_property
    def active_ms(self) -> int:
        """When its notebook was last in use, with or without its GPUs."""
        return max(each.ownership.active_ms for each in self.members)

    def lapses_ms(self) -> set[int]:
        """When the marks that have an end run out."""
        ends_ms = [bar.until_ms for each in self.members for bar in each.ownership.bars]
        ends_ms += [cap.ends_ms for cap in self.protections.caps.values()]
        return set(filter(None, ends_ms))

    def exempt_until_ms(self) -> int:
        return max(each.ownership.exempt_until_ms for each in self.members)

    def quiet_since_ms(self) -> int | None:
        """Since when all its pods have called for a step of its rule, if they do."""
        if not self.rule:
            return None
        step: Step = "share" if self.rule.share_after_ms and self.can_be_shared() else "reclaim"
        starts_ms = [self.start_ms(each, step) for each in self.members]
        return None if None in starts_ms else max(filter(None, starts_ms))

    def start_ms(self, member: Member, step: Step) -> int | None:
        """Since when the pod has called for the step. Time that point readings cannot clear is left out."""
        if not (quiet := member.quiet) or (start_ms := quiet.start_ms(step, self.rule)) is None:
            return None
        is_counted = self.needs_profiling(member, step) and quiet.finding.evidence.basis == "profiling"
        return max(start_ms, quiet.profiled_since_ms) if is_counted else start_ms

    def needs_profiling(self, member: Member, step: Step) -> bool:
        return step == "reclaim" and bool(self.rule and self.rule.needs_profiling(member.ownership.framework))

    def lacks_profiling(self, step: Step) -> bool:
        return any(
            each.quiet and each.quiet.finding.evidence.basis == "point_readings"
            for each in self.members
            if self.needs_profiling(each, step)
        )

    def not_idle(self) -> list[str]:
        """The UIDs of its GPU pods that may be at work."""
        return sorted(
            [*self.others, *(each.pod.uid for each in self.members if self.start_ms(each, "reclaim") is None)]
        )

    def quiet_members(self, step: Step) -> list[Member]:
        return [member for member in self.members if self.start_ms(member, step) is not None]

    def clock_ms(self, step: Step, rule: Rule) -> int | None:
        """When the step's time began to run: at the last of its pods to fall quiet, and after the grace."""
        starts_ms = [
            max(
                self.start_ms(member, step) or 0,
                member.pod.bound_ms + rule.grace_ms,
                self.worker_left_ms,
                self.active_ms,
            )
            for member in self.quiet_members(step)
        ]
        return max(starts_ms, default=None)

    def can_be_shared(self) -> bool:
        """A shared pool gives a pod one share of one card."""
        return all(
            m.ownership.shareable
            and m.pod.needs.gpus == 1
            and not m.pod.fraction
            and not (m.quiet and m.quiet.finding.gpus < 1)
            for m in self.members
        )


def workloads_of(
    cluster: Cluster,
    keys: Iterable[str],
    findings: Mapping[str, QuietPod],
    assigned: Mapping[str, RuleAssigned],
    snoozes: Mapping[str, Snoozed],
) -> dict[str, OwnedPods]:
    """Those of `keys` that exist, in the order of their first pods' names.

    `snoozes` are those from outside the cluster.
    """
    index = cluster.view(PodIndex)
    workloads: dict[str, OwnedPods] = {}
    others: list[tuple[Named, str | None]] = [(pod, owner_key(pod)) for pod in cluster.pending_pods.values()]
    pods = ((name, key, pod) for key in keys for name, pod in index.of_owner.get(key, {}).items())

    @cache
    def has_many_owners(kueue_key: str) -> bool:
        owners = {owner_key(pod) for pod in index.of_workload[kueue_key].values() if not pod.terminating}
        return len(owners - {None}) > 1

    @cache
    def owners_in(group_key: str) -> set[str | None]:
        """None stands for the pods that hold no GPU, whose owners are not known."""
        return {owner_key(pod) for pod in index.of_group[group_key].values() if not pod.terminating}

    for _, key, pod in sorted(pods):
        if (ownership := pod.ownership) is None:
            continue
        quiet, rule = findings.get(pod.uid), assigned[pod.uid].rule if pod.uid in assigned else None
        if pod.terminating:
            is_idle = quiet and quiet.start_ms("reclaim", rule) is not None
            others += [] if is_idle else [(pod, key)]
            continue
        workload = workloads.get(key) or workloads.setdefault(key, OwnedPods(pod.namespace, ownership.owner))
        workload.members.append(Member(pod, ownership, quiet, rule))
        if pod.workload and has_many_owners(key_of(pod.namespace, pod.workload)):
            workload.shares_workload = True
        if is_tied(pod, cluster):
            fellows = owners_in(key_of(pod.namespace, pod.group))
            is_bare = ownership.owner.kind == "Pod"
            workload.shares_gang |= len(fellows if is_bare else fellows - {None}) > 1
            workload.shares_gang |= is_bare and cluster.waits_for_its_gang(pod)
        if queued := cluster.workload_of(pod):
            workload.queue_priority = max(workload.queue_priority, queued.priority)
        if group := cluster.group_of(pod):
            workload.queue_priority = max(workload.queue_priority, group.priority)
    for other, owner in others:
        if owner in workloads:
            workloads[owner].others[other.uid] = other.name
    for key, workload in workloads.items():
        marked = (snooze for each in workload.members for snooze in each.ownership.snoozes)
        if every_snooze := [*snoozes_of(key, snoozes), *marked]:
            workload.protections = workload.protections.with_snoozes(every_snooze)
    return workloads
