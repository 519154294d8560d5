"""Converts between any two currencies that the config has rates for."""

from datetime import date
from fractions import Fraction

from common.errors import FallowError
from schemas.settings.config import Settings
from schemas.settings.exchange import dated


def exchange_rate(settings: Settings, source: str, target: str, day: date) -> Fraction:
    """What 1 of `source` was worth in `target` on that day."""
    return Fraction(1) if source == target else _worth(settings, source, day) / _worth(settings, target, day)


def _worth(settings: Settings, currency: str, day: date) -> Fraction:
    if currency == settings.currency:
        return Fraction(1)
    rates = dated(settings.exchange_rates.get(currency, {}))
    if in_force := [rate for since, rate in rates if since <= day]:
        return Fraction(in_force[-1])
    raise FallowError(
        f"the config has no exchange rate for {currency} on {day}. "
        f"Set `exchange_rates: {{{currency}: {{{day}: RATE}}}}` "
        f"with what 1 {currency} is worth in {settings.currency} from that day."
    )
