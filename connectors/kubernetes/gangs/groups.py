"""Joins each PodGroup to its pods. A change to a pod costs the same in a gang of any size."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from connectors.kubernetes.bound_pods import unschedulable_ms
from connectors.kubernetes.gangs import kai, volcano
from connectors.kubernetes.gangs.hypernodes import HyperNodeObject, HyperNodes
from connectors.kubernetes.gangs.terms import Alike, GroupObject, Roles, Terms, missing
from connectors.kubernetes.kueue.objects import TopologyObject
from connectors.kubernetes.node_info import identity
from connectors.kubernetes.objects import Int32, Object, PodObject
from schemas.records.objects import PodGroup, key_of
from schemas.records.scheduling import Needs


class PriorityClassObject(Object):
    value: Int32 = 0
    global_default: bool = False


# By API group and kind.
CLASSES: dict[tuple[str, str], type[Object]] = {
    ("scheduling.volcano.sh", "PodGroup"): volcano.VolcanoGroup,
    ("scheduling.volcano.sh", "Queue"): volcano.VolcanoQueue,
    ("topology.volcano.sh", "HyperNode"): HyperNodeObject,
    ("batch.volcano.sh", "Job"): volcano.VolcanoJob,
    ("scheduling.run.ai", "PodGroup"): kai.KaiGroup,
    ("scheduling.run.ai", "Queue"): kai.KaiQueue,
    ("kai.scheduler", "Topology"): kai.KaiTopology,
}
_GROUP_ANNOTATIONS = (kai.GROUP, volcano.GROUP)
ANNOTATIONS = (*_GROUP_ANNOTATIONS, volcano.TASK)
_USUAL_PRIORITIES = {kai.NAME: kai.PRIORITIES}

Key = tuple[str, str]  # namespace and name
K = TypeVar("K")
T = TypeVar("T")


def group_of(pod: Object) -> str:
    return next(filter(None, map(pod.metadata.annotations.get, _GROUP_ANNOTATIONS)), "")


class _Kind(NamedTuple):
    """What like pods of a group have in common."""

    roles: Roles
    needs: bytes  # empty once it is bound
    tried: bool
    priority: int


class _Member(NamedTuple):
    pod: PodObject
    needs: Needs | None
    kind: _Kind


@dataclass
class _Group:
    object: GroupObject | None = None
    members: dict[str, _Member] = field(default_factory=dict)  # by UID
    kinds: dict[_Kind, dict[str, _Member]] = field(default_factory=dict)

    def add(self, pod: PodObject, needs: Needs | None) -> None:
        roles = self.object.roles_of(pod) if self.object else ()
        encoded = msgspec.msgpack.encode(needs) if needs else b""
        kind = _Kind(roles, encoded, unschedulable_ms(pod) is not None, pod.spec.priority)
        member, earlier = _Member(pod, needs, kind), self.members.get(pod.metadata.uid)
        if earlier and earlier.kind != kind:
            self.remove(pod.metadata.uid)
        self.members[pod.metadata.uid] = self.kinds.setdefault(kind, {})[pod.metadata.uid] = member

    def remove(self, uid: str) -> None:
        if member := self.members.pop(uid, None):
            del self.kinds[member.kind][uid]
            if not self.kinds[member.kind]:
                del self.kinds[member.kind]


class PodGroups:
    """Each `see` returns the groups whose record may have changed."""

    def __init__(self) -> None:
        self.tree = HyperNodes()
        self._groups: dict[Key, _Group] = defaultdict(_Group)
        self._homes: dict[str, Key] = {}  # by pod UID
        self._jobs: dict[Key, volcano.VolcanoJob] = {}
        self._owned: dict[Key, set[Key]] = defaultdict(set)  # by their controller
        self._topologies: dict[type[Object], dict[str, dict[str, str]]] = defaultdict(dict)
        self._classes: dict[str, PriorityClassObject] = {}

    def all(self) -> list[GroupObject]:
        return [group.object for group in self._groups.values() if group.object]

    def see_pod(
        self, pod: PodObject, needs_of: Callable[[PodObject], Needs], *, ended: bool
    ) -> list[GroupObject]:
        uid, name = pod.metadata.uid, group_of(pod)
        if not name and uid not in self._homes:
            return []
        is_gated = any(each.reason == "SchedulingGated" for each in pod.status.conditions)
        counts = name and not (ended or is_gated or pod.metadata.deletion_timestamp)
        keys = [self._homes.pop(uid, None), (pod.metadata.namespace, name) if counts else None]
        earlier, key = keys
        if earlier and earlier != key:
            self._groups[earlier].remove(uid)
        if key:
            self._homes[uid] = key
            self._groups[key].add(pod, None if pod.spec.node_name else needs_of(pod))
        return [obj for each in dict.fromkeys(keys) if each and (obj := self._object_at(each))]

    def see_group(self, obj: GroupObject, *, deleted: bool) -> None:
        key = obj.metadata.namespace, obj.metadata.name
        group = self._groups[key]
        earlier, group.object = group.object, None if deleted else obj
        if earlier and (owner := _owner(earlier)):
            self._owned[owner].discard(key)
            if not self._owned[owner]:
                del self._owned[owner]
        if not deleted and (owner := _owner(obj)):
            self._owned[owner].add(key)
        if not deleted and getattr(earlier, "spec", None) != getattr(obj, "spec", None):
            for member in list(group.members.values()):
                group.add(member.pod, member.needs)
        self._object_at(key)

    def see_other(self, obj: Object, *, deleted: bool) -> list[GroupObject]:
        key = obj.metadata.namespace, obj.metadata.name
        match obj:
            case volcano.VolcanoJob():
                _keep(self._jobs, key, None if deleted else obj)
                return [
                    group for each in sorted(self._owned.get(key, ())) if (group := self._object_at(each))
                ]
            case kai.KaiTopology():
                _keep(self._topologies[type(obj)], key[1], None if deleted else obj.labels())
            case TopologyObject():  # Kueue's kind, which KAI used before v0.12
                labels = {each.node_label: each.node_label for each in obj.spec.levels}
                _keep(self._topologies[type(obj)], key[1], None if deleted else labels)
            case PriorityClassObject():
                _keep(self._classes, key[1], None if deleted else obj)
            case _:
                return []
        return self.all()

    def record(self, obj: GroupObject) -> tuple[PodGroup, Object]:
        """And the object whose labels and owners say whose the group is. That is left for the caller."""
        kinds, terms = self._groups[obj.metadata.namespace, obj.metadata.name].kinds, self._terms(obj)
        firsts = {kind: next(iter(members.values())) for kind, members in kinds.items()}
        waiting = [Alike(kind.roles, m.needs, len(kinds[kind])) for kind, m in firsts.items() if m.needs]
        placed: Counter[Roles] = Counter()
        for kind in (kind for kind in kinds if not kind.needs):
            placed[kind.roles] += len(kinds[kind])
        lacks = missing(terms, waiting, placed)
        priority, is_known = self._priority(obj, terms, [kind.priority for kind in kinds])
        if lacks.is_short and terms.to_come and not placed:
            terms.unmodelled += [] if is_known else [f"its priority class {terms.priority_class}"]
            lacks = missing(terms, terms.to_come, placed)
        started = terms.started or not (lacks.pod_sets or lacks.is_short)
        record = PodGroup(
            **identity(obj),
            queue=key_of(obj.scheduler, terms.queue),
            state="running" if started else "pending",
            tied=max(terms.least, sum(role.least for role in terms.roles.values())) > 1,
            priority=priority,
            protected=priority >= terms.protected_from,
            levels=terms.levels,
        )
        pods = [member.pod for member in firsts.values()]
        unbound = sorted((pod for pod in pods if not pod.spec.node_name), key=lambda pod: pod.created_ms or 0)
        if not started:
            tried = terms.tried or any(kind.tried for kind in kinds)
            record.waits_for = "other" if terms.refused or lacks.is_short else "room" if tried else "decision"
            record.pod_sets, record.said_over_quota = lacks.pod_sets, terms.over_quota
            record.queued_ms = (unbound[0] if unbound else obj).created_ms or 0
            record.beside = next(filter(None, (pod.spec.node_name for pod in pods)), "")
        return record, next(iter(unbound or pods), obj)

    def _terms(self, obj: GroupObject) -> Terms:
        if isinstance(obj, volcano.VolcanoGroup):
            return volcano.terms_of(obj, self._jobs.get(_owner(obj) or ("", "")), self.tree)
        assert isinstance(obj, kai.KaiGroup)
        return kai.terms_of(obj, self._topologies[TopologyObject] | self._topologies[kai.KaiTopology])

    def _priority(self, obj: GroupObject, terms: Terms, of_pods: list[int]) -> tuple[int, bool]:
        """Also whether that is known."""
        name, usual = terms.priority_class, _USUAL_PRIORITIES.get(obj.scheduler, {})
        defaults = (each for each in self._classes.values() if each.global_default and not name)
        if found := self._classes.get(name) or next(defaults, None):
            return found.value, True
        if name and name in usual:
            return usual[name], True
        return max(of_pods, default=0) or usual.get("", 0), bool(of_pods) or not name

    def _object_at(self, key: Key) -> GroupObject | None:
        """Forgets a group that has neither an object nor pods."""
        group = self._groups[key]
        if not (group.object or group.members):
            del self._groups[key]
        return group.object


def _owner(group: GroupObject) -> Key | None:
    owner = group.controller
    is_job = owner and owner.api_version.startswith("batch.volcano.sh/")
    return (group.metadata.namespace, owner.name) if owner and is_job else None


def _keep(things: dict[K, T], key: K, thing: T | None) -> None:
    if thing is None:
        things.pop(key, None)
    else:
        things[key] = thing
