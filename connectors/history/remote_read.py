"""Reads a metric through /api/v1/read, where Prometheus hands over its chunks as they are stored.

That costs it a fifth of what printing the same samples as JSON does. The messages are those of its
prompb/remote.proto and prompb/types.proto.
"""

import asyncio
import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import aiohttp
import cramjam
import msgspec
import numpy as np
from aiokafka.record.util import calc_crc32c

from connectors.dcgm.limits import MIB, ScrapeError
from connectors.dcgm.prometheus_api import PrometheusApi
from connectors.history.chunks import Chunks
from connectors.history.protobuf import Fields, field, fields, past, varint_at
from connectors.recording.period import Period
from schemas.records.columns import Ints

_STREAMED_CHUNKS, _XOR = 1, 1
_OPERATORS = ["=", "!=", "=~", "!~"]
_MATCHER = re.compile(r'([^\s,{=!]+)(=|!=|=~|!~)("(?:[^"\\]|\\.)*")')
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")  # with no other escapes, a pattern is looked up as plain text
_STREAM_TYPE = "application/x-streamed-protobuf"
_CHECKSUM_BYTES = 4
# An answer that is not brief is left alone for a moment whenever only a trickle of it is at hand.
_BRIEF_BYTES, _TRICKLE_BYTES, _PAUSE_SECONDS = 16 * 1024, 128 * 1024, 0.008
_REMOTE_STORES = re.compile(r"^remote_read:", re.MULTILINE)  # a config is printed without its empty lists
_HEADERS = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Read-Version": "0.1.0",
}


class Read(NamedTuple):
    labels: list[bytes]  # of each series, without its name
    chunks: Chunks  # which may reach outside the period


class Witness(NamedTuple):
    """A series that a query has found. Every read asks for it last, which shows three things.

    The stream is whole: it has no closing mark, and a proxy may end it cleanly where the server crashed.
    No matcher was an external label, which the server takes to mean that a series lacks that label.
    And which external labels were added, since replicas behind one address each have their own.
    """

    labels: dict[str, str]
    period: Period


class Stream(NamedTuple):
    body: bytes
    name: str  # the metric's
    witness: set[tuple[str, str]]  # its own labels

    def parse(self) -> Read:
        """Without external labels. Raises ValueError for a stream that is damaged, or not known here."""
        read, witnessed = parse_stream(self.body, self.name)
        if not witnessed.labels:
            raise ValueError("the stream lacks a series that a query finds")
        return _without(read, decode_labels(min(witnessed.labels, key=len)).items() - self.witness)


class _Config(msgspec.Struct):
    yaml: str


class _ConfigAnswer(msgspec.Struct):
    data: _Config


class RemoteReadApi(PrometheusApi):
    async def has_remote_stores(self, session: aiohttp.ClientSession) -> bool:
        """Where one of those fails, a query warns, but a remote read just lacks its samples.

        Raises ValueError if the server does not show its config.
        """
        url = self._url.parent / "status/config"
        async with session.get(
            url, headers=self._headers(), allow_redirects=False, proxy=self._proxy
        ) as reply:
            if reply.status != 200:
                raise ValueError(f"HTTP {reply.status}")
            config = msgspec.json.decode(await self._read(reply), type=_ConfigAnswer).data
        return bool(_REMOTE_STORES.search(config.yaml))

    async def read(
        self, session: aiohttp.ClientSession, selector: str, period: Period, witness: Witness
    ) -> Stream:
        """`selector` is PromQL that starts with {__name__=. Raises ValueError if there is no such API."""
        terms = [(key, operator, json.loads(text)) for key, operator, text in _MATCHER.findall(selector)]
        own = {pair for pair in witness.labels.items() if pair[0] != "__name__"}
        # As patterns, which the server does not compare with its external labels.
        exact = [(key, "=~", _SPECIAL.sub(r"\\\g<0>", text)) for key, text in sorted(own)]
        queries = _query(terms, period) + _query([*terms, *exact], witness.period)
        async with session.post(
            self._url.parent / "read",
            data=bytes(cramjam.snappy.compress_raw(queries + field(2, _STREAMED_CHUNKS))),
            headers=self._headers() | _HEADERS,
            allow_redirects=False,
            proxy=self._proxy,
        ) as reply:
            if reply.status != 200 or reply.content_type != _STREAM_TYPE:
                raise ValueError(f"HTTP {reply.status} with {reply.content_type}")
            return Stream(await self._receive(reply), terms[0][2], own)

    async def _receive(self, reply: aiohttp.ClientResponse) -> bytes:
        """The server flushes each series. To wake for each would nearly double its work, and add to ours."""
        pieces, size_bytes = [], 0
        async for piece in reply.content.iter_any():
            pieces.append(piece)
            if (size_bytes := size_bytes + len(piece)) > self._bounds.answer_bytes:
                raise ScrapeError(
                    "size", f"the answer is larger than {self._bounds.answer_bytes / MIB:g} MiB"
                )
            transport = reply.connection and reply.connection.transport
            if (
                len(piece) < _TRICKLE_BYTES
                and size_bytes > _BRIEF_BYTES
                and transport
                and transport.is_reading()
            ):
                transport.pause_reading()
                await asyncio.sleep(_PAUSE_SECONDS)
                transport.resume_reading()
        return b"".join(pieces)


def _query(terms: Iterable[tuple[str, str, str]], period: Period) -> bytes:
    matchers = (
        field(3, field(1, _OPERATORS.index(operator)) + field(2, key.encode()) + field(3, text.encode()))
        for key, operator, text in terms
    )
    return field(1, field(1, period.start_ms) + field(2, period.end_ms - 1) + b"".join(matchers))


def parse_stream(body: bytes, name: str) -> tuple[Read, Read]:
    """The answers to the first query and to the second.

    A server that fails halfway ends the stream with its error, which is no frame.
    """
    starts, ends = _frames(body)
    frames = fields(np.frombuffer(body, np.uint8), starts, ends)
    series, queries = frames.numbered(1), frames.numbered(2)
    if np.count_nonzero(np.diff(series.messages, prepend=-1)) < len(starts):
        raise ValueError("a frame has no series")
    is_second = np.isin(series.messages, queries.messages[queries.values > 0])
    first, second = (_parse_series(body, series.where(own), name) for own in (~is_second, is_second))
    return first, second


def _frames(body: bytes) -> tuple[Ints, Ints]:
    """Where the message of each starts and ends. Before it are its size and its checksum."""
    edges: list[int] = []
    checksums, at = [], 0
    while at < len(body):
        size, at = varint_at(body, at)
        edges += (start := at + _CHECKSUM_BYTES), (at := start + size)
        checksums.append(calc_crc32c(body[start:at]))
    if at > len(body):
        raise ValueError("the stream ends inside a frame")
    starts, ends = np.array(edges, np.int64).reshape(-1, 2).T
    stated = np.frombuffer(body, np.uint8)[starts[:, None] + np.arange(-_CHECKSUM_BYTES, 0)]
    if stated.view(">u4").ravel().tolist() != checksums:
        raise ValueError("a frame does not match its checksum")
    return starts, ends


def _parse_series(body: bytes, series: Fields, name: str) -> Read:
    data = np.frombuffer(body, np.uint8)
    label_ends = past(data, series.starts, series.ends, 1)
    chunks = fields(data, label_ends, series.ends)
    if (chunks.numbers == 1).any():
        raise ValueError("a label comes after a chunk")
    chunks = chunks.numbered(2)
    parts = fields(data, chunks.starts, chunks.ends)
    encodings, bits = parts.numbered(3).values, parts.numbered(4)
    if not np.count_nonzero(encodings == _XOR) == len(bits.starts) == len(chunks.starts):
        raise ValueError("a chunk has another encoding than XOR")

    naming = _label("__name__", name)
    spans = zip(series.starts.tolist(), label_ends.tolist(), strict=True)
    indexes: dict[bytes, int] = {}  # a long series comes in several frames, one after the other
    own = [indexes.setdefault(body[start:end].replace(naming, b"", 1), len(indexes)) for start, end in spans]
    return Read(list(indexes), Chunks(data, np.array(own, np.int64)[chunks.messages], bits.starts, bits.ends))


def decode_labels(labels: bytes) -> dict[str, str]:
    pairs, at, end = [], 0, len(labels)
    while at < end:
        size, at = (size, at + 2) if (size := labels[at + 1]) < 0x80 else varint_at(labels, at + 1)
        pairs.append(_pair(labels[at : (at := at + size)]))
    return dict(pairs)


def _without(read: Read, labels: Iterable[tuple[str, str]]) -> Read:
    own = read.labels
    for encoded in (_label(*pair) for pair in labels):
        own = [each.replace(encoded, b"", 1) for each in own]
    return read._replace(labels=own)


def _label(key: str, text: str) -> bytes:
    return field(1, field(1, key.encode()) + field(2, text.encode()))


@lru_cache(maxsize=8192)  # most are shared by many series, and a pod's by those of each metric
def _pair(label: bytes) -> tuple[str, str]:
    size, at = varint_at(label, 1)
    key, rest = label[at : at + size], label[at + size :]
    text = rest[varint_at(rest, 1)[1] :] if rest else b""
    return key.decode(errors="replace"), text.decode(errors="replace")
