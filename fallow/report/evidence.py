"""What the page needs beyond the summary, and gets from the folded history: charts, and other policies."""

from itertools import islice
from typing import NamedTuple

from rich.progress import Progress

from fallow.backtest.candidates import with_suggested
from fallow.backtest.rerun import Changes, rerun
from fallow.backtest.trial import Trial
from fallow.folding import Folded
from fallow.report.policies import PolicySet, policy_set
from fallow.report.summary import Summary
from fallow.report.traces import Trace, traces_of
from sinks.ledger.totals import PodName

MOST_CHARTS = 6


class Evidence(NamedTuple):
    threshold_percent: float
    traces: dict[PodName, Trace]  # of the pods whose idle time cost most, dearest first
    suggested: PolicySet | None  # None if no pod was measured, since zeros would read as a result
    own: PolicySet | None  # also None if the config has no policies


async def gather(done: Folded, summary: Summary, own: Trial, progress: Progress) -> Evidence:
    """`own` has been given the events of `done`."""
    settings, spend = done.settings, summary.spend
    if not spend.is_measured:
        return Evidence(settings.threshold_percent, {}, None, None)
    task = progress.add_task("Reporting", total=3)
    changes = Changes.of(done, with_suggested(settings))
    progress.advance(task)
    suggested = policy_set(changes.settings, await rerun(done, changes))
    progress.advance(task)
    traces = traces_of(list(islice(spend.idle_pods, MOST_CHARTS)), done, changes)
    progress.advance(task)
    own_set = policy_set(settings, own) if settings.policies else None
    return Evidence(settings.threshold_percent, traces, suggested, own_set)
