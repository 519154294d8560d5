"""One cluster's costs and savings, by the code behind `fallow ledger report`. All of it blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple

import sqlalchemy as sql

from common.billing import Calendar, Month
from common.times import HOUR_MS, SECOND_MS, floor_to, format_time
from schemas.events.ledger import Overhead
from sinks.ledger import report, savings
from sinks.ledger import tables as ledger
from sinks.ledger.dimensions import Dimension
from sinks.ledger.rows import Row
from sinks.ledger.selection import Selection

# The ledger keeps sums by day. Hours must be added up from its entries, so they are only for a small month.
_MOST_DAYS_BY_HOUR = 3
_MOST_NODE_HOURS_BY_HOUR = 5000


class Contents(NamedTuple):
    months: list[Month]  # newest first
    booked_until_ms: int
    mark: tuple[object, ...]  # with any booking, it or `booked_until_ms` changes


class Period(NamedTuple):
    name: str
    costs: list[Row]  # by team, which is the last of each row's names
    savings: list[savings.Row]


@dataclass
class MonthBooks:
    teams: report.Report
    states: report.Report
    people: list[Row]  # none if the ledger has never known a person
    savings: savings.SavingsReport
    step: Literal["hour", "day"]
    periods: list[Period]


def read_contents(connection: sql.Connection, cluster: str) -> Contents:
    postings, rollups = ledger.postings.c, ledger.rollups.c
    # A month at a time, so that each is one look into the index.
    months: list[Month] = []
    newest = sql.select(rollups.billing_month).where(rollups.cluster == cluster)
    newest = newest.order_by(rollups.billing_month.desc()).limit(1)
    while month := connection.scalar(newest.where(rollups.billing_month < months[-1]) if months else newest):
        months.append(month)
    own = postings.cluster == cluster, postings.billing_month == (months or [""])[0]
    last_ms = sql.select(postings.start_ms).where(*own).order_by(postings.start_ms.desc()).limit(1)
    until_ms = sql.select(sql.func.max(postings.end_ms)).where(
        *own, postings.start_ms == last_ms.scalar_subquery()
    )
    marks = (
        sql.func.max(postings.key),
        sql.func.sum(ledger.positions.c.last_offset),
        sql.func.max(ledger.closes.c.month),
        sql.func.count(ledger.savings.c.id),
    )
    mark = tuple(connection.scalar(sql.select(each)) for each in marks)
    return Contents(months, connection.scalar(until_ms) or 0, mark)


def read_month(
    connection: sql.Connection, calendar: Calendar, cluster: str, month: Month, overhead: Overhead
) -> MonthBooks:
    whole = Selection(month, clusters=(cluster,))
    costs = partial(report.build_report, connection, calendar, overhead=overhead)
    saved = partial(savings.savings_report, connection, calendar, by="team")

    def between(start_ms: int, end_ms: int) -> Selection:
        return Selection(month, start_ms, end_ms, (cluster,))

    def over_time(step: Dimension) -> dict[str, list[Row]]:
        rows: dict[str, list[Row]] = {}
        for row in costs(whole, [step, Dimension.TEAM]).rows:
            rows.setdefault(row.names[0], []).append(row)
        return rows

    teams, states = costs(whole, [Dimension.TEAM]), costs(whole, [Dimension.STATE], compare=False)
    knows_people = connection.scalar(sql.select(sql.exists().where(ledger.tenants.c.person != "")))
    people = costs(whole, [Dimension.PERSON]).rows if knows_people else []
    by_day = over_time(Dimension.DAY)
    # A saving may be of a time with no cost: it has come late, or its node has left.
    saved_ms = savings.hours_with_savings(connection, calendar, whole)
    booked_days = {*by_day, *(str(calendar.day_of(hour_ms)) for hour_ms in saved_ms)}
    days, periods = list(_days(sorted(booked_days), month)), []
    if not teams.close and (hours := _hours(connection, whole, days, saved_ms)):
        by_hour = over_time(Dimension.HOUR)
        for start_ms in hours:
            hour = between(start_ms, start_ms + HOUR_MS)
            name = f"{datetime.fromtimestamp(start_ms // SECOND_MS, calendar.zone):%Y-%m-%dT%H:%M}"
            periods.append(Period(name, by_hour.get(format_time(start_ms), []), saved(hour).rows))
        return MonthBooks(teams, states, people, saved(whole), "hour", periods)
    for name in days:
        day = date.fromisoformat(name)
        hours_of_day = between(calendar.day_start_ms(day), calendar.day_start_ms(day + timedelta(days=1)))
        periods.append(Period(name, by_day.get(name, []), saved(hours_of_day).rows))
    return MonthBooks(teams, states, people, saved(whole), "day", periods)


def _days(booked: list[str], month: Month) -> Iterator[str]:
    """The days of late items, and then the month's own with no gaps."""
    yield from (day for day in booked if not day.startswith(month))
    if own := [date.fromisoformat(day) for day in booked if day.startswith(month)]:
        yield from (str(own[0] + timedelta(days=count)) for count in range((own[-1] - own[0]).days + 1))


def _hours(connection: sql.Connection, whole: Selection, days: list[str], saved_ms: list[int]) -> range:
    """Empty unless the month is small."""
    if not 0 < len(days) <= _MOST_DAYS_BY_HOUR or days[0][:7] != whole.month:
        return range(0)
    start_ms = ledger.postings.c.start_ms
    query = sql.select(sql.func.count(), sql.func.min(start_ms), sql.func.max(start_ms)).where(*whole.where())
    count, *ends_ms = connection.execute(query).one()
    if count > _MOST_NODE_HOURS_BY_HOUR:
        return range(0)
    times_ms = [*saved_ms, *(ends_ms if count else ())]
    return range(floor_to(min(times_ms), HOUR_MS), max(times_ms) + 1, HOUR_MS)
