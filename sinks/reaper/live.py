"""One look at a namespace of the live cluster."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from connectors.kubernetes.client import REQUEST_ERRORS, ApiError, Kubernetes
from connectors.kubernetes.kinds import parse_object
from connectors.kubernetes.objects import Object, PodObject
from connectors.kubernetes.owners import Owners
from connectors.kubernetes.watch import Resource
from schemas.custody import Owner
from schemas.settings import Settings
from sinks.reaper.refusal import SHAPE_ERRORS

PODS = Resource("Pod", "v1", "pods")
EVENTS = Resource("Event", "v1", "events")
BUDGETS = Resource("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
SCALED_OBJECTS = Resource("ScaledObject", "keda.sh/v1alpha1", "scaledobjects")
WORKLOADS = Resource("Workload", "kueue.x-k8s.io/v1beta2", "workloads", older=("v1beta1",))
POD_METRICS = Resource("PodMetrics", "metrics.k8s.io/v1beta1", "pods")
AUTOSCALERS = Resource("HorizontalPodAutoscaler", "autoscaling/v2", "horizontalpodautoscalers")
CRON_JOBS = Resource("CronJob", "batch/v1", "cronjobs")
_PAGE_ITEMS = 500

CLUSTER_ERRORS = (*REQUEST_ERRORS, *SHAPE_ERRORS)


@dataclass
class Found:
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


class Namespace:
    """Each kind is listed once, so make a new one for each decision."""

    def __init__(self, api: Kubernetes, settings: Settings, name: str) -> None:
        self.api = api
        self.settings = settings
        self.name = name
        self.kinds = settings.kinds()
        self._lists: dict[Resource, list[Found]] = {}

    def path(self, resource: Resource, *rest: str) -> str:
        parts = ("namespaces", self.name, resource.plural, *rest)
        return "/".join([resource.api_path, *(quote(part, safe="") for part in parts)])

    def resource_of(self, kind: str, api_version: str = "") -> Resource | None:
        """None if it is not in the table. Volcano's Job, for one, is not the Job that is."""
        known = self.kinds.get(kind)
        others = {"Pod": PODS, "CronJob": CRON_JOBS}
        resource = Resource(kind, known.api_version, known.plural) if known else others.get(kind)
        if resource and api_version and api_version.rpartition("/")[0] != resource.api.rpartition("/")[0]:
            return None
        return resource

    async def get(self, resource: Resource, name: str) -> Found | None:
        path = self.path(resource, name)
        try:
            return Found(path, await self.api.get(path))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def all(self, resource: Resource) -> list[Found]:
        """None of a kind that is not installed."""
        if resource not in self._lists:
            self._lists[resource] = await self._list(resource)
        return self._lists[resource]

    async def named(self, resource: Resource, name: str) -> Found | None:
        return next((each for each in await self.all(resource) if each.name == name), None)

    async def owner(self, owner: Owner) -> Found | None:
        """None also if another object has taken its name."""
        resource = self.resource_of(owner.kind, owner.api_version)
        found = await self.named(resource, owner.name) if resource else None
        return found if found and owner.uid in ("", found.uid) else None

    async def pods(self) -> list[PodObject]:
        parsed = (parse_object(each.document) for each in await self.all(PODS))
        return [pod for pod in parsed if isinstance(pod, PodObject) and not pod.has_finished]

    async def owners(self, pods: Iterable[Object]) -> Owners:
        """All that stands above these pods, as far up as the kinds are known."""
        owners, seen = Owners(self.settings.team_labels), set()
        below: list[Object] = list(pods)
        while below:
            reference = below.pop().controller
            if reference is None or (key := (reference.kind, reference.name)) in seen:
                continue
            seen.add(key)
            if found := await self.owner(Owner(*key, reference.api_version, reference.uid)):
                below.append(parse_object(found.document))
                owners.update(below[-1], deleted=False)
        return owners

    async def surroundings(self) -> list[Object]:
        """What else can speak for a pod: the Namespace itself, and its autoscalers."""
        scalers = [*await self.all(AUTOSCALERS), *await self.all(SCALED_OBJECTS)]
        itself = await self.api.get(f"/api/v1/namespaces/{quote(self.name, safe='')}")
        return [parse_object(itself), *(parse_object(each.document) for each in scalers)]

    async def _list(self, resource: Resource) -> list[Found]:
        found: list[Found] = []
        query: dict[str, object] = {"limit": _PAGE_ITEMS}
        while True:
            try:
                page = await self.api.get(self.path(resource), **query)
            except ApiError as error:
                if error.status != 404 or found:
                    raise
                if not resource.older:
                    return []
                api = f"{resource.api.partition('/')[0]}/{resource.older[0]}"
                return await self._list(resource._replace(api=api, older=resource.older[1:]))
            head = {"kind": resource.kind, "apiVersion": resource.api}
            found += [
                Found(self.path(resource, item["metadata"]["name"]), head | item)
                for item in page["items"] or ()
            ]
            if not (token := page["metadata"].get("continue")):
                return found
            query["continue"] = token
