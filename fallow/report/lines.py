"""Totals as they are shown: rounded so that the rows of a table add up to the line that they are part of."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Self

from sinks.ledger.totals import Total

HOUR_DIGITS, COST_DIGITS = 1, 2


class Line(NamedTuple):
    name: str
    exact: Total
    gpu_hours: Decimal
    cost: Decimal

    @classmethod
    def of(cls, name: str, exact: Total) -> Self:
        return cls(name, exact, round(exact.gpu_hours, HOUR_DIGITS), round(exact.cost, COST_DIGITS))

    @classmethod
    def sum(cls, name: str, lines: Sequence["Line"]) -> Self:
        exact = Total()
        for line in lines:
            exact.add(line.exact)
        gpu_hours, cost = (each.gpu_hours for each in lines), (each.cost for each in lines)
        return cls(name, exact, sum(gpu_hours, Decimal(0)), sum(cost, Decimal(0)))

    @property
    def is_unpriced(self) -> bool:
        return 0 < self.exact.unpriced_gpu_seconds == self.exact.gpu_seconds

    @property
    def marked_cost(self) -> str:
        """≈ rests on list prices, and * leaves unpriced time out."""
        if self.is_unpriced:
            return "unpriced"
        before, after = "≈" * bool(self.exact.list_price_cost), "*" * bool(self.exact.unpriced_gpu_seconds)
        return f"{before}{self.cost:,.2f}{after}"

    def split(self, named: Iterable[tuple[str, Total]], within: Sequence["Line"] = ()) -> list["Line"]:
        """`within` has a line for each part that it is also part of, such as its team's whole cost."""
        parts = list(named)
        gpu_hours = [Fraction(each.gpu_hours) for _, each in parts]
        costs = [Fraction(each.cost) for _, each in parts]
        # So that a part that is all of its line shows the same figure, and none a higher one.
        for index, line in enumerate(within):
            gpu_hours[index] *= Fraction(line.gpu_hours) / Fraction(line.exact.gpu_hours or 1)
            costs[index] *= Fraction(line.cost) / Fraction(line.exact.cost or 1)
        shown = rounded(gpu_hours, self.gpu_hours, HOUR_DIGITS), rounded(costs, self.cost, COST_DIGITS)
        return [Line(*part, hours, cost) for part, hours, cost in zip(parts, *shown, strict=True)]


def rounded(parts: Sequence[Fraction], whole: Decimal, digits: int) -> list[Decimal]:
    """By largest remainder. `whole` is their sum as it is shown elsewhere, so it may be off either way."""
    scaled = [part * 10**digits for part in parts]
    units = [each // 1 for each in scaled]
    order = sorted((i for i, each in enumerate(scaled) if each), key=lambda i: units[i] - scaled[i])
    spare = int(whole.scaleb(digits)) - sum(units)
    for index in order[:spare] if spare >= 0 else [i for i in order if units[i]][spare:]:
        units[index] += 1 if spare > 0 else -1
    return [Decimal(each).scaleb(-digits) for each in units]


def percents(parts: Sequence[Decimal]) -> list[int]:
    """They add up to 100, unless all are zero."""
    whole = Fraction(sum(parts)) or 1
    return [int(each) for each in rounded([100 * Fraction(part) / whole for part in parts], Decimal(100), 0)]
