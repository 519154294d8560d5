import asyncio
import ssl
from base64 import b64encode
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from common.times import Duration
from connectors.bus.writer import Writer
from connectors.clock import now_ms
from connectors.dcgm.exporters import Scraper
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from schemas.records.samples import Scrape
from schemas.settings.config import DcgmSettings
from schemas.topics import Topics
from tests.connectors.dcgm.reading import directory_of, running
from tests.connectors.dcgm.scraping import NODES, TOPICS, card, exporter_pod, nodes_in, scraping, url
from tests.support.objects import node


async def test_a_list_of_urls_across_a_restart(tmp_path, serve):
    urls = [url(serve(lambda name=name: card(name))) for name in NODES]
    directory = directory_of(*map(node, NODES))
    async with scraping(tmp_path, directory, urls=urls) as first:
        await first.until(lambda: nodes_in(first) == set(NODES))
    async with scraping(tmp_path, directory, urls=urls) as output:
        await output.until(lambda: len(output.records) > len(first.records))
    stamps = [(scrape.node, scrape.time_ms) for scrape in output.records]
    assert len(set(stamps)) == len(stamps)
    assert {(s.time_ms % 1000, s.readings()[0].values["gpu"]) for s in output.records} == {(0, 0.4)}


async def test_discovery_follows_pods_and_trusts_their_node(tmp_path, serve):
    named = exporter_pod("gpu/nvidia-dcgm-exporter-a", "n1", serve(lambda: card("n4")))
    labels = {"app.kubernetes.io/name": "gke-managed-dcgm-exporter"}
    labelled = exporter_pod("gpu/metrics-b", "n2", serve(lambda: card("n4")), labels=labels)
    directory = directory_of(node("n4"), named)
    async with scraping(tmp_path, directory) as output:
        await output.until(lambda: output.records)
        directory.see(Observation(parse_object(named), now_ms(), deleted=True))
        directory.see(Observation(parse_object(labelled), now_ms()))
        await output.until(lambda: "n2" in nodes_in(output))
    rounds = {name: {s.time_ms for s in output.records if s.node == name} for name in nodes_in(output)}
    assert rounds.keys() == {"n1", "n2"}
    assert max(rounds["n1"]) < min(rounds["n2"])


@pytest.mark.parametrize(
    ("name", "labels", "container", "ports", "port"),
    [
        # As AMD's operator makes it, and as its chart does for GPUs and for network cards.
        ("a-metrics-exporter-x", {"daemonset-name": "a"}, "metrics-exporter-container", [5010], 5010),
        ("e-amdgpu-metrics-exporter-x", {}, "amdgpu-metrics-exporter-container", [5020], 5020),
        ("e-amdgpu-metrics-exporter-x", {}, "main", [], 5000),
        ("e-amd-device-metrics-exporter-x", {}, "amd-device-metrics-exporter-container", [5001], None),
        ("redis-metrics-exporter-amd64", {}, "metrics-exporter", [9121], None),
    ],
)
def test_which_pods_are_amds_exporter(name, labels, container, ports, port):
    pod = exporter_pod(f"gpu/{name}", "n1", 1, labels=labels | {"app.kubernetes.io/name": "metrics-exporter"})
    pod["spec"]["containers"][0] |= {"name": container, "ports": [{"containerPort": each} for each in ports]}
    assert directory_of(pod).exporters(None) == ({url(port): "n1"} if port else {})


def test_which_pods_are_exporters():
    plain, pending, six = (exporter_pod(f"gpu/dcgm-exporter-{n}", f"n{n}", 9000 + n) for n in (1, 2, 3))
    del plain["spec"]["containers"][0]["ports"]
    pending["status"]["phase"] = "Pending"
    six["status"]["podIP"] = "::1"
    others = exporter_pod("ml/dcgm-exporter-4", "n4", 9004), exporter_pod("gpu/node-exporter", "n5", 9005)
    directory = directory_of(plain, pending, six, *others)
    assert directory.exporters("gpu") == {url(9400): "n1", "http://[::1]:9003/metrics": "n3"}
    assert sorted(directory.exporters(None).values()) == ["n1", "n3", "n4"]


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


async def test_three_shards_ask_each_exporter_once_a_round(tmp_path, serve):
    topics, names, asked = Topics("t", 8), [f"n{number}" for number in range(24)], Counter()
    ports = {name: serve(lambda name=name: asked.update([name]) or card(name)) for name in names}
    pods = [exporter_pod(f"gpu/dcgm-exporter-{name}", name, port) for name, port in ports.items()]
    settings, rounds = DcgmSettings(interval=Duration(1000)), Counter()

    async def shard(bus, index):
        writer = Writer(bus, topics, topics.samples, range(index, 8, 3))
        await Scraper(settings, directory_of(*pods), writer).run()

    async def shards(bus):
        await asyncio.gather(*(shard(bus, index) for index in range(3)))

    began_ms = now_ms()
    async with running(tmp_path, topics, topics.samples, Scrape, shards) as output:
        await output.until(lambda: nodes_in(output) == set(names) and len(output.watermarks_ms) == 8)
    rounds.update((scrape.node, scrape.time_ms) for scrape in output.records)
    assert set(rounds.values()) == {1}
    assert max(asked.values()) <= now_ms() // 1000 - began_ms // 1000 + (began_ms % 1000 == 0)


async def test_tls_and_a_password(tmp_path, monkeypatch, caplog):
    ours, theirs, seen = trustme.CA(), trustme.CA(), set()
    ours.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    async def answer(request):
        seen.add(request.headers["Authorization"])
        return web.Response(text=card(request.match_info["node"])[0] + "\n")

    async with AsyncExitStack() as stack:
        urls = []
        for name, authority in zip(NODES, (ours, theirs), strict=True):
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server = TestServer(web.Application())
            server.app.router.add_get("/{node}", answer)
            await server.start_server(ssl=context)
            stack.push_async_callback(server.close)
            urls.append(f"https://me:se%40cret@127.0.0.1:{server.port}/{name}")
        async with scraping(tmp_path, directory_of(*map(node, NODES)), urls=urls) as output:
            await output.until(lambda: output.records and "certificate" in caplog.text)
    assert (nodes_in(output), seen) == ({"n1"}, {"Basic " + b64encode(b"me:se@cret").decode()})
    assert "cret" not in caplog.text
