"""Converts an invoice's amounts at the rates of their days, which it then keeps."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from decimal import Context
from fractions import Fraction
from functools import lru_cache

from common.billing import Calendar
from common.errors import FallowError
from schemas.events.invoices import Invoice, TieOut
from schemas.settings.config import Settings
from sinks.ledger.exchange import exchange_rate

_RATE = Context(prec=18)
_fraction = lru_cache(4096)(Fraction)


class Conversion:
    def __init__(self, settings: Settings, calendar: Calendar, earlier: Mapping[Invoice, TieOut]) -> None:
        self._settings = settings
        self._day_of = lru_cache(4096)(calendar.day_of)
        self.rates = defaultdict[Invoice, dict[str, dict[str, str]]](dict)
        self.rates |= {invoice: deepcopy(tie_out.rates) for invoice, tie_out in earlier.items()}

    def currency_for(self, invoice: Invoice) -> str:
        """Of what has none yet: the config's if there is a rate, else the bill's."""
        return (
            self._settings.currency if invoice.currency in self._settings.exchange_rates else invoice.currency
        )

    def rate(self, invoice: Invoice, currency: str, time_ms: int) -> str:
        if currency == invoice.currency:
            return "1"
        day, kept = self._day_of(time_ms), self.rates[invoice].get(currency, {})
        if str(day) not in kept:
            try:
                rate = exchange_rate(self._settings, invoice.currency, currency, day)
            except FallowError as error:
                raise FallowError(
                    f"the bill is in {invoice.currency} and the books are in {currency}, but {error}"
                ) from None
            kept[str(day)] = f"{_RATE.divide(rate.numerator, rate.denominator).normalize(_RATE):f}"
            self.rates[invoice][currency] = kept
        return kept[str(day)]

    def nanos(self, invoice: Invoice, nanos: int, currency: str, time_ms: int) -> int:
        if currency == invoice.currency:
            return nanos
        return round(nanos * _fraction(self.rate(invoice, currency, time_ms)))
