"""One look at a namespace of the live cluster."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, Kubernetes
from connectors.kubernetes.api.watch import Resource
from connectors.kubernetes.api.watcher import CRON_JOBS, HELM_RELEASES, REVISIONS, resource_of
from connectors.kubernetes.objects import Object, PodObject
from connectors.kubernetes.owners.chain import Owners
from connectors.kubernetes.owners.gitops import release_of
from connectors.kubernetes.parsing import parse_object
from schemas.records.ownership import Owner
from schemas.settings.config import Settings
from schemas.settings.owner_kinds import same_group
from sinks.reaper.refusal import SHAPE_ERRORS

PODS = Resource("Pod", "v1", "pods")
EVENTS = Resource("Event", "v1", "events")
BUDGETS = Resource("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
SCALED_OBJECTS = Resource("ScaledObject", "keda.sh/v1alpha1", "scaledobjects")
WORKLOADS = Resource("Workload", "kueue.x-k8s.io/v1beta2", "workloads", older=("v1beta1",))
POD_METRICS = Resource("PodMetrics", "metrics.k8s.io/v1beta1", "pods")
AUTOSCALERS = Resource("HorizontalPodAutoscaler", "autoscaling/v2", "horizontalpodautoscalers")
_PAGE_ITEMS = 500

CLUSTER_ERRORS = (*REQUEST_ERRORS, *SHAPE_ERRORS)


@dataclass
class LiveObject:
    """An object as the API server gave it."""

    path: str
    document: dict[str, Any]

    @property
    def kind(self) -> str:
        return str(self.document["kind"])

    @property
    def name(self) -> str:
        return str(self.document["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.document["metadata"].get("uid", ""))

    def at(self, *keys: str) -> Any:
        """The value of a field, or None if it is not set."""
        value: Any = self.document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def as_owner(self) -> Owner:
        return Owner(self.kind, self.name, self.document["apiVersion"], self.uid)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class LiveNamespace:
    """Each kind is listed once, so make a new one for each decision."""

    def __init__(self, api: Kubernetes, settings: Settings, name: str) -> None:
        self.api = api
        self.settings = settings
        self.name = name
        self.kinds = settings.kinds()
        self._lists: dict[Resource, list[LiveObject]] = {}

    def path(self, resource: Resource, *rest: str) -> str:
        parts = ("namespaces", self.name, resource.plural, *rest)
        return "/".join([resource.api_path, *(quote(part, safe="") for part in parts)])

    def resource_of(self, kind: str, api_version: str = "") -> Resource | None:
        """None if it is not in the table. Volcano's Job, for one, is not the Job that is."""
        known = self.kinds.get(kind)
        others = {"Pod": PODS, "CronJob": CRON_JOBS, "Revision": REVISIONS}
        resource = resource_of(known) if known else others.get(kind)
        return resource if resource and same_group(resource.api, api_version) else None

    async def get(self, resource: Resource, name: str) -> LiveObject | None:
        path = self.path(resource, name)
        try:
            return LiveObject(path, await self.api.get(path))
        except ApiError as error:
            if error.status != 404:
                raise
            return await self.get(_older(resource), name) if resource.older else None

    async def all(self, resource: Resource) -> list[LiveObject]:
        """None of a kind that is not installed."""
        if resource not in self._lists:
            self._lists[resource] = await self._list(resource)
        return self._lists[resource]

    async def named(self, resource: Resource, name: str) -> LiveObject | None:
        return next((each for each in await self.all(resource) if each.name == name), None)

    async def owner(self, owner: Owner) -> LiveObject | None:
        """None also if another object has taken its name."""
        resource = self.resource_of(owner.kind, owner.api_version)
        found = await self.named(resource, owner.name) if resource else None
        return found if found and owner.uid in ("", found.uid) else None

    async def pods(self) -> list[PodObject]:
        parsed = (
            parse_object(each.document, gpu_resources=self.api.gpu_resources) for each in await self.all(PODS)
        )
        return [pod for pod in parsed if isinstance(pod, PodObject) and not pod.has_finished]

    async def owners(self, pods: Iterable[Object]) -> Owners:
        """All that stands above these pods, as far up as the kinds are known."""
        owners, seen = Owners(self.settings.team_labels), set()
        for pod in pods:
            while unseen := [
                owner
                for each in owners.references(pod)
                if (owner := Owner(each.kind, each.name, each.api_version, each.uid)) not in seen
            ]:
                seen.add(unseen[0])
                if found := await self._above(unseen[0]):
                    owners.update(parse_object(found.document, table=self.kinds), deleted=False)
        return owners

    async def _above(self, owner: Owner) -> LiveObject | None:
        """A neighbour of a kind that the role lacks must not hold up every action in the namespace."""
        try:
            return await self.owner(owner)
        except ApiError as error:
            resource = self.resource_of(owner.kind)
            # Only the CronJob itself can say that suspending its Job is safe.
            if error.status == 403 and resource and resource.dispensable and resource != CRON_JOBS:
                return None
            raise

    async def releases(self, objects: Iterable[Object]) -> list[Object]:
        """The HelmReleases that have installed these."""
        found = [
            await LiveNamespace(self.api, self.settings, home).named(HELM_RELEASES, name)
            for home, name in set(filter(None, map(release_of, objects)))
        ]
        return [parse_object(each.document) for each in found if each]

    async def surroundings(self) -> list[Object]:
        """What else can speak for a pod: the Namespace itself, and its autoscalers."""
        scalers = [*await self.all(AUTOSCALERS), *await self.all(SCALED_OBJECTS)]
        itself = await self.api.get(f"/api/v1/namespaces/{quote(self.name, safe='')}")
        return [parse_object(itself), *(parse_object(each.document) for each in scalers)]

    async def _list(self, resource: Resource) -> list[LiveObject]:
        found: list[LiveObject] = []
        query: dict[str, object] = {"limit": _PAGE_ITEMS}
        while True:
            try:
                page = await self.api.get(self.path(resource), **query)
            except ApiError as error:
                if error.status != 404 or found:
                    raise
                return await self._list(_older(resource)) if resource.older else []
            head = {"kind": resource.kind, "apiVersion": resource.api}
            found += [
                LiveObject(self.path(resource, item["metadata"]["name"]), head | item)
                for item in page["items"] or ()
            ]
            if not (token := page["metadata"].get("continue")):
                return found
            query["continue"] = token


def _older(resource: Resource) -> Resource:
    return resource._replace(
        api=f"{resource.api.partition('/')[0]}/{resource.older[0]}", older=resource.older[1:]
    )


async def is_switched_on(namespace: LiveNamespace) -> bool:
    """By its labels of this moment, since the folds are a minute behind. Raises if they cannot be read."""
    reaper = namespace.settings.reaper
    if reaper.acts_in(namespace.name):
        return True
    if reaper.namespace_selector is None:
        return False
    itself = await namespace.api.get(f"/api/v1/namespaces/{quote(namespace.name, safe='')}")
    return reaper.selects(itself["metadata"].get("labels") or {})
