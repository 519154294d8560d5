"""The answer of `fallow fit`."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np
from msgspec import Struct
from rich.console import Console
from rich.text import Text

from common.errors import FallowError
from common.times import format_time
from common.words import counted, printable
from fallow.offline.snapshots import ClusterSnapshot
from fallow.report.stranded import format_fabric
from fallow.report.table import Table
from fallow.report.terminal import print_table
from schemas.events.stranded import Backfill, Move, Placement, Release, RunningPod
from schemas.records.objects import NodeInfo, key_of
from schemas.records.scheduling import PodSet, mig_slices
from streams.folds.fleet.waiting import what_unblocks, why_not
from streams.placement import fragmentation
from streams.placement.demand import of_shape, shape_of
from streams.placement.diagnosis import Diagnosis, Verdict
from streams.placement.gangs import Gang
from streams.placement.survey import Survey
from streams.rules.remarks import notes_on

_MOST_ROWS = 10


class Domain(Struct):
    labels: dict[str, str]
    free_gpus: int
    room_for_pods: int


class Answer(Struct, kw_only=True):
    summary: str
    time: str
    shape: str
    fits: bool
    verdict: Verdict
    requested_gpus: int
    free_gpus: int
    placeable_gpus: int
    largest_fit_gpus: int
    level: str | None
    cause: str | None
    unblock: list[Release] = []
    unblock_exact: bool = True
    moves: list[Move] = []
    moves_exact: bool = False
    awaits: list[RunningPod] = []
    never_fits: bool = False
    placement: Placement | None  # now if it fits, else once `unblock` or `moves` is carried out
    backfill: Backfill | None = None
    domains: list[Domain]  # those with free GPUs, the roomiest first
    expected_fragmentation: float | None
    notes: list[str]


def answer_for(shape: PodSet, snapshot: ClusterSnapshot) -> Answer:
    cluster = snapshot.cluster
    _check_names(shape, snapshot)
    survey, parts = Survey(cluster, snapshot.time_ms), of_shape(cluster, shape).parts
    diagnosis, name = survey.diagnose(parts), shape_of([shape])
    answer = Answer(
        summary=f"{name} fits.",
        time=format_time(snapshot.time_ms),
        shape=name,
        fits=diagnosis.verdict == "fits",
        verdict=diagnosis.verdict,
        requested_gpus=diagnosis.requested_gpus,
        free_gpus=diagnosis.free_gpus,
        placeable_gpus=diagnosis.placeable_gpus,
        largest_fit_gpus=diagnosis.largest_fit_gpus,
        level=diagnosis.level or None,
        cause=diagnosis.cause or None,
        placement=None,
        domains=_domains(diagnosis, parts[0][0]),
        expected_fragmentation=fragmentation.of_cluster(cluster),
        notes=[*snapshot.notes, *notes_on(cluster.hosts.values()), *_on_layers(cluster.hosts.values())],
    )
    if answer.fits:
        answer.placement = survey.placement(diagnosis.attempt)
    else:
        remedy = survey.remedy(parts)
        answer.summary = f"{name} does not fit: {why_not(diagnosis)}; {what_unblocks(remedy)}."
        answer.unblock, answer.unblock_exact = remedy.unblock, remedy.exact
        answer.moves, answer.moves_exact = list(remedy.moves), remedy.moves_exact
        answer.awaits, answer.never_fits = list(remedy.awaits), remedy.never_fits
        answer.placement, answer.backfill = remedy.placement, remedy.backfill
    return answer


def print_answer(answer: Answer) -> None:
    console = Console()
    console.print(Text(printable(answer.summary), "bold"), soft_wrap=True)
    releases = [
        [
            key_of(step.namespace, step.pod) + " (do-not-disrupt)" * step.do_not_disrupt,
            step.node,
            f"{step.gpus:.3g}",
        ]
        for step in answer.unblock
    ]
    moves = [[key_of(m.namespace, m.pod), m.node, m.to_node, f"{m.gpus:.3g}"] for m in answer.moves]
    ends = [[key_of(each.namespace, each.pod), each.node, f"{each.gpus:.3g}"] for each in answer.awaits]
    seats = [[seat.node, f"{seat.pods:,}"] for seat in answer.placement.seats] if answer.placement else []
    domains = [
        [_path(each.labels), f"{each.free_gpus:,}", f"{each.room_for_pods:,}"] for each in answer.domains
    ]
    for table in (
        Table("Idle pods to release", ["Pod", "Node", "GPUs"], releases, 2),
        Table("Pods to move", ["Pod", "From", "To", "GPUs"], moves, 3),
        Table("Pods whose end would make room", ["Pod", "Node", "GPUs"], ends, 2),
        Table("Where it would go" if answer.fits else "Where it would then go", ["Node", "Pods"], seats, 1),
        Table("Free now", ["Domain", "GPUs", "Room for pods"], domains, 1).shortened(_MOST_ROWS),
    ):
        if table.rows:
            print_table(table, console)
    console.print()
    for line in [*_remarks(answer), *answer.notes]:
        console.print(Text(printable(line)), soft_wrap=True)


def _remarks(answer: Answer) -> list[str]:
    remarks = []
    if placement := answer.placement:
        remarks.append(f"Bus bandwidth of that placement: {format_fabric(placement.fabric)}.")
    if (answer.unblock and not answer.unblock_exact) or (answer.moves and not answer.moves_exact):
        remarks.append("The plan works, but the search was cut short and a smaller one may exist.")
    if (backfill := answer.backfill) and backfill.gpus:
        remarks.append(
            f"Meanwhile other jobs could use {backfill.gpus:,} of the free GPUs, "
            f"at most {backfill.largest_pod_gpus:,} in one pod, without delaying it."
        )
    if answer.expected_fragmentation is not None:
        remarks.append(
            f"Expected fragmentation for this cluster's mix of pods: {answer.expected_fragmentation:.1%}."
        )
    return [*remarks, f"As of {answer.time}."]


def _on_layers(hosts: Iterable[NodeInfo]) -> list[str]:
    layers = Counter(host.layer for host in hosts if host.layer)
    return [
        f"Left out: {counted(nodes, 'node')} under {layer}, where the fit is not modelled."
        for layer, nodes in sorted(layers.items())
    ]


def _path(labels: dict[str, str]) -> str:
    return " / ".join(labels.values())


def _domains(diagnosis: Diagnosis, gang: Gang) -> list[Domain]:
    capacity = diagnosis.attempt.left
    depth = gang.required_depth or len(gang.levels)
    domains, rooms = (
        gang.domains(capacity.layout, depth),
        gang.rooms(capacity.layout, gang.slots(capacity))[depth],
    )
    free = domains.total(diagnosis.fragments.by_node)
    return [
        Domain(
            capacity.layout.labels_of(domains.first_node[each], domains.path),
            int(free[each]),
            int(rooms[each]),
        )
        for each in np.lexsort((-free, -rooms))
        if free[each]
    ]


def _check_names(shape: PodSet, snapshot: ClusterSnapshot) -> None:
    """A misspelt name would otherwise read as a shortage."""
    hosts = snapshot.cluster.hosts.values()
    if not hosts:
        raise FallowError(f"there is no Node as of {format_time(snapshot.time_ms)}.")
    labels = {label for host in hosts for label in host.labels}
    resources = {resource for host in hosts for resource in host.allocatable}
    wanted = [
        ("label", name, labels) for name in (shape.required, *(r.key for r in shape.needs.selector)) if name
    ]
    wanted += [("resource", name, resources) for name in shape.needs.requests if not mig_slices(name)]
    for kind, name, known in wanted:
        if name not in known:
            alike = [each for each in sorted(known) if name in each] or get_close_matches(name, sorted(known))
            hint = f" Did you mean {' or '.join(alike[:3])}?" if alike else ""
            raise FallowError(printable(f"no node has the {kind} {name}.{hint}"))
