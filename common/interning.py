"""Keeps one copy of what many objects have alike. So what has been shared may never be changed in place."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import force_setattr

T = TypeVar("T")

# These Pythons never free an interned string, so the name of each pod that has ever run would stay.
intern: Callable[[str], str] = str if (3, 12) <= sys.version_info < (3, 12, 7) else sys.intern
_encode = msgspec.json.Encoder().encode


def once(use: str, inputs: object, make: Callable[[], T]) -> T:
    """What was lately made of equal inputs for the same use, or else a new one."""
    kept: list[T] = _place(use, _encode(inputs))
    if not kept:
        kept.append(make())
    return kept[0]


def shared(use: str, value: T) -> T:
    return once(use, value, lambda: value)


def intern_fields(struct: msgspec.Struct, *names: str) -> None:
    """For `__post_init__`. One process has a pod's names in its connectors and in each of its folds."""
    for name in names:
        force_setattr(struct, name, intern(getattr(struct, name)))


def intern_values(texts: dict[str, str]) -> dict[str, str]:
    return {intern(key): intern(text) for key, text in texts.items()}


@lru_cache(maxsize=2048)
def _place(use: str, encoded: bytes) -> list[Any]:
    return []
