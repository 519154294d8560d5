"""Picks the idle workloads to reclaim for jobs that wait, only where a job would then really start."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim.workloads import OwnedPods
from streams.placement.admission import Room, first_taker
from streams.placement.demand import Demand
from streams.placement.plans import unblock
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
    room, planner = Room.coming(Survey(cluster, now_ms)), _Planner(chosen_for, now_ms)
    candidates = _that_free_their_gpus(candidates, cluster)
    # One that has been refused though it seems to fit is kept out by what is not modelled, and takes nothing.
    waiting = room.admit_all(
        job for job in jobs if job.undecided or not (job.unmodelled and room.has_room(job))
    )
    victims: dict[str, Demand] = {}
    for job in [job for job in waiting if job.uid not in not_for][:MOST_JOBS]:
        if job.unmodelled or job.undecided:  # nobody knows that it would start
            continue
        outranked = [each for each in candidates if each.key not in victims and _outranks(job, each)]
        place = next((place for place, other in enumerate(waiting) if other is job), None)
        if not outranked or place is None or room.has_room(job):
            continue
        ahead, behind = waiting[:place], waiting[place + 1 :]
        # Priorities order only one scheduler's jobs, and a lone pod is bound sooner than any gang.
        first = ahead + [other for other in behind if job.kind not in ("pod", other.kind)]
        for workloads in planner.plans(room, job, outranked):
            pods = [member.pod for workload in workloads for member in workload.members]
            after = room.without(pods)
            admitted = {each.uid for each in first} - {each.uid for each in after.admit_all(first)}
            if after.admit(job) and not first_taker(room, job, pods, ahead + behind):
                room, victims = after, victims | {workload.key: job for workload in workloads}
                waiting = room.admit_all(each for each in ahead + behind if each.uid not in admitted)
                break
    return victims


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
        capacity, narrowed = room.of(job), room.quotas.narrowed(job).parts
        earlier = [workload for workload in workloads if self._chosen_for.get(workload.key) == job.uid]
        tiers = (
            [workload for workload in workloads if workload.standing <= top]
            for top in sorted({workload.standing for workload in workloads})
        )
        for allowed in filter(None, chain([earlier], tiers)):
            if (keys := tuple(workload.key for workload in allowed)) not in self._releases:
                groups = [tuple(member.pod for member in workload.members) for workload in allowed]
                self._releases[keys] = Releases(capacity.layout, groups, self._now_ms)
            # On a flavor where it has no quota, the workloads may give theirs back.
            for parts in [narrowed] + [job.parts] * (narrowed != job.parts):
                if released := {pod.uid for pod in unblock(capacity, parts, self._releases[keys]).pods}:
                    yield [workload for workload in allowed if workload.members[0].pod.uid in released]
