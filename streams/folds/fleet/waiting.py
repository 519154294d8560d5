"""Decides, for every waiting job at once, why it waits and which cards it strands."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from common.amounts import Amount, to_money
from common.times import format_time
from common.words import first_few
from schemas.events.stranded import CloseReason, Release, RunningPod, Stranded
from schemas.records.scheduling import HOSTNAME
from streams.cluster.state import Cluster
from streams.folds.fleet.jobs import Cause
from streams.folds.fleet.reclaim.workloads import MOST_PODS
from streams.placement.demand import Demand, of_shape, shape_of, waiting_jobs
from streams.placement.diagnosis import Diagnosis
from streams.placement.fragments import Fragments, Taken
from streams.placement.launches import Launches
from streams.placement.layout import Layout
from streams.placement.quota import Quotas
from streams.placement.rivals import rivals_of
from streams.placement.standing_survey import StandingSurvey
from streams.placement.survey import Remedy, Survey

_MOST_NAMED = 3


class StrandedClaim(NamedTuple):
    """Cards of one node that one job strands."""

    since_ms: int
    cards: tuple[int, int]  # numerator and denominator


class Assessment(NamedTuple):
    verdicts: dict[str, Stranded | CloseReason]  # by UID
    causes: dict[str, tuple[Cause, int]]  # by UID, with the time that it was queued
    claims: dict[str, list[StrandedClaim]]  # by node
    passing: bool  # it may change with time alone


class _Cost(NamedTuple):
    per_hour: Amount | None
    currency: str | None
    list_price: bool


def assess(
    cluster: Cluster,
    nominated: Collection[str],
    start_ms: int,
    end_ms: int,
    earlier: Mapping[str, Stranded] | None = None,
) -> Assessment:
    """Of the cluster at `end_ms`. `nominated` has the pods that an autoscaler is adding a node for.

    `earlier` has the jobs that were stranded at the last look, by UID.
    """
    shapes = [of_shape(cluster, shape) for shape in (cluster.rules.shapes if cluster.rules else ())]
    jobs = waiting_jobs(cluster, held_too=True)
    if not (jobs or shapes):
        cluster.drop_view(StandingSurvey)
        return Assessment({}, {}, {}, False)
    survey = cluster.view(StandingSurvey).at(end_ms, len(jobs) + len(shapes))
    quotas, launches = Quotas(cluster), Launches(cluster, end_ms)
    writer = _Writer(survey.layout)
    assessment = Assessment({}, {}, defaultdict(list), bool(launches or nominated))
    stranded: list[tuple[Demand, Diagnosis]] = []

    promised = {
        job.uid for job in jobs for pod in job.pods if pod.nominated or (nominated and pod.key in nominated)
    }
    # Those that a node was launched for have the first call on it.
    for job in sorted(jobs + shapes, key=lambda job: job.uid not in promised) if promised else jobs + shapes:
        job = quotas.narrowed(job)
        diagnosis, over_quota = survey.diagnose(job.parts), quotas.blocks(job)
        verdict: Stranded | CloseReason
        # Where a sharing layer decides a pod's fit, no node counts as having room for it.
        cause: Cause = "other" if any(part[0].pod_set.needs.layer for part in job.parts) else "shortage"
        if diagnosis.verdict == "fits":
            verdict, cause = "fits", "quota" if over_quota else "other"
        elif job.kind != "shape" and not job.held and (launches.take(diagnosis) or job.uid in promised):
            verdict = "launching"
        elif diagnosis.verdict == "shortage":
            verdict = "shortage"
        elif job.held or job.undecided:
            verdict, cause = "held", "other"
        else:
            last = earlier and earlier.get(job.uid)
            remedy = survey.remedy(job.parts, last.moves if last else ())
            verdict = writer.describe(job, diagnosis, remedy, over_quota, max(start_ms, job.since_ms))
            cause = "fragmentation"
        assessment.verdicts[job.uid] = verdict
        if job.kind == "shape":
            continue
        assessment.causes[job.uid] = cause, job.since_ms
        for pod in job.pods:
            assessment.causes[pod.uid] = cause, pod.created_ms
        if isinstance(verdict, Stranded):
            stranded.append((job, diagnosis))

    _warn_of_rivals(survey, [job for job, _ in stranded], assessment.verdicts)
    taken: Taken = {}
    in_vain: set[tuple[Fragments, int]] = set()  # most of a long queue finds every card claimed
    # The job with the least choice goes first, so that the total does not depend on the jobs' names.
    for job, diagnosis in sorted(stranded, key=lambda each: each[1].free_gpus):
        if (ask := (diagnosis.fragments, diagnosis.requested_gpus)) in in_vain:
            continue
        if not (claimed := diagnosis.fragments.claim(diagnosis.requested_gpus, taken)):
            in_vain.add(ask)
        for node, cards in claimed.items():
            assessment.claims[survey.layout.hosts[node].name].append(
                StrandedClaim(job.since_ms, cards.as_integer_ratio())
            )
    return assessment


def _warn_of_rivals(survey: Survey, jobs: list[Demand], verdicts: dict[str, Stranded | CloseReason]) -> None:
    """Says so where a plan, or a part of it, would start another job."""
    plans = [(job, told) for job in jobs if isinstance(told := verdicts[job.uid], Stranded) and told.unblock]
    rivals = rivals_of(survey, [(job, told.unblock) for job, told in plans])
    for job, told in plans:
        if rival := rivals.get(job.uid):
            told.summary = f"{told.summary.removesuffix('.')}; but {rival.key} could take the room first."


def _cost(layout: Layout, fragments: Fragments, gpus: int) -> _Cost:
    """Of the cards that a job strands if it is the only one."""
    # Fractions are slow, so nodes that are alike are priced at once.
    alike = Counter(
        (layout.hosts[node].price, layout.hosts[node].cards, *cards.as_integer_ratio())
        for node, cards in fragments.claim(gpus, {}).items()
    )
    priced = [
        (price, Fraction(nodes * numerator, denominator * cards))
        for (price, cards, numerator, denominator), nodes in alike.items()
        if price and cards
    ]
    if not priced or len(priced) < len(alike):
        return _Cost(None, None, False)
    per_hour = sum((Fraction(price.node_hour) * share for price, share in priced), Fraction(0))
    return _Cost(to_money(per_hour), priced[0][0].currency, any(price.list_price for price, _ in priced))


class _Writer:
    """Describes stranded jobs. Most of a long queue differs only in whose job it is."""

    def __init__(self, layout: Layout) -> None:
        self._cost_of = cache(partial(_cost, layout))
        self._drafts: dict[Hashable, tuple[Remedy, Stranded]] = {}  # the remedy is kept so that its id holds

    def describe(
        self, job: Demand, diagnosis: Diagnosis, remedy: Remedy, over_quota: bool | None, since_ms: int
    ) -> Stranded:
        pod_sets = [part[0].pod_set for part in job.parts]
        asked = [(each.count, each.needs.gpus, each.needs.gpu_resource, each.required) for each in pod_sets]
        if (key := (id(remedy), diagnosis.figures, *asked)) not in self._drafts:
            cost = self._cost_of(diagnosis.fragments, diagnosis.requested_gpus)
            self._drafts[key] = remedy, _draft(shape_of(pod_sets), diagnosis, remedy, cost)
        draft = self._drafts[key][1]
        subject = (
            f"A job of shape {job.name} ({draft.shape}) could not"
            if job.kind == "shape"
            else f"{job.key} ({draft.shape}) cannot"
        )
        return replace(
            draft,
            summary=f"{subject} start: {draft.summary}{'; quota blocks it too' if over_quota else ''}.",
            kind=job.kind,
            namespace=job.namespace,
            name=job.name,
            uid=job.uid,
            team=job.team or None,
            priority=job.priority,
            since=format_time(since_ms),
            quota_blocked=over_quota,
            unmodelled=list(job.unmodelled),
        )


def _draft(shape: str, diagnosis: Diagnosis, remedy: Remedy, cost: _Cost) -> Stranded:
    """Of no job in particular."""
    return Stranded(
        summary=f"{why_not(diagnosis)}; {what_unblocks(remedy)}",
        kind="shape",
        namespace="",
        name="",
        uid="",
        team=None,
        shape=shape,
        priority=0,
        since="",
        resource=diagnosis.fragments.resource,
        requested_gpus=diagnosis.requested_gpus,
        free_gpus=diagnosis.free_gpus,
        placeable_gpus=diagnosis.placeable_gpus,
        largest_fit_gpus=diagnosis.largest_fit_gpus,
        level=diagnosis.level,
        cause=diagnosis.cause,
        cost_per_hour=cost.per_hour,
        currency=cost.currency,
        list_price=cost.list_price,
        quota_blocked=None,
        unmodelled=[],
        unblock=remedy.unblock[:MOST_PODS],
        unblock_exact=remedy.exact,
        placement=remedy.placement,
        backfill=remedy.backfill,
        moves=list(remedy.moves),
        moves_exact=remedy.moves_exact,
        awaits=list(remedy.awaits),
        never_fits=remedy.never_fits,
    )


def why_not(diagnosis: Diagnosis) -> str:
    free = f"{diagnosis.free_gpus:,} {'is' if diagnosis.free_gpus == 1 else 'are'} free"
    if diagnosis.verdict == "shortage":
        return f"it asks for {diagnosis.requested_gpus:,} and {free} on the nodes that it may use"
    if diagnosis.cause == "mig":
        return f"the equal of {free}, but in other MIG profiles"
    if diagnosis.cause != "topology":
        return f"{free}, but their nodes are short of {diagnosis.cause}"
    domain = "node" if diagnosis.level == HOSTNAME else diagnosis.level
    return f"{free}, but one {domain} can give at most {diagnosis.largest_fit_gpus:,}"


def what_unblocks(remedy: Remedy) -> str:
    def named(pods: Sequence[Release | RunningPod]) -> str:
        return first_few([f"{each.namespace}/{each.pod}" for each in pods], _MOST_NAMED)

    if remedy.unblock:
        return f"releasing idle {named(remedy.unblock)} would make room"
    if remedy.never_fits:
        return "it can never fit on the nodes that it may use, even if they were empty"
    none = f"no release of idle pods {'would' if remedy.exact else 'was found to'} make room"
    if remedy.moves:
        moves = [f"{each.namespace}/{each.pod} to {each.to_node}" for each in remedy.moves]
        return f"{none}, but moving {first_few(moves, _MOST_NAMED)} would"
    return f"{none}, but the end of {named(remedy.awaits)} would" if remedy.awaits else none
