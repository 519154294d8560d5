"""Notices of budgets: one for each crossing, which is never edited."""

from collections.abc import Iterator
from decimal import Decimal
from zoneinfo import ZoneInfo

from common.ids import derive_id
from common.times import parse_time
from schemas.events.budgets import BudgetAlert
from schemas.settings.chat import ChatSettings, Route
from schemas.settings.config import Settings
from sinks.chat.notice import Audience, Notice
from sinks.chat.state import ChatState
from sinks.chat.wording import moment


def budget_notices(state: ChatState, settings: Settings, chat: ChatSettings) -> Iterator[Notice]:
    channels = {budget.name: budget.channel for budget in settings.budgets}
    for event_id, alert in state.budgets.items():
        of_team = chat.teams.get(alert.team or "", Route()).channel
        channel = channels.get(alert.budget) or of_team or chat.default_channel or chat.sre_channel
        yield Notice(
            id=derive_id("budget", event_id),
            kind="budget",
            audience=Audience(team=alert.team, channel=channel),
            title=alert.summary.removesuffix("."),
            lines=list(_lines(alert, ZoneInfo(chat.time_zone))),
            alarms={"crossed"},
        )


def _lines(alert: BudgetAlert, zone: ZoneInfo) -> Iterator[str]:
    yield f"Spent by {moment(parse_time(alert.as_of), zone)}: {Decimal(alert.spent):,} {alert.currency}."
    if (forecast := alert.forecast) and not forecast.is_rough:
        expected, low, high = (
            f"{Decimal(it):,.0f}" for it in (forecast.expected, forecast.low, forecast.high)
        )
        spread = f", and probably from {low} to {high}" if low != high else ""
        yield f"Forecast for the month: {expected} {alert.currency}{spread}."
    yield from alert.notes
