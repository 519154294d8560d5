"""All the watches of one process, shared by whatever listens to them."""

import asyncio
from typing import Any

from connectors.kubernetes.client import Kubernetes
from connectors.kubernetes.sighting import Sighting
from connectors.kubernetes.watch import Listener, Resource, Watch
from schemas.dead_letters import Reject
from schemas.settings import Settings

PLACES = [Resource("Node", "v1", "nodes"), Resource("Pod", "v1", "pods")]
# An owner that owns nothing but pods, or is always at the top, need not be watched to be named.
OWNERS = [
    Resource("Namespace", "v1", "namespaces"),
    Resource("Deployment", "apps/v1", "deployments"),
    Resource("ReplicaSet", "apps/v1", "replicasets"),
    Resource("StatefulSet", "apps/v1", "statefulsets"),
    Resource("Job", "batch/v1", "jobs"),
    Resource("HorizontalPodAutoscaler", "autoscaling/v2", "horizontalpodautoscalers"),
    Resource("ScaledObject", "keda.sh/v1alpha1", "scaledobjects", optional=True),
    Resource("JobSet", "jobset.x-k8s.io/v1alpha2", "jobsets", optional=True),
    Resource("RayCluster", "ray.io/v1", "rayclusters", optional=True),
]
DEVICES = [
    Resource(kind, "resource.k8s.io/v1", f"{kind.lower()}s", optional=True, older=("v1beta2", "v1beta1"))
    for kind in ("ResourceSlice", "ResourceClaim", "ResourceClaimTemplate")
]
QUEUES = [
    Resource(kind, "kueue.x-k8s.io/v1beta2", plural, optional=True, older=("v1beta1", "v1alpha1"))
    for kind, plural in {
        "Topology": "topologies",
        "ResourceFlavor": "resourceflavors",
        "Cohort": "cohorts",
        "ClusterQueue": "clusterqueues",
        "LocalQueue": "localqueues",
        "Workload": "workloads",
    }.items()
]
AUTOSCALING = [
    Resource("NodePool", "karpenter.sh/v1", "nodepools", optional=True, older=("v1beta1",)),
    Resource("NodeClaim", "karpenter.sh/v1", "nodeclaims", optional=True, older=("v1beta1",)),
    Resource("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets"),
    # Events are the busiest kind there is, so the server picks out those of the autoscalers.
    *(
        Resource("Event", "v1", "events", field_selector=f"source={source}")
        for source in ("karpenter", "eks-auto-mode/compute", "cluster-autoscaler")
    ),
]


def everything(settings: Settings) -> list[Resource]:
    """The further kinds of owner matter only to policies, so without those no right to them is needed."""
    watched = {resource.kind for resource in OWNERS}
    kinds = [kind for kind in settings.kinds().values() if settings.policies and kind.kind not in watched]
    owners = [Resource(kind.kind, kind.api_version, kind.plural, optional=True) for kind in kinds]
    return PLACES + OWNERS + owners + DEVICES + QUEUES + AUTOSCALING


class Watcher:
    def __init__(self, api: Kubernetes, resources: list[Resource], reject: Reject) -> None:
        self.listeners: list[Listener] = []
        self._watches = [Watch(api, resource, self._tell, reject) for resource in resources]

    async def run(self) -> None:
        pods = [watch for watch in self._watches if watch.resource.kind == "Pod"]
        others = [watch for watch in self._watches if watch not in pods]
        async with asyncio.TaskGroup() as tasks:
            # Pods come last, so that also in a recording their teams and owners are known from the start.
            for group in (others, pods):
                for watch in group:
                    tasks.create_task(watch.run())
                for watch in group:
                    await watch.listed.wait()

    async def until_listed(self) -> None:
        for watch in self._watches:
            await watch.listed.wait()

    def is_healthy(self) -> bool:
        return all(watch.is_healthy() for watch in self._watches)

    def lists_of_places(self) -> int:
        return sum(watch.lists for watch in self._watches if watch.resource in PLACES)

    def trouble(self) -> str:
        down = sorted({watch.resource.plural for watch in self._watches if not watch.is_healthy()})
        return f"not yet level with the API server on {', '.join(down)}"

    def _tell(self, sighting: Sighting, document: dict[str, Any] | None) -> None:
        for listener in self.listeners:
            listener(sighting, document)
