"""Sets the allocators up for a command that passes many large arrays between threads, and soon ends."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_MIB = 2**20


def reuse_freed_memory() -> None:
    """Else a fifth of a large report's time goes on touching fresh pages. Call it before polars is loaded."""
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
