"""One look at the cluster, which answers for any number of jobs, and the fabric tests of a place."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from msgspec.msgpack import encode

from common.times import LATEST_MS, format_time
from schemas.events.stranded import Backfill, FabricEvidence, Move, Placement, Release, RunningPod, Seat
from schemas.records.objects import BoundPod
from schemas.records.scheduling import FabricTest, is_gpu
from streams.cluster.state import Cluster
from streams.placement.backfill import backfill, likeliest_seats
from streams.placement.capacity import Capacity, CapacityCache
from streams.placement.diagnosis import Diagnosis, diagnose
from streams.placement.fragments import Fragments
from streams.placement.gangs import Gang, Part, PlacementAttempt, Seats, place_all
from streams.placement.headroom import Headroom, by_gpus_alone
from streams.placement.idle_releases import IdleReleases
from streams.placement.moves import Way, Ways
from streams.placement.plans import unblock
from streams.placement.releases import Releases
from streams.placement.reservations import less_reservations

MOST_SEATS = 1000  # so that an event stays small
_PREFERRED_COLLECTIVE = "all_reduce"  # what training spends its time in, and what vendors quote

T = TypeVar("T")


class Remedy(NamedTuple):
    unblock: list[Release]
    exact: bool
    placement: Placement | None
    backfill: Backfill
    moves: Sequence[Move] = ()
    moves_exact: bool = False
    awaits: Sequence[RunningPod] = ()
    never_fits: bool = False


class _Kin(NamedTuple):
    """A lone pod that asks only for GPUs, and finds no room for those."""

    key: bytes
    parts: Sequence[Part]
    diagnosis: Diagnosis
    headroom: Headroom  # of that


class Survey:
    """Jobs are asked about one by one, and do not take room from one another."""

    def __init__(self, cluster: Cluster, now_ms: int) -> None:
        self.cluster = cluster
        self.now_ms = now_ms
        self.capacity = cluster.view(CapacityCache).capacity()
        self.layout = self.capacity.layout
        self._ways = Ways(cluster, self.capacity, now_ms)
        # A queue often holds many jobs of one shape. Unlike ones often have the same fragments, or seats.
        self._diagnoses: dict[bytes, Diagnosis] = {}
        self._kin: dict[bytes, _Kin] = {}  # by the shape of a job that has one
        self._by_gpus: dict[bytes, _Kin | None] = {}
        self._fragments: dict[Hashable, Fragments] = {}
        self._seatings: dict[Hashable, tuple[Placement, Backfill]] = {}
        self._steps: dict[str, Release] = {}  # by pod UID
        self._reliefs: dict[bytes, Remedy] = {}
        # These depend on how many of the minute's steps were left for them.
        self._by_release: dict[bytes, tuple[Remedy | None, bool]] = {}
        self._remedies: dict[tuple[bytes, bytes], Remedy] = {}

    @property
    def answers_kept(self) -> int:
        return len(self._diagnoses) + self._ways.answers_kept

    @cached_property
    def expires_ms(self) -> int:
        """When the first protection ends, which changes the answers although no record comes."""
        ends_ms = (pod.do_not_disrupt_until_ms for pod in self.cluster.bound_pods.values())
        return min((end_ms for end_ms in ends_ms if end_ms > self.now_ms), default=LATEST_MS)

    def start_again(self) -> None:
        """For another minute of the same cluster. It answers as a new survey would, but sooner."""
        self._by_release, self._remedies = {}, {}
        self._ways.start_again()

    def diagnose(self, parts: Sequence[Part]) -> Diagnosis:
        if known := self._diagnoses.get(shape := encode(parts)):
            return known
        if kin := self._kin_of(parts):
            self._kin[shape] = kin
        if kin and kin.headroom.suits(parts[0][0].pod_set.needs):
            diagnosis = kin.diagnosis.of_like(parts[0])
        else:
            diagnosis = self._diagnose(parts)
        self._diagnoses[shape] = diagnosis
        return diagnosis

    def remedy(self, parts: Sequence[Part], earlier: Sequence[Move] = ()) -> Remedy:
        """The `earlier` moves stand while they work and none are fewer, so that advice does not wander."""
        return self._remedy(encode(parts), parts, earlier)

    def relief(self, parts: Sequence[Part]) -> Remedy:
        """A remedy without moves, as where too few GPUs are free."""
        if (shape := encode(parts)) not in self._reliefs:
            remedy, exact = self._without_moves(parts)
            self._reliefs[shape] = remedy or self._by_ending(parts, exact)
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

    def _diagnose(self, parts: Sequence[Part]) -> Diagnosis:
        diagnosis = diagnose(self._capacity_for(parts), parts)
        own = diagnosis.fragments
        key = parts[0][0].by_kueue, own.resource, own.usable.tobytes()
        return diagnosis._replace(fragments=self._fragments.setdefault(key, own))

    def _kin_of(self, parts: Sequence[Part]) -> _Kin | None:
        if not (gang := by_gpus_alone(parts)):
            return None
        if (key := encode(gang)) not in self._by_gpus:
            self._by_gpus[key] = None  # it has no kin itself
            if (diagnosis := self.diagnose([[gang]])).verdict != "fits":
                headroom = Headroom()
                headroom.note_largest_fit(diagnosis.attempt.left, gang, diagnosis.fragments.resource)
                self._by_gpus[key] = _Kin(key, [[gang]], diagnosis, headroom)
        return self._by_gpus[key]

    def _remedy(self, shape: bytes, parts: Sequence[Part], earlier: Sequence[Move] = ()) -> Remedy:
        moves = encode(earlier) if earlier else b""
        if remedy := self._remedies.get((shape, moves)):
            return remedy
        if shape not in self._by_release:
            self._by_release[shape] = self._recall(shape, None, self._without_moves, parts)
        remedy, exact = self._by_release[shape]
        if remedy is None and earlier:
            standing = self._recall(shape, moves, self._as_before, parts, exact, earlier)
            remedy = self._unless_fewer(standing, shape, parts) if standing else self._remedy(shape, parts)
        self._remedies[shape, moves] = remedy or self._recall(shape, moves, self._by_moving, parts, exact)
        return self._remedies[shape, moves]

    def _recall(
        self, shape: bytes, moves: bytes | None, work: Callable[..., T], parts: Sequence[Part], *more: object
    ) -> T:
        kin, needs = self._kin.get(shape), parts[0][0].pod_set.needs
        if kin and self._ways.suits(needs, (kin.key, moves), work, kin.parts, *more):
            shape, parts = kin.key, kin.parts
        return self._ways.recall((shape, moves), work, parts, *more)

    def _without_moves(self, parts: Sequence[Part]) -> tuple[Remedy | None, bool]:
        """None if it calls for moves. Also whether the search for releases was exact."""
        capacity = self._capacity_for(parts)
        plan = unblock(capacity, parts, self._releases, self.diagnose(parts).attempt)
        if plan.attempt:
            steps = [
                self._steps.get(pod.uid) or self._steps.setdefault(pod.uid, self._release(pod))
                for pod in plan.pods
            ]
            return Remedy(steps, plan.exact, *self._seating(parts, plan.attempt)), plan.exact
        if (emptied := place_all(self._emptied, parts)).stuck:
            remedy = self._unseated(parts, plan.exact)
            return remedy._replace(moves_exact=True, never_fits=not self._has_layers), plan.exact
        self._note_emptied(emptied.placed)
        # No working pod should move for room that is about to come by itself.
        if (ends := self._ways.by_ending(capacity, parts, only_terminating=True)).attempt:
            return self._unseated(parts, plan.exact)._replace(awaits=self._ending(ends)), plan.exact
        return None, plan.exact

    def _as_before(self, parts: Sequence[Part], exact: bool, earlier: Sequence[Move]) -> Remedy | None:
        return self._moved(parts, exact, self._ways.as_before(self._capacity_for(parts), parts, earlier))

    def _unless_fewer(self, standing: Remedy, shape: bytes, parts: Sequence[Part]) -> Remedy:
        if standing.moves_exact or not self._ways.may_improve:
            return standing
        fresh = self._remedy(shape, parts)
        if 0 < len(fresh.moves) < len(standing.moves):
            return fresh
        return standing._replace(moves_exact=fresh.moves_exact and bool(fresh.moves))

    def _by_moving(self, parts: Sequence[Part], exact: bool) -> Remedy:
        way = self._ways.by_moving(self._capacity_for(parts), parts)
        return self._moved(parts, exact, way) or self._by_ending(parts, exact)._replace(moves_exact=way.exact)

    def _by_ending(self, parts: Sequence[Part], exact: bool) -> Remedy:
        ends = self._ways.by_ending(self._capacity_for(parts), parts)
        return self._unseated(parts, exact)._replace(awaits=self._ending(ends))

    def _moved(self, parts: Sequence[Part], exact: bool, way: Way | None) -> Remedy | None:
        if not (way and way.attempt):
            return None
        hosts = self.layout.hosts
        moves = [Move(*self._about(pod), hosts[node].name) for pod, node in way.steps if node is not None]
        return Remedy([], exact, *self._seating(parts, way.attempt), moves, way.exact)

    def _unseated(self, parts: Sequence[Part], exact: bool) -> Remedy:
        diagnosis = self.diagnose(parts)
        self._note_emptied(placed := likeliest_seats(diagnosis, self._emptied))
        return Remedy([], exact, None, backfill(diagnosis, placed))

    def _note_emptied(self, placed: list[tuple[Gang, Seats]]) -> None:
        if placed and (headroom := self._ways.headroom):
            headroom.note(self._emptied.free_on(*placed[0][1]))

    def _seating(self, parts: Sequence[Part], attempt: PlacementAttempt) -> tuple[Placement, Backfill]:
        if headroom := self._ways.headroom:
            headroom.note_seat(attempt)
        diagnosis = self.diagnose(parts)
        seated = [
            (gang.pod_set.name, bool(gang.pod_set.needs.gpus), gang.levels, gang.pod_set.required, seats)
            for gang, seats in attempt.placed
        ]
        if (key := (diagnosis.fragments, encode(seated))) not in self._seatings:
            self._seatings[key] = self.placement(attempt), backfill(diagnosis, attempt.placed)
        return self._seatings[key]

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
        return self.cluster.view(IdleReleases).at(self.layout, self.now_ms)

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
