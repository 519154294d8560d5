"""Gives a report one currency. Each cost is converted at the rate of its day of use."""

from datetime import date
from fractions import Fraction

from schemas.settings.config import Settings
from sinks.ledger.cells import Cell
from sinks.ledger.dimensions import Dimension
from sinks.ledger.exchange import exchange_rate


class Conversion:
    def __init__(self, settings: Settings, currency: str) -> None:
        self.currency = currency
        self._settings = settings
        self._rates: dict[tuple[str, str], Fraction] = {}

    def rate(self, cell: Cell) -> Fraction | None:
        """None if there is nothing to convert. The cell must be split by day."""
        if cell.currency in ("", self.currency):
            return None
        if (key := (cell.currency, cell.names[Dimension.DAY])) not in self._rates:
            day = date.fromisoformat(key[1])
            self._rates[key] = exchange_rate(self._settings, cell.currency, self.currency, day)
        return self._rates[key]
