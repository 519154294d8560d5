"""Adds what kube-state-metrics left out, from the objects that the cluster still has.

Only what seldom changes is taken, and where the history says otherwise, the history counts.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from yarl import URL

from common.errors import FallowError
from connectors.history.objects import Document, event_of
from connectors.kubernetes.objects import Metadata, Object
from connectors.kubernetes.owners.objects import AUTOSCALERS, FIELDS_KEY
from schemas.settings.config import Settings

ANSWER_SECONDS = 10  # for the credentials and the nodes, which say if it is the right cluster
_LIST_SECONDS = 60
_OF_THE_CARDS = "nvidia.com/"  # labels that change when the cards are split or shared anew
_PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
# GKE's instance groups and AKS's scale sets make their nodes from one template.
_GROUP = re.compile(
    r"(gce://.*/gke-.*-[0-9a-f]{8})-[a-z0-9]{4}|(azure://.*/virtualMachineScaleSets/[^/]+)/.*"
)
_OF_ONE_NODE = re.compile(r"hostname|topology|zone|^nvidia\.com/")

_Key = tuple[str, str, str]  # kind, namespace and name


class _PriorityClass(msgspec.Struct):
    metadata: Metadata
    value: int = 0


class _PriorityClasses(msgspec.Struct):
    items: list[_PriorityClass]


class Present:
    """It is empty until it has been read, and stays so if that fails."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.priorities: dict[str, int] = {}  # by the name of a PriorityClass
        self._host = ""
        self._objects: dict[_Key, Document] = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    def label_keys(self) -> set[str]:
        return {key for each in self._objects.values() for key in each["metadata"]["labels"]}

    async def read(self, settings: Settings, nodes: list[Document], namespaces: set[str]) -> None:
        """`nodes` and `namespaces` are the history's. Whatever goes wrong becomes a note."""
        import kubernetes_asyncio  # noqa: F401  now, so that loading it does not pass for a slow answer

        from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, connect
        from connectors.kubernetes.api.watch import list_once
        from connectors.kubernetes.api.watcher import OWNERS, PLACES, for_policies

        table = settings.kinds()
        wanted = PLACES + OWNERS + for_policies(table)
        of_nodes, *others = (each for each in wanted if each.kind not in AUTOSCALERS)
        errors, unread, reason = (FallowError, *REQUEST_ERRORS), [each.plural for each in others], ""
        try:
            async with asyncio.timeout(ANSWER_SECONDS) as deadline, connect(settings.kubernetes) as api:
                self._host = str(URL(api.host).with_user(None))
                self._keep(each.object for each in await list_once(api, [of_nodes], lambda _: None))
                if not any(map(self._find, nodes)):
                    self._objects.clear()
                    raise FallowError("it has none of the history's nodes, so it may be another cluster")
                deadline.reschedule(asyncio.get_running_loop().time() + _LIST_SECONDS)
                for resource in others:
                    try:
                        found = [
                            each.object for each in await list_once(api, [resource], lambda _: None, table)
                        ]
                    except ApiError as error:  # a right that is missing costs only its own kind
                        reason = reason or str(error)
                    else:
                        self._keep(each for each in found if _bears_on(each, namespaces))
                        unread.remove(resource.plural)
                with suppress(ApiError):  # the audit names the classes that it needed
                    listed = msgspec.convert(await api.get(_PRIORITY_CLASSES), _PriorityClasses)
                    self.priorities = {each.metadata.name: each.value for each in listed.items}
        except errors as error:
            reason = str(error) or "it did not answer in time"
        if reason:
            what = f"Could not list {', '.join(unread)}" if self else "Nothing was taken"
            where = f" at {self._host}" if self._host else ""
            self.notes.append(f"{what} from the Kubernetes API{where}: {reason.rstrip('.')}.")

    def complete(self, events: Iterable[Document]) -> Iterator[Document]:
        """The history's watch events, filled in, and then one for each owner that it does not know."""
        seen: dict[str, dict[tuple[object, ...], bool]] = {"Node": {}, "Pod": {}}
        unknown = {key: each for key, each in self._objects.items() if key[0] not in seen}
        of_groups = self._group_labels()
        for event in events:
            past = event["object"]
            now, key = self._find(past), _key_of(past)
            if key[0] == "Node" and not now and (labels := of_groups.get(_group_of(past))):
                metadata = past["metadata"] | {"labels": labels | past["metadata"]["labels"]}
                event = event | {"object": past | {"metadata": metadata}}
            unknown.pop(key, None)
            seen.get(past["kind"], {})[*key, past["metadata"]["creationTimestamp"]] = now is not None
            yield event | {"object": _completed(past, now)} if now else event
        for (kind, *_), each in unknown.items():
            yield event_of("ADDED", 1, {"kind": kind, "metadata": each["metadata"], **_settings_of(each)})
        if self:
            nodes, pods = (f"{sum(each.values()):,} of {len(each):,}" for each in seen.values())
            self.notes.append(
                f"{self._host} still has {nodes} nodes and {pods} pods. Their labels, annotations and owners "
                "were filled in as they are now."
            )

    def _group_labels(self) -> dict[str, dict[str, str]]:
        """What all the nodes of each group have in common, and so those that have left it had too."""
        groups: dict[str, dict[str, str]] = {}
        for (kind, *_), node in self._objects.items():
            if kind == "Node" and (group := _group_of(node)):
                labels = node["metadata"]["labels"]
                shared = labels.items() & groups.get(group, labels).items()
                groups[group] = {key: text for key, text in sorted(shared) if not _OF_ONE_NODE.search(key)}
        return groups

    def _keep(self, objects: Iterable[Object]) -> None:
        self._objects |= {_key_of(each): each for each in map(msgspec.to_builtins, objects)}

    def _find(self, past: Document) -> Document | None:
        """The names of nodes and pods are used again."""
        now = self._objects.get(_key_of(past))
        if now is None or past["kind"] not in ("Node", "Pod"):
            return now
        if uid := past["metadata"]["uid"]:
            return now if uid == now["metadata"]["uid"] else None
        provider_id = past["spec"].get("providerID")
        is_same = past["metadata"]["creationTimestamp"] == now["metadata"]["creationTimestamp"]
        return now if is_same or (provider_id and provider_id == now["spec"]["providerID"]) else None


def _key_of(document: Document) -> _Key:
    return document["kind"], document["metadata"]["namespace"], document["metadata"]["name"]


def _group_of(node: Document) -> str:
    found = _GROUP.fullmatch(node["spec"].get("providerID") or "")
    return (found[1] or found[2]) if found else ""


def _bears_on(obj: Object, namespaces: set[str]) -> bool:
    """A HelmRelease may install into any namespace."""
    return obj.kind == "HelmRelease" or (obj.metadata.namespace or obj.metadata.name) in namespaces


def _settings_of(owner: Document) -> Document:
    """What its spec holds against a stop. Its status says nothing of the past."""
    fields = owner.get(FIELDS_KEY, {})
    return {FIELDS_KEY: {path: text for path, text in fields.items() if path.startswith("spec.")}}


def _completed(past: Document, now: Document) -> Document:
    then, labels = past["metadata"], now["metadata"]["labels"]
    if past["kind"] == "Node" and _gpus(past) != _gpus(now):
        labels = {key: text for key, text in labels.items() if not key.startswith(_OF_THE_CARDS)}
    metadata = then | {
        "uid": now["metadata"]["uid"],
        "labels": labels | then["labels"],
        "annotations": now["metadata"]["annotations"] | then["annotations"],
        "ownerReferences": now["metadata"]["ownerReferences"] or then["ownerReferences"],
    }
    if past["kind"] != "Pod":
        return past | {"metadata": metadata, **_settings_of(now)}
    return past | {"metadata": metadata, "spec": now["spec"] | {"nodeName": past["spec"]["nodeName"]}}


def _gpus(node: Document) -> dict[str, Any]:
    capacity = node["status"]["capacity"].items()
    return {
        name: str(amount)
        for name, amount in capacity
        if name.startswith(_OF_THE_CARDS) and str(amount) != "0"
    }
