"""Nodes that went, nodes that could go or cannot, and advice on consolidateAfter."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from common.amounts import to_money
from fallow.report.churn import Launches
from fallow.report.table import Table
from fallow.report.words import format_minute
from schemas.events.consolidation import (
    KARPENTER,
    Advice,
    Blocker,
    Consolidation,
    ConsolidationAdvice,
    ConsolidationBlocked,
    ConsolidationCandidate,
    ConsolidationCleared,
    ConsolidationCompleted,
    ConsolidationEvent,
    ConsolidationFailed,
    ConsolidationStarted,
    Disruption,
    Outlook,
)


@dataclass
class Consolidations:
    launches: Launches = field(default_factory=Launches)
    _outlooks: dict[str, ConsolidationCandidate | ConsolidationBlocked] = field(default_factory=dict)
    _under_way: set[str] = field(default_factory=set)  # attempts
    _completed: dict[str, ConsolidationCompleted] = field(default_factory=dict)  # by attempt
    _failed: dict[str, str] = field(default_factory=dict)  # the reason, by attempt
    _advice: dict[str, Advice] = field(default_factory=dict)  # by NodePool

    def add(self, event: ConsolidationEvent) -> None:
        match event:
            case ConsolidationCandidate() | ConsolidationBlocked():
                self._outlooks[event.data.node] = event
            case ConsolidationCleared():
                self._outlooks.pop(event.data.node, None)
            case ConsolidationStarted():
                self._under_way.add(event.data.attempt)
            case ConsolidationCompleted():
                self._under_way.discard(event.data.attempt)
                self._completed[event.data.attempt] = event
            case ConsolidationFailed():
                self._under_way.discard(event.data.attempt)
                self._failed[event.data.attempt] = event.data.reason
            case ConsolidationAdvice():
                self._advice[event.subject] = event.data

    def tables(self) -> list[Table]:
        tables = [self._removals(), self._candidates(), self._blocked(), self._waits()]
        return [table for table in tables if table.rows]

    def candidates(self) -> list[Outlook]:
        return self._dearest_first(ConsolidationCandidate)

    def blocked(self) -> list[Outlook]:
        return self._dearest_first(ConsolidationBlocked)

    def notes(self) -> list[str]:
        notes = [
            advice.summary
            for _, advice in sorted(self._advice.items())
            if advice.reason != "too_little_evidence"
        ]
        if any(each.autoscaler != KARPENTER for each in self.candidates()):
            notes.append(
                "A candidate in a node group stays if the group is at its minimum size, which is not known."
            )
        if unknown := sum(each.data.saving_per_hour is None for each in self._completed.values()):
            notes.append(f"Removed nodes that are in no saving, for want of a price: {unknown:,}.")
        if self._under_way:
            notes.append(f"Nodes that were still being removed at the end: {len(self._under_way):,}.")
        return notes

    def _removals(self) -> Table:
        completed: dict[str, list[Disruption]] = defaultdict(list)
        for event in self._completed.values():
            completed[event.data.reason].append(event.data)
        failed, lasting = (
            Counter(self._failed.values()),
            self.launches.lasting_shares(self._completed.values()),
        )
        rows = []
        for reason in sorted(completed.keys() | failed.keys()):
            shares = [lasting[each.attempt] for each in completed[reason]]
            counts = len(shares), failed[reason], sum(share < 1 for share in shares)
            rows.append([reason, *(f"{count:,}" for count in counts), _saving(completed[reason], shares)])
        columns = ["Reason", "Removed", "Failed", "Came back", "Saving an hour"]
        return Table("GPU nodes that an autoscaler removed, and what that saves at the end", columns, rows, 1)

    def _candidates(self) -> Table:
        rows = [[each.node, each.reason, _expected(each), _saving([each])] for each in self.candidates()]
        columns = ["Node", "Reason", "Autoscaler acts (UTC)", "Saving an hour"]
        return Table("Candidates for consolidation, as the last minute left them", columns, rows, 3)

    def _blocked(self) -> Table:
        rows = [
            [each.node, each.reason.replace("_", " "), _kept_by(each.blockers), _saving([each])]
            for each in self.blocked()
        ]
        columns = ["Node", "Reason", "Kept by", "Saving an hour"]
        return Table("Nodes that stay with no GPU work, at the end", columns, rows, 3)

    def _waits(self) -> Table:
        rows = [
            [
                pool,
                each.consolidate_after or "unknown",
                each.suggested_consolidate_after or each.reason.replace("_", " "),
                f"{each.empty_node_hours:,.1f}",
                "unpriced" if each.empty_cost is None else _money(Decimal(each.empty_cost), each.list_price),
                f"{each.needed_again:,} of {each.removed:,}",
            ]
            for pool, each in sorted(self._advice.items())
        ]
        columns = ["NodePool", "Setting", "Advice", "Empty hours", "Their cost", "Needed again"]
        return Table("Empty nodes and consolidateAfter", columns, rows, 3)

    def _dearest_first(self, kind: type[ConsolidationCandidate | ConsolidationBlocked]) -> list[Outlook]:
        outlooks = [event.data for event in self._outlooks.values() if isinstance(event, kind)]
        return sorted(outlooks, key=lambda each: (-Decimal(each.saving_per_hour or 0), each.node))


def _saving(nodes: Sequence[Consolidation], shares: Sequence[Fraction] = (Fraction(1),)) -> str:
    """Each node's counts by its share."""
    priced = [each for each in nodes if each.saving_per_hour is not None]
    if not priced:
        return "unpriced" if nodes else "-"
    parts = (Fraction(each.saving_per_hour or 0) * share for each, share in zip(nodes, shares, strict=True))
    return _money(Decimal(to_money(sum(parts, Fraction(0)))), any(each.list_price for each in priced))


def _money(amount: Decimal, list_price: bool) -> str:
    return f"{'list ' if list_price and amount else ''}{amount:,.2f}"


def _expected(outlook: Outlook) -> str:
    if outlook.reason == "idle":
        return "once its pods go"
    return f"from {format_minute(outlook.expected_at)}" if outlook.expected_at else "unknown"


def _kept_by(blockers: list[Blocker]) -> str:
    first, *rest = blockers
    name = f"{first.namespace}/{first.name}" if first.namespace else first.name
    return f"{first.kind} {name}" + (f" and {len(rest):,} more" if rest else "")
