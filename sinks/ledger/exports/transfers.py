"""The rows of an export that move overhead from the platform to the teams, a day at a time."""

from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sql

from common.billing import Calendar
from common.ids import derive_id
from common.times import LATEST_MS
from schemas.events.ledger import Overhead
from sinks.ledger.amounts import money, seconds_text
from sinks.ledger.charges import Charges, is_spread
from sinks.ledger.dimensions import Dimension
from sinks.ledger.selection import Selection

TRANSFER_KIND = "overhead"

_BY = Dimension.DAY, Dimension.GPU_MODEL, Dimension.NAMESPACE
_KEPT = "cluster", "node_pool", "gpu_model", "state", "team", "cost_centre", "namespace", "usage_month"


def transfer_lines(
    connection: sql.Connection, calendar: Calendar, selection: Selection, overhead: Overhead
) -> Iterator[dict[str, Any]]:
    """Each has only the columns that it can fill."""
    if not is_spread(connection, selection, overhead):
        return
    start_ms, end_ms = selection.hours_ms(calendar) if not selection.month else (None, None)
    seen: dict[str, int] = {}
    for cell in Charges(connection, calendar, selection, _BY, overhead).transfers():
        names = {each.field: name for each, name in cell.names.items()}
        day, line_id = date.fromisoformat(names["day"]), derive_id(sorted(names.items()), cell.marks)
        seen[line_id] = seen.get(line_id, 0) + 1
        yield {name: names[name] for name in _KEPT} | {
            "id": derive_id(line_id, seen[line_id]),
            "period_start": max(calendar.day_start_ms(day), start_ms or 0),
            "period_end": min(calendar.day_start_ms(day + timedelta(days=1)), end_ms or LATEST_MS),
            "billing_month": names["month"],
            "kind": TRANSFER_KIND,
            "gpu_seconds": Decimal(seconds_text(cell.microseconds)),
            "cost": money(cell.nanos) if cell.currency else None,
            "currency": cell.currency or None,
            "list_price": cell.list_price,
            "estimated": cell.estimated,
            "provisional": cell.provisional,
        }
