"""All the watches of one process, shared by whatever listens to them."""

import asyncio
from typing import Any

from connectors.kubernetes.api.client import Kubernetes
from connectors.kubernetes.api.watch import Listener, Resource, Watch
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import BUILT_IN_TABLE, Table
from schemas.records.dead_letters import Reject
from schemas.settings.config import Settings
from schemas.settings.owner_kinds import OwnerKind

PLACES = [Resource("Node", "v1", "nodes"), Resource("Pod", "v1", "pods")]
CRON_JOBS = Resource("CronJob", "batch/v1", "cronjobs", dispensable=True)
REVISIONS = Resource("Revision", "serving.knative.dev/v1", "revisions", optional=True, dispensable=True)
HELM_RELEASES = Resource(
    "HelmRelease",
    "helm.toolkit.fluxcd.io/v2",
    "helmreleases",
    optional=True,
    older=("v2beta2",),
    dispensable=True,
)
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
    CRON_JOBS,
    REVISIONS,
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
GANGS = [
    Resource(kind, api, plural, optional=True, dispensable=True)
    for kind, api, plural in (
        ("PodGroup", "scheduling.volcano.sh/v1beta1", "podgroups"),
        ("Queue", "scheduling.volcano.sh/v1beta1", "queues"),
        ("HyperNode", "topology.volcano.sh/v1alpha1", "hypernodes"),
        ("Job", "batch.volcano.sh/v1alpha1", "jobs"),
        ("PodGroup", "scheduling.run.ai/v2alpha2", "podgroups"),
        ("Queue", "scheduling.run.ai/v2", "queues"),
        ("Topology", "kai.scheduler/v1alpha1", "topologies"),
        ("PriorityClass", "scheduling.k8s.io/v1", "priorityclasses"),
    )
]
POD_GROUPS = [each for each in GANGS if each.kind == "PodGroup"]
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


# A role that was written before Fallow read these lacks them, and must not stop it.
_DISPENSABLE_KINDS = ("MPIJob", "RayService")


def resource_of(kind: OwnerKind) -> Resource:
    older, dispensable = tuple(kind.older_versions), kind.kind in _DISPENSABLE_KINDS
    return Resource(kind.kind, kind.api_version, kind.plural, True, older, dispensable=dispensable)


def for_policies(table: Table) -> list[Resource]:
    """These matter only to policies, so without those no right to them is needed."""
    watched = {resource.kind for resource in OWNERS}
    return [*(resource_of(kind) for kind in table.values() if kind.kind not in watched), HELM_RELEASES]


def everything(settings: Settings) -> list[Resource]:
    further = for_policies(settings.kinds()) if settings.policies else []
    return PLACES + OWNERS + further + DEVICES + QUEUES + GANGS + AUTOSCALING


class Watcher:
    def __init__(
        self, api: Kubernetes, resources: list[Resource], reject: Reject, table: Table = BUILT_IN_TABLE
    ) -> None:
        self.listeners: list[Listener] = []
        self._watches = [Watch(api, resource, self._tell, reject, table) for resource in resources]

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

    def take_silence_ms(self) -> int:
        """Since when a watch of nodes or pods has turned out to be silent, or 0. Each is told once."""
        places = [watch for watch in self._watches if watch.resource in PLACES and watch.silent_from_ms]
        from_ms = min((watch.silent_from_ms for watch in places), default=0)
        for watch in places:
            watch.silent_from_ms = 0
        return from_ms

    def trouble(self) -> str:
        down = sorted({watch.resource.plural for watch in self._watches if not watch.is_healthy()})
        return f"not yet level with the API server on {', '.join(down)}"

    def _tell(self, observation: Observation, document: dict[str, Any] | None) -> None:
        for listener in self.listeners:
            listener(observation, document)
