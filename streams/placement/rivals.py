"""Finds the job that could take the room which another job's plan makes.

To stay cheap it tries only jobs with a plan on the same nodes: the first in the queue, and on each node the
one with the shortest plan. A reclaim tries all.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

from msgspec.msgpack import encode

from schemas.events.stranded import Release
from schemas.records.objects import BoundPod
from streams.cluster.pod_index import PodIndex
from streams.placement.admission import Room, first_taker
from streams.placement.demand import Demand
from streams.placement.headroom import by_gpus_alone
from streams.placement.survey import Survey

Planned = tuple[Demand, Sequence[Release]]


def rivals_of(survey: Survey, plans: Sequence[Planned]) -> dict[str, Demand]:
    """By the UID of each job that has one. The plans are in the order in which their jobs would be served."""
    if len(plans) < 2:
        return {}
    room, by_uid = Room.coming(survey), survey.cluster.view(PodIndex).by_uid
    return dict(_ahead(room, plans, by_uid)) | dict(_sooner_served(room, plans, by_uid))


def _ahead(room: Room, plans: Sequence[Planned], by_uid: dict[str, BoundPod]) -> Iterator[tuple[str, Demand]]:
    """Those that are tried first once all the pods have gone, and leave too little."""

    @lru_cache(maxsize=16)  # many plans are the same, and each answer is a copy of all the room
    def left(uids: tuple[str, ...], turn: int) -> Room | None:
        after = room.without([by_uid[uid] for uid in uids])
        return after if after.admit(plans[turn][0]) else None

    first: dict[str, int] = {}  # by node
    lacks_gpus: dict[Hashable, bool] = {}

    def has_room(after: Room, job: Demand, plan: Hashable) -> bool:
        if not (gang := by_gpus_alone(job.parts)):
            return after.has_room(job)
        if (key := (plan, encode(gang))) not in lacks_gpus:
            lacks_gpus[key] = not gang.fits(after.of(job))
        return not lacks_gpus[key] and after.has_room(job)

    for own, (job, steps) in enumerate(plans):
        turn = min([first.setdefault(step.node, own) for step in steps])
        plan = tuple([step.pod_uid for step in steps]), turn
        if turn < own and (after := left(*plan)) and not has_room(after, job, plan):
            yield job.uid, plans[turn][0]


def _sooner_served(
    room: Room, plans: Sequence[Planned], by_uid: dict[str, BoundPod]
) -> Iterator[tuple[str, Demand]]:
    """Those that start when only some of the pods have gone."""
    shortest: dict[str, tuple[Demand, int]] = {}  # by node
    takers: dict[bytes, Demand | None] = {}
    for job, steps in sorted(plans, key=lambda plan: len(plan[1])):
        near = [shortest.setdefault(step.node, (job, len(steps))) for step in steps]
        if not (others := {other.uid: other for other, pods in near if pods < len(steps)}):
            continue
        if (kind := room.kind_of(job)) not in takers:
            pods = [by_uid[step.pod_uid] for step in steps]
            takers[kind] = first_taker(room, job, pods, room.without(pods).takers(others.values()))
        if taker := takers[kind]:
            yield job.uid, taker
