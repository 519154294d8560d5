"""Works out what the books should hold, from the parts in force and the booked hours alone.

So neither the order in which bills were given matters, nor how often, nor whether a run was cut short.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sql

from common.amounts import split
from common.billing import Calendar, Month, add_months
from common.errors import FallowError
from common.times import HOUR_MS, ceil_to, floor_to
from connectors.bills.bill import MOST_OFFSET_MS
from connectors.bills.lines import LineKind
from connectors.bills.sums import Charge, Committed, Sums
from schemas.events.invoices import BillPart, Invoice
from sinks.ledger.gaps import Span
from sinks.ledger.lost import LostNode, lost_nodes
from sinks.ledger.reconcile.accounts import Accounts, Outside, Owed, Platform, Unexplained
from sinks.ledger.reconcile.blocks import Placed, spread_blocks
from sinks.ledger.reconcile.booked import Booked, Stretch, known_instances, read_booked
from sinks.ledger.reconcile.committed_use import spread_committed_use
from sinks.ledger.reconcile.conversion import Conversion
from sinks.ledger.reconcile.parts import UTC, Contents, hull, periods_of, span_of
from sinks.ledger.reconcile.shares import LONGEST_BOOT_MS, Billed, Sharer, within

_UNEXPLAINED_KINDS = LineKind.UNKNOWN, LineKind.UNNAMED_GPU
_LICENCE_SHARE = 0.2  # of a machine's price, which no licence reaches and no discount leaves


@dataclass
class Plan:
    clouds: set[str]
    span: Span  # of the hours that it decides
    invoices: set[Invoice]  # of which it decides all
    booked: Booked
    accounts: Accounts  # the platform's amounts are by cluster and day
    sums: list[tuple[BillPart, Sums]]


def make_plan(
    connection: sql.Connection,
    calendar: Calendar,
    changed: Sequence[BillPart],
    in_force: Collection[BillPart],
    contents: Contents,
    conversion: Conversion,
    now_ms: int,
) -> Plan:
    """Decides the hours that the changed parts reach, and all of each invoice that shares any of those."""
    clouds = {part.invoice.cloud for part in changed}
    parts = sorted((each for each in in_force if each.invoice.cloud in clouds), key=lambda each: each.digest)
    lost: dict[LostNode, None] = {}

    def reaching(span: Span) -> list[BillPart]:
        return [part for part in parts if _overlap(span_of(part), span)]

    def with_lost(span: Span) -> Span:
        lost.update(dict.fromkeys(lost_nodes(connection, calendar, span)))
        wider = hull([span, *((floor_to(each.start_ms, HOUR_MS), each.end_ms) for each in lost)])
        return span if wider == span else with_lost(wider)

    reach = with_lost(hull(map(span_of, changed)))
    invoices = {part.invoice for part in (*changed, *reaching(reach))}
    own = [*changed, *(part for part in parts if part.invoice in invoices)]
    span = with_lost(_padded(hull(each for part in own for each in periods_of(contents[part].sums))))
    # A line that reaches beyond those hours is shared out over all of its own.
    lines = (each for part in reaching(span) for each in periods_of(contents[part].sums))
    read = _padded(hull([span, *(each for each in lines if _overlap(each, span))]))
    sums = [
        (part, contents[part].sums)
        for part in parts
        if part.invoice in invoices or _overlap(span_of(part), read)
    ]
    plan = Plan(clouds, span, invoices, read_booked(connection, calendar, read), Accounts(), sums)
    _Planner(plan, calendar, conversion, now_ms).decide(known_instances(connection), in_force, list(lost))
    return plan


def _overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _padded(span: Span) -> Span:
    """A boot or a shutdown is booked in another hour than it is billed in."""
    margin_ms = LONGEST_BOOT_MS + HOUR_MS
    return max(0, span[0] - margin_ms), ceil_to(span[1], HOUR_MS) + margin_ms


class _Planner:
    def __init__(self, plan: Plan, calendar: Calendar, conversion: Conversion, now_ms: int) -> None:
        self._plan, self._calendar, self._conversion, self._now_ms = plan, calendar, conversion, now_ms
        self._booked, self._accounts = plan.booked, plan.accounts
        self._charges = defaultdict[str, list[Billed]](list)
        self._amendments = defaultdict[str, list[Billed]](list)

    def decide(self, known: Collection[str], in_force: Collection[BillPart], lost: list[LostNode]) -> None:
        months = {(part.invoice.cloud, part.invoice.month) for part in in_force}
        for part, sums in self._plan.sums:
            self._sort(part.invoice, sums, known, months)
        self._end(lost)
        fees = [(part.invoice, fee) for part, sums in self._plan.sums for fee in sums.fees]
        self._share([each for each in fees if each[1].pool.kind != "block"], known)
        blocks = [each for each in fees if each[1].pool.kind == "block"]
        spread_blocks(
            blocks, self._placed(), self._booked, self._is_only_licence, self._accounts, self._now_ms
        )
        for stretch in self._booked.stretches.values():
            self._keep_positive(stretch)
        self._place_platform_amounts()

    def _sort(
        self, invoice: Invoice, sums: Sums, known: Collection[str], months: set[tuple[str, Month]]
    ) -> None:
        accounts = self._accounts
        for name, instance in sums.instances.items():
            if name not in known:
                why = Outside.NO_CLUSTER if instance.gpu_type else Outside.NO_GPU
                nanos = sum(each.cost_nanos for each in (*instance.charges, *instance.amendments))
                accounts.outside[invoice, why][name if instance.gpu_type else ""] += nanos
                continue
            for charge in instance.charges:
                # Alone, a late line would be taken for its hour's whole cost.
                is_late = charge.end_ms <= sums.billing_start_ms
                own_month = (
                    min(UTC.month_of(charge.start_ms), add_months(invoice.month, -1)) if is_late else ""
                )
                waits = Unexplained.LATE if is_late and (invoice.cloud, own_month) not in months else None
                self._charges[name].append(Billed(invoice, charge, waits))
            self._amendments[name] += (Billed(invoice, charge) for charge in instance.amendments)
        for loose in sums.loose:
            accounts.platform[Owed(invoice, Platform[loose.kind], loose.time_ms, "")] += loose.nanos
        for kind, nanos in sums.rest_nanos.items():
            side = accounts.unexplained if LineKind[kind] in _UNEXPLAINED_KINDS else accounts.outside
            side[invoice, LineKind[kind]][""] += nanos
        accounts.outside[invoice, Outside.ROUNDING][""] += sums.rounding_nanos

    def _end(self, lost: list[LostNode]) -> None:
        """A lost node ends with its last line, if the bills go on beyond that."""
        until_ms = defaultdict[tuple[str, str], int](int)
        for part, sums in self._plan.sums:
            month_end_ms, source = (
                UTC.month_end_ms(part.invoice.month),
                (part.invoice.cloud, part.invoice.account),
            )
            over_ms = month_end_ms - MOST_OFFSET_MS if month_end_ms <= self._now_ms else 0
            until_ms[source] = max(until_ms[source], sums.running_end_ms, over_ms)
        seen_ms = {(each.cluster, each.node, each.node_uid): each.start_ms for each in lost}
        for name, charges in self._charges.items() if lost else ():
            stretches = self._booked.by_instance.get(name)
            since_ms = seen_ms.get(stretches[-1].machine[:3]) if stretches else None
            if not (stretches and charges and since_ms):
                continue
            invoice, last, _ = max(charges, key=lambda each: (each.charge.end_ms, each.invoice))
            if since_ms < last.end_ms < until_ms[invoice.cloud, invoice.account]:
                end_ms = _billed_until_ms(
                    [each for each in charges if each.charge.end_ms == last.end_ms], stretches
                )
                for stretch in within(stretches, since_ms, stretches[-1].end_ms):
                    _cut(stretch, end_ms)

    def _share(self, fees: list[tuple[Invoice, Committed]], known: Collection[str]) -> None:
        covered = [(part.invoice, each) for part, sums in self._plan.sums for each in sums.covered]
        for name, charges in spread_committed_use(fees, covered, known, self._accounts).items():
            self._charges[name] += charges if name in known else []
        for name in sorted(self._charges.keys() | self._amendments.keys()):
            if self._booked.by_instance.get(name):
                Sharer(name, self._booked, self._accounts).share(self._charges[name], self._amendments[name])
                continue
            first_ms = min(each.first_ms for each in self._booked.clusters.values())
            for invoice, charge, _ in (*self._charges[name], *self._amendments[name]):
                if charge.start_ms < first_ms:
                    self._accounts.outside[invoice, Outside.BEFORE][name] += charge.cost_nanos
                else:
                    self._accounts.unexplained[invoice, Unexplained.UNWATCHED][name] += charge.cost_nanos

    def _placed(self) -> dict[str, Placed]:
        found: dict[str, Placed] = {}
        blocks = {fee.whose for _, sums in self._plan.sums for fee in sums.fees}
        for _, sums in self._plan.sums:
            for name, instance in sums.instances.items():
                if instance.pool and instance.charges:
                    span = instance.charges[0].start_ms, max(each.end_ms for each in instance.charges)
                    other = found.get(name, Placed(None, "", span))
                    reservation = max(
                        other.reservation, instance.reservation if instance.reservation in blocks else ""
                    )
                    found[name] = Placed(instance.pool, reservation, hull([span, other.span]))
        return found

    def _is_only_licence(self, stretch: Stretch) -> bool:
        if not stretch.billed_nanos:
            return False
        if not stretch.unbilled_nanos:
            return stretch.machine.capacity_type == "capacity-block" and stretch.purchase != "committed"
        try:
            nanos = sum(
                self._conversion.nanos(*each, stretch.currency, stretch.start_ms)
                for each in stretch.billed_nanos.items()
            )
        except FallowError:
            return False  # it is raised again if the hour is to be booked
        return nanos < _LICENCE_SHARE * stretch.unbilled_nanos

    def _keep_positive(self, stretch: Stretch) -> None:
        """A credit that is more than an hour's cost leaves the rest to the platform."""
        billed = stretch.billed_nanos or {}
        if (excess := sum(billed.values())) < 0:
            credits = {invoice: -nanos for invoice, nanos in sorted(billed.items()) if nanos < 0}
            for invoice, nanos in zip(credits, split(excess, list(credits.values())), strict=True):
                billed[invoice] -= nanos
                owed = Owed(invoice, Platform.CREDIT, stretch.start_ms, stretch.machine.cluster)
                self._accounts.platform[owed] += nanos

    def _place_platform_amounts(self) -> None:
        """What is of no one cluster is split by what the invoice bills each."""
        calendar, accounts, clusters = self._calendar, self._accounts, self._booked.clusters
        billed = defaultdict[Invoice, Counter[str]](Counter)
        for stretch in self._booked.stretches.values():
            for invoice, nanos in (stretch.billed_nanos or {}).items():
                billed[invoice][stretch.machine.cluster] += nanos
        by_day = Counter[Owed]()
        for owed, nanos in accounts.platform.items():
            by_day[owed._replace(time_ms=calendar.day_start_ms(calendar.day_of(owed.time_ms)))] += nanos
        accounts.platform = Counter()
        for owed, nanos in by_day.items():
            on_cloud = [name for name, each in clusters.items() if owed.invoice.cloud in each.clouds]
            weights = {owed.cluster: 1} if owed.cluster else dict(sorted((+billed[owed.invoice]).items()))
            if not (weights := weights or dict.fromkeys(on_cloud[:1], 1)):
                accounts.outside[owed.invoice, Outside.OTHER_CLOUD][""] += nanos
                continue
            for cluster, part in zip(weights, split(nanos, list(weights.values())), strict=True):
                if calendar.month_of(owed.time_ms) < calendar.month_of(clusters[cluster].first_ms):
                    accounts.outside[owed.invoice, Outside.BEFORE][""] += part
                else:
                    accounts.platform[owed._replace(cluster=cluster)] += part


def _billed_until_ms(last: list[Billed], stretches: list[Stretch]) -> int:
    """Within the period of an instance's last lines, it ran first and then stopped."""
    whole = Charge(last[0].charge.start_ms, last[0].charge.end_ms)
    for each in last:
        whole.add(each.charge)
    if whole.used_ms is None:
        return whole.end_ms
    return min(whole.end_ms, max(whole.start_ms, stretches[0].start_ms) + whole.used_ms)


def _cut(stretch: Stretch, end_ms: int) -> None:
    kept_ms = max(stretch.seen_ms, min(stretch.booked_ms, end_ms - stretch.start_ms))
    if kept_ms < stretch.booked_ms:
        stretch.unbilled_nanos = stretch.unbilled_nanos * kept_ms // stretch.booked_ms
        stretch.booked_ms, stretch.end_ms, stretch.ended_ms = kept_ms, stretch.start_ms + kept_ms, end_ms
