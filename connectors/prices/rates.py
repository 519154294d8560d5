"""A rule of the config or a row of a rate card, in the one form in which they are compared."""

from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from typing import Literal, NamedTuple

from common.billing import Calendar
from common.times import LATEST_MS
from connectors.prices.labels import purchase_of
from schemas.records.prices import PriceRule, PriceSource, Purchase, parse_moment
from schemas.settings.config import Settings
from schemas.settings.exchange import dated

_EXACT = Context(prec=100)
_FAR_YEAR = 2286  # as in 9999-12-31, which is how ERP systems write "no end"


class Rate(NamedTuple):
    name: str
    source: PriceSource
    origin: str  # the key of the config, or the file
    match: dict[str, str]
    per: Literal["node", "gpu"]
    amount: Decimal  # for an hour, in `currency`
    currency: str
    exchange_rate: Decimal
    purchase: Purchase | None  # None if it does not say
    from_ms: int
    until_ms: int  # not included
    place: str = ""  # of a row: its file, sheet and line
    later_exchange_rates: tuple[tuple[int, Decimal], ...] = ()  # each from an instant, in order

    @property
    def is_for_spot(self) -> bool:
        return self.purchase == "spot" or purchase_of(self.match) == "spot"

    @property
    def kind(self) -> Purchase:
        return self.purchase or "on-demand"

    @property
    def changes_ms(self) -> list[int]:
        return [self.from_ms, self.until_ms, *(time_ms for time_ms, _ in self.later_exchange_rates)]

    def at(self, time_ms: int) -> "Rate":
        """With the exchange rate of that instant."""
        if not (rates := [rate for since_ms, rate in self.later_exchange_rates if since_ms <= time_ms]):
            return self
        name = self.name.removesuffix(_converted(self.currency, self.exchange_rate))
        return self._replace(exchange_rate=rates[-1], name=name + _converted(self.currency, rates[-1]))

    def node_hour(self, cards: int) -> str:
        """In the cluster's currency."""
        amount = _EXACT.multiply(self.amount, cards if self.per == "gpu" else 1)
        return plain(_EXACT.multiply(amount, self.exchange_rate))


def rate_of(rule: PriceRule, source: PriceSource, origin: str, settings: Settings) -> Rate:
    """Raises ValueError for a currency that has no exchange rate."""
    calendar, currency = settings.ledger.calendar(), rule.currency or settings.currency
    (_, exchange_rate), *later = dated(settings.exchange_rate(currency))
    is_foreign = currency != settings.currency
    purchase = "committed" if rule.committed else rule.purchase
    words = [f"{key}={value}" for key, value in sorted(rule.match.items())] or ["any node"]
    words += [purchase] if purchase in ("spot", "committed") else []
    words += [f"from {rule.start}"] if rule.start else []
    converted = _converted(currency, exchange_rate) if is_foreign else ""
    start_ms = _instant_ms(parse_moment(rule.start), calendar) if rule.start else 0
    end_ms = _instant_ms(parse_moment(rule.end), calendar, is_end=True) if rule.end else LATEST_MS
    if rule.start and rule.end and start_ms >= end_ms:
        raise ValueError(f"it ends ({rule.end}) before it starts ({rule.start})")
    return Rate(
        name=(rule.name or ", ".join(words)) + converted,
        source=source,
        origin=origin,
        match=rule.match,
        per="gpu" if rule.node_hour is None else "node",
        amount=rule.node_hour or rule.gpu_hour or Decimal(0),
        currency=currency,
        exchange_rate=exchange_rate,
        purchase=purchase,
        from_ms=start_ms,
        until_ms=end_ms,
        later_exchange_rates=tuple((_instant_ms(day, calendar), rate) for day, rate in later if is_foreign),
    )


def _converted(currency: str, exchange_rate: Decimal) -> str:
    return f" ({currency} at {plain(exchange_rate)})"


def plain(number: Decimal) -> str:
    return f"{number.normalize(_EXACT):f}"


def _instant_ms(moment: date, calendar: Calendar, *, is_end: bool = False) -> int:
    """An end that is only a date includes that day."""
    if moment.year >= _FAR_YEAR:
        return LATEST_MS
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment + timedelta(days=is_end), time())
    return max(calendar.instant_ms(moment), 0)
