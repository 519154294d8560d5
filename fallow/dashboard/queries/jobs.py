"""The jobs that wait, and how long those of each shape have waited."""

from collections.abc import Iterable, Mapping
from typing import get_args

from common.times import SECOND_MS, format_time, parse_time
from fallow.dashboard.queries.prospects import job_id
from fallow.dashboard.responses.topology import ShapeRow, WaitingJob
from fallow.report.shapes import percentile
from schemas.events.jobs import Wait
from schemas.records.objects import Outcome
from sinks.view.jobs import CAUSES, ShapeTally
from streams.folds.fleet.fold import FleetFold
from streams.placement.demand import Demand, shape_of


def waiting_rows(fold: FleetFold, jobs: Iterable[Demand], until_ms: int) -> list[WaitingJob]:
    stranded, waits = fold.stranded.open, fold.jobs.waiting
    rows = [
        WaitingJob(
            id=job_id(job),
            kind=job.kind,
            namespace=job.namespace,
            name=job.name,
            team=job.team or None,
            shape=shape_of(part[0].pod_set for part in job.parts),
            priority=job.priority,
            since=format_time(job.since_ms),
            wait_seconds=max(0, until_ms - job.since_ms) // SECOND_MS,
            cause=waits[job.uid].cause if job.uid in waits else "other",
            stranded=stranded.get(job.uid),
        )
        for job in jobs
    ]
    rows += [
        WaitingJob(
            id=f"shape//{shape.name}",
            kind="shape",
            namespace="",
            name=shape.name,
            team=None,
            shape=shape.shape,
            priority=shape.priority,
            since=shape.since,
            wait_seconds=max(0, until_ms - parse_time(shape.since)) // SECOND_MS,
            cause="fragmentation",
            stranded=shape,
        )
        for shape in stranded.values()
        if shape.kind == "shape"
    ]
    return sorted(rows, key=lambda row: (row.stranded is None, -row.wait_seconds, row.namespace, row.name))


def shape_rows(tallies: Mapping[str, ShapeTally]) -> list[ShapeRow]:
    rows = []
    for shape, tally in tallies.items():
        waits = sorted(tally.waits_seconds)
        by_cause = {cause: round(tally.wait_seconds[cause], 3) for cause in CAUSES}
        rows.append(
            ShapeRow(
                shape=shape,
                started=len(waits),
                wait_p50_seconds=percentile(waits, 50),
                wait_p95_seconds=percentile(waits, 95),
                wait_seconds=Wait(total=round(sum(waits), 3), **by_cause),
                gpu_hours={outcome: round(tally.gpu_hours[outcome], 3) for outcome in get_args(Outcome)},
            )
        )
    return sorted(rows, key=lambda row: (-row.wait_seconds.total, row.shape))
