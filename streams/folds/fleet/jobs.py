"""Follows each GPU job from the queue to its end: what it waited for, and what came of its time."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal

from msgspec import Struct

from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, format_time
from common.words import counted
from schemas.events.cloudevents import envelope
from schemas.events.jobs import Finished, JobEnded, JobEvent, JobStarted, Started, Wait
from schemas.records.objects import BoundPod, Named, Outcome, Removed, Workload
from schemas.records.scheduling import Needs, PodSet, is_gpu, mig_slices
from streams.cluster.pod_index import PodIndex
from streams.cluster.registers import Register
from streams.cluster.state import Cluster, Transition
from streams.placement.demand import shape_of

Cause = Literal["shortage", "fragmentation", "quota", "other"]
_USUAL_CARD_SLICES = 7


class _Waiting(Struct, array_like=True):
    cause: Cause
    since_ms: int  # for that cause
    earlier_ms: dict[Cause, int]

    def turn_to(self, cause: Cause, time_ms: int) -> None:
        self.earlier_ms[self.cause] = self.earlier_ms.get(self.cause, 0) + max(0, time_ms - self.since_ms)
        self.cause, self.since_ms = cause, max(time_ms, self.since_ms)


class Jobs(Struct):
    waiting: dict[str, _Waiting] = {}  # by UID
    cards: Register[float] = {}  # that each running job holds, by UID

    def note_causes(self, causes: dict[str, tuple[Cause, int]], cluster: Cluster, start_ms: int) -> None:
        """Takes each waiting job's cause and the time that it was queued. A cause holds from `start_ms`."""
        reserved = {each.uid for each in cluster.workloads.values() if each.state == "reserved"}
        for uid in self.waiting.keys() - causes.keys():
            if uid in reserved:
                self.waiting[uid].turn_to("other", start_ms)
            else:
                del self.waiting[uid]
        for uid, (cause, queued_ms) in causes.items():
            waiting = self.waiting.setdefault(uid, _Waiting(cause, max(start_ms, queued_ms), {}))
            if waiting.cause != cause:
                waiting.turn_to(cause, start_ms)

    def follow(self, transition: Transition, cluster: Cluster, start_ms: int) -> list[JobEvent]:
        self._follow_member(transition, cluster)
        before, after = _running(transition.before), _running(transition.after)
        if cluster.rules is None or not (before or after):
            return []
        if before and after and _started_ms(before) == _started_ms(after):
            return []
        # At each start the connector sends all that exists. What happened before that is not news.
        known_from_ms, name, end_ms = cluster.rules.time_ms, cluster.rules.cluster, start_ms + MINUTE_MS
        events: list[JobEvent] = []
        if before:
            ended = self._ended(before, transition)
            if _ended_ms(transition) > known_from_ms:
                events.append(
                    JobEnded(
                        **envelope(JobEnded, (before.uid, ended.started), before.key, end_ms, name),
                        data=ended,
                    )
                )
        if after:
            own = cluster.view(PodIndex).of_workload.get(after.key) if isinstance(after, Workload) else None
            pods = own.values() if own else ()
            self.cards[after.uid] = float(_cards(after, cluster, pods))
            started = self._started(after)
            if _started_ms(after) >= known_from_ms:
                events.append(
                    JobStarted(
                        **envelope(JobStarted, (after.uid, _started_ms(after)), after.key, end_ms, name),
                        data=started,
                    )
                )
        return events

    def _follow_member(self, transition: Transition, cluster: Cluster) -> None:
        """A Workload is admitted before its pods have nodes."""
        if isinstance(pod := transition.after, BoundPod) and pod.workload and pod.needs.gpus:
            workload = cluster.workload_of(pod)
            if workload and workload.uid in self.cards:
                self.cards[workload.uid] = float(_cards(workload, cluster, [pod]))

    def _started(self, job: BoundPod | Workload) -> Started:
        queued_ms = job.created_ms if isinstance(job, BoundPod) else job.queued_ms
        left_ms = total_ms = max(0, _started_ms(job) - (queued_ms or _started_ms(job)))
        waiting = self.waiting.pop(job.uid, None) or _Waiting("other", 0, {})
        waiting.turn_to("other", _started_ms(job))
        seconds = {}
        for cause in ("shortage", "fragmentation", "quota"):
            part_ms = min(left_ms, waiting.earlier_ms.get(cause, 0))
            seconds[cause], left_ms = part_ms / SECOND_MS, left_ms - part_ms
        return Started(
            **_about(job, f"started after waiting {total_ms / MINUTE_MS:,.1f} minutes"),
            wait_seconds=Wait(total=total_ms / SECOND_MS, other=left_ms / SECOND_MS, **seconds),
        )

    def _ended(self, job: BoundPod | Workload, transition: Transition) -> Finished:
        outcome: Outcome = "stopped"
        restarted_ms, started_ms = 0, _started_ms(job)
        if isinstance(transition.cause, Removed):
            outcome, restarted_ms = transition.cause.outcome, transition.cause.restarted_ms
        for each in (job, transition.after):
            if isinstance(each, Workload) and each.eviction:
                outcome = each.eviction
        cards, ended_ms = self.cards.pop(job.uid, 0.0), max(started_ms, _ended_ms(transition))
        gpu_hours = cards * (ended_ms - started_ms) / HOUR_MS
        return Finished(
            **_about(job, f"ended ({outcome}) after {gpu_hours:,.2f} GPU-hours"),
            outcome=outcome,
            started=format_time(started_ms),
            gpu_hours=gpu_hours,
            retried_gpu_hours=cards * max(0, min(restarted_ms, ended_ms) - started_ms) / HOUR_MS,
        )


def _running(thing: Named | None) -> BoundPod | Workload | None:
    if isinstance(thing, BoundPod) and (thing.needs.gpus or thing.fraction):
        return None if thing.workload or thing.is_daemon else thing
    if (
        isinstance(thing, Workload)
        and thing.state == "admitted"
        and any(s.needs.gpus for s in thing.pod_sets)
    ):
        return thing
    return None


def _started_ms(job: BoundPod | Workload) -> int:
    return job.bound_ms if isinstance(job, BoundPod) else job.admitted_ms


def _ended_ms(transition: Transition) -> int:
    return transition.cause.ended_ms if isinstance(transition.cause, Removed) else transition.cause.time_ms


def _cards(job: BoundPod | Workload, cluster: Cluster, pods: Iterable[BoundPod]) -> Fraction:
    """Only a pod of the job, on its node, shows how much of a card a replica or a fraction is."""
    if isinstance(job, BoundPod) and (host := cluster.hosts.get(job.node)):
        return host.cards_held(job)
    granted = {grant.pod_set: grant.count for grant in job.grants} if isinstance(job, Workload) else {}
    asked = sum(granted.get(each.name, each.count) * _usual_cards(each.needs) for each in _pod_sets(job))
    placed = (pod for pod in pods if pod.node in cluster.hosts and (pod.needs.gpus or pod.fraction))
    if (pod := min(placed, key=lambda each: each.key, default=None)) is None:
        return Fraction(asked)
    return cluster.hosts[pod.node].cards_held(pod) * asked / (_usual_cards(pod.needs) or 1)


def _usual_cards(needs: Needs) -> Fraction:
    slices = sum(
        units * (mig_slices(resource) or _USUAL_CARD_SLICES)
        for resource, units in needs.requests.items()
        if is_gpu(resource)
    )
    return Fraction(slices, _USUAL_CARD_SLICES)


def _pod_sets(job: BoundPod | Workload) -> tuple[PodSet, ...]:
    return job.pod_sets if isinstance(job, Workload) else (PodSet("main", 1, job.needs),)


def _about(job: BoundPod | Workload, what: str) -> dict[str, Any]:
    fraction = job.fraction if isinstance(job, BoundPod) else None
    shape = f"1 x {counted(fraction[0] / fraction[1], 'GPU')}" if fraction else shape_of(_pod_sets(job))
    return {
        "summary": f"{job.key} ({shape}) {what}.",
        "kind": "workload" if isinstance(job, Workload) else "pod",
        "namespace": job.namespace,
        "name": job.name,
        "uid": job.uid,
        "team": job.team or None,
        "shape": shape,
    }
