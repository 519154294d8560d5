"""A month of the ledger, as the costs page has it."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

from common.billing import Month
from fallow.dashboard.responses.costs import Export, ExportFormat, PersonCosts, StateCosts, TeamCosts
from fallow.dashboard.routes import PREFIX
from sinks.ledger import savings
from sinks.ledger.amounts import gpu_hours
from sinks.ledger.rows import Row, in_cents
from sinks.view.books import MonthBooks

_Key = tuple[str, str]  # a team or a person, and a currency
_EXPORTS: dict[ExportFormat, str] = {
    "xlsx": "Statement (Excel)",
    "csv": "Entries (CSV)",
    "parquet": "Entries (Parquet)",
    "focus": "FOCUS (CSV)",
}


def month_fields(month: Month, books: MonthBooks) -> dict[str, Any]:
    """Those of `Costs` that depend on the month alone."""
    costs = [_by_team(period.costs) for period in books.periods]
    saved = [_by_team(period.savings) for period in books.periods]
    return {
        "month": month,
        "closed": books.teams.close is not None,
        "time_zone": books.teams.time_zone,
        "step": books.step,
        "periods": [period.name for period in books.periods],
        "teams": _teams(books.teams.rows, books.savings.rows, costs, saved),
        "totals": _teams(books.teams.totals, books.savings.totals, costs, saved),
        "states": [
            StateCosts(row.names[0], row.currency or None, _hours(row.figures.microseconds), _cost([row]))
            for row in books.states.rows
        ],
        "people": _people(books.people),
        "overhead": books.teams.overhead_in_words(),
        "exports": [
            Export(name, title, f"{PREFIX}/costs/export?{urlencode({'month': month, 'format': name})}")
            for name, title in _EXPORTS.items()
        ],
    }


def _by_team(rows: Iterable[Any]) -> dict[_Key, list[Any]]:
    """Under the team "" are all rows, for the total."""
    found: dict[_Key, list[Any]] = {}
    for row in rows:
        for team in row.names[-1], "":
            found.setdefault((team, row.currency), []).append(row)
    return found


def _teams(
    cost_rows: list[Row],
    saving_rows: list[savings.Row],
    costs_by_period: list[dict[_Key, list[Row]]],
    savings_by_period: list[dict[_Key, list[savings.Row]]],
) -> list[TeamCosts]:
    costs = {("".join(row.names), row.currency): row for row in cost_rows}
    # Savings with no price at all name no currency, but belong beside the team's costs.
    usual = currencies.pop() if len(currencies := {currency for _, currency in costs}) == 1 else ""
    saved = {("".join(row.names), row.currency or usual): row for row in saving_rows}
    idle, overhead, teams = _parts(costs, "idle_nanos"), _parts(costs, "overhead_nanos"), []
    for key in costs | saved:
        cost, own = costs.get(key) or Row((), ""), [saved[key]] if key in saved else []
        is_priced = bool(key[1]) and not cost.is_unpriced
        over_time = [period.get(key, []) for period in savings_by_period]
        teams.append(
            TeamCosts(
                team=key[0],
                currency=key[1] or None,
                gpu_hours=_hours(cost.figures.microseconds),
                unpriced_gpu_hours=_hours(cost.figures.unpriced_microseconds),
                cost=str(cost.cost) if is_priced else None,
                idle_cost=str(idle.get(key, cost.cost)) if is_priced else None,
                overhead_cost=str(overhead.get(key, cost.cost)) if is_priced else None,
                cost_before=None if cost.cost_before is None or not key[1] else str(cost.cost_before),
                list_price=bool(cost.figures.list_price_nanos),
                released_gpu_hours=_hours(sum(row.kinds["released"].microseconds for row in own)),
                released=_saving(own, "released"),
                realised=_saving(own, "realised"),
                cost_over_time=[_cost(period.get(key, [])) for period in costs_by_period],
                released_over_time=[_saving(rows, "released") for rows in over_time],
                realised_over_time=[_saving(rows, "realised") for rows in over_time],
            )
        )
    return teams


def _people(rows: list[Row]) -> list[PersonCosts]:
    costs = {(row.names[0], row.currency): row for row in rows}
    idle = _parts(costs, "idle_nanos")
    return [
        PersonCosts(
            person=key[0],
            currency=row.currency or None,
            gpu_hours=_hours(row.figures.microseconds),
            cost=_cost([row]),
            idle_cost=None if row.is_unpriced else str(idle[key]),
            cost_before=None if row.cost_before is None or not row.currency else str(row.cost_before),
            list_price=bool(row.figures.list_price_nanos),
        )
        for key, row in costs.items()
    ]


def _parts(costs: dict[_Key, Row], figure: str) -> dict[_Key, Decimal]:
    """One figure of each row, in cents that add up."""
    return {
        (names[0], currency): cents
        for currency in {currency for _, currency in costs}
        for names, cents in in_cents(
            {key[:1]: getattr(row.figures, figure) for key, row in costs.items() if key[1] == currency}
        ).items()
    }


def _cost(rows: Sequence[Row]) -> str | None:
    return _sum([row.cost for row in rows if not row.is_unpriced])


def _saving(rows: Sequence[savings.Row], kind: str) -> str | None:
    return _sum([row.kinds[kind].amount for row in rows if row.kinds[kind].has_prices])


def _sum(amounts: list[Decimal]) -> str | None:
    return str(sum(amounts)) if amounts else None


def _hours(microseconds: int) -> float:
    return round(float(gpu_hours(microseconds)), 3)
