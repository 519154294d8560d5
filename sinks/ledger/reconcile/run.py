"""Reads the bill, shares it out over the booked time, and only then corrects the hours that differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from fractions import Fraction
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from common.amounts import to_amount
from common.errors import FallowError
from common.times import HOUR_MS
from connectors.bills.bill import Bill, read_bill
from connectors.prices.labels import purchase_of
from schemas.events.ledger import Adjustment, Entry
from schemas.records.prices import Price
from schemas.settings.config import Settings
from sinks.ledger.adjust import Change, adjust
from sinks.ledger.amounts import NANOS
from sinks.ledger.exchange import exchange_rate
from sinks.ledger.rates import Rate, at_rates
from sinks.ledger.reconcile.booked import Booked, Machine, known_instances, machines_of, read_booked
from sinks.ledger.reconcile.result import Reconciliation, WhyUnbilled
from sinks.ledger.reconcile.shares import Stretch, share_out
from sinks.ledger.reconcile.tally import Tally, account_for
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Stated
from sinks.ledger.store import Ledger

_PRICE_DIGITS = 6  # so that hours whose costs differ by a remainder have one price


class _Exchange(NamedTuple):
    currency: str
    rate: Fraction
    price_name: str


def reconcile(
    ledger: Ledger,
    paths: Sequence[Path],
    selection: Selection,
    settings: Settings,
    adjustment: Adjustment,
    *,
    dry_run: bool = False,
) -> tuple[Change, Reconciliation]:
    """A selection that names no period means the bill's."""
    with ledger.reading() as connection:
        known = known_instances(connection)
    bill = read_bill(paths, known)
    if selection.hours_ms(ledger.calendar) == (None, None):
        selection = replace(selection, start_ms=bill.start_ms, end_ms=bill.end_ms)
    with ledger.reading() as connection:
        booked = read_booked(connection, ledger.calendar, bill.start_ms, bill.end_ms, selection)
    shared_nanos = _share_bill(bill, booked)
    currencies = {
        stretch.currency
        for stretches in booked.stretches.values()
        for stretch in stretches.values()
        if stretch.selected and stretch.billed_nanos is not None
    }
    restater = _Restater(
        bill, booked, {each: _exchange(bill.currency, each, settings) for each in currencies}
    )
    change = adjust(ledger, selection, adjustment, restater.restate, dry_run=dry_run)
    return change, Reconciliation(
        selection=str(selection),
        totals=restater.tally.totals(),
        matched=restater.tally.matched(),
        booked_not_billed=restater.tally.unbilled(),
        bill=account_for(bill, known, shared_nanos),
    )


def _share_bill(bill: Bill, booked: Booked) -> Counter[tuple[str, bool]]:
    """Returns what was shared out, by instance and by whether the time is selected."""
    machines: defaultdict[str, list[Machine]] = defaultdict(list)
    for machine in sorted(booked.stretches):
        if machine.instance in bill.instances:
            machines[machine.instance].append(machine)
    shared_nanos: Counter[tuple[str, bool]] = Counter()
    for name, own in machines.items():
        stretches = [stretch for machine in own for stretch in booked.stretches[machine].values()]
        stretches.sort(key=attrgetter("start_ms"))
        share_out(bill.instances[name], stretches, partial(booked.unwatched_ms, own[0].cluster))
        for stretch in stretches:
            shared_nanos[name, stretch.selected] += stretch.billed_nanos or 0
    return shared_nanos


def _exchange(billed_in: str, booked_in: str, settings: Settings) -> _Exchange:
    """Hours keep their currency. Unpriced ones take the config's if there is a rate, else the bill's."""
    worth = {settings.currency: 1, **settings.exchange_rates}
    currency = booked_in or (settings.currency if billed_in in worth else billed_in)
    if currency == billed_in:
        return _Exchange(currency, Fraction(1), "bill")
    if lacking := [each for each in (billed_in, currency) if each not in worth]:
        raise FallowError(
            f"the bill is in {billed_in}, but the hours that it replaces are in {currency}. "
            f"Set `exchange_rates: {{{lacking[0]}: RATE}}` "
            f"with what 1 {lacking[0]} is worth in {settings.currency}."
        )
    rate = exchange_rate(settings, billed_in, currency, date.max)
    return _Exchange(currency, rate, f"bill ({billed_in} at {float(rate):.9g})")


@dataclass
class _Restater:
    bill: Bill
    booked: Booked
    exchanges: dict[str, _Exchange]  # by the currency of the hour
    tally: Tally = field(default_factory=Tally)

    def restate(self, hour: Stated) -> list[Entry] | None:
        rates = []
        for machine, entries in machines_of(hour):
            stretch = self.booked.stretches.get(machine, {}).get(hour.start_ms)
            if stretch is None or stretch.billed_nanos is None:
                self.tally.add_unbilled(machine, entries, self._why_unbilled(hour, machine, stretch))
                continue
            exchange = self.exchanges[stretch.currency]
            nanos = round(stretch.billed_nanos * exchange.rate)
            self.tally.add_matched(machine, entries, exchange.currency, nanos)
            rates.append(Rate(machine.node_uid, _price(stretch, nanos, exchange, entries[0]), 1, nanos))
        return at_rates(hour.entries, rates) if rates else None

    def _why_unbilled(self, hour: Stated, machine: Machine, stretch: Stretch | None) -> WhyUnbilled:
        if not machine.instance:
            return WhyUnbilled.NO_PROVIDER_ID
        if not self.bill.start_ms <= hour.start_ms < self.bill.end_ms:
            return WhyUnbilled.OUTSIDE
        if stretch is None:
            return WhyUnbilled.NEW
        return WhyUnbilled.FREE if stretch.free else WhyUnbilled.NO_LINE


def _price(stretch: Stretch, nanos: int, exchange: _Exchange, entry: Entry) -> Price:
    node_hour = round(Fraction(nanos * HOUR_MS * 10**_PRICE_DIGITS, stretch.booked_ms * NANOS))
    purchase = stretch.purchase
    if purchase == "on-demand":  # not every bill marks spot machines and reserved capacity
        purchase = purchase_of({"karpenter.sh/capacity-type": entry.capacity_type})
    return Price(
        to_amount(node_hour, _PRICE_DIGITS), exchange.currency, "bill", purchase, name=exchange.price_name
    )
