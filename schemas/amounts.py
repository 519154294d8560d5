"""Exact amounts. GPU time is kept to the microsecond and money to 10^-9 of the currency."""

from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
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


def to_units(amount: str, digits: int) -> int:
    return int(Decimal(amount).scaleb(digits))
