import asyncio
from contextlib import AsyncExitStack, ExitStack

import pytest

from connectors.clock import now_ms
from connectors.dcgm import exporters
from connectors.dcgm.exporters import Scraper
from connectors.kubernetes.kinds import parse_object
from connectors.kubernetes.sighting import Sighting
from connectors.writer import Writer
from schemas.samples import Scrape
from schemas.settings import DcgmSettings
from schemas.times import HOUR_MS, Duration
from schemas.topics import Topics
from tests.dcgm.reading import directory_of, running
from tests.support.exporter import run_exporter
from tests.support.objects import card_labels, dcgm_lines, node, pod
from tests.support.processes import free_ports

TOPICS = Topics("t", 2)
NODES = ("n1", "n4")  # in different partitions


def scraping(folder, directory, partitions=(0, 1), **settings):
    def work(bus):
        writer = Writer(bus, TOPICS, TOPICS.samples, partitions)
        return Scraper(DcgmSettings(interval=Duration(1000), **settings), directory, writer).run()

    return running(folder, TOPICS, TOPICS.samples, Scrape, work)


def card(node_name, timestamp=""):
    return dcgm_lines(card_labels(node_name, 0, "ml/train"), {"DEV_GPU_UTIL": 40}, timestamp)


def url(port):
    return f"http://127.0.0.1:{port}/metrics"


def exporter_pod(name, node_name, port, **metadata):
    obj = pod(name, node_name, {}, **metadata)
    obj["spec"]["containers"][0]["ports"] = [{"name": "gpu-metrics", "containerPort": port}]
    obj["status"]["podIP"] = "127.0.0.1"
    return obj


def nodes_in(output):
    return {scrape.node for scrape in output.records}


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda metrics: stack.enter_context(run_exporter(metrics))


@pytest.fixture
async def serve_raw():
    """Answers with these bytes and hangs up. With None it never answers."""
    async with AsyncExitStack() as stack:

        async def start(answer):
            async def handle(reader, writer):
                try:
                    await reader.readuntil(b"\r\n\r\n")
                    await reader.read() if answer is None else writer.write(answer)
                finally:
                    writer.close()

            server = await stack.enter_async_context(await asyncio.start_server(handle, "127.0.0.1", 0))
            return server.sockets[0].getsockname()[1]

        yield start


async def test_a_list_of_urls_across_a_restart(tmp_path, serve):
    urls = [url(serve(lambda name=name: card(name))) for name in NODES]
    directory = directory_of(*map(node, NODES))
    async with scraping(tmp_path, directory, urls=urls) as first:
        await first.until(lambda: nodes_in(first) == set(NODES))
    async with scraping(tmp_path, directory, urls=urls) as output:
        await output.until(lambda: len(output.records) > len(first.records))
    stamps = [(scrape.node, scrape.time_ms) for scrape in output.records]
    assert len(set(stamps)) == len(stamps)
    assert {(s.time_ms % 1000, s.readings[0].values["gpu"]) for s in output.records} == {(0, 0.4)}


async def test_discovery_follows_pods_and_trusts_their_node(tmp_path, serve):
    named = exporter_pod("gpu/nvidia-dcgm-exporter-a", "n1", serve(lambda: card("n4")))
    labels = {"app.kubernetes.io/name": "gke-managed-dcgm-exporter"}
    labelled = exporter_pod("gpu/metrics-b", "n2", serve(lambda: card("n4")), labels=labels)
    directory = directory_of(node("n4"), named)
    async with scraping(tmp_path, directory) as output:
        await output.until(lambda: output.records)
        directory.see(Sighting(parse_object(named), now_ms(), deleted=True))
        directory.see(Sighting(parse_object(labelled), now_ms()))
        await output.until(lambda: "n2" in nodes_in(output))
    rounds = {name: {s.time_ms for s in output.records if s.node == name} for name in nodes_in(output)}
    assert rounds.keys() == {"n1", "n2"}
    assert max(rounds["n1"]) < min(rounds["n2"])


def test_which_pods_are_exporters():
    plain, pending, six = (exporter_pod(f"gpu/dcgm-exporter-{n}", f"n{n}", 9000 + n) for n in (1, 2, 3))
    del plain["spec"]["containers"][0]["ports"]
    pending["status"]["phase"] = "Pending"
    six["status"]["podIP"] = "::1"
    others = exporter_pod("ml/dcgm-exporter-4", "n4", 9004), exporter_pod("gpu/node-exporter", "n5", 9005)
    directory = directory_of(plain, pending, six, *others)
    assert directory.exporters("gpu") == {url(9400): "n1", "http://[::1]:9003/metrics": "n3"}
    assert sorted(directory.exporters(None).values()) == ["n1", "n3", "n4"]


async def test_bad_exporters_hold_up_nothing(tmp_path, serve, serve_raw, monkeypatch, caplog):
    monkeypatch.setattr(exporters, "MAX_BODY_BYTES", 10_000)
    monkeypatch.setattr(exporters, "MAX_BODY_LINES", 100)
    line = card("n4")[0].encode() + b"\n"
    elsewhere = url(serve(lambda: card("n4")))
    bad = {
        free_ports(1)[0]: "cannot scrape",
        await serve_raw(None): "no answer in time",
        await serve_raw(b"\x00\xff not HTTP\r\n\r\n"): "cannot scrape",
        await serve_raw(b"HTTP/1.1 500 Oops\r\n\r\n" + line): "HTTP 500",
        await serve_raw(f"HTTP/1.1 302 Found\r\nLocation: {elsewhere}\r\n\r\n".encode()): "HTTP 302",
        await serve_raw(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n" + line[:-2]): "cannot scrape",
        await serve_raw(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + line): "cannot scrape",
        await serve_raw(b"HTTP/1.1 200 OK\r\n\r\n" + b"<p>\xff\n" * 50): "no DCGM field",
        serve(lambda: [*card("n4"), "#" * 10_000]): "larger than",
        serve(lambda: card("n4") + [""] * 100): "longer than",
        serve(lambda: card("n4", now_ms() - HOUR_MS)): "timestamps",
        serve(lambda: card("n4", now_ms() + HOUR_MS)): "timestamps",
    }
    good = serve(lambda: ["oops", *card("n1")])
    urls = [*map(url, bad), url(good).replace("//", "//user:secret@")]
    async with scraping(tmp_path, directory_of(*map(node, NODES)), urls=urls) as output:
        await output.until(lambda: len(output.records) >= 2)

    assert nodes_in(output) == {"n1"}
    assert output.watermarks_ms[TOPICS.partition_of("n4")] > output.records[-1].time_ms
    for port, trouble in bad.items():
        (said,) = [message for message in caplog.messages if message.startswith(f"{url(port)}: ")]
        assert trouble in said
    letters = {(letter.source, letter.line) for letter in output.letters}
    assert (url(good), 1) in letters
    assert len(letters) == 1 + 10
    assert "secret" not in caplog.text


async def test_the_watermark_moves_with_no_exporter_at_all(tmp_path, caplog):
    async with scraping(tmp_path, directory_of()) as output:
        await output.catch_up(1000)
        await output.until(lambda: "Set dcgm.urls" in caplog.text)
    assert output.records == []


@pytest.mark.parametrize("discovered", [True, False])
async def test_a_shard_writes_only_its_partitions(tmp_path, serve, discovered):
    asked = set()
    ports = {name: serve(lambda name=name: asked.add(name) or card(name)) for name in NODES}
    pods = [exporter_pod(f"gpu/dcgm-exporter-{name}", name, port) for name, port in ports.items()]
    urls = [] if discovered else list(map(url, ports.values()))
    own = TOPICS.partition_of("n1")
    async with scraping(tmp_path, directory_of(*map(node, NODES), *pods), [own], urls=urls) as output:
        await output.until(lambda: output.records)
    assert (nodes_in(output), list(output.watermarks_ms)) == ({"n1"}, [own])
    # Where only the answer tells the node, every shard has to ask.
    assert asked == ({"n1"} if discovered else set(NODES))
