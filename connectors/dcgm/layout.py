"""Reads an exporter's scrape by where the values were in its last one.

Until a pod comes or goes, an exporter prints the same lines in the same order, with other numbers.
Checking that they are the same is several times cheaper than taking them apart. When a pod does come or go,
the lines usually stay in their places, and only its cards' labels are read again.
"""

import io
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import count
from math import nan
from operator import add, itemgetter
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from msgspec import Raw, Struct, structs
from numpy.typing import NDArray

from connectors.dcgm import limits
from connectors.dcgm.exposition import SeriesOf, faulty_series, parse_exposition, read_series
from connectors.dcgm.fields import FAULTS
from connectors.dcgm.limits import ScrapeError
from connectors.dcgm.samples import Samples
from connectors.dcgm.series import Series
from connectors.dcgm.unread import kind_of
from connectors.dcgm.vendors.vendor import Field
from schemas.records.columns import Floats
from schemas.records.samples import SIGNALS, Reading, Scrape, Signal, Values, one_for_each_device

T = TypeVar("T")


class _Shape(Struct, frozen=True, weakref=True, dict=True):
    """What exporters with the same fields and as many devices have in common."""

    starts: tuple[bytes, ...]  # how each line must begin
    used: tuple[int, ...]  # the lines whose values are read, series by series
    unlike: tuple[int, ...]  # the first used line with each label set
    alike: tuple[int, ...]  # for each used line, which of those has its labels
    watched: tuple[int, ...]  # the lines that may tell of a fault, which must stay the same, value and all
    unread: tuple[str, ...]  # the metrics that seem to be another accelerator's
    fields: tuple[Field, ...]  # of the used lines
    signals: tuple[tuple[Signal, ...], ...]  # for each series
    is_plain: bool  # whether each used line gives its series a signal of its own
    has_one_series_a_device: bool  # in the devices' order, each with one label set and no fault
    rivals: tuple[tuple[int, int], ...]  # pairs of used lines; the first takes the higher of their values
    cells: tuple[int, ...]  # for each of a Scrape's values, which of the used lines has it, or -1

    @cached_property
    def joined_starts(self) -> bytes:
        return b"".join(self.starts)

    @cached_property
    def join_starts(self) -> Callable[..., bytes]:
        """Cuts each line to its start's length, with no object for the piece."""
        return struct.Struct("".join(f"{len(start)}s" for start in self.starts)).pack

    @cached_property
    def used_starts(self) -> tuple[bytes, ...]:
        return _pick(self.starts, self.used)

    @cached_property
    def scales(self) -> tuple[Floats, Floats]:
        """Each used line's full scale, and its highest value."""
        return np.array([it.full_scale for it in self.fields]), np.array([it.highest for it in self.fields])

    @cached_property
    def cell_places(self) -> NDArray[np.intp]:
        return np.array(self.cells)


class _Layout(Struct, gc=False):
    shape: _Shape
    series: tuple[Series, ...]
    # Of each unlike label set, and of the watched lines. The text would be most of the connector's memory.
    hashes: tuple[int, ...]
    devices: Raw | None  # as a Scrape has them, unless a value was out of range


_SHAPES: WeakValueDictionary[tuple[object, ...], _Shape] = WeakValueDictionary()
_ABSENT = np.array([nan])
# A card has dozens of engines, with a line each. They are one device, and count as one label set.
_ENGINE = re.compile(r',xcc_index="\d+"(?=,|$)')


class ExporterParser:
    """For one exporter. Within the limits, it gives exactly the values that `parse_exposition` would."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self._fields = fields
        self._layout: _Layout | None = None

    def scrape(self, body: bytes, node: str, time_ms: int) -> Scrape | None:
        """Straight from lines to a record, with no object for a device. None if the body needs `parse`."""
        layout = self._layout
        if not (layout and layout.devices and (raws := _raws_by(layout, _lines_of(body)))):
            return None
        if (values := _scaled(layout.shape, raws)) is None:
            layout.devices = None  # a value that is out of range usually stays so
            return None
        for kept, other in layout.shape.rivals:
            if values[other] > values[kept]:
                values[kept] = values[other]
        cells = np.concatenate((values, _ABSENT))[layout.shape.cell_places]
        return Scrape(time_ms, node, layout.devices, cells.astype("<f8", copy=False).tobytes())

    def parse(self, body: bytes, samples: Samples) -> None:
        """Raises ScrapeError for a body past a limit."""
        lines = _lines_of(body)
        if self._layout and (raws := _raws_by(self._layout, lines)):
            _add(self._layout, raws, samples)
            for name in self._layout.shape.unread:
                samples.pass_over(name)
            return
        if body.startswith(b"\x1f\x8b"):
            raise ScrapeError("malformed", "the answer is compressed, which was not asked for")
        self._layout, series_of = None, _Census().series_of
        texts = body.decode(errors="replace").split("\n")
        try:
            parse_exposition(texts, self._fields, samples, series_of=series_of)
        except _CrowdedError as error:
            raise ScrapeError("series", str(error)) from None
        self._layout = _learn(lines, texts, self._fields, series_of)


class _CrowdedError(Exception):
    """No ValueError, which would cost only its line."""


class _Census:
    """The label sets of one scrape. Nothing outlasts it, so pods that have gone take no memory."""

    def __init__(self) -> None:
        self._known: dict[str, Series | None] = {}
        self._chars = 0

    def series_of(self, labels: str) -> Series | None:
        key = labels if labels in self._known else _ENGINE.sub("", labels)
        if key not in self._known:
            self._chars += len(labels)
            if len(self._known) >= limits.MAX_SERIES:
                raise _CrowdedError(f"the answer has more than {limits.MAX_SERIES:,} label sets")
            if self._chars > limits.MAX_SERIES_CHARS:
                raise _CrowdedError(f"the answer's label sets pass {limits.MAX_SERIES_CHARS:,} characters")
            self._known[key] = read_series(labels)
        return self._known[key]


def _lines_of(body: bytes) -> list[bytes]:
    # A line takes at least a byte, so only a large body needs its lines counted first.
    if len(body) > limits.MAX_BODY_LINES and body.count(b"\n") > limits.MAX_BODY_LINES:
        raise ScrapeError("size", f"the answer is longer than {limits.MAX_BODY_LINES:,} lines")
    return io.BytesIO(body).readlines()  # several times faster than `split`


def _raws_by(layout: _Layout, lines: list[bytes]) -> list[float] | None:
    """The used lines' numbers, or None if the lines do not fit. Each step runs in C, over all at once."""
    shape = layout.shape
    if len(lines) != len(shape.starts) or shape.join_starts(*lines) != shape.joined_starts:
        return None
    try:
        label_sets = _label_sets(lines, shape.starts, shape.unlike)
        heads = map(add, shape.used_starts, _pick(label_sets, shape.alike))
        # A line with other labels keeps its head, and so is no number.
        raws = list(map(float, map(bytes.removeprefix, _pick(lines, shape.used), heads)))
        hashes = _hashes(label_sets, lines, shape)
        return raws if hashes == layout.hashes or _follow_holders(layout, label_sets, lines, hashes) else None
    except ValueError:
        return None


def _follow_holders(
    layout: _Layout, label_sets: Sequence[bytes], lines: list[bytes], hashes: tuple[int, ...]
) -> bool:
    """Brings the layout up to date, if each device has one label set and nothing but its holder is new."""
    shape = layout.shape
    if not shape.has_one_series_a_device or _tells_of_fault(_pick(lines, shape.watched)):
        return False
    if sum(map(len, label_sets)) > limits.MAX_SERIES_CHARS:
        return False
    series = list(layout.series)
    for index, text in enumerate(label_sets):
        if hashes[index] != layout.hashes[index]:
            found = read_series(text[:-1].decode(errors="replace"))
            if found is None or structs.replace(series[index], holder=found.holder) != found:
                return False
            series[index] = found
    layout.series, layout.hashes = tuple(series), hashes
    layout.devices = layout.devices and Scrape.of(0, "", [each.reading({}) for each in series]).devices
    return True


def _tells_of_fault(watched: Iterable[bytes]) -> bool:
    return any(
        FAULTS[line.partition(b"{")[0].decode()].holds(float(line.rpartition(b"}")[2])) for line in watched
    )


@np.errstate(over="ignore")
def _scaled(shape: _Shape, raws: list[float]) -> Floats | None:
    """None if any is out of range."""
    full_scales, highests = shape.scales
    values = np.fromiter(raws, float, len(raws)) / full_scales
    return values if np.count_nonzero((values >= 0) & (values <= highests)) == len(raws) else None


def _add(layout: _Layout, raws: list[float], samples: Samples) -> None:
    shape = layout.shape
    if shape.is_plain and (values := _scaled(shape, raws)) is not None:
        unread = iter(values.tolist())
        samples.add_rows(layout.series, [dict(zip(each, unread, strict=False)) for each in shape.signals])
    else:
        owners = (series for series, each in zip(layout.series, shape.signals, strict=True) for _ in each)
        for series, field, raw in zip(owners, shape.fields, raws, strict=True):
            samples.add(None, series, field, raw)
        for series in layout.series:
            if series.faults:
                samples.add_fault(None, series)


def _hashes(label_sets: Iterable[bytes], lines: list[bytes], shape: _Shape) -> tuple[int, ...]:
    return (*map(hash, label_sets), hash(_pick(lines, shape.watched)))


def _label_sets(lines: list[bytes], starts: Sequence[bytes], places: Iterable[int]) -> list[bytes]:
    """Of the lines at those places, each with its closing brace. Raises ValueError where there is none."""
    return [lines[each][len(starts[each]) : lines[each].rindex(b"}") + 1] for each in places]


def _pick(values: Sequence[T], places: Sequence[int]) -> tuple[T, ...]:
    return itemgetter(*places)(values) if len(places) > 1 else tuple(values[each] for each in places)


def _learn(
    lines: list[bytes], texts: list[str], fields: dict[str, Field], series_of: SeriesOf
) -> _Layout | None:
    """None if any line is odd. Such an exporter is always read the long way."""
    starts: list[bytes] = []
    watched: list[int] = []
    places: dict[Series, dict[int, Field]] = {}
    order: dict[Series, None] = {}  # in which `Samples` would have its rows
    for index, text in enumerate(texts[: len(lines)]):
        name, _, rest = text.partition("{")
        labels, brace, tail = rest.rpartition("}")
        if text.startswith("#"):
            starts.append(b"#")
            continue
        if not (brace and name.isidentifier()):
            return None
        start = f"{name}{{".encode()
        starts.append(starts[-1] if starts and starts[-1] == start else start)
        try:
            if field := fields.get(name):
                if (series := series_of(labels)) is None:
                    return None
                places.setdefault(series, {})[index] = field
                if series not in order and series.is_measured_by(field):
                    order[series] = None
            elif name in FAULTS:
                watched.append(index)
                if series := faulty_series(name, labels, float(tail), series_of):
                    places[series], order[series] = {}, None
        except (ValueError, _CrowdedError):
            return None
    used = {index: field for found in places.values() for index, field in found.items()}
    if not (used and order):
        return None
    readings, rivals, counted = _numbered(places, order)
    signals = tuple(tuple(field.signal for field in found.values()) for found in places.values())
    label_sets = _label_sets(lines, starts, used)
    firsts: dict[bytes, int] = {}
    for labels_of_line, index in zip(label_sets, used, strict=True):
        firsts.setdefault(labels_of_line, index)
    ranks = {each: rank for rank, each in enumerate(firsts)}
    shape = _Shape(
        starts=tuple(starts),
        used=tuple(used),
        unlike=tuple(firsts.values()),
        alike=tuple(ranks[each] for each in label_sets),
        watched=tuple(watched),
        unread=tuple(filter(kind_of, (start[:-1].decode() for start in dict.fromkeys(starts)))),
        fields=tuple(used.values()),
        signals=signals,
        is_plain=counted == len(used) and all(len(set(each)) == len(each) for each in signals),
        has_one_series_a_device=len(firsts) == len(places) == len(readings)
        and list(places) == list(order)
        and all(places.values()),
        rivals=rivals,
        cells=tuple(int(each.values.get(signal, -1)) for each in readings for signal in SIGNALS),
    )
    shape = _SHAPES.setdefault(structs.astuple(shape), shape)
    devices = Scrape.of(0, "", readings).devices
    return _Layout(shape, tuple(places), _hashes(firsts, lines, shape), devices)


def _numbered(
    places: dict[Series, dict[int, Field]], order: Iterable[Series]
) -> tuple[list[Reading], tuple[tuple[int, int], ...], int]:
    """Readings with a used line's number for each value; those lines' rivals; and how many lines count."""
    rows: dict[Series, Values] = {series: {} for series in order}
    numbers, lines = count(), []
    for series, found in places.items():
        own = [
            (field.signal, n)
            for field, n in zip(found.values(), numbers, strict=False)
            if series.is_measured_by(field)
        ]
        if own:
            rows[series].update(own)
            lines.append((series, own))
    readings = one_for_each_device([series.reading(row) for series, row in rows.items()])
    devices = {(each.uuid, each.instance): each.values for each in readings}
    rivals: list[tuple[int, int]] = []
    for series, own in lines:
        kept = devices[series.uuid, series.instance]
        rivals += [(int(kept[signal]), number) for signal, number in own if kept[signal] != number]
    return readings, tuple(rivals), sum(len(own) for _, own in lines)
