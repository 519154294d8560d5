"""Turns observed Kubernetes objects into lifecycle records. It serves live clusters and recordings alike.

A record's time is when the thing happened, as far as the object says, so a first record may be
dated before its observation. The records of any one pod or node never go back in time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import msgspec

from common.amounts import plus_times
from common.recent_ids import RecentIds
from common.times import LATEST_MS, MINUTE_MS
from connectors.kubernetes.dra.demand import ClaimDemand
from connectors.kubernetes.dra.holdings import Holdings
from connectors.kubernetes.dra.objects import Claim, ClaimTemplate, Slice
from connectors.kubernetes.dra.slices import Slices
from connectors.kubernetes.gpu_labels import discovery_labels
from connectors.kubernetes.karpenter.objects import PodBudgetObject
from connectors.kubernetes.nodes import history, node_record
from connectors.kubernetes.objects import NodeObject, Object, Observation, PodObject, PodSpec, PodStatus
from connectors.kubernetes.owners.chain import Key, Owners
from connectors.kubernetes.owners.companions import Companions
from connectors.kubernetes.owners.objects import OwnerObject
from connectors.kubernetes.owners.ownership import OwnershipResolver
from connectors.kubernetes.pods import Payers, attempt_of, binding_ms, ending_ms, pod_record
from connectors.kubernetes.sharing.fractions import Fractions, may_hold_gpus
from connectors.kubernetes.sharing.reservations import is_placeholder
from connectors.kubernetes.unknown_accelerators import unknown_accelerators
from connectors.prices import price_book
from connectors.prices.book import Timeline
from schemas.records.lifecycle import Change, Ended, Lost, Node, Pod
from schemas.settings.config import Settings

_NAMED = PodObject, NodeObject
_REST_OF_POOL_MS = MINUTE_MS  # how long a pool's slices may take to appear


@dataclass(slots=True)
class _Known:
    """The pod or node that has a name now."""

    object: Object
    record: Node | Pod | None = None  # the last one sent, with no time set
    latest_ms: int = 0  # nothing more about this name may be dated earlier
    seen_ms: int | None = None
    bound_ms: int | None = None  # of a pod
    discovered: dict[str, str] | None = None  # a node's last labels that counted its cards
    chain: Sequence[Key] = ()  # a pod's owners, when it was last joined
    prices: Timeline | None = None  # of a node
    is_settled: bool = False  # a heartbeat of the node has changed nothing, and so would the next


class LifecycleTopic:
    def __init__(self, settings: Settings) -> None:
        self._prices = price_book(settings)
        self.owners = Owners(settings.team_labels)
        self.payers = Payers(settings, self.owners)
        self.resolver = OwnershipResolver(settings, self.owners)
        self._has_policies = bool(settings.policies)  # without any, nothing is ever stopped
        self._companions = Companions(self.owners, self.resolver)
        self._named: dict[str, dict[str, _Known]] = defaultdict(dict)  # by namespace; nodes under ""
        self._owned: dict[tuple[str, Key], dict[str, _Known]] = {}  # by namespace and any owner, then by name
        self._next_price_ms = LATEST_MS  # no node's price changes before
        self._ended = RecentIds()  # UIDs, so that a late event revives nothing
        self._demand = ClaimDemand()
        self._slices = Slices()
        self._holdings = Holdings(self._demand, self._slices, self._ended)
        self._fractions = Fractions()
        self._uncounted: dict[str, int] = {}  # nodes that wait for the rest of their slices, and since when
        self._records: list[Change] = []
        self._sequence = count(1)

    def see(self, observation: Observation) -> None:
        obj = observation.object
        if self._uncounted:
            self._count_nodes(observation.seen_ms - _REST_OF_POOL_MS)
        if isinstance(obj, _NAMED):
            self._see_named(observation)
        elif isinstance(obj, Slice):
            self._see_slice(obj, observation)
        elif isinstance(obj, Claim | ClaimTemplate):
            self._demand.update(obj, deleted=observation.deleted)
            for node in self._holdings.note(obj) if isinstance(obj, Claim) else ():
                self._rejoin_claimants(node, observation.seen_ms)
        elif isinstance(obj, OwnerObject):
            for namespace, key in self.owners.update(obj, deleted=observation.deleted):
                self._rejoin_under(
                    namespace, [key, *self._companions.refresh(namespace, key)], observation.seen_ms
                )
        elif isinstance(obj, PodBudgetObject) and self._has_policies:
            namespace = obj.metadata.namespace
            if self.resolver.budgets.update(obj, deleted=observation.deleted):
                self._companions.refresh(namespace, key := ("Namespace", namespace))
                self._rejoin_under(namespace, [key], observation.seen_ms)

    def claimed(
        self, namespace: str, spec: PodSpec, status: PodStatus | None
    ) -> tuple[dict[str, int], tuple[str, ...]]:
        """The GPU units that an unbound pod's DRA claims ask for, and in words what is not modelled.

        A pod template has no status.
        """
        return self._demand.of_pod(namespace, spec, status)

    def unknown_accelerators(self, node: NodeObject) -> tuple[str, ...]:
        return unknown_accelerators(node, self._slices.other_drivers(node.metadata.name))

    def in_order(self, observations: list[Observation]) -> list[Observation]:
        """Of observations that came together, new pods go last, so that their first record has its team.

        The rest keep their order, or a later change to an owner would put off a pod's end.
        """
        return sorted(observations, key=self._is_new_pod)

    def add(self, record: Change) -> None:
        """Numbers a record and queues it behind the others."""
        self._count_nodes(None)
        self._queue(record, record.time_ms)

    def reprice(self, time_ms: int) -> None:
        """Sends each node again at the instants, up to this one, at which its price has changed."""
        if time_ms >= self._next_price_ms:
            self._next_price_ms = LATEST_MS
            for known in self._named.get("", {}).values():
                self._reprice(known, time_ms)

    def rejoin_pods(self, time_ms: int) -> None:
        for named in self._named.values():
            for known in named.values():
                self._rejoin(known, time_ms)

    def drain(self) -> list[Change]:
        records, self._records = self._records, []
        return records

    def _queue(self, record: Change, time_ms: int) -> None:
        self._records.append(msgspec.structs.replace(record, time_ms=time_ms, sequence=next(self._sequence)))

    def _is_new_pod(self, observation: Observation) -> bool:
        metadata = observation.object.metadata
        known = self._named.get(metadata.namespace, {}).get(metadata.name)
        return observation.is_pod and not (known and known.record and known.record.uid == metadata.uid)

    def _see_named(self, observation: Observation) -> None:
        obj, seen_ms = observation.object, observation.seen_ms
        metadata = obj.metadata
        if metadata.uid in self._ended:
            return
        namespace = metadata.namespace if observation.is_pod else ""
        known = self._named.get(namespace, {}).get(metadata.name)
        if known and known.object.metadata.uid != metadata.uid:
            if (obj.created_ms or seen_ms) < (known.object.created_ms or 0):
                return  # late news of the name's last owner
            self._end(known, min(obj.created_ms or seen_ms, seen_ms))
            known = None if observation.is_pod else _Known(obj, latest_ms=known.latest_ms)
        if known is None and isinstance(obj, PodObject):
            holds_gpus = may_hold_gpus(obj)
            if is_placeholder(obj):
                is_gone = observation.deleted or obj.has_finished
                self._rejoin_all(self._fractions.see_placeholder(obj, is_gone=is_gone), seen_ms)
            if self._has_policies:
                swayed = self._companions.see(obj, deleted=observation.deleted, holds_gpus=holds_gpus)
                self._rejoin_under(namespace, swayed, seen_ms)
            if not holds_gpus:
                return
        known = self._named[namespace][metadata.name] = known or _Known(obj)
        is_news = not (observation.deleted and known.record and known.object is obj)
        earlier, known.object = known.object, obj

        ended_ms = None
        if isinstance(obj, NodeObject):
            is_heartbeat, record = obj.repeats(earlier), known.record
            if is_heartbeat and known.is_settled:
                self._reprice(known, seen_ms)
            else:
                self._see_node(known, obj, seen_ms, gpus_are_new=known.seen_ms is not None)
                known.is_settled = is_heartbeat and record is not None and known.record is record
        elif isinstance(obj, PodObject):
            if is_news:
                self._see_pod(known, obj, seen_ms)
            ended_ms = ending_ms(obj, seen_ms, known.seen_ms)
        known.seen_ms = seen_ms
        if ended_ms is not None:
            self._end(known, ended_ms)
        elif observation.deleted:
            self._end(known, seen_ms, observation.missed_since_ms)

    def _see_node(self, known: _Known, node: NodeObject, seen_ms: int, *, gpus_are_new: bool = False) -> None:
        self._uncounted.pop(node.metadata.name, None)
        known.is_settled = False
        earlier = known.record if isinstance(known.record, Node) else None
        # The labels go while a driver restarts. Without them, replicas and MIG instances look like cards.
        known.discovered = discovery_labels(node.metadata.labels) or known.discovered
        metadata = msgspec.structs.replace(
            node.metadata, labels=node.metadata.labels | (known.discovered or {})
        )
        offer = self._slices.offer(metadata.name)
        record = node_record(msgspec.structs.replace(node, metadata=metadata), earlier, offer)
        if not record:
            return
        self._rejoin_all(self._fractions.see_node(node, record.card_memory_mib), seen_ms)
        versions = (
            [(seen_ms, record)]
            if earlier
            else history(node, record, seen_ms, offer, gpus_are_new=gpus_are_new and not offer)
        )
        since_ms = max(known.latest_ms, versions[0][0])
        self._reprice(known, since_ms)
        known.prices = self._prices.timeline(metadata.labels, record.cards, since_ms)
        for time_ms, version in versions:
            self._reprice(known, time_ms)
            self._send_priced(known, version, time_ms)
        self._reprice(known, seen_ms)

    def _reprice(self, known: _Known, time_ms: int) -> None:
        if known.prices and isinstance(record := known.record, Node):
            for change_ms in known.prices.pass_to(time_ms):
                self._send_priced(known, record, change_ms)
            self._next_price_ms = min(self._next_price_ms, known.prices.next_ms)

    def _send_priced(self, known: _Known, record: Node, time_ms: int) -> None:
        """The node fold may come to another count, and then needs to know what that does to the price."""
        price, card_hour = known.prices.price if known.prices else None, "0"
        labels, at_ms = known.object.metadata.labels | (known.discovered or {}), max(known.latest_ms, time_ms)
        if price and (more := self._prices.price(labels, record.cards + 1, at_ms)):
            card_hour = plus_times(more.node_hour, -1, price.node_hour)
        self._send(known, msgspec.structs.replace(record, price=price, card_hour=card_hour), time_ms)

    def _see_slice(self, obj: Slice, observation: Observation) -> None:
        if (time_ms := self._slices.update(obj, observation)) is None:
            return
        name = obj.spec.node_name
        known = self._named.get("", {}).get(name)
        if known is None:
            self._slices.tidy(name)
        elif known.record:
            self._recount(name, time_ms)
        elif self._slices.is_complete(name):
            self._recount(name, observation.seen_ms)
        else:  # its first record goes back to its creation, so it must have all the cards
            self._uncounted.setdefault(name, observation.seen_ms)
        self._rejoin_claimants(name, observation.seen_ms)

    def _count_nodes(self, waiting_since_ms: int | None) -> None:
        """Makes do with the slices there are, for nodes that have waited since then, or with None for all."""
        for name, since_ms in list(self._uncounted.items()):
            if waiting_since_ms is None or since_ms < waiting_since_ms:
                self._recount(name, since_ms)

    def _recount(self, name: str, time_ms: int) -> None:
        known = self._named[""][name]
        if isinstance(known.object, NodeObject):
            self._see_node(known, known.object, max(time_ms, 0 if known.record else known.seen_ms or 0))

    def _see_pod(self, known: _Known, pod: PodObject, seen_ms: int) -> None:
        if known.bound_ms is None and pod.spec.node_name:
            known.bound_ms = binding_ms(pod, seen_ms, known.seen_ms)
        # The last word on a pod that has ended changes nothing that it was billed under.
        if known.record and pod.has_finished:
            self._retry(known, pod, seen_ms)
        else:
            self._rejoin(known, seen_ms)

    def _rejoin_under(self, namespace: str, keys: list[Key], time_ms: int) -> None:
        pods: dict[str, _Known] = {}
        for key in keys:
            under = self._named.get(namespace) if key[0] == "Namespace" else self._owned.get((namespace, key))
            pods |= under or {}
        for known in pods.values():
            self._rejoin(known, time_ms)

    def _rejoin(self, known: _Known, time_ms: int) -> None:
        pod, earlier = known.object, known.record
        if not isinstance(pod, PodObject) or isinstance(earlier, Node) or known.bound_ms is None:
            return
        self._file_under(known, self.owners.chain(pod))
        node = earlier.node if earlier else pod.spec.node_name
        held = self._fractions.held_by(pod, node) or self._holdings.held_by(pod, node, known.bound_ms)
        if held.requests:
            payer = self.payers.of(pod)
            record = pod_record(
                pod, known.bound_ms, held, payer, self.owners, self.resolver, self._companions
            )
            # A pod that is first seen after a restart has been on an earlier attempt until then.
            record.node, record.attempt = node, earlier.attempt if earlier else max(0, attempt_of(pod)[0] - 1)
            # What is learned late about a pod's devices has been so since it was bound.
            is_learned = earlier is None or _certainty(record) > _certainty(earlier)
            self._send(known, record, known.bound_ms if is_learned else time_ms)
            self._retry(known, pod, time_ms)

    def _file_under(self, known: _Known, chain: Sequence[Key]) -> None:
        if chain == known.chain:
            return
        namespace, name = known.object.metadata.namespace, known.object.metadata.name
        for key in known.chain:
            del self._owned[namespace, key][name]
            if not self._owned[namespace, key]:
                del self._owned[namespace, key]
        for key in chain:
            self._owned.setdefault((namespace, key), {})[name] = known
        known.chain = chain

    def _retry(self, known: _Known, pod: PodObject, seen_ms: int) -> None:
        """The count never falls, though a kubelet may forget it."""
        attempt, started_ms = attempt_of(pod)
        # A kubelet that evicts a pod may count a restart that never began.
        has_begun = started_ms or not pod.has_finished
        if isinstance(known.record, Pod) and attempt > known.record.attempt and has_begun:
            time_ms = min(started_ms or seen_ms, seen_ms)
            self._send(known, msgspec.structs.replace(known.record, attempt=attempt), time_ms)

    def _rejoin_claimants(self, node: str, time_ms: int) -> None:
        self._rejoin_all(self._holdings.pods_on(node), time_ms)

    def _rejoin_all(self, pods: list[PodObject], time_ms: int) -> None:
        for pod in pods:
            self._rejoin(self._named[pod.metadata.namespace][pod.metadata.name], time_ms)

    def _send(self, known: _Known, record: Node | Pod, time_ms: int) -> None:
        if record != known.record:
            known.record = record
            known.latest_ms = max(known.latest_ms, time_ms)
            self._queue(record, known.latest_ms)

    def _end(self, known: _Known, time_ms: int, missed_since_ms: int | None = None) -> None:
        metadata = known.object.metadata
        if record := known.record:
            if missed_since_ms is None:
                known.latest_ms = max(known.latest_ms, time_ms)
                self._queue(Ended(time_ms=0, node=record.node, uid=record.uid), known.latest_ms)
            else:
                since_ms = max(known.latest_ms, missed_since_ms)
                lost = Lost(time_ms=0, node=record.node, uid=record.uid, noticed_ms=max(since_ms, time_ms))
                self._queue(lost, since_ms)
        self._ended.add(metadata.uid)
        self._file_under(known, ())
        namespace = metadata.namespace if known.object.kind == "Pod" else ""
        del self._named[namespace][metadata.name]
        if not self._named[namespace]:
            del self._named[namespace]
        if isinstance(known.object, NodeObject):
            self._uncounted.pop(metadata.name, None)
            self._slices.forget(metadata.name, metadata.uid, time_ms)
            self._fractions.forget_node(metadata.name)
        elif isinstance(pod := known.object, PodObject):
            self._rejoin_all(
                self._fractions.release(pod, record.node if record else pod.spec.node_name), time_ms
            )
            if node := self._holdings.release(metadata.uid):
                self._rejoin_claimants(node, time_ms)


def _certainty(pod: Pod) -> int:
    return sum(2 if device.card else 1 for device in pod.devices)
