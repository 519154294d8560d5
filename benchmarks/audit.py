"""Times `fallow audit` over a simulated fleet in a real Prometheus: python -m benchmarks.audit"""

import argparse
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleet_history import CARDS, SimulatedNode
from common.times import HOUR_MS, format_time, parse_time
from tests.support import fetch
from tests.support.processes import Server, free_ports, open_url
from tests.support.remote_write import SCRAPE_MS, write_series

START_MS = parse_time("2026-03-02T00:00")
_SCRAPES_AT_ONCE = 3 * HOUR_MS // SCRAPE_MS  # Prometheus takes samples up to half a block out of order


@contextmanager
def prometheus(folder: Path) -> Iterator[str]:
    """Its limits on queries are the defaults."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    (folder / "prometheus.yml").write_text("{}")
    command = [
        fetch.prometheus(),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--storage.tsdb.retention.time=100y",
        *(f"--storage.tsdb.{end}-block-duration=8h" for end in ("min", "max")),
        f"--web.listen-address=127.0.0.1:{port}",
        "--web.enable-remote-write-receiver",
    ]
    with Server(command, folder / "log", lambda: bool(open_url(f"{url}/-/ready").read()), signal.SIGTERM):
        yield url


def load(url: str, gpus: int, hours: int) -> None:
    scrapes = hours * HOUR_MS // SCRAPE_MS
    nodes = [SimulatedNode(number, START_MS, scrapes) for number in range(gpus // CARDS)]
    for start in range(0, scrapes, _SCRAPES_AT_ONCE):
        print(f"loading: {start / scrapes:.0%}", end="\r", file=sys.stderr)
        for node in nodes:
            write_series(url, node.series(start, min(start + _SCRAPES_AT_ONCE, scrapes)))


def measure(url: str, hours: int, out: Path) -> str:
    period = ["--since", f"{hours}h", "--to", format_time(START_MS + hours * HOUR_MS)]
    command = [Path(sys.executable).with_name("fallow"), "audit", "--prometheus", url, *period, "--out", out]
    began, served = time.perf_counter(), _cpu_seconds(url)
    process = subprocess.Popen([*command, "--no-kubeconfig"])
    peak_bytes = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak_bytes = max(peak_bytes, _bound_pod_bytes(process.pid))
        time.sleep(0.1)
    _, status, usage = ended
    if status:
        sys.exit("the audit failed")
    peak_mib = max(peak_bytes, usage.ru_maxrss * 1024) / 2**20
    return (
        f"{time.perf_counter() - began:.0f} s, {peak_mib:.0f} MiB in all its processes. CPU time: "
        f"Fallow {usage.ru_utime + usage.ru_stime:.0f} s, the server {_cpu_seconds(url) - served:.0f} s"
    )


def _bound_pod_bytes(pid: int) -> int:
    """Of a process and all below it. What they share is counted for each."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return 0
    return pages * resource.getpagesize() + sum(
        _bound_pod_bytes(int(child)) for child in " ".join(lists).split()
    )


def _cpu_seconds(url: str) -> float:
    lines = open_url(f"{url}/metrics").read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("process_cpu_seconds_total"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1000)
    parser.add_argument("--hours", type=int, default=7 * 24)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep Prometheus's data for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / f"{options.gpus}-gpus-{options.hours}h"
        is_loaded = (folder / "loaded").exists()
        if folder.exists() and not is_loaded:
            sys.exit(f"{folder} was not loaded to the end. Remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        with prometheus(folder) as url:
            if not is_loaded:
                load(url, options.gpus, options.hours)
                (folder / "loaded").touch()
            figures = measure(url, options.hours, folder / "audit")
    print(f"audit of {options.gpus:,} GPUs over {options.hours} hours: {figures}")


if __name__ == "__main__":
    main()
