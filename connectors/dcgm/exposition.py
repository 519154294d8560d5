"""Reads Prometheus text exposition, fast.

Most lines of a scrape are fields that Fallow does not use, and the same label sets come round in
every scrape. So lines are filtered by name first, and each label set is parsed only once.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from common.times import epoch_ms
from connectors.dcgm.fields import FAULTS
from connectors.dcgm.samples import Samples
from connectors.dcgm.series import Series, identify
from connectors.dcgm.unread import MOST_NAME_CHARS, kind_of
from connectors.dcgm.vendors.vendor import Field
from schemas.records.dead_letters import DeadLetter

MAX_LABEL_CHARS = 64 * 1024
_CACHED_LABEL_SETS = 1 << 17
_CACHED_NAMES = 10_000
_OF_NO_INTEREST: set[str] = set()  # metrics that have been met

_LABEL = re.compile(r'\s*("[^"]*"|\w+)\s*=\s*"((?:[^"\\]++|\\.)*+)"\s*(?:,|$)\s*')
# Exporters before 4.8.3 do not escape values, so one may hold a bare quote or end in a backslash.
# One that holds the start of another label is two lines run together, with the wrong one's value.
_UNESCAPED_LABEL = re.compile(r'(\w+)="((?:(?!=").)*?)"(?:,(?=\w+=")|$)')
_ESCAPE = re.compile(r'\\([\\"n])')
_OTHER_SAMPLE = re.compile(r"[\w:]*+\s*+(?:\{.*\}\s*+|(?<=\s))[-+]?(?:[\d.]|inf|nan)", re.IGNORECASE)


SeriesOf = Callable[[str], Series | None]


def read_series(labels: str) -> Series | None:
    if len(labels) > MAX_LABEL_CHARS:
        raise ValueError(f"the labels are longer than {MAX_LABEL_CHARS:,} characters")
    return identify(parse_labels(labels))


cached_series = lru_cache(maxsize=_CACHED_LABEL_SETS)(read_series)


def parse_exposition(
    lines: Iterable[str],
    fields: dict[str, Field],
    samples: Samples,
    first_line: int = 1,
    series_of: SeriesOf = cached_series,
) -> None:
    # This loop is most of what a sample costs, so its common path makes as few calls as it can.
    add, field_named, unused = samples.add, fields.get, _OF_NO_INTEREST
    for number, line in enumerate(lines, first_line):
        name, _, rest = line.partition("{")
        field = field_named(name)
        # An unused field or a comment, most often. Only an odd line is looked at closely.
        if field is None and (("}" in rest and name in unused) if rest else line[:1] == "#"):
            continue
        try:
            if field is None and name not in FAULTS:
                if "}" in rest and name.isidentifier():
                    samples.pass_over(name)
                    if len(unused) < _CACHED_NAMES and len(name) <= MOST_NAME_CHARS and not kind_of(name):
                        unused.add(name)
                    continue
                name = _look_closely(line, name, fields)
                if (field := field_named(name)) is None and name not in FAULTS:
                    samples.pass_over(name)
                    continue
            labels, brace, tail = rest.rpartition("}")
            if not brace:
                raise ValueError("the labels have no closing brace" if rest else "the sample has no labels")
            numbers = tail.split()
            if len(numbers) == 1:
                time_ms = None
            elif len(numbers) == 2:
                time_ms = _timestamp_ms(numbers[1])
            else:
                raise ValueError("expected a value, and perhaps a timestamp, after the labels")
            if field is None:
                if series := faulty_series(name, labels, float(numbers[0]), series_of):
                    samples.add_fault(time_ms, series, number)
            elif (series := series_of(labels)) is not None:
                add(time_ms, series, field, float(numbers[0]), number)
        except ValueError as error:
            samples.reject(DeadLetter.of(samples.source, number, str(error), line))


def faulty_series(name: str, labels: str, value: float, series_of: SeriesOf) -> Series | None:
    """None for a sound card, as most are, without a look at the labels."""
    fault = FAULTS[name]
    series = series_of(labels) if fault.holds(value) else None
    return series and series.with_fault(fault, value, parse_labels(labels))


def _look_closely(line: str, name: str, fields: dict[str, Field]) -> str:
    """The metric's name in a line with odd spacing. Empty for a comment."""
    # Files that were joined end to end have a byte-order mark in the middle.
    word = "".join(name.replace("\ufeff", "").split(maxsplit=1)[:1])
    if not line.strip() or word.startswith("#"):
        return ""
    if word in fields or (len(line) <= MAX_LABEL_CHARS and _OTHER_SAMPLE.match(line.lstrip("\ufeff \t"))):
        return word
    raise ValueError("not a line of Prometheus text exposition")


def parse_labels(text: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    position = 0
    while position < len(text):
        if match := _LABEL.match(text, position):
            value = match[2]
            if "\\" in value:
                value = _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], value)
        elif match := _UNESCAPED_LABEL.match(text, position):
            value = match[2]
        else:
            raise ValueError(f"cannot read the labels from {text[position : position + 40]!r}")
        # The exporter's own labels come first, and a pod's label of the same name must not replace one.
        labels.setdefault(match[1].strip('"'), value)
        position = match.end()
    return labels


@lru_cache(maxsize=1024)
def _timestamp_ms(text: str) -> int:
    return epoch_ms(float(text))  # Prometheus writes milliseconds, and OpenMetrics seconds
