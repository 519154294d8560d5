"""Queries to Prometheus go by the proxy variables. Scrapes do not."""

import asyncio
import base64
import os
import ssl
from contextlib import closing

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from common.errors import FallowError
from connectors import proxy
from connectors.dcgm.download import Downloader
from connectors.dcgm.limits import ScrapeError
from connectors.dcgm.prometheus_api import PrometheusApi
from schemas.settings.config import DcgmSettings, PrometheusSettings
from tests.connectors.dcgm.faults import OK
from tests.connectors.dcgm.scraping import url

ANSWER = b'{"status": "success", "data": {"resultType": "vector", "result": []}}'


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def remote(monkeypatch):
    """Loopback stands for another host."""
    monkeypatch.setattr(proxy, "_NEVER_PROXIED", ())


@pytest.mark.parametrize(
    ("address", "exempt", "is_proxied"),
    [
        ("https://mimir.example", "", True),
        ("http://mimir.example", "", False),
        ("https://localhost:9090", "", False),
        ("https://[::1]:9090", "", False),
        ("https://mimir.example", "*", False),
        ("https://prom.monitoring.svc", "a.example, .SVC", False),
        ("https://prom.monitoring.svc", "*.svc", False),
        ("https://prom.monitoring.svc", "ing.svc,,", True),
        ("https://prom:9090", "prom:9090", False),
        ("https://prom:9090", "prom:80", True),
        ("https://10.96.0.7", "10.96.0.0/12", False),
        ("https://10.200.0.7", "10.96.0.0/12", True),
        ("https://[fd00::7]:9090", "[fd00::7]:9090", False),
    ],
)
def test_which_urls_are_proxied(monkeypatch, address, exempt, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", exempt)
    assert proxy.proxy_for(URL(address)) == (URL("http://proxy.example:3128") if is_proxied else None)


@pytest.mark.parametrize("text", ["socks5://u:hunter2@a:1080", "http://u:hunter2@a:port"])
def test_a_proxy_that_cannot_be_used(monkeypatch, text):
    monkeypatch.setenv("HTTP_PROXY", text)
    with pytest.raises(FallowError, match=r"^HTTP_PROXY must be a URL such as http://HOST:PORT$"):
        proxy.proxy_for(URL("http://prom"))


async def ask(address, **settings):
    api = PrometheusApi(DcgmSettings(), PrometheusSettings(url=address, **settings))
    async with api.session() as session:
        return await api.ask(session, "up", 0)


@pytest.mark.usefixtures("remote")
async def test_a_plain_query_goes_to_the_proxy_with_both_credentials(monkeypatch, serve_raw):
    seen = []

    async def handle(request):
        seen.append(tuple(request.headers[name] for name in ("Host", "Proxy-Authorization", "Authorization")))
        return web.Response(body=ANSWER)

    app, target = web.Application(), f"127.0.0.1:{await serve_raw()}"
    app.router.add_post("/api/v1/query", handle)
    async with TestServer(app) as server:
        monkeypatch.setenv("HTTP_PROXY", f"http://u:p@127.0.0.1:{server.port}")
        await ask(f"http://{target}", headers={"Authorization": "Bearer t"})
    assert seen == [(target, f"Basic {base64.b64encode(b'u:p').decode()}", "Bearer t")]


@pytest.mark.usefixtures("remote")
async def test_a_secure_query_goes_through_a_tunnel(monkeypatch, serve_raw, tmp_path):
    ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(path := tmp_path / "ca.pem")

    async def far_end(reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        await writer.start_tls(tls)
        await reader.readuntil(b"query=up")

    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(ANSWER)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{await serve_raw(OK, far_end, head, ANSWER)}")
    async with TestServer(web.Application()) as plain:
        assert (await ask(f"https://127.0.0.1:{plain.port}", ca_file=str(path))).data.result == []


@pytest.mark.usefixtures("remote")
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refusal_names_the_proxy_and_not_its_password(monkeypatch, serve_raw, scheme):
    port = await serve_raw(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
    monkeypatch.setenv(f"{scheme}_proxy", f"http://u:hunter2@127.0.0.1:{port}")
    with pytest.raises(ScrapeError, match=f"the proxy http://127.0.0.1:{port}") as raised:
        await ask(f"{scheme}://127.0.0.1:{port}")
    assert "HTTP 407" in str(raised.value) and "hunter2" not in str(raised.value)


async def test_a_scrape_goes_straight_to_the_pod(monkeypatch, serve_raw):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{await serve_raw(OK, b'proxy')}")
    address = url(await serve_raw(OK, b"pod"))
    with closing(Downloader(are_pods=True)) as downloader:
        assert [body async for ended in downloader.each([address], 30, 60) for _, body in ended] == [b"pod"]
