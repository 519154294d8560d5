"""Spreads the fees of EC2 Capacity Blocks over the nodes that ran in them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from common.amounts import split
from common.times import HOUR_MS, floor_to
from connectors.bills.lines import Pool
from connectors.bills.sums import Committed
from schemas.events.invoices import Invoice
from sinks.ledger.gaps import Span
from sinks.ledger.reconcile.accounts import Accounts, Outside, Owed, Platform, Unexplained
from sinks.ledger.reconcile.booked import Booked, Stretch
from sinks.ledger.reconcile.parts import hull
from sinks.ledger.reconcile.result import WhyUnbilled
from sinks.ledger.reconcile.shares import within

_BLOCK = "capacity-block"

_Fees = list[tuple[Invoice, Committed]]


class Placed(NamedTuple):
    """What the bills show of where an instance ran."""

    pool: Pool | None
    reservation: str
    span: Span


def spread_blocks(
    fees: _Fees,
    placed: Mapping[str, Placed],
    booked: Booked,
    is_only_licence: Callable[[Stretch], bool],
    accounts: Accounts,
    now_ms: int,
) -> None:
    """The instances' own lines must have been shared out."""
    suspects = {
        name: own
        for name, stretches in booked.by_instance.items()
        if (own := [each for each in stretches if _may_be_in_block(each, placed.get(name), is_only_licence)])
    }
    unpaid = {
        id(each): each for own in suspects.values() for each in own if each.machine.capacity_type == _BLOCK
    }
    unpaid = {key: each for key, each in unpaid.items() if is_only_licence(each)}
    for (pool, reservation), bought in _by_block(fees, placed, accounts).items():
        members = [
            stretches
            for name, stretches in sorted(suspects.items())
            if stretches[0].machine.instance_type == pool.family
            and _fits(placed.get(name), pool, reservation)
        ]
        for stretch in _spread(bought, members, accounts, now_ms):
            unpaid.pop(id(stretch), None)
    for stretch in unpaid.values():
        for invoice, nanos in (stretch.billed_nanos or {}).items():
            accounts.unexplained[invoice, Unexplained.NO_FEE][stretch.machine.instance] += nanos
        stretch.billed_nanos, stretch.why_unbilled = None, WhyUnbilled.WAITS


def _may_be_in_block(
    stretch: Stretch, placed: Placed | None, is_only_licence: Callable[[Stretch], bool]
) -> bool:
    capacity_type = stretch.machine.capacity_type
    if not stretch.booked_ms or "spot" in (capacity_type, stretch.purchase):
        return False
    if capacity_type == _BLOCK or (placed and placed.reservation and stretch.billed_nanos is None):
        return True
    is_free = stretch.billed_nanos is None and stretch.why_unbilled is WhyUnbilled.FREE
    return is_free or is_only_licence(stretch)


def _fits(placed: Placed | None, pool: Pool, reservation: str) -> bool:
    return (placed.pool in (None, pool) and placed.reservation == reservation) if placed else not reservation


def _by_block(fees: _Fees, placed: Mapping[str, Placed], accounts: Accounts) -> dict[tuple[Pool, str], _Fees]:
    """Blocks that no instance names are taken together, by their region and instance type."""
    spans = defaultdict(list)
    for each in placed.values():
        spans[each.reservation].append(each.span)
    blocks, lines = defaultdict(list), Counter((fee.pool, fee.whose, fee.nanos > 0) for _, fee in fees)
    for invoice, fee in sorted(fees, key=repr):
        reservation = fee.whose if fee.whose in spans else ""
        if fee.end_ms - fee.start_ms > HOUR_MS or fee.nanos <= 0 or lines[fee.pool, fee.whose, True] > 1:
            blocks[fee.pool, reservation].append((invoice, fee))
        elif reservation:  # it is dated when it was bought, so only its instances' lines tell its term
            start_ms, end_ms = hull(spans[reservation])
            blocks[fee.pool, reservation].append((invoice, replace(fee, start_ms=start_ms, end_ms=end_ms)))
        else:
            accounts.unexplained[invoice, Unexplained.NO_HOURS][fee.whose] += fee.nanos
    return blocks


def _spread(fees: _Fees, members: list[list[Stretch]], accounts: Accounts, now_ms: int) -> Iterable[Stretch]:
    """Returns the stretches that it has paid for."""
    paid: list[Stretch] = []
    terms = list(pairwise(sorted({edge for _, fee in fees for edge in (fee.start_ms, fee.end_ms)})))
    shares = [
        split(fee.nanos, [(end - start) * (fee.start_ms <= start < fee.end_ms) for start, end in terms])
        for _, fee in fees
    ]
    for (start_ms, end_ms), parts in zip(terms, zip(*shares, strict=True), strict=True):
        bought = [fee for (_, fee), nanos in zip(fees, parts, strict=True) if nanos > 0]
        inside = [each for own in members for each in within(own, start_ms, end_ms)] if bought else []
        used_ms = Counter[int]()
        for each in inside:
            used_ms[floor_to(each.start_ms, HOUR_MS)] += each.booked_ms
        # A fee may count instance-hours. If it does not, a block holds the most that ever ran at once.
        stated = sum(
            max(1, round(Fraction(fee.quantity) * HOUR_MS / (fee.end_ms - fee.start_ms))) for fee in bought
        )
        size = max(stated, -(-max(used_ms.values(), default=0) // HOUR_MS), 1)
        hours_ms = range(start_ms, end_ms, HOUR_MS)
        weights = [each.booked_ms for each in inside] + [size * HOUR_MS - used_ms[each] for each in hours_ms]
        cluster = min((each[0].machine.cluster for each in members), default="")
        for (invoice, _), nanos in zip(fees, parts, strict=True):
            amounts = iter(split(nanos, weights) if nanos else ())
            for stretch, part in zip(inside, amounts, strict=False):
                stretch.bill(invoice, part)
                stretch.purchase = "committed"
            for hour_ms, part in zip(hours_ms, amounts, strict=False):
                if hour_ms + HOUR_MS <= now_ms:
                    what = Platform.UNUSED if nanos > 0 else Platform.CREDIT
                    accounts.platform[Owed(invoice, what, hour_ms, cluster)] += part
                else:
                    accounts.outside[invoice, Outside.TO_COME][""] += part
        paid += inside
    return paid
