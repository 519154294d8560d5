"""Serves /metrics, /healthz and /readyz, from a thread, so that they answer while the event loop is busy."""

import asyncio
import logging
import selectors
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from importlib.metadata import version
from socketserver import ThreadingTCPServer
from threading import Thread

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from common import liveness, metrics, readiness
from common.errors import FallowError
from common.times import SECOND_MS
from common.words import printable
from connectors.clock import now_ms
from fallow.roles import Role
from schemas.settings.config import Settings

log = logging.getLogger(__name__)

_BEAT_SECONDS = 1


class Heartbeat:
    """Beats on the event loop, and is asked from another thread, which still runs when the loop does not."""

    def __init__(self, max_stall_seconds: float) -> None:
        self._max_stall_seconds = max_stall_seconds
        self._beat()

    def _beat(self) -> None:
        self._beat_at = time.monotonic()
        metrics.HEARTBEAT.set(now_ms())
        self._next = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def close(self) -> None:
        self._next.cancel()

    def trouble(self) -> str | None:
        stalled_seconds = time.monotonic() - self._beat_at
        return f"blocked for {stalled_seconds:.0f} s" if stalled_seconds > self._max_stall_seconds else None


def health_checks(heartbeat: Heartbeat) -> dict[str, str | None]:
    """Only what a restart may cure. It does nothing for a dependency that is down."""
    return {"loop": heartbeat.trouble() or liveness.trouble()}


def readiness_checks(heartbeat: Heartbeat) -> dict[str, str | None]:
    return health_checks(heartbeat) | readiness.troubles()


class Collector:
    def __init__(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._cluster = cluster
        self._heartbeat = heartbeat
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        troubles = readiness_checks(self._heartbeat)
        metrics.READY.replace({(check,): why is None for check, why in troubles.items()})
        # A worker that is cut off does not hear that the fleet's partition has gone to another.
        hidden = metrics.FLEET if troubles["loop"] or troubles.get("topics") else ()
        families = [family for each in metrics.ALL if each not in hidden and (family := _family(each))]
        for family in (*families, *self._process.collect()):
            family.samples = [
                sample._replace(labels={"cluster": self._cluster} | sample.labels)
                for sample in family.samples
            ]
            yield family


def _family(metric: metrics.Metric) -> Metric | None:
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family, time_ms = kind(metric.name, metric.help, labels=metric.labels), now_ms()
    for labels, value in sorted(metric.values.copy().items()):
        # A scraper's watermark is its next round, which is still to come.
        family.add_metric(labels, max(0, time_ms - value) / SECOND_MS if metric.kind == "age" else value)
    return family if family.samples else None


@contextmanager
def monitored(settings: Settings, roles: Collection[Role]) -> Iterator[str | None]:
    """Enter it on the event loop that it is to watch. Yields the listener's URL, if there is one."""
    metrics.BUILD.set(1, version("fallow"))
    for check in ("topics", *roles):
        readiness.fail(check, "starting")
    for role in roles:
        metrics.ROLES.set(1, role)
        metrics.DEAD_LETTERS.expect(role)
    with ExitStack() as stack:
        heartbeat = stack.enter_context(closing(Heartbeat(settings.monitoring.max_stall.seconds)))
        if server := _bind(settings, heartbeat):
            stack.enter_context(server)
            stop, stopped = map(stack.enter_context, socket.socketpair())
            (serving := Thread(target=server.serve_until, args=[stopped], daemon=True)).start()
            stack.callback(serving.join)
            stack.callback(stop.close)
            log.info("metrics are at %s/metrics, beside /healthz and /readyz", server.url())
        yield server.url() if server else None


def _bind(settings: Settings, heartbeat: Heartbeat) -> "_Server | None":
    if not settings.monitoring.enabled:
        return None
    host, port = settings.monitoring.address()
    try:
        return _Server(host, port, settings.cluster, heartbeat)
    except OSError as error:
        problem = f"cannot serve metrics and health on {_joined(host, port)}: {error.strerror}"
        if settings.monitoring.listen:
            raise FallowError(f"{problem}. Change --monitoring or monitoring.listen.") from error
        log.warning("%s. Going on without. --monitoring HOST:PORT picks another address.", problem)
        return None


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    timeout = 0  # `handle_request` must not wait for a client that has left

    def __init__(self, host: str, port: int, cluster: str, heartbeat: Heartbeat) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.heartbeat = heartbeat
        self.registry = CollectorRegistry()
        self.registry.register(Collector(cluster, heartbeat))
        super().__init__((host, port), _Handler)

    def serve_until(self, stopped: socket.socket) -> None:
        """Until that socket's other end closes. `serve_forever` would wake twice a second, to look."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            selector.register(stopped, selectors.EVENT_READ)
            while all(key.fileobj is self.socket for key, _ in selector.select()):
                self.handle_request()

    def url(self) -> str:
        return f"http://{_joined(*self.socket.getsockname()[:2])}"

    def handle_error(self, request: object, client_address: object) -> None:
        log.exception("a request for metrics or health failed")


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10  # seconds, so that a client that says nothing does not keep its thread

    def handle(self) -> None:
        with suppress(ConnectionError):  # a probe that has given up
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif troubles := self._checks(path):
            status = HTTPStatus.SERVICE_UNAVAILABLE if any(troubles.values()) else HTTPStatus.OK
            self._say(status, [f"{check}: {why or 'ok'}" for check, why in troubles.items()])
        else:
            self._say(HTTPStatus.NOT_FOUND, ["Here are /metrics, /healthz, /readyz and /readyz/CHECK."])

    def _checks(self, path: str) -> dict[str, str | None]:
        if path == "/healthz":
            return health_checks(self.server.heartbeat)
        every = readiness_checks(self.server.heartbeat)
        return {check: why for check, why in every.items() if path in ("/readyz", f"/readyz/{check}")}

    def _say(self, status: HTTPStatus, lines: list[str]) -> None:
        body = "".join(f"{printable(line)}\n" for line in lines).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
