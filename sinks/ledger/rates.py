"""An hour's entries are who held each machine, times what it cost. Either can change without the other."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from common.amounts import split
from schemas.events.ledger import Entry
from schemas.records.prices import Price
from sinks.ledger.amounts import microseconds_of, money_text, nanos_of, seconds_text
from sinks.ledger.stated import netted


class Rate(NamedTuple):
    """What a part of one machine's hour should cost."""

    node_uid: str
    price: Price | None
    weight: int  # that part's size, beside the machine's other rates
    nanos: int | None


def at_rates(old: Sequence[Entry], rates: Sequence[Rate]) -> list[Entry]:
    """The ledger does not know when in the hour a pod ran, so each gets its share of each rate.

    The entries of a machine that has no rate stay as they are.
    """
    machine_uids = {rate.node_uid for rate in rates}
    new = [entry for entry in old if entry.node_uid not in machine_uids]
    for uid in sorted(machine_uids):
        own = [rate for rate in rates if rate.node_uid == uid]
        holders = _holders([entry for entry in old if entry.node_uid == uid])
        times = [split(microseconds_of(holder), [rate.weight for rate in own]) for holder in holders]
        for rate, parts in zip(own, zip(*times, strict=True), strict=True):
            costs = [None] * len(parts) if rate.nanos is None else split(rate.nanos, parts)
            new += [
                _priced(holder, rate.price, microseconds, nanos)
                for holder, microseconds, nanos in zip(holders, parts, costs, strict=True)
            ]
    return new


def by_machine(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """By node UID. There are two where a node's name passed to another machine within the hour."""
    found = defaultdict(list)
    for entry in entries:
        found[entry.node_uid].append(entry)
    return dict(found)


def rates_of(entries: Sequence[Entry]) -> list[Rate]:
    """Of one machine, weighted by microseconds."""
    sums: dict[Price | None, list[int]] = {}
    for entry in entries:
        own = sums.setdefault(_price(entry), [0, 0])
        own[0] += microseconds_of(entry)
        own[1] += nanos_of(entry) or 0
    return [
        Rate(entries[0].node_uid, price, sums[price][0], sums[price][1] if price else None)
        for price in (sorted(sums, key=repr) if len(sums) > 1 else sums)
    ]


def replayed(entries: list[Entry], before: list[Entry], after: list[Entry]) -> list[Entry] | None:
    """Makes the same change to other entries. None if they differ from `before` in what it changes."""
    if entries == before:
        return after
    found: list[Entry] = []
    machines = by_machine(entries), by_machine(before), by_machine(after)
    for uid in sorted({uid for each in machines for uid in each}):
        own, old, new = (each.get(uid, []) for each in machines)
        if old in (own, new):
            found += new if old == own else own
            continue
        taken = (_priced(entry, None, -microseconds_of(entry), None) for entry in old)
        holders, (rates, old_rates, new_rates) = (
            _holders([*own, *new, *taken]),
            map(rates_of, (own, old, new)),
        )
        if old_rates not in (rates, new_rates) or any(microseconds_of(each) < 0 for each in holders):
            return None
        found += at_rates(holders, new_rates if old_rates == rates else rates)
    return netted(found)


def _holders(entries: Sequence[Entry]) -> list[Entry]:
    return netted([_priced(entry, None, microseconds_of(entry), None) for entry in entries])


def _price(entry: Entry) -> Price | None:
    if not (entry.node_hour_price and entry.currency and entry.price_source):
        return None
    terms = entry.purchase or "on-demand", entry.list_price, entry.price_name or ""
    return Price(entry.node_hour_price, entry.currency, entry.price_source, *terms)


def _priced(entry: Entry, price: Price | None, microseconds: int, nanos: int | None) -> Entry:
    return replace(
        entry,
        gpu_seconds=seconds_text(microseconds),
        cost=None if nanos is None else money_text(nanos),
        currency=price and price.currency,
        node_hour_price=price and price.node_hour,
        price_source=price and price.source,
        price_name=price and price.name,
        purchase=price and price.purchase,
        list_price=bool(price and price.list_price),
    )
