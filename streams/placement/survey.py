"""One look at the cluster, which answers for any number of jobs, and the fabric tests of a place."""

from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import msgspec

from common.times import format_time
from schemas.events.stranded import Backfill, FabricEvidence, Move, Placement, Release, RunningPod, Seat
from schemas.records.objects import BoundPod
from schemas.records.scheduling import FabricTest, is_gpu
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster
from streams.placement.backfill import backfill
from streams.placement.capacity import Capacity, CapacityCache
from streams.placement.diagnosis import Diagnosis, diagnose
from streams.placement.gangs import Part, PlacementAttempt, place_all
from streams.placement.moves import Way, Ways
from streams.placement.plans import unblock
from streams.placement.releases import Releases, groups_among, may_be_released
from streams.placement.reservations import less_reservations

MOST_SEATS = 1000  # so that an event stays small
_PREFERRED_COLLECTIVE = "all_reduce"  # what training spends its time in, and what vendors quote


class Remedy(NamedTuple):
    unblock: list[Release]
    exact: bool
    placement: Placement | None
    backfill: Backfill
    cards: dict[int, Fraction]  # that the job strands if it is the only one, by node
    moves: Sequence[Move] = ()
    moves_exact: bool = False
    awaits: Sequence[RunningPod] = ()
    never_fits: bool = False


class Survey:
    """Jobs are asked about one by one, and do not take room from one another."""

    def __init__(self, cluster: Cluster, now_ms: int) -> None:
        self.cluster = cluster
        self.now_ms = now_ms
        self.capacity = cluster.view(CapacityCache).capacity()
        self.layout = self.capacity.layout
        # A queue often holds many jobs of one shape.
        self._diagnoses: dict[bytes, Diagnosis] = {}
        self._steps: dict[str, Release] = {}  # by pod UID; the plans of many jobs name the same pods
        self._by_release: dict[bytes, tuple[Remedy, bool]] = {}
        self._remedies: dict[tuple[bytes, bytes], Remedy] = {}
        self._reliefs: dict[bytes, Remedy] = {}
        self._ways = Ways(cluster, self.capacity, now_ms)

    def diagnose(self, parts: Sequence[Part]) -> Diagnosis:
        if (key := msgspec.msgpack.encode(parts)) not in self._diagnoses:
            self._diagnoses[key] = diagnose(self._capacity_for(parts), parts)
        return self._diagnoses[key]

    def remedy(self, parts: Sequence[Part], earlier: Sequence[Move] = ()) -> Remedy:
        """The `earlier` moves stand while they work and none are fewer, so that advice does not wander."""
        shape = msgspec.msgpack.encode(parts)
        if (key := (shape, msgspec.msgpack.encode(earlier))) not in self._remedies:
            if shape not in self._by_release:
                self._by_release[shape] = self._without_moves(parts)
            remedy, is_final = self._by_release[shape]
            self._remedies[key] = remedy if is_final else self._with_moves(remedy, parts, earlier)
        return self._remedies[key]

    def relief(self, parts: Sequence[Part]) -> Remedy:
        """A remedy without moves, as where too few GPUs are free."""
        if (shape := msgspec.msgpack.encode(parts)) not in self._reliefs:
            remedy, is_final = self._without_moves(parts)
            if not is_final:
                ends = self._ways.by_ending(self._capacity_for(parts), parts)
                remedy = remedy._replace(awaits=self._ending(ends))
            self._reliefs[shape] = remedy
        return self._reliefs[shape]

    def placement(self, attempt: PlacementAttempt) -> Placement:
        hosts = self.layout.hosts
        seats = [
            Seat(gang.pod_set.name, hosts[node].name, pods)
            for gang, own in attempt.placed
            for node, pods in own.items()
        ]
        nodes = sorted({node for gang, own in attempt.placed if gang.pod_set.needs.gpus for node in own})
        paths = [self.layout.labels_of(node, attempt.placed[0][0].levels) for node in nodes]
        domain = {}
        for level, value in paths[0].items() if paths else ():
            if any(path.get(level) != value for path in paths):
                break
            domain[level] = value
        return Placement(
            domain,
            seats[:MOST_SEATS],
            fabric_evidence(self.cluster.fabric, [hosts[node].name for node in nodes]),
        )

    def _without_moves(self, parts: Sequence[Part]) -> tuple[Remedy, bool]:
        """Also whether there is no call for moves."""
        diagnosis, capacity = self.diagnose(parts), self._capacity_for(parts)
        plan = unblock(capacity, parts, self._releases, diagnosis.attempt)
        remedy = Remedy(
            unblock=[
                self._steps.get(pod.uid) or self._steps.setdefault(pod.uid, self._release(pod))
                for pod in plan.pods
            ],
            exact=plan.exact,
            placement=self.placement(plan.attempt) if plan.attempt else None,
            backfill=backfill(diagnosis, plan.attempt, self._emptied),
            cards=diagnosis.fragments.claim(diagnosis.requested_gpus, {}),
        )
        if plan.attempt:
            return remedy, True
        if place_all(self._emptied, parts).stuck:
            return remedy._replace(moves_exact=True, never_fits=not self._has_layers), True
        # No working pod should move for room that is about to come by itself.
        ends = self._ways.by_ending(capacity, parts, only_terminating=True)
        return remedy._replace(awaits=self._ending(ends)), bool(ends.attempt)

    def _with_moves(self, remedy: Remedy, parts: Sequence[Part], earlier: Sequence[Move]) -> Remedy:
        capacity, hosts = self._capacity_for(parts), self.layout.hosts
        way = self._ways.as_before(capacity, parts, earlier) if earlier else None
        if earlier and (way is None or (self._ways.may_improve and not way.exact)):
            fresh = self.remedy(parts)
            if way is None or 0 < len(fresh.moves) < len(earlier):
                return fresh
            way = way._replace(exact=fresh.moves_exact and bool(fresh.moves))
        way = way or self._ways.by_moving(capacity, parts)
        if way.attempt is None:
            return remedy._replace(
                moves_exact=way.exact, awaits=self._ending(self._ways.by_ending(capacity, parts))
            )
        return remedy._replace(
            placement=self.placement(way.attempt),
            backfill=backfill(self.diagnose(parts), way.attempt, self._emptied),
            moves=[Move(*self._about(pod), hosts[node].name) for pod, node in way.steps if node is not None],
            moves_exact=way.exact,
        )

    def _ending(self, way: Way) -> list[RunningPod]:
        return [RunningPod(*self._about(step.pod)) for step in way.steps]

    @cached_property
    def _has_layers(self) -> bool:
        """Whether a sharing layer decides the fit on some nodes, which are then left out."""
        return any(host.layer for host in self.layout.hosts)

    def _capacity_for(self, parts: Sequence[Part]) -> Capacity:
        return self.unreserved if parts[0][0].by_kueue else self.capacity

    @cached_property
    def unreserved(self) -> Capacity:
        return less_reservations(self.capacity, self.cluster)

    @cached_property
    def _releases(self) -> Releases:
        by_uid, index = self.cluster.view(PodIndex).by_uid, self.layout.index
        may_go = [
            pod
            for uid, idleness in self.cluster.idle.items()
            if (pod := by_uid.get(uid)) and not idleness.standby and pod.node in index
            if may_be_released(pod, self.cluster)
        ]
        return Releases(self.layout, groups_among(self.cluster, may_go), self.now_ms)

    @cached_property
    def _emptied(self) -> Capacity:
        return self.cluster.view(CapacityCache).emptied(self.layout)

    def _about(self, pod: BoundPod) -> tuple[str, str, str, str, float]:
        """The fields that every mention of a pod starts with."""
        node, requests = self.layout.index[pod.node], pod.needs.requests
        cards = (self.layout.cards_in(node, name, requests[name]) for name in filter(is_gpu, requests))
        gpus = pod.fraction[0] / pod.fraction[1] if pod.fraction else float(sum(cards))
        return pod.namespace, pod.name, pod.uid, pod.node, gpus

    def _release(self, pod: BoundPod) -> Release:
        return Release(
            *self._about(pod),
            priority=pod.priority,
            idle_since=format_time(self.cluster.idle[pod.uid].since_ms),
            do_not_disrupt=self.now_ms < pod.do_not_disrupt_until_ms,
        )


def fabric_evidence(tests: Sequence[FabricTest], nodes: Collection[str]) -> FabricEvidence:
    """The smallest test that covers the nodes, which is one of exactly these if there is any."""
    wanted = set(nodes)
    test = min((test for test in tests if wanted and _covers(test, wanted)), key=_rank, default=None)
    if test is None:
        return FabricEvidence("untested")
    return FabricEvidence(
        "tested", test.bus_gb_per_second, test.collective or None, len(test.nodes), test.source
    )


def _covers(test: FabricTest, nodes: set[str]) -> bool:
    """nccl-tests cuts a host's name at the first dot. One host still stands for only one node."""
    if len(test.nodes) < len(nodes):
        return False
    tested = set(test.nodes)
    hosts = {node if node in tested else node.partition(".")[0] for node in nodes}
    return len(hosts) == len(nodes) and hosts <= tested


def _rank(test: FabricTest) -> tuple[int, bool, float, str, str]:
    other_collective = test.collective != _PREFERRED_COLLECTIVE
    return len(test.nodes), other_collective, test.bus_gb_per_second, test.collective, test.source
