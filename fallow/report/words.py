"""Figures and times as a report writes them, in English whatever the locale."""

from decimal import Decimal

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_time
from common.words import counted

NO_BREAK = "\N{NO-BREAK SPACE}"
_WHOLE_FROM = 10  # a sentence gives amounts of this size with no decimals
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_UNITS = (("day", DAY_MS), ("hour", HOUR_MS), ("minute", MINUTE_MS), ("second", SECOND_MS))


def format_amount(amount: Decimal, unit: str | None, digits: int = 2) -> str:
    """For a sentence."""
    figure = f"{amount:,.0f}" if amount >= _WHOLE_FROM or not amount else f"{amount:,.{digits}f}"
    return f"{figure}{NO_BREAK}{unit}"


def format_share(part: Decimal | int, whole: Decimal | int) -> str:
    """A little is not shown as none, nor nearly all as all."""
    percent = round(100 * part / whole) if whole else 0
    if percent == 0 and part:
        return "<1%"
    return ">99%" if percent == 100 and part < whole else f"{percent}%"


def format_length(length_ms: int) -> str:
    """In the largest unit of which it is a whole number, or else at least two."""
    for unit, unit_ms in _UNITS:
        if length_ms >= 2 * unit_ms or length_ms == unit_ms:
            return counted(round(length_ms / unit_ms, 1), unit)
    return counted(length_ms / SECOND_MS, "second")


def format_day(time_ms: int) -> str:
    """Such as `17 Sep`."""
    text = format_time(time_ms)
    return f"{int(text[8:10])} {_MONTHS[int(text[5:7]) - 1]}"


def format_clock(time_ms: int) -> str:
    return format_time(time_ms)[11:16]


def format_moment(time_ms: int) -> str:
    return f"{format_day(time_ms)} {format_time(time_ms)[:4]}, {format_clock(time_ms)}"


def format_minute(timestamp: str) -> str:
    """Such as `09-17 14:05`."""
    return timestamp[5:16].replace("T", " ")


def format_wait(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 120:
        return f"{seconds:.0f}s"
    return f"{seconds / 60:.0f}m" if seconds < 7200 else f"{seconds / 3600:,.1f}h"
