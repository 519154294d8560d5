"""Amounts as the database holds them: whole microseconds of GPU time, and nanos of a currency."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, Self

from common.amounts import MONEY_DIGITS, SECOND_DIGITS, to_amount, to_units
from common.times import HOUR_MS, parse_time
from schemas.events.ledger import Capacity, Entry

NANOS = 10**MONEY_DIGITS
HOUR_MICROSECONDS = HOUR_MS * 1000


class Sums(NamedTuple):
    microseconds: int
    nanos: dict[str, int]  # by currency

    @classmethod
    def of_entries(cls, entries: Iterable[Entry]) -> Self:
        nanos: dict[str, int] = defaultdict(int)
        microseconds = 0
        for entry in entries:
            microseconds += microseconds_of(entry)
            if (cost := nanos_of(entry)) is not None:
                nanos[entry.currency or ""] += cost
        return cls(microseconds, nanos)

    @classmethod
    def of_capacity(cls, capacity: Iterable[Capacity]) -> Self:
        """Cards x time and price x time, rounded once."""
        microseconds, costs = 0, dict[str, Fraction]()
        for each in capacity:
            length_ms = instant_ms(each.end) - instant_ms(each.start)
            microseconds += each.cards * length_ms * 1000
            if price := each.price:
                cost = exact_nanos(price.node_hour, length_ms)
                costs[price.currency] = cost + costs[price.currency] if price.currency in costs else cost
        return cls(microseconds, {currency: round(cost) for currency, cost in costs.items()})


instant_ms = lru_cache(maxsize=4096)(parse_time)  # most statements of an hour have the same times


@lru_cache(maxsize=4096)
def exact_nanos(node_hour: str, length_ms: int) -> Fraction:
    return Fraction(node_hour) * Fraction(NANOS * length_ms, HOUR_MS)


def microseconds_of(entry: Entry) -> int:
    return to_units(entry.gpu_seconds, SECOND_DIGITS)


def nanos_of(entry: Entry) -> int | None:
    return None if entry.cost is None else to_units(entry.cost, MONEY_DIGITS)


def seconds_text(microseconds: int) -> str:
    return to_amount(microseconds, SECOND_DIGITS)


def money_text(nanos: int) -> str:
    return to_amount(nanos, MONEY_DIGITS)


def gpu_hours(microseconds: int) -> Decimal:
    return Decimal(microseconds) / HOUR_MICROSECONDS


def money(nanos: int) -> Decimal:
    return Decimal(money_text(nanos))
