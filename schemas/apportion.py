"""Rounds the shares of a whole so that they still add up to it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import lcm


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
    weights = weights if any(weights) else [1] * len(weights)
    total = sum(weights)
    exact = [divmod(whole * weight, total) for weight in weights]
    parts = [floor for floor, _ in exact]
    for index in sorted(range(len(parts)), key=lambda index: -exact[index][1])[: whole - sum(parts)]:
        parts[index] += 1
    return parts
