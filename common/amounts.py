"""Exact amounts, and shares that add up. GPU time is kept to the microsecond, and money to 10^-9."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import Annotated

from msgspec import Meta

SECOND_DIGITS = 6
MONEY_DIGITS = 9

# A string, so that no JSON reader turns it into a float.
Amount = Annotated[str, Meta(pattern=r"^\d+(\.\d+)?$", description="A decimal number, with no exponent.")]
SignedAmount = Annotated[
    str, Meta(pattern=r"^-?\d+(\.\d+)?$", description="A decimal number, with no exponent.")
]


@lru_cache(maxsize=1024)  # most entries of a statement are whole cards for all of its time
def to_amount(units: int, digits: int) -> str:
    """Writes a count of 10^-digits as a plain decimal."""
    if units < 0:
        return f"-{to_amount(-units, digits)}"
    text = str(units).zfill(digits + 1)
    point = len(text) - digits
    return f"{text[:point]}.{text[point:]}".rstrip("0").removesuffix(".")


def to_money(exact: Fraction) -> str:
    return to_amount(round(exact * 10**MONEY_DIGITS), MONEY_DIGITS)


@lru_cache(maxsize=4096)
def to_units(amount: str, digits: int) -> int:
    return int(Decimal(amount).scaleb(digits))


def apportion(whole: Fraction, shares: Mapping[str, Fraction], digits: int) -> dict[str, int]:
    """Rounds `whole` once, to 10^-digits, and splits it by largest remainder. Ties go by key."""
    per_one = lcm(whole.denominator, *(share.denominator for share in shares.values()))
    parts = {key: share.numerator * (per_one // share.denominator) for key, share in shares.items()}
    return apportion_parts(int(whole * per_one), parts, per_one, digits)


def apportion_parts(whole: int, shares: Mapping[str, int], per_one: int, digits: int) -> dict[str, int]:
    """The same, for amounts that are counted in parts of 1 / `per_one`. Fractions are many times slower."""
    if (total := sum(shares.values())) != whole:
        raise ArithmeticError(
            f"shares add up to {Fraction(total, per_one)}, not to {Fraction(whole, per_one)}"
        )
    scale = 10**digits
    units = {key: share * scale // per_one for key, share in shares.items()}
    rounded, rest = divmod(whole * scale, per_one)
    rounded += 2 * rest + rounded % 2 > per_one  # a half goes to the even number
    if spare := rounded - sum(units.values()):
        for _, key in sorted([(-(share * scale % per_one), key) for key, share in shares.items()])[:spare]:
            units[key] += 1
    return units


def split(whole: int, weights: Sequence[int]) -> list[int]:
    """Splits a count in proportion to the weights, or evenly if all are 0. Ties go to the earlier."""
    if len(weights) == 1:
        return [whole]
    weights = weights if any(weights) else [1] * len(weights)
    total = sum(weights)
    exact = [divmod(whole * weight, total) for weight in weights]
    parts = [floor for floor, _ in exact]
    for index in sorted(range(len(parts)), key=lambda index: -exact[index][1])[: whole - sum(parts)]:
        parts[index] += 1
    return parts


def plus_times(amount: str, times: int, each: str) -> str:
    """`amount` + `times` * `each`, with no rounding, and never below 0."""
    digits = max(len(text.partition(".")[2]) for text in (amount, each))
    return to_amount(max(0, int((Fraction(amount) + times * Fraction(each)) * 10**digits)), digits)
