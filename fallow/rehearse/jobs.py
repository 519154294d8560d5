"""Reads the list of jobs."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

from common.errors import FallowError
from common.times import parse_time
from connectors.files.sheet import Row, column_name, read_csv, with_column
from fallow.rehearse.cells import MAX_POD_GPUS, RESOURCE_COLUMNS, DayCounts, number, resources, span_ms, whole
from schemas.records.objects import NodeInfo
from schemas.records.scheduling import GPU, HOSTNAME, MAX_AMOUNT, Needs, PodSet, Requirement
from streams.placement.demand import gang_of
from streams.placement.policies import MODEL
from streams.placement.rehearsal import RehearsedJob

MAX_JOBS = 200_000
MAX_PODS = 1_000_000
_ALIASES = {
    "job": "name",
    "gpu": "gpus",
    "cpus": "cpu",
    "model": "models",
    "num_gpu": "gpus",
    "gpu_spec": "models",
    "creation_time": "arrival",
}
_OPENB_COLUMNS = {"gpu_milli", "scheduled_time", "deletion_time"}
_COLUMNS = {"name", "arrival", "duration", "pods", "gpus", "within", "models", *RESOURCE_COLUMNS}
_TIME_COLUMNS = "arrival", "duration", "scheduled_time", "deletion_time"
_LEVEL_ALIASES = {"node": HOSTNAME, "model": MODEL}

_NEVER_RAN = "Jobs left out, since the trace never scheduled them and so gives no duration"
_ROUNDED = "Jobs that ask for part of a GPU, and are given a whole one"
_ENDLESS = "Jobs with no duration, which never end"
_AT_START = "Jobs with no arrival, which come at the start"


class JobList(NamedTuple):
    jobs: list[RehearsedJob]
    notes: list[str]  # on what was assumed or left out


class _Entry(NamedTuple):
    name: str
    arrival_ms: int | None
    duration_ms: int | None
    pod_set: PodSet


class _Arrival(NamedTuple):
    time_ms: int
    is_date: bool


def read_jobs(path: Path, hosts: Sequence[NodeInfo], levels: Sequence[str]) -> JobList:
    """`levels` are the config's. A label that a job names outside them is a level on its own."""
    sheet = read_csv(path, with_column("gpus", _ALIASES))
    reader = _Reader({label for host in hosts for label in host.labels})
    entries = []
    # The openb trace is known to be in seconds.
    day_counts = [] if "gpu_milli" in sheet.columns else list(map(DayCounts, _TIME_COLUMNS))
    for count, row in enumerate(sheet.rows(), 1):
        if count > MAX_JOBS:
            raise row.error(f"a rehearsal may have {MAX_JOBS:,} jobs")
        if entry := reader.read(row):
            entries.append(entry)
        for each in day_counts:
            each.add(row)
    for each in day_counts:
        each.check()
    if not entries:
        raise FallowError(f"{path} lists no job to run")

    configured = tuple(level for level in map(column_name, levels) if level in reader.labels)
    named = sorted({entry.pod_set.required for entry in entries} - {"", HOSTNAME})
    paths = [each for each in (configured, *((label,) for label in named)) if each]
    start_ms = min((entry.arrival_ms for entry in entries if entry.arrival_ms is not None), default=0)
    jobs = [
        RehearsedJob(
            name, start_ms if arrival_ms is None else arrival_ms, duration_ms, gang_of(pod_set, paths)
        )
        for name, arrival_ms, duration_ms, pod_set in entries
    ]
    notes = [f"{what}: {count:,}." for what, count in sorted(reader.counts.items())]
    if ignored := [name for name in sheet.columns if name and name not in _COLUMNS | _OPENB_COLUMNS]:
        notes.append(f"Columns of the job list that are not used: {', '.join(ignored)}.")
    return JobList(jobs, notes + _notes_on_nodes(hosts, jobs))


def _notes_on_nodes(hosts: Sequence[NodeInfo], jobs: Sequence[RehearsedJob]) -> list[str]:
    """Any column of the node list is a valid label, so one that is misspelt would pass unseen."""
    notes = [
        f"Nodes that give no {resource}, and so never run out of it: {count:,}."
        for resource in sorted({resource for job in jobs for resource in job.gang.pod_set.needs.requests})
        if (count := sum(host.allocatable[resource] == MAX_AMOUNT for host in hosts))
    ]
    used = {MODEL, *(level for job in jobs for level in job.gang.levels)}
    if unused := sorted({label for host in hosts for label in host.labels} - used):
        notes.append(f"Columns of the node list that are not used: {', '.join(unused)}.")
    return notes


class _Reader:
    def __init__(self, labels: set[str]) -> None:
        self.labels = labels
        self.counts: Counter[str] = Counter()
        self._dated: bool | None = None

    def read(self, row: Row) -> _Entry | None:
        if "scheduled_time" in row.cells and not row.text("scheduled_time"):
            self.counts[_NEVER_RAN] += 1
            return None
        name = row.text("name") or f"line-{row.line}"
        return _Entry(name, self._arrival_ms(row), self._duration_ms(row), self._pod_set(row))

    def _arrival_ms(self, row: Row) -> int | None:
        if (arrival := row.value("arrival", _arrival)) is None:
            self.counts[_AT_START] += 1
            return None
        if self._dated not in (None, arrival.is_date):
            raise row.error("arrival: give dates in all rows, or in none")
        self._dated = arrival.is_date
        return arrival.time_ms

    def _duration_ms(self, row: Row) -> int | None:
        if (duration_ms := row.value("duration", span_ms)) is not None:
            return duration_ms
        if not (row.text("scheduled_time") and row.text("deletion_time")):
            self.counts[_ENDLESS] += 1
            return None
        duration_ms = row.required("deletion_time", span_ms) - row.required("scheduled_time", span_ms)
        if duration_ms < 0:
            raise row.error("deletion_time is before scheduled_time")
        return duration_ms

    def _pod_set(self, row: Row) -> PodSet:
        gpus = row.required("gpus", partial(number, most=MAX_POD_GPUS))
        if gpus.denominator > 1 or (gpus and row.value("gpu_milli", whole(0, 1000)) not in (None, 1000)):
            self.counts[_ROUNDED] += 1
        requests = {name: amount for name, amount in (resources(row) | {GPU: ceil(gpus)}).items() if amount}
        models = sorted({model.strip() for model in re.split("[|,;]", row.text("models").casefold())} - {""})
        selector = (Requirement(MODEL, "In", tuple(models)),) if models else ()
        pods = row.value("pods", whole(1, MAX_PODS)) or 1
        return PodSet("main", pods, Needs(requests, selector), required=self._level(row))

    def _level(self, row: Row) -> str:
        name = column_name(row.text("within"))
        if (level := _LEVEL_ALIASES.get(name, name)) and level not in self.labels:
            known = ", ".join(["node", *sorted(self.labels - {*_LEVEL_ALIASES.values()})])
            raise row.error(f"within: no node has the label {name}. Use one of: {known}")
        return level


def _arrival(text: str) -> _Arrival:
    with suppress(ValueError):
        return _Arrival(span_ms(text), is_date=False)
    with suppress(ValueError):
        return _Arrival(parse_time(text), is_date=True)
    raise ValueError("a time such as 2026-09-17T14:00, or one since the start such as 90 (seconds) or 1h30m")
