"""Holds Fallow's word on each Workload, from before Kueue had tried it, against Kueue's answer."""

from typing import NamedTuple

from streams.placement.admission import Room
from streams.placement.demand import waiting_jobs
from streams.placement.gangs import place_all
from streams.placement.survey import Survey
from tests.controllers.kueue import kueues_word
from tests.support.queues import HOST
from tests.support.scene import ms
from tests.support.surveys import cluster_of


class Case(NamedTuple):
    name: str
    form: str
    verdict: str


def judge(objects):
    """Each Workload is judged as if it were alone."""
    workloads = {each["metadata"]["name"]: each for each in objects if each["kind"] == "Workload"}
    untried = [each | {"status": {}} if each["kind"] == "Workload" else each for each in objects]
    cluster = cluster_of(untried)
    survey, answered = Survey(cluster, ms(0)), cluster_of(objects)
    for job in waiting_jobs(cluster, held_too=True):
        workload, fits = workloads[job.name], Room.coming(survey).admit(job)
        if (word := kueues_word(workload)) is None:
            verdict = "no answer"
        elif fits and word["status"] == "True" and _has_other_seats(survey, job, answered.workloads[job.key]):
            verdict = "wrong: other nodes"
        elif fits == (word["status"] == "True"):
            verdict = "both admit" if fits else "both refuse"
        else:
            verdict = (
                f"{'flagged' if job.unmodelled else 'wrong'}: only {'Fallow' if fits else 'Kueue'} admits"
            )
        yield Case(job.name, workload["metadata"].get("labels", {}).get("form", ""), verdict)


def _has_other_seats(survey, job, admitted):
    """Only where Fallow means to pick the very nodes: not for slices, a group, or more than a minimum."""
    counts = {grant.pod_set: grant.count for grant in admitted.grants}
    if job.unmodelled or any(
        each.slices or each.group or each.count != counts[each.name] for each in admitted.pod_sets
    ):
        return False
    attempt = place_all(survey.capacity, Room.coming(survey).quotas.allowed_parts(job))
    ours = {(seat.pod_set, seat.node, seat.pods) for seat in survey.placement(attempt).seats}
    theirs = {
        (grant.pod_set, each.labels[HOST], each.count)
        for grant in admitted.grants
        for each in grant.assignments
    }
    return ours != theirs
