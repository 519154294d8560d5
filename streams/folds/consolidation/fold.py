"""The consolidation fold: the cluster, its findings and Karpenter's log in, and events about nodes out.

It is called once for each minute, with all of that minute's records, in any order and with any
repeats. Nodes are judged as the minute leaves them. The savings fold runs within it, since only here is
it known why a node went, and what replaced it. So does the advisor, which needs the same cluster and which
nothing else should wait for.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from common.times import LATEST_MS, MINUTE_MS, ceil_to
from schemas.events.advice import AdviceEvent
from schemas.events.consolidation import ConsolidationEvent
from schemas.events.ledger import LedgerSaving
from schemas.records.activity import NodeActivity
from schemas.records.fleet import RelayRecord
from schemas.records.karpenter import KarpenterLine
from schemas.records.lifecycle import Change, Stop
from schemas.records.objects import BoundPod, DisruptionBudget, Notice, Reported
from streams.advice.advisor import Advisor
from streams.cluster.state import Cluster, in_order
from streams.folds.consolidation.advice import Waits
from streams.folds.consolidation.disruptions import (
    Disruptions,
    ObjectEvidence,
    evidence_of_change,
    evidence_of_notice,
    likely_reason,
    subject_of,
)
from streams.folds.consolidation.events import EventWriter
from streams.folds.consolidation.judged_nodes import JudgedNode, JudgedNodes
from streams.folds.consolidation.machines import Machine, Remark
from streams.folds.consolidation.node_identity import LINGER_MS, NodeIdentities
from streams.folds.consolidation.savings.facts import (
    Fact,
    facts_of_change,
    facts_of_removal,
    facts_of_verdict,
)
from streams.folds.consolidation.savings.fold import SavingsFold
from streams.folds.consolidation.settlements import Settler
from streams.folds.consolidation.verdicts import Judge

_FORGET_EVERY_MS = 10 * MINUTE_MS
_CHORES_EVERY_MS = 5 * MINUTE_MS  # forgetting and the rounds of advice both fall on these


class ConsolidationFold(Struct):
    cluster: Cluster = field(default_factory=Cluster)
    identities: NodeIdentities = field(name="roster", default_factory=NodeIdentities)
    waits: Waits = field(default_factory=Waits)
    savings: SavingsFold = field(default_factory=SavingsFold)
    advisor: Advisor = field(default_factory=Advisor)
    unplaced: list[ObjectEvidence] = []  # of machines that are not known yet
    judged_until_ms: int = 0  # the verdicts hold until then, unless a record comes
    sees_budgets: bool = False  # a PodDisruptionBudget has been seen, so one that is missing does not exist

    def next_minute_ms(self, from_ms: int) -> int:
        if self.cluster.rules is None:
            return LATEST_MS
        ends_ms = [self.judged_until_ms, *(each.due_ms for each in self.waits.pools.values() if each.due_ms)]
        has_chores = bool(self.identities.claims or self.unplaced or self.waits.pools)
        for machine in self.identities.machines():
            if machine.attempts:
                return from_ms
            has_chores = has_chores or bool(machine.gone_ms or machine.empty_ms or not machine.uid)
        if has_chores:
            ends_ms.append(ceil_to(from_ms + 1, _CHORES_EVERY_MS))
        own_ms = ceil_to(min(ends_ms), MINUTE_MS) - MINUTE_MS
        return min(own_ms, self.savings.next_minute_ms(), self.advisor.next_minute_ms(from_ms))

    def step(
        self, start_ms: int, records: Sequence[RelayRecord | KarpenterLine]
    ) -> list[ConsolidationEvent | LedgerSaving | AdviceEvent]:
        changes = in_order([record for record in records if not isinstance(record, KarpenterLine)])
        lines = {record.id: _not_ahead(record) for record in records if type(record) is KarpenterLine}
        if stop := next((change for change in changes if type(change) is Stop), None):
            self._stop(changes, stop.time_ms)
            return []
        has_news = any(type(record) is not NodeActivity for record in records)
        end_ms = start_ms + MINUTE_MS
        disruptions = Disruptions(self.identities, end_ms)
        facts: list[Fact] = []
        if has_news:
            facts += self._take_in(changes, [line for _, line in sorted(lines.items())], disruptions)
        if self.cluster.rules is None:  # the log goes back to before the Kubernetes connector first ran
            return []

        publisher = EventWriter(self.cluster.rules.cluster, end_ms)
        is_stale = has_news or end_ms >= self.judged_until_ms
        judged_nodes = self._nodes_to_judge() if is_stale else None
        self.waits.follow(judged_nodes or [], start_ms)
        going = self.identities.going()
        progress, any_failed = self._progress(going, disruptions, publisher, facts, end_ms)
        cleared: list[ConsolidationEvent] = []
        outlooks: list[ConsolidationEvent] = []
        if judged_nodes is not None or any_failed:
            cleared, outlooks = self._judge(judged_nodes or self._nodes_to_judge(), going, publisher, end_ms)
        self.waits.note_launches(self.identities, going)
        advice = [publisher.advice(each) for each in self.waits.advice(self.cluster, self.identities, end_ms)]
        facts += [fact for event in (*cleared, *outlooks) for fact in facts_of_verdict(event, end_ms)]
        reports = [change for change in changes if type(change) is Reported]
        saved = self.savings.step(start_ms, facts, reports, self.cluster.rules, self.identities)
        if end_ms % _FORGET_EVERY_MS == 0:
            self.identities.forget(self.cluster, end_ms)
            self.unplaced = [evidence for evidence in self.unplaced if end_ms < evidence.at_ms + LINGER_MS]
        return [
            *cleared,
            *progress,
            *outlooks,
            *advice,
            *saved,
            *self.advisor.step(changes, self.cluster, end_ms),
        ]

    def _stop(self, changes: list[Change], stop_ms: int) -> None:
        """A minute that a replay cuts short decides nothing. The cluster stays, for the replay's advice."""
        for change in changes:
            for transition in self.cluster.apply(change):
                self.advisor.follow(transition, self.cluster)
        self.advisor.step(changes, self.cluster, stop_ms, is_last=True)
        self.cluster.rules, self.savings = None, SavingsFold()
        self.identities, self.waits, self.unplaced = NodeIdentities(), Waits(), []
        self.cluster.drop_view(JudgedNodes)

    def _nodes_to_judge(self) -> list[JudgedNode]:
        return self.cluster.view(JudgedNodes).in_order(self.identities)

    def _take_in(
        self, changes: list[Change], lines: list[KarpenterLine], disruptions: Disruptions
    ) -> list[Fact]:
        """Objects go first, as they say best which machine the rest is about."""
        facts: list[Fact] = []
        shown: list[ObjectEvidence] = []
        for change in changes:
            for transition in self.cluster.apply(change):
                self.identities.follow(transition)
                self.advisor.follow(transition, self.cluster)
                facts += facts_of_change(transition)
                if type(thing := transition.after or transition.before) is not BoundPod:
                    shown += evidence_of_change(transition)
                    self.sees_budgets |= isinstance(thing, DisruptionBudget)
        self.identities.link_claims(self.cluster)
        for notice in [change for change in changes if type(change) is Notice]:
            shown += self._note(notice)

        news: list[ObjectEvidence | KarpenterLine] = [*lines, *shown]
        for each in sorted(
            news, key=lambda each: each.at_ms if isinstance(each, ObjectEvidence) else each.logged_ms
        ):
            if isinstance(each, KarpenterLine):
                if evidence := disruptions.take_line(each):
                    self.unplaced.append(evidence)
            elif not disruptions.take_evidence(each):
                self.unplaced.append(each)
        self.identities.link_claims(self.cluster)
        self.unplaced = [evidence for evidence in self.unplaced if not disruptions.take_evidence(evidence)]
        return facts

    def _note(self, notice: Notice) -> Iterator[ObjectEvidence]:
        node, claim = subject_of(notice)
        if notice.reason in ("DisruptionBlocked", "Unconsolidatable"):
            machine = self.identities.find(node, notice.happened_ms, claim)
            if machine and not (machine.remark and machine.remark.happened_ms > notice.happened_ms):
                machine.remark = Remark(notice.reason, notice.message, notice.happened_ms)
        elif notice.reason in ("DisruptionLaunching", "DisruptionWaitingReadiness") and claim:
            self.identities.claim_named(claim, notice.time_ms).is_replacement = True
        elif evidence := evidence_of_notice(notice):
            yield evidence

    def _progress(
        self,
        going: list[Machine],
        disruptions: Disruptions,
        publisher: EventWriter,
        facts: list[Fact],
        end_ms: int,
    ) -> tuple[list[ConsolidationEvent], bool]:
        """Returns the events of attempts, and whether a node is back to be judged. Adds to `facts`."""
        for machine in going:
            disruptions.conclude(machine)
        members = [
            (each, attempt) for each in sorted(going, key=lambda m: m.name) for attempt in each.attempts
        ]
        settler, events, any_failed = Settler(self.identities, members, end_ms), [], False
        for machine, attempt in members:
            if attempt.outcome_told:
                continue
            start_told = attempt.start_told
            told = [
                *publisher.progress(machine, attempt, settler, likely_reason(machine, attempt, self.cluster))
            ]
            # A node with no GPUs is followed only because it may share a replacement with one that has.
            if machine.cards == 0:
                attempt.start_told = start_told  # its GPUs may yet show
            else:
                events += told
            any_failed |= bool(attempt.failed_ms)
            if attempt.outcome_told and not attempt.failed_ms:
                self.waits.note_end(machine)
                facts += facts_of_removal(machine, settler.settle(machine, attempt))
        return events, any_failed

    def _judge(
        self, judged_nodes: list[JudgedNode], going: list[Machine], publisher: EventWriter, end_ms: int
    ) -> tuple[list[ConsolidationEvent], list[ConsolidationEvent]]:
        """Returns the events of verdicts that have ended, and those of new ones."""
        leaving = {each.name for each in going if each.is_going and each is self.identities.living(each.name)}
        judge = Judge(self.cluster, judged_nodes, leaving, end_ms, sees_budgets=self.sees_budgets)
        judgements = judge.judgements()
        cleared = [
            publisher.cleared(machine, machine.told)
            for machine in sorted([m for m in self.identities.machines() if m.told], key=lambda m: m.name)
            if machine.told and (machine.gone_ms or machine.name not in judgements)
        ]
        outlooks = [event for _, each in sorted(judgements.items()) for event in publisher.outlook(each)]
        self.judged_until_ms = min(judge.holds_until_ms, publisher.held_until_ms)
        return cleared, outlooks


def _not_ahead(line: KarpenterLine) -> KarpenterLine:
    """Karpenter's clock may run fast, but nothing happened later than it was read."""
    return replace(line, logged_ms=min(line.logged_ms, line.time_ms))
