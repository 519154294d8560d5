"""What an adapter says of a PodGroup, and which pods the group then lacks room for."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from connectors.kubernetes.node_info import identity
from connectors.kubernetes.objects import Object, PodObject
from schemas.records.objects import GroupQueue
from schemas.records.scheduling import OTHER_SCHEDULER, Needs, PodSet, Slice

_MOST_PODS = 2**31 - 1

Count = Annotated[int, Meta(ge=0, le=_MOST_PODS)]
Roles = tuple[str, ...]  # the tasks or subgroups that a pod counts for


class Role(NamedTuple):
    least: int  # pods
    slices: tuple[Slice, ...] = ()


class Alike(NamedTuple):
    """Pods of one group that wait."""

    roles: Roles
    needs: Needs
    pods: int


@dataclass
class Terms:
    """On which a group starts."""

    queue: str
    least: int  # pods
    roles: dict[str, Role] = field(default_factory=dict)
    levels: tuple[str, ...] = ()  # node labels, widest first
    required: str = ""
    preferred: str = ""
    unmodelled: list[str] = field(default_factory=list)
    priority_class: str = ""
    protected_from: float = float("inf")  # the priority from which it must keep within its queue's quota
    tried: bool = False  # the scheduler has found no room or no quota for it
    over_quota: bool = False  # by the scheduler's word
    refused: bool = False  # for something that no room would cure
    started: bool = False  # by the scheduler's word
    to_come: Sequence[Alike] = ()  # its pods, while its controller has yet to make them


class GangObject(Object):
    """A gang scheduler's object. Other API groups have kinds of the same names."""

    scheduler: ClassVar[str]
    api_version: str = ""


class GroupObject(GangObject):
    def roles_of(self, pod: PodObject) -> Roles:
        raise NotImplementedError


class QueueObject(GangObject):
    def identity(self) -> dict[str, Any]:
        return identity(self) | {"namespace": self.scheduler}

    def record(self) -> GroupQueue:
        raise NotImplementedError

    def check(self) -> None:
        self.record()


class Missing(NamedTuple):
    pod_sets: tuple[PodSet, ...]
    is_short: bool  # of pods, so that no room would start it


def missing(terms: Terms, waiting: Sequence[Alike], placed: Mapping[Roles, int]) -> Missing:
    """The fewest pods that would bring each role, and then the group, to its minimum."""
    waiting = sorted(waiting, key=lambda each: (each.needs.gpus, each.roles))
    taken = [0] * len(waiting)
    notes = list(terms.unmodelled)

    def fill(least: int, counts: Callable[[Roles], bool]) -> bool:
        own = [index for index, each in enumerate(waiting) if counts(each.roles)]
        lacking = least - sum(pods for roles, pods in placed.items() if counts(roles))
        lacking -= sum(taken[index] for index in own)
        spare = {index: left for index in own if (left := waiting[index].pods - taken[index])}
        if 0 < lacking < sum(spare.values()) and any(
            waiting[index].needs != waiting[min(spare)].needs for index in spare
        ):
            notes.append("which of its unlike pods make up its minimum")
        for index, left in spare.items():
            taken[index] += (more := max(0, min(left, lacking)))
            lacking -= more
        return lacking <= 0

    filled = [fill(role.least, _having(name)) for name, role in terms.roles.items()]
    filled.append(fill(terms.least, lambda _: True))
    chosen = [each._replace(pods=pods) for each, pods in zip(waiting, taken, strict=True) if pods]
    return Missing(tuple(_pod_sets(terms, chosen, notes)), not all(filled))


def _having(name: str) -> Callable[[Roles], bool]:
    return lambda roles: name in roles


def _pod_sets(terms: Terms, chosen: list[Alike], notes: list[str]) -> Iterator[PodSet]:
    """Like pods under like rules are one set, whatever their roles."""
    shapes: list[tuple[Needs, tuple[Slice, ...]]] = []
    counts: Counter[int] = Counter()
    names: dict[int, str] = {}
    for roles, needs, pods in chosen:
        shape = (
            needs,
            tuple(each for name in roles if name in terms.roles for each in terms.roles[name].slices),
        )
        if shape not in shapes:
            shapes.append(shape)
        counts[index := shapes.index(shape)] += pods
        names[index] = "main" if index in names else next(filter(None, roles), "main")
    if terms.required and len(shapes) > 1:
        notes.append(f"one {terms.required} for pods that differ")
    for index, (needs, slices) in enumerate(shapes):
        own = [each for each in needs.unmodelled if not each.startswith(OTHER_SCHEDULER)]
        if any(
            whole % each.size
            for whole, each in zip([counts[index], *(s.size for s in slices)], slices, strict=False)
        ):
            slices = ()
            own.append("subgroups that are partly placed, or whose pods differ")
        needs = replace(needs, unmodelled=tuple(dict.fromkeys([*own, *notes])))
        yield PodSet(
            names[index], min(counts[index], _MOST_PODS), needs, terms.required, terms.preferred, slices
        )
