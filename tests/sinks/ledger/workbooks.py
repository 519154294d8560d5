"""Reads a statement as an analyst would."""

from decimal import Decimal

SUMMARIES = ["Summary", "Cost centres", "Savings"]


def table(sheet, column="GPU-hours"):
    """The rows under the head, up to the last total, with exact numbers."""
    rows = [
        [Decimal(str(each)) if isinstance(each, int | float) else each for each in row]
        for row in sheet.values
    ]
    head = next(index for index, row in enumerate(rows) if column in row)
    filled = [row for row in rows[head + 1 :] if row[rows[head].index(column)] is not None]
    return [dict(zip(rows[head], row, strict=True)) for row in filled]


def words(sheet):
    return "\n".join(each for row in sheet.values for each in row if isinstance(each, str))
