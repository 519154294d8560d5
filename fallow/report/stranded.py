"""The jobs that were stranded, and what would have unblocked them."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from common.times import SECOND_MS, parse_time
from common.words import first_few
from fallow.report.table import Table
from fallow.report.words import format_minute, format_wait
from schemas.events.stranded import FabricEvidence, Stranded, StrandedClosed, StrandedEvent
from schemas.records.objects import key_of
from schemas.records.scheduling import HOSTNAME

_MOST_NAMED = 8


@dataclass
class _Spell:
    last: Stranded
    planned: Stranded | None = None  # the last word that had a plan
    advised: Stranded | None = None  # the last word that had moves
    until: str | None = None


class Wait(NamedTuple):
    name: str
    job: Stranded
    length_ms: int
    is_open: bool
    idle_pods: int  # whose release would have let it start; 0 if none would


@dataclass
class StrandedSpells:
    _spells: dict[tuple[str, str], _Spell] = field(default_factory=dict)  # by UID and start

    def add(self, event: StrandedEvent) -> None:
        job = event.data
        spell = self._spells.setdefault((job.uid, job.since), _Spell(job))
        spell.last = job
        spell.planned = job if job.unblock else spell.planned
        spell.advised = job if job.moves else spell.advised
        spell.until = event.time if isinstance(event, StrandedClosed) else None

    def waits(self, end_ms: int) -> list[Wait]:
        """The longest first."""
        waits = [
            Wait(
                _name(each.last),
                each.last,
                (parse_time(each.until) if each.until else end_ms) - parse_time(each.last.since),
                each.until is None,
                len(each.planned.unblock) if each.planned else 0,
            )
            for each in self._spells.values()
        ]
        return sorted(waits, key=lambda wait: -wait.length_ms)

    def tables(self) -> list[Table]:
        """Those still open come first, and then the longest."""
        spells = sorted(self._spells.values(), key=lambda spell: (bool(spell.until), -_seconds(spell)))
        columns = [
            "Job",
            "Held back by",
            "Since (UTC)",
            "For",
            "Asked",
            "Free",
            "Largest fit",
            "Cost an hour",
        ]
        plans = [_plan_row(spell.planned) for spell in spells if spell.planned]
        others = [_other_row(spell.advised or spell.last) for spell in spells if not spell.planned]
        return [
            Table("Jobs that waited beside enough free GPUs", columns, [_row(spell) for spell in spells], 3),
            Table(
                "What would have unblocked them",
                ["Job", "Idle pods to release", "Then on", "Fabric", "Backfill GPUs"],
                plans,
                4,
            ),
            Table("Where no idle pod could help", ["Job", "What would"], list(filter(None, others)), 2),
        ]


def format_fabric(fabric: FabricEvidence) -> str:
    return "untested" if fabric.bus_gb_per_second is None else f"{fabric.bus_gb_per_second:,.1f} GB/s"


def _seconds(spell: _Spell) -> float:
    return (parse_time(spell.until) - parse_time(spell.last.since)) / SECOND_MS if spell.until else 0


def _name(job: Stranded) -> str:
    return f"shape {job.name}" if job.kind == "shape" else key_of(job.namespace, job.name)


def _row(spell: _Spell) -> list[str]:
    job = spell.last
    level = "node" if job.level == HOSTNAME else job.level.rpartition("/")[2]
    cost = (
        "unpriced"
        if job.cost_per_hour is None
        else f"{'list ' * job.list_price}{Decimal(job.cost_per_hour):,.2f}"
    )
    return [
        _name(job),
        (level if job.cause == "topology" else job.cause) + ", quota" * bool(job.quota_blocked),
        format_minute(job.since),
        format_wait(_seconds(spell)) if spell.until else "open",
        *(f"{gpus:,}" for gpus in (job.requested_gpus, job.free_gpus, job.largest_fit_gpus)),
        cost,
    ]


def _other_row(job: Stranded) -> list[str] | None:
    if job.moves:
        moves = [f"{key_of(move.namespace, move.pod)} to {move.to_node}" for move in job.moves]
        return [_name(job), f"Moving {first_few(moves, _MOST_NAMED)}"]
    if job.awaits:
        pods = [key_of(each.namespace, each.pod) for each in job.awaits]
        return [_name(job), f"The end of {first_few(pods, _MOST_NAMED)}"]
    return [_name(job), "Other nodes: it can never fit on these"] if job.never_fits else None


def _plan_row(job: Stranded) -> list[str]:
    placement = job.placement
    return [
        _name(job),
        ", ".join(key_of(step.namespace, step.pod) for step in job.unblock),
        ", ".join(dict.fromkeys(seat.node for seat in placement.seats)) if placement else "",
        format_fabric(placement.fabric) if placement else "",
        f"{job.backfill.gpus:,}",
    ]
