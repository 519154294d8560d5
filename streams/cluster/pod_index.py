"""Finds a cluster's pods by what they have in common, without a walk over all of them."""

from schemas.records.objects import BoundPod, Named, PendingPod, key_of
from schemas.records.ownership import workload_key
from streams.cluster.state import Cluster, Transition

Pods = dict[str, BoundPod]  # by namespace/name


class PodIndex:
    def __init__(self, cluster: Cluster) -> None:
        self.by_uid: dict[str, BoundPod] = {}
        self.on_node: dict[str, Pods] = {}
        self.of_owner: dict[str, Pods] = {}  # those that hold GPUs, by workload key
        self.of_workload: dict[str, Pods] = {}  # by the key of their Kueue Workload
        self.of_group: dict[str, Pods] = {}  # by the key of their PodGroup
        self.terminating: Pods = {}
        self.owned = 0  # the pods that hold GPUs and are not terminating
        for pod in cluster.bound_pods.values():
            self._add(pod)

    def follow(self, transition: Transition) -> None:
        before, after, _ = transition
        if type(before) is BoundPod:
            self._remove(before)
        if type(after) is BoundPod:
            self._add(after)

    def _add(self, pod: BoundPod) -> None:
        key, self.by_uid[pod.uid] = pod.key, pod
        for index, name in self._places(pod):
            index.setdefault(name, {})[key] = pod
        if pod.terminating:
            self.terminating[key] = pod
        elif pod.ownership:
            self.owned += 1

    def _remove(self, pod: BoundPod) -> None:
        key = pod.key
        self.by_uid.pop(pod.uid, None)
        for index, name in self._places(pod):
            del index[name][key]
            if not index[name]:
                del index[name]
        if pod.terminating:
            del self.terminating[key]
        elif pod.ownership:
            self.owned -= 1

    def _places(self, pod: BoundPod) -> list[tuple[dict[str, Pods], str]]:
        places = [(self.on_node, pod.node)]
        if pod.ownership:
            places.append((self.of_owner, workload_key(pod.namespace, pod.ownership.owner)))
        if pod.workload:
            places.append((self.of_workload, key_of(pod.namespace, pod.workload)))
        if pod.group:
            places.append((self.of_group, key_of(pod.namespace, pod.group)))
        return places


def owner_key(thing: Named | None) -> str | None:
    """The workload key of a pod that holds GPUs or waits for some."""
    if isinstance(thing, BoundPod) and thing.ownership:
        return workload_key(thing.namespace, thing.ownership.owner)
    if isinstance(thing, PendingPod) and thing.owner:
        return workload_key(thing.namespace, thing.owner)
    return None
