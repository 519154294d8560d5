"""Where the money went, by state, team and pod. Every table's rows add up to the lines that they share."""

from decimal import Decimal
from math import ceil
from typing import NamedTuple

from fallow.report.lines import HOUR_DIGITS, Line, percents
from fallow.report.words import format_amount, format_share
from schemas.events.ledger import STATES, State
from sinks.ledger.amounts import NANOS
from sinks.ledger.overhead import RULES
from sinks.ledger.rows import in_cents
from sinks.ledger.totals import Breakdown, PodName, Total, Totals


class Team(NamedTuple):
    whole: Line
    idle: Line
    exact: Breakdown


class Spend:
    """Teams and pods come largest first."""

    def __init__(self, totals: Totals) -> None:
        overall = totals.overall.total
        self.currency = totals.currency
        self.overhead_in_words = "" if totals.overhead == "platform" else RULES[totals.overhead]
        # Where most of the time has no price, shares of the cost would tell of a small part of the fleet.
        self.is_priced = overall.cost > 0 and 2 * overall.unpriced_gpu_seconds <= overall.gpu_seconds
        self.whole = Line.of("Total", overall)
        parts = self.whole.split((state, totals.overall.states.get(state, Total())) for state in STATES)
        self.states: dict[State, Line] = dict(zip(STATES, parts, strict=True))  # even those with no time

        teams = sorted(totals.teams().items(), key=lambda item: self._largest_first(item[1].total))
        # The same cents as in `fallow ledger report`, also where remainders tie.
        costs = in_cents({(name,): int(each.total.cost * NANOS) for name, each in teams})
        wholes = [
            line._replace(cost=costs[line.name,])
            for line in self.whole.split((name, each.total) for name, each in teams)
        ]
        idle = ((name, each.states.get("idle", Total())) for name, each in teams)
        idles = self.states["idle"].split(idle, within=wholes)
        self.teams = list(map(Team, wholes, idles, (each for _, each in teams)))

        pods = dict(sorted(totals.idle_pods.items(), key=lambda item: self._largest_first(item[1])))
        lines = self.states["idle"].split(("/".join(name), total) for name, total in pods.items())
        self.idle_pods: dict[PodName, Line] = dict(zip(pods, lines, strict=True))

    @property
    def is_measured(self) -> bool:
        return self.together("busy", "idle", "standby").exact.gpu_seconds > 0

    def together(self, *states: State) -> Line:
        return Line.sum("", [self.states[state] for state in states])

    def weight(self, total: Total) -> Decimal:
        """What shares are shares of."""
        return total.cost if self.is_priced else total.gpu_seconds

    def shares(self) -> dict[State, int]:
        weights = [self.weight(line.exact) for line in self.states.values()]
        return dict(zip(self.states, percents(weights), strict=True))

    def share(self, *states: State) -> str:
        """The sum of their `shares`, so that a sentence agrees with the table."""
        percent = sum(self.shares()[state] for state in states)
        if 0 < percent < 100:
            return f"{percent}%"
        return format_share(self.weight(self.together(*states).exact), self.weight(self.whole.exact))

    def brief(self, line: Line) -> str:
        """For a sentence."""
        if self.is_priced and not line.is_unpriced:
            return format_amount(line.cost, self.currency)
        return format_amount(line.gpu_hours, "GPU-hours", HOUR_DIGITS)

    def _largest_first(self, total: Total) -> tuple[Decimal, Decimal]:
        return -self.weight(total), -total.gpu_seconds


def peak_percent(totals: Totals, *states: State) -> int:
    """The largest share of an hour's GPU time that was in these states, rounded up."""
    return max(
        ceil(100 * sum(hour.states[state].gpu_seconds for state in states) / hour.total.gpu_seconds)
        for hour in totals.hours.values()
    )
