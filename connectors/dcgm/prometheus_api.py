"""Asks one query of Prometheus, Thanos or Mimir, with the config's credentials."""

import json
import logging
import ssl
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from connectors.dcgm.answers import Answer, Envelope
from connectors.dcgm.fields import fields_by_name
from schemas.errors import FallowError
from schemas.samples import Signal
from schemas.settings import DcgmSettings, PrometheusSettings
from schemas.times import format_time

log = logging.getLogger(__name__)

E = TypeVar("E", bound=Envelope)

_TIMEOUT_SECONDS = 120
_CONNECT_SECONDS = 15


class RefusedError(ValueError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {body[:300].decode(errors='replace').strip()}")
        self.status = status


class PrometheusApi:
    def __init__(
        self, dcgm: DcgmSettings, settings: PrometheusSettings, tap: Callable[[bytes], None] | None = None
    ) -> None:
        self._settings = settings
        self._tap = tap
        self._url = URL(settings.url.rstrip("/") + "/api/v1/query")
        self._warnings: list[str] = []
        self.source = str(self._url.with_user(None))
        self.fields = fields_by_name(dcgm.gpu_util_full_scale)
        if unknown := [name for name in settings.metrics if name not in self.fields]:
            raise FallowError(f"dcgm.prometheus.metrics: Fallow does not read {', '.join(unknown)}")
        self.dcgm_selectors = self.selectors(settings.metrics or list(self.fields))

    def session(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS, sock_connect=_CONNECT_SECONDS)
        return aiohttp.ClientSession(timeout=timeout, connector=self._connector())

    async def ask(self, session: aiohttp.ClientSession, query: str, time_ms: int) -> Answer:
        return await self.ask_as(Answer, session, query, time_ms)

    async def ask_as(
        self, kind: type[E], session: aiohttp.ClientSession, query: str, time_ms: int, **options: str
    ) -> E:
        form = {"query": query, "time": format_time(time_ms), **options}
        # A redirect would take the headers, which may be secret, wherever it points.
        async with session.post(
            self._url, data=form, headers=self._headers(), allow_redirects=False
        ) as reply:
            body = await reply.read()
            if reply.status != 200:
                raise RefusedError(reply.status, body)
        answer = msgspec.json.decode(body, type=kind)
        if answer.warnings and not options:
            # Thanos warns where it leaves a store out, and fails instead if given this. It is not sent
            # at first, because Google's service refuses a parameter that it does not know.
            try:
                return await self.ask_as(kind, session, query, time_ms, partial_response="false")
            except RefusedError as error:
                if error.status != 400:
                    raise
        if answer.warnings and answer.warnings != self._warnings:
            log.warning("%s may have left samples out: %s", self.source, "; ".join(answer.warnings))
            self._warnings = answer.warnings
        if self._tap:
            self._tap(body)
        return answer

    def names_of(self, signals: Collection[Signal]) -> list[str]:
        return [name for name in self._settings.metrics or self.fields if self.fields[name].signal in signals]

    def selector(self, name: str) -> str:
        return self._selector(f'="{name}"')

    def selectors(self, names: list[str]) -> list[str]:
        """One for all, unless the config lists the metrics, as it must where a name cannot be a pattern."""
        if self._settings.metrics:
            return list(map(self.selector, names))
        return [self._selector(f'=~"{"|".join(names)}"')]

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
            return aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._settings.ca_file))
        except OSError as error:
            raise FallowError(f"cannot read dcgm.prometheus.token_file or ca_file: {error}") from error
