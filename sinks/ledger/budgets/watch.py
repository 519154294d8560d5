"""Follows the ledger, announces each crossing of a budget once, and keeps the metrics of spend.

The topic keeps every event, so it is the record of what has been sent, through any crash or rebuild. Of
clusters that share a ledger and list the same budget, the first to claim a crossing in the database sends it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection

import msgspec
import sqlalchemy as sql

from common import metrics
from common.billing import Month, add_months
from common.bus import Bus, Message
from connectors.bus.reader import read_topic
from schemas.events.budgets import BudgetEvent, BudgetStanding
from schemas.settings.config import Settings
from sinks.ledger.budgets.alerts import alerts_of
from sinks.ledger.budgets.standings import booked_span_ms, read_standings
from sinks.ledger.dimensions import Dimension
from sinks.ledger.months import Months
from sinks.ledger.report import build_report
from sinks.ledger.selection import Selection
from sinks.ledger.sink import patiently
from sinks.ledger.store import Ledger, insert_into
from sinks.ledger.tables import budget_crossings, positions, postings

log = logging.getLogger(__name__)

MOST_TEAMS = 100  # that have a series of their own
OTHER_TEAMS = "(others)"
_POLL_SECONDS = 30
_REST_FACTOR = 20  # it rests for this many times as long as it has read
_LONGEST_REST_SECONDS = 600


class BudgetWatch:
    def __init__(self, settings: Settings, bus: Bus, ledger: Ledger) -> None:
        self._settings, self._bus, self._ledger = settings, bus, ledger
        self._topics = settings.topics()
        self._budgets = {budget.name: budget for budget in settings.budgets}
        self._sent: set[str] = set()
        self._offset = 0
        self._mark: object = None  # of the ledger, when it was last looked at
        self._problems: set[str] = set()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            try:
                await patiently(self.look)
            except Exception:  # the booking shares this process, and must go on
                log.exception("the budgets could not be checked")
                await asyncio.sleep(_LONGEST_REST_SECONDS)
            rest = _REST_FACTOR * (time.monotonic() - began)
            await asyncio.sleep(min(_LONGEST_REST_SECONDS, max(_POLL_SECONDS, rest)))

    async def look(self) -> None:
        end = await self._bus.end_offset(self._topics.ledger, 0)
        mark, events = await asyncio.to_thread(self._read, end)
        if events := [each for each in events if each.id not in self._sent]:
            await self._announce(events)
        self._mark = mark

    def _read(self, end_offset: int) -> tuple[object, list[BudgetEvent]]:
        calendar, events = self._ledger.calendar, list[BudgetEvent]()
        position = sql.select(positions.c.last_offset + 1).where(positions.c.topic == self._topics.ledger)
        with self._ledger.reading() as connection:
            # A ledger that is catching up holds old months, without their later corrections.
            if (connection.scalar(position) or 0) < end_offset:
                return None, []
            _, until_ms = booked_span_ms(connection)
            mark = until_ms, connection.scalar(sql.select(sql.func.max(postings.c.key)))
            if mark == self._mark or not until_ms:
                return mark, []
            month, last_closed = calendar.month_of(until_ms - 1), Months(connection).last_closed
            self._measure_teams(connection, month)
            # The month before may still cross in its last hour, or by its invoice.
            for each in add_months(month, -1), month:
                if each > last_closed:
                    standings = self._standings(connection, each)
                    for standing in standings:
                        events += alerts_of(self._budgets[standing.budget], standing, self._settings.cluster)
                    if each == month:
                        _measure_budgets(standings)
        return mark, events

    def _standings(self, connection: sql.Connection, month: Month) -> list[BudgetStanding]:
        standings, problems = read_standings(connection, self._ledger.calendar, self._settings, month)
        for problem in set(problems) - self._problems:
            log.warning("%s", problem)
        self._problems.update(problems)
        return standings

    async def _announce(self, events: list[BudgetEvent]) -> None:
        topic = self._topics.budget_events
        async for messages in read_topic(self._bus, topic, self._offset):
            self._sent.update(each.key.decode(errors="replace") for each in messages if each.key)
            self._offset = messages[-1].offset + 1
        own = await asyncio.to_thread(self._claim, [each.id for each in events])
        await self._bus.send(
            [
                Message(topic, 0, each.id.encode(), msgspec.json.encode(each))
                for each in events
                if each.id in own and each.id not in self._sent
            ]
        )

    def _claim(self, ids: Collection[str]) -> set[str]:
        """Returns those that are this cluster's to send."""
        cluster, columns = self._settings.cluster, budget_crossings.c
        with self._ledger.writing() as connection:
            claim = insert_into(connection, budget_crossings).on_conflict_do_nothing()
            connection.execute(claim, [{"id": each, "cluster": cluster} for each in ids])
            return set(
                connection.scalars(
                    sql.select(columns.id).where(columns.id.in_(ids), columns.cluster == cluster)
                )
            )

    def _measure_teams(self, connection: sql.Connection, month: Month) -> None:
        own, overhead = Selection(month, clusters=(self._settings.cluster,)), self._settings.ledger.overhead
        report = build_report(
            connection, self._ledger.calendar, own, [Dimension.TEAM], overhead, compare=False
        )
        priced = sorted((row for row in report.rows if not row.is_unpriced), key=lambda row: -row.cost)
        cents = Counter[tuple[str, ...]]()
        for rank, row in enumerate(priced):
            cents[row.names[0] if rank < MOST_TEAMS else OTHER_TEAMS, row.currency] += int(row.cost * 100)
        metrics.TEAM_SPEND.replace({labels: count / 100 for labels, count in cents.items()})


def _measure_budgets(standings: list[BudgetStanding]) -> None:
    metrics.BUDGET_SPENT.replace({(it.budget,): float(it.spent) / float(it.amount) for it in standings})
    metrics.BUDGET_FORECAST.replace(
        {
            (it.budget,): float(it.forecast.expected if it.forecast else it.spent) / float(it.amount)
            for it in standings
        }
    )
