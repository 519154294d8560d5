"""Asks Prometheus about a long period, a page at a time."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple, TypeVar

import aiohttp
import msgspec
from yarl import URL

from common.errors import FallowError
from common.tasks import together
from common.times import DAY_MS, MINUTE_MS, ceil_to, format_time
from connectors.clock import Backoff, now_ms
from connectors.dcgm.answers import Envelope
from connectors.history.patience import Patience
from connectors.history.remote_read import Read, RemoteReadApi, Witness, parse_stream
from connectors.recording.period import Period
from schemas.settings.config import DcgmSettings, PrometheusSettings

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Sized)

_ENOUGH_BYTES = 24 * 1024 * 1024  # about a million points, a fiftieth of what a query may load by default
_MOST_GROWTH = 4  # of a page, since each costs the server a look-up of every series
_QUERIES_AT_ONCE = 2  # of the 20 that Prometheus runs by default, so that its dashboards still load
_MOST_FAILURES = 10  # in a row; enough to halve the longest page down to a minute
_MOST_TIMEOUTS = 2  # in a row; each leaves a tenth of the page
_MOST_LATE_READS = 2  # in all; each wastes minutes before its page is queried
_SENDING_SECONDS = 0.002  # for the next request to go out, so that the server works while this process does
_TOO_LARGE = 422
_PROBE = 'kube_node_info{node="-"}'  # it finds nothing, but must ask the store
_METRIC = re.compile(r'__name__=~?"(\w+)')
_UNSEEN_STORES = (
    "it does not show /api/v1/status/config. If it has remote_read stores, their failures go unseen."
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CREDENTIALS = "Put user:password@ in the URL, or set url with token_file or headers under dcgm.prometheus."
_PATH = "Give the API's own URL, up to /api/v1/query. On Mimir that ends in /prometheus."
_ADVICE = {
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405), _PATH),
    _TOO_LARGE: "If one minute is too much for it, narrow the series with dcgm.prometheus.match.",
}
decode_json_labels = msgspec.json.Decoder(dict[str, str]).decode
_decode_points = msgspec.json.Decoder(list[tuple[float, str]]).decode


class Points(msgspec.Struct, gc=False):
    """A series as it was answered. It is left as JSON, since there may be millions of points."""

    metric: msgspec.Raw
    values: msgspec.Raw = msgspec.Raw(b"[]")
    value: tuple[float, str] = (0, "NaN")  # instead, of an instant

    def labels(self) -> dict[str, str]:
        return decode_json_labels(self.metric)

    def number(self) -> float:
        return float(self.value[1])

    def decoded(self) -> list[tuple[float, str]]:
        """Seconds since 1970, and the value."""
        return _decode_points(self.values)


class DecodedSeries(NamedTuple):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _Data(msgspec.Struct):
    result: list[Points] | None = None


class _Answer(Envelope):
    data: _Data | None = None


class Client:
    def __init__(
        self, api: RemoteReadApi, session: aiohttp.ClientSession, url: str, tell: Callable[[str], None]
    ) -> None:
        self.api = api
        self.name = str(URL(url).with_user(None))
        self.warnings: dict[str, None] = {}  # the server's own, of answers that it knows to be partial
        self.patience = Patience(self.name, lambda: api.ask(session, _PROBE, now_ms()), tell)
        self._session = session
        self._turns = asyncio.Semaphore(_QUERIES_AT_ONCE)
        self._has_answered = False
        self._gives_chunks: bool | None = None  # a server that fails to at first is not asked again
        self._late_reads = 0
        self._witnesses: dict[str, Witness] = {}  # by selector
        self._misses: Counter[str] = Counter()  # likewise, the reads that found no witness
        self._asking_config = asyncio.Lock()
        self._config: Literal["unasked", "not shown", "local", "remote stores"] = "unasked"

    async def each(self, queries: list[str], time_ms: int) -> list[list[Points]]:
        return await together(self._ask(query, time_ms) for query in queries)

    async def read(self, selector: str, period: Period) -> Read | None:
        """Through the remote read API. None if it must be queried for instead."""
        if self._gives_chunks is False:
            return None
        if selector not in self._witnesses:
            if (labels := await self._any_series(selector, period)) is None:
                return parse_stream(b"", "")[0] if self._gives_chunks else None
            self._witnesses[selector] = Witness(labels, period._replace(start_ms=period.start_ms - 1))
        if await self._has_remote_stores():
            return None
        try:
            async with self._turns:
                if self._late_reads >= _MOST_LATE_READS:
                    return None
                reading = self.api.read(self._session, selector, period, self._witnesses[selector])
                stream = await self.patience.wait_for(reading, _metric_of(selector))
            await asyncio.sleep(_SENDING_SECONDS)
            read = stream.parse()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            why = error if type(error) is ValueError else type(error).__name__  # others may quote a password
            log.info("querying %s, which is slower, since it gave no remote read: %s", self.name, why)
            self._late_reads += _is_late(error)
            self._gives_chunks = bool(self._gives_chunks)
            return None
        self._gives_chunks = True
        return read

    def doubts(self) -> list[str]:
        """The reasons for which samples may have been left out, whether or not any are known to be."""
        is_unchecked = self._gives_chunks and self._config == "not shown"
        return [*self.warnings, *([_UNSEEN_STORES] if is_unchecked else [])]

    async def unread(self, period: Period) -> set[str]:
        """Metrics that seem to be an accelerator's and are not read, at a few instants of the period."""
        times_ms = range(period.end_ms, period.start_ms, -max(DAY_MS, (period.end_ms - period.start_ms) // 7))
        return {name for time_ms in times_ms for name in await self.api.unread(self._session, time_ms)}

    async def by_minute(self, query: str, start_ms: int, end_ms: int) -> list[DecodedSeries]:
        """As evaluated at each whole minute after `start_ms` and up to `end_ms`."""
        decoded = (
            DecodedSeries(
                series.labels(), [point for point in series.decoded() if point[0] * 1000 > start_ms]
            )
            for series in await self._ask(each_minute(query, end_ms - start_ms), end_ms)
        )
        return [series for series in decoded if series.values]

    async def pages(
        self, read: Callable[[int, int], Awaitable[P]], period: Period, page_ms: int, longest_ms: int
    ) -> AsyncIterator[P]:
        """A page that cannot be had is an error, and never a gap. Its `len` is taken for bytes."""
        (start_ms, end_ms), backoff, was_refused = period, Backoff(), False
        failures = timeouts = 0
        while start_ms < end_ms:
            until_ms = min(start_ms + page_ms, end_ms)
            try:
                page = await read(start_ms, until_ms)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                failures, status = failures + 1, getattr(error, "status", 0)
                timeouts += (is_late := _is_late(error))
                # Servers differ in how they refuse a query that is too large, and some just time out.
                may_pass = status == _TOO_LARGE or status >= 429 or is_late
                is_hopeless = failures > _MOST_FAILURES or timeouts > _MOST_TIMEOUTS
                if is_hopeless or not (may_pass or self._has_answered):
                    reason = str(error) or "timed out"
                    what = f"cannot read {self.name} from {format_time(start_ms)} on: {reason}"
                    advice = _PATH if isinstance(error, msgspec.DecodeError) else _ADVICE.get(status)
                    raise FallowError(f"{what}\n{advice}" if advice else what) from error
                page_ms, was_refused = (
                    ceil_to((until_ms - start_ms) // (10 if is_late else 2), MINUTE_MS),
                    True,
                )
                if status != _TOO_LARGE:
                    await backoff.wait()
                continue
            yield page
            # After a refusal it grows slowly, or every other page would be refused.
            room = _ENOUGH_BYTES / max(len(page), 1)
            growth = 0.75 if room <= 1 else 1.25 if was_refused else min(room, _MOST_GROWTH)
            page_ms = min(longest_ms, ceil_to(int(page_ms * growth), MINUTE_MS))
            start_ms, failures, timeouts = until_ms, 0, 0
            backoff.reset()

    async def _has_remote_stores(self) -> bool:
        async with self._asking_config:
            if self._config == "unasked":
                try:
                    asking = self.api.has_remote_stores(self._session)
                    has_some = await self.patience.wait_for(asking, "its config")
                except (aiohttp.ClientError, OSError, ValueError):
                    self._config = "not shown"
                else:
                    self._config = "remote stores" if has_some else "local"
                if self._config == "remote stores":
                    log.info("querying %s, which is slower, to hear if its remote_read fails", self.name)
                    self._gives_chunks = False
        return self._config == "remote stores"

    async def _any_series(self, selector: str, period: Period) -> dict[str, str] | None:
        # A minute is cheap if there are many series, and in vain for a metric that the server lacks.
        first_ms = [MINUTE_MS] if self._misses[selector] < 2 else []
        for length_ms in sorted({*first_ms, period.end_ms - period.start_ms}):
            query = f"topk(1, last_over_time({selector}[{length_ms}ms]))"
            if found := await self._ask(query, period.end_ms - 1):
                return found[0].labels()
        self._misses[selector] += 1
        return None

    async def _ask(self, query: str, time_ms: int) -> list[Points]:
        async with self._turns:
            asking = self.api.ask_as(_Answer, self._session, query, time_ms)
            answer = await self.patience.wait_for(asking, _metric_of(query))
        if answer.status != "success" or answer.data is None:
            raise ValueError(answer.error or "an answer with no data")
        self._has_answered = True
        self.warnings |= dict.fromkeys(answer.warnings)
        return answer.data.result or []


def each_minute(query: str, length_ms: int) -> str:
    """Some servers also answer for the range's start. VictoriaMetrics counts its steps from there."""
    return f"({query})[{length_ms // MINUTE_MS}m:1m]"


def _metric_of(query: str) -> str:
    return metric[1] if (metric := _METRIC.search(query)) else query


def _is_late(error: Exception) -> bool:
    return isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError)


@asynccontextmanager
async def connect(
    dcgm: DcgmSettings, settings: PrometheusSettings, tell: Callable[[str], None] = lambda _: None
) -> AsyncIterator[Client]:
    """`tell` is as for `Patience`."""
    api = RemoteReadApi(dcgm, settings)
    async with api.session() as session:
        if URL(settings.url).host in _LOOPBACK:  # compressing an answer costs Prometheus more than making it
            session.headers["Accept-Encoding"] = "identity"
        client = Client(api, session, settings.url, tell)
        try:
            yield client
        finally:
            await client.patience.close()
