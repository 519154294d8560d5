"""The places that Kueue has given to pods that do not exist yet. It counts those as taken."""

from collections import Counter

from schemas.records.objects import Assignment, Workload, key_of
from schemas.records.scheduling import PodSet
from streams.cluster.state import Cluster
from streams.placement.capacity import Capacity

_ANY = ""


def less_reservations(capacity: Capacity, cluster: Cluster) -> Capacity:
    capacity, index = capacity.copy(), capacity.layout.index
    granted = [
        each for each in cluster.workloads.items() if any(grant.assignments for grant in each[1].grants)
    ]
    # By Workload, pod set and node. A pod that names neither may fill any place in its namespace.
    bound = Counter(
        (key_of(pod.namespace, pod.workload), pod.pod_set, index[pod.node])
        for pod in (cluster.bound_pods.values() if granted else ())
        if (pod.workload or pod.placed_by_kueue) and pod.node in index
    )
    for _, workload in sorted(granted):
        pod_sets = {pod_set.name: pod_set for pod_set in workload.pod_sets}
        for grant in workload.grants:
            for assignment in grant.assignments if grant.pod_set in pod_sets else ():
                _reserve(capacity, bound, workload, pod_sets[grant.pod_set], assignment)
    return capacity


def _reserve(
    capacity: Capacity,
    bound: Counter[tuple[str, str, int]],
    workload: Workload,
    pod_set: PodSet,
    assignment: Assignment,
) -> None:
    nodes, missing = capacity.layout.with_labels(assignment.labels), assignment.count
    for owner in (workload.key, key_of(workload.namespace, _ANY)):
        for key in ((owner, name, node) for name in (pod_set.name, _ANY) for node in nodes):
            there = min(missing, bound[key])
            bound[key] -= there
            missing -= there
    # An assignment to a rack does not say which of its nodes.
    slots = capacity.slots(pod_set.needs.requests) if missing and len(nodes) > 1 else None
    for node in nodes if missing else ():
        pods = missing if slots is None else min(missing, int(slots[node]))
        capacity.take(node, pod_set.needs.requests, pods)
        missing -= pods
