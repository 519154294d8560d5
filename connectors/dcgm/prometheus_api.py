"""Asks one query of Prometheus, Thanos or Mimir, with the config's credentials."""

import asyncio
import json
import logging
import ssl
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from yarl import URL

from common.errors import FallowError
from common.times import format_time
from connectors.dcgm.answers import Answer, Envelope
from connectors.dcgm.fields import FAULTS, fields_by_name
from connectors.dcgm.limits import MIB, ScrapeError
from connectors.dcgm.unread import PATTERN, kind_of
from connectors.proxy import proxy_for
from connectors.tls import verify_like_kubectl
from schemas.records.samples import Signal
from schemas.settings.config import DcgmSettings, PrometheusSettings

log = logging.getLogger(__name__)

E = TypeVar("E", bound=Envelope)

_CONNECT_SECONDS = 15
_UNREAD_SECONDS = 5
_QUOTED = 300  # characters of what the server says


class RefusedError(ScrapeError):
    def __init__(self, status: int, body: bytes, proxy: str | None = None) -> None:
        way = f" through the proxy {proxy}" if proxy else ""
        super().__init__("status", f"HTTP {status}{way}: {body[:_QUOTED].decode(errors='replace').strip()}")
        self.status = status


class _Counted(msgspec.Struct):
    metric: dict[str, str]


class _CountedList(msgspec.Struct):
    result: list[_Counted]


class _Groups(Envelope, kw_only=True):
    data: _CountedList


class Bounds(NamedTuple):
    """Of one query. The defaults are for a command that somebody is watching."""

    seconds: float = 120
    answer_bytes: int = 1024 * MIB  # after decompression
    series: int = 4_000_000


class PrometheusApi:
    def __init__(
        self,
        dcgm: DcgmSettings,
        settings: PrometheusSettings,
        tap: Callable[[bytes], None] | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        self._settings = settings
        self._bounds = bounds or Bounds()
        self.answer_bytes = 0  # of the last one
        self._tap = tap
        self._url = URL(settings.url.rstrip("/") + "/api/v1/query")
        self._warnings: list[str] = []
        self.source = str(self._url.with_user(None))
        self._proxy = proxy_for(self._url)
        self.proxy = str(self._proxy.origin()) if self._proxy else None  # without its password
        self.fields = fields_by_name(dcgm.gpu_util_full_scale)
        known = [*self.fields, *FAULTS]
        if unknown := [name for name in settings.metrics if name not in known]:
            raise FallowError(f"dcgm.prometheus.metrics: Fallow does not read {', '.join(unknown)}")
        self.dcgm_selectors = self.selectors(settings.metrics or known)

    def session(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(total=self._bounds.seconds, sock_connect=_CONNECT_SECONDS)
        return aiohttp.ClientSession(timeout=timeout, connector=self._connector())

    async def ask(self, session: aiohttp.ClientSession, query: str, time_ms: int) -> Answer:
        return await self.ask_as(Answer, session, query, time_ms)

    async def ask_as(
        self, kind: type[E], session: aiohttp.ClientSession, query: str, time_ms: int, **options: str
    ) -> E:
        answer, body = await self._ask_once(kind, session, query, time_ms, **options)
        if answer.warnings and not options:
            # Thanos warns where it leaves a store out, and fails instead if given this. It is not sent
            # at first, because Google's service refuses a parameter that it does not know.
            try:
                return await self.ask_as(kind, session, query, time_ms, partial_response="false")
            except RefusedError as error:
                if error.status != 400:
                    raise
        if answer.warnings and answer.warnings != self._warnings:
            log.warning("%s may have left samples out: %.1000s", self.source, "; ".join(answer.warnings))
            self._warnings = answer.warnings
        if self._tap:
            self._tap(bytes(body))
        return answer

    async def groups(self, session: aiohttp.ClientSession, query: str, label: str, time_ms: int) -> list[str]:
        """That label's value in each series. The answer is not tapped: a recording holds only samples."""
        answer, _ = await self._ask_once(_Groups, session, query, time_ms)
        return [each.metric.get(label, "") for each in answer.data.result]

    async def unread(self, session: aiohttp.ClientSession, time_ms: int) -> list[str]:
        """The metrics that seem to be an accelerator's and are not read, as far as the store will say."""
        if self._settings.metrics:
            return []  # a name cannot be a pattern there
        query = f"count by (__name__) ({self._selector(f'=~{json.dumps(PATTERN)}')})"
        try:
            async with asyncio.timeout(_UNREAD_SECONDS):
                return list(filter(kind_of, await self.groups(session, query, "__name__", time_ms)))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            log.info("%s does not say which other accelerators it has: %s", self.source, type(error).__name__)
            return []

    async def _ask_once(
        self, kind: type[E], session: aiohttp.ClientSession, query: str, time_ms: int, **options: str
    ) -> tuple[E, bytearray]:
        form = {"query": query, "time": format_time(time_ms), **options}
        async with await self._post(session, form) as reply:
            if reply.status != 200:
                raise RefusedError(reply.status, await reply.content.read(_QUOTED), self.proxy)
            body = await self._read(reply)
        try:
            return msgspec.json.decode(body, type=kind), body
        except RecursionError:
            raise ScrapeError("malformed", "the answer is nested too deeply") from None

    async def _post(self, session: aiohttp.ClientSession, form: dict[str, str]) -> aiohttp.ClientResponse:
        try:
            # A redirect would take the headers, which may be secret, wherever it points.
            return await session.post(
                self._url, data=form, headers=self._headers(), allow_redirects=False, proxy=self._proxy
            )
        except aiohttp.ClientHttpProxyError as error:  # whose words may hold the proxy's password
            raise ScrapeError("connection", f"the proxy {self.proxy} answered HTTP {error.status}") from None
        except aiohttp.ClientProxyConnectionError as error:
            raise ScrapeError("connection", f"cannot reach the proxy {self.proxy}") from error

    async def _read(self, reply: aiohttp.ClientResponse) -> bytearray:
        body = bytearray()
        async for chunk in reply.content.iter_any():
            body += chunk
            if len(body) > self._bounds.answer_bytes:
                raise ScrapeError(
                    "size", f"the answer is larger than {self._bounds.answer_bytes / MIB:g} MiB"
                )
        if body.count(b'"metric"') > self._bounds.series:
            raise ScrapeError("series", f"the answer has more than {self._bounds.series:,} series")
        self.answer_bytes = len(body)
        return body

    def names_of(self, signals: Collection[Signal]) -> list[str]:
        return self.listed(name for name, field in self.fields.items() if field.signal in signals)

    def listed(self, names: Iterable[str]) -> list[str]:
        """Those that the config lets it ask for."""
        return [name for name in names if not self._settings.metrics or name in self._settings.metrics]

    def selector(self, name: str) -> str:
        return self._selector(f'="{name}"')

    def selectors(self, names: list[str]) -> list[str]:
        """One for all, unless the config lists the metrics, as it must where a name cannot be a pattern."""
        if self._settings.metrics:
            return list(map(self.selector, names))
        return [self._selector(f'=~"{"|".join(names)}"')]

    @staticmethod
    def without(selector: str, instances: Collection[str]) -> str:
        matchers = "".join(f",instance!={json.dumps(each, ensure_ascii=False)}" for each in sorted(instances))
        return f"{selector.removesuffix('}')}{matchers}}}"

    def _selector(self, of_name: str) -> str:
        # A JSON string is also a PromQL string, so a value cannot break out of its quotes.
        matchers = "".join(
            f",{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self._settings.match.items()
        )
        return f"{{__name__{of_name}{matchers}}}"

    def _headers(self) -> dict[str, str]:
        if self._settings.token_file is None:
            return self._settings.headers
        # Read each time, because such tokens are rotated.
        token = Path(self._settings.token_file).read_text(encoding="utf-8-sig").strip()
        return self._settings.headers | {"Authorization": f"Bearer {token}"}

    def _connector(self) -> aiohttp.TCPConnector:
        try:
            self._headers()
            tls = ssl.create_default_context(cafile=self._settings.ca_file)
            return aiohttp.TCPConnector(ssl=verify_like_kubectl(tls))
        except OSError as error:
            raise FallowError(f"cannot read dcgm.prometheus.token_file or ca_file: {error}") from error
