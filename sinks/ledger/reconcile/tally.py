"""Adds up both sides of a reconciliation. Lists come with their largest amounts first."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec.structs import replace

from common.amounts import MONEY_DIGITS, split, to_units
from common.billing import Calendar, Month
from common.times import format_time
from schemas.events.invoices import BillPart, BookedCost, Invoice, TieOut, TieOutItem
from schemas.events.ledger import HELD_STATES, Entry
from sinks.ledger.amounts import microseconds_of, money_text, nanos_of, seconds_text
from sinks.ledger.reconcile.accounts import Outside, Owed, Unexplained
from sinks.ledger.reconcile.booked import Machine, Stretch
from sinks.ledger.reconcile.parts import hull, periods_of
from sinks.ledger.reconcile.plan import Plan
from sinks.ledger.reconcile.result import (
    BillAccount,
    Compared,
    Rest,
    Unbilled,
    Unbooked,
    WhyUnbilled,
    WhyUnbooked,
)
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Stated

_UNHELD = "GPUs that no pod held"
_MOST_NAMES = 5
_WHY_UNBOOKED: dict[str, WhyUnbooked] = {
    Outside.NO_CLUSTER: WhyUnbooked.UNKNOWN,
    Unexplained.NOT_BOOKED: WhyUnbooked.NOT_SELECTED,
    Unexplained.UNWATCHED: WhyUnbooked.MORE_TIME,
    Outside.BEFORE: WhyUnbooked.MORE_TIME,
}

_Node = tuple[str, str, str]  # its instance, cluster and name


class Tally:
    """The comparison is of the invoices that were given. The tie-outs are of all that the plan decides."""

    def __init__(
        self, plan: Plan, given: Sequence[BillPart], calendar: Calendar, selection: Selection
    ) -> None:
        self._plan, self._given, self._calendar = plan, given, calendar
        self._invoices = {part.invoice for part in given}
        self.period = hull(
            each for part, sums in plan.sums if part.invoice in self._invoices for each in periods_of(sums)
        )
        self._compares_all = selection.hours_ms(calendar) != (None, None)
        self._clouds = {part.invoice.cloud for part in given}
        self.compared_hours: set[str] = set()
        self._matched = defaultdict[tuple[_Node, str], Counter[str]](Counter)
        self._unbilled = defaultdict[tuple[_Node, WhyUnbilled, str], Counter[str]](Counter)
        self._teams, self._hours = Counter[Invoice](), Counter[Invoice]()
        self._platform = defaultdict[tuple[Invoice, str], Counter[str]](Counter)
        self._booked = Counter[tuple[Invoice, Month, str, str]]()

    def add_booked(
        self,
        hour: Stated,
        stretch: Stretch,
        entries: list[Entry],
        currency: str,
        converted: dict[Invoice, int],
    ) -> None:
        costs, times = [0, 0], [0, 0]
        for entry in entries:
            costs[entry.state not in HELD_STATES] += nanos_of(entry) or 0
            times[entry.state not in HELD_STATES] += microseconds_of(entry)
        for invoice, nanos in (stretch.billed_nanos or {}).items():
            held, unheld = split(nanos, costs if any(costs) else times)
            self._hours[invoice] += nanos
            self._teams[invoice] += held
            self._platform[invoice, _UNHELD][""] += unheld
            self._booked[invoice, hour.usage_month, hour.cluster, currency] += converted[invoice]

    def add_not_booked(self, stretch: Stretch) -> None:
        for invoice, nanos in (stretch.billed_nanos or {}).items():
            self._plan.accounts.unexplained[invoice, Unexplained.NOT_BOOKED][stretch.machine.instance] += (
                nanos
            )

    def add_platform(self, owed: Owed, nanos: int, booked: Entry | None) -> None:
        if booked is None:
            self._plan.accounts.unexplained[owed.invoice, Unexplained.NOT_BOOKED][""] += nanos
            return
        self._platform[owed.invoice, owed.what][""] += nanos
        month = self._calendar.month_of(owed.time_ms)
        self._booked[owed.invoice, month, owed.cluster, booked.currency or ""] += nanos_of(booked) or 0

    def compare(
        self, hour: Stated, machine: Machine, stretch: Stretch | None, before: list[Entry], after: list[Entry]
    ) -> None:
        node = machine.instance, machine.cluster, machine.node
        if stretch and (
            self._invoices.intersection(stretch.billed_nanos or ()) or (stretch.ended_ms and before != after)
        ):
            self.compared_hours.add(hour.id)
            currency = max((entry.currency or "" for entry in (*before, *after)), default="")
            for entry in after:
                self._matched[node, entry.currency or currency]["billed"] += nanos_of(entry) or 0
            for entry in before:
                sums = self._matched[node, entry.currency or currency]
                sums["microseconds"] += (microseconds := microseconds_of(entry))
                sums["unpriced"] += 0 if entry.currency else microseconds
                sums["before"] += nanos_of(entry) or 0
        elif why := self._why_unbilled(hour, machine, stretch):
            self.compared_hours.add(hour.id)
            for entry in after:
                sums = self._unbilled[node, why, entry.currency or ""]
                sums.update(microseconds=microseconds_of(entry), nanos=nanos_of(entry) or 0)

    def _why_unbilled(self, hour: Stated, machine: Machine, stretch: Stretch | None) -> WhyUnbilled | None:
        """None if it is another bill's matter."""
        cluster = self._plan.booked.clusters.get(machine.cluster)
        clouds = {machine.cloud} if machine.instance or not cluster else cluster.clouds
        if self._clouds.isdisjoint(clouds) or (stretch and stretch.billed_nanos is not None):
            return None
        if not self.period[0] <= hour.start_ms < self.period[1]:
            return WhyUnbilled.OUTSIDE if self._compares_all else None
        if not machine.instance:
            return WhyUnbilled.NO_PROVIDER_ID
        return stretch.why_unbilled if stretch else WhyUnbilled.NEW

    def tie_out(self, blank: TieOut) -> TieOut:
        invoice, accounts = blank.invoice, self._plan.accounts
        amortised = sum(sums.total_nanos for part, sums in self._plan.sums if part.invoice == invoice)
        prepaid = {(invoice, Outside.AMORTISED.value): Counter({"": _nanos(blank.billed) - amortised})}
        tie_out = replace(
            blank,
            teams=money_text(self._teams[invoice]),
            platform=_items(invoice, self._platform),
            outside=_items(invoice, {**accounts.outside, **prepaid}),
            unexplained=_items(invoice, accounts.unexplained),
            booked=[
                BookedCost(month, cluster, currency, money_text(nanos))
                for (own, month, cluster, currency), nanos in sorted(self._booked.items())
                if own == invoice and nanos
            ],
        )
        items = tie_out.platform + tie_out.outside + tie_out.unexplained
        if left := _nanos(blank.billed) - self._teams[invoice] - sum(_nanos(each.cost) for each in items):
            tie_out.unexplained.append(TieOutItem(Unexplained.UNTRACED.value, money_text(left)))
        return tie_out

    def totals(self) -> list[Compared]:
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for (_, currency), sums in self._matched.items():
            totals[currency].update(sums)
        return [_compared(("", "", ""), currency, sums) for currency, sums in sorted(totals.items())]

    def matched(self) -> list[Compared]:
        rows = [_compared(*key, self._matched[key]) for key in sorted(self._matched)]
        return sorted(rows, key=lambda row: -abs(Decimal(row.difference)))

    def unbilled(self) -> list[Unbilled]:
        ordered = sorted(self._unbilled.items(), key=lambda item: (-item[1]["nanos"], item[0]))
        return [
            Unbilled(
                instance=instance,
                cluster=cluster,
                node=node,
                why=why,
                currency=currency or None,
                gpu_seconds=seconds_text(sums["microseconds"]),
                cost=money_text(sums["nanos"]) if currency else None,
            )
            for ((instance, cluster, node), why, currency), sums in ordered
        ]

    def bill(self) -> BillAccount | None:
        """The given files' invoices together, if they have one currency."""
        if len(currencies := {each.currency for each in self._invoices}) != 1:
            return None
        accounts, unbooked, rest = self._plan.accounts, Counter[tuple[str, WhyUnbooked]](), Counter[str]()
        for side in self._platform, accounts.outside, accounts.unexplained:
            for (invoice, what), amounts in side.items():
                for name, nanos in amounts.items() if invoice in self._invoices and what != _UNHELD else ():
                    if name and what in _WHY_UNBOOKED:
                        unbooked[name, _WHY_UNBOOKED[what]] += nanos
                    else:
                        rest[str(what)] += nanos
        own = [sums for part, sums in self._plan.sums if part.invoice in self._invoices]
        types = {
            name: each.gpu_type for sums in own for name, each in sums.instances.items() if each.gpu_type
        }
        return BillAccount(
            files=sorted({part.file for part in self._given}),
            lines=sum(part.lines for part in self._given),
            period_start=format_time(self.period[0]),
            period_end=format_time(self.period[1]),
            currency=currencies.pop(),
            total=money_text(sum(sums.total_nanos for sums in own)),
            matched=money_text(sum(self._hours[each] for each in self._invoices)),
            gpu_instances=[
                Unbooked(instance=name, gpu_type=types.get(name, ""), why=why, cost=money_text(nanos))
                for (name, why), nanos in sorted(unbooked.items(), key=lambda item: (-item[1], item[0]))
                if nanos
            ],
            rest=[Rest(what, money_text(nanos)) for what, nanos in rest.most_common() if nanos],
        )


def _nanos(amount: str) -> int:
    return to_units(amount, MONEY_DIGITS)


def _items(invoice: Invoice, side: Mapping[tuple[Invoice, str], Counter[str]]) -> list[TieOutItem]:
    found = []
    for (own, what), amounts in side.items():
        if own == invoice and amounts.total():
            names = sorted(
                (name for name in amounts if name and amounts[name]), key=lambda name: (-amounts[name], name)
            )
            found.append(TieOutItem(str(what), money_text(amounts.total()), tuple(names[:_MOST_NAMES])))
    return sorted(found, key=lambda item: (-Decimal(item.cost), item.what))


def _compared(node: _Node, currency: str, sums: Counter[str]) -> Compared:
    return Compared(
        instance=node[0],
        cluster=node[1],
        node=node[2],
        currency=currency,
        gpu_seconds=seconds_text(sums["microseconds"]),
        unpriced_gpu_seconds=seconds_text(sums["unpriced"]),
        booked_before=money_text(sums["before"]),
        billed=money_text(sums["billed"]),
        difference=money_text(sums["billed"] - sums["before"]),
    )
