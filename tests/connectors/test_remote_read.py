"""What is read from a real Prometheus's chunks is what its queries give."""

import itertools
import json
import random
import struct
from contextlib import asynccontextmanager
from functools import partial
from urllib.request import Request

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiokafka.record.util import calc_crc32c

from common.times import HOUR_MS, MINUTE_MS, parse_time
from connectors.history import standing
from connectors.history.changes import Changes, Wanted
from connectors.history.client import connect
from connectors.history.protobuf import field, varint_at
from connectors.history.remote_read import decode_labels, parse_stream
from connectors.recording.period import Period
from schemas.settings.config import DcgmSettings, PrometheusSettings
from tests.support.processes import free_ports, open_url
from tests.support.prometheus import run_prometheus

START_MS = parse_time("2026-03-02T00:00")
PERIOD = Period(START_MS, START_MS + 8 * HOUR_MS)
# Each way in which a change of interval is coded, and the edges between them.
JOLTS_MS = [1, -1, 8191, 8192, 8193, -8191, -8192, 65536, 65537, 524288, 524289, 3_000_000]


def _lines():
    chance = random.Random(0)
    values = [
        lambda: 1,
        lambda: chance.choice([1] * 60 + [2, "NaN"]),
        chance.random,
        lambda: chance.randrange(100),
        lambda: repr(
            struct.unpack("<d", chance.randbytes(7) + chance.choice([b"\x3f", b"\xc0", b"\x01"]))[0]
        ),
    ]
    for number in range(120):
        step_ms, time_ms = chance.choice([15_000, 30_000, 60_000, 400_000]), START_MS - 10 * MINUTE_MS
        time_ms += chance.choice([0, chance.randrange(7 * HOUR_MS)])
        name, unevenness = "kube_steady" if number % 5 < 2 else "noisy", chance.choice([0, 0, 0.05])
        series = f'{name}{{pod="p{number}",note="{"é" * number} (a+b)"}}'
        for _ in range(chance.choice([1, 2, 3, 7, 130, 300])):
            yield f"{series} {values[number % 5]()} {time_ms / 1000}"
            time_ms += step_ms + chance.choice(JOLTS_MS) * (chance.random() < unevenness)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with run_prometheus(folder, "\n".join(_lines()), external_labels={"replica": "a"}) as server:
        yield server.url


def client_of(url):
    return connect(DcgmSettings(), PrometheusSettings(url=url))


@pytest.mark.parametrize("selector", ['{__name__="noisy"}', '{__name__="kube_steady",pod!~"p1.*",pod!="p5"}'])
async def test_samples_are_those_of_a_query(url, selector):
    async with client_of(url) as client:
        labels, chunks = await client.read(selector, PERIOD)
        # Prometheus 3 leaves out a range's first instant, and Prometheus 2 does not.
        (answer,) = await client.each([f"{selector}[9h]"], PERIOD.end_ms - 1)
    read = {
        (*decode_labels(labels[series]).items(), time_ms, value)
        for some in chunks.by_series(1000)
        for series, time_ms, value in zip(*some.samples(), strict=True)
        if not np.isnan(value)
    }
    assert len(read) > 1000
    assert read == {
        (*list(series.labels().items())[1:], round(seconds * 1000), float(text))
        for series in answer
        for seconds, text in series.decoded()
        if seconds * 1000 >= START_MS
    }


@pytest.mark.parametrize("values", [False, True])
async def test_changes_are_those_that_queries_find(url, monkeypatch, values):
    monkeypatch.setattr(standing, "_SAMPLES_AT_ONCE", 500)

    def as_of_prometheus_2(end):
        """To Prometheus 3, a sample no longer stands at the instant at which it is 5 minutes old."""
        is_sooner = end.missed.time_ms == end.last_ms + standing.LOOKBACK_MS
        return end._replace(missed=end.missed._replace(time_ms=end.missed.time_ms + MINUTE_MS * is_sooner))

    async def news(client):
        wanted = Wanted(values, lambda labels: labels["pod"] != "p1", "pod")
        pages = [each async for each in Changes(client, {}, PERIOD).news("kube_steady", "", wanted)]
        ended = sorted((as_of_prometheus_2(end) for each in pages for end in each.ended), key=str)
        return [point for each in pages for point in each.begun], ended

    async with client_of(url) as client:
        read = await news(client)
        assert client._gives_chunks
        client._gives_chunks = False
        queried = await news(client)
    for own, other in zip(read, queried, strict=True):
        assert own == other
    assert len(read[1]) > 100


async def test_a_matcher_that_is_an_external_label_is_left_to_queries(tmp_path):
    text = "\n".join(f"up{{{label}}} 1 {START_MS // 1000}" for label in ('cluster="a",job="a"', 'job="b"'))
    with run_prometheus(tmp_path, text, external_labels={"cluster": "a"}) as server:
        async with client_of(server.url) as client:
            assert await client.read('{__name__="up",cluster="a"}', PERIOD) is None


def _stream(*chunks, encoding=1):
    series = field(1, field(1, b"job") + field(2, b"a"))
    series += b"".join(field(2, field(3, encoding) + field(4, chunk)) for chunk in chunks)
    return _frame(field(1, series))


def _frame(message):
    return field(1, len(message))[1:] + calc_crc32c(message).to_bytes(4) + message


def _messages(body):
    while body:
        size, at = varint_at(body, 0)
        yield body[at + 4 : at + 4 + size]
        body = body[at + 4 + size :]


def _even_chunk(first_ms, count):
    """The value 0, each minute."""
    head = field(1, 2 * first_ms)[1:] + bytes(8) + field(1, MINUTE_MS)[1:]
    return count.to_bytes(2) + head + bytes(count // 4 + 1)


def test_chunks_that_overlap_are_one_series():
    body = _stream(_even_chunk(START_MS + HOUR_MS, 30), _even_chunk(START_MS + 1, 70))
    (_, chunks), _ = parse_stream(body, "")
    last_ms = START_MS + 89 * MINUTE_MS
    assert list(standing.turns(chunks, PERIOD, of_values=True)) == [
        (0, START_MS + MINUTE_MS, 0, 0, 0),
        (0, last_ms + 6 * MINUTE_MS, 0, last_ms, MINUTE_MS),
    ]


@pytest.mark.parametrize(
    "body",
    [
        _stream(_even_chunk(START_MS, 9))[:-1],
        _stream(_even_chunk(START_MS, 9)) + b"context canceled\n",
        _stream(_even_chunk(START_MS, 9), encoding=2),
        _stream(b"\xff\xff" + _even_chunk(START_MS, 9)[2:]),
        _stream(_even_chunk(START_MS, 9)[:12]),
        _stream(_even_chunk(START_MS, 9)[:-2] + b"\xff"),
    ],
)
def test_a_broken_stream_is_never_taken_for_samples(body):
    with pytest.raises(ValueError, match=r"frame|chunk"):
        parse_stream(body, "")[0].chunks.samples()


@pytest.mark.parametrize("status", [200, 403, 404])
async def test_a_server_without_chunks_is_asked_for_them_once(status):
    asked, found = [], {"status": "success", "data": {"result": [{"metric": {"job": "a"}}]}}

    async def answer(response, request):
        asked.append(request.path.rpartition("/")[2])
        return response()

    app, (port,) = web.Application(), free_ports(1)
    app.router.add_post("/api/v1/query", partial(answer, partial(web.json_response, found)))
    app.router.add_post("/api/v1/read", partial(answer, partial(web.Response, status=status)))
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        async with client_of(f"http://127.0.0.1:{port}") as client:
            assert [await client.read('{__name__="up"}', PERIOD) for _ in range(2)] == [None, None]
    finally:
        await runner.cleanup()
    assert asked == ["query", "read"]


@asynccontextmanager
async def _behind_proxy(url, pass_on):
    """`pass_on` gives the answer to a read, from the server's own and the number of reads before."""
    reads = itertools.count()

    async def answer(request):
        async with (
            aiohttp.ClientSession() as session,
            session.post(
                url + request.path, data=await request.read(), headers={"Content-Type": request.content_type}
            ) as reply,
        ):
            body = await reply.read()
        if request.path.endswith("/read"):
            body = await pass_on(body, next(reads))
        return web.Response(body=body, content_type=reply.content_type)

    app, (port,) = web.Application(), free_ports(1)
    app.router.add_post("/api/v1/{name}", answer)
    await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        async with client_of(f"http://127.0.0.1:{port}") as client:
            yield client
    finally:
        await runner.cleanup()


@pytest.mark.parametrize("frames", [0, 1])
async def test_a_stream_that_ends_between_frames_is_not_a_shorter_history(url, frames):
    """A proxy that speaks HTTP/1.0 to the server cannot tell its crash from the end of its answer."""

    async def cut(body, reads):
        return _frame(next(_messages(body))) * frames if reads else body

    async with _behind_proxy(url, cut) as client:
        assert await client.read('{__name__="noisy"}', PERIOD)
        assert await client.read('{__name__="noisy"}', PERIOD) is None


async def test_a_damaged_frame_is_left_to_queries(url):
    async def damage(body, reads):
        return body.replace(b"\x12\x02p2", b"\x12\x02p3") if reads else body

    async with _behind_proxy(url, damage) as client:
        assert await client.read('{__name__="noisy"}', PERIOD)
        assert await client.read('{__name__="noisy"}', PERIOD) is None


async def test_a_remote_store_that_fails_is_heard_of(tmp_path):
    """A remote read would give the server's own samples, with no word of the rest."""
    (closed,) = free_ports(1)
    with run_prometheus(tmp_path, f"kube_up 1 {START_MS // 1000 + 1}") as server:
        store = {"url": f"http://127.0.0.1:{closed}", "read_recent": True}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"remote_read": [store]}))
        open_url(Request(f"{server.url}/-/reload", method="POST")).close()
        async with client_of(server.url) as client:
            assert await client.read('{__name__="kube_up"}', PERIOD) is None
            client.warnings.clear()
            assert len([each async for each in Changes(client, {}, PERIOD).begun("kube_up")]) == 1
    assert any(f":{closed}" in warning for warning in client.warnings)


async def test_a_config_that_is_not_shown_is_remarked_on(url):
    async def unchanged(body, _):
        return body

    async with client_of(url) as direct, _behind_proxy(url, unchanged) as proxied:
        for client in direct, proxied:
            assert await client.read('{__name__="noisy"}', PERIOD)
    assert not (direct.doubts() or proxied.warnings)
    assert "status/config" in "".join(proxied.doubts())


async def test_replicas_behind_one_address_give_the_same_labels(url):
    async def in_turn(body, reads):
        others = (each.replace(b"replica\x12\x01a", b"replica\x12\x01b") for each in _messages(body))
        return b"".join(map(_frame, others)) if reads else body

    async with _behind_proxy(url, in_turn) as client:
        first, second = [await client.read('{__name__="noisy"}', PERIOD) for _ in range(2)]
    assert first.labels == second.labels


async def test_reads_that_keep_going_silent_are_given_up(url):
    silent = []

    async def time_out(*_):
        silent.append(True)
        raise TimeoutError

    async with client_of(url) as client:
        assert await client.read('{__name__="noisy"}', PERIOD)
        client.api.read = time_out
        for _ in range(5):
            assert await client.read('{__name__="noisy"}', PERIOD) is None
    assert len(silent) == 2


async def test_a_series_ends_with_the_labels_that_it_began_with(tmp_path):
    """One of them has a label of its own that is also an external one."""
    text = "\n".join(
        f"kube_up{{{labels}}} {value} {START_MS // 1000 + seconds}"
        for labels in ('cluster="a",pod="a"', 'pod="b"')
        for seconds, value in ((-10, 1), (20, 1), (50, "NaN"))
    )
    with run_prometheus(tmp_path, text, external_labels={"cluster": "a"}) as server:
        async with client_of(server.url) as client:
            news = Changes(client, {}, PERIOD).news("kube_up", "", Wanted(ends=bool))
            pages = [each async for each in news]
            assert client._gives_chunks
    begun = {point.series for each in pages for point in each.begun}
    assert len(begun) == 2
    assert begun == {end.missed.series for each in pages for end in each.ended}
