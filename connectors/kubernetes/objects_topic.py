"""Turns observations into the records of the objects topic. It serves live clusters and recordings alike.

What is known of GPUs comes from the lifecycle records, so that the two topics cannot disagree.
"""

from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from common.recent_ids import RecentIds
from common.times import LATEST_MS
from connectors.kubernetes import bound_pods
from connectors.kubernetes.dra.objects import Slice
from connectors.kubernetes.gangs.groups import PodGroups, group_of
from connectors.kubernetes.gangs.hypernodes import HyperNodeObject
from connectors.kubernetes.gangs.terms import GroupObject
from connectors.kubernetes.gangs.terms import QueueObject as GroupQueueObject
from connectors.kubernetes.karpenter import records as karpenter_records
from connectors.kubernetes.karpenter.objects import (
    EventObject,
    NodeClaimObject,
    NodePoolObject,
    PodBudgetObject,
)
from connectors.kubernetes.kueue import records as kueue_records
from connectors.kubernetes.kueue.objects import FlavorObject, QueueObject, TopologyObject, WorkloadObject
from connectors.kubernetes.lifecycle_topic import LifecycleTopic
from connectors.kubernetes.needs import needs_of
from connectors.kubernetes.node_info import host_record
from connectors.kubernetes.objects import NodeObject, Object, Observation, PodObject, instant
from connectors.kubernetes.owners.recreation import is_recreated
from connectors.kubernetes.pods import binding_ms, ending_ms, has_run
from connectors.prices import price_book
from connectors.prices.book import Timeline
from connectors.prices.labels import instance_type
from schemas.events.ledger import PodOutcome
from schemas.records.lifecycle import Change, Node, Pod
from schemas.records.objects import (
    BoundPod,
    Named,
    NodeClaim,
    NodeInfo,
    Outcome,
    PendingPod,
    PodGroup,
    Removed,
    Workload,
)
from schemas.records.scheduling import GPU, Needs
from schemas.settings.config import Settings

_WORKLOAD = "kueue.x-k8s.io/workload"
_KINDS = (
    PodObject
    | NodeObject
    | WorkloadObject
    | TopologyObject
    | FlavorObject
    | QueueObject
    | GroupObject
    | GroupQueueObject
    | NodePoolObject
    | NodeClaimObject
    | PodBudgetObject
)

_Name = tuple[str, str, str]  # kind, namespace and name


@dataclass(slots=True)
class _Known:
    """The object that has a name now."""

    object: Object
    gpus: Node | Pod | None = None
    record: Named | None = None  # the last one sent, with no time set
    latest_ms: int = 0  # nothing more about this name may be dated earlier
    seen_ms: int | None = None
    has_run: bool = False  # of a pod's GPU containers, which its last status may no longer show
    is_unchanged: bool = False  # a node whose record would be what it was at its last heartbeat


class ObjectsTopic:
    def __init__(self, settings: Settings, cluster: LifecycleTopic) -> None:
        self._prices = price_book(settings)
        self._cluster = cluster
        self._kinds = settings.kinds()
        self._groups = PodGroups()
        self._named: dict[_Name, _Known] = {}
        self._priced: dict[_Name, Timeline] = {}  # NodeClaims, and nodes that have no lifecycle record
        self._next_price_ms = LATEST_MS  # none of those changes before
        self._workloads: dict[_Name, str] = {}  # by their owner
        self._claiming: dict[_Name, _Known] = {}  # those that wait, and ask for devices through DRA
        self._over = RecentIds()  # ended UIDs and sent notices, so that a late event revives nothing
        self._records: list[Change] = []
        self._sequence = count(1)

    def see(self, observation: Observation, changes: list[Change]) -> None:
        """`changes` are the lifecycle records that the observation led to."""
        obj, name = observation.object, _name(observation.object)
        is_repeat = observation.deleted and (last := self._named.get(name)) and last.object is obj
        known = self._find(observation, name) if isinstance(obj, _KINDS) else None
        gpus = known and known.gpus
        if isinstance(obj, NodeObject) and known:
            self._groups.tree.see_node(obj, deleted=observation.deleted)
        self.follow(changes, observation.seen_ms)
        if not isinstance(obj, PodObject):
            self._regroup(self._groups.see_other(obj, deleted=observation.deleted), observation.seen_ms)
        if known:
            # `follow` has just sent a pod whose lifecycle record is new.
            is_sent = isinstance(known.record, BoundPod) and bool(is_repeat or known.gpus is not gpus)
            self._update(known, observation, is_sent=is_sent)
        elif isinstance(obj, Slice) and (host := self._named.get(("Node", "", obj.spec.node_name))):
            if host.record:  # its driver may be of an accelerator that is not known
                self._send(host, self._record(host, observation.seen_ms), observation.seen_ms)
        elif isinstance(obj, EventObject) and not observation.deleted:
            notice = karpenter_records.notice_record(obj, observation.seen_ms)
            if notice and self._over.add(f"{notice.uid}/{notice.happened_ms}"):
                self.add(notice)
        elif isinstance(obj, HyperNodeObject):
            self._see_hypernode(obj, observation)
        elif obj.kind.startswith("ResourceClaim"):
            self._ask_again(obj.metadata.namespace, observation.seen_ms)

    def follow(self, changes: list[Change], seen_ms: int) -> None:
        for change in changes:
            if isinstance(change, Node | Pod):
                name = (
                    ("Node", "", change.node)
                    if isinstance(change, Node)
                    else ("Pod", change.namespace, change.name)
                )
                if (holder := self._named.get(name)) and holder.object.metadata.uid == change.uid:
                    holder.gpus = change
                    at_ms = change.time_ms if isinstance(change, Node) else seen_ms
                    self._send(holder, self._record(holder, at_ms), change.time_ms)

    def add(self, record: Change) -> None:
        """Numbers a record and queues it behind the others."""
        self._queue(record, record.time_ms)

    def reprice(self, time_ms: int) -> None:
        """Sends each machine again at the instants, up to this one, at which its price has changed."""
        if time_ms >= self._next_price_ms:
            for name in self._priced:
                self._reprice(name, time_ms)
            self._next_price_ms = min((each.next_ms for each in self._priced.values()), default=LATEST_MS)

    def rejoin_jobs(self, time_ms: int) -> None:
        for known in self._named.values():
            if isinstance(known.record, PendingPod | Workload | PodGroup):
                self._send(known, self._record(known, time_ms), time_ms)

    def drain(self) -> list[Change]:
        records, self._records = self._records, []
        return records

    def _queue(self, record: Change, time_ms: int) -> None:
        self._records.append(replace(record, time_ms=time_ms, sequence=next(self._sequence)))

    def _find(self, observation: Observation, name: _Name) -> _Known | None:
        obj, seen_ms = observation.object, observation.seen_ms
        if obj.metadata.uid in self._over:
            return None
        known = self._named.get(name)
        if known and known.object.metadata.uid != obj.metadata.uid:
            if (obj.created_ms or seen_ms) < (known.object.created_ms or 0):
                return None  # late news of the name's last owner
            self._end(known, min(obj.created_ms or seen_ms, seen_ms), went_unseen=True)
            known = _Known(obj, latest_ms=known.latest_ms)
        known = self._named[name] = known or _Known(obj)
        known.is_unchanged = (
            isinstance(obj, NodeObject)
            and obj.repeats(known.object)
            and not any(taint.time_added for taint in obj.spec.taints)  # those count from their time on
        )
        known.object = obj
        self._claiming.pop(name, None)
        if _waits_on_claims(obj):
            self._claiming[name] = known
        return known

    def _update(self, known: _Known, observation: Observation, *, is_sent: bool) -> None:
        obj, seen_ms = observation.object, observation.seen_ms
        ended_ms = ending_ms(obj, seen_ms, known.seen_ms) if isinstance(obj, PodObject) else None
        finish = kueue_records.finish_of(obj) if isinstance(obj, WorkloadObject) else None
        if isinstance(obj, WorkloadObject):
            self._workloads |= dict.fromkeys(_owners(obj), obj.metadata.name)
        elif isinstance(obj, GroupObject):
            self._groups.see_group(obj, deleted=False)
        needs_no_record = is_sent or (known.record and (ended_ms or finish or known.is_unchanged))
        if not needs_no_record or isinstance(known.record, PendingPod):
            record = self._record(known, seen_ms)
            self._send(known, record, self._time_of(record, known, seen_ms))
        self._reprice(_name(obj), seen_ms)
        known.seen_ms = seen_ms
        known.has_run = known.has_run or (isinstance(obj, PodObject) and has_run(obj))
        if finish:
            self._end(known, min(finish[1] or seen_ms, seen_ms), finish[0])
        elif ended_ms is not None or observation.deleted:
            went_unseen = observation.missed_since_ms is not None
            self._end(known, seen_ms if ended_ms is None else ended_ms, went_unseen=went_unseen)
        elif isinstance(obj, PodObject):
            self._regroup(self._groups.see_pod(obj, self._needs_of, ended=False), seen_ms)

    def _record(self, known: _Known, seen_ms: int) -> Named | None:
        match obj := known.object:
            case NodeObject():
                host = host_record(obj, known.gpus if isinstance(known.gpus, Node) else None, seen_ms)
                host.unknown_accelerators = self._cluster.unknown_accelerators(obj)
                if tiers := self._groups.tree.labels_of(host.name):
                    host.labels = host.labels | tiers
                return host
            case PodObject():
                return self._pod_record(obj, known, seen_ms)
            case WorkloadObject():
                return self._workload_record(obj)
            case TopologyObject():
                return kueue_records.topology_record(obj)
            case FlavorObject():
                return kueue_records.flavor_record(obj)
            case QueueObject():
                return kueue_records.queue_record(obj)
            case GroupObject():
                return self._group_record(obj)
            case GroupQueueObject():
                return obj.record()
            case NodePoolObject():
                return karpenter_records.node_pool_record(obj)
            case NodeClaimObject():
                return karpenter_records.node_claim_record(obj)
            case PodBudgetObject():
                return karpenter_records.disruption_budget_record(obj)
        return None

    def _workload_record(self, obj: WorkloadObject) -> Workload:
        cluster, namespace = self._cluster, obj.metadata.namespace
        team = cluster.payers.of(obj).team
        record = kueue_records.workload_record(obj, team, lambda spec: cluster.claimed(namespace, spec, None))
        labels = {
            key: text for each in obj.spec.pod_sets for key, text in each.template.metadata.labels.items()
        }
        return replace(record, standing=cluster.resolver.standing(obj, record.priority, labels))

    def _group_record(self, obj: GroupObject) -> PodGroup:
        record, member = self._groups.record(obj)
        record.team = self._cluster.payers.of(member).team
        record.standing = self._cluster.resolver.standing(member, record.priority)
        return record

    def _regroup(self, groups: list[GroupObject], time_ms: int) -> None:
        for obj in groups:
            if known := self._named.get(_name(obj)):
                self._send(known, self._group_record(obj), time_ms)

    def _see_hypernode(self, obj: HyperNodeObject, observation: Observation) -> None:
        tree = self._groups.tree
        tiers, nodes = tree.tiers(), tree.see(obj, deleted=observation.deleted)
        for known in filter(None, (self._named.get(("Node", "", node)) for node in sorted(nodes))):
            self._send(known, self._record(known, observation.seen_ms), observation.seen_ms)
        if tree.tiers() != tiers:
            self._regroup(self._groups.all(), observation.seen_ms)

    def _needs_of(self, pod: PodObject) -> Needs:
        return needs_of(pod.spec, self._cluster.claimed(pod.metadata.namespace, pod.spec, pod.status))

    def _pod_record(self, pod: PodObject, known: _Known, seen_ms: int) -> Named | None:
        owners, namespace, earlier = self._cluster.owners, pod.metadata.namespace, known.record
        workload = pod.metadata.annotations.get(_WORKLOAD, "")
        if isinstance(earlier, BoundPod | PendingPod):
            workload = workload or earlier.workload
        for kind, name in [("Pod", pod.metadata.name), *owners.chain(pod)] if self._workloads else ():
            workload = workload or self._workloads.get((kind, namespace, name), "")
        if not pod.spec.node_name:
            claimed = self._cluster.claimed(namespace, pod.spec, pod.status)
            team = self._cluster.payers.of(pod).team
            if pending := bound_pods.pending_record(pod, claimed, team, workload):
                pending.group, pending.person = group_of(pod), self._cluster.resolver.person(pod)
                pending.owner, pending.standing = (
                    owners.top(pod),
                    self._cluster.resolver.standing(pod, pending.priority),
                )
            return pending
        bound_ms = (
            earlier.bound_ms if isinstance(earlier, BoundPod) else binding_ms(pod, seen_ms, known.seen_ms)
        )
        gpus = known.gpus if isinstance(known.gpus, Pod) else None
        bound = bound_pods.bound_pod_record(pod, gpus, bound_ms, workload)
        bound.group, bound.recreated = group_of(pod), is_recreated(pod, owners, self._kinds)
        return bound

    def _time_of(self, record: Named | None, known: _Known, seen_ms: int) -> int:
        """A change happens when it is seen. A first record dates from when the object says."""
        obj = known.object
        if record is None or type(record) is type(known.record):
            return seen_ms
        if isinstance(record, BoundPod):
            return record.bound_ms
        if isinstance(obj, PodObject):
            return min(bound_pods.unschedulable_ms(obj) or seen_ms, seen_ms)
        if isinstance(record, Workload) and record.admitted_ms:
            return min(record.admitted_ms, seen_ms)
        from_creation = isinstance(record, NodeInfo) or (
            isinstance(record, NodeClaim) and not (record.node or record.deleting_ms)
        )
        moments = [obj.metadata.creation_timestamp] if from_creation else obj.moments()
        return min(max(filter(None, map(instant, moments)), default=seen_ms), seen_ms)

    def _ask_again(self, namespace: str, seen_ms: int) -> None:
        """What a waiting pod asks for through DRA is in other objects, which may come after it."""
        for known in (each for (_, home, _), each in self._claiming.items() if home == namespace):
            record = self._record(known, seen_ms)
            self._send(known, record, self._time_of(record, known, seen_ms))
            if isinstance(known.object, PodObject):
                self._regroup(self._groups.see_pod(known.object, self._needs_of, ended=False), seen_ms)

    def _with_price(self, known: _Known, record: NodeInfo | NodeClaim, time_ms: int) -> Named:
        name = _name(known.object)
        if record.cards if isinstance(record, NodeInfo) else not instance_type(record.labels):
            self._priced.pop(name, None)  # the lifecycle records price the first, and nothing the second
            return record
        cards = record.room.get(GPU, 0) if isinstance(record, NodeClaim) else 0
        self._priced[name] = self._prices.timeline(record.labels, cards, max(known.latest_ms, time_ms))
        self._next_price_ms = min(self._next_price_ms, self._priced[name].next_ms)
        return replace(record, price=self._priced[name].price)

    def _reprice(self, name: _Name, time_ms: int) -> None:
        if prices := self._priced.get(name):
            known = self._named[name]
            for change_ms in prices.pass_to(time_ms):
                assert known.record
                known.record, known.latest_ms = replace(known.record, price=prices.price), change_ms
                self._queue(known.record, known.latest_ms)

    def _send(self, known: _Known, record: Named | None, time_ms: int) -> None:
        if isinstance(record, NodeInfo | NodeClaim):
            record = self._with_price(known, record, time_ms)
        if record == known.record:
            return
        if type(record) is not type(known.record):
            self._remove(known, time_ms)
        known.record, known.latest_ms = record, max(known.latest_ms, time_ms)
        if record:
            self._queue(record, known.latest_ms)

    def _remove(
        self,
        known: _Known,
        time_ms: int,
        outcome: Outcome = "stopped",
        restarted_ms: int = 0,
        ending: PodOutcome | None = None,
    ) -> None:
        if record := known.record:
            known.latest_ms = max(known.latest_ms, time_ms)
            self.add(
                Removed(
                    time_ms=known.latest_ms,
                    of=record.tag(),
                    uid=record.uid,
                    name=record.name,
                    namespace=record.namespace,
                    ended_ms=time_ms,
                    outcome=outcome,
                    restarted_ms=restarted_ms,
                    ending=ending,
                )
            )

    def _end(
        self, known: _Known, time_ms: int, outcome: Outcome = "stopped", *, went_unseen: bool = False
    ) -> None:
        obj = known.object
        if isinstance(obj, PodObject):
            ending = bound_pods.ending_of(obj, has_run=known.has_run, went_unseen=went_unseen)
            restarted_ms = bound_pods.restarted_ms(obj, time_ms)
            self._remove(known, time_ms, bound_pods.outcome_of(obj), restarted_ms, ending)
            self._regroup(self._groups.see_pod(obj, self._needs_of, ended=True), time_ms)
        else:
            self._remove(known, time_ms, outcome)
        if isinstance(obj, GroupObject):
            self._groups.see_group(obj, deleted=True)
        for owner in _owners(obj) if isinstance(obj, WorkloadObject) else ():
            if self._workloads.get(owner) == obj.metadata.name:
                del self._workloads[owner]
        self._over.add(obj.metadata.uid)
        self._claiming.pop(name := _name(obj), None)
        self._priced.pop(name, None)
        del self._named[name]


def _name(obj: Object) -> _Name:
    if obj.kind == "Pod":
        return obj.kind, obj.metadata.namespace, obj.metadata.name
    if isinstance(obj, GroupQueueObject):  # each scheduler has its own `default`
        return obj.kind, obj.scheduler, obj.metadata.name
    return obj.kind, "" if obj.kind == "Node" else obj.metadata.namespace, obj.metadata.name


def _owners(workload: WorkloadObject) -> list[_Name]:
    return [
        (owner.kind, workload.metadata.namespace, owner.name) for owner in workload.metadata.owner_references
    ]


def _waits_on_claims(obj: Object) -> bool:
    if isinstance(obj, WorkloadObject):
        return any(pod_set.template.spec.resource_claims for pod_set in obj.spec.pod_sets)
    return isinstance(obj, PodObject) and bool(obj.spec.resource_claims) and not obj.spec.node_name
