"""Rounds the shares of a whole so that they still add up to it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction


def apportion(whole: Fraction, shares: Mapping[str, Fraction], digits: int) -> dict[str, int]:
    """Rounds `whole` once, to 10^-digits, and splits it by largest remainder. Ties go by key."""
    if sum(shares.values()) != whole:
        raise ArithmeticError(f"shares add up to {sum(shares.values())}, not to {whole}")
    scale = 10**digits
    split = {key: divmod(share * scale, 1) for key, share in shares.items()}
    units = {key: floor for key, (floor, _) in split.items()}
    spare = round(whole * scale) - sum(units.values())
    for key in sorted(split, key=lambda key: (-split[key][1], key))[:spare]:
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
