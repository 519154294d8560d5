"""Forks `fallow` commands from a process that has loaded the libraries, which is most of a short one's cost.

Each command is still a process of its own: it imports Fallow's modules as it would otherwise, and ends as
any Python program does.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from fallow import cli

# Not polars, which starts threads, nor those that Fallow prepares before it imports them.
_PRELOADED = """
    aiohttp aiokafka.admin alembic.command jinja2 numpy openpyxl prometheus_client psycopg pygal
    rich.progress sqlalchemy.dialects.postgresql sqlalchemy.dialects.sqlite
"""

_idle_servers = []


def run_forked(command, cwd, env, timeout_seconds):
    """As `subprocess.run` with the output captured as text. At the timeout, SIGALRM ends the command."""
    try:
        server = _idle_servers.pop()
    except IndexError:
        server = _start_server(env)
    with TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        request = [command, Path(cwd or ".").absolute(), env, timeout_seconds, outputs]
        print(json.dumps(request, default=str), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        _idle_servers.append(server)
        return subprocess.CompletedProcess(command, status, *(path.read_text() for path in outputs))


def _start_server(env):
    # With -P, as for an installed command, the working folder is not searched for modules.
    command = [sys.executable, "-P", __file__]
    server = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def _serve():
    """Returns in each child, with its request."""
    gc.disable()
    for name in _PRELOADED.split():
        importlib.import_module(name)
    with redirect_stdout(None):  # Typer loads much when it first parses
        cli.app(["--version"], standalone_mode=False)
    gc.freeze()  # or a child's collections would copy every page
    gc.enable()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _become(command, cwd, env, timeout_seconds, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        with Path(path).open("w" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.alarm(timeout_seconds)
    sys.argv = command
    cli.main()


if __name__ == "__main__":
    _become(*_serve())
