"""Settles a node's tally: moves free time to stranded, and only then rounds."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from common.amounts import MONEY_DIGITS, SECOND_DIGITS, apportion_parts, to_amount
from common.ids import derive_id
from common.times import HOUR_MS, SECOND_MS, format_time
from schemas.events.ledger import STATES, Capacity, Entry, Statement
from schemas.records.fleet import Account, HourTally, NodeTerms, Tenant
from schemas.records.prices import Price

_NOBODY = Tenant()
_RANKS = {state: rank for rank, state in enumerate(STATES)}


class Stranding(Struct, array_like=True):
    """A stretch of time in which this many of a node's cards were stranded."""

    start_ms: int
    end_ms: int
    cards: tuple[int, int]  # numerator and denominator


def settle(tally: HourTally, strandings: Sequence[Stranding]) -> Statement:
    """`strandings` must not overlap."""
    statement = draft(tally, strandings)
    for entry in statement.entries:
        entry.id = entry_id(tally.cluster, tally.node, tally.start_ms, entry.id)
    return statement


def entry_id(cluster: str, node: str, start_ms: int, key: str) -> str:
    return derive_id(cluster, node, start_ms, key)


def draft(tally: HourTally, strandings: Sequence[Stranding]) -> Statement:
    """Its entries have keys for ids. Those say nothing of the time, so that like hours round alike."""
    # All is exact in whole numbers: time in parts of a card for a millisecond, and money in parts of that.
    # A node seldom has several terms, and to compare copies of them is much quicker than to hash each.
    copies = [each.terms for each in tally.terms] + [account.terms for account, _ in tally.part_ms]
    copies += [each.account.terms for each in tally.vacancies]
    all_terms = (
        copies[:1] if copies and copies.count(copies[0]) == len(copies) else list(dict.fromkeys(copies))
    )
    per_card = lcm(*[terms.parts_per_card for terms in all_terms], *[each.cards[1] for each in strandings])
    per_price = lcm(*[_ratio(terms.price.node_hour)[1] * terms.cards for terms in all_terms if terms.price])
    billings = [_billing(terms, per_price) for terms in all_terms]

    # Accounts that differ only in how the cards were counted make one entry.
    shown: dict[str, tuple[Account, Entry]] = {}
    times: dict[str, int] = {}
    costs: dict[str, dict[str, int]] = {}  # by currency
    for account, part_ms in sorted(_part_ms(tally, strandings, per_card), key=_order):
        if part_ms:
            in_id, blank, rate = billings[all_terms.index(account.terms)]
            # Ids are older than the person, which is a part of one only where a pod has changed hands.
            tenant = account.tenant
            key = derive_id(in_id, tenant and astuple(tenant)[:-1], account.state, account.estimated)
            if tenant and key in shown and shown[key][0].tenant != tenant:
                key = derive_id(key, tenant.person)
            shown[key], times[key] = (account, blank), times.get(key, 0) + part_ms
            if (currency := blank.currency) is not None:
                shares = costs.get(currency) or costs.setdefault(currency, {})
                shares[key] = shares.get(key, 0) + rate * part_ms

    spans = [
        (billings[all_terms.index(t.terms)], t.terms.cards * (t.end_ms - t.start_ms)) for t in tally.terms
    ]
    card_ms = sum([ms for _, ms in spans])
    microseconds = apportion_parts(card_ms * per_card, times, per_card * SECOND_MS, SECOND_DIGITS)
    nanos: dict[str, int] = {}
    for currency, shares in costs.items():
        whole = per_card * sum([each.rate * ms for each, ms in spans if each.blank.currency == currency])
        nanos |= apportion_parts(whole, shares, per_card * per_price * HOUR_MS, MONEY_DIGITS)

    period_start, period_end = format_time(tally.start_ms), format_time(tally.end_ms)
    hours = card_ms / SECOND_MS * SECOND_MS / HOUR_MS
    so_far = " so far" if tally.provisional else ""
    return Statement(
        summary=f"{tally.node} had {hours:.2f} GPU-hours{so_far} from {period_start} to {period_end}.",
        id=derive_id(tally.cluster, tally.node, tally.start_ms),
        cluster=tally.cluster,
        node=tally.node,
        period_start=period_start,
        period_end=period_end,
        provisional=tally.provisional,
        gpu_seconds=to_amount(sum(microseconds.values()), SECOND_DIGITS),
        cost=to_amount(sum(nanos.values()), MONEY_DIGITS) if len(costs) == 1 else None,
        capacity=[
            Capacity(format_time(each.start_ms), format_time(each.end_ms), t.node_uid, t.cards, t.price)
            for each in tally.terms
            for t in [each.terms]
        ],
        entries=[
            _entry(key, account, blank, microseconds[key], nanos.get(key))
            for key, (account, blank) in shown.items()
        ],
    )


def _part_ms(
    tally: HourTally, strandings: Sequence[Stranding], per_card: int
) -> Iterable[tuple[Account, int]]:
    """At no instant is more stranded than the node fold found free, whatever the fleet fold believes."""
    booked = [(account, ms * (per_card // account.terms.parts_per_card)) for account, ms in tally.part_ms]
    if not strandings:
        return booked
    part_ms = dict(booked)
    for stranding in strandings:
        for vacancy in tally.vacancies:
            shared_ms = min(stranding.end_ms, vacancy.end_ms) - max(stranding.start_ms, vacancy.start_ms)
            if shared_ms > 0:
                free, stranded = vacancy.account, replace(vacancy.account, state="stranded")
                parts = min(
                    stranding.cards[0] * (per_card // stranding.cards[1]),
                    vacancy.parts * (per_card // free.terms.parts_per_card),
                )
                part_ms[free] = part_ms.get(free, 0) - parts * shared_ms
                part_ms[stranded] = part_ms.get(stranded, 0) + parts * shared_ms
    return part_ms.items()


def _order(booked: tuple[Account, int]) -> tuple[int, Tenant]:
    return _RANKS[booked[0].state], booked[0].tenant or _NOBODY


class _Billing(NamedTuple):
    in_id: Raw  # the terms, as far as an entry shows them
    blank: Entry  # with only those filled in
    rate: int  # of a card for an hour, in parts of the currency


def _billing(terms: NodeTerms, per_price: int) -> _Billing:
    in_id, blank = Raw(encode(replace(terms, cards=0, parts_per_card=0))), _blank_entry(terms)
    if terms.price is None:
        return _Billing(in_id, blank, 0)
    numerator, denominator = _ratio(terms.price.node_hour)
    return _Billing(in_id, blank, numerator * (per_price // (denominator * terms.cards)))


@lru_cache(maxsize=1024)
def _ratio(amount: str) -> tuple[int, int]:
    return Fraction(amount).as_integer_ratio()


def _blank_entry(terms: NodeTerms) -> Entry:
    return replace(
        _priced_entry(terms.price),
        node_uid=terms.node_uid,
        provider_id=terms.provider_id,
        capacity_type=terms.capacity_type,
        instance_type=terms.instance_type,
        region=terms.region,
        node_pool=terms.node_pool,
        gpu_model=terms.gpu_model,
    )


@lru_cache(maxsize=1024)
def _priced_entry(price: Price | None) -> Entry:
    """Entries are made from this in steps, since Python is slow to pass more than 15 keywords at once."""
    unfilled: dict[str, Any] = dict.fromkeys(Entry.__struct_fields__)
    entry = replace(Entry(**unfilled), list_price=False)
    if price is None:
        return entry
    return replace(
        entry,
        currency=price.currency,
        node_hour_price=price.node_hour,
        price_source=price.source,
        price_name=price.name,
        purchase=price.purchase,
        list_price=price.list_price,
    )


def _entry(key: str, account: Account, blank: Entry, microseconds: int, nanos: int | None) -> Entry:
    tenant = account.tenant or _NOBODY
    return replace(
        blank,
        id=key,
        namespace=tenant.namespace,
        pod=tenant.pod,
        team=tenant.team,
        cost_centre=tenant.cost_centre,
        state=account.state,
        gpu_seconds=to_amount(microseconds, SECOND_DIGITS),
        cost=None if nanos is None else to_amount(nanos, MONEY_DIGITS),
        estimated=account.estimated,
        workload=tenant.workload,
        pod_uid=tenant.uid,
        attempt=tenant.attempt,
        person=tenant.person,
    )
