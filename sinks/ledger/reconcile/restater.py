"""Turns a plan into the entries that each hour and each of the platform's charges should have."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sql

from common.amounts import to_amount
from common.billing import Calendar
from common.errors import FallowError
from common.ids import derive_id
from common.times import HOUR_MS, LATEST_MS
from schemas.events.invoices import Invoice
from schemas.events.ledger import Entry
from schemas.records.prices import Price
from sinks.ledger.amounts import NANOS, microseconds_of
from sinks.ledger.extra_charges import charge_entry, new_charge
from sinks.ledger.lost import ended
from sinks.ledger.rates import Rate, at_rates, by_machine, rates_of
from sinks.ledger.reconcile.accounts import Owed
from sinks.ledger.reconcile.booked import Stretch, machine_of, unbilled_entries
from sinks.ledger.reconcile.conversion import Conversion
from sinks.ledger.reconcile.plan import Plan
from sinks.ledger.reconcile.tally import Tally
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Outline, Stated, stated_charges

_PRICE_DIGITS = 6  # so that hours whose costs differ by a remainder have one price


class _Part(NamedTuple):
    """One machine's entries in an hour."""

    stretch: Stretch | None  # None if it was booked after the plan was made
    unbilled: list[Entry]
    own: list[Entry]
    wanted: list[Entry]


@dataclass
class Restater:
    """What is not selected is only compared, for the tie-outs."""

    plan: Plan
    conversion: Conversion
    calendar: Calendar
    selection: Selection
    tally: Tally

    def __post_init__(self) -> None:
        first_ms, last_ms = self.selection.hours_ms(self.calendar)
        self._selected_ms = range(first_ms or 0, LATEST_MS if last_ms is None else last_ms)

    def check_rates(self) -> None:
        """Raises for a rate that is missing, before anything is booked."""
        for stretch in self.plan.booked.stretches.values():
            if self._is_decided(stretch) and self._is_selected(stretch.machine.cluster, stretch.start_ms):
                self._converted(stretch)
        for owed, nanos in self._owed():
            if self._is_selected(owed.cluster, owed.time_ms):
                self._charge_entry(owed, nanos)

    def check_unstored_bills(self) -> None:
        """Raises if what may be only a further part would erase most of a bill that was not stored."""
        before = after = 0
        for stretch in self.plan.booked.stretches.values():
            is_booked = self._is_decided(stretch) and self._is_selected(
                stretch.machine.cluster, stretch.start_ms
            )
            if is_booked and stretch.has_unstored_bill and stretch.billed_nanos is not None:
                before += stretch.unbilled_nanos
                after += sum(self._converted(stretch)[1].values())
        if 2 * after < before:
            raise FallowError(
                "these hours were reconciled before Fallow stored bills, and would lose most of their cost. "
                "Give the earlier files too, or add --reissue if these take their place."
            )

    def __call__(self, hour: Stated) -> list[Entry] | None:
        parts = self._parts(hour, unbilled_entries(hour))
        self._tally(hour, parts)
        uids = {part.unbilled[0].node_uid for part in parts}
        wanted = [entry for part in parts for entry in part.wanted]
        wanted += (entry for entry in hour.entries if entry.node_uid not in uids)
        return wanted if self._is_selected(hour.cluster, hour.start_ms) and wanted != hour.entries else None

    def settles(self, hour: Outline) -> bool:
        if hour.unbilled is None:
            return False
        parts = self._parts(hour, hour.unbilled)
        # Where a machine's time is cut short, it matters who held it.
        if any(
            part.wanted is not part.own or (part.stretch and part.stretch.ended_ms is not None)
            for part in parts
        ):
            return False
        self._tally(hour, parts)
        return True

    def charges(self, connection: sql.Connection) -> Iterator[tuple[Stated, list[Entry] | None]]:
        stated: dict[str, Stated] = {}
        for invoice in self.plan.invoices:
            stated |= stated_charges(connection, _id_start(invoice))
        for owed, nanos in self._owed():
            key = _id_start(owed.invoice) + derive_id(owed.what.name, owed.cluster, owed.time_ms)[:16]
            charge = stated.pop(key, None) or new_charge(key, owed.cluster, owed.time_ms, self.calendar)
            entries, is_selected = None, self._is_selected(owed.cluster, owed.time_ms)
            with suppress(FallowError):  # `check_rates` has passed, so it is not selected
                entries = [self._charge_entry(owed, nanos)]
            is_booked = is_selected or entries == charge.entries
            self.tally.add_platform(owed, nanos, entries[0] if entries and is_booked else None)
            yield charge, entries if is_selected else None
        yield from ((each, []) for each in stated.values() if self._is_selected(each.cluster, each.start_ms))

    def _owed(self) -> list[tuple[Owed, int]]:
        amounts = sorted(self.plan.accounts.platform.items())
        return [(owed, nanos) for owed, nanos in amounts if nanos and owed.invoice in self.plan.invoices]

    def _charge_entry(self, owed: Owed, nanos: int) -> Entry:
        currency = self.plan.booked.clusters[owed.cluster].currency or self.conversion.currency_for(
            owed.invoice
        )
        return charge_entry(
            f"{owed.what.capitalize()} ({owed.invoice})",
            self.conversion.nanos(owed.invoice, nanos, currency, owed.time_ms),
            currency,
            price_source="bill",
            price_name=self._price_name([owed.invoice], currency, owed.time_ms),
        )

    def _is_selected(self, cluster: str, time_ms: int) -> bool:
        return time_ms in self._selected_ms and cluster in (self.selection.clusters or [cluster])

    def _is_decided(self, stretch: Stretch) -> bool:
        start_ms, end_ms = self.plan.span
        is_reached = stretch.machine.cloud in self.plan.clouds or stretch.billed_nanos is not None
        return is_reached and start_ms <= stretch.start_ms < end_ms

    def _converted(self, stretch: Stretch) -> tuple[str, dict[Invoice, int]]:
        billed = stretch.billed_nanos or {}
        currency = stretch.currency or (self.conversion.currency_for(min(billed)) if billed else "")
        return currency, {
            key: self.conversion.nanos(key, each, currency, stretch.start_ms) for key, each in billed.items()
        }

    def _entries(
        self, hour: Stated, stretch: Stretch, unbilled: list[Entry], own: list[Entry]
    ) -> list[Entry]:
        left = unbilled if stretch.ended_ms is None else ended(hour, unbilled, stretch.ended_ms)
        is_same_time = sum(map(microseconds_of, left)) == sum(map(microseconds_of, own))
        if stretch.billed_nanos is None or not left:
            return own if is_same_time and all(each.price_source != "bill" for each in own) else left
        currency, amounts = self._converted(stretch)
        nanos, time = max(0, sum(amounts.values())), sum(map(microseconds_of, left))
        rate = Rate(stretch.machine.node_uid, self._price(stretch, nanos, currency), time, nanos)
        return own if rates_of(own) == [rate] else at_rates(own if is_same_time else left, [rate])

    def _parts(self, hour: Stated, unbilled: list[Entry]) -> list[_Part]:
        is_selected, now, parts = self._is_selected(hour.cluster, hour.start_ms), by_machine(hour.entries), []
        for uid, before in by_machine(unbilled).items():
            own = wanted = now.get(uid, [])
            stretch = self.plan.booked.stretches.get((hour.id, uid))
            if stretch and is_selected and self._is_decided(stretch):
                wanted = self._entries(hour, stretch, before, own)
            parts.append(_Part(stretch, before, own, wanted))
        return parts

    def _tally(self, hour: Stated, parts: list[_Part]) -> None:
        is_selected = self._is_selected(hour.cluster, hour.start_ms)
        for stretch, unbilled, own, wanted in parts:
            if stretch and self._is_decided(stretch):
                self._tally_billed(hour, stretch, unbilled, wanted, is_selected=is_selected)
            if is_selected:
                self.tally.compare(hour, machine_of(hour, unbilled), stretch, own, wanted)

    def _tally_billed(
        self,
        hour: Stated,
        stretch: Stretch,
        unbilled: list[Entry],
        entries: list[Entry],
        *,
        is_selected: bool,
    ) -> None:
        if stretch.billed_nanos is None:
            return
        with suppress(FallowError):  # `check_rates` has passed, so it is not selected
            if is_selected or self._entries(hour, stretch, unbilled, entries) == entries:
                self.tally.add_booked(hour, stretch, entries, *self._converted(stretch))
                return
        self.tally.add_not_booked(stretch)

    def _price(self, stretch: Stretch, nanos: int, currency: str) -> Price:
        purchase = stretch.purchase
        if purchase == "on-demand":  # not every bill marks spot machines and reserved capacity
            purchase = stretch.machine.purchase
        name = self._price_name(sorted(stretch.billed_nanos or ()), currency, stretch.start_ms)
        return Price(_node_hour(nanos, stretch.booked_ms), currency, "bill", purchase, name=name)

    def _price_name(self, invoices: list[Invoice], currency: str, time_ms: int) -> str:
        for invoice in invoices:
            if invoice.currency != currency:
                rate = float(self.conversion.rate(invoice, currency, time_ms))
                return f"bill ({invoice.currency} at {rate:.9g})"
        return "bill"


@lru_cache(maxsize=4096)  # fractions are slow, and most hours of a machine cost the same
def _node_hour(nanos: int, length_ms: int) -> str:
    return to_amount(round(Fraction(nanos * HOUR_MS * 10**_PRICE_DIGITS, length_ms * NANOS)), _PRICE_DIGITS)


def _id_start(invoice: Invoice) -> str:
    """Of the charges that it leaves to the platform."""
    return derive_id(invoice)[:16]
