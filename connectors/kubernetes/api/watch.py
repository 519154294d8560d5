"""Lists objects once, or keeps up with a kind: list, watch, list again when history is lost, back off."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from common.errors import FallowError
from common.times import SECOND_MS
from connectors.clock import Backoff, now_ms
from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, Kubernetes
from connectors.kubernetes.objects import Object, Observation
from connectors.kubernetes.parsing import BUILT_IN_TABLE, Table, parse_object
from schemas.records.dead_letters import DeadLetter, Reject

log = logging.getLogger(__name__)

_PAGE_ITEMS = 500
# Short, because the server's ending it on time is the only proof that a quiet watch is alive.
_WATCH_SECONDS = 30
_LATE_SECONDS = 10
_CATCH_UP_MS = SECOND_MS  # for a resumed watch to deliver what it missed
_LOOK_AGAIN_SECONDS = 60  # for a CRD that is not installed
_QUIET_WATCHES = 3  # etcd keeps 5 minutes of history at the least
_GONE = 410

# Gets each observation, and the whole object if the server sent one.
Listener = Callable[[Observation, dict[str, Any] | None], None]


class Resource(NamedTuple):
    kind: str
    api: str  # group/version, or v1
    plural: str
    optional: bool = False
    older: tuple[str, ...] = ()  # versions to fall back on, for an optional kind
    field_selector: str | None = None
    dispensable: bool = False  # without the right to read it, Fallow goes on and knows less

    @property
    def api_path(self) -> str:
        return f"/apis/{self.api}" if "/" in self.api else f"/api/{self.api}"


class _Event(msgspec.Struct):
    type: str
    object: dict[str, Any]


class Watch:
    def __init__(
        self,
        api: Kubernetes,
        resource: Resource,
        listener: Listener,
        reject: Reject,
        table: Table = BUILT_IN_TABLE,
    ) -> None:
        self.resource = resource
        self.listed = asyncio.Event()
        self.lists = 0  # what came and went between two of them was never seen
        self.silent_from_ms = 0  # of a connection that passed for quiet. Whoever declares that clears it.
        self._api = api
        self._listener = listener
        self._reject = reject
        self._table = table
        self._is_denied = False
        group = resource.api.partition("/")[0]
        self._versions = [resource, *(resource._replace(api=f"{group}/{older}") for older in resource.older)]
        self._objects: dict[str, Object] = {}  # by UID, to find what a new list lacks
        self._version: str | None = None
        self._healthy_from_ms: int | None = None
        self._heard_ms = 0
        self._quiet_watches = 0  # in a row, that ended on the version that they began with

    @property
    def _path(self) -> str:
        return f"{self.resource.api_path}/{self.resource.plural}"

    def is_healthy(self) -> bool:
        return self._healthy_from_ms is not None and self._healthy_from_ms <= now_ms()

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            began_ms = now_ms()
            try:
                resuming = self._version is not None
                if not resuming and not await self._list():
                    # All missing kinds wake together, and so share their question.
                    await asyncio.sleep(_LOOK_AGAIN_SECONDS - time.monotonic() % _LOOK_AGAIN_SECONDS)
                    continue
                await self._watch_and_keep_up(self._heard_ms if resuming else None)
            except REQUEST_ERRORS as error:
                if self.resource.dispensable and isinstance(error, ApiError) and error.status == 403:
                    self._do_without()
                    await asyncio.sleep(_LOOK_AGAIN_SECONDS)
                    continue
                self._on_error(error)
            # Also after a clean end, if it came at once: some proxies close every stream.
            if not _has_lasted(began_ms):
                self._healthy_from_ms = None
                await backoff.wait()
            else:
                backoff.reset()

    def _do_without(self) -> None:
        """What was last seen stands, so that a lost right ends nobody's exemption."""
        if not self._is_denied:
            log.warning(
                "%s does not let Fallow list and watch %s in %s, so it goes on without what they say. "
                "docs/sources.md has the role it needs.",
                self._api.host,
                self.resource.plural,
                self.resource.api,
            )
        self._is_denied, self._version, self._healthy_from_ms = True, None, 0
        self.listed.set()

    def _on_error(self, error: Exception) -> None:
        status = error.status if isinstance(error, ApiError) else None
        if status in (401, 403) and not self.listed.is_set():
            raise FallowError(
                f"{self._api.host} does not let Fallow list and watch {self.resource.plural} "
                f"in {self.resource.api}. docs/sources.md has the role it needs. ({error})"
            ) from error
        if isinstance(error, TimeoutError) and self.is_healthy():
            self.silent_from_ms = self.silent_from_ms or self._heard_ms
        self._healthy_from_ms = None
        # 504 is how the server refuses a version from its future, as after a restore from backup.
        if status in (_GONE, 404, 504):
            self._version = None
        level = logging.INFO if status == _GONE else logging.WARNING
        log.log(
            level, "watch of %s at %s: %s", self.resource.plural, self._api.host, str(error) or "timed out"
        )

    async def _list(self) -> bool:
        """Replaces what is known. False if the cluster does not have this kind."""
        installed = await self._is_installed()
        found: set[str] = set()
        token, version = None, None
        if installed and not self._is_denied:
            self._healthy_from_ms = None
        while installed and (token or version is None):
            page = await self._api.get(
                self._path,
                limit=_PAGE_ITEMS,
                fieldSelector=self.resource.field_selector,
                **{"continue": token},
            )
            for item in page.get("items") or ():
                self._see(item)
                found.add(item["metadata"]["uid"])
            token, version = page["metadata"].get("continue"), page["metadata"]["resourceVersion"]
        for uid in [uid for uid in self._objects if uid not in found]:
            self._listener(Observation(self._objects.pop(uid), now_ms(), True, self._heard_ms), None)
        self._version, self._heard_ms = version, now_ms()
        self.lists += 1
        if not installed:
            self._healthy_from_ms = 0
            self.listed.set()
        return installed

    async def _is_installed(self) -> bool:
        if not self.resource.optional:
            return True
        # Asked of discovery, which everyone may read. The list itself would say 403 and not 404.
        versions = self._versions
        if not self._objects:  # or a starting server's short list of groups would end them all
            offered = await self._api.group_versions()
            versions = [each for each in versions if each.api in offered or "/" not in each.api]
        for version in versions:
            try:
                served = await self._api.get(version.api_path)
            except ApiError as error:
                if error.status != 404:
                    raise
            else:
                if any(resource["name"] == version.plural for resource in served["resources"]):
                    self.resource = version
                    return True
        return False

    async def _watch_and_keep_up(self, left_off_ms: int | None) -> None:
        """Events have no watch cache, and so no bookmarks: etcd would compact a quiet watch's version away.

        Their watch comes straight from etcd. One that lasts and brings nothing thus shows that nothing had
        happened by the time that it began. The same would not be true of a cache that lags.
        """
        version, present = self._version, None
        if self.resource.kind == "Event" and self._quiet_watches >= _QUIET_WATCHES:
            present = (await self._api.get(self._path, limit=1))["metadata"]["resourceVersion"]
        began_ms = now_ms()
        await self._watch(left_off_ms)
        if self._version != version:
            self._quiet_watches = 0
        elif present and _has_lasted(began_ms):
            self._version, self._quiet_watches = present, 0
        else:
            self._quiet_watches += 1

    async def _watch(self, left_off_ms: int | None) -> None:
        async with self._api.stream(
            self._path,
            silence_seconds=_WATCH_SECONDS + _LATE_SECONDS,
            watch="true",
            fieldSelector=self.resource.field_selector,
            resourceVersion=self._version,
            allowWatchBookmarks="true",
            timeoutSeconds=_WATCH_SECONDS,
        ) as lines:
            if self._healthy_from_ms is None:
                self._healthy_from_ms = now_ms() + _CATCH_UP_MS
            self._is_denied = False
            self.listed.set()
            async for line in lines:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":  # inside an answer that began with 200
                    raise ApiError(event.object.get("code", 500), event.object.get("message", ""))
                if event.type == "DELETED":
                    # While catching up, it may have happened at any time since the watch broke.
                    self._see(event.object, True, None if self.is_healthy() else left_off_ms)
                elif event.type != "BOOKMARK":
                    self._see(event.object)
                self._version, self._heard_ms = event.object["metadata"]["resourceVersion"], now_ms()
        self._heard_ms = now_ms()

    def _see(
        self, document: dict[str, Any], deleted: bool = False, missed_since_ms: int | None = None
    ) -> None:
        whole = {"apiVersion": self.resource.api, "kind": self.resource.kind} | document
        try:
            obj = parse_object(whole, table=self._table, gpu_resources=self._api.gpu_resources)
        except ValueError as error:
            metadata = document.get("metadata", {})
            name = f"{metadata.get('namespace', '')}/{metadata.get('name')}".lstrip("/")
            self._reject(DeadLetter.of(self._path, None, f"{self.resource.kind} {name}: {error}"))
            # Its last readable version must still end when it does.
            if not deleted or metadata.get("uid") not in self._objects:
                return
            obj = self._objects[metadata["uid"]]
        if deleted:
            self._objects.pop(obj.metadata.uid, None)
        else:
            self._objects[obj.metadata.uid] = obj
        self._listener(Observation(obj, now_ms(), deleted, missed_since_ms), whole)


def _has_lasted(began_ms: int) -> bool:
    return now_ms() - began_ms >= _WATCH_SECONDS * SECOND_MS / 2


class _Listing(Watch):
    async def read(self) -> None:
        await self._list()

    async def is_installed(self) -> bool:
        return await self._is_installed()


async def list_once(
    api: Kubernetes, resources: list[Resource], reject: Reject, table: Table = BUILT_IN_TABLE
) -> list[Observation]:
    """Pods come last. An optional kind that is not installed gives nothing."""
    observations: list[Observation] = []
    listings = [
        _Listing(api, each, lambda seen, _: observations.append(seen), reject, table) for each in resources
    ]
    # No request is left running when another has failed.
    for error in await asyncio.gather(*(each.read() for each in listings), return_exceptions=True):
        if error:
            raise error
    return sorted(observations, key=lambda observation: observation.is_pod)


async def is_installed(api: Kubernetes, resource: Resource) -> bool:
    """In any version that Fallow knows."""
    return await _Listing(
        api, resource._replace(optional=True), lambda *_: None, lambda _: None
    ).is_installed()
