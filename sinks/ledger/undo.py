"""Takes an adjustment back by a further one. What later ones did to the same hours stays."""

from collections import defaultdict
from dataclasses import dataclass

import sqlalchemy as sql
from msgspec.structs import replace

from common.errors import FallowError
from common.times import HOUR_MS, floor_to, format_time
from schemas.events.ledger import Adjustment, Entry
from schemas.settings.config import Settings
from sinks.ledger.adjust import Change, adjust, correct, short_id
from sinks.ledger.invoices import Invoices
from sinks.ledger.rates import replayed
from sinks.ledger.reconcile import run
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Stated, stated_charges
from sinks.ledger.store import Ledger
from sinks.ledger.tables import adjustments, postings

_SHORTEST_ID = 4


def undo(
    ledger: Ledger, id_start: str, settings: Settings, adjustment: Adjustment, *, dry_run: bool = False
) -> tuple[Change, Adjustment]:
    """Returns the adjustment too, which now names the one that it undoes."""
    with ledger.reading() as connection:
        target = _find(connection, id_start)
        adjustment = replace(adjustment, undoes=target.id, follows_bills=target.follows_bills)
        steps = [each for each in Invoices(connection).records if each.adjustment.id == target.id]
        undoer = _Undoer(target.id, _undone_by(connection))
        start = postings.c.start_ms
        own = postings.c.adjustment_id == target.id, postings.c.node != ""
        first_ms, last_ms = connection.execute(
            sql.select(sql.func.min(start), sql.func.max(start)).where(*own)
        ).one()
    if any(step.added or step.removed for step in steps):
        return run.withdraw(ledger, steps, settings, adjustment, dry_run=dry_run), adjustment
    hours = Selection(None, floor_to(first_ms or 0, HOUR_MS), last_ms + 1 if last_ms else 0)
    # A rehearsal comes first, so that an hour which cannot be restored stops the undo before any is.
    for is_rehearsal in (True,) if dry_run else (True, False):
        change = adjust(ledger, hours, adjustment, undoer, dry_run=is_rehearsal)
        with ledger.reading() if is_rehearsal else ledger.writing() as connection:
            wanted = [(each, undoer(each)) for each in stated_charges(connection).values()]
            correct(connection, ledger.calendar, wanted, adjustment, change, dry_run=is_rehearsal)
    if (target.follows_bills or steps) and not dry_run:
        run.tie_again(ledger, steps, settings, adjustment)
    return change, adjustment


def _find(connection: sql.Connection, id_start: str) -> sql.Row[str, bool]:
    query = sql.select(adjustments.c.id, adjustments.c.follows_bills)
    found = connection.execute(query.where(adjustments.c.id.startswith(id_start, autoescape=True))).all()
    if len(found) != 1 or len(id_start) < _SHORTEST_ID:
        why = "is too short to tell which adjustment is meant" if found else "is not the id of an adjustment"
        raise FallowError(f"{id_start!r:.60} {why}. `fallow ledger history` lists the ids.")
    return found[0]


def _undone_by(connection: sql.Connection) -> dict[str, list[str]]:
    found = defaultdict(list)
    for own, undoes in connection.execute(sql.select(*adjustments.c["id", "undoes"])):
        found[undoes].append(own)
    return found


@dataclass
class _Undoer:
    target: str
    undone_by: dict[str, list[str]]

    def __call__(self, hour: Stated) -> list[Entry] | None:
        made = [step.adjustment_id for step in hour.steps]

        def stands(own: str) -> bool:
            return own in made and not any(map(stands, self.undone_by.get(own, ())))

        if not stands(self.target):
            return None
        wanted = hour.entries
        for step, before, after in reversed(list(hour.history())):
            if step.adjustment_id == self.target:
                if (restored := replayed(wanted, after, before)) is None:
                    later = [each for each in made[made.index(self.target) :] if each and stands(each)]
                    raise FallowError(
                        f"{short_id(later[-1])} has changed {hour.node}'s hour from "
                        f"{format_time(hour.start_ms)} since. Undo that first."
                    )
                wanted = restored
        return wanted
