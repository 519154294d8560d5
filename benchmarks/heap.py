"""Where this process's memory is, by the allocators' own counts. It needs CPython on glibc."""

import _sqlite3
import ctypes
import os
import re
import sys
import tempfile
from typing import NamedTuple

from benchmarks.connector import bound_pod_mb


class _Mallinfo2(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


class Heap(NamedTuple):
    """In bytes."""

    in_use: int  # by Python and its libraries, but for SQLite
    sqlite: int  # most of which is its page caches
    spare: int  # freed, and kept by the allocators for the next peak
    resident: int


def heap():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    sqlite_used = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_memory_used
    mallinfo2.restype, sqlite_used.restype = _Mallinfo2, ctypes.c_int64
    malloc, sqlite, small = mallinfo2(), sqlite_used(), _small_objects()
    return Heap(
        in_use=small["# bytes in allocated blocks"] + malloc.uordblks + malloc.hblkhd - sqlite,
        sqlite=sqlite,
        spare=small["# bytes in available blocks"] + small["unused pools"] + malloc.fordblks,
        resident=round(bound_pod_mb() * 1e6),
    )


def _small_objects():
    """The figures of Python's own allocator, which it gives only as text on standard error."""
    with tempfile.TemporaryFile("w+") as file:
        standard_error = os.dup(2)
        os.dup2(file.fileno(), 2)
        sys._debugmallocstats()
        os.dup2(standard_error, 2)
        os.close(standard_error)
        file.seek(0)
        found = re.findall(r"(# bytes in \w+ blocks|unused pools).*= +([\d,]+)", file.read())
    return {name: int(count.replace(",", "")) for name, count in found}
