"""Writes a summary as one page that needs no network and runs no script."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from fallow.report.summary import Summary
from schemas.ledger import STATES, State

_MOST_ROWS = 100
_MOST_HOURLY_BARS = 96
_MEANINGS: dict[State, str] = {
    "busy": "held, and working",
    "idle": "held, measured, and not working",
    "standby": "idle at an autoscaler's minimum, or exempt",
    "unmeasured": "held, with no sample to trust",
    "free": "a pod could be placed there",
    "stranded": "free by count, but no waiting job fits",
    "unavailable": "cordoned, not ready or not advertised",
}


class Bar(NamedTuple):
    label: str
    gpu_hours: dict[State, float]


def write_report(summary: Summary, evidence: object, path: Path) -> None:
    pages = Environment(
        loader=PackageLoader("fallow.report", "."), autoescape=True, undefined=StrictUndefined
    )
    hourly = len(summary.totals.hours) <= _MOST_HOURLY_BARS
    bars = _bars(summary, hourly=hourly)
    page = pages.get_template("report.html.jinja").render(
        summary=summary,
        tables=summary.tables(_MOST_ROWS),
        bars=bars,
        bar_unit="hour" if hourly else "day",
        tallest=max((sum(bar.gpu_hours.values()) for bar in bars), default=0),
        meanings={state: _MEANINGS[state] for state in STATES if state in summary.totals.overall.states},
    )
    path.write_text(page, encoding="utf-8")


def _bars(summary: Summary, *, hourly: bool) -> list[Bar]:
    sums: dict[str, dict[State, float]] = defaultdict(lambda: dict.fromkeys(STATES, 0.0))
    for hour, breakdown in sorted(summary.totals.hours.items()):
        day, _, clock = hour.partition("T")
        for state, total in breakdown.states.items():
            sums[f"{day} {clock}:00" if hourly else day][state] += float(total.gpu_hours)
    return [Bar(label, gpu_hours) for label, gpu_hours in sums.items()]
