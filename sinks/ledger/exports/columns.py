"""The figures that the statement's tables share, in cents with which every column adds up."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal

from sinks.ledger.amounts import gpu_hours
from sinks.ledger.exports.workbook import Column, Number, Value
from sinks.ledger.rows import Figures, Names, Row, in_cents

_PARTS = {
    "idle_nanos": "Of which idle",
    "unmeasured_nanos": "Of which unmeasured",
    "overhead_nanos": "Of which overhead",
    "list_price_nanos": "Of which list-price estimate",
    "adjusted_nanos": "Of which late or adjusted",
}
AMOUNTS = ("nanos", *_PARTS)
CURRENCY = Column("Currency", 10)
FIRST = Column("GPU-hours", 14, True), Column("Cost", 16, True), CURRENCY
CHANGE = Column("Period before", 16, True), Column("Change", 15, True), Column("Change %", 11, True)
LAST = (
    *(Column(title, 15, True) for title in _PARTS.values()),
    Column("Unmeasured GPU-hours", 14, True),
    Column("Unpriced GPU-hours", 13, True),
)

Cents = Counter[str]  # by the names in AMOUNTS


def rounded(
    rows: Iterable[Row], wholes: dict[tuple[Names, str], Cents] | None = None
) -> dict[tuple[Names, str], Cents]:
    """`wholes` has what the rows that differ only in their last name must add up to."""
    groups: dict[tuple[Names, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.names[:-1], row.currency].append(row)
    cents: dict[tuple[Names, str], Cents] = defaultdict(Counter)
    for key, own in groups.items():
        amounts = {"nanos": {row.names: row.cost for row in own}}
        for part in _PARTS:
            whole = None if wholes is None else _amount(wholes[key][part])
            amounts[part] = in_cents({row.names: getattr(row.figures, part) for row in own}, whole)
        for row in own:
            cents[row.names, row.currency].update(
                {name: int(amounts[name][row.names] * 100) for name in AMOUNTS}
            )
    return cents


def cells(figures: Figures, cents: Cents, currency: str) -> list[Value]:
    """For FIRST and LAST."""
    is_unpriced = Row((), currency, figures).is_unpriced or not currency
    others = figures.unmeasured_microseconds, figures.unpriced_microseconds
    return [
        hours_cell(figures.microseconds),
        "unpriced" if is_unpriced else money_cell(_amount(cents["nanos"])),
        None if is_unpriced else currency,
        *(money_cell(_amount(cents[part])) if cents[part] else None for part in _PARTS),
        *(hours_cell(microseconds) if microseconds else None for microseconds in others),
    ]


def change_cells(row: Row) -> list[Value]:
    change: list[Value] = [None] * len(CHANGE)
    if row.cost_before is not None and row.change is not None and row.currency:
        change[0] = money_cell(row.cost_before)
        if not row.is_unpriced:
            change[1] = Number(row.change, "+#,##0.00;-#,##0.00;0.00")
            if row.cost_before > 0:
                change[2] = Number(row.change / row.cost_before, "+0.0%;-0.0%;0.0%")
    return change


def hours_cell(microseconds: int) -> Number:
    return Number(gpu_hours(microseconds), "#,##0.00")


def money_cell(amount: Decimal) -> Number:
    return Number(amount, "#,##0.00")


def _amount(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)
