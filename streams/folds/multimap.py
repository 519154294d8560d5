"""Sets of names by name, with no empty one kept."""

from collections.abc import Collection


class Multimap:
    def __init__(self) -> None:
        self._sets: dict[str, set[str]] = {}

    def add(self, key: str, name: str) -> None:
        self._sets.setdefault(key, set()).add(name)

    def discard(self, key: str, name: str) -> None:
        if names := self._sets.get(key):
            names.discard(name)
            if not names:
                del self._sets[key]

    def get(self, key: str) -> Collection[str]:
        return self._sets.get(key, ())

    def pop(self, key: str) -> Collection[str]:
        return self._sets.pop(key, ())
