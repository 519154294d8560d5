"""The cluster as its records leave it. The fleet fold and the consolidation fold each keep one."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct, field

from common.times import parse_time
from schemas.events.idle import IdleClosed, IdleEvent
from schemas.records.activity import NodeActivity
from schemas.records.fleet import FindingRecord, NodeReport, RuleAssigned
from schemas.records.lifecycle import Change
from schemas.records.objects import (
    BoundPod,
    ClusterQueue,
    Cohort,
    DisruptionBudget,
    Fabric,
    Flavor,
    FleetRules,
    GroupQueue,
    LocalQueue,
    Named,
    NodeClaim,
    NodeInfo,
    NodePool,
    PendingPod,
    PodGroup,
    Removed,
    Swept,
    Topology,
    Workload,
    key_of,
)
from schemas.records.scheduling import FabricTest
from streams.cluster.recount import reported
from streams.cluster.registers import Register

# By the tag of a record's type, the field of the cluster that holds it.
_FIELDS = {
    "host": "hosts",
    "resident": "bound_pods",
    "pendingpod": "pending_pods",
    "workload": "workloads",
    "topology": "topologies",
    "flavor": "flavors",
    "clusterqueue": "cluster_queues",
    "cohort": "cohorts",
    "localqueue": "local_queues",
    "podgroup": "pod_groups",
    "groupqueue": "group_queues",
    "nodepool": "node_pools",
    "nodeclaim": "node_claims",
    "disruptionbudget": "disruption_budgets",
}


class Idleness(Struct, array_like=True, gc=False):
    since_ms: int
    standby: bool


class Transition(NamedTuple):
    """A thing has come, changed or gone. `cause` is the record that did it."""

    before: Named | None
    after: Named | None
    cause: Change


class View(Protocol):
    """Something that is worked out from the cluster once, and then kept up to date. It is not saved."""

    def follow(self, transition: Transition) -> None: ...


V = TypeVar("V", bound=View)


class Cluster(Struct, dict=True):
    """Things are kept by name, or by namespace/name. Once it has a view, they may change only by `apply`."""

    rules: FleetRules | None = None
    fabric: tuple[FabricTest, ...] = ()
    idle: Register[Idleness] = {}  # pods with an open `idle` finding, by UID
    hosts: Register[NodeInfo] = {}  # with what `node_reports` say of them
    node_reports: Register[NodeReport] = {}
    bound_pods: Register[BoundPod] = field(name="residents", default_factory=dict)
    pending_pods: Register[PendingPod] = {}
    workloads: Register[Workload] = {}
    topologies: dict[str, Topology] = {}
    flavors: dict[str, Flavor] = {}
    cluster_queues: dict[str, ClusterQueue] = {}
    cohorts: dict[str, Cohort] = {}
    local_queues: dict[str, LocalQueue] = {}
    pod_groups: Register[PodGroup] = {}
    group_queues: Register[GroupQueue] = {}
    node_pools: dict[str, NodePool] = {}
    node_claims: Register[NodeClaim] = {}
    disruption_budgets: Register[DisruptionBudget] = {}

    def apply(self, record: Change) -> list[Transition]:
        """Takes in one record. Those that are not about the cluster's state change nothing."""
        transitions = self._take_in(record)
        for view in self._views.values():
            for transition in transitions:
                view.follow(transition)
        return transitions

    def view(self, kind: Callable[["Cluster"], V]) -> V:
        if kind not in self._views:
            self._views[kind] = kind(self)
        view: V = self._views[kind]
        return view

    def drop_view(self, kind: Callable[["Cluster"], View]) -> None:
        self._views.pop(kind, None)

    def drop_views(self) -> None:
        """They refer to it, so with them it is freed only when the garbage collector comes by."""
        self._views.clear()

    @cached_property
    def _views(self) -> dict[object, Any]:
        return {}

    def _take_in(self, record: Change) -> list[Transition]:
        match record:
            case Removed():
                things = self._things(record.of)
                if (thing := things.get(key := record.key)) and thing.uid == record.uid:
                    return [Transition(things.pop(key), None, record)]
            case Named():
                after = (
                    reported(record, self.node_reports.get(record.name))
                    if type(record) is NodeInfo
                    else record
                )
                things, key = self._things(record.tag()), record.key
                before, things[key] = things.get(key), after
                if before and before.uid != record.uid:
                    return [Transition(before, None, record), Transition(None, after, record)]
                return [Transition(before, after, record)]
            case NodeReport():
                return self._take_report(record)
            case Swept():
                return self._sweep(record)
            case FleetRules():
                self.rules = record
            case Fabric():
                self.fabric = record.tests
            case FindingRecord():
                self._note(record.event)
        return []

    def _take_report(self, report: NodeReport) -> list[Transition]:
        self.node_reports[name := report.node] = report
        if report.is_empty:
            del self.node_reports[name]
        if not (before := self.hosts.get(name)) or (after := reported(before, report)) == before:
            return []
        self.hosts[name] = after
        return [Transition(before, after, report)]

    def workload_of(self, pod: BoundPod | PendingPod) -> Workload | None:
        return self.workloads.get(key_of(pod.namespace, pod.workload)) if pod.workload else None

    def group_of(self, pod: BoundPod | PendingPod) -> PodGroup | None:
        return self.pod_groups.get(key_of(pod.namespace, pod.group)) if pod.group else None

    def waits_for_its_gang(self, pod: BoundPod) -> bool:
        return (group := self.group_of(pod)) is not None and bool(group.pod_sets)

    def queue_of(self, workload: Workload) -> ClusterQueue | None:
        local = self.local_queues.get(key_of(workload.namespace, workload.queue))
        return self.cluster_queues.get(local.cluster_queue) if local else None

    def _things(self, tag: str) -> dict[str, Any]:
        return getattr(self, _FIELDS.get(tag, ""), {})

    def _sweep(self, swept: Swept) -> list[Transition]:
        gone = []
        for tag in _FIELDS:
            things = self._things(tag)
            for key, thing in sorted(things.items()):
                waits = isinstance(thing, PendingPod) or (isinstance(thing, Workload) and not thing.grants)
                waits = waits or (isinstance(thing, PodGroup) and bool(thing.pod_sets))
                if thing.time_ms < swept.before_ms and (waits or not swept.only_waiting):
                    gone.append(Transition(things.pop(key), None, swept))
        return gone

    def _note(self, event: IdleEvent) -> None:
        finding = event.data
        if isinstance(event, IdleClosed) or finding.finding != "idle":
            self.idle.pop(finding.pod_uid, None)
        else:
            self.idle[finding.pod_uid] = Idleness(parse_time(finding.since), finding.standby)


def in_order(records: Iterable[Change]) -> list[Change]:
    """One minute's records, each once, in an order that does not depend on how they came.

    Findings go last, as they are decided at the minute's end. Of those, closings go first, so that a
    subscriber never sees two findings open for one name.
    """
    ordered: dict[tuple[Any, ...], Change] = {}
    for record in records:
        if type(record) is FindingRecord:
            event = record.event
            ordered[1, not isinstance(event, IdleClosed), event.subject, event.id] = record
        elif type(record) is RuleAssigned:
            ordered[2, record.uid] = record
        elif type(record) is NodeReport:  # first, so that the minute's own record of the node gets it
            ordered[-1, record.node] = record
        elif type(record) is NodeActivity:
            ordered[3, record.node] = record
        else:
            ordered[0, record.time_ms, record.sequence] = record
    return [ordered[key] for key in sorted(ordered)]
