"""A disk that can be filled: a small tmpfs where one may be mounted, and elsewhere a limit on file size."""

import errno
import os
import resource
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress

_TMPFS_MIB = 128


class Tmpfs:
    name = f"a tmpfs of {_TMPFS_MIB} MiB"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, _role):
        # SQLite writes over the old frames of its log, and would need no new page for a long while.
        for path in self.folder.glob("*.db"):
            with closing(sqlite3.connect(path, timeout=1)) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        filler = self.folder / "filler"
        try:
            with filler.open("wb", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(2**20))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
            yield
        finally:
            filler.unlink()


class SizeLimit:
    name = "a file-size limit of 0 on the process"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, role):
        def limit(size_bytes):
            with suppress(ProcessLookupError):
                resource.prlimit(role.process.pid, resource.RLIMIT_FSIZE, (size_bytes, hard))

        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        role.on_start = lambda: limit(0)
        limit(0)
        try:
            yield
        finally:
            role.on_start = lambda: None
            limit(soft)


@contextmanager
def small_disk(folder, *, may_mount):
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={_TMPFS_MIB}m", "tmpfs", folder]
    if not may_mount or os.geteuid() != 0 or subprocess.run(command, capture_output=True).returncode:
        yield SizeLimit(folder)
        return
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
