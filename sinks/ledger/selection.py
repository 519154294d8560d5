"""Which part of the ledger a command is about."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Self

import sqlalchemy as sql

from common.billing import Calendar, Month, add_months
from common.times import HOUR_MS, ceil_to, format_time
from sinks.ledger.tables import entries, hours, machines, postings, prices, rollups, tenants

# Each entry, with all that describes it.
LINES = (
    postings.join(entries, entries.c.posting == postings.c.key)
    .join(machines, machines.c.key == entries.c.machine)
    .join(tenants, tenants.c.key == entries.c.tenant)
    .join(prices, prices.c.key == entries.c.price)
)


@dataclass(frozen=True)
class Selection:
    """A month is what was billed in it, late items included. A range is the hours that start in it."""

    month: Month | None = None
    start_ms: int | None = None
    end_ms: int | None = None
    clusters: tuple[str, ...] = ()  # none means all

    def where(self, table: sql.Table = postings) -> list[sql.ColumnElement[bool]]:
        """Conditions on `postings`, or on `packs`."""
        conditions = [table.c.billing_month == self.month] if self.month else []
        if self.start_ms is not None:
            conditions.append(table.c.start_ms >= ceil_to(self.start_ms, HOUR_MS))
        if self.end_ms is not None:
            conditions.append(table.c.start_ms < ceil_to(self.end_ms, HOUR_MS))
        return [*conditions, table.c.cluster.in_(self.clusters)] if self.clusters else conditions

    def hours_ms(self, calendar: Calendar) -> tuple[int | None, int | None]:
        if self.month:
            return calendar.month_start_ms(self.month), calendar.month_end_ms(self.month)
        return (
            None if self.start_ms is None else ceil_to(self.start_ms, HOUR_MS),
            None if self.end_ms is None else ceil_to(self.end_ms, HOUR_MS),
        )

    def of_hours(self, calendar: Calendar) -> "Selection":
        """With a month's hours in the place of what was billed in it."""
        return Selection(None, *self.hours_ms(calendar), self.clusters)

    def whole_days(self, calendar: Calendar) -> tuple[date | None, date | None]:
        """Of a range: its first whole day, and the day after its last."""
        start_ms, end_ms = (None, None) if self.month else self.hours_ms(calendar)
        return (
            None if start_ms is None else calendar.day_of(start_ms - 1) + timedelta(days=1),
            None if end_ms is None else calendar.day_of(end_ms),
        )

    def rolled_up(self, first: date | None, end: date | None) -> list[sql.ColumnElement[bool]]:
        """Conditions on `rollups`, for those whole days."""
        conditions = [rollups.c.billing_month == self.month] if self.month else []
        conditions += [rollups.c.usage_day >= first.isoformat()] if first else []
        conditions += [rollups.c.usage_day < end.isoformat()] if end else []
        return [*conditions, rollups.c.cluster.in_(self.clusters)] if self.clusters else conditions

    def used_in(self, month: Month, calendar: Calendar) -> "Selection":
        """The same clusters' hours in a month, whenever they were billed."""
        return Selection(month, clusters=self.clusters).of_hours(calendar)

    def before(self) -> Self | None:
        """The month before, or the range of the same length. An open-ended range has none."""
        if self.month:
            return replace(self, month=add_months(self.month, -1))
        if self.start_ms is None or self.end_ms is None:
            return None
        start_ms, end_ms = ceil_to(self.start_ms, HOUR_MS), ceil_to(self.end_ms, HOUR_MS)
        return replace(self, start_ms=max(0, 2 * start_ms - end_ms), end_ms=start_ms)

    def __str__(self) -> str:
        ends = [
            f"{word} {format_time(ceil_to(time_ms, HOUR_MS))}"
            for word, time_ms in (("from", self.start_ms), ("to", self.end_ms))
            if time_ms is not None
        ]
        return self.month or " ".join(ends) or "all time"


def known_clusters(connection: sql.Connection) -> dict[str, int]:
    """By name: the instant up to which each has sent all of its statements, or 0."""
    passed_ms = dict.fromkeys(connection.scalars(sql.select(rollups.c.cluster).distinct()), 0)
    latest = sql.select(hours.c.cluster, sql.func.max(hours.c.end_ms)).group_by(hours.c.cluster)
    return dict(sorted((passed_ms | dict(connection.execute(latest).all())).items()))
