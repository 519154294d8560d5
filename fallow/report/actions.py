"""What the policies decided."""

from dataclasses import dataclass, field

from fallow.report.table import Table, format_minute
from schemas.actions import ActionEvent, ActionPlanned, ActionWithheld


@dataclass
class Decisions:
    _rows: list[list[str]] = field(default_factory=list)

    def add(self, event: ActionEvent) -> None:
        if isinstance(event, ActionPlanned | ActionWithheld):
            about = event.data
            step = about.action + " on demand" * (about.trigger == "demand")
            outcome = "planned" if isinstance(event, ActionPlanned) else f"withheld: {about.reason}"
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
        rows = sorted(self._rows, key=lambda row: row[2] != "planned")
        return [
            Table(
                "What the policies decided. A replay acts on nothing",
                ["Workload", "Step", "Decision", "At (UTC)", "GPUs"],
                rows,
                4,
            )
        ]
