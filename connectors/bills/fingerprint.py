"""Which lines a file has, so that a further part of an export can be told from another version of it."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from connectors.bills.lines import BillLine

Name = TypeVar("Name")

MOST_OTHER_LINES = 2**14


@dataclass
class Fingerprint:
    """All lines that are of GPUs, and a sample of the others.

    The sample is taken by hash, so that a line is kept in every file or in none. Lines are known by what was
    used and when, and not by their amounts, which a later version changes.
    """

    keys: NDArray[np.int64]
    is_of_gpus: NDArray[np.bool_]
    one_in: int

    @classmethod
    def of_all(cls, prints: Sequence[Self]) -> Self:
        keys, marks = (
            np.concatenate([getattr(each, name) for each in prints]) for name in ("keys", "is_of_gpus")
        )
        return cls(keys, marks, max(each.one_in for each in prints))

    @classmethod
    def repeated(cls, prints: Mapping[Name, Self]) -> list[Name]:
        """Those that have most of their lines in the others too."""
        one_in = max(each.one_in for each in prints.values())
        kept = {name: each.keys[each.is_of_gpus | (each.keys % one_in == 0)] for name, each in prints.items()}
        keys, counts = np.unique(np.concatenate(list(kept.values())), return_counts=True)
        return [
            name for name, own in kept.items() if 2 * (counts[keys.searchsorted(own)] > 1).sum() > len(own)
        ]

    def overlaps(self, other: Self) -> bool:
        """The parts of one export may share a few other lines that look alike, such as those of tax."""
        found, marks = self._found_in(other)
        return bool(found[marks].any()) or self.is_mostly_in(other) or other.is_mostly_in(self)

    def is_mostly_in(self, other: Self) -> bool:
        found, _ = self._found_in(other)
        return bool(2 * found.sum() > len(found))

    def is_within(self, other: Self) -> bool:
        found, marks = self._found_in(other)
        return bool(found[marks].all() and 2 * found.sum() > len(found))

    def _found_in(self, other: Self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        kept = self.is_of_gpus | (self.keys % max(self.one_in, other.one_in) == 0)
        return np.isin(self.keys[kept], other.keys), self.is_of_gpus[kept]

    def packed(self) -> list[Any]:
        return [self.keys.astype("<i8").tobytes(), self.is_of_gpus.tobytes(), self.one_in]

    @classmethod
    def unpacked(cls, keys: bytes, marks: bytes, one_in: int) -> Self:
        return cls(np.frombuffer(keys, "<i8"), np.frombuffer(marks, np.bool_), one_in)


class Fingerprinter:
    def __init__(self) -> None:
        self.digest = 0  # of all lines with their amounts, in any order
        self._of_gpus, self._others, self._one_in = array("q"), set[int](), 1

    def add(self, line: BillLine, cost_nanos: int, billed_nanos: int, *, is_of_gpus: bool) -> None:
        # No end: that of a month's line moves on while the month lasts.
        resource = line.project + line.instance if line.instance else line.resource.lower()
        name = f"{line.kind.name}|{resource}|{line.start_ms}|{line.meter}|{line.share}"
        name += "" if line.resource else line.account
        amounts = f"{line.end_ms}|{cost_nanos}|{billed_nanos}|{line.used_ms}|{line.covered.normalize()}"
        self.digest += _hash(f"{name}|{amounts}")
        if is_of_gpus and (cost_nanos or line.instance):
            self._of_gpus.append(_hash(name))
        elif cost_nanos and (key := _hash(name)) % self._one_in == 0:
            self._others.add(key)
            if len(self._others) > MOST_OTHER_LINES:
                self._one_in *= 2
                self._others = {each for each in self._others if each % self._one_in == 0}

    def finish(self) -> Fingerprint:
        of_gpus = np.unique(np.array(self._of_gpus, np.int64))
        keys = np.concatenate([of_gpus, np.array(sorted(self._others), np.int64)])
        return Fingerprint(keys, np.arange(len(keys)) < len(of_gpus), self._one_in)


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)
