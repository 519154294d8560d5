"""The outlines of the report's charts, as SVG paths in a box that the page stretches to fit."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import floor, log10
from typing import NamedTuple

from fallow.report.axis import Axis
from fallow.report.traces import Trace
from schemas.ledger import STATES, State
from schemas.times import HOUR_MS, parse_time
from sinks.ledger.totals import Totals

WIDTH, HEIGHT = 2000, 400


class Layer(NamedTuple):
    """Layers are painted in order, each from the baseline, and so cover the lower part of those before."""

    style: str
    path: str


class FleetChart(NamedTuple):
    axis: Axis
    top_gpus: float
    layers: list[Layer]


class PodChart(NamedTuple):
    layers: list[Layer]
    band: list[Layer]  # its time by state


def fleet_chart(totals: Totals, axis: Axis) -> FleetChart:
    """The mean number of GPUs in each state. The axis has steps of whole hours."""
    gpus = [dict.fromkeys(STATES, 0.0) for _ in range(axis.steps)]
    for hour, breakdown in totals.hours.items():
        index = axis.index(parse_time(f"{hour}:00:00Z"))
        hours = (axis.start_ms(index + 1) - axis.start_ms(index)) / HOUR_MS
        for state, total in breakdown.states.items():
            gpus[index][state] += float(total.gpu_hours) / hours
    top_gpus = _round_top(max(sum(each.values()) for each in gpus))
    shares = [{state: count / top_gpus for state, count in each.items()} for each in gpus]
    return FleetChart(axis, top_gpus, _stack(shares, axis))


def pod_chart(trace: Trace, axis: Axis) -> PodChart:
    shares = [
        {state: ms / step.state_ms.total() for state, ms in step.state_ms.items() if ms}
        for step in trace.steps
    ]
    layers = [
        Layer("peak", _outline([step.peak for step in trace.steps], axis)),
        Layer("mean", _outline([step.mean for step in trace.steps], axis)),
    ]
    return PodChart(layers, _stack(shares, axis))


def _stack(shares: Sequence[Mapping[State, float]], axis: Axis) -> list[Layer]:
    layers = []
    for count, state in reversed(list(enumerate(STATES, 1))):
        tops = [
            sum(each.get(below, 0.0) for below in STATES[:count]) if each.get(state) else None
            for each in shares
        ]
        layers.append(Layer(state, _outline(tops, axis)))
    return [layer for layer in layers if layer.path]


def _outline(heights: Sequence[float | None], axis: Axis) -> str:
    """Steps, each from 0 to 1. None is a gap, across which nothing is drawn."""

    def x(index: int) -> int:
        return round(WIDTH * axis.share(axis.start_ms(index)))

    levels = [None if height is None else round(HEIGHT * (1 - min(height, 1))) for height in heights]
    path, index, is_open = [], 0, False
    for level, alike in groupby([*levels, None]):
        start, index = index, index + len(list(alike))
        if level is not None:
            path.append(f"{'' if is_open else f'M{x(start)} {HEIGHT}'}V{level}H{x(index)}")
        elif is_open:
            path.append(f"V{HEIGHT}")
        is_open = level is not None
    return "".join(path)


def _round_top(highest: float) -> float:
    """A round number that is at least as high, and whose half is round too."""
    highest = max(2.0, round(highest, 6))
    scale = 10 ** floor(log10(highest))
    tops = (each * scale for each in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10))
    return float(next(top for top in tops if top >= highest and round(top) % 2 == 0))
