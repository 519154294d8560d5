"""Volcano's PodGroups, Queues and Jobs."""

from collections.abc import Iterator

from msgspec import field
from msgspec.structs import replace

from connectors.kubernetes.gangs.hypernodes import HyperNodes, selector_in
from connectors.kubernetes.gangs.terms import Alike, Count, GroupObject, QueueObject, Role, Roles, Terms
from connectors.kubernetes.karpenter.objects import LabelSelector
from connectors.kubernetes.kueue.objects import Template
from connectors.kubernetes.needs import needs_of
from connectors.kubernetes.objects import Condition, Part, PodObject, true_condition
from connectors.kubernetes.owners.objects import OwnerObject
from connectors.kubernetes.requests import effective_requests
from schemas.records.objects import GroupQueue, key_of
from schemas.records.quantities import Quantities, to_resources
from schemas.records.scheduling import Needs, Slice, is_gpu, selects

NAME = "volcano"
GROUP = "scheduling.k8s.io/group-name"  # an annotation of each member
TASK = "volcano.sh/task-spec"
_PARTITION = "volcano.sh/partition-id"
_USUAL_RETRIES = 3


class NetworkTopology(Part):
    mode: str = "hard"
    highest_tier_allowed: Count | None = None
    highest_tier_name: str = ""


class SubGroupPolicy(Part):
    name: str = ""
    network_topology: NetworkTopology | None = None
    sub_group_size: Count = 1
    min_sub_groups: Count = 0
    label_selector: LabelSelector = field(default_factory=LabelSelector)
    match_label_keys: list[str] = []

    @property
    def role(self) -> str:
        return f"subgroup {self.name}"

    def covers(self, labels: dict[str, str]) -> bool:
        keys = self.match_label_keys
        return bool(keys) and all(map(labels.get, keys)) and selects(selector_in(self.label_selector), labels)


class GroupSpec(Part):
    min_member: Count = 0
    min_task_member: dict[str, Count] = {}
    min_resources: Quantities = {}
    queue: str = "default"
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: list[SubGroupPolicy] = []


class GroupStatus(Part):
    phase: str = ""
    conditions: list[Condition] = []


class VolcanoGroup(GroupObject):
    scheduler = NAME
    spec: GroupSpec = field(default_factory=GroupSpec)
    status: GroupStatus = field(default_factory=GroupStatus)

    def check(self) -> None:
        to_resources(self.spec.min_resources)

    def roles_of(self, pod: PodObject) -> Roles:
        metadata = pod.metadata
        return self.roles_by(metadata.annotations.get(TASK) or metadata.labels.get(TASK, ""), metadata.labels)

    def roles_by(self, task: str, labels: dict[str, str]) -> Roles:
        return task, next((each.role for each in self.spec.sub_group_policy if each.covers(labels)), "")


class Task(Part):
    name: str = ""
    replicas: Count = 0
    template: Template = field(default_factory=Template)


class JobSpec(Part):
    tasks: list[Task] = []
    max_retry: Count = 0  # which the webhook takes for unset


class JobStatus(Part):
    retry_count: Count = 0


class VolcanoJob(OwnerObject):
    spec: JobSpec = field(default_factory=JobSpec)
    status: JobStatus = field(default_factory=JobStatus)

    @property
    def survives_restart(self) -> bool:
        """Each restart or resume counts as a retry, and the one that reaches `maxRetry` fails the job."""
        return self.status.retry_count + 1 < (self.spec.max_retry or _USUAL_RETRIES)

    def check(self) -> None:
        for task in self.spec.tasks:
            effective_requests(task.template.spec)


class Guarantee(Part):
    resource: Quantities = {}


class QueueSpec(Part):
    capability: Quantities = {}
    guarantee: Guarantee = field(default_factory=Guarantee)
    parent: str = ""
    affinity: Part | None = None


class QueueStatus(Part):
    state: str = "Open"
    allocated: Quantities = {}


class VolcanoQueue(QueueObject):
    scheduler = NAME
    spec: QueueSpec = field(default_factory=QueueSpec)
    status: QueueStatus = field(default_factory=QueueStatus)

    def record(self) -> GroupQueue:
        spec = self.spec
        # For CPU and memory, a capability of 0 is none.
        limits = {
            resource: amount
            for resource, amount in to_resources(spec.capability).items()
            if amount or resource not in ("cpu", "memory")
        }
        return GroupQueue(
            **self.identity(),
            parent=key_of(NAME, spec.parent) if spec.parent else "",
            inactive=self.status.state != "Open",
            limits=limits,
            used={name: each for name, each in to_resources(self.status.allocated).items() if name in limits},
            guaranteed=to_resources(spec.guarantee.resource),
            unmodelled=("its queue's node groups",) if spec.affinity else (),
        )


def terms_of(group: VolcanoGroup, job: VolcanoJob | None, tree: HyperNodes) -> Terms:
    spec, phase = group.spec, group.status.phase
    terms = Terms(
        spec.queue or "default",
        spec.min_member,
        priority_class=spec.priority_class_name,
        tried=phase in ("Pending", "Inqueue", "Unknown"),
        started=phase == "Completed",
    )
    # A group is Pending from its creation, also while no scheduler runs.
    if phase == "Pending" and not true_condition(group.status.conditions, "Unschedulable"):
        terms.unmodelled.append("why its queue has not admitted it")
    # Volcano overlooks the tasks' minimums where they add up to more than the group's.
    if sum(spec.min_task_member.values()) <= spec.min_member:
        terms.roles = {task: Role(least) for task, least in spec.min_task_member.items()}
    terms.required = _level(spec.network_topology, tree, terms)
    levels = {terms.required}
    for policy in (each for each in spec.sub_group_policy if each.sub_group_size):
        levels.add(level := _level(policy.network_topology, tree, terms))
        slices = (Slice(level, policy.sub_group_size),) if level else ()
        terms.roles[policy.role] = Role(policy.min_sub_groups * policy.sub_group_size, slices)
    terms.levels = tree.path(levels)
    if job and phase in ("", "Pending", "Inqueue"):
        terms.to_come = list(_of_tasks(group, job))
    elif phase == "Pending":
        terms.to_come = list(_of_total(spec))
    return terms


def _level(topology: NetworkTopology | None, tree: HyperNodes, terms: Terms) -> str:
    if topology is None or topology.mode == "soft":
        return ""
    tier, name = topology.highest_tier_allowed, topology.highest_tier_name
    if tier is None and name:
        tier = min((number for number, own in tree.tiers() if own == name), default=None)
    if (name and tier is None) or (tier is not None and not tree):
        terms.unmodelled.append("its network topology, whose HyperNodes are not known")
        return ""
    return "" if tier is None else tree.level(tier)


def _of_tasks(group: VolcanoGroup, job: VolcanoJob) -> Iterator[Alike]:
    """A Job makes no pods until its queue has admitted its group."""
    for task in job.spec.tasks:
        spec, labels = task.template.spec, task.template.metadata.labels | {TASK: task.name, _PARTITION: "0"}
        needs = needs_of(spec, ({}, ("DRA claims",) if spec.resource_claims else ()))
        yield Alike(group.roles_by(task.name, labels), needs, task.replicas)


def _of_total(spec: GroupSpec) -> Iterator[Alike]:
    """Other operators wait likewise, and then all that is known is what the pods will ask for together."""
    total = to_resources(spec.min_resources)
    gpus = {resource: amount for resource, amount in total.items() if is_gpu(resource) and amount}
    # One pod may be a launcher with no GPU.
    for pods in (each for each in (spec.min_member, spec.min_member - 1) if gpus and each > 0):
        if not any(amount % pods for amount in gpus.values()):
            requests = {resource: amount // pods for resource, amount in gpus.items()} | {"pods": 1}
            needs = Needs(requests, unmodelled=("its pods, which do not exist yet",))
            yield Alike((), needs, pods)
            yield Alike((), replace(needs, requests={"pods": 1}), spec.min_member - pods)
            return
