"""The jobs that wait for room, each with the nodes and levels that its queue gives it.

It also says which Workloads Kueue would hold back if there were room.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.msgpack import encode
from msgspec.structs import replace

from schemas.events.stranded import JobKind
from schemas.records.objects import ClusterQueue, Flavor, PendingPod, PodGroup, Workload, key_of
from schemas.records.scheduling import (
    GPU,
    HOSTNAME,
    LEVEL_PRESETS,
    Needs,
    PodSet,
    Requirement,
    Selector,
    is_gpu,
    selector_of,
    tolerated,
)
from streams.cluster.state import Cluster
from streams.placement.gangs import Gang, Part
from streams.placement.group_quota import queues_from
from streams.placement.layout import Path


class Demand(NamedTuple):
    kind: JobKind
    name: str
    uid: str
    parts: list[Part]  # in the order in which they are placed
    namespace: str = ""
    team: str = ""
    priority: int = 0
    since_ms: int = 0
    unmodelled: tuple[str, ...] = ()
    standing: int = 0
    held: bool = False  # it would not be admitted if there were room
    undecided: bool = False  # its scheduler has not said what it lacks, or is making room by itself
    pods: tuple[PendingPod, ...] = ()  # that wait, of a lone pod or a PodGroup
    order_ms: int = 0  # where its place in the queue does not go by `since_ms`, as after a preemption

    @property
    def key(self) -> str:
        return key_of(self.namespace, self.name)


def waiting_jobs(cluster: Cluster, *, held_too: bool = False) -> list[Demand]:
    """In the order in which they would be served."""
    held = held_workloads(cluster)
    jobs = [job for job in _pods_and_groups(cluster) if held_too or not job.held]
    jobs += [
        of_workload(cluster, each)._replace(held=each.uid in held)
        for each in cluster.workloads.values()
        if is_waiting(each) and (held_too or each.uid not in held)
    ]
    return sorted(jobs, key=lambda job: (-job.priority, job.order_ms or job.since_ms, job.key, job.kind))


def is_waiting(workload: Workload) -> bool:
    return workload.state == "pending" and any(each.count and each.needs.gpus for each in workload.pod_sets)


def of_shape(cluster: Cluster, shape: PodSet) -> Demand:
    gang = gang_of(shape, known_paths(cluster))._replace(
        by_kueue=True
    )  # so it gets no place that is promised
    return Demand("shape", shape.name, f"shape/{shape.name}", [[gang]])


def shape_of(pod_sets: Iterable[PodSet]) -> str:
    """Such as `4 x 8 GPUs within example.com/rack`. Pod sets without GPUs are left out."""
    asked = sorted(pod_sets, key=_most_gpus_first)
    return " + ".join(
        [
            _shape(each.count, each.needs.gpus, resource, each.required)
            for each in asked
            if (resource := each.needs.gpu_resource)
        ]
    )


@lru_cache(maxsize=1024)
def _shape(count: int, gpus: int, resource: str, required: str) -> str:
    unit = resource.replace("nvidia.com/", "") if resource != GPU else "GPU" + "s" * (gpus > 1)
    return f"{count} x {gpus} {unit}" + f" within {required}" * bool(required)


def known_paths(cluster: Cluster) -> list[Path]:
    """The config's levels, then Kueue's."""
    configured = cluster.rules.levels if cluster.rules else ()
    return [path for path in (configured, *(t.levels for _, t in sorted(cluster.topologies.items()))) if path]


def gang_of(pod_set: PodSet, paths: Iterable[Path] = ()) -> Gang:
    """Puts the pod set on the first path that has its levels. Failing all, they are a path of their own."""
    named = _levels_named(pod_set)
    presets = LEVEL_PRESETS.values() if named else ()
    path = next((path for path in (*paths, *presets) if set(named) <= set(path)), named)
    return _on_path(pod_set, path, [level for level in named if level != pod_set.preferred])


def _pods_and_groups(cluster: Cluster) -> Iterator[Demand]:
    """The pods of a group that waits are one job. Those beyond the minimum of one that runs are lone pods."""
    groups = {
        key: group
        for key, group in cluster.pod_groups.items()
        if any(pod_set.needs.gpus for pod_set in group.pod_sets)
    }
    members: dict[str, list[PendingPod]] = defaultdict(list)
    for pod in cluster.pending_pods.values():
        if (group := cluster.group_of(pod)) and group.key in groups:
            members[group.key].append(pod)
        else:
            yield _of_pod(pod, held=bool(group and _is_held(cluster, group)))
    held = {key for key, group in groups.items() if _is_held(cluster, group)}
    # The queues that want GPUs, and those that are promised some.
    rivals = {group.queue for key, group in groups.items() if key not in held}
    rivals |= {key for key, queue in cluster.group_queues.items() if any(map(is_gpu, queue.guaranteed))}
    for key, group in groups.items():
        yield _of_group(cluster, group, rivals)._replace(held=key in held, pods=tuple(members[key]))


def _is_held(cluster: Cluster, group: PodGroup) -> bool:
    return group.waits_for == "other" or any(queue.inactive for queue in queues_from(cluster, group.queue))


def _of_group(cluster: Cluster, group: PodGroup, rival_queues: set[str]) -> Demand:
    queues, parts = queues_from(cluster, group.queue), []
    unmodelled = [note for each in group.pod_sets for note in each.needs.unmodelled]
    unmodelled += [note for queue in queues for note in queue.unmodelled]
    if not queues:
        unmodelled.append("its queue's quota, which is not known")
    elif not rival_queues <= {queue.key for queue in queues}:
        unmodelled.append("the fair share between queues")
    labels = host.labels if (host := cluster.hosts.get(group.beside)) else {}
    for pod_set in sorted(group.pod_sets, key=_most_gpus_first):
        gang = _on_path(pod_set, group.levels, group.levels)
        # The rest of a gang must join those of its pods that are bound.
        domain = {level: labels[level] for level in gang.levels[: gang.required_depth] if level in labels}
        needs = gang.pod_set.needs
        parts.append([gang.changed(needs=replace(needs, selector=needs.selector + selector_of(domain)))])
    return _of_queued("podgroup", group, parts, unmodelled)


def _of_queued(
    kind: JobKind, job: Workload | PodGroup, parts: Iterable[Part], unmodelled: list[str]
) -> Demand:
    return Demand(
        kind=kind,
        name=job.name,
        uid=job.uid,
        parts=list(parts),
        namespace=job.namespace,
        team=job.team,
        priority=job.priority,
        since_ms=job.queued_ms,
        unmodelled=tuple(dict.fromkeys(unmodelled)),
        standing=job.standing,
        undecided=job.waits_for == "decision",
    )


def _of_pod(pod: PendingPod, *, held: bool) -> Demand:
    gang = Gang(PodSet("main", 1, pod.needs), (HOSTNAME,))
    return Demand(
        "pod",
        pod.name,
        pod.uid,
        [[gang]],
        pod.namespace,
        pod.team,
        pod.priority,
        pod.created_ms,
        pod.needs.unmodelled,
        pod.standing,
        held,
        pods=(pod,),
    )


def of_workload(cluster: Cluster, workload: Workload) -> Demand:
    parts: list[Part] = []
    pod_sets = _with_groups_joined([each for each in workload.pod_sets if each.count])
    unmodelled = [each for pod_set in pod_sets for each in pod_set.needs.unmodelled]
    groups = [each.group for each in pod_sets if each.group]
    unmodelled += [f"pod set group {group}, whose pods differ" for group in groups if groups.count(group) > 1]
    offers = [_flavors(cluster, workload, pod_set) for pod_set in pod_sets]
    for pod_set, flavors in zip(pod_sets, offers, strict=True):
        if flavors is None:
            unmodelled.append("its queue's flavors and quota, which are not known")
            parts.append([gang_of(pod_set, known_paths(cluster))._replace(by_kueue=True)])
        else:
            nowhere = replace(pod_set, needs=replace(pod_set.needs, affinity=()))
            parts.append(list(_on_flavors(cluster, pod_set, flavors)) or [gang_of(nowhere)])
    # Kueue gives out places in the order of the pod sets. Elsewhere nobody knows the order.
    parts.sort(key=lambda part: (0, 0) if part[0].topology else (1, _most_gpus_first(part[0].pod_set)))
    unmodelled += _where_kueue_may_differ(pod_sets, offers, parts)
    return _of_queued("workload", workload, parts, unmodelled)._replace(order_ms=workload.order_ms)


def _where_kueue_may_differ(
    pod_sets: list[PodSet], offers: list[list[Flavor] | None], parts: list[Part]
) -> Iterator[str]:
    gangs = [gang for part in parts for gang in part]
    if any(gang.topology and gang.topology[-1] != HOSTNAME for gang in gangs):
        yield "a Topology without the host level, where Kueue pools a domain's nodes"
    # Kueue moves all the pod sets on to their next flavors at once, even one that no other flavor suits.
    move_on = sum(len(flavors or ()) > 1 for flavors in offers)
    if move_on > 1 and any(len(part) > 1 for part in parts) and any(gang.topology for gang in gangs):
        yield "several pod sets with a choice of flavors"
    names = {gang.pod_set.name for gang in gangs if gang.topology}
    placed = [each for each in pod_sets if each.name in names]
    if any(each.slices or each.group not in ("", placed[-1].group) for each in placed[:-1]):
        yield "the places that slices or a group leave to its later pod sets"


def _with_groups_joined(pod_sets: list[PodSet]) -> list[PodSet]:
    """A group, such as a leader and its workers, shares a domain. If its pods are alike, it is one set."""
    joined: list[PodSet] = []
    for each in pod_sets:
        alike = (
            i for i, other in enumerate(joined) if replace(each, name=other.name, count=other.count) == other
        )
        if each.group and (index := next(alike, None)) is not None:
            joined[index] = replace(each, name=each.group, count=each.count + joined[index].count)
        else:
            joined.append(each)
    return joined


def _flavors(cluster: Cluster, workload: Workload, pod_set: PodSet) -> list[Flavor] | None:
    """Those that its queue has for the pod set's GPUs, or else for its CPU. None if they are not known."""
    if not (queue := cluster.queue_of(workload)):
        return None
    names = [
        quota.flavor for quota in queue.quotas if quota.resource == (pod_set.needs.gpu_resource or "cpu")
    ]
    return [cluster.flavors[name] for name in names if name in cluster.flavors] or None


def _on_flavors(cluster: Cluster, pod_set: PodSet, flavors: list[Flavor]) -> Iterator[Gang]:
    needs, named = pod_set.needs, _levels_named(pod_set)
    for flavor in flavors:
        tolerations = needs.tolerations + flavor.tolerations
        selector = needs.selector + selector_of(flavor.node_labels)
        flavored = replace(pod_set, needs=replace(needs, selector=selector, tolerations=tolerations))
        topology = cluster.topologies.get(flavor.topology)
        if not (tolerated(flavor.taints, tolerations) and _suits(flavor, needs)):
            continue
        if topology and set(named) <= set(topology.levels):
            gang = _on_path(flavored, topology.levels, topology.levels)._replace(topology=topology.levels)
        elif not topology and (flavor.topology or not named):
            gang = gang_of(flavored, known_paths(cluster))
        else:  # Kueue refuses a flavor that lacks the level
            continue
        yield gang._replace(flavor=flavor.name, by_kueue=True)


def _suits(flavor: Flavor, needs: Needs) -> bool:
    """By the labels that the flavor has. Its nodes may have others."""

    def holds(selector: Selector) -> bool:
        labels = flavor.node_labels
        return all(each.accepts(labels[each.key]) for each in selector if each.key in labels)

    return holds(needs.selector) and (needs.affinity is None or any(map(holds, needs.affinity)))


def _on_path(pod_set: PodSet, path: Path, labels_needed: Iterable[str]) -> Gang:
    levels = (*(level for level in dict.fromkeys(path) if level != HOSTNAME), HOSTNAME)
    labelled = tuple(Requirement(level, "Exists") for level in labels_needed)
    needs = replace(pod_set.needs, selector=pod_set.needs.selector + labelled)
    gang = Gang(replace(pod_set, needs=needs), levels)
    # A slice that is no narrower than the required level holds by itself.
    return gang.changed(slices=tuple(s for s in pod_set.slices if gang.depth(s.level) > gang.required_depth))


def _levels_named(pod_set: PodSet) -> Path:
    levels = (pod_set.required, pod_set.preferred, *(each.level for each in pod_set.slices))
    return tuple(dict.fromkeys(filter(None, levels)))


def _most_gpus_first(pod_set: PodSet) -> int:
    return -pod_set.count * pod_set.needs.gpus


def held_workloads(cluster: Cluster) -> set[str]:
    """Their UIDs. Kueue writes nothing on a Workload that it does not try, so the queue has to tell."""
    held: set[str] = set()
    queued: dict[str, list[Workload]] = defaultdict(list)  # by ClusterQueue
    for workload in cluster.workloads.values():
        if workload.state != "pending":
            continue
        local = cluster.local_queues.get(key_of(workload.namespace, workload.queue))
        queue = cluster.queue_of(workload)
        if workload.waits_for == "requeue" or (local and local.inactive) or (queue and queue.inactive):
            held.add(workload.uid)
            continue
        if workload.waits_for in ("flavor", "other"):
            held.add(workload.uid)
        if queue:
            queued[queue.name].append(workload)
    for name, workloads in queued.items():
        held.update(each.uid for each in _not_tried(cluster.cluster_queues[name], workloads))
    return held


def _not_tried(queue: ClusterQueue, workloads: list[Workload]) -> Iterator[Workload]:
    if queue.strict_order:
        # Times are in whole seconds. Of two that tie, the head is the one that Kueue has answered.
        head = min(workloads, key=lambda w: (-w.priority, w.order_ms, w.waits_for == "decision", w.uid))
        yield from (each for each in workloads if each is not head)
    # From v0.18, Kueue passes over the likes of a Workload that it has found no flavor for.
    elif refused := {encode(each.pod_sets) for each in workloads if each.waits_for == "flavor"}:
        yield from (w for w in workloads if w.waits_for == "decision" and encode(w.pod_sets) in refused)
