"""What each chart shows. static/charts.js draws it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from common.times import MINUTE_MS, format_time, parse_time
from common.words import counted
from fallow.dashboard.pages.formats import number
from fallow.dashboard.responses.common import Line, UsageChart
from fallow.dashboard.responses.control import FrameworkRow
from fallow.dashboard.responses.costs import Costs, TeamCosts
from fallow.dashboard.responses.overview import FleetChart, FreeNodes
from schemas.events.advice import PoolUse

_MOST_SERIES = 8  # there are no more colours that stay apart


class Chart(Struct):
    kind: Literal["lines", "bars", "areas"]  # the last two are stacked
    unit: str  # written after each value
    times: list[str]
    step_seconds: int
    series: list[tuple[str, Line]]
    zone: str = "UTC"
    number_format: str = ",.2~f"  # as d3-format reads it

    def is_empty(self) -> bool:
        return all(value is None for _, values in self.series for value in values)

    def in_words(self) -> str:
        """For those who cannot see it."""
        known = ((name, [value for value in values if value is not None]) for name, values in self.series)
        return " ".join(
            f"{name}: from {number(min(values))} to {number(max(values))}{self.unit}, "
            f"last {number(values[-1])}{self.unit}."
            for name, values in known
            if values
        )


def allocation(chart: FleetChart) -> Chart:
    series = [("Allocated", chart.allocated_cards), ("All cards", chart.total_cards)]
    return Chart("lines", " cards", chart.times, chart.step_seconds, series)


def gpu_use(chart: FleetChart) -> Chart:
    series = [
        ("All cards", chart.gpu_percent),
        ("Running tasks", chart.allocated_gpu_percent),
        ("Allocation rate", chart.allocated_percent),
    ]
    return Chart("lines", "%", chart.times, chart.step_seconds, series)


def gpu_memory(chart: FleetChart) -> Chart:
    series = [("All cards", chart.gpu_memory_percent), ("Running tasks", chart.allocated_gpu_memory_percent)]
    return Chart("lines", "%", chart.times, chart.step_seconds, series)


def usage(chart: UsageChart) -> Chart:
    series = [("GPU", chart.gpu_percent), ("GPU memory", chart.gpu_memory_percent)]
    return Chart("lines", "%", chart.times, chart.step_seconds, series)


def by_framework(frameworks: Sequence[FrameworkRow]) -> Chart:
    series = [(each.framework, each.chart.gpu_percent) for each in frameworks]
    axis = frameworks[0].chart
    return Chart("lines", "%", axis.times, axis.step_seconds, series)


def free_nodes(chart: FleetChart, groups: Sequence[FreeNodes]) -> Chart:
    series = [(f"{counted(each.free_cards, 'card')} free", each.trend) for each in groups]
    return Chart("areas", " nodes", chart.times, chart.step_seconds, _few(series, "More free"))


def pool_use(pool: PoolUse) -> Chart:
    start_ms, step_ms = parse_time(pool.since), pool.step_minutes * MINUTE_MS
    times = [format_time(start_ms + index * step_ms) for index in range(len(pool.size_gpus))]
    lines = {"Busy": pool.busy_gpus, "Held": pool.held_gpus, "Size": pool.size_gpus}
    if pool.floor_gpus:
        lines["Floor"] = [pool.floor_gpus] * len(times)
    series: list[tuple[str, Line]] = [(name, [*values]) for name, values in lines.items()]
    return Chart("lines", " cards", times, 60 * pool.step_minutes, series)


def by_team(
    costs: Costs, teams: Sequence[TeamCosts], figure: Literal["cost", "released", "realised"]
) -> Chart:
    """`teams` have one currency. Each keeps its place, and so its colour, in the charts of all figures."""

    def over_time(team: TeamCosts) -> Line:
        return [None if each is None else float(each) for each in getattr(team, f"{figure}_over_time")]

    return Chart(
        kind="bars",
        unit=f" {teams[0].currency}",
        times=costs.periods,
        step_seconds=3600 if costs.step == "hour" else 86400,
        series=_few([(team.team, over_time(team)) for team in teams], "All others"),
        zone=costs.time_zone,
        number_format=",.2f",
    )


def _few(series: list[tuple[str, Line]], rest_name: str) -> list[tuple[str, Line]]:
    if len(series) <= _MOST_SERIES:
        return series
    first, rest = series[: _MOST_SERIES - 1], series[_MOST_SERIES - 1 :]
    known = (
        [each for each in step if each is not None] for step in zip(*(line for _, line in rest), strict=True)
    )
    return [*first, (rest_name, [sum(values) if values else None for values in known])]
