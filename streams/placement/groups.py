"""Which GPU pods can be released only together."""

from collections import defaultdict
from collections.abc import Iterator

from schemas.objects import Resident
from schemas.scheduling import is_gpu
from streams.folds.cluster import Cluster
from streams.placement.releases import Group


def groups_of(cluster: Cluster) -> Iterator[Group]:
    """Kueue holds a Workload's places until all of it goes. A shared DRA device stays with its last pod."""
    holders = [pod for _, pod in sorted(cluster.residents.items()) if _has_gpus(pod)]
    yield from ((pod,) for pod in holders if not (pod.devices or pod.workload))
    pods = [pod for pod in holders if pod.devices or pod.workload]
    sharing: dict[tuple[str, str], list[Resident]] = defaultdict(list)
    for pod in pods:
        for tie in _ties(pod, cluster):
            sharing[tie].append(pod)
    seen: set[str] = set()
    for first in pods:
        group = [] if first.uid in seen else [first]
        seen.add(first.uid)
        for pod in group:  # which grows meanwhile
            for tie in _ties(pod, cluster):
                joining = [other for other in sharing.pop(tie, ()) if other.uid not in seen]
                seen.update(other.uid for other in joining)
                group += joining
        if group:
            yield tuple(group)


def _has_gpus(pod: Resident) -> bool:
    return bool(pod.devices) or any(map(is_gpu, pod.needs.requests))


def _ties(pod: Resident, cluster: Cluster) -> list[tuple[str, str]]:
    workload = cluster.workload_of(pod)
    return [(pod.node, device) for device in pod.devices] + ([("", workload.uid)] if workload else [])
