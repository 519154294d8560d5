"""The config's `exchange_rates`: what one unit of a currency is worth in the cluster's, from each date."""

from datetime import date
from decimal import Decimal

from schemas.records.prices import check_amount

ExchangeRate = Decimal | dict[date, Decimal]


def dated(rate: ExchangeRate) -> list[tuple[date, Decimal]]:
    """Oldest first. A rate with no date has always held."""
    return sorted(rate.items()) if isinstance(rate, dict) else [(date.min, rate)]


def check_rate(currency: str, rate: ExchangeRate, own_currency: str) -> None:
    amounts = [amount for _, amount in dated(rate)]
    for amount in amounts:
        check_amount(f"exchange_rates.{currency}", amount)
    if not (amounts and all(amounts)) or (currency == own_currency and set(amounts) != {1}):
        raise ValueError(f"exchange_rates.{currency} must be what 1 {currency} is worth in {own_currency}")
