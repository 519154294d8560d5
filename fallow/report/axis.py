"""Cuts a report's period into the equal steps of a chart, and names some times along it."""

from typing import NamedTuple, Self

from connectors.recording.period import Period
from schemas.times import DAY_MS, HOUR_MS, MINUTE_MS, ceil_to, floor_to, format_time

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MOST_STEPS, _MOST_TICKS = 340, 7
_ROUND_MS = (
    *(minutes * MINUTE_MS for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_MS for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_MS for days in (1, 2, 7, 14, 28, 91)),
)


class Axis(NamedTuple):
    period: Period
    step_ms: int

    @classmethod
    def over(cls, period: Period, shortest_ms: int = MINUTE_MS) -> Self:
        return cls(period, max(shortest_ms, _round_ms(period, _MOST_STEPS)))

    @property
    def steps(self) -> int:
        return self.index(self.period.end_ms - 1) + 1

    def index(self, time_ms: int) -> int:
        return time_ms // self.step_ms - self.period.start_ms // self.step_ms

    def start_ms(self, index: int) -> int:
        """The period may cut the first step and the last short."""
        start_ms = floor_to(self.period.start_ms, self.step_ms) + index * self.step_ms
        return min(max(start_ms, self.period.start_ms), self.period.end_ms)

    def share(self, time_ms: int) -> float:
        """How far along the time is, from 0 to 1."""
        return (time_ms - self.period.start_ms) / (self.period.end_ms - self.period.start_ms)

    def ticks(self) -> list[tuple[float, str]]:
        """Each has room for its label on its right."""
        every_ms = _round_ms(self.period, _MOST_TICKS)
        return [
            (self.share(time_ms), format_clock(time_ms) if time_ms % DAY_MS else format_day(time_ms))
            for time_ms in range(ceil_to(self.period.start_ms, every_ms), self.period.end_ms, every_ms)
            if self.share(time_ms) < 0.9
        ]


def format_day(time_ms: int) -> str:
    """Such as `17 Sep`, whatever the locale."""
    text = format_time(time_ms)
    return f"{int(text[8:10])} {_MONTHS[int(text[5:7]) - 1]}"


def format_clock(time_ms: int) -> str:
    return format_time(time_ms)[11:16]


def format_moment(time_ms: int) -> str:
    return f"{format_day(time_ms)} {format_time(time_ms)[:4]} {format_clock(time_ms)}"


def _round_ms(period: Period, most: int) -> int:
    return next(each for each in _ROUND_MS if each * most >= period.end_ms - period.start_ms)
