import re
import tracemalloc
from contextlib import asynccontextmanager, closing
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from common import readiness
from common.errors import FallowError
from common.times import DAY_MS, MINUTE_MS, Duration, floor_to
from connectors.bus.sqlite import SqliteBus
from connectors.bus.writer import Writer
from connectors.clock import Backoff, now_ms
from connectors.dcgm import limits
from connectors.dcgm import prometheus as reader
from schemas.records.samples import Holder, Scrape
from schemas.settings.config import DcgmSettings, PrometheusSettings
from schemas.topics import Topics
from tests.connectors.dcgm.faults import OK, OK_GZIP, bomb, drip, flood, hang
from tests.connectors.dcgm.reading import directory_of, running
from tests.support import amd
from tests.support.exporter import run_exporter
from tests.support.objects import card_labels, dcgm_lines, node, pod
from tests.support.prometheus import run_prometheus

TOPICS = Topics("t", 2)
NODES = ("n1", "n4")  # in different partitions
STEP_MS = 30_000
STEPS = 40
ODD_CLUSTER = 'a"} or {b="\\'


class History:
    """Twenty simulated minutes. Utilisation in percent is the number of the step."""

    def __init__(self):
        self.start_ms = floor_to(now_ms(), MINUTE_MS) - 21 * MINUTE_MS
        self.url = None

    def ms(self, step):
        return self.start_ms + step * STEP_MS

    def text(self):
        lines = []
        for step in range(STEPS):
            fields = {"DEV_GPU_UTIL": step, "DEV_FB_USED": 9, "DEV_GPU_TEMP": 30}
            for name, cluster in zip(NODES, ("lab", r"a\"} or {b=\"\\"), strict=True):
                lines += dcgm_lines(
                    card_labels(name, 0) | {"cluster": cluster}, fields, self.ms(step) // 1000
                )
        ahead = range(self.ms(STEPS) // 1000, self.ms(STEPS) // 1000 + 600, 60)
        return "\n".join(lines + [f'xpum_engine_ratio{{cluster="lab"}} 1 {seconds}' for seconds in ahead])


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = History()
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), history.text()) as server:
        history.url = server.url
        yield history


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(reader, "Backoff", partial(Backoff, 0.01, 0.05))


def reading(folder, url, directory=None, partitions=(0, 1), **options):
    def work(bus):
        settings = PrometheusSettings(url=url, delay=Duration(1000), **options)
        locate = (directory or directory_of(*map(node, NODES))).locate
        writer = Writer(bus, TOPICS, TOPICS.samples, partitions)
        return reader.PrometheusReader(DcgmSettings(interval=Duration(1000)), settings, locate, writer).run()

    return running(folder, TOPICS, TOPICS.samples, Scrape, work)


async def left_off(folder, *watermarks_ms):
    """As a run does that stops with these watermarks in its partitions."""
    with closing(SqliteBus(folder / "bus.db")) as bus:
        for partition, watermark_ms in enumerate(watermarks_ms):
            await Writer(bus, TOPICS, TOPICS.samples, [partition]).write([], watermark_ms)


async def read_all(output, history):
    await output.until(lambda: output.watermark_ms > history.ms(STEPS))


def steps(output, name="n1"):
    return [
        round(100 * scrape.readings()[0].values["gpu"]) for scrape in output.records if scrape.node == name
    ]


@asynccontextmanager
async def proxy(url, intervene):
    """Passes a query on, unless `intervene(request, form)` has an answer of its own."""

    async def handle(request):
        form = dict(await request.post())
        if (answer := intervene(request, form)) is not None:
            return answer
        async with session.post(f"{url}/api/v1/query", data=form) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    app = web.Application()
    app.router.add_post("/prefix/api/v1/query", handle)
    async with aiohttp.ClientSession() as session, TestServer(app) as server:
        yield str(server.make_url("/prefix/"))


async def test_a_scrape_that_does_not_honour_labels(tmp_path, start_prometheus):
    cards = [card_labels("box", 0, "ml/train"), card_labels("box", 1)]
    target = {"pod": "gpu-dcgm-exporter-x", "namespace": "gpu", "container": "exporter"}
    with run_exporter(lambda: [dcgm_lines(card, {"DEV_GPU_UTIL": 40})[0] for card in cards]) as port:
        server = start_prometheus(scrape_targets=[f"127.0.0.1:{port}"], target_labels=target)
        directory = directory_of(pod("gpu/gpu-dcgm-exporter-x", "n1", {}))
        async with reading(tmp_path, server.url, directory) as output:
            await output.until(lambda: output.records)
    scrape = output.records[0]
    assert (scrape.node, output.letters) == ("n1", [])
    assert {r.uuid: r.holders for r in scrape.readings()} == {
        "GPU-box-0": (Holder("ml", "train"),),
        "GPU-box-1": (),
    }


async def test_backfill_loses_and_doubles_nothing(tmp_path, history):
    # A crash between two partitions, each of whose watermarks lies exactly on a sample.
    await left_off(tmp_path, history.ms(2), history.ms(12))
    pages = iter([None, None])

    def two_pages(_, form):
        refusal = web.Response(status=503)
        return refusal if form["query"].startswith("count") else next(pages, refusal)

    async with proxy(history.url, two_pages) as url, reading(tmp_path, url) as output:
        await output.until(lambda: output.watermark_ms == history.ms(22))
    async with reading(tmp_path, history.url) as output:
        await read_all(output, history)
    for name in NODES:
        assert steps(output, name) == list(range((2, 12)[TOPICS.partition_of(name)], STEPS))
    assert all(scrape.time_ms % STEP_MS <= 1 for scrape in output.records)


async def test_another_accelerators_series_are_logged(tmp_path, history, caplog):
    async with reading(tmp_path, history.url) as output:
        await output.until(lambda: "Intel GPUs are not understood" in caplog.text)


async def test_amds_partitions_as_prometheus_scraped_them(tmp_path, start_prometheus):
    parts = [amd.device_labels("n1", 0, holder, "dpx", n) for n, holder in enumerate([None, "ml/train"])]
    lines = amd.device_lines(parts[0], 0, card_percent=40) + amd.device_lines(parts[1], 80, healthy=0)
    target = {"pod": "a-metrics-exporter-x", "namespace": "gpu", "container": "metrics-exporter-container"}
    with run_exporter(lambda: lines) as port:
        server = start_prometheus(scrape_targets=[f"127.0.0.1:{port}"], target_labels=target)
        async with reading(tmp_path, server.url) as output:
            await output.until(lambda: output.records)
    assert {r.instance: (r.values["gpu"], r.holders, r.faults) for r in output.records[0].readings()} == {
        "0": (0, (), ()),
        "1": (0.8, (Holder("ml", "train"),), ("failed health check",)),
    }


async def test_backfill_has_a_limit(tmp_path, history, caplog):
    await left_off(tmp_path, history.ms(-1000), history.ms(-1000))
    max_backfill = Duration(now_ms() - history.ms(20))
    async with reading(tmp_path, history.url, max_backfill=max_backfill) as output:
        await read_all(output, history)
    assert 20 <= steps(output)[0] < steps(output)[-1] == STEPS - 1
    assert "past max_backfill" in caplog.text
    ((since_ms, until_ms),) = output.gaps
    assert since_ms == history.ms(-1000) and until_ms <= min(each.time_ms for each in output.records)


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"match": {"cluster": "lab"}}, {"n1"}),
        ({"match": {"cluster": ODD_CLUSTER}}, {"n4"}),
        ({"match": {"cluster": "typo"}}, set()),
        ({"partitions": [TOPICS.partition_of("n4")]}, {"n4"}),
    ],
)
async def test_match_and_shards_narrow_what_is_read(tmp_path, history, caplog, options, nodes):
    await left_off(tmp_path, history.ms(0), history.ms(0))
    async with reading(tmp_path, history.url, **options) as output:
        await output.until(lambda: max(output.watermarks_ms.values()) > history.ms(STEPS))
    assert {scrape.node for scrape in output.records} == nodes
    if not nodes:
        assert caplog.text.count("has no GPU samples") == 1


async def test_a_store_that_takes_only_exact_names_and_known_parameters(tmp_path, history):
    def strict(_, form):
        return web.Response(status=400) if "=~" in form["query"] or form.keys() != {"query", "time"} else None

    await left_off(tmp_path, history.ms(0), history.ms(0))
    metrics = ["DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED"]
    async with proxy(history.url, strict) as url, reading(tmp_path, url, metrics=metrics) as output:
        await read_all(output, history)
    assert steps(output) == list(range(STEPS))
    assert {scrape.readings()[0].values["memory_mib"] for scrape in output.records} == {9}


async def test_headers_and_a_rotated_token(tmp_path, history):
    token_file = tmp_path / "token"
    token_file.write_text("0\n")
    seen = []

    def rotate(request, _):
        seen.append((request.headers["X-Scope-OrgID"], request.headers["Authorization"]))
        token_file.write_text(f"{len(seen)}\n")

    await left_off(tmp_path, history.ms(0), history.ms(0))
    options = {"headers": {"X-Scope-OrgID": "lab"}, "token_file": str(token_file)}
    async with proxy(history.url, rotate) as url, reading(tmp_path, url, **options) as output:
        await read_all(output, history)
    assert seen[:3] == [("lab", f"Bearer {number}") for number in range(3)]


@pytest.mark.parametrize("status", [302, 401, 404])
async def test_a_refusal_at_the_start_is_an_error(tmp_path, history, status):
    def refuse(*_):
        return web.Response(status=status, text="who are you", headers={"Location": history.url})

    async with proxy(history.url, refuse) as url, reading(tmp_path, url) as output:
        with pytest.raises(FallowError, match=f"Check dcgm.prometheus. HTTP {status}: who are you"):
            await output.catch_up()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"metrics": ["up"]}, "does not read up"), ({"token_file": "no-such-file"}, "token_file")],
)
async def test_bad_settings_name_their_key(tmp_path, history, options, message):
    with pytest.raises(FallowError, match=message):
        async with reading(tmp_path, history.url, **options) as output:
            await output.catch_up()


EMPTY = {"status": "success", "data": {"resultType": "matrix", "result": []}}
PARTIAL = EMPTY | {"warnings": ["a store is down"]}
OUTAGES = {
    "unavailable": lambda *_: web.Response(status=503),
    "hangs up": lambda request, _: request.transport.close() or web.Response(),
    "a login page": lambda *_: web.Response(text="<html>"),
    "an error": lambda *_: web.json_response({"status": "error", "error": "no"}),
    "partial": lambda _, form: web.json_response(PARTIAL, status=422 if "partial_response" in form else 200),
}


@pytest.mark.parametrize("outage", OUTAGES)
async def test_no_watermark_while_it_is_down(tmp_path, history, caplog, outage):
    down = True
    await left_off(tmp_path, history.ms(0), history.ms(0))
    async with (
        proxy(history.url, lambda *query: OUTAGES[outage](*query) if down else None) as url,
        reading(tmp_path, url) as output,
    ):
        await output.until(lambda: caplog.text.count("Samples wait at") >= 3)
        assert (output.watermark_ms, output.records) == (history.ms(0), [])
        assert readiness.troubles()["dcgm"]
        down = False
        await read_all(output, history)
        await output.until(lambda: readiness.troubles()["dcgm"] is None)
    assert steps(output) == list(range(STEPS))


@pytest.mark.parametrize("status", [200, 400])
async def test_a_warning_that_will_not_go_away_is_logged_once(tmp_path, history, caplog, status):
    def warn(_, form):
        return web.json_response(PARTIAL, status=status if "partial_response" in form else 200)

    await left_off(tmp_path, history.ms(0), history.ms(0))
    async with proxy(history.url, warn) as url, reading(tmp_path, url) as output:
        await read_all(output, history)
    assert caplog.text.count("a store is down") == 1


async def test_pages_shrink_to_a_limit_and_grow_again(tmp_path, history):
    spans_seconds = []

    def limit(_, form):
        spans_seconds.append(int(re.search(r"\[(\d+)s\]", form["query"])[1]))
        return web.Response(status=422) if len(spans_seconds) < 8 and spans_seconds[-1] > 20 else None

    await left_off(tmp_path, history.ms(0), history.ms(0))
    async with proxy(history.url, limit) as url, reading(tmp_path, url) as output:
        await read_all(output, history)
    assert steps(output) == list(range(STEPS))
    assert min(spans_seconds[:8]) <= 20 < 100 < max(spans_seconds[8:])


MATRIX = b'{"status":"success","data":{"resultType":"matrix","result":['
BAD_STORES = {
    "hangs at once": ("timeout", [hang]),
    "hangs in the body": ("timeout", [OK, MATRIX, hang]),
    "drips": ("timeout", [OK, MATRIX, drip]),
    "cut short": ("connection", [b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", MATRIX]),
    "garbage": ("malformed", [OK, b"\x00\xff" * 1000]),
    "not series": ("malformed", [OK, MATRIX, b"0," * 1_000_000, b"0]}}"]),
    "deep": ("malformed", [OK, MATRIX, b'{"metric":', b"[" * 100_000]),
    "one long series": (
        "malformed",
        [OK, MATRIX, b'{"metric":{},"values":[', b"[]," * 1_000_000, b"[]]}]}}"],
    ),
    "endless": ("size", [OK, flood]),
    "an endless error": ("status", [b"HTTP/1.1 500 Oops\r\n\r\n", flood]),
    "a bomb": ("size", [OK_GZIP, bomb()]),
    "many series": ("series", [OK, MATRIX, b'{"metric":{}},' * 250_000, b'{"metric":{}}]}}']),
}


@pytest.mark.parametrize("fault", BAD_STORES)
async def test_a_bad_answer_is_refused_in_bounded_memory(
    tmp_path, serve_raw, monkeypatch, caplog, failures, fault
):
    cause, parts = BAD_STORES[fault]
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 8 * limits.MIB)
    monkeypatch.setattr(limits, "LONGEST_QUERY_SECONDS", 0.3 if cause == "timeout" else 60)
    start_ms = floor_to(now_ms(), MINUTE_MS) - 10 * MINUTE_MS
    await left_off(tmp_path, start_ms, start_ms)
    url = f"http://127.0.0.1:{await serve_raw(*parts)}"
    tracemalloc.start()
    try:
        async with reading(tmp_path, url) as output:
            await output.until(lambda: failures.get(("prometheus", cause)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert f"({cause}). Samples wait at" in caplog.text
    assert (output.watermark_ms, output.records) == (start_ms, [])
    assert peak_bytes < 64 * limits.MIB


@pytest.mark.parametrize("limit", ["MAX_ANSWER_SERIES", "MAX_RECORD_BYTES"])
async def test_a_target_with_too_many_series_stops_no_other(
    tmp_path, crowded, monkeypatch, caplog, failures, limit
):
    monkeypatch.setattr(limits, "MAX_TARGET_SERIES", 100)
    monkeypatch.setattr(limits, limit, {"MAX_ANSWER_SERIES": 100, "MAX_RECORD_BYTES": 5000}[limit])
    await left_off(tmp_path, crowded.ms(0), crowded.ms(0))
    async with reading(tmp_path, crowded.url) as output:
        await read_all(output, crowded)
    assert (steps(output), steps(output, "n4")) == (list(range(STEPS)), [])
    assert failures["prometheus", "series"]
    assert re.search(r"(instance 'n4:9400' is left out|samples of n4 are dropped) \(series\)", caplog.text)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A history in which n4 has 200 cards, all sampled at the same instants as n1's."""
    history, lines = History(), []
    for name, index in [("n1", 0), *(("n4", index) for index in range(200))]:
        labels = card_labels(name, index) | {"instance": f"{name}:9400"}
        for step in range(STEPS):
            lines += dcgm_lines(labels, {"DEV_GPU_UTIL": step}, history.ms(step) // 1000)
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), "\n".join(lines)) as server:
        history.url = server.url
        yield history


async def test_a_sample_dated_next_year_moves_nothing(tmp_path, caplog, failures):
    history = History()

    def series(name, time_ms):
        labels = {"__name__": "DCGM_FI_DEV_GPU_UTIL", "UUID": f"GPU-{name}", "Hostname": name}
        return {"metric": labels, "values": [[time_ms / 1000, "7"]]}

    result = [series("n1", history.ms(3)), series("n4", now_ms() + 365 * DAY_MS)]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    await left_off(tmp_path, history.ms(0), history.ms(0))
    async with proxy(None, lambda *_: web.json_response(answer)) as url, reading(tmp_path, url) as output:
        await read_all(output, history)
    assert (steps(output), steps(output, "n4")) == ([7], [])
    assert max(output.watermarks_ms.values()) <= now_ms()
    assert failures["prometheus", "timestamps"] > 1
    assert caplog.text.count("samples of n4 are dropped (timestamps)") == 1
