"""Writes the report: one page that needs no network and runs no script. Every list in it has a limit."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from common.times import HOUR_MS
from common.words import counted, printable
from fallow.report import advice, words
from fallow.report.axis import Axis
from fallow.report.charts import fleet_chart, pod_chart, pool_chart
from fallow.report.headline import headline_of
from fallow.report.lines import Line
from fallow.report.page_extras import LEAST_IDLE_PERCENT, PageExtras
from fallow.report.spend import peak_percent
from fallow.report.summary import Summary
from schemas.events.ledger import State

MOST_ROWS = 15
_MOST_POOLS = 12
_MOST_CHARACTERS = 600  # of any one text, which leaves room for the longest of notes
_MEANINGS: dict[State, str] = {
    "busy": "Held by a pod, and working",
    "idle": "Held by a pod, with little or no work",
    "standby": "Unused, but kept by an autoscaler's minimum or an exemption",
    "unmeasured": "Held by a pod, with no reading to trust",
    "free": "Held by no pod",
    "stranded": "Free, but no waiting job fits",
    "unavailable": "Cordoned, not ready or not offered",
}


def write_report(summary: Summary, evidence: PageExtras, path: Path) -> None:
    spend, items, review = summary.spend, summary.advice.items, summary.advice.review
    ordered = advice.in_reading_order(items)
    axis = Axis.over(summary.period, HOUR_MS)
    page = _PAGES.get_template("report.html.jinja").render(
        summary=summary,
        spend=spend,
        evidence=evidence,
        headline=headline_of(summary, evidence),
        first_things=ordered[: advice.FIRST],
        shown_items=ordered[:MOST_ROWS],
        removals={item.name: item for item in items if item.kind == "remove_nodes"},
        pool_charts=[(pool, pool_chart(pool, summary.period)) for pool in review.pools[:_MOST_POOLS]],
        waits=summary.stranded.waits(summary.period.end_ms),
        step_ms=axis.step_ms,
        fleet_chart=fleet_chart(summary.totals, axis) if spend.whole.exact.gpu_seconds else None,
        pod_charts={name: pod_chart(trace) for name, trace in evidence.traces.items()},
    )
    path.write_text(page, encoding="utf-8")


def _bounded(value: object) -> object:
    """Names come from annotations, which may be huge, or hold characters that turn the text around."""
    if type(value) is not str:  # a number, or markup that the templates made
        return value
    shown = words.NO_BREAK.join(map(printable, value[:_MOST_CHARACTERS].split(words.NO_BREAK)))
    return shown + "\N{HORIZONTAL ELLIPSIS}" * (len(value) > _MOST_CHARACTERS)


def _whole(command: str) -> Markup:
    """A command that was cut short would be another command."""
    return Markup("\n").join(map(printable, command.split("\n")))


_PAGES = Environment(
    loader=PackageLoader("fallow.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_bounded,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters |= {
    "counted": counted,
    "whole": _whole,
    "share_of": words.format_share,
    "lasting": words.format_length,
    "moment": words.format_moment,
    "figure": "{:,}".format,
}
_PAGES.globals |= {
    "MOST_ROWS": MOST_ROWS,
    "LEAST_IDLE_PERCENT": LEAST_IDLE_PERCENT,
    "MEANINGS": _MEANINGS,
    "peak_percent": peak_percent,
    "sum_of": Line.sum,
    "title_of": advice.title_of,
    "why_of": advice.why_of,
    "worth_of": advice.worth_of,
    "evidence_of": advice.evidence_of,
    "outlook_of": advice.outlook_of,
    "marks_of": advice.marks_of,
    "use_of": advice.use_of,
    "cost_of": advice.cost_of,
}
