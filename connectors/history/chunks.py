"""Unpacks the XOR chunks in which Prometheus stores samples.

A chunk is a stream of bits that must be read from its start. So thousands are read side by side, and each
step of Python takes one sample from all of them. The format is that of Prometheus's tsdb/chunkenc/xor.go.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from connectors.history.protobuf import Bytes, varints
from schemas.records.columns import Bools, Floats, Ints

Words = NDArray[np.uint64]

_MOST_QUIET_BYTES = 32  # of a chunk's usual 120 samples
_STALE, _NAN = 0x7FF0000000000002, 0x7FF8000000000000

# A time is coded as the change in the interval. By its first four bits: how many say its size, and that size.
_TIME_HEAD_BITS = np.repeat([1, 2, 3, 4, 4], [8, 4, 2, 1, 1])
_TIME_BITS = np.repeat([0, 14, 17, 20, 64], [8, 4, 2, 1, 1])

# A value is coded as the bits in which it differs from the last. It starts with 0 if there are none, with 10
# if they lie in the last window, or with 11 and a new window's 5 bits of offset and 6 of width.
_HEADS = np.arange(1 << 13)
_SAME_WINDOW, _NEW_WINDOW = 0b10, 0b11
_VALUE_HEAD_BITS = np.array([1, 1, 2, 13])[_HEADS >> 11]
_OFFSETS = (_HEADS >> 6 & 31).astype(np.uint64)
_WIDTHS = np.where(_HEADS >> 11 == _NEW_WINDOW, (_HEADS - 1) % 64 + 1, 0)
_MASKS = ~(~np.uint64(0) >> _WIDTHS.astype(np.uint64))


class Samples(NamedTuple):
    """One row for each."""

    series: Ints  # its index
    times_ms: Ints
    values: Floats


class _Heads(NamedTuple):
    """What each chunk starts with."""

    time_ms: Ints
    value: Words
    interval_ms: Ints
    bit: Ints  # where the rest starts
    is_even: Bools  # the rest is all zeros: the value and the interval stay the same


class Chunks:
    """Its `len` is the number of samples."""

    def __init__(self, data: Bytes, series: Ints, starts: Ints, ends: Ints) -> None:
        """Each chunk is of one of the `series`, and lies in `data` between one of the `starts` and `ends`."""
        counts = data.take(starts, mode="clip").astype(np.int64) << 8 | data.take(starts + 1, mode="clip")
        # A sample takes two bits at least, so a few bytes cannot ask for much memory.
        if (counts > 4 * (ends - starts)).any():
            raise ValueError("a chunk is too short for its samples")
        self._data, self._series, self._counts, self._starts, self._ends = data, series, counts, starts, ends

    def __len__(self) -> int:
        return int(self._counts.sum())

    @property
    def size_bytes(self) -> int:
        return len(self._data)

    def by_series(self, samples: int) -> Iterator["Chunks"]:
        """In parts of about so many samples, with all of a series in one."""
        firsts = np.flatnonzero(np.diff(self._series, prepend=-1))
        _, cuts = np.unique(self._counts.cumsum()[firsts] // samples, return_index=True)
        for low, high in pairwise([*firsts[cuts].tolist(), None]):
            starts, ends = self._starts[low:high], self._ends[low:high]
            yield Chunks(
                self._data[starts[0] : ends[-1]], self._series[low:high], starts - starts[0], ends - starts[0]
            )

    def samples(self) -> Samples:
        """In the order of the chunks."""
        return self._unpacked(self._heads(), self._counts)

    def outline(self, most_step_ms: int) -> tuple[Samples, Ints]:
        """Without the inner samples of chunks that repeat one value in even steps of at most that length.

        The second array has that step for the last sample of such a chunk, and otherwise 0.
        """
        heads = self._heads()
        is_cut = heads.is_even & (self._counts > 2) & (heads.interval_ms <= most_step_ms)
        counts = np.where(is_cut, 2, self._counts)
        samples, lasts = self._unpacked(heads, counts), counts.cumsum()[is_cut] - 1
        steps_ms = np.zeros(len(samples.series), np.int64)
        steps_ms[lasts] = heads.interval_ms[is_cut]
        samples.times_ms[lasts] += steps_ms[lasts] * (self._counts[is_cut] - 2)
        return samples, steps_ms

    def _heads(self) -> _Heads:
        data = self._data
        zigzag, at = varints(data, self._starts + 2)
        value = data.take(at[:, None] + np.arange(8), mode="clip").view(">u8").ravel().astype(np.uint64)
        interval_ms, after = varints(data, at + 8)
        after = np.where(self._counts > 1, after, at + 8)
        if (after > self._ends)[self._counts > 0].any():
            raise ValueError("a chunk is too short for its samples")
        edges = np.stack([np.minimum(after, self._ends), self._ends], axis=1).ravel()
        is_even = (self._counts <= 1) | (np.maximum.reduceat(np.append(data, np.uint8(0)), edges)[::2] == 0)
        return _Heads(zigzag >> 1 ^ -(zigzag & 1), value, interval_ms, 8 * after, is_even)

    def _unpacked(self, heads: _Heads, counts: Ints) -> Samples:
        """So many samples of each chunk. All are first taken to be even, and the others then read."""
        rows, values = counts.cumsum() - counts, np.repeat(heads.value, counts)
        times_ms = np.repeat(heads.interval_ms, counts) * np.arange(len(values))
        times_ms += np.repeat(heads.time_ms - heads.interval_ms * rows, counts)

        order = np.flatnonzero(~heads.is_even)
        skipped = self._repeats(heads.bit[order], counts[order])
        # The longest first, so that those with samples left are always the first few.
        ranks = np.argsort(skipped - counts[order], kind="stable")
        order, skipped = order[ranks], skipped[ranks]
        rows, left, value = rows[order] + skipped, counts[order] - skipped, heads.value[order]
        interval_ms, bit = heads.interval_ms[order], heads.bit[order] + 2 * skipped
        time_ms = heads.time_ms[order] + interval_ms * skipped
        reached, window = bit, np.zeros(len(order), np.int64)
        words = (
            np.append(self._data, np.zeros(-len(self._data) % 8 + 8, np.uint8)).view(">u8").astype(np.uint64)
        )
        for step in range(1, left.max(initial=0)):
            if left[len(rows) - 1] == step:
                lanes = np.count_nonzero(left > step)
                rows, time_ms, value = rows[:lanes], time_ms[:lanes], value[:lanes]
                interval_ms, bit, window = interval_ms[:lanes], bit[:lanes], window[:lanes]
            ahead = _take_intervals(words, bit, interval_ms) if step > 1 else _bits_at(words, bit)
            _take_values(words, bit, ahead, window, value)
            time_ms += interval_ms
            rows += 1
            times_ms[rows], values[rows] = time_ms, value
        if (reached > 8 * self._ends[order]).any():
            raise ValueError("a chunk is too short for its samples")
        values[values == _STALE] = _NAN  # arithmetic on that one raises a warning
        return Samples(np.repeat(self._series, counts), times_ms, values.view(np.float64))

    def _repeats(self, bit: Ints, counts: Ints) -> Ints:
        """How many samples to pass over, since they and the next take two zeros each and change nothing."""
        ahead = self._data.take(bit[:, None] // 8 + np.arange(_MOST_QUIET_BYTES), mode="clip")
        repeats: Ints = np.maximum(np.minimum(4 * (ahead != 0).argmax(axis=1), counts - 1) - 1, 0)
        return repeats


def _take_intervals(words: Words, bit: Ints, interval_ms: Ints) -> Words:
    """Moves `bit` and `interval_ms` on. Returns the bits that follow."""
    ahead = _bits_at(words, bit)
    uneven = (ahead.view(np.int64) < 0).nonzero()[0]
    kinds = (ahead[uneven] >> 60).view(np.int64)
    ahead <<= 1
    bit += 1
    if len(uneven):
        start, size = bit[uneven] - 1 + _TIME_HEAD_BITS[kinds], _TIME_BITS[kinds]
        change = (_bits_at(words, start) >> (64 - size).view(np.uint64)).view(np.int64)
        # Not quite two's complement: the value halfway up is positive.
        interval_ms[uneven] += change - np.where((size < 64) & (change > 1 << size - 1), 1 << size, 0)
        bit[uneven] = start + size
        ahead[uneven] = _bits_at(words, start + size)
    return ahead


def _take_values(words: Words, bit: Ints, ahead: Words, window: Ints, value: Words) -> None:
    """Moves `bit`, `window` and `value` on. `ahead` has the bits at `bit`."""
    head = (ahead >> 51).view(np.int64)
    kind = head >> 11
    bit += _VALUE_HEAD_BITS.take(head)
    window += (head - window) * (kind == _NEW_WINDOW)
    used = window * (kind >= _SAME_WINDOW)
    value ^= (_bits_at(words, bit) & _MASKS.take(used)) >> _OFFSETS.take(used)
    bit += _WIDTHS.take(used)


def _bits_at(words: Words, bit: Ints) -> Words:
    """The 64 from each of those on."""
    word, shift = bit >> 6, (bit & 63).view(np.uint64)
    return words.take(word, mode="clip") << shift | words[1:].take(word, mode="clip") >> 64 - shift
