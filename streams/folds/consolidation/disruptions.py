"""Gathers taints, Events, NodeClaims and Karpenter's log into attempts, so that each is known once.

There may be no log. It and the objects lag each other, so evidence goes to the attempt that was under way at
its own time.
"""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from common.times import DAY_MS, MINUTE_MS, SECOND_MS, Duration
from schemas.events.consolidation import KARPENTER
from schemas.records.karpenter import REASONS, Decision, KarpenterLine
from schemas.records.objects import NodeClaim, NodeInfo, Notice
from schemas.records.scheduling import DRAIN_TAINTS, UNREADY_TAINTS
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster, Transition
from streams.folds.consolidation.machines import Attempt, Machine
from streams.folds.consolidation.node_identity import SKEW_MS, NodeIdentities

INTERRUPTED = "interrupted"  # by a message of a kind that is not known
EXPIRED = "expired"
UNREADY = "unready"  # a group is also cleared of nodes that have died, such as preempted ones

_INTERRUPTIONS = {"SpotInterrupted": "spot_interrupted", "TerminatingOnInterruption": INTERRUPTED}
_DISRUPTING = re.compile(r"disrupting \w+: (\w+)(?:/(delete|replace))?")
UNKNOWN = "unknown"
# Before v1.0 `consolidation` stood for both of the first two.
CONSOLIDATING = ("empty", "underutilized", "consolidation", UNKNOWN)

# Karpenter gives up after 10 minutes, or in a large cluster after up to an hour.
SILENT_MS = 70 * MINUTE_MS
# A drain takes as long as its pods do. With no Node to watch, the line that ends it may have been lost.
DRAINING_MS = DAY_MS
_VAGUE = ("", "consolidation", UNKNOWN)


class ObjectEvidence(Struct, kw_only=True, omit_defaults=True):
    """It names its node or its claim."""

    kind: Literal["disrupting", "unmarked", "failed", "forced", "leaving"]
    at_ms: int
    node: str = ""
    uid: str = ""
    claim: str = ""
    mark: str = ""  # what is on the object for as long as the attempt lasts
    reason: str = ""
    decision: Decision | None = None
    autoscaler: str = KARPENTER
    error: str = ""


def evidence_of_change(transition: Transition) -> Iterator[ObjectEvidence]:
    before, after, _ = transition
    if isinstance(after, NodeInfo):
        yield from _of_host(before if isinstance(before, NodeInfo) else None, after)
    elif isinstance(after, NodeClaim):
        yield from _of_claim(before if isinstance(before, NodeClaim) else None, after)


def evidence_of_notice(notice: Notice) -> ObjectEvidence | None:
    if (removal := notice.removal) and removal.has_failed:
        evidence = ObjectEvidence(kind="failed", at_ms=notice.happened_ms, error=notice.message)
    elif removal:
        evidence = ObjectEvidence(
            kind="disrupting", at_ms=notice.happened_ms, reason=removal.reason, autoscaler=removal.autoscaler
        )
    elif notice.reason in _INTERRUPTIONS:
        evidence = ObjectEvidence(
            kind="forced", at_ms=notice.happened_ms, reason=_INTERRUPTIONS[notice.reason]
        )
    elif notice.reason == "DisruptionTerminating":
        evidence = ObjectEvidence(kind="disrupting", at_ms=notice.happened_ms)
        if said := _DISRUPTING.match(notice.message.lower()):
            evidence.reason = REASONS.get(said[1], said[1])
            evidence.decision = "delete" if said[2] == "delete" else "replace" if said[2] else None
    else:
        return None
    evidence.node, evidence.claim = subject_of(notice)
    return evidence if evidence.node or evidence.claim else None


def subject_of(notice: Notice) -> tuple[str, str]:
    """The names of its node and its claim, of which one at least is empty."""
    return notice.name if notice.kind == "Node" else "", notice.name if notice.kind == "NodeClaim" else ""


def likely_reason(machine: Machine, attempt: Attempt, cluster: Cluster) -> str:
    """Karpenter looks for empty nodes, then for drifted ones, and then for underutilized ones."""
    if attempt.autoscaler != KARPENTER:
        pods = cluster.view(PodIndex).on_node.get(machine.name, {}).values()
        had_pods = machine.pod_went_ms > attempt.started_ms or not all(pod.is_daemon for pod in pods)
        return "underutilized" if had_pods else "empty"
    if 0 < machine.empty_ms <= attempt.started_ms:
        return "empty"
    claim = cluster.node_claims.get(machine.claim)
    return UNKNOWN if claim is None else "drifted" if "Drifted" in claim.conditions else "underutilized"


def _of_host(before: NodeInfo | None, host: NodeInfo) -> Iterator[ObjectEvidence]:
    at_ms, was_tainted = host.time_ms, before is not None and _is_tainted(before)
    if host.deleting:  # any deletion taints the node, so the taint then says nothing
        if not (before and before.deleting):
            yield ObjectEvidence(kind="leaving", at_ms=at_ms, node=host.name, uid=host.uid)
    elif _is_tainted(host) != was_tainted:
        kind: Literal["unmarked", "disrupting"] = "unmarked" if was_tainted else "disrupting"
        evidence = ObjectEvidence(kind=kind, at_ms=at_ms, node=host.name, uid=host.uid, mark="taint")
        if host.group and host.group.autoscaler:
            evidence.autoscaler = host.group.autoscaler
            evidence.reason = UNREADY if any(taint.key in UNREADY_TAINTS for taint in host.taints) else ""
        yield evidence


def _of_claim(before: NodeClaim | None, claim: NodeClaim) -> Iterator[ObjectEvidence]:
    reason, earlier = claim.disruption_reason, before.disruption_reason if before else ""
    begins_to_go = claim.deleting_ms is not None and not (before and before.deleting_ms)
    if reason and (reason != earlier or begins_to_go):
        # A condition with no time of its own has that of the claim's creation.
        set_ms = claim.conditions.get("DisruptionReason", 0)
        is_dated = claim.created_ms < set_ms <= claim.time_ms and reason != earlier
        at_ms = set_ms if is_dated else claim.time_ms
        yield ObjectEvidence(
            kind="disrupting", at_ms=at_ms, claim=claim.name, mark="condition", reason=reason
        )
    elif earlier and not reason and claim.deleting_ms is None:
        yield ObjectEvidence(kind="unmarked", at_ms=claim.time_ms, claim=claim.name, mark="condition")
    if begins_to_go:
        yield ObjectEvidence(kind="leaving", at_ms=claim.time_ms, claim=claim.name)


def _is_tainted(host: NodeInfo) -> bool:
    return any(taint.key in DRAIN_TAINTS for taint in host.taints)


class Disruptions:
    """Takes in one minute's."""

    def __init__(self, identities: NodeIdentities, end_ms: int) -> None:
        self._identities = identities
        self._end_ms = end_ms
        # Karpenter issues one command at a time, so nodes that are marked together go together.
        self._commands = {
            attempt.command: attempt
            for machine in identities.machines()
            if machine.attempts
            and (attempt := machine.open_attempt)
            and attempt.autoscaler == KARPENTER
            and not attempt.decided_ms
            and attempt.noticed_ms >= end_ms - MINUTE_MS
        }

    def take_evidence(self, evidence: ObjectEvidence) -> bool:
        """False if its machine is not known yet."""
        identities = self._identities
        machine = (
            identities.with_uid(evidence.node, evidence.uid)
            if evidence.uid
            else identities.find(evidence.node, evidence.at_ms, evidence.claim)
        )
        if machine is None:
            return False
        match evidence.kind:
            case "disrupting":
                self._disrupting(machine, evidence)
            case "forced":
                self._forced(machine, evidence.reason, evidence.at_ms)
            case "leaving":
                machine.leaving_ms = machine.leaving_ms or evidence.at_ms
            case "unmarked" if (attempt := machine.open_attempt) and evidence.mark in attempt.marks:
                if machine.gone_ms != evidence.at_ms:  # a deletion may come with an earlier state of its node
                    _fail(machine, attempt, evidence.at_ms, "")
            case "failed" if attempt := _under_way(machine, evidence.at_ms - SKEW_MS):
                if attempt.started_ms <= evidence.at_ms + SKEW_MS:
                    _fail(machine, attempt, evidence.at_ms, evidence.error)
        return True

    def take_line(self, line: KarpenterLine) -> ObjectEvidence | None:
        """Returns evidence to keep, if the line is about a claim whose node is not known yet."""
        machines, at_ms = self._identities.read(line), line.logged_ms
        match line.kind:
            case "disruption":
                for machine in machines:
                    self._decided(machine, line)
            case "interruption" | "expired" if line.reason != "rebalance_recommendation":
                reason = line.reason or INTERRUPTED
                for machine in machines:
                    self._forced(machine, reason, at_ms)
                if line.nodeclaims and not machines:
                    return ObjectEvidence(kind="forced", at_ms=at_ms, claim=line.nodeclaims[0], reason=reason)
            case "tainted" | "command_succeeded":
                for machine in machines or self._in_command(line):
                    machine.leaving_ms = machine.leaving_ms or at_ms
            case "command_failed":
                for machine in machines or self._in_command(line):
                    self._failed(machine, line)
            case "abandoned":
                # It comes before any decision. But Karpenter would not weigh up a node that it is removing.
                for machine in machines:
                    attempt = machine.open_attempt
                    if attempt and 0 < attempt.decided_ms < at_ms and not machine.leaving_ms:
                        _fail(machine, attempt, at_ms, "Karpenter abandoned it")
        return None

    def _begin(self, machine: Machine, at_ms: int, reason: str) -> Attempt:
        command = f"{machine.name}/{at_ms}"
        number = machine.attempts[-1].number + 1 if machine.attempts else 1
        attempt = Attempt(
            number=number, started_ms=at_ms, noticed_ms=self._end_ms, command=command, reason=reason
        )
        machine.attempts.append(attempt)
        return attempt

    def _disrupting(self, machine: Machine, evidence: ObjectEvidence) -> None:
        attempt = _under_way(machine, evidence.at_ms)
        if attempt is None:
            if evidence.mark == "taint" and 0 < machine.leaving_ms <= evidence.at_ms:
                return
            attempt = self._begin(machine, evidence.at_ms, evidence.reason)
            attempt.autoscaler = evidence.autoscaler
            if attempt.autoscaler == KARPENTER:
                self._join_command(attempt)
            else:  # nothing is launched in place of a group's node
                attempt.decision = "delete"
        _refine(attempt, evidence.reason)
        attempt.decision = attempt.decision or evidence.decision
        if evidence.mark and evidence.mark not in attempt.marks:
            attempt.marks.append(evidence.mark)

    def _join_command(self, attempt: Attempt) -> None:
        for other in self._commands.values():
            if abs(other.started_ms - attempt.started_ms) <= SKEW_MS and _agree(other.reason, attempt.reason):
                attempt.command = other.command
        self._commands.setdefault(attempt.command, attempt)

    def _forced(self, machine: Machine, reason: str, at_ms: int) -> None:
        attempt = machine.open_attempt
        # An instance that Karpenter or a person terminates reports that as an interruption, too.
        was_leaving = 0 < (machine.leaving_ms or machine.gone_ms) < at_ms - SKEW_MS
        if attempt is None and not (was_leaving and reason in (INTERRUPTED, "instance_terminated")):
            attempt = self._begin(machine, at_ms, reason)
            attempt.decision = "delete"
        elif attempt and not was_leaving and attempt.reason in ("", INTERRUPTED, *CONSOLIDATING):
            attempt.reason, attempt.settlement = reason, None

    def _decided(self, machine: Machine, line: KarpenterLine) -> None:
        at_ms = line.logged_ms
        if any(_is_repeat(line, each) for each in machine.attempts):
            return
        attempt = _under_way(machine, at_ms, undecided=True)
        if attempt is None:
            if earlier := machine.open_attempt:
                if earlier.outcome_told or earlier.decided_ms > at_ms:
                    return
                earlier.failed_ms, earlier.error = at_ms, "Karpenter decided anew"
            attempt = self._begin(machine, at_ms, "")
            if machine.leaving_ms < at_ms - SKEW_MS and not (machine.uid or machine.gone_ms):
                machine.leaving_ms = 0  # Karpenter never picks a node that is being deleted
        attempt.command, attempt.decided_ms = line.id, at_ms
        attempt.command_id, attempt.reconcile_id = line.command_id or "", line.reconcile_id or ""
        attempt.decision, attempt.wanted = line.decision or attempt.decision, line.replacement
        is_empty = line.decision == "delete" and line.pod_count == 0 and line.pod_count_reliable
        _refine(attempt, line.reason or ("empty" if is_empty else ""))

    def _failed(self, machine: Machine, line: KarpenterLine) -> None:
        at_ms = line.logged_ms
        if not machine.attempts and not machine.gone_ms:  # its decision was before the log begins
            self._begin(machine, at_ms, line.reason or "").start_told = True
        for attempt in reversed(machine.attempts):
            both_named = attempt.command_id and line.command_id
            if attempt.command_id == line.command_id if both_named else attempt.started_ms <= at_ms:
                _fail(machine, attempt, at_ms, line.error or "")
                return

    def _in_command(self, line: KarpenterLine) -> list[Machine]:
        machines = self._identities.machines() if line.command_id else ()
        return [each for each in machines if any(a.command_id == line.command_id for a in each.attempts)]

    def conclude(self, machine: Machine) -> None:
        """Draws what follows from silence: v1 expires a node without a word, and may drop a command."""
        attempt, going_ms = machine.open_attempt, machine.leaving_ms or machine.gone_ms
        if attempt is None:
            if 0 < machine.expires_ms <= going_ms:
                self._forced(machine, EXPIRED, going_ms)
                machine.expires_ms = 0
            return
        if machine.gone_ms or (machine.uid and machine.leaving_ms):
            return
        limit_ms = DRAINING_MS if machine.leaving_ms else SILENT_MS
        if self._end_ms >= attempt.noticed_ms + limit_ms:
            _fail(machine, attempt, self._end_ms, f"no outcome was seen within {Duration(limit_ms)}")


def _under_way(machine: Machine, at_ms: int, *, undecided: bool = False) -> Attempt | None:
    for attempt in machine.attempts:
        if not (0 < attempt.failed_ms < at_ms) and not (undecided and attempt.decided_ms):
            return attempt
    return None


def _fail(machine: Machine, attempt: Attempt, at_ms: int, error: str) -> None:
    if not (0 < machine.gone_ms < at_ms or attempt.outcome_told):
        attempt.failed_ms, attempt.error = attempt.failed_ms or at_ms, attempt.error or error


def _refine(attempt: Attempt, reason: str) -> None:
    if reason and attempt.reason in _VAGUE:
        attempt.reason = reason


def _agree(one: str, other: str) -> bool:
    return one == other or not (one and other)


def _is_repeat(line: KarpenterLine, attempt: Attempt) -> bool:
    """A copy of a line may have lost its fields and its milliseconds."""
    if line.command_id and attempt.command_id:
        return line.command_id == attempt.command_id
    return abs(line.logged_ms - attempt.decided_ms) < SECOND_MS
