"""A period's cost by any dimensions, in cents that add up, beside the period before."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import pairwise
from operator import add

import sqlalchemy as sql

from common.billing import Calendar, Month
from schemas.events.ledger import HELD_STATES, Close, Overhead
from sinks.ledger.amounts import NANOS
from sinks.ledger.cells import Cell
from sinks.ledger.charges import Charges
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import OVERHEAD_STATES, Dimension
from sinks.ledger.overhead import RULES
from sinks.ledger.remarks import remarks_in
from sinks.ledger.selection import Selection
from sinks.ledger.uncertainty import doubts_in_words
from streams.rules.remarks import notes_of

CENT_NANOS: int = NANOS // 100
_DATES = {Dimension.HOUR, Dimension.DAY, Dimension.MONTH, Dimension.USAGE_MONTH}
_PAYERS = Dimension.TEAM, Dimension.COST_CENTRE
# A name is unique only within these.
_WITHIN = {Dimension.WORKLOAD: Dimension.NAMESPACE, Dimension.POD: Dimension.NAMESPACE}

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


@dataclass
class Report:
    selection: Selection
    by: tuple[Dimension, ...]
    rows: list[Row]  # dearest first, or by date
    emptied: list[Row]  # all of whose cost was moved away: they count only in what was adjusted
    totals: list[Row]  # one for each currency
    before: Selection | None  # None if nothing was booked then
    close: Close | None  # if the period is a month that has been closed
    rules: dict[Overhead, list[Month]]  # of overhead, with the months of use that each was applied to
    doubts: list[str]  # what is less than certain, in words
    time_zone: str
    usual_currency: str  # whose rows also hold the unpriced time; empty if that has rows of its own
    converted: list[str]  # the currencies that were turned into that one

    @property
    def overhead(self) -> list[Overhead]:
        return list(self.rules)

    def overhead_in_words(self) -> list[str]:
        if len(self.rules) == 1:
            return [RULES[rule] for rule in self.rules]
        return [f"For hours of {', '.join(months)}: {RULES[rule]}" for rule, months in self.rules.items()]


def build_report(
    connection: sql.Connection,
    calendar: Calendar,
    selection: Selection,
    by: Sequence[Dimension],
    overhead: Overhead = "platform",
    *,
    compare: bool = True,
    team: str | None = None,
    conversion: Conversion | None = None,
) -> Report:
    """With `team`, it has that team's part of the whole report."""
    by = tuple(dict.fromkeys(each for wanted in by for each in (_WITHIN.get(wanted, wanted), wanted)))
    before = selection.before() if compare and _DATES.isdisjoint(by) else None
    finest = (*by, Dimension.DAY) if conversion else by
    charges = Charges(connection, calendar, selection, finest, overhead)
    earlier = before and Charges(connection, calendar, before, finest, overhead)
    earlier_cells = earlier.booked if earlier else []
    # Unpriced time shares a row with priced time, as long as there is no doubt which.
    currencies = {cell.currency for cell in (*charges.booked, *earlier_cells)} - {""}
    usual = conversion.currency if conversion else min(currencies) if len(currencies) == 1 else ""
    rows_of = partial(_rows, by=by, usual_currency=usual, team=team, conversion=conversion)

    rows, totals, emptied = rows_of(charges)
    if earlier and earlier_cells:
        for own, others in zip((rows, totals), rows_of(earlier), strict=False):
            for key in own.keys() | {key for key, row in others.items() if row.cost}:
                own.setdefault(key, Row(*key)).cost_before = others.get(key, Row(*key)).cost
    is_by_date = not _DATES.isdisjoint(by[:1])
    rules: dict[Overhead, list[Month]] = {}
    for month in charges.usage_months:
        rules.setdefault(charges.rule_of(month), []).append(month)
    # One that had a cost in the period before has a row already.
    for key in emptied.keys() & rows.keys():
        rows[key].figures = emptied.pop(key).figures
    if team is None:
        doubts = [*doubts_in_words(charges.booked), *notes_of(remarks_in(connection, calendar, selection))]
    else:
        doubts = list(doubts_in_words([cell for cell in charges if cell.shown(Dimension.TEAM) == team]))
    return Report(
        selection,
        by,
        sorted(rows.values(), key=lambda row: (row.currency, row.names[:is_by_date], -row.cost, row.names)),
        [row for _, row in sorted(emptied.items())],
        sorted(totals.values(), key=lambda row: row.currency),
        before if earlier_cells else None,
        charges.closes.get(selection.month or ""),
        rules,
        doubts,
        calendar.name,
        usual,
        sorted(currencies - {usual}) if conversion else [],
    )


def _rows(
    cells: Iterable[Cell],
    by: Sequence[Dimension],
    usual_currency: str,
    team: str | None,
    conversion: Conversion | None,
) -> tuple[dict[_Key, Row], dict[_Key, Row], dict[_Key, Row]]:
    """The rows, the totals, and the emptied rows."""
    # Teams are rounded first, and then their cost centres, so that each has the same cents in any report.
    payers = _PAYERS if Dimension.COST_CENTRE in by else _PAYERS[: Dimension.TEAM in by or team is not None]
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
        costs = _in_cents_by_level({names: figures.nanos for names, figures in own.items()}, len(payers))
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


def _in_cents_by_level(nanos: dict[Names, int], levels: int) -> dict[Names, Decimal]:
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
