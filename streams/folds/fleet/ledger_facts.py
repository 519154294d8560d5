"""What the ledger is told besides its statements: how GPU pods ended, and the nodes' labels and remarks."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from common.ids import derive_id
from common.times import format_time
from schemas.events.cloudevents import envelope
from schemas.events.ledger import Ending, LedgerEnding, LedgerEvent, LedgerNode, NodeLabels, PodOutcome
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, Removed
from streams.cluster.registers import Register
from streams.cluster.state import Cluster, Transition
from streams.folds.fleet.node_remarks import NodeRemarks

_HOW: dict[PodOutcome, str] = {
    "succeeded": "succeeded",
    "failed": "failed",
    "failed_start": "ended before any of its GPU containers ran",
    "preempted": "was preempted",
    "retried": "started over",
    "stopped": "was stopped",
    "unknown": "went while nobody watched",
}


class LedgerFacts(Struct):
    """At each start the connector sends all that exists, so this remembers what is not news."""

    labels: Register[str] = {}  # a digest of those last told, by node UID
    attempts: Register[int] = {}  # the latest of each GPU pod, by UID
    remarks: NodeRemarks = field(default_factory=NodeRemarks)

    def follow(self, transitions: Sequence[Transition], cluster: Cluster, end_ms: int) -> list[LedgerEvent]:
        """Takes one minute's transitions, which `cluster` has been through."""
        if (rules := cluster.rules) is None:
            return []
        events: list[LedgerEvent] = []
        arrived = set()
        relabelled: dict[tuple[str, str], LedgerNode] = {}  # of several at one instant, the last holds
        for transition in transitions:
            thing = transition.after or transition.before
            if isinstance(thing, NodeInfo):
                for event in self._relabel(thing, transition, rules, end_ms):
                    relabelled[thing.uid, event.data.since] = event
            elif isinstance(thing, BoundPod) and (thing.needs.gpus or thing.devices):
                if transition.before is None:
                    arrived.add(thing.uid)
                cause = transition.cause
                happened_ms = cause.ended_ms if isinstance(cause, Removed) else cause.time_ms
                # A finished pod lingers for days, and is sent again with an end from before the start.
                is_news = thing.uid not in arrived or happened_ms > rules.time_ms
                if (ending := self._ending(thing, transition, cluster)) and is_news:
                    events.append(_ending_event(thing, *ending, rules.cluster, end_ms))
        return [*relabelled.values(), *self.remarks.follow(transitions, rules.cluster, end_ms), *events]

    def _relabel(
        self, host: NodeInfo, transition: Transition, rules: FleetRules, end_ms: int
    ) -> Iterator[LedgerNode]:
        if transition.after is None:
            self.labels.pop(host.uid, None)
            return
        labels = dict(sorted(host.labels.items()))
        if host.cards and self.labels.get(host.uid) != (digest := derive_id(labels)):
            self.labels[host.uid], since = digest, format_time(host.time_ms)
            summary = f"{host.name} has had these labels since {since}."
            yield LedgerNode(
                **envelope(LedgerNode, (host.uid, since, host.sequence), host.name, end_ms, rules.cluster),
                data=NodeLabels(summary, rules.cluster, host.name, host.uid, since, labels),
            )

    def _ending(
        self, pod: BoundPod, transition: Transition, cluster: Cluster
    ) -> tuple[int, PodOutcome] | None:
        """The attempt that is over, if one is, and how it went."""
        attempt = self.attempts.pop(pod.uid, pod.attempt)
        if transition.after:
            self.attempts[pod.uid] = max(attempt, pod.attempt)
            return (attempt, "retried") if pod.attempt > attempt else None
        if not isinstance(removal := transition.cause, Removed):
            return pod.attempt, "unknown"
        outcome = removal.ending or removal.outcome
        # Kueue preempts by suspending the job, so the pods themselves are merely deleted.
        if outcome == "stopped" and (job := cluster.workload_of(pod)) and job.eviction == "preempted":
            outcome = "preempted"
        return pod.attempt, outcome


def _ending_event(
    pod: BoundPod, attempt: int, outcome: PodOutcome, cluster: str, end_ms: int
) -> LedgerEnding:
    return LedgerEnding(
        **envelope(LedgerEnding, (pod.uid, attempt), pod.key, end_ms, cluster),
        data=Ending(
            f"{pod.key} {_HOW[outcome]}.", cluster, pod.namespace, pod.name, pod.uid, attempt, outcome
        ),
    )
