"""Settles a node's tally: moves free time to stranded, and only then rounds."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from schemas.amounts import MONEY_DIGITS, SECOND_DIGITS, to_amount
from schemas.apportion import apportion
from schemas.fleet import Account, Tally, Tenant
from schemas.ids import derive_id
from schemas.ledger import STATES, Capacity, Entry, Statement
from schemas.prices import Price
from schemas.times import HOUR_MS, SECOND_MS, format_time


class Stranding(Struct, array_like=True):
    """A stretch of time in which this many of a node's cards were stranded."""

    start_ms: int
    end_ms: int
    cards: tuple[int, int]  # numerator and denominator


def settle(tally: Tally, strandings: Sequence[Stranding]) -> Statement:
    """`strandings` must not overlap."""
    statement = draft(tally, strandings)
    for entry in statement.entries:
        entry.id = entry_id(tally.cluster, tally.node, tally.start_ms, entry.id)
    return statement


def entry_id(cluster: str, node: str, start_ms: int, key: str) -> str:
    return derive_id(cluster, node, start_ms, key)


def draft(tally: Tally, strandings: Sequence[Stranding]) -> Statement:
    """Its entries have keys for ids. Those say nothing of the time, so that like hours round alike."""
    card_ms = _card_ms(tally, strandings)
    # Accounts that differ only in how the cards were counted make one entry.
    accounts: dict[str, Account] = {}
    seconds: dict[str, Fraction] = defaultdict(Fraction)
    costs: dict[str, dict[str, Fraction]] = defaultdict(lambda: defaultdict(Fraction))  # by currency
    for account in sorted(card_ms, key=lambda a: (STATES.index(a.state), a.tenant or Tenant())):
        terms = account.terms
        shown = replace(terms, cards=0, parts_per_card=0)
        key = derive_id(shown, account.tenant, account.state, account.estimated)
        accounts[key] = account
        seconds[key] += card_ms[account] / SECOND_MS
        if terms.price:
            costs[terms.price.currency][key] += _cost(terms.price, card_ms[account] / terms.cards)

    spans = [(term.terms, term.end_ms - term.start_ms) for term in tally.terms]
    whole_seconds = sum((Fraction(terms.cards * ms, SECOND_MS) for terms, ms in spans), Fraction(0))
    microseconds = apportion(whole_seconds, seconds, SECOND_DIGITS)
    nanos: dict[str, int] = {}
    for currency, shares in costs.items():
        priced = (_cost(t.price, ms) for t, ms in spans if t.price and t.price.currency == currency)
        nanos |= apportion(sum(priced, Fraction(0)), shares, MONEY_DIGITS)

    period_start, period_end = format_time(tally.start_ms), format_time(tally.end_ms)
    hours = float(whole_seconds) * SECOND_MS / HOUR_MS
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


def _card_ms(tally: Tally, strandings: Sequence[Stranding]) -> dict[Account, Fraction]:
    """At no instant is more stranded than the node fold found free, whatever the fleet fold believes."""
    card_ms = defaultdict(
        Fraction, {account: Fraction(ms, account.terms.parts_per_card) for account, ms in tally.part_ms}
    )
    for stranding in strandings:
        for vacancy in tally.vacancies:
            shared_ms = min(stranding.end_ms, vacancy.end_ms) - max(stranding.start_ms, vacancy.start_ms)
            if shared_ms > 0:
                free = vacancy.account
                cards = min(Fraction(*stranding.cards), Fraction(vacancy.parts, free.terms.parts_per_card))
                card_ms[free] -= cards * shared_ms
                card_ms[replace(free, state="stranded")] += cards * shared_ms
    return {account: ms for account, ms in card_ms.items() if ms}


def _cost(price: Price, node_ms: Fraction | int) -> Fraction:
    return Fraction(price.node_hour) * node_ms / HOUR_MS


def _entry(key: str, account: Account, microseconds: int, nanos: int | None) -> Entry:
    terms, tenant, price = account.terms, account.tenant or Tenant(), account.terms.price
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
    )
