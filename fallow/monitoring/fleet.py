"""Counts what the folds have open, in a number of series that does not grow with the fleet."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeVar, get_args

from schemas import metrics
from schemas.events import Finding
from schemas.metrics import Labels, Metric
from schemas.stranded import JobKind
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.fleet import FleetFold

Gauges = dict[Metric, Mapping[Labels, float]]
K = TypeVar("K", str, Labels)

OTHER = "other"
MOST_CAUSES = 10


def fleet_gauges(fold: FleetFold) -> Gauges:
    return {metrics.FINDINGS: _findings(fold), metrics.STRANDED_JOBS: _stranded_jobs(fold)}


def consolidation_gauges(fold: ConsolidationFold) -> Gauges:
    nodes: dict[Labels, float] = {("candidate",): 0, ("blocked",): 0}
    savings: dict[Labels, float] = defaultdict(float)
    for machine in fold.roster.machines():
        if told := machine.told:
            verdict = "blocked" if told.verdict.blocked else "candidate"
            nodes[verdict,] += 1
            if told.saving_per_hour and machine.price:
                savings[verdict, machine.price.currency] += float(told.saving_per_hour)
    return {metrics.CONSOLIDATION: nodes, metrics.CONSOLIDATION_SAVING: savings}


def _findings(fold: FleetFold) -> Mapping[Labels, float]:
    pods: dict[Labels, float] = {(kind, flag): 0 for kind in get_args(Finding) for flag in ("false", "true")}
    for quiet in fold.reclaim.findings.values():
        pods[quiet.finding.finding, str(quiet.finding.standby).lower()] += 1
    return pods


def _stranded_jobs(fold: FleetFold) -> Mapping[Labels, float]:
    """A cause may be the name of any resource."""
    causes = largest(Counter(job.cause for job in fold.stranded.open.values()), MOST_CAUSES)
    # So that a sum is 0, and not missing, when no job is stranded.
    jobs: dict[Labels, float] = defaultdict(float, {(kind, OTHER): 0 for kind in get_args(JobKind)})
    for job in fold.stranded.open.values():
        jobs[job.kind, job.cause if job.cause in causes else OTHER] += 1
    return jobs


def largest(sizes: Mapping[K, float], most: int) -> set[K]:
    """Ties go by name, so that a series does not come and go from one minute to the next."""
    return set(sorted(sizes, key=lambda key: (-sizes[key], key))[:most])
