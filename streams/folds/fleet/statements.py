"""Settles a node's tally: moves free time to stranded, and only then rounds."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from common.amounts import MONEY_DIGITS, SECOND_DIGITS, apportion_parts, to_amount
from common.ids import derive_id
from common.times import HOUR_MS, SECOND_MS, format_time
from schemas.events.ledger import STATES, Capacity, Entry, Statement
from schemas.records.fleet import Account, HourTally, NodeTerms, Tenant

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
    all_terms = {each.terms for each in tally.terms} | {account.terms for account, _ in tally.part_ms}
    all_terms.update([each.account.terms for each in tally.vacancies])
    per_card = lcm(*[terms.parts_per_card for terms in all_terms], *[each.cards[1] for each in strandings])
    per_price = lcm(*[_ratio(terms.price.node_hour)[1] * terms.cards for terms in all_terms if terms.price])
    billing = {terms: _billing(terms, per_price) for terms in all_terms}

    # Accounts that differ only in how the cards were counted make one entry.
    accounts: dict[str, Account] = {}
    times: dict[str, int] = defaultdict(int)
    costs: dict[str, dict[str, int]] = {}  # by currency
    for account, part_ms in sorted(_part_ms(tally, strandings, per_card).items(), key=_order):
        if part_ms:
            shown, currency, rate = billing[account.terms]
            # Ids are older than the person, which is a part of one only where a pod has changed hands.
            tenant = account.tenant
            key = derive_id(shown, tenant and astuple(tenant)[:-1], account.state, account.estimated)
            if tenant and accounts.get(key, account).tenant != tenant:
                key = derive_id(key, tenant.person)
            accounts[key] = account
            times[key] += part_ms
            if currency is not None:
                shares = costs.get(currency) or costs.setdefault(currency, defaultdict(int))
                shares[key] += rate * part_ms

    spans = [(billing[t.terms], t.terms.cards * (t.end_ms - t.start_ms)) for t in tally.terms]
    card_ms = sum([ms for _, ms in spans])
    microseconds = apportion_parts(card_ms * per_card, times, per_card * SECOND_MS, SECOND_DIGITS)
    nanos: dict[str, int] = {}
    for currency, shares in costs.items():
        whole = per_card * sum([each.rate * ms for each, ms in spans if each.currency == currency])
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
            _entry(key, account, microseconds[key], nanos.get(key)) for key, account in accounts.items()
        ],
    )


def _part_ms(tally: HourTally, strandings: Sequence[Stranding], per_card: int) -> dict[Account, int]:
    """At no instant is more stranded than the node fold found free, whatever the fleet fold believes."""
    part_ms = {account: ms * (per_card // account.terms.parts_per_card) for account, ms in tally.part_ms}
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
    return part_ms


def _order(booked: tuple[Account, int]) -> tuple[int, Tenant]:
    return _RANKS[booked[0].state], booked[0].tenant or _NOBODY


class _Billing(NamedTuple):
    shown: NodeTerms  # as far as an entry shows them
    currency: str | None
    rate: int  # of a card for an hour, in parts of the currency


def _billing(terms: NodeTerms, per_price: int) -> _Billing:
    shown = replace(terms, cards=0, parts_per_card=0)
    if terms.price is None:
        return _Billing(shown, None, 0)
    numerator, denominator = _ratio(terms.price.node_hour)
    return _Billing(shown, terms.price.currency, numerator * (per_price // (denominator * terms.cards)))


@lru_cache(maxsize=1024)
def _ratio(amount: str) -> tuple[int, int]:
    return Fraction(amount).as_integer_ratio()


def _entry(key: str, account: Account, microseconds: int, nanos: int | None) -> Entry:
    terms, tenant, price = account.terms, account.tenant or _NOBODY, account.terms.price
    return Entry(
        id=key,
        namespace=tenant.namespace,
        pod=tenant.pod,
        team=tenant.team,
        cost_centre=tenant.cost_centre,
        state=account.state,
        gpu_seconds=to_amount(microseconds, SECOND_DIGITS),
        cost=None if nanos is None else to_amount(nanos, MONEY_DIGITS),
        currency=price.currency if price else None,
        node_hour_price=price.node_hour if price else None,
        price_source=price.source if price else None,
        price_name=price.name if price else None,
        purchase=price.purchase if price else None,
        list_price=price is not None and price.list_price,
        estimated=account.estimated,
        workload=tenant.workload,
        pod_uid=tenant.uid,
        attempt=tenant.attempt,
        node_uid=terms.node_uid,
        provider_id=terms.provider_id,
        capacity_type=terms.capacity_type,
        instance_type=terms.instance_type,
        region=terms.region,
        node_pool=terms.node_pool,
        gpu_model=terms.gpu_model,
        person=tenant.person,
    )
