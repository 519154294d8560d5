"""Where the money went, by state, team and pod. Every table's rows add up to the lines that they share."""

from decimal import Decimal
from typing import NamedTuple, Self

from fallow.report.lines import Line, percents
from fallow.report.traces import PodName
from schemas.ledger import STATES, State
from sinks.ledger.dimensions import PLATFORM, UNATTRIBUTED
from sinks.ledger.totals import Breakdown, Total, Totals


class Team(NamedTuple):
    whole: Line
    idle: Line
    exact: Breakdown


class Spend(NamedTuple):
    """Teams and pods come dearest first."""

    whole: Line
    states: dict[State, Line]  # all of them, even those with no time
    teams: list[Team]
    idle_pods: dict[PodName, Line]

    @classmethod
    def of(cls, totals: Totals) -> Self:
        whole = Line.of("Total", totals.overall.total)
        parts = whole.split((state, totals.overall.states.get(state, Total())) for state in STATES)
        states = dict(zip(STATES, parts, strict=True))

        teams = sorted(totals.teams.items(), key=lambda item: _dearest_first(item[1].total))
        names = [PLATFORM if team is None else team or UNATTRIBUTED for team, _ in teams]
        wholes = whole.split(zip(names, (each.total for _, each in teams), strict=True))
        idle = zip(names, (each.states.get("idle", Total()) for _, each in teams), strict=True)
        idles = states["idle"].split(idle, within=wholes)

        pods = dict(sorted(totals.idle_pods.items(), key=lambda item: _dearest_first(item[1])))
        pod_lines = states["idle"].split(("/".join(name), total) for name, total in pods.items())
        return cls(
            whole,
            states,
            list(map(Team, wholes, idles, (each for _, each in teams))),
            dict(zip(pods, pod_lines, strict=True)),
        )

    @property
    def is_priced(self) -> bool:
        return self.whole.exact.cost > 0

    def weight(self, total: Total) -> Decimal:
        """What shares are shares of: the cost or, where nothing has one, the time."""
        return total.cost if self.is_priced else total.gpu_seconds

    def shares(self) -> dict[State, int]:
        weights = [self.weight(line.exact) for line in self.states.values()]
        return dict(zip(self.states, percents(weights), strict=True))


def _dearest_first(total: Total) -> tuple[Decimal, Decimal]:
    return -total.cost, -total.gpu_seconds
