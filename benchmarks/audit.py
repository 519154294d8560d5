"""Times `fallow audit` over a simulated fleet in a real Prometheus: python -m benchmarks.audit"""

import argparse
import compileall
import filecmp
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import Request

import polars as pl

from benchmarks.fleet_history import SHAPES, Shape, simulated_fleet
from common.times import HOUR_MS, format_time, parse_time
from fallow.offline.replay import ADVICE, EVENTS, LEDGER
from tests.support import fetch
from tests.support.processes import Server, free_ports, open_url
from tests.support.remote_write import SCRAPE_MS, write_series

START_MS = parse_time("2026-03-02T00:00")
_SCRAPES_AT_ONCE = 3 * HOUR_MS // SCRAPE_MS  # Prometheus takes samples up to half a block out of order
_USUAL_QUERY = 'avg_over_time(DCGM_FI_DEV_GPU_UTIL{pod!="", namespace!="gpu-operator"}[10m]) < 5'
_TICK_SECONDS = 0.01  # in which a process's CPU time is counted
_TREE = Path(__file__).parents[1]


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


def load(url: str, gpus: int, hours: int, shape: Shape) -> None:
    scrapes = hours * HOUR_MS // SCRAPE_MS
    nodes = simulated_fleet(gpus, START_MS, scrapes, shape)
    for start in range(0, scrapes, _SCRAPES_AT_ONCE):
        print(f"loading: {start / scrapes:.0%}", end="\r", file=sys.stderr)
        for node in nodes:
            if series := list(node.series(start, min(start + _SCRAPES_AT_ONCE, scrapes))):
                write_series(url, series)


class Cost(NamedTuple):
    seconds: float
    server_cpu_seconds: float
    own_cpu_seconds: float = 0
    peak_mib: float = 0

    @property
    def cpu_seconds(self) -> float:
        return self.server_cpu_seconds + self.own_cpu_seconds

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s, {self.peak_mib:.0f} MiB in all its processes. CPU time: "
            f"Fallow {self.own_cpu_seconds:.1f} s, the server {self.server_cpu_seconds:.1f} s"
        )


def measure(url: str, hours: int, out: Path, tree: Path = _TREE) -> Cost:
    """Audits with the source in `tree`."""
    period = ["--since", f"{hours}h", "--to", format_time(START_MS + hours * HOUR_MS)]
    command = [Path(sys.executable).with_name("fallow"), "audit", "--prometheus", url, *period, "--out", out]
    variables = os.environ | {"PYTHONPATH": str(tree)}
    began, served = time.perf_counter(), _cpu_seconds(url)
    process = subprocess.Popen([*command, "--no-kubeconfig"], env=variables, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak_bytes = max(peak_bytes, _resident_bytes(process.pid))
        time.sleep(0.1)
    _, status, usage = ended
    if status:
        sys.exit("the audit failed")
    seconds, peak_mib = time.perf_counter() - began, max(peak_bytes, usage.ru_maxrss * 1024) / 2**20
    return Cost(seconds, _cpu_seconds(url) - served, usage.ru_utime + usage.ru_stime, peak_mib)


def range_query(url: str, hours: int) -> Cost:
    """The median of three. The answer is received, neither compressed nor parsed."""
    period = {"start": format_time(START_MS), "end": format_time(START_MS + hours * HOUR_MS), "step": "1m"}
    form, costs = urlencode({"query": _USUAL_QUERY, **period}).encode(), []
    for _ in range(3):
        began, served = time.perf_counter(), _cpu_seconds(url)
        with open_url(Request(f"{url}/api/v1/query_range", form), timeout=600) as answer:
            answer.read()
        costs.append(Cost(time.perf_counter() - began, max(_cpu_seconds(url) - served, _TICK_SECONDS)))
    return sorted(costs)[1]


def compare(commit: str, url: str, hours: int, out: Path, now: Cost) -> None:
    """`out` has the outputs of the audit that cost `now`."""
    with tempfile.TemporaryDirectory() as scratch:
        tree, its_out = Path(scratch), Path(scratch) / "out"
        archive = subprocess.run(["git", "archive", commit], cwd=_TREE, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "x", "-C", tree], input=archive.stdout, check=True)
        compileall.compile_dir(tree, rx=re.compile("/tests/"), quiet=1)  # or its time would include that
        then = measure(url, hours, its_out, tree)
        _, unlike, _ = filecmp.cmpfiles(out, its_out, (EVENTS, ADVICE), shallow=False)
        # Columns may have been added since.
        ours, theirs = (pl.read_csv(each / LEDGER, infer_schema=False) for each in (out, its_out))
        unlike += [] if ours.select(theirs.columns).equals(theirs) else [LEDGER]
    print(
        f"at {commit}: {then}\n"
        f"  now {then.seconds / now.seconds:.1f} times as fast, {then.cpu_seconds / now.cpu_seconds:.1f} by "
        f"CPU time, in {now.peak_mib / then.peak_mib:.2f} of the memory. "
        f"Outputs that differ: {', '.join(unlike) or 'none'}"
    )


def _resident_bytes(pid: int) -> int:
    """Of a process and all below it. What they share is counted for each."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return 0
    return pages * resource.getpagesize() + sum(
        _resident_bytes(int(child)) for child in " ".join(lists).split()
    )


def _cpu_seconds(url: str) -> float:
    lines = open_url(f"{url}/metrics").read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("process_cpu_seconds_total"))


def _await_rest(url: str) -> None:
    """Prometheus may still be compacting what it was given."""
    before = -1.0
    while (now := _cpu_seconds(url)) - before > 0.1:
        before = now
        time.sleep(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1000)
    parser.add_argument("--hours", type=int, default=7 * 24)
    parser.add_argument("--shape", choices=SHAPES, default="usual")
    parser.add_argument("--against", metavar="COMMIT", help="also audit the same data as that commit did")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep Prometheus's data for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / f"{options.gpus}-gpus-{options.hours}h-{options.shape}"
        is_loaded = (folder / "loaded").exists()
        if folder.exists() and not is_loaded:
            sys.exit(f"{folder} was not loaded to the end. Remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        with prometheus(folder) as url:
            if not is_loaded:
                load(url, options.gpus, options.hours, SHAPES[options.shape])
                (folder / "loaded").touch()
            _await_rest(url)
            query, audit = range_query(url, options.hours), measure(url, options.hours, folder / "audit")
            print(
                f"audit of {options.gpus:,} GPUs over {options.hours} hours, {options.shape}: {audit}\n"
                f"one range query: {query.seconds:.2f} s, CPU time {query.cpu_seconds:.2f} s\n"
                f"  the audit takes {audit.seconds / query.seconds:.1f} times as long, and "
                f"{audit.cpu_seconds / query.cpu_seconds:.1f} times the CPU"
            )
            if options.against:
                compare(options.against, url, options.hours, folder / "audit", audit)


if __name__ == "__main__":
    main()
