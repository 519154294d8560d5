"""Follows each reclaim on demand to its end: the job that it was for starts, or does not.

A replay has no answers from the reaper, so this goes by the pods. A decision whose pods stay has no end.
"""

from collections.abc import Sequence, Set
from functools import cached_property

from msgspec import Struct

from common.times import HOUR_MS, MINUTE_MS
from schemas.events.actions import Action, ActionEvent, ActionMissed, ActionServed, Miss, WaitingJob
from schemas.records.lifecycle import Change
from schemas.records.objects import BoundPod, PodGroup, Removed, Workload
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim import wording
from streams.folds.fleet.reclaim.spells import Spells, event_of
from streams.placement.demand import Demand, waiting_jobs
from streams.placement.quota import Quotas
from streams.placement.survey import Survey

PATIENCE_MS = 5 * MINUTE_MS  # for the job to start, once the pods have gone
_LATE_MS = 2 * MINUTE_MS  # a decision can close before its pods show that they have been stopped
_DISTRUST_MS = HOUR_MS


class Awaited(Struct):
    action: Action  # as it was planned
    job: WaitingJob
    open_ms: int  # when the decision last stood, or one of its pods was last seen to end
    gone_ms: int | None = None  # when the last of its pods went
    was_admitted: bool = False
    minutes_with_room: int = 0
    node: str = ""  # where the job last had room
    has_begun: bool = False  # some of its pods have ended or are ending. A StatefulSet's go one at a time.

    def has_passed_up_room(self) -> bool:
        """A single minute may have ended just before the scheduler gave the room away."""
        return self.minutes_with_room > 1


class Outcomes(Struct):
    awaited: dict[str, Awaited] = {}  # by spell
    # By UID, jobs that had room and did not start. Something that is not known holds them back.
    passed_over_until_ms: dict[str, int] = {}

    def expect(self, action: Action, end_ms: int) -> None:
        """An earlier decision on the same pods has no end, unless it is being carried out."""
        uids = {pod.uid for pod in action.pods}
        if action.for_job:
            self.awaited = {
                key: each
                for key, each in self.awaited.items()
                if each.has_begun or all(pod.uid not in uids for pod in each.action.pods)
            }
            self.awaited[action.spell] = Awaited(action, action.for_job, end_ms)

    def passed_over(self, now_ms: int) -> Set[str]:
        self.passed_over_until_ms = {uid: ms for uid, ms in self.passed_over_until_ms.items() if ms > now_ms}
        return self.passed_over_until_ms.keys()

    def follow(
        self, changes: Sequence[Change], cluster: Cluster, spells: Spells, name: str, end_ms: int
    ) -> list[ActionEvent]:
        """`name` is the cluster's."""
        if not self.awaited:
            return []
        open_spells = {spell.action.spell for spell in spells.open.values()}
        by_uid, waiting = cluster.view(PodIndex).by_uid, _Waiting(cluster, end_ms)
        ended_ms = {each.uid: each.ended_ms for each in changes if isinstance(each, Removed)}
        admitted = set(filter(None, map(_admitted_uid, changes)))
        left = {
            spell: [by_uid[pod.uid] for pod in each.action.pods if pod.uid in by_uid]
            for spell, each in self.awaited.items()
        }
        unready = {each.job.uid for spell, each in self.awaited.items() if left[spell]}
        events = []
        for spell, each in sorted(self.awaited.items()):
            each.was_admitted |= each.job.uid in admitted
            is_ending = any(pod.terminating for pod in left[spell])
            is_ending = is_ending or any(pod.uid in ended_ms for pod in each.action.pods)
            each.has_begun |= is_ending
            each.open_ms = end_ms if is_ending or spell in open_spells else each.open_ms
            if not all(pod.terminating for pod in left[spell]):
                if end_ms >= each.open_ms + _LATE_MS:
                    del self.awaited[spell]
                continue
            if each.was_admitted and not waiting.is_incomplete(each.job):
                del self.awaited[spell]
                self.passed_over_until_ms.pop(each.job.uid, None)
                events.append(event_of(ActionServed, wording.service(each.action, each.job), name, end_ms))
                continue
            if left[spell]:
                continue
            last_ms = max(ended_ms.get(pod.uid, 0) for pod in each.action.pods)
            each.gone_ms = each.gone_ms or last_ms or end_ms
            if node := waiting.node_with_room(each.job):
                each.node, each.minutes_with_room = node, each.minutes_with_room + 1
                if each.has_passed_up_room():
                    self.passed_over_until_ms[each.job.uid] = end_ms + _DISTRUST_MS
            if end_ms >= each.gone_ms + PATIENCE_MS:
                del self.awaited[spell]
                why = waiting.why_missed(each, is_unready=each.job.uid in unready)
                missed = wording.miss(each.action, each.job, why, each.node)
                events.append(event_of(ActionMissed, missed, name, end_ms))
        return events


def _admitted_uid(change: Change) -> str | None:
    match change:
        case BoundPod() | Workload(state="admitted") | PodGroup(state="running"):
            return change.uid
    return None


class _Waiting:
    """The jobs that wait at the end of one minute."""

    def __init__(self, cluster: Cluster, end_ms: int) -> None:
        self._cluster = cluster
        self._end_ms = end_ms

    def is_incomplete(self, job: WaitingJob) -> bool:
        """It has been admitted, but the scheduler finds no node for some of its pods."""
        return job.uid in self._incomplete

    def node_with_room(self, waiting: WaitingJob) -> str:
        """Empty unless the job waits, and has both room and quota."""
        job = self._jobs.get(waiting.uid)
        if job is None or job.held or (parts := self._quotas.allowed_parts(job)) is None:
            return ""
        attempt = self._survey.diagnose(parts).attempt
        return "" if attempt.stuck else self._survey.layout.hosts[min(attempt.placed[-1][1])].name

    def why_missed(self, awaited: Awaited, *, is_unready: bool) -> Miss:
        if (job := self._jobs.get(awaited.job.uid)) is None:
            if self.is_incomplete(awaited.job):
                return "unschedulable"
            queued = [*self._cluster.workloads.values(), *self._cluster.pod_groups.values()]
            is_there = any(each.uid == awaited.job.uid for each in queued)
            return "held" if is_there else "gone"
        if job.held:
            return "held"
        if awaited.has_passed_up_room() or self.node_with_room(awaited.job):
            return "not_retried"
        if is_unready:
            return "not_released"
        return "quota" if self._survey.diagnose(job.parts).verdict == "fits" else "no_room"

    @cached_property
    def _incomplete(self) -> set[str]:
        workloads = map(self._cluster.workload_of, self._cluster.pending_pods.values())
        return {each.uid for each in workloads if each}

    @cached_property
    def _jobs(self) -> dict[str, Demand]:
        return {job.uid: job for job in waiting_jobs(self._cluster, held_too=True)}

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self._cluster, self._end_ms)

    @cached_property
    def _quotas(self) -> Quotas:
        return Quotas(self._cluster)
