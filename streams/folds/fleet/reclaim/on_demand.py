"""Picks the idle workloads to reclaim for jobs that wait, only where a job would then really start."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from schemas.records.objects import BoundPod
from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim.workloads import OwnedPods
from streams.placement.admission import Room, first_taker
from streams.placement.demand import Demand
from streams.placement.plans import unblock
from streams.placement.quota import Quotas
from streams.placement.releases import Releases, groups_of
from streams.placement.survey import Survey

MOST_JOBS = 100  # at the head of the queue


def choose(
    cluster: Cluster,
    jobs: Sequence[Demand],
    not_for: Collection[str],
    candidates: Sequence[OwnedPods],
    chosen_for: Mapping[str, str],
    now_ms: int,
) -> dict[str, Demand]:
    """By the key of each workload to reclaim, the job that gets its GPUs.

    `jobs` are in the scheduler's order. `chosen_for` has the job's UID for each workload that was picked
    before; those stand for as long as they still do the job, so that a warning does not wander.
    """
    survey, planner = Survey(cluster, now_ms), _Planner(chosen_for, now_ms)
    room, present = Room.coming(survey), Room.present(survey)
    candidates = _that_free_their_gpus(candidates, cluster)
    # One that has been refused though it seems to fit is kept out by what is not modelled, and takes nothing.
    jobs = [job for job in jobs if job.undecided or not (job.unmodelled and present.has_room(job))]
    admitted, starting = room.admit_all(jobs), present.admit_all(jobs)
    still_waiting = [job for job in jobs if job.uid not in starting]
    # Of the others, nobody knows that they would start.
    sure = [job for job in jobs if not (job.unmodelled or job.undecided or job.uid in not_for)]
    victims: dict[str, Demand] = {}
    for job in sure[:MOST_JOBS]:
        if job.uid in admitted or job.uid in starting:
            continue
        outranked = [each for each in candidates if each.key not in victims and _outranks(job, each)]
        for workloads in planner.plans(room, job, outranked):
            if _is_usurped(room, present, job, pods := _pods_of(workloads), still_waiting):
                continue
            if served := _serve(room, job, pods, [each for each in jobs if each.uid not in admitted]):
                room, admitted = served[0], admitted | served[1]
                victims |= {workload.key: job for workload in workloads}
                break
    return victims


def _serve(
    room: Room, job: Demand, pods: list[BoundPod], waiting: list[Demand]
) -> tuple[Room, set[str]] | None:
    """What is left once the pods have gone, and who has been admitted. None unless the job is sure to be."""
    after = room.without(pods)
    if not after.may_admit(job):
        return None
    takers = after.takers(waiting)
    behind = takers[takers.index(job) + 1 :]
    first = _tried_first(after, job, pods, waiting, {each.uid for each in takers})
    admitted = after.admit_all(first)
    # Where Kueue alone would admit one of those, nobody knows which room it takes.
    if any(each.uid not in admitted and after.may_admit(each) and not room.may_admit(each) for each in first):
        return None
    if not after.admit(job) or first_taker(room, job, pods, takers):
        return None
    return after, {job.uid, *admitted, *after.admit_all(each for each in behind if each.uid not in admitted)}


def _is_usurped(room: Room, present: Room, job: Demand, pods: list[BoundPod], waiting: list[Demand]) -> bool:
    """By a job whose own room is yet to come, since these pods may end before the ones that it waits for."""
    promised = [each for each in waiting if each.uid in room.given]
    if not promised:
        return False
    early = present.without(pods)
    first = _tried_first(early, job, pods, waiting, room.given) if early.may_admit(job) else promised
    usurpers = room.without(pods).usurpers(early, job, promised)
    return any(each in first or first_taker(present, job, pods, [each]) for each in usurpers)


def _tried_first(
    room: Room, job: Demand, pods: list[BoundPod], waiting: list[Demand], among: Collection[str]
) -> list[Demand]:
    """Of the jobs whose UIDs are `among`, those that are tried before the job once `pods` have gone."""
    place = [each.uid for each in waiting].index(job.uid)
    overtaking = room.quotas.overtaking(job, waiting, pods)
    # Priorities order only one scheduler's jobs, and a lone pod is bound sooner than any gang.
    sooner = (
        each for each in waiting[place + 1 :] if job.kind not in ("pod", each.kind) or each.uid in overtaking
    )
    return [each for each in chain(waiting[:place], sooner) if each.uid in among]


def _that_free_their_gpus(workloads: Sequence[OwnedPods], cluster: Cluster) -> list[OwnedPods]:
    """One that shares a DRA device or a Workload with another owner's pod would leave it taken."""
    group_of: dict[str, set[str]] = {}
    for group in groups_of(cluster):
        uids = {pod.uid for pod in group if not pod.terminating}
        group_of |= dict.fromkeys(uids, uids)

    def is_whole(workload: OwnedPods) -> bool:
        own = {member.pod.uid for member in workload.members}
        on_known_nodes = all(member.pod.node in cluster.hosts for member in workload.members)
        return on_known_nodes and all(group_of.get(uid, own) <= own for uid in own)

    return list(filter(is_whole, workloads))


def _outranks(job: Demand, workload: OwnedPods) -> bool:
    if job.standing == workload.standing:
        return all(member.rule and member.rule.equal_priority for member in workload.members)
    return job.standing > workload.standing


class _Planner:
    """Keeps its release tables, since one job after another is tried against the same workloads."""

    def __init__(self, chosen_for: Mapping[str, str], now_ms: int) -> None:
        self._chosen_for = chosen_for
        self._now_ms = now_ms
        self._releases: dict[tuple[str, ...], Releases] = {}

    def plans(self, room: Room, job: Demand, workloads: Sequence[OwnedPods]) -> Iterator[list[OwnedPods]]:
        """The least that will do of the earlier choice, then of the workloads up to each priority in turn."""
        earlier = [workload for workload in workloads if self._chosen_for.get(workload.key) == job.uid]
        tiers = (
            [workload for workload in workloads if workload.standing <= top]
            for top in sorted({workload.standing for workload in workloads})
        )
        for allowed in filter(None, chain([earlier], tiers)):
            for chosen in self._for_room(room, job, allowed):
                if chosen := _with_quota(room.quotas, job, chosen, allowed):
                    yield chosen

    def _for_room(self, room: Room, job: Demand, allowed: list[OwnedPods]) -> Iterator[list[OwnedPods]]:
        if room.has_room(job):
            yield []
            return
        capacity, narrowed = room.of(job), room.quotas.narrowed(job).parts
        if (keys := tuple(workload.key for workload in allowed)) not in self._releases:
            groups = [tuple(member.pod for member in workload.members) for workload in allowed]
            self._releases[keys] = Releases.of(capacity.layout, groups, self._now_ms)
        # On a flavor where it has no quota, the workloads may give theirs back.
        for parts in [narrowed] + [job.parts] * (narrowed != job.parts):
            if released := {pod.uid for pod in unblock(capacity, parts, self._releases[keys]).pods}:
                yield [workload for workload in allowed if workload.members[0].pod.uid in released]


def _with_quota(
    quotas: Quotas, job: Demand, chosen: list[OwnedPods], allowed: list[OwnedPods]
) -> list[OwnedPods]:
    """Adds those whose quota the job needs too, with none to spare. Empty if all of them would not do."""
    if quotas.allowed_parts(job) is not None:
        return chosen
    hoped_for = quotas.hoped_for()

    def suffice(workloads: list[OwnedPods]) -> bool:
        return hoped_for.without(_pods_of(workloads)).allowed_parts(job) is not None

    def fewest(first: list[OwnedPods], more: list[OwnedPods]) -> int:
        return bisect_left(range(len(more) + 1), True, key=lambda count: suffice(first + more[:count]))

    keys = {each.key for each in chosen}
    rest = sorted(
        (each for each in allowed if each.key not in keys),
        key=lambda each: (each.standing, len(each.members)),
    )
    if not suffice(chosen + rest):
        return []
    # The last of the shortest run that will do is needed. Those before it may not be.
    while count := fewest(chosen, rest):
        chosen, rest = [*chosen, rest[count - 1]], rest[: count - 1]
    return chosen


def _pods_of(workloads: list[OwnedPods]) -> list[BoundPod]:
    return [member.pod for workload in workloads for member in workload.members]
