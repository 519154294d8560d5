"""What the page needs beyond the summary, and gets from the folded history: charts, and other policies."""

from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from rich.progress import Progress

from fallow.backtest.candidates import with_suggested
from fallow.backtest.rerun import Changes, bystanders, decide, fleet_records, with_consent
from fallow.backtest.trial import Trial
from fallow.offline.pipeline import Folded
from fallow.report.policies import PolicySet, Result, policy_set
from fallow.report.summary import Summary
from fallow.report.traces import Trace, traces_of
from sinks.ledger.totals import PodName

MOST_CHARTS = 6
LEAST_IDLE_PERCENT = 10  # a large job that pauses now and then is no offender


class PageExtras(NamedTuple):
    threshold_percent: float
    traces: dict[PodName, Trace]  # of the pods whose idle time cost most, dearest first
    suggested: PolicySet | None  # None if no pod was measured, since zeros would read as a result
    with_bare_pods: Result | None  # what more they would do with consent to stop pods that have no owner
    own: PolicySet | None  # also None if the config has no policies
    without_work: dict[PodName, Decimal]  # GPU-seconds. The ledger's idle time also has light use in it.


async def gather(done: Folded, summary: Summary, own: Trial, progress: Progress) -> PageExtras:
    """`own` has been given the events of `done`."""
    settings, spend = done.settings, summary.spend
    if not spend.is_measured:
        return PageExtras(settings.threshold_percent, {}, None, None, None, {})
    task = progress.add_task("Reporting", total=3)
    offenders, tried = _offenders(summary), with_suggested(settings)
    changes = Changes.of(done, tried, await bystanders(done, tried, but=offenders))
    traces = traces_of(offenders, done, changes)
    progress.advance(task)
    records = await fleet_records(done, changes)
    progress.advance(task)
    suggested, with_bare_pods = await decide(records, done.period), None
    # JupyterHub's notebooks are bare pods, and often most of what is idle.
    if bare := {pod.uid for each in suggested.withheld if each.reason == "bare_pod" for pod in each.pods}:
        trial = await decide(list(with_consent(records, bare, "evict_bare_pods")), done.period)
        with_bare_pods = policy_set(changes.settings, trial).total
    progress.advance(task)
    return PageExtras(
        settings.threshold_percent,
        traces,
        policy_set(changes.settings, suggested),
        with_bare_pods if with_bare_pods and with_bare_pods.steps else None,
        policy_set(settings, own) if settings.policies else None,
        own.without_work(),
    )


def _offenders(summary: Summary) -> list[PodName]:
    offenders = (
        name
        for name, idle in summary.spend.idle_pods.items()
        if 100 * idle.exact.gpu_seconds >= LEAST_IDLE_PERCENT * summary.totals.pods[name].gpu_seconds
    )
    return list(islice(offenders, MOST_CHARTS))
