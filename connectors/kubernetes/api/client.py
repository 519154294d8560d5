"""Requests to the API server, as plain JSON and lines.

kubernetes-asyncio supplies credentials and connections. Its own watch and log streams are not
used: they have no timeout, ignore the HTTP status, never list again after a 410, and do not back off.
"""

import asyncio
import math
import os
import sys
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.request import getproxies

import aiohttp
import msgspec
import yaml
from aiohttp.http_exceptions import HttpProcessingError

from common import liveness
from common.errors import FallowError
from common.times import to_ms
from connectors.kubernetes.api.library import load_client
from connectors.tls import verify_like_kubectl
from schemas.settings.config import KubernetesSettings

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient

_CONNECT_SECONDS = 10
_READ_SECONDS = 40  # the API server gives up on a write after 34
_PAGE_SECONDS = 70  # and on a list after 60
_WHOLE_SECONDS = 90  # for an answer that trickles
_VERSION_SECONDS = 10
_PLUGIN_SECONDS = 30
_PERSON_SECONDS = 300  # to sign in, where a plugin may ask
_MERGE_PATCH = "application/merge-patch+json"


class ApiError(Exception):
    """The API server refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


# What a request can raise that trying again may cure.
REQUEST_ERRORS = ApiError, aiohttp.ClientError, HttpProcessingError, OSError, msgspec.DecodeError


class _PluginTimeout(TimeoutError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the kubeconfig's credential plugin did not answer in {seconds:g} s.")


class Kubernetes:
    def __init__(self, api: "ApiClient", gpu_resources: Sequence[str] = ()) -> None:
        self.gpu_resources = gpu_resources  # of the config, for whatever parses this cluster's objects
        self._api = api
        self.host = str(api.configuration.host)
        self._listing_groups = asyncio.Lock()
        self._groups: tuple[float, set[str]] = -math.inf, set()  # with when they were asked for

    async def get(self, path: str, **query: object) -> Any:
        return await self._exchange("GET", path, query)

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        return await self._exchange("POST", path, {}, body)

    async def patch(self, path: str, merge_patch: dict[str, Any]) -> Any:
        return await self._exchange("PATCH", path, {"fieldManager": "fallow"}, merge_patch)

    async def group_versions(self) -> set[str]:
        """All that are served now, such as batch/v1. Tasks that ask together share a request or two."""
        wanted_at = time.monotonic()
        async with self._listing_groups:
            if self._groups[0] < wanted_at:
                asked_at, groups = time.monotonic(), (await self.get("/apis"))["groups"]
                self._groups = asked_at, {it["groupVersion"] for group in groups for it in group["versions"]}
        return self._groups[1]

    async def time_ms(self) -> int | None:
        """The server's clock, cut to the second. None if a proxy hides it."""
        async with (
            self._within(_WHOLE_SECONDS),
            await self._request("GET", "/version", {}, _VERSION_SECONDS) as response,
        ):
            try:
                return to_ms(parsedate_to_datetime(response.headers.get("Date", "")))
            except ValueError:
                return None

    @asynccontextmanager
    async def stream(
        self, path: str, *, silence_seconds: float, **query: object
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The lines of a watch or a log. Entering succeeds only once the server has accepted it."""
        async with await self._request("GET", path, query, silence_seconds) as response:
            yield aiter(response.content)

    async def _exchange(self, method: str, path: str, query: dict[str, object], body: Any = None) -> Any:
        silence_seconds = _PAGE_SECONDS if "limit" in query else _READ_SECONDS
        async with (
            self._within(_WHOLE_SECONDS),
            await self._request(method, path, query, silence_seconds, body) as response,
        ):
            return msgspec.json.decode(await response.read())

    @asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except _PluginTimeout:
            raise
        except TimeoutError:
            raise TimeoutError(f"no answer from the API server at {self.host}") from None
        finally:
            liveness.beat()

    async def _request(
        self, method: str, path: str, query: dict[str, object], silence_seconds: float, body: Any = None
    ) -> aiohttp.ClientResponse:
        from kubernetes_asyncio.config import ConfigException

        api: Any = self._api
        try:
            response: aiohttp.ClientResponse = await api.call_api(
                path,
                method,
                header_params={"Content-Type": _MERGE_PATCH} if method == "PATCH" else None,
                body=body,
                query_params=[(key, value) for key, value in query.items() if value is not None],
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=(_CONNECT_SECONDS, silence_seconds),
            )
        except ConfigException as error:  # a token could not be renewed
            raise ConnectionError(error) from error
        if response.status not in (200, 201):
            async with response:
                raise ApiError(response.status, _explanation(await response.read()))
        return response


class _Status(msgspec.Struct):
    message: str


def _explanation(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Status).message
    except msgspec.DecodeError:  # a proxy's page, not the API server's answer
        return body[:200].decode(errors="replace").strip()


def _one_at_a_time(renew: Callable[[Any], Awaitable[None]]) -> Callable[[Any], Awaitable[None]]:
    """So that the watches share one run of a plugin, and one that hangs fails like any other request."""
    lock = asyncio.Lock()

    async def guarded(configuration: Any) -> None:
        async with _plugin_within(_PLUGIN_SECONDS), lock:
            await renew(configuration)

    return guarded


@asynccontextmanager
async def _plugin_within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            try:
                yield
            except asyncio.CancelledError as error:
                _kill_plugin(error)
                raise
    except TimeoutError:
        raise _PluginTimeout(seconds) from None


def _kill_plugin(cancellation: BaseException) -> None:
    """The library leaves it running, and keeps its process only in a local variable."""
    for frame, _ in traceback.walk_tb(cancellation.__traceback__):
        if isinstance(plugin := frame.f_locals.get("proc"), asyncio.subprocess.Process):
            with suppress(ProcessLookupError):
                plugin.kill()


@asynccontextmanager
async def connect(settings: KubernetesSettings) -> AsyncIterator[Kubernetes]:
    """Uses the kubeconfig in the settings or in $KUBECONFIG, else the pod's account, else ~/.kube/config."""
    load_client()
    from kubernetes_asyncio import client, config

    configuration = client.Configuration()
    kubeconfig = settings.kubeconfig or os.environ.get("KUBECONFIG")
    try:
        if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            kubeconfig = kubeconfig or str(Path.home() / ".kube" / "config")
            async with _plugin_within(_PERSON_SECONDS if sys.stdout.isatty() else _PLUGIN_SECONDS):
                loader = await config.load_kube_config(kubeconfig, settings.context, configuration, False)
            # Exec plugins, as on EKS, give tokens that expire. The loader runs one again only then.
            configuration.refresh_api_key_hook = _one_at_a_time(loader.load_and_set)
    except (config.ConfigException, OSError, yaml.YAMLError, ValueError, TypeError) as error:
        # The loader does not check the shape of a file, and trips over an empty one.
        reason = "it is not a kubeconfig." if isinstance(error, TypeError) else error
        raise FallowError(
            f"cannot load Kubernetes credentials from {kubeconfig or 'the service account'}: {reason} "
            "Set kubernetes.kubeconfig in the config, or KUBECONFIG."
        ) from error
    # Else aiohttp looks for a proxy and a .netrc in two threads, at each request.
    configuration.trust_env = bool(getproxies().keys() - {"no"})
    async with client.ApiClient(configuration) as api:
        # The library makes its own TLS context, and has no option for an intermediate CA.
        verify_like_kubectl(cast(Any, api).rest_client.pool_manager.connector._ssl)
        yield Kubernetes(api, settings.gpu_resources)
