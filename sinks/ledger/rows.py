"""A report's rows, in cents that add up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from operator import add, sub
from typing import NamedTuple

from schemas.events.ledger import HELD_STATES
from sinks.ledger.amounts import NANOS
from sinks.ledger.cells import Cell
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import OVERHEAD_STATES, Dimension

CENT_NANOS: int = NANOS // 100
DATES = {Dimension.HOUR, Dimension.DAY, Dimension.MONTH, Dimension.USAGE_MONTH}

Names = tuple[str, ...]
_Key = tuple[Names, str]  # with the currency


@dataclass
class Figures:
    """Exact, in microseconds and nanos. Each after the first two is a part of one of those."""

    microseconds: int = 0
    nanos: int = 0
    idle_nanos: int = 0
    unmeasured_nanos: int = 0
    overhead_nanos: int = 0  # of free, stranded and unavailable GPUs
    list_price_nanos: int = 0
    adjusted_nanos: int = 0  # by adjustments and late usage
    held_microseconds: int = 0
    unmeasured_microseconds: int = 0
    unpriced_microseconds: int = 0
    estimated_microseconds: int = 0
    provisional_microseconds: int = 0

    def add(self, cell: Cell) -> None:
        state, microseconds, nanos = cell.names[Dimension.STATE], cell.microseconds, cell.nanos
        self.microseconds += microseconds
        self.nanos += nanos
        self.idle_nanos += nanos * (state == "idle")
        self.unmeasured_nanos += nanos * (state == "unmeasured")
        self.overhead_nanos += nanos * (state in OVERHEAD_STATES)
        self.list_price_nanos += nanos * cell.list_price
        self.adjusted_nanos += nanos * (cell.names[Dimension.KIND] != "usage")
        self.held_microseconds += microseconds * (state in HELD_STATES)
        self.unmeasured_microseconds += microseconds * (state == "unmeasured")
        self.unpriced_microseconds += microseconds * (not cell.currency)
        self.estimated_microseconds += microseconds * cell.estimated
        self.provisional_microseconds += microseconds * cell.provisional

    def converted(self, rate: Fraction) -> "Figures":
        costs = {name: round(amount * rate) for name, amount in vars(self).items() if name.endswith("nanos")}
        return replace(self, **costs)

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Figures") -> "Figures":
        return Figures(*map(sub, vars(self).values(), vars(other).values()))


@dataclass
class Row:
    names: Names  # one for each dimension; none in a total
    currency: str  # empty if nothing in it has a price
    figures: Figures = field(default_factory=Figures)
    cost: Decimal = Decimal("0.00")  # to the cent
    cost_before: Decimal | None = None  # None if nothing was booked in the period before

    @property
    def change(self) -> Decimal | None:
        return None if self.cost_before is None else self.cost - self.cost_before

    @property
    def is_unpriced(self) -> bool:
        figures = self.figures
        return not figures.nanos and 0 != figures.unpriced_microseconds == figures.microseconds


class Layout(NamedTuple):
    by: tuple[Dimension, ...]
    usual_currency: str
    team: str | None
    conversion: Conversion | None

    @property
    def payers(self) -> tuple[Dimension, ...]:
        """Teams are rounded first, then their cost centres, so that each has the same cents anywhere."""
        if Dimension.COST_CENTRE in self.by:
            return Dimension.TEAM, Dimension.COST_CENTRE
        return (Dimension.TEAM,) if Dimension.TEAM in self.by or self.team is not None else ()

    @property
    def is_by_date(self) -> bool:
        return not DATES.isdisjoint(self.by[:1])


class Rows(NamedTuple):
    """As in a report."""

    rows: list[Row]
    emptied: list[Row]
    totals: list[Row]
    left_out: dict[str, int]


def tabulate(cells: Iterable[Cell], earlier: Iterable[Cell] | None, layout: Layout) -> Rows:
    rows, totals, emptied = _rows(cells, layout)
    if earlier:
        for own, others in zip((rows, totals), _rows(earlier, layout), strict=False):
            for key in own.keys() | {key for key, row in others.items() if row.cost}:
                own.setdefault(key, Row(*key)).cost_before = others.get(key, Row(*key)).cost
    # One that had a cost in the period before has a row already.
    for key in emptied.keys() & rows.keys():
        rows[key].figures = emptied.pop(key).figures
    dated = layout.is_by_date
    return Rows(
        sorted(rows.values(), key=lambda row: (row.currency, row.names[:dated], -row.cost, row.names)),
        [row for _, row in sorted(emptied.items())],
        sorted(totals.values(), key=lambda row: row.currency),
        {},
    )


def _rows(cells: Iterable[Cell], layout: Layout) -> tuple[dict[_Key, Row], dict[_Key, Row], dict[_Key, Row]]:
    """The rows, the totals, and the emptied rows."""
    (by, usual_currency, team, conversion), payers = layout, layout.payers
    as_booked: dict[tuple[Names, str, Fraction | None], Figures] = defaultdict(Figures)
    for cell in cells:
        rate = conversion.rate(cell) if conversion else None
        as_booked[tuple(map(cell.shown, (*payers, *by))), cell.currency, rate].add(cell)
    sums: dict[str, dict[Names, Figures]] = defaultdict(lambda: defaultdict(Figures))
    for (names, currency, rate), figures in as_booked.items():
        if rate:
            sums[usual_currency][names] += figures.converted(rate)
        else:
            sums[currency or usual_currency][names] += figures
    rows, totals = dict[_Key, Row](), dict[_Key, Row]()
    for currency, own in sums.items():
        costs = in_cents_by_level({names: figures.nanos for names, figures in own.items()}, len(payers))
        for names, figures in own.items():
            if team is None or names[0] == team:
                for found, key in (rows, (names[len(payers) :], currency)), (totals, ((), currency)):
                    row = found.setdefault(key, Row(*key))
                    row.figures += figures
                    row.cost += costs[names]
    left = {
        key: row for key, row in rows.items() if row.figures.microseconds or row.figures.nanos or row.cost
    }
    return (
        left,
        totals,
        {key: row for key, row in rows.items() if key not in left and row.figures.adjusted_nanos},
    )


def in_cents_by_level(nanos: dict[Names, int], levels: int) -> dict[Names, Decimal]:
    """Rounds the sums by the first name, then within each of those by the second, and last the amounts."""
    wholes: dict[Names, Decimal] = {}
    for above, width in pairwise([*range(levels + 1), None]):
        groups: dict[Names, Counter[Names]] = defaultdict(Counter)
        for names, amount in nanos.items():
            groups[names[:above]][names[:width]] += amount
        wholes = {
            names: cost
            for group, own in groups.items()
            for names, cost in in_cents(own, wholes.get(group)).items()
        }
    return wholes


def in_cents(nanos: Mapping[Names, int], total: Decimal | None = None) -> dict[Names, Decimal]:
    """Splits the total by largest remainder. It is their sum, rounded either way or else to the nearest."""
    cents = {names: amount // CENT_NANOS for names, amount in nanos.items()}
    whole = round(Fraction(sum(nanos.values()), CENT_NANOS)) if total is None else int(total * 100)
    if spare := whole - sum(cents.values()):
        for names in sorted(nanos, key=lambda names: (-(nanos[names] % CENT_NANOS), repr(names)))[:spare]:
            cents[names] += 1
    return {names: Decimal(count).scaleb(-2) for names, count in cents.items()}
