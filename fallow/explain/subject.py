"""Finds the workload or the pod that a name stands for, also one that has gone."""

from typing import NamedTuple

from common.errors import FallowError
from common.times import format_time
from fallow.explain.known import Known
from schemas.records.objects import BoundPod, key_of
from schemas.records.ownership import Owner, workload_key
from streams.cluster.pod_index import PodIndex

MOST_WITNESSES = 5


class Subject(NamedTuple):
    namespace: str
    owner: Owner | None  # None for a pod that holds no GPU, and for a queue's Workload
    pod: str = ""  # empty for the workload as a whole

    @property
    def key(self) -> str:
        """Its workload's."""
        return workload_key(self.namespace, self.owner) if self.owner else ""


def find_pod(known: Known, namespace: str, name: str) -> Subject | None:
    cluster, key = known.fleet.cluster, key_of(namespace, name)
    if bound := cluster.bound_pods.get(key):
        return Subject(namespace, bound.ownership.owner if bound.ownership else None, name)
    if pending := cluster.pending_pods.get(key):
        return Subject(namespace, pending.owner or Owner("Pod", name), name)
    log = known.reclaims.log
    if entry := log.last_naming(namespace, name):
        return Subject(namespace, Owner(entry.kind or "Pod", entry.name or name), name)
    bare = Subject(namespace, Owner("Pod", name), name)
    return bare if log.about(bare.key) else None


def find(known: Known, namespace: str, kind: str, name: str) -> Subject:
    """With no `kind`, what runs comes before what has gone, and a pod before a workload."""
    cluster, key = known.fleet.cluster, key_of(namespace, name)
    is_pod = kind.lower() in ("", "pod")
    pod = find_pod(known, namespace, name) if is_pod else None
    if pod and (kind or key in cluster.bound_pods or key in cluster.pending_pods):
        return pod
    for keys in _present_keys(known), {*known.reclaims.log.workloads(), *known.reclaims.standing.acted()}:
        parts = (each.split("/", 2) for each in keys)
        kinds = sorted(own for place, own, named in parts if (place, named) == (namespace, name))
        kinds = [each for each in kinds if kind.lower() in ("", each.lower()) and each != "Pod"]
        if len(kinds) > 1:
            raise FallowError(f"{key} is a {' and a '.join(kinds)}. Write {namespace}/{kinds[0]}/{name}.")
        if kinds:
            return Subject(namespace, Owner(kinds[0], name))
    if pod:
        return pod
    is_queued = kind.lower() in ("", "workload") and key in cluster.workloads
    if is_queued or (is_pod and known.reclaims.log.for_job(key)):
        return Subject(namespace, None, name)
    what = f"no {kind} {key}" if kind else f"no pod or workload {key}"
    raise FallowError(f"{what} is running or waiting for GPUs as of {format_time(known.until_ms)}.")


def witnesses(known: Known, subject: Subject) -> list[BoundPod]:
    """The pods whose evidence is told. Those with no finding come first, since they keep the others."""
    pods = known.fleet.cluster.view(PodIndex).of_owner.get(subject.key, {}).values()
    own = (pod for pod in pods if subject.pod in ("", pod.name) and not pod.terminating)
    return sorted(own, key=lambda pod: (pod.uid in known.fleet.reclaim.findings, pod.name))[:MOST_WITNESSES]


def _present_keys(known: Known) -> set[str]:
    cluster = known.fleet.cluster
    waiting = (workload_key(pod.namespace, pod.owner) for pod in cluster.pending_pods.values() if pod.owner)
    return {*cluster.view(PodIndex).of_owner, *waiting}
