"""The hours of the week in which a workload has never worked."""

from itertools import groupby

from common.times import DAY_MS
from streams.advice.evidence import Record

WEEK_HOURS = 168
_DAYS = ["Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed"]  # the epoch began on a Thursday
_SHORTEST_HOURS = 6  # a model takes minutes to load, and people keep no exact hours


def quiet_spans(record: Record) -> list[tuple[int, int]]:
    """Each one's first hour and length. None if it never worked, since no schedule is needed then."""
    seen = worked = 0
    for day in record.days:
        shift = day.start_ms // DAY_MS % 7 * 24
        seen, worked = seen | day.held_hours << shift, worked | day.worked_hours << shift
    if not worked:
        return []
    first = worked.bit_length() - 1  # no span goes through an hour of work, so none wraps from here
    spans = []
    hours = [(first + step) % WEEK_HOURS for step in range(WEEK_HOURS)]
    for is_quiet, run in groupby(hours, lambda hour: (seen & ~worked) >> hour & 1):
        if is_quiet and len(own := list(run)) >= _SHORTEST_HOURS:
            spans.append((own[0], len(own)))
    return sorted(spans, key=lambda span: (span[0] + 3 * 24) % WEEK_HOURS)


def in_words(span: tuple[int, int]) -> str:
    start, end = (f"{_DAYS[hour // 24 % 7]} {hour % 24:02}:00" for hour in (span[0], sum(span)))
    return f"{start} to {end}"
