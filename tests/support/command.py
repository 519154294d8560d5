"""Runs the `fallow` command as a user would, and waits for what it does."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.forks import run_forked

FALLOW = Path(sys.executable).parent / "fallow"


def environment(**more):
    """Never the developer's own cluster or config, or a default port."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("FALLOW_", "KUBE"))}
    kept["FALLOW_DASHBOARD__LISTEN"] = "127.0.0.1:0"
    kept["FALLOW_MONITORING__LISTEN"] = "127.0.0.1:0"
    return kept | {"KUBECONFIG": os.devnull, "COLUMNS": "120"} | more


def fallow(*arguments, cwd=None, **variables):
    """Runs it to its end. A variable that is read as Python starts, such as TZ, needs `subprocess`."""
    return run_forked([FALLOW, *map(str, arguments)], cwd, environment(**variables), timeout_seconds=300)


@contextmanager
def running(log_file, *arguments):
    """Yields the process. Its output goes to `log_file`, and is printed for pytest to show on failure."""
    with log_file.open("ab") as log:
        command = [FALLOW, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=log_file.parent, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(f"--- {log_file.name}\n{log_file.read_text()[-3000:]}")


def write_config(folder, **settings):
    path = folder / "fallow.yaml"
    path.write_text(json.dumps(settings, default=str))
    return path


def eventually(look, what, patience_seconds=120):
    """Returns the first true result of `look()`. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + patience_seconds
    while True:
        start = time.monotonic()
        if found := look():
            return found
        assert start < deadline, f"gave up waiting for {what}"
        # A costly look, such as a command, would otherwise take a core from what it waits for.
        time.sleep(min(max(0.2, 3 * (time.monotonic() - start)), 2))
