"""Says whether a job fits and, if not, whether GPUs are short or only in the wrong places."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from schemas.records.scheduling import GPU, HOSTNAME, is_gpu
from streams.placement.capacity import Capacity
from streams.placement.fragments import Fragments
from streams.placement.gangs import Gang, Part, PlacementAttempt, place_all

Verdict = Literal["fits", "shortage", "stranded"]


class Diagnosis(NamedTuple):
    """GPUs are counted in units of `fragments.resource`."""

    verdict: Verdict
    attempt: PlacementAttempt
    fragments: Fragments
    requested_gpus: int
    free_gpus: int
    placeable_gpus: int
    largest_fit_gpus: int
    nearest: Gang | None = None  # the part that found no room, on the flavor where it came closest
    level: str = ""
    cause: str = ""

    @property
    def figures(self) -> Hashable:
        """All but what is about the job's own parts."""
        counts = self.requested_gpus, self.free_gpus, self.placeable_gpus, self.largest_fit_gpus
        return self.verdict, self.fragments, counts, self.level, self.cause

    def of_like(self, part: Part) -> "Diagnosis":
        """For another lone pod, which finds no room for the same reason."""
        return self._replace(attempt=PlacementAttempt([], part, self.attempt.left), nearest=part[0])


def diagnose(capacity: Capacity, parts: Sequence[Part]) -> Diagnosis:
    attempt = place_all(capacity, parts)
    stuck = attempt.stuck
    resources = (part[0].pod_set.needs.gpu_resource for part in (stuck or (), *parts) if part)
    resource = next(filter(None, resources), GPU)
    fragments, requested = _count(capacity, parts, resource)
    if stuck is None:
        return Diagnosis("fits", attempt, fragments, requested, fragments.count, requested, requested)

    free = fragments.count if fragments.count >= requested else fragments.count_with_other_profiles()
    # Each part must have enough on its own nodes too, and of every kind of GPU that it asks for.
    enough = free >= requested and all(
        _has_enough(capacity, [part], name)
        for part in parts
        for name in filter(is_gpu, part[0].pod_set.needs.requests)
        if len(parts) > 1 or name != resource
    )
    enough = enough and any(np.count_nonzero(gang.usable(capacity.layout)) for gang in stuck)
    most_pods, nearest = max(
        ((gang.most_pods(attempt.left), gang) for gang in stuck), key=lambda each: each[0]
    )
    placed = sum(g.pod_set.count * g.pod_set.needs.requests.get(resource, 0) for g, _ in attempt.placed)
    cause = "mig" if fragments.count < requested else _short_resource(attempt.left, stuck) or "topology"
    level = _level(attempt.left, nearest, stuck, cause)
    return Diagnosis(
        verdict="stranded" if enough else "shortage",
        attempt=attempt,
        fragments=fragments,
        requested_gpus=requested,
        free_gpus=free,
        placeable_gpus=placed + most_pods * nearest.pod_set.needs.requests.get(resource, 0),
        largest_fit_gpus=max(_largest_fit(attempt.left, gang, level, resource) for gang in stuck),
        nearest=nearest,
        level=level,
        cause=cause if enough else resource,
    )


def _count(capacity: Capacity, parts: Sequence[Part], resource: str) -> tuple[Fragments, int]:
    """What is free on the nodes that the parts may use, and what they ask for."""
    usable, requested = capacity.layout.zeros() > 0, 0
    for part in parts:
        if units := part[0].pod_set.needs.requests.get(resource):
            requested += units * part[0].pod_set.count
            for gang in part:
                usable = usable | gang.usable(capacity.layout)
    return Fragments(capacity, usable, resource), requested


def _has_enough(capacity: Capacity, parts: Sequence[Part], resource: str) -> bool:
    fragments, requested = _count(capacity, parts, resource)
    return fragments.count >= requested or fragments.count_with_other_profiles() >= requested


def _short_resource(capacity: Capacity, part: Part) -> str | None:
    """Where the GPUs alone would fit, the resource that allows the fewest pods beside them."""
    for gang in part:
        requests = gang.pod_set.needs.requests
        gpus = {name: amount for name, amount in requests.items() if is_gpu(name)}
        if gang.asking(gpus).fits(capacity):
            others = sorted(requests.keys() - gpus.keys())
            return min(
                others, key=lambda name: gang.asking(gpus | {name: requests[name]}).most_pods(capacity)
            )
    return None


def _level(capacity: Capacity, gang: Gang, part: Part, cause: str) -> str:
    """The widest constraint that stands in the way."""
    pod_set = gang.pod_set
    if cause != "topology":
        return pod_set.required or HOSTNAME
    resource = pod_set.needs.gpu_resource or GPU
    if pod_set.required:
        by_count = gang.asking({resource: 1}).changed(count=pod_set.count * pod_set.needs.gpus, slices=())
        if not by_count.fits(capacity) or gang.changed(required="").fits(capacity):
            return pod_set.required
    for kept in range(len(pod_set.slices) - 1, -1, -1):
        if gang.changed(slices=pod_set.slices[:kept]).fits(capacity):
            return pod_set.slices[kept].level
    # A pod set gets one flavor, so a label that tells its flavors apart is a level too.
    if len(part) > 1 and sum(other.most_pods(capacity) for other in part) >= pod_set.count:
        selectors = [set(other.pod_set.needs.selector) for other in part]
        differing = set.union(*selectors) - set.intersection(*selectors)
        return min((requirement.key for requirement in differing), default=HOSTNAME)
    return HOSTNAME


def _largest_fit(capacity: Capacity, gang: Gang, level: str, resource: str) -> int:
    """The most GPUs that one domain can give in whole pods, or where none fits, in smaller ones."""
    layout, requests = capacity.layout, gang.pod_set.needs.requests
    if resource not in requests:
        return 0
    depth = gang.depth(level) if level in gang.levels else 0
    inner = tuple(each for each in gang.pod_set.slices if gang.depth(each.level) > depth)
    slots = gang.slots(capacity)
    if np.count_nonzero(slots) and (pods := gang.changed(slices=inner).rooms(layout, slots)[depth].max()):
        return int(pods) * requests[resource]
    most = int(gang.domains(layout, depth).total(gang.beside(capacity, resource)).max(initial=0))
    return most if most < gang.pod_set.count * requests[resource] else 0
