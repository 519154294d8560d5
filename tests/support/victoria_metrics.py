"""A single VictoriaMetrics server, with its default limits."""

from contextlib import contextmanager

from tests.support import fetch
from tests.support.processes import Server, free_ports, open_url


@contextmanager
def run_victoria_metrics(folder):
    """Gives its URL. What is written can be queried after `flush`."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [
        fetch.victoria_metrics(),
        f"-storageDataPath={folder}/data",
        "-retentionPeriod=50y",
        f"-httpListenAddr=127.0.0.1:{port}",
    ]
    with Server(command, folder / "victoria-metrics.log", lambda: open_url(f"{url}/health").read() == b"OK"):
        yield url


def flush(url):
    open_url(f"{url}/internal/force_flush").close()
