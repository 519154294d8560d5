"""Finds the rows and columns that a sheet of an xlsx file hides."""

import re
from typing import NamedTuple

_ROW, _COLUMN = (re.compile(rb"<(?:\w+:)?%s ([^<>]*)>" % tag) for tag in (b"row", b"col"))
_ATTRIBUTE = re.compile(rb"""(\w+)=["']([^"']*)""")
_FILTER = re.compile(
    rb'<(?:\w+:)?autoFilter [^<>]*ref="[A-Z]+(\d+):[A-Z]+(\d+)"[^<>]*>\s*<(?:\w+:)?filterColumn'
)


class Hidden(NamedTuple):
    by_hand: set[int]  # lines
    by_view: set[int]  # those that a filter or a closed group hides, which says nothing about their worth
    columns: list[range]


def hidden_in(xml: bytes) -> Hidden:
    hidden = Hidden(
        set(), set(), [range(int(it[b"min"]), int(it[b"max"]) + 1) for it in _hidden(_COLUMN, xml)]
    )
    found = _FILTER.search(xml)
    filtered = range(int(found[1]), int(found[2]) + 1) if found else range(0)
    for row in _hidden(_ROW, xml):
        line = int(row.get(b"r", 0))
        is_view = line in filtered or int(row.get(b"outlineLevel", 0))
        (hidden.by_view if is_view else hidden.by_hand).add(line)
    return hidden


def _hidden(tag: re.Pattern[bytes], xml: bytes) -> list[dict[bytes, bytes]]:
    described = (dict(_ATTRIBUTE.findall(text)) for text in tag.findall(xml) if b"hidden" in text)
    return [each for each in described if each.get(b"hidden") in (b"1", b"true")]
