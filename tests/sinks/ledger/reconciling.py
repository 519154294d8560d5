"""Gives simulated bills to a ledger, and checks after each run that all adds up."""

from collections import Counter
from decimal import Decimal
from itertools import count

from msgspec.structs import replace

from common.ids import derive_id
from common.times import format_time, parse_time
from schemas.events.ledger import Adjustment
from schemas.settings.config import Settings
from sinks.ledger.invoices import Invoices
from sinks.ledger.reconcile import run
from sinks.ledger.reconcile.accounts import Unexplained
from sinks.ledger.selection import Selection
from sinks.ledger.stated import stated_charges, stated_hours
from sinks.ledger.undo import undo
from tests.connectors.bills.simulated import at, cur, write
from tests.sinks.ledger.statements import statement, tenant, verdict_of

GOOGLE_NODE = "gce://lab-project/us-central1-a/gke-lab-gpu-1a2b"
OCTOBER = {"BillingPeriodStart": "2026-10-01T07:00:00Z"}
SEPTEMBER = {"BillingPeriodStart": "2026-09-01T07:00:00Z"}


def hours(*numbers, **more):
    return [statement(start=at(number), **more) for number in numbers]


def held(*numbers, minutes=60, team="red", **more):
    """Hours of a node whose one card a pod holds."""
    whole = {"cards": 1, "held": [(tenant(team=team), "busy", 1)], "provisional": False}
    return [statement(minutes, start=at(number), **whole | more) for number in numbers]


def estimated(statements):
    return [replace(each, entries=[replace(e, estimated=True) for e in each.entries]) for each in statements]


def line(cost, hour=0, hours=1, node="n1", **more):
    return cur(cost, hour, hours, instance=f"i-{node}", **more)


class Desk:
    def __init__(self, ledger, folder, now="2026-11-05T00:00:00Z", checks=True):
        self.ledger, self._folder, self._numbers, self.now = ledger, folder, count(), now
        self.settings, self.last = Settings(), None
        self._checks = checks

    def adjustment(self, kind):
        number = next(self._numbers)
        self.last = Adjustment(
            derive_id(self.now, number), kind, format_time(parse_time(self.now) + number), "finance", ""
        )
        return self.last

    def file(self, rows):
        return write(self._folder / f"bill-{next(self._numbers)}.csv", rows)

    def give(self, *files, selection=None, **options):
        paths = [self.file(rows) for rows in files]
        adjustment = self.adjustment("reconcile")
        done = run.reconcile(
            self.ledger, paths, selection or Selection(), self.settings, adjustment, **options
        )
        if bill := done[1].bill:
            parts = [bill.matched, *(each.cost for each in bill.gpu_instances + bill.rest)]
            assert sum(map(Decimal, parts)) == Decimal(bill.total)
        if self._checks:
            self.check()
        return done

    def undo(self, adjustment=None, **options):
        target = adjustment or self.last
        change, _ = undo(self.ledger, target.id[:8], self.settings, self.adjustment("undo"), **options)
        if self._checks:
            self.check()
        return change

    def check(self):
        verdict = verdict_of(self.ledger)
        assert verdict.faults == []
        assert not [
            each for each in verdict.unexplained if "no tie-out has" in each or Unexplained.UNTRACED in each
        ]

    def stated(self):
        with self.ledger.reading() as connection:
            return list(stated_hours(connection, self.ledger.calendar, Selection()))

    def costs(self):
        """Of each statement, in order of time."""
        return [
            f"{sum((Decimal(e.cost) for e in hour.entries), Decimal(0)).normalize():f}"
            for hour in self.stated()
        ]

    def books(self):
        """Every hour and charge as its corrections have left it."""
        with self.ledger.reading() as connection:
            charges = stated_charges(connection).values()
        return {each.id: each.entries for each in (*self.stated(), *charges) if each.entries}

    def tie_outs(self):
        with self.ledger.reading() as connection:
            return [replace(each, files=[]) for each in Invoices(connection).tie_outs()]

    def tied(self):
        """All invoices' parts together, by side."""
        sums = Counter()
        for each in self.tie_outs():
            sums["teams"] += Decimal(each.teams)
            for side in "platform", "outside", "unexplained":
                sums[side] += sum(Decimal(item.cost) for item in getattr(each, side))
        assert sums.total() == sum(Decimal(each.billed) for each in self.tie_outs())
        return {side: f"{cost.normalize():f}" for side, cost in sums.items() if cost}
