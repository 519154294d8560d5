"""Spreads the fees of Google's commitments over the lines whose credits show that they were covered."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from common.amounts import split
from common.times import HOUR_MS
from connectors.bills.lines import Pool
from connectors.bills.sums import Charge, Committed
from schemas.events.invoices import Invoice
from sinks.ledger.reconcile.accounts import Accounts, Outside, Owed, Platform, Unexplained
from sinks.ledger.reconcile.shares import Billed

_Key = tuple[Pool, int, int]  # and the period


@dataclass
class _Fee:
    nanos: Counter[Invoice] = field(default_factory=Counter)
    quantities: defaultdict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))  # by unit
    covered: list[Committed] = field(default_factory=list)

    @property
    def worth(self) -> Fraction:
        """What it took off other lines, for each unit of its own cost."""
        return Fraction(sum(each.nanos for each in self.covered), max(1, self.nanos.total()))


def spread_committed_use(
    lines: Iterable[tuple[Invoice, Committed]],
    covered: Iterable[tuple[Invoice, Committed]],
    known: Container[str],
    accounts: Accounts,
) -> dict[str, list[Billed]]:
    """Returns further charges, by instance."""
    fees, charges = defaultdict[_Key, _Fee](_Fee), defaultdict[str, list[Billed]](list)
    for invoice, line in lines:
        fee = fees[line.pool, line.start_ms, line.end_ms]
        fee.nanos[invoice] += line.nanos
        fee.quantities[line.unit] += line.quantity
    by_hour = _by_hour(fees)
    for invoice, use in covered:
        if own := [key for key in by_hour.get(use.start_ms, ()) if _distance(key[0], use.pool) is not None]:
            fees[min(own, key=lambda key: (_distance(key[0], use.pool), key))].covered.append(use)
        elif use.whose:
            waiting = Charge(use.start_ms, use.end_ms, is_priced=True)
            charges[use.whose].append(Billed(invoice, waiting, Unexplained.NO_FEE))
    best: dict[tuple[Pool, Invoice], Fraction] = defaultdict(Fraction)
    for (pool, *_), fee in fees.items():
        best[pool, min(fee.nanos)] = max(best[pool, min(fee.nanos)], fee.worth)
    for (pool, start_ms, end_ms), fee in fees.items():
        share = _used_share(pool, fee, best[pool, min(fee.nanos)])
        fee.covered.sort(key=repr)  # so that remainders do not depend on how the export was cut into files
        for invoice, nanos in fee.nanos.items():
            used = round(nanos * share)
            parts = split(used, [each.nanos for each in fee.covered]) if fee.covered else []
            for use, part in zip(fee.covered, parts, strict=True):
                if use.whose in known:
                    charge = Charge(use.start_ms, use.end_ms, part, "committed", is_priced=True)
                    charges[use.whose].append(Billed(invoice, charge))
                else:
                    accounts.outside[invoice, Outside.OTHER_COMMITMENTS][""] += part
            if pool.kind == "spend" or pool.resource == "gpu" or pool.family.startswith(("a", "g")):
                accounts.platform[Owed(invoice, Platform.UNUSED, (start_ms + end_ms) // 2, "")] += (
                    nanos - used
                )
            else:
                accounts.outside[invoice, Outside.OTHER_COMMITMENTS][""] += nanos - used
    return charges


def _by_hour(keys: Iterable[_Key]) -> dict[int, list[_Key]]:
    found = defaultdict(list)
    for key in keys:
        for hour_ms in range(key[1], key[2], HOUR_MS):
            found[hour_ms].append(key)
    return found


def _distance(fee: Pool, use: Pool) -> int | None:
    """0 for the use's own fee, more for one that is named less exactly, and None for another's."""
    if fee.kind != use.kind or (fee.region and use.region and fee.region != use.region):
        return None
    if (fee.family, fee.resource) == (use.family, use.resource):
        return 0
    if not fee.resource and (fee.family == use.family or use.resource == "gpu"):
        return 1
    is_same_gpu = fee.resource == use.resource == "gpu" and fee.family.split()[:1] == use.family.split()[:1]
    return 2 if is_same_gpu else None


def _used_share(pool: Pool, fee: _Fee, best_worth: Fraction) -> Fraction:
    """By quantity if the units agree. A fee for whole machines counts their cards."""
    if not fee.covered:
        return Fraction(0)
    counted = [each for each in fee.covered if each.pool.resource == (pool.resource or "gpu")]
    units = {each.unit for each in counted} | fee.quantities.keys()
    if counted and len(units) == 1 and (bought := sum(fee.quantities.values(), Decimal(0))) > 0:
        used = sum((each.quantity for each in counted), Decimal(0))
        return max(Fraction(0), min(Fraction(1), Fraction(used) / Fraction(bought)))
    # Else its best hour counts as full, and no use pays more than it would have without it.
    return fee.worth / max(Fraction(1), best_worth)
