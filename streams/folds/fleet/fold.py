"""The fleet fold: sees each minute of the whole cluster at once, and alone writes the ledger's costs.

It is called with the node folds' findings and tallies and with the records of the objects topic, in
any order and with any repeats. Waiting jobs are judged on the cluster as the minute leaves it.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS
from schemas.events.idle import Event
from schemas.records.activity import NodeActivity
from schemas.records.fleet import FindingRecord, FleetRecord, HourTally, NodeWoke, Repeat, RuleAssigned
from schemas.records.lifecycle import Change, Stop
from schemas.records.objects import (
    BoundPod,
    FleetRules,
    Notice,
    ObjectRecord,
    PodGroup,
    Relayed,
    Workload,
    key_of,
)
from streams.cluster.state import Cluster, Transition, in_order
from streams.folds.fleet.hour_close import HourClose
from streams.folds.fleet.jobs import Jobs
from streams.folds.fleet.ledger_facts import LedgerFacts
from streams.folds.fleet.reclaim.fold import Reclaim
from streams.folds.fleet.reclaim.past_cap import with_past_cap
from streams.folds.fleet.stranded import StrandedJobs, StrandedTime
from streams.folds.fleet.waiting import assess

NOMINATION_MS = 10 * MINUTE_MS  # an autoscaler repeats one that still holds
_NOT_CHANGES = {HourTally, NodeWoke, NodeActivity}  # of the cluster
_NOT_RELAYED = {RuleAssigned, Relayed}


class FleetFold(Struct):
    cluster: Cluster = field(default_factory=Cluster)
    ledger_facts: LedgerFacts = field(name="annals", default_factory=LedgerFacts)
    hours: HourClose = field(default_factory=HourClose)
    jobs: Jobs = field(default_factory=Jobs)
    stranded: StrandedJobs = field(default_factory=StrandedJobs)
    stranded_time: StrandedTime = field(default_factory=StrandedTime)
    nominated_until_ms: dict[str, int] = {}  # pods that a node is being added for, by namespace/name
    reclaim: Reclaim = field(default_factory=Reclaim)
    launching: list[str] = []  # the UIDs of jobs that a node is coming for
    is_stopped: bool = False
    passing: bool = False  # the last assessment may change with time alone

    def next_minute_ms(self, from_ms: int) -> int:
        if self.is_stopped:
            return LATEST_MS
        if self.passing or self.stranded_time.claims or self.stranded.due_ms or self.reclaim.is_busy():
            return from_ms
        return self.hours.next_minute_ms(from_ms)

    def step(
        self, start_ms: int, records: Sequence[FleetRecord | ObjectRecord]
    ) -> list[Event | Repeat | Change]:
        """Returns the events, and then the records to relay to the consolidation fold."""
        changes = in_order([record for record in records if type(record) not in _NOT_CHANGES])
        stop_ms = next((change.time_ms for change in changes if type(change) is Stop), None)
        end_ms = start_ms + MINUTE_MS if stop_ms is None else stop_ms
        transitions: list[Transition] = []
        has_news = changes or self.passing or self.stranded.has_due(end_ms)
        decided = self._decide(changes, transitions, start_ms, end_ms) if has_news else []
        self.stranded_time.extend(start_ms, end_ms)

        events: list[Event | Repeat] = [change.event for change in changes if type(change) is FindingRecord]
        # A minute that a replay cuts short is booked, but decides nothing.
        if stop_ms is None:
            events += [*decided, *self.reclaim.step(changes, self.cluster, self.launching, end_ms)]
        events += self.ledger_facts.follow(transitions, self.cluster, start_ms + MINUTE_MS)
        tallies = [record for record in records if type(record) is HourTally or type(record) is NodeWoke]
        events += self.hours.step(tallies, self.stranded_time.hour, start_ms, stop_ms)
        if end_ms % HOUR_MS == 0:
            self.stranded_time.hour = {}
        self.is_stopped = stop_ms is not None
        relayed = [change for change in changes if type(change) not in _NOT_RELAYED]
        activities = [record for record in records if type(record) is NodeActivity]
        relayed += in_order(with_past_cap(activities, self.reclaim, self.cluster, end_ms))
        return [*events, *sorted(relayed, key=lambda change: change.time_ms)]

    def _decide(
        self, changes: list[Change], transitions: list[Transition], start_ms: int, end_ms: int
    ) -> list[Event]:
        """Applies the changes, and adds what they did to `transitions`."""
        cluster, placed = self.cluster, set()
        events: list[Event] = []
        for change in changes:
            if type(change) is Notice and _is_nomination(change):
                self.nominated_until_ms[key_of(change.namespace, change.name)] = (
                    change.happened_ms + NOMINATION_MS
                )
            elif type(change) is FleetRules:
                self.hours.watch(change.cluster, change.time_ms)
            for transition in cluster.apply(change):
                transitions.append(transition)
                events += self.jobs.follow(transition, cluster, start_ms)
                if isinstance(thing := transition.after, BoundPod) or (
                    thing is not None
                    and isinstance(thing, Workload | PodGroup)
                    and thing.state in ("reserved", "admitted", "running")
                ):
                    placed.add(thing.uid)
        self.nominated_until_ms = {key: ms for key, ms in self.nominated_until_ms.items() if ms >= end_ms}
        return [*self._judge_waiting(placed, start_ms, end_ms), *events]

    def _judge_waiting(self, placed: set[str], start_ms: int, end_ms: int) -> Sequence[Event]:
        cluster = self.cluster
        if cluster.rules is None:
            return []
        assessment = assess(cluster, self.nominated_until_ms, start_ms, end_ms, self.stranded.open)
        self.passing, self.stranded_time.claims = assessment.passing, dict(assessment.claims)
        self.launching = [uid for uid, verdict in assessment.verdicts.items() if verdict == "launching"]
        self.jobs.note_causes(assessment.causes, cluster, start_ms)
        return self.stranded.tell(assessment.verdicts, placed, cluster.rules.cluster, end_ms)


class AbridgedFleetFold(FleetFold):
    """For a replay of many quiet node-hours, whose reader can write a `Repeat` out for itself."""

    hours: HourClose = field(default_factory=lambda: HourClose(abridged=True))


class UnjudgedFleetFold(AbridgedFleetFold):
    """For a question about its cluster or the advice, neither of which depends on why jobs wait."""

    def _judge_waiting(self, placed: set[str], start_ms: int, end_ms: int) -> Sequence[Event]:
        return []


def _is_nomination(notice: Notice) -> bool:
    """Karpenter also nominates nodes that exist, which says nothing of a launch."""
    launches = (
        notice.reason == "Nominated" and "nodeclaim/" in notice.message and "node/" not in notice.message
    )
    return notice.kind == "Pod" and (launches or notice.reason == "TriggeredScaleUp")
