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
        """The cell must be split by day."""
        return self.rate_on(cell.currency, cell.names[Dimension.DAY])

    def rate_on(self, currency: str, day: str) -> Fraction | None:
        """None if there is nothing to convert."""
        if currency in ("", self.currency):
            return None
        if (key := (currency, day)) not in self._rates:
            self._rates[key] = exchange_rate(self._settings, currency, self.currency, date.fromisoformat(day))
        return self._rates[key]
