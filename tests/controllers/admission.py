"""Holds Fallow's word on each Workload, from before Kueue had tried it, against Kueue's answer."""

from typing import NamedTuple

from streams.placement.admission import Room
from streams.placement.demand import waiting_jobs
from streams.placement.survey import Survey
from tests.controllers.kueue import kueues_word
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
    survey = Survey(cluster, ms(0))
    for job in waiting_jobs(cluster, held_too=True):
        workload, fits = workloads[job.name], Room.coming(survey).admit(job)
        if (word := kueues_word(workload)) is None:
            verdict = "no answer"
        elif fits == (word["status"] == "True"):
            verdict = "both admit" if fits else "both refuse"
        else:
            verdict = (
                f"{'flagged' if job.unmodelled else 'wrong'}: only {'Fallow' if fits else 'Kueue'} admits"
            )
        yield Case(job.name, workload["metadata"].get("labels", {}).get("form", ""), verdict)
