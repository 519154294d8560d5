"""A PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg

from tests.support import fetch
from tests.support.processes import Server, free_ports

_NOBODY = 65534


class Postgresql:
    def __init__(self, port, server):
        self.port, self.server = port, server
        self._numbers = count()

    def url(self, database, user="fallow"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    def new_schema(self):
        """Returns a URL that sees only it. It is much cheaper than a database."""
        name = f"ledger_{next(self._numbers)}"
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    def new_database(self):
        """Returns its URL."""
        name = f"ledger_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def run_postgresql(*, durable=False):
    (port,) = free_ports(1)
    programs = fetch.postgresql()
    with tempfile.TemporaryDirectory(prefix="fallow-postgresql-") as name:
        folder, user = Path(name), {}
        if os.geteuid() == 0:  # it refuses to run as root, and others may not be able to reach the checkout
            unused = shutil.ignore_patterns("include", "doc", "man", "terminfo", "locale", "*.a")
            programs = shutil.copytree(programs.parent, folder / "copy", symlinks=True, ignore=unused) / "bin"
            user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            os.chown(folder, _NOBODY, _NOBODY)
        options = {"cwd": folder, "env": {"TZ": "UTC0"}, **user}
        initdb = [programs / "initdb", "-D", "data", "-U", "fallow", "-A", "trust", "-E", "UTF8", "--no-sync"]
        # A language's collation, as in production, sorts otherwise than SQLite does.
        initdb += ["--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        done = subprocess.run(initdb, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        command += [] if durable else ["-F"]

        def is_ready():
            try:
                postgresql.execute("SELECT 1")
            except psycopg.OperationalError as error:
                raise OSError(error) from None
            return True

        # SIGQUIT is its crash, and unlike SIGKILL takes its children and its shared memory along.
        server = Server(command, folder / "server.log", is_ready, stop_signal=signal.SIGQUIT, **options)
        postgresql = Postgresql(port, server)
        with server:
            yield postgresql
