"""As much of protobuf's wire format as a remote read needs. Many messages are read side by side."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.records.columns import Bools, Ints

Bytes = NDArray[np.uint8]

_NUMBER, _SIZED = 0, 2  # wire types
_MOST_VARINT_BYTES = 10


class Fields(NamedTuple):
    """One row for each, in the order in which they lie in the data."""

    messages: Ints  # the index of the one that it is in
    numbers: Ints
    values: Ints  # a number's value, or else a size
    starts: Ints
    ends: Ints

    def numbered(self, number: int) -> "Fields":
        return self.where(self.numbers == number)

    def where(self, is_kept: Bools) -> "Fields":
        rows = np.flatnonzero(is_kept)
        return Fields._make(column.take(rows) for column in self)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _NUMBER) + _varint(value % 2**64)
    return _varint(number << 3 | _SIZED) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def varint_at(data: bytes | bytearray, at: int) -> tuple[int, int]:
    """It, and where it ends."""
    if at + 1 < len(data):  # nearly all have one byte or two
        if (low := data[at]) < 0x80:
            return low, at + 1
        if (high := data[at + 1]) < 0x80:
            return high << 7 | low & 0x7F, at + 2
    value = 0
    for place, byte in enumerate(data[at : at + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("a number has no end")


def varints(data: Bytes, starts: Ints) -> tuple[Ints, Ints]:
    """Those at `starts`, and where they end. The caller checks that."""
    last = data.take(starts, mode="clip").astype(np.int64)
    values, ends = last & 0x7F, starts + 1
    for place in range(1, _MOST_VARINT_BYTES):
        if not (goes_on := last >> 7).any():
            break
        last = data.take(ends, mode="clip") * goes_on
        values |= (last & 0x7F) << 7 * place
        ends += goes_on
    return values, ends


def past(data: Bytes, starts: Ints, ends: Ints, number: int) -> Ints:
    """Where each message goes on after the strings of that number with which it starts."""
    while (goes_on := (starts < ends) & (data.take(starts, mode="clip") == number << 3 | _SIZED)).any():
        sizes, after = varints(data, (starts + 1) * goes_on)
        if (goes_on & ((sizes < 0) | (sizes > ends - after))).any():
            raise ValueError("not a message of numbers and strings")
        starts = np.where(goes_on, after + sizes, starts)
    return starts


def fields(data: Bytes, starts: Ints, ends: Ints) -> Fields:
    """Of the messages that lie between those."""
    found, messages = [np.empty((len(Fields._fields), 0), np.int64)], np.arange(len(starts))
    while (left := starts < ends).any():
        messages, starts, ends = messages[left], starts[left], ends[left]
        tags, starts = varints(data, starts)
        values, starts = varints(data, starts)
        kinds = tags & 7
        sizes = values * (kinds == _SIZED)
        if not (((kinds == _NUMBER) | (kinds == _SIZED)) & (sizes >= 0) & (sizes <= ends - starts)).all():
            raise ValueError("not a message of numbers and strings")
        found.append(np.array([messages, tags >> 3, values, starts, starts := starts + sizes]))
    rows = np.hstack(found)
    return Fields._make(rows[:, rows[0].argsort(kind="stable")])
