"""Shares an instance's charges, of all invoices together, out over the time that the ledger has booked."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from common.amounts import split
from common.times import HOUR_MS, MINUTE_MS
from connectors.bills.sums import Charge
from schemas.events.invoices import Invoice
from sinks.ledger.reconcile.accounts import Accounts, Outside, Owed, Platform, Unexplained
from sinks.ledger.reconcile.booked import Booked, Stretch
from sinks.ledger.reconcile.result import WhyUnbilled

# An instance is billed while it boots and shuts down, when it has no Node.
GRACE_MS = 20 * MINUTE_MS
LONGEST_BOOT_MS = 3 * HOUR_MS


class Billed(NamedTuple):
    invoice: Invoice
    charge: Charge
    waits: Unexplained | None = None  # for what, before the hours can take it


@dataclass(slots=True)
class _Joined:
    """Charges that overlap, such as a month's covered and uncovered usage."""

    charge: Charge
    nanos: Counter[Invoice] = field(default_factory=Counter)
    waits: Unexplained | None = None


class _Spare(NamedTuple):
    """Billed time within a charge's period, in which the ledger has no node."""

    charge: Charge
    length_ms: int  # 0 if the bill does not say
    nanos: Counter[Invoice]

    def cut(self, length_ms: int) -> tuple["_Spare", "_Spare"]:
        """That much of it, and the rest."""
        lengths_ms = [min(length_ms, self.length_ms), max(0, self.length_ms - length_ms)]
        weights = lengths_ms if self.length_ms else [int(length_ms > 0), int(length_ms <= 0)]
        parts = {invoice: split(nanos, weights) for invoice, nanos in self.nanos.items()}
        first, rest = (
            _Spare(self.charge, lengths_ms[at], Counter({key: each[at] for key, each in parts.items()}))
            for at in (0, 1)
        )
        return first, rest


def within(stretches: list[Stretch], start_ms: int, end_ms: int) -> list[Stretch]:
    return stretches[_index(stretches, start_ms) : _index(stretches, end_ms)]


class Sharer:
    def __init__(self, name: str, booked: Booked, accounts: Accounts) -> None:
        self._name, self._booked, self._accounts = name, booked, accounts
        self._cluster = booked.by_instance[name][0].machine.cluster
        self._stretches = [each for each in booked.by_instance[name] if each.booked_ms]

    def share(self, charges: Sequence[Billed], amendments: Iterable[Billed]) -> None:
        # Beside paid hours 0 is a price, but reserved capacity is billed at 0 and paid for elsewhere.
        is_paid = any(each.charge.is_priced for each in charges) and not any(
            each.machine.purchase == "committed" for each in self._stretches
        )
        for each in charges:
            for stretch in () if is_paid or each.charge.is_priced else self._inside(each.charge):
                stretch.why_unbilled = WhyUnbilled.FREE
        joined = _join(each for each in charges if is_paid or each.charge.is_priced)
        for amendment in amendments:
            self._amend(joined, amendment, {each.invoice for each in charges})
        self._share_spare([spare for each in joined if (spare := self._share_booked(each))])

    def _inside(self, charge: Charge) -> list[Stretch]:
        return within(self._stretches, charge.start_ms, charge.end_ms)

    def _amend(self, joined: list[_Joined], amendment: Billed, invoices: set[Invoice]) -> None:
        invoice, charge, _ = amendment
        first = bisect_right(joined, charge.start_ms, key=lambda each: each.charge.end_ms)
        own = joined[first : bisect_left(joined, charge.end_ms, key=lambda each: each.charge.start_ms)]
        if own:
            weights = [max(0, each.charge.cost_nanos) for each in own]
            for each, nanos in zip(own, split(charge.cost_nanos, weights), strict=True):
                each.nanos[invoice] += nanos
        elif invoice in invoices:
            middle_ms = (charge.start_ms + charge.end_ms) // 2
            self._accounts.platform[Owed(invoice, Platform.CREDIT, middle_ms, self._cluster)] += (
                charge.cost_nanos
            )
        else:
            self._accounts.unexplained[invoice, Unexplained.NO_LINE][self._name] += charge.cost_nanos

    def _share_booked(self, joined: _Joined) -> _Spare | None:
        charge, inside = joined.charge, self._inside(joined.charge)
        if joined.waits:
            for stretch in inside:
                stretch.why_unbilled = WhyUnbilled.WAITS
            self._leave(joined.nanos, joined.waits)
            return None
        booked_ms, length_ms = sum(each.booked_ms for each in inside), charge.end_ms - charge.start_ms
        used_ms = charge.used_ms
        if used_ms is None:  # then it is taken to have run whenever nobody looked
            used_ms = booked_ms + self._unwatched_ms(charge)
        spare_ms = min(used_ms, length_ms) - booked_ms
        if not inside:
            return _Spare(charge, spare_ms, joined.nanos)
        if charge.meters and booked_ms > charge.metered_ms + GRACE_MS:
            inside = _earliest(inside, charge.metered_ms)  # the period was not over when the bill was written
        own, spare = _Spare(charge, booked_ms + spare_ms * (spare_ms > GRACE_MS), joined.nanos).cut(booked_ms)
        for invoice, nanos in own.nanos.items():
            for stretch, part in zip(inside, split(nanos, [each.booked_ms for each in inside]), strict=True):
                stretch.bill(invoice, part)
                stretch.purchase = charge.purchase
        return spare if spare.length_ms else None

    def _share_spare(self, spares: list[_Spare]) -> None:
        """A boot goes to the node's first hour, and a short shutdown to its last."""
        joins = [
            each
            for before, each in zip([None, *self._stretches], self._stretches, strict=False)
            if before is None or before.end_ms < each.start_ms
        ]
        before_joins = defaultdict[int, list[_Spare]](list)
        for spare in spares:
            if spare.length_ms <= GRACE_MS and (neighbour := self._neighbour(spare.charge)):
                _add(neighbour, spare)
                continue
            watched, index = self._less_unwatched(spare), _index(joins, spare.charge.start_ms)
            if index < len(joins) and joins[index].billed_nanos is not None:
                early, watched = watched.cut(joins[index].start_ms - spare.charge.start_ms)
                before_joins[index] += [early] if any(early.nanos.values()) else []
            self._give_to_platform(watched)
        for index, own in before_joins.items():
            boot, since_ms = [], joins[index].start_ms
            while own and own[-1].charge.end_ms + GRACE_MS >= since_ms:  # it ran on without a break
                boot.append(own.pop())
                since_ms = boot[-1].charge.start_ms
            if sum(each.length_ms or HOUR_MS for each in boot) > LONGEST_BOOT_MS:
                own, boot = own + boot, []
            for spare in boot:
                _add(joins[index], spare)
            for spare in own:
                self._give_to_platform(spare)

    def _neighbour(self, charge: Charge) -> Stretch | None:
        """One that is billed itself, so that a few minutes never become the cost of a whole hour."""
        index = _index(self._stretches, charge.start_ms)
        for stretch in self._stretches[max(0, index - 1) : index + 1]:
            apart_ms = max(stretch.start_ms - charge.end_ms, charge.start_ms - stretch.end_ms)
            if stretch.billed_nanos is not None and apart_ms <= GRACE_MS:
                return stretch
        return None

    def _less_unwatched(self, spare: _Spare) -> _Spare:
        """Nobody knows who used the time in which the cluster was not watched."""
        unwatched, watched = spare.cut(self._unwatched_ms(spare.charge))
        is_early = spare.charge.start_ms < self._booked.clusters[self._cluster].first_ms
        self._leave(unwatched.nanos, Outside.BEFORE if is_early else Unexplained.UNWATCHED)
        return watched

    def _unwatched_ms(self, charge: Charge) -> int:
        return self._booked.unwatched_ms(self._cluster, charge.start_ms, charge.end_ms)

    def _leave(self, nanos: Counter[Invoice], why: Outside | Unexplained) -> None:
        side = self._accounts.outside if isinstance(why, Outside) else self._accounts.unexplained
        for invoice, each in nanos.items():
            side[invoice, why][self._name] += each

    def _give_to_platform(self, spare: _Spare) -> None:
        middle_ms = (spare.charge.start_ms + spare.charge.end_ms) // 2
        for invoice, each in spare.nanos.items():
            self._accounts.platform[Owed(invoice, Platform.NO_NODE, middle_ms, self._cluster)] += each


def _join(charges: Iterable[Billed]) -> list[_Joined]:
    joined: list[_Joined] = []
    for invoice, charge, waits in sorted(charges, key=lambda each: each.charge.start_ms):
        if not joined or joined[-1].charge.end_ms <= charge.start_ms:
            joined.append(_Joined(Charge(charge.start_ms, charge.end_ms)))
        last = joined[-1]
        last.charge.add(charge)
        last.nanos[invoice] += charge.cost_nanos
        last.waits = max(filter(None, (last.waits, waits)), default=None)
    return joined


def _add(stretch: Stretch, spare: _Spare) -> None:
    for invoice, each in spare.nanos.items():
        stretch.bill(invoice, each)


def _index(stretches: Sequence[Stretch], time_ms: int) -> int:
    return bisect_left(stretches, time_ms, key=attrgetter("start_ms"))


def _earliest(stretches: list[Stretch], length_ms: int) -> list[Stretch]:
    taken = []
    for stretch in stretches:
        taken.append(stretch)
        if (length_ms := length_ms - stretch.booked_ms) <= GRACE_MS:
            break
    return taken
