"""Notices a file whose lines are in other files too: a copy, or another version of the same export.

The parts of one export may share a few lines that look alike, so it takes most of a file's lines. Lines are
compared by what was used and not by what it cost, since a later version applies discounts afresh.
"""

from array import array
from collections import defaultdict
from pathlib import Path

import numpy as np

from connectors.bills.lines import Line
from schemas.errors import FallowError

MOST_HASHES = 2**20


class Repeats:
    def __init__(self) -> None:
        self._hashes: defaultdict[Path, array[int]] = defaultdict(lambda: array("q"))
        self._count = 0
        # A large bill is sampled by hash, so that a line is kept in every file or in none.
        self._one_in = 1

    def add(self, path: Path, line: Line) -> None:
        amount = line.quantity if line.resource and line.quantity else line.cost
        digest = hash((line.resource.lower(), line.start_ms, line.meter, line.share, amount))
        if not line.cost or digest % self._one_in:
            return
        self._hashes[path].append(digest)
        self._count += 1
        if self._count > MOST_HASHES:
            self._one_in *= 2
            for file, hashes in self._hashes.items():
                self._hashes[file] = array("q", {each for each in hashes if each % self._one_in == 0})
            self._count = sum(map(len, self._hashes.values()))

    def check(self) -> None:
        if len(self._hashes) < 2:
            return
        files = {path: np.unique(hashes) for path, hashes in self._hashes.items()}
        distinct, counts = np.unique(np.concatenate(list(files.values())), return_counts=True)
        for path, hashes in files.items():
            if 2 * np.count_nonzero(counts[distinct.searchsorted(hashes)] > 1) > len(hashes):
                shared = {each: np.isin(hashes, files[each]).sum() for each in files if each != path}
                raise FallowError(
                    f"{path} and {max(shared, key=shared.__getitem__)} have the same lines, which would "
                    "count twice. If they are versions of one export, give only the newest."
                )
