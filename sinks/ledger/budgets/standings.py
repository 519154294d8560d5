"""Where each budget stands in a month, by the figures of `fallow ledger report`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sql

from common.billing import Calendar, Month
from common.errors import FallowError
from common.times import DAY_MS, format_time
from schemas.events.budgets import BudgetStanding, Forecast
from schemas.events.ledger import CHARGE
from schemas.settings.budgets import Budget
from schemas.settings.config import Settings
from sinks.ledger.amounts import NANOS, gpu_hours, money
from sinks.ledger.budgets.forecast import LEAST_DAYS, MOST_DAYS, Outlook, outlook
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import Dimension
from sinks.ledger.report import Report, build_report
from sinks.ledger.rows import Row
from sinks.ledger.selection import Selection
from sinks.ledger.tables import hours, postings

_ONE_DAY = timedelta(days=1)


class Standings(NamedTuple):
    budgets: list[BudgetStanding]  # in the config's order
    problems: list[str]  # one for each budget that cannot be worked out


def read_standings(
    connection: sql.Connection, calendar: Calendar, settings: Settings, month: Month
) -> Standings:
    found, scopes = Standings([], []), dict[tuple[Dimension, str | None, str], _Scope]()
    for budget in settings.budgets:
        payer = (
            Dimension.TEAM
            if budget.team
            else Dimension.COST_CENTRE
            if budget.cost_centre
            else Dimension.CLUSTER
        )
        if (key := (payer, budget.cluster, budget.currency or settings.currency)) not in scopes:
            scopes[key] = _Scope(connection, calendar, settings, month, *key)
        try:
            found.budgets.append(scopes[key].standing(budget))
        except FallowError as error:
            found.problems.append(f"The budget of {budget.name} cannot be worked out: {error}")
    return found


def booked_span_ms(connection: sql.Connection, cluster: str | None = None) -> tuple[int, int]:
    """From the first instant that is booked or was watched, to the last. Both are 0 if there is none."""
    edges: list[int] = []
    for table, only in (hours, sql.true()), (postings, postings.c.kind == "usage"):
        own = only & (table.c.cluster == cluster) if cluster else only
        starts = sql.select(table.c.start_ms).where(own).limit(1)
        last_ms = starts.order_by(table.c.start_ms.desc()).scalar_subquery()
        ends = sql.select(sql.func.max(table.c.end_ms)).where(own, table.c.start_ms == last_ms)
        edges += filter(None, map(connection.scalar, (starts.order_by(table.c.start_ms), ends)))
    return min(edges, default=0), max(edges, default=0)


class _Scope:
    """The budgets of one kind, cluster and currency are read together."""

    def __init__(
        self,
        connection: sql.Connection,
        calendar: Calendar,
        settings: Settings,
        month: Month,
        payer: Dimension,
        cluster: str | None,
        currency: str,
    ) -> None:
        self._connection, self._calendar, self._month, self._payer = connection, calendar, month, payer
        self._overhead, self._conversion = settings.ledger.overhead, Conversion(settings, currency)
        self._clusters = (cluster,) if cluster else ()
        self._start_ms, self._end_ms = calendar.month_start_ms(month), calendar.month_end_ms(month)
        self._first_ms, last_ms = booked_span_ms(connection, cluster)
        self._now_ms = min(max(last_ms, self._start_ms), self._end_ms)

    def standing(self, budget: Budget) -> BudgetStanding:
        name = budget.team or budget.cost_centre or budget.cluster or ""
        row = self._spent.get(name) or Row((name,), "")
        is_under_way = self._start_ms < self._now_ms < self._end_ms
        return BudgetStanding(
            budget=budget.name,
            team=budget.team,
            cost_centre=budget.cost_centre,
            cluster=budget.cluster,
            month=self._month,
            as_of=format_time(self._now_ms),
            currency=self._conversion.currency,
            amount=f"{budget.amount:.2f}",
            spent=str(row.cost),
            forecast=self._forecast(name, row.cost) if is_under_way else None,
            notes=list(_notes(row)),
        )

    @cached_property
    def _spent(self) -> dict[str, Row]:
        report = self._report(Selection(self._month, clusters=self._clusters))
        return {row.names[0]: row for row in report.rows}

    def _report(self, selection: Selection, *finer: Dimension) -> Report:
        by, conversion = [self._payer, *finer], self._conversion
        return build_report(
            self._connection,
            self._calendar,
            selection,
            by,
            self._overhead,
            compare=False,
            conversion=conversion,
        )

    def _forecast(self, name: str, spent: Decimal) -> Forecast:
        calendar, (lengths_ms, nanos) = self._calendar, self._history
        today = calendar.day_of(self._now_ms)
        # The clocks make some days longer, so spend is by 24 hours.
        past = {
            day: nanos[name][day] / NANOS * DAY_MS / length_ms
            for day, length_ms in lengths_ms.items()
            if day < today and calendar.day_start_ms(day) >= self._first_ms
        }
        if is_rough := len(past) < LEAST_DAYS:
            booked_ms = sum(lengths_ms.values()) or 1
            rest = max(0.0, nanos[name].total() / NANOS * (self._end_ms - self._now_ms) / booked_ms)
            to_come = Outlook(rest, 0, 2 * rest)
        else:
            ahead = self._days_ms(self._now_ms, self._end_ms)
            to_come = outlook(past, {day: length_ms / DAY_MS for day, length_ms in ahead.items()})
        expected, low, high = (f"{spent + Decimal(each):.2f}" for each in to_come)
        return Forecast(expected, low, high, is_rough)

    @cached_property
    def _history(self) -> tuple[dict[date, int], dict[str, Counter[date]]]:
        """How much of each day is booked, and each payer's nanos by day, without one-off charges."""
        calendar, today = self._calendar, self._calendar.day_of(self._now_ms)
        start_ms, end_ms = (
            calendar.day_start_ms(day) for day in (today - MOST_DAYS * _ONE_DAY, today + _ONE_DAY)
        )
        try:
            report = self._report(
                Selection(None, start_ms, end_ms, self._clusters), Dimension.DAY, Dimension.STATE
            )
        except FallowError:  # the exchange rates may begin with this month
            start_ms = self._start_ms
            report = self._report(
                Selection(None, start_ms, end_ms, self._clusters), Dimension.DAY, Dimension.STATE
            )
        nanos: dict[str, Counter[date]] = defaultdict(Counter)
        for row in report.rows:
            name, day, state = row.names
            if state != CHARGE:
                nanos[name][date.fromisoformat(day)] += row.figures.nanos
        # A day on which nothing was watched is no day without spend.
        watched = sql.select(hours.c.start_ms).distinct().where(hours.c.start_ms >= start_ms)
        watched = watched.where(hours.c.cluster.in_(self._clusters)) if self._clusters else watched
        known = set(map(calendar.day_of, self._connection.scalars(watched))).union(*nanos.values())
        days_ms = self._days_ms(max(start_ms, self._first_ms), self._now_ms)
        return {day: length_ms for day, length_ms in days_ms.items() if day in known}, nanos

    def _days_ms(self, start_ms: int, end_ms: int) -> dict[date, int]:
        """How much of each day lies between those instants."""
        lengths_ms = {}
        while start_ms < end_ms:
            day = self._calendar.day_of(start_ms)
            next_ms = min(end_ms, self._calendar.day_start_ms(day + _ONE_DAY))
            lengths_ms[day], start_ms = next_ms - start_ms, next_ms
        return lengths_ms


def _notes(row: Row) -> Iterator[str]:
    figures = row.figures
    if not (figures.microseconds or figures.nanos):
        yield f"Nothing is booked to {row.names[0]} in this month."
    if figures.unpriced_microseconds > 0:
        yield f"{gpu_hours(figures.unpriced_microseconds):,.2f} GPU-hours have no price, and are left out."
    if figures.list_price_nanos > 0:
        yield f"{money(figures.list_price_nanos):,.2f} {row.currency} of the spend is at list prices."
