"""The PodGroups, Queues and Topologies of the KAI scheduler, which is also Run:ai's."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from math import floor, inf

from msgspec import field

from connectors.kubernetes.gangs.terms import Count, GangObject, GroupObject, QueueObject, Role, Roles, Terms
from connectors.kubernetes.objects import Part, PodObject
from schemas.records.objects import GroupQueue, key_of
from schemas.records.quantities import Quantities, to_resources
from schemas.records.scheduling import MAX_AMOUNT, Resources, Slice

NAME = "kai"
GROUP = "pod-group-name"  # an annotation of each member
# The classes that KAI installs, and its default, for where PriorityClasses cannot be read.
PRIORITIES = {"": 50, "train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
_SUBGROUP = "kai.scheduler/subgroup-name"
_PROTECTED_FROM = {"preemptible": inf, "non-preemptible": -inf}
_USUALLY_PROTECTED_FROM = 100
_OVER_QUOTA = ("NonPreemptibleOverQuota", "OverLimit")
_DEEPEST = 32  # of subgroups
# By KAI's name: the resources that count towards it, and their units in one of KAI's.
_RESOURCES = {
    "gpu": (("nvidia.com/gpu", "amd.com/gpu"), 1),
    "cpu": (("cpu",), 1),
    "memory": (("memory",), 10**6),
}


class Constraint(Part):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class SubGroup(Part):
    name: str
    parent: str = ""
    min_member: Count = 0
    min_sub_group: Count | None = None
    topology_constraint: Constraint = field(default_factory=Constraint)


class GroupSpec(Part):
    min_member: Count = 1
    min_sub_group: Count | None = None
    sub_groups: list[SubGroup] = []
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    topology_constraint: Constraint = field(default_factory=Constraint)


class Explanation(Part):
    reason: str = ""
    message: str = ""

    @property
    def is_misconfigured(self) -> bool:
        """A missing topology has no reason of its own."""
        return self.reason == "QueueDoesNotExist" or self.message.startswith("Requested topology ")


class SchedulingCondition(Part):
    reasons: list[Explanation] = []


class GroupStatus(Part):
    scheduling_conditions: list[SchedulingCondition] = []


class KaiGroup(GroupObject):
    scheduler = NAME
    spec: GroupSpec = field(default_factory=GroupSpec)
    status: GroupStatus = field(default_factory=GroupStatus)

    def roles_of(self, pod: PodObject) -> Roles:
        return (pod.metadata.labels.get(_SUBGROUP, ""),)


class Level(Part):
    node_label: str
    alias: str = ""


class TopologySpec(Part):
    levels: list[Level] = []


class KaiTopology(GangObject):
    scheduler = NAME
    spec: TopologySpec = field(default_factory=TopologySpec)

    def labels(self) -> dict[str, str]:
        """Each level's label, widest first, by either of its names."""
        return {
            name: each.node_label
            for each in self.spec.levels
            for name in (each.node_label, each.alias)
            if name
        }


class Share(Part):
    """Below 0 there is no bound. An amount that is not set is 0."""

    quota: float = 0
    limit: float = 0


class QueueSpec(Part):
    parent_queue: str = ""
    resources: dict[str, Share] = {}


class QueueStatus(Part):
    allocated: Quantities = {}
    allocated_non_preemptible: Quantities = {}


class KaiQueue(QueueObject):
    scheduler = NAME
    spec: QueueSpec = field(default_factory=QueueSpec)
    status: QueueStatus = field(default_factory=QueueStatus)

    def record(self) -> GroupQueue:
        limits, quotas = self._bounds(lambda share: share.limit), self._bounds(lambda share: share.quota)
        used, protected = map(to_resources, (self.status.allocated, self.status.allocated_non_preemptible))
        return GroupQueue(
            **self.identity(),
            parent=key_of(NAME, self.spec.parent_queue) if self.spec.parent_queue else "",
            limits=limits,
            used={name: amount for name, amount in used.items() if name in limits},
            protected_limits=quotas,
            protected_used={name: amount for name, amount in protected.items() if name in quotas},
        )

    def _bounds(self, bound_of: Callable[[Share], float]) -> Resources:
        return {
            resource: floor(min(bound * unit, MAX_AMOUNT))
            for name, (resources, unit) in _RESOURCES.items()
            if (bound := bound_of(self.spec.resources.get(name, Share()))) >= 0
            for resource in resources
        }


def terms_of(group: KaiGroup, topologies: Mapping[str, Mapping[str, str]]) -> Terms:
    """`topologies` has the labels of each."""
    spec, conditions = group.spec, group.status.scheduling_conditions
    said = conditions[-1].reasons if conditions else []
    terms = Terms(
        spec.queue,
        0 if spec.sub_groups else spec.min_member,
        priority_class=spec.priority_class_name,
        protected_from=_PROTECTED_FROM.get(spec.preemptibility, _USUALLY_PROTECTED_FROM),
        tried=bool(conditions),
        over_quota=any(each.reason in _OVER_QUOTA for each in said),
        refused=any(each.is_misconfigured for each in said),
    )
    constraints = [spec.topology_constraint, *(each.topology_constraint for each in spec.sub_groups)]
    topology = next((each.topology for each in constraints if each.topology), "")
    labels = topologies.get(topology, {})
    named: list[str] = []

    def label(constraint: Constraint, level: str) -> str:
        if not (constraint.topology and level):
            return ""
        if constraint.topology != topology or level not in labels:
            terms.unmodelled.append(f"its topology {constraint.topology}, which is not known to have {level}")
        named.append(labels.get(level, level))
        return named[-1]

    own = spec.topology_constraint
    terms.required = label(own, own.required_topology_level)
    terms.preferred = label(own, own.preferred_topology_level)
    children: dict[str, list[SubGroup]] = defaultdict(list)
    for each in {each.name: each for each in spec.sub_groups if each.name}.values():
        children[each.parent.lower()].append(each)

    def roles_under(name: str, wanted: int | None, depth: int) -> dict[str, Role]:
        """A subgroup that must stay in one domain is a slice, as large as its minimum."""
        options = []
        for child in children.get(name, ()) if depth else ():
            roles = roles_under(child.name, child.min_sub_group, depth - 1)
            roles = roles or {child.name: Role(child.min_member)}
            pods, constraint = sum(role.least for role in roles.values()), child.topology_constraint
            if pods and (level := label(constraint, constraint.required_topology_level)):
                roles = {
                    leaf: Role(least, (Slice(level, pods), *(each for each in inner if each.level != level)))
                    for leaf, (least, inner) in roles.items()
                }
            options.append((pods, roles))
        if wanted is not None and wanted < len(options):
            terms.unmodelled.append("which of its subgroups make up its minimum")
        options.sort(key=lambda option: option[0])
        return {
            leaf: role if wanted is None or place < wanted else Role(0)
            for place, (_, roles) in enumerate(options)
            for leaf, role in roles.items()
        }

    terms.roles = roles_under("", spec.min_sub_group, _DEEPEST)
    terms.levels = tuple(dict.fromkeys([*labels.values(), *named])) if named else ()
    return terms
