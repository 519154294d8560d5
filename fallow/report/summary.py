"""What a report says, as tables of text that the terminal and the page both show."""

from dataclasses import dataclass, field
from decimal import Decimal

from fallow.report.actions import Decisions
from fallow.report.consolidation import Consolidations
from fallow.report.shapes import Shapes
from fallow.report.stranded import StrandedSpells
from fallow.report.table import Table, format_minute
from schemas.actions import ActionEvent
from schemas.consolidation import ConsolidationEvent
from schemas.events import Event, IdleClosed, IdleEvent, OpenFinding
from schemas.jobs import JobEvent
from schemas.ledger import STATES
from schemas.stranded import StrandedEvent
from sinks.ledger.totals import Total, Totals

_TOTAL_COLUMNS = ["GPU-hours", "Cost", "of it at list price", "Unpriced GPU-hours"]


@dataclass
class Summary:
    cluster: str
    period: str
    simulated: bool = False
    totals: Totals = field(default_factory=Totals)
    findings: dict[str, OpenFinding] = field(default_factory=dict)  # those still open, by pod UID
    stranded: StrandedSpells = field(default_factory=StrandedSpells)
    shapes: Shapes = field(default_factory=Shapes)
    consolidations: Consolidations = field(default_factory=Consolidations)
    decisions: Decisions = field(default_factory=Decisions)
    notes: list[str] = field(default_factory=list)

    def add_event(self, event: Event) -> None:
        if isinstance(event, IdleClosed):
            self.findings.pop(event.data.pod_uid, None)
        elif isinstance(event, IdleEvent):
            self.findings[event.data.pod_uid] = event.data
        elif isinstance(event, StrandedEvent):
            self.stranded.add(event)
        elif isinstance(event, JobEvent):
            self.shapes.add(event)
        elif isinstance(event, ConsolidationEvent):
            self.consolidations.add(event)
        elif isinstance(event, ActionEvent):
            self.decisions.add(event)

    def headline(self) -> str:
        whole, idle = self.totals.overall.total, self.totals.overall.states.get("idle", Total())
        if not whole.gpu_seconds:
            return "No GPU time was booked."
        if self.totals.currency is None:
            return f"{whole.gpu_hours:,.1f} unpriced GPU-hours. Pods held {idle.gpu_hours:,.1f} of them idle."
        return (
            f"{whole.gpu_hours:,.1f} GPU-hours cost {whole.cost:,.2f} {self.totals.currency}. "
            f"Pods held {idle.gpu_hours:,.1f} of them idle, for {idle.cost:,.2f} {self.totals.currency}."
        )

    def caveats(self) -> list[str]:
        totals, whole = self.totals, self.totals.overall.total
        caveats = []
        if whole.list_price_cost:
            caveats.append(
                f"{whole.list_price_cost:,.2f} {totals.currency} is an estimate from AWS's list prices. "
                "Put prices in the config to use your own."
            )
        if whole.unpriced_gpu_seconds:
            caveats.append(f"{whole.unpriced_gpu_hours:,.2f} GPU-hours have no price, and are in no cost.")
        if totals.estimated.gpu_seconds:
            caveats.append(
                f"{totals.estimated.gpu_hours:,.2f} GPU-hours are estimated: their pod or node went unseen."
            )
        if totals.provisional.gpu_seconds:
            caveats.append(
                f"{totals.provisional.gpu_hours:,.2f} GPU-hours are provisional: their hour is still open."
            )
        return caveats

    def tables(self, most_rows: int) -> list[Table]:
        tables = [self._states(), self._teams(), self._idle_pods(), self._open_findings()]
        tables += [
            *self.decisions.tables(),
            *self.stranded.tables(),
            *self.shapes.tables(),
            *self.consolidations.tables(),
        ]
        return [table.shortened(most_rows) for table in tables if table.rows]

    def _states(self) -> Table:
        overall = self.totals.overall
        parts = [(state, overall.states[state]) for state in STATES if state in overall.states]
        rows = [
            [name, f"{total.gpu_seconds / overall.total.gpu_seconds:.0%}", *_cells(total)]
            for name, total in [*parts, ("total", overall.total)]
            if overall.total.gpu_seconds
        ]
        return Table("Where the GPU money went", ["State", "Time", *_TOTAL_COLUMNS], rows, 1)

    def _teams(self) -> Table:
        rows = [
            [
                "(held by no pod)" if team is None else team or "(no team)",
                f"{each.states.get('idle', Total()).gpu_seconds / (each.total.gpu_seconds or 1):.0%}",
                *_cells(each.total),
            ]
            for team, each in sorted(
                self.totals.teams.items(), key=lambda item: _largest_first(item[1].total)
            )
        ]
        return Table("By team", ["Team", "Idle", *_TOTAL_COLUMNS], rows, 1)

    def _idle_pods(self) -> Table:
        pods = sorted(self.totals.idle_pods.items(), key=lambda item: _largest_first(item[1]))
        rows = [[f"{namespace}/{pod}", *_cells(total)] for (namespace, pod), total in pods]
        return Table("Idle time by pod", ["Pod", *_TOTAL_COLUMNS], rows, 1)

    def _open_findings(self) -> Table:
        findings = sorted(
            self.findings.values(), key=lambda f: (f.standby, -Decimal(f.cost_per_hour or 0), f.pod)
        )
        rows = [
            [
                f"{finding.namespace}/{finding.pod}",
                finding.finding + (", standby" if finding.standby else ""),
                format_minute(finding.since),
                f"{finding.gpus:.3g}",
                _rate(finding),
            ]
            for finding in findings
        ]
        return Table(
            "Findings open at the end", ["Pod", "Finding", "Since (UTC)", "GPUs", "Cost an hour"], rows, 3
        )


def _cells(total: Total) -> list[str]:
    return [
        f"{total.gpu_hours:,.1f}",
        f"{total.cost:,.2f}" if total.unpriced_gpu_seconds < total.gpu_seconds else "unpriced",
        f"{total.list_price_cost:,.2f}" if total.list_price_cost else "-",
        f"{total.unpriced_gpu_hours:,.1f}" if total.unpriced_gpu_seconds else "-",
    ]


def _rate(finding: OpenFinding) -> str:
    if finding.cost_per_hour is None:
        return "unpriced"
    return f"{'list ' if finding.list_price else ''}{Decimal(finding.cost_per_hour):,.2f}"


def _largest_first(total: Total) -> tuple[Decimal, Decimal]:
    return -total.cost, -total.gpu_seconds
