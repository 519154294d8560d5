"""What a report says, as tables of text that the terminal and the page both show."""

from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

from connectors.recording.period import Period
from fallow.report.consolidation import Consolidations
from fallow.report.lines import Line, percents
from fallow.report.shapes import Shapes
from fallow.report.spend import Spend
from fallow.report.stranded import StrandedSpells
from fallow.report.table import Table
from fallow.report.words import format_minute
from schemas.events.actions import ActionEvent, ActionMissed, ActionPlanned, ActionServed, ActionWithheld
from schemas.events.advice import Advice
from schemas.events.consolidation import ConsolidationEvent
from schemas.events.idle import Event, IdleClosed, IdleEvent, OpenFinding
from schemas.events.jobs import JobEvent
from schemas.events.stranded import StrandedEvent
from sinks.ledger.totals import Totals

_TOTAL_COLUMNS = ["GPU-hours", "Cost", "of it at list price", "Unpriced GPU-hours"]


@dataclass
class Decisions:
    _rows: list[list[str]] = field(default_factory=list)

    def add(self, event: ActionEvent) -> None:
        if isinstance(event, ActionPlanned | ActionWithheld | ActionServed | ActionMissed):
            about, outcome = event.data, event.type_name().rpartition(".")[2]
            step = about.action + " on demand" * (about.trigger == "demand")
            if (job := about.for_job) and isinstance(event, ActionServed | ActionMissed):
                outcome += f" {job.namespace}/{job.name}"
            outcome += f": {about.reason}" * isinstance(event, ActionWithheld | ActionMissed)
            self._rows.append(
                [
                    f"{about.namespace}/{about.owner.name}",
                    step,
                    outcome,
                    format_minute(event.time),
                    f"{about.gpus:.3g}",
                ]
            )

    def tables(self) -> list[Table]:
        rows = sorted(self._rows, key=lambda row: row[2].startswith("withheld"))
        return [
            Table(
                "What the policies decided. A replay acts on nothing",
                ["Workload", "Step", "Decision", "At (UTC)", "GPUs"],
                rows,
                4,
            )
        ]


@dataclass
class Summary:
    cluster: str
    period: Period
    advice: Advice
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

    @cached_property
    def spend(self) -> Spend:
        """To be asked for once the totals are complete."""
        return Spend(self.totals)

    def headline(self) -> str:
        whole, idle = self.spend.whole, self.spend.states["idle"]
        if not whole.exact.gpu_seconds:
            return "No GPU time was booked."
        standby, currency = self.spend.states["standby"].gpu_hours, self.totals.currency
        held = f"Pods held {idle.gpu_hours:,.1f} of them idle"
        more = f" Another {standby:,.1f} sat unused on standby." * bool(standby)
        if currency is None:
            return f"{whole.gpu_hours:,.1f} unpriced GPU-hours. {held}.{more}"
        return (
            f"{whole.gpu_hours:,.1f} GPU-hours cost {whole.cost:,.2f} {currency}. "
            f"{held}, for {idle.cost:,.2f} {currency}.{more}"
        )

    def caveats(self) -> list[str]:
        totals, whole = self.totals, self.totals.overall.total
        caveats = []
        if whole.list_price_cost:
            caveats.append(
                f"{whole.list_price_cost:,.2f} {totals.currency} is an estimate from list prices. "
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
        totals = [self._states(), self._teams(), self._idle_pods()]
        return [table.shortened(most_rows) for table in totals if table.rows] + self.details(most_rows)

    def details(self, most_rows: int) -> list[Table]:
        """All tables but those of the ledger's totals."""
        tables = [
            self._open_findings(),
            *self.decisions.tables(),
            *self.stranded.tables(),
            *self.consolidations.tables(),
            *self.shapes.tables(),
        ]
        return [table.shortened(most_rows) for table in tables if table.rows]

    def _states(self) -> Table:
        lines = [line for line in self.spend.states.values() if line.exact.gpu_seconds]
        shares = percents([line.exact.gpu_seconds for line in lines])
        rows = [[line.name, f"{share}%", *_cells(line)] for line, share in zip(lines, shares, strict=True)]
        rows += [["total", "100%", *_cells(self.spend.whole)]] if rows else []
        return Table("Where the GPU money went", ["State", "Time", *_TOTAL_COLUMNS], rows, 1)

    def _teams(self) -> Table:
        rows = [
            [whole.name, f"{idle.exact.gpu_seconds / (whole.exact.gpu_seconds or 1):.0%}", *_cells(whole)]
            for whole, idle, _ in self.spend.teams
        ]
        return Table("By team", ["Team", "Idle", *_TOTAL_COLUMNS], rows, 1)

    def _idle_pods(self) -> Table:
        rows = [[line.name, *_cells(line)] for line in self.spend.idle_pods.values()]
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


def _cells(line: Line) -> list[str]:
    exact = line.exact
    listed = line.cost if exact.list_price_cost == exact.cost else min(line.cost, exact.list_price_cost)
    unpriced = line.gpu_hours if line.is_unpriced else min(line.gpu_hours, exact.unpriced_gpu_hours)
    return [
        f"{line.gpu_hours:,.1f}",
        "unpriced" if line.is_unpriced else f"{line.cost:,.2f}",
        f"{listed:,.2f}" if exact.list_price_cost else "-",
        f"{unpriced:,.1f}" if exact.unpriced_gpu_seconds else "-",
    ]


def _rate(finding: OpenFinding) -> str:
    if finding.cost_per_hour is None:
        return "unpriced"
    return f"{'list ' if finding.list_price else ''}{Decimal(finding.cost_per_hour):,.2f}"
