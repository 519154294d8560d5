"""Exporters that serve only TLS, with a certificate that does not name their address."""

import socket
import ssl
from contextlib import closing

import pytest
import trustme

from common.errors import FallowError
from connectors.dcgm.exporters import downloader_for
from schemas.settings.config import DcgmSettings
from tests.connectors.dcgm.reading import directory_of
from tests.connectors.dcgm.scraping import card, exporter_pod, nodes_in, scraping, url
from tests.support.exporter import run_exporter

CA = trustme.CA()
GO_REFUSAL = b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n"


class LikeGo(ssl.SSLContext):
    """Answers a plain request as dcgm-exporter's server does, and counts those."""

    plain_requests = 0

    def wrap_socket(self, listener, **_):
        context = self

        class Listener:
            def accept(self):
                connection, address = listener.accept()
                if connection.recv(1, socket.MSG_PEEK) == b"G":
                    context.plain_requests += 1
                    with connection:
                        connection.recv(4096)
                        connection.sendall(GO_REFUSAL)
                    raise OSError
                return ssl.SSLContext.wrap_socket(context, connection, server_side=True), address

            def __getattr__(self, name):
                return getattr(listener, name)

        return Listener()


def serving(kind=ssl.SSLContext):
    context = kind(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert("dcgm-exporter").configure_cert(context)
    return context


async def fetch(downloader, address):
    ((_, body),) = [each async for ended in downloader.each([address], 30, 60) for each in ended]
    return body


async def test_a_discovered_pod_is_scraped_beside_a_plain_one(tmp_path, serve):
    with run_exporter(lambda: card("n1"), serving()) as port:
        ports = {"n1": port, "n4": serve(lambda: card("n4"))}
        pods = (exporter_pod(f"gpu/dcgm-exporter-{name}", name, port) for name, port in ports.items())
        async with scraping(tmp_path, directory_of(*pods)) as output:
            await output.until(lambda: nodes_in(output) == {"n1", "n4"})


async def test_plain_http_is_tried_only_once():
    with (
        run_exporter(lambda: ["a 1"], tls := serving(LikeGo)) as port,
        closing(downloader_for(DcgmSettings())) as downloader,
    ):
        assert [await fetch(downloader, url(port)) for _ in range(3)] == [b"a 1\n"] * 3
    assert tls.plain_requests == 1


@pytest.mark.parametrize(
    ("ca", "is_tls", "works"), [(CA, True, True), (trustme.CA(), True, False), (CA, False, False)]
)
async def test_with_a_ca_only_its_certificates_do(tmp_path, ca, is_tls, works):
    ca.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    with (
        run_exporter(lambda: ["a 1"], serving() if is_tls else None) as port,
        closing(downloader_for(DcgmSettings(ca_file=str(path)))) as downloader,
    ):
        assert (await fetch(downloader, url(port)) == b"a 1\n") == works


async def test_a_listed_url_is_verified_by_name_and_keeps_its_scheme(tmp_path):
    CA.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    with run_exporter(lambda: ["a 1"], serving(LikeGo)) as port:
        urls = [url(port), url(port).replace("http", "https")]
        with closing(downloader_for(DcgmSettings(urls=urls, ca_file=str(path)))) as downloader:
            plain, secure = [str(await fetch(downloader, each)) for each in urls]
    assert plain == "HTTP 400" and "subject name" in secure


async def test_a_pod_that_wants_a_clients_certificate_says_both_reasons():
    (tls := serving(LikeGo)).verify_mode = ssl.CERT_REQUIRED
    with run_exporter(list, tls) as port, closing(downloader_for(DcgmSettings())) as downloader:
        assert str(await fetch(downloader, url(port))).startswith("HTTP 400; and over TLS: ")


def test_a_ca_file_that_cannot_be_read(tmp_path):
    with pytest.raises(FallowError, match=r"dcgm\.ca_file"):
        downloader_for(DcgmSettings(ca_file=str(tmp_path / "none.pem")))
