"""Keeps one copy of what many objects have alike. So what has been shared may never be changed in place."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode


def once(use: str, inputs: object, make: Callable[[], T]) -> T:
    """What was lately made of equal inputs for the same use, or else a new one."""
    kept: list[T] = _place(use, _encode(inputs))
    if not kept:
        kept.append(make())
    return kept[0]


def shared(use: str, value: T) -> T:
    return once(use, value, lambda: value)


@lru_cache(maxsize=8192)
def _place(use: str, encoded: bytes) -> list[Any]:
    return []
