"""The report's charts, which pygal draws as SVG. They hold no names, and report.css colours them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import pygal  # type: ignore[import-untyped]
from markupsafe import Markup
from pygal.etree import etree  # type: ignore[import-untyped]

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, floor_to, parse_time
from connectors.recording.period import Period
from fallow.report.axis import Axis
from fallow.report.traces import Trace
from fallow.report.words import format_clock, format_day
from schemas.events.advice import PoolUse
from schemas.events.ledger import STATES, State
from sinks.ledger.totals import Totals

_BAND_PERCENT = 14  # how far a pod's states reach below the zero of its chart


class Chart(NamedTuple):
    width: int
    height: int
    drawing: Markup


class _Layer(NamedTuple):
    """Layers are painted in order, each from zero, and so cover a part of those before."""

    style: str
    heights: Sequence[float | None]  # one for each step
    is_filled: bool = True


class _FromStart(Axis):
    """Its steps are counted from the period's first hour, whatever their length."""

    def start_ms(self, index: int) -> int:
        start_ms = floor_to(self.period.start_ms, HOUR_MS) + index * self.step_ms
        return min(max(start_ms, self.period.start_ms), self.period.end_ms)


def fleet_chart(totals: Totals, axis: Axis) -> Chart:
    """The mean number of GPUs in each state. The axis has steps of whole hours."""
    gpus = [dict.fromkeys(STATES, 0.0) for _ in range(axis.steps)]
    for hour, breakdown in totals.hours.items():
        index = axis.step_of(parse_time(f"{hour}:00:00Z"))
        hours = (axis.start_ms(index + 1) - axis.start_ms(index)) / HOUR_MS
        for state, total in breakdown.states.items():
            gpus[index][state] += float(total.gpu_hours) / hours
    return _draw(_stack(gpus), axis, 860, 230, ticks=8, include_x_axis=True, min_scale=2, max_scale=6)


def pool_chart(pool: PoolUse, period: Period) -> Chart | None:
    """The mean number of GPUs that it had, that were held, and that were busy."""
    axis = _FromStart(period, pool.step_minutes * MINUTE_MS)
    if not any(pool.size_gpus):
        return None
    layers = [_Layer("size", pool.size_gpus), _Layer("idle", pool.held_gpus), _Layer("busy", pool.busy_gpus)]
    most = ceil(max(pool.size_gpus))
    labels = [{"value": gpus, "label": f"{gpus:,}"} for gpus in dict.fromkeys((0, most // 2, most))]
    return _draw(layers, axis, 420, 110, ticks=6, range=(0, most), y_labels=labels)


def pod_chart(trace: Trace) -> Chart:
    """Utilisation in percent, above a band of the pod's time by state."""
    band = [
        {state: -_BAND_PERCENT * ms / step.state_ms.total() for state, ms in step.state_ms.items() if ms}
        for step in trace.steps
    ]
    peaks = [None if step.peak is None else 100 * step.peak for step in trace.steps]
    means = [None if step.mean is None else 100 * step.mean for step in trace.steps]
    layers = [*_stack(band), _Layer("peak", peaks), _Layer("mean", means, is_filled=False)]
    labels = [{"value": percent, "label": f"{percent}%"} for percent in (0, 50, 100)]
    return _draw(layers, trace.axis, 420, 135, ticks=6, range=(-_BAND_PERCENT, 100), y_labels=labels)


def _stack(steps: Sequence[Mapping[State, float]]) -> list[_Layer]:
    return [
        _Layer(state, [sum(each.get(below, 0.0) for below in STATES[:count]) for each in steps])
        for count, state in reversed(list(enumerate(STATES, 1)))
        if any(each.get(state) for each in steps)
    ]


def _draw(layers: Sequence[_Layer], axis: Axis, width: int, height: int, ticks: int, **scale: Any) -> Chart:
    chart = pygal.XY(
        width=width,
        height=height,
        margin=2,
        margin_right=14,
        margin_top=6,
        xrange=axis.period,
        x_labels=_time_labels(axis.round_times_ms(ticks)),
        show_x_labels=bool(axis.round_times_ms(ticks)),
        truncate_label=-1,
        show_legend=False,
        show_dots=False,
        css=(),
        **scale,
    )
    for layer in layers:
        corners = list(_corners(layer, axis))
        chart.add(layer.style, corners, fill=layer.is_filled, allow_interruptions=not layer.is_filled)
    # The rest of pygal's document is a script, tooltips for it, and today's date.
    plot = chart.render_tree().find("*/*[@class='plot']")
    for series, layer in zip(plot.findall("g[@class]")[-len(layers) :], layers, strict=True):
        series.set("class", layer.style)
    for guide in plot.findall(".//title/.."):
        guide.remove(guide.find("title"))
    drawing = etree.tostring(plot, encoding="unicode")
    return Chart(width, height, Markup(re.sub(r"(\.\d)\d{3,}", r"\1", drawing)))  # tenths of a pixel will do


def _corners(layer: _Layer, axis: Axis) -> Iterator[tuple[int, float | None]]:
    """A value holds for all of its step. A line breaks where there is none."""
    end = 0
    for height, alike in groupby(layer.heights):
        start, end = end, end + len(list(alike))
        level = (height or 0.0) if layer.is_filled else height
        yield from ((axis.start_ms(start), level), (axis.start_ms(end), level))


def _time_labels(times_ms: Sequence[int]) -> list[dict[str, object]]:
    """At least one names the day."""
    labels = {ms: format_clock(ms) if ms % DAY_MS else format_day(ms) for ms in times_ms}
    if labels and all(ms % DAY_MS for ms in labels):
        labels[times_ms[0]] = f"{format_day(times_ms[0])} {labels[times_ms[0]]}"
    return [{"value": ms, "label": label} for ms, label in labels.items()]
