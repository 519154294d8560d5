"""A budget's cron schedule, as Karpenter reads it. Python's parsers allow more, and pick other days."""

import re
from functools import lru_cache
from typing import NamedTuple

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, floor_to, format_time

_DESCRIPTORS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_NUMBER = re.compile(r"\+?[0-9]{1,18}")
_FIRST_WEEKDAY = _WEEKDAYS.index("thu")  # of 1970
_AHEAD_MS = 5 * 366 * DAY_MS


class _Field(NamedTuple):
    values: frozenset[int]
    is_star: bool


class Schedule(NamedTuple):
    times_of_day_ms: tuple[int, ...]  # in order
    days: _Field
    months: _Field
    weekdays: _Field

    def has_day(self, day_ms: int) -> bool:
        _, month, day = map(int, format_time(day_ms).partition("T")[0].split("-"))
        either = day in self.days.values, (day_ms // DAY_MS + _FIRST_WEEKDAY) % 7 in self.weekdays.values
        combine = all if self.days.is_star or self.weekdays.is_star else any
        return month in self.months.values and combine(either)


@lru_cache(maxsize=256)
def parse_schedule(text: str) -> Schedule | None:
    """None if Karpenter rejects it."""
    try:
        minute, hour, day, month, weekday = _DESCRIPTORS.get(text.strip(), text).split()
        minutes, hours = sorted(_field(minute, 0, 59).values), sorted(_field(hour, 0, 23).values)
        times_ms = tuple(hour * HOUR_MS + minute * MINUTE_MS for hour in hours for minute in minutes)
        return Schedule(
            times_ms, _field(day, 1, 31), _field(month, 1, 12, _MONTHS), _field(weekday, 0, 6, _WEEKDAYS)
        )
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def next_hit_ms(text: str, after_ms: int) -> int | None:
    """In UTC. None if there is none as far as Karpenter looks, as for the 30th of February."""
    schedule = parse_schedule(text)
    if not (schedule and schedule.times_of_day_ms):
        return None
    for day_ms in range(floor_to(after_ms, DAY_MS), after_ms + _AHEAD_MS, DAY_MS):
        if schedule.has_day(day_ms) and day_ms + schedule.times_of_day_ms[-1] > after_ms:
            return next(day_ms + each for each in schedule.times_of_day_ms if day_ms + each > after_ms)
    return None


def _field(text: str, least: int, most: int, names: tuple[str, ...] = ()) -> _Field:
    def value(word: str) -> int:
        return least + names.index(word) if word in names else _number(word)

    values: set[int] = set()
    is_star = False
    for term in filter(None, text.lower().split(",")):
        span, slash, every = term.partition("/")
        low, dash, high = span.partition("-")
        step = _number(every) if slash else 1
        if low in ("*", "?"):
            first, last, is_star = least, most, is_star or step == 1
        else:
            first = value(low)
            last = value(high) if dash else most if slash else first
        if not (least <= first <= last <= most and step):
            raise ValueError(f"{term} is out of range")
        values.update(range(first, last + 1, step))
    return _Field(frozenset(values), is_star)


def _number(word: str) -> int:
    if not _NUMBER.fullmatch(word):
        raise ValueError(f"{word} is not a number")
    return int(word)
