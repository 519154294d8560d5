"""Finds a node's price: in the config's rules, else in the rate cards, else in the bundled list."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from common.errors import FallowError
from common.times import LATEST_MS
from connectors.clouds.list_prices import LIST_CURRENCY, ListPrice
from connectors.prices.card import RateCard
from connectors.prices.estimates import EXPORTER_MODEL, estimate, product_label
from connectors.prices.labels import TRAITS, Facts, loose_facts, node_facts, purchase_of
from connectors.prices.rates import Rate, rate_of
from schemas.records.prices import Price, PriceRule, Purchase
from schemas.records.scheduling import GPU
from schemas.settings.config import Settings


class Timeline:
    def __init__(
        self, since_ms: int, later_ms: Iterable[int], price_at: Callable[[int], Price | None]
    ) -> None:
        self.price = price_at(since_ms)
        self._later_ms = list(later_ms)  # there are few, and an empty deque takes 600 bytes
        self._price_at = price_at

    @property
    def next_ms(self) -> int:
        """The price holds at least until then."""
        return self._later_ms[0] if self._later_ms else LATEST_MS

    def pass_to(self, time_ms: int) -> Iterator[int]:
        """Stops at each instant, up to and including this one, at which `price` has become another."""
        while self._later_ms and self._later_ms[0] <= time_ms:
            change_ms, earlier = self._later_ms.pop(0), self.price
            self.price = self._price_at(change_ms)
            if self.price != earlier:
                yield change_ms


class RateSeries:
    """Rates that differ only in their dates and amounts."""

    def __init__(self, wants: Facts, rates: Sequence[Rate]) -> None:
        self.wants = wants
        self.first = rates[0]
        self._rates = sorted(rates, key=lambda rate: rate.from_ms)
        self._changes_ms = changes_ms(rates)

    def at(self, time_ms: int) -> Rate | None:
        """Of those in force, the one that started last."""
        started = bisect_right(self._rates, time_ms, key=lambda rate: rate.from_ms)
        latest_first = (self._rates[index] for index in reversed(range(started)))
        return next((rate.at(time_ms) for rate in latest_first if time_ms < rate.until_ms), None)

    def changes_after(self, time_ms: int) -> list[int]:
        return self._changes_ms[bisect_right(self._changes_ms, time_ms) :]


class RateIndex:
    """Files each series under the rarest fact that it wants, so that a node meets few but its own."""

    def __init__(self, rates: Iterable[Rate], wants_of: Callable[[Mapping[str, str]], Facts]) -> None:
        groups = defaultdict(list)
        for rate in rates:
            groups[wants_of(rate.match), rate.origin, rate.purchase, rate.per].append(rate)
        self._series = [RateSeries(wants, group) for (wants, *_), group in groups.items()]
        self._by_fact: dict[tuple[str, str] | None, list[int]] = defaultdict(list)
        counts = Counter(fact for series in self._series for fact in series.wants)
        for position, series in enumerate(self._series):
            self._by_fact[min(series.wants, key=counts.__getitem__, default=None)].append(position)

    def matching(self, facts: Facts) -> list[RateSeries]:
        """In the order of their rates."""
        near = sorted(position for fact in (None, *facts) for position in self._by_fact.get(fact, ()))
        return [self._series[position] for position in near if self._series[position].wants <= facts]


def changes_ms(rates: Iterable[Rate]) -> list[int]:
    return sorted({time_ms for rate in rates for time_ms in rate.changes_ms} - {0, LATEST_MS})


class PriceBook:
    def __init__(self, settings: Settings, cards: Sequence[RateCard]) -> None:
        self._settings = settings
        self.rules = [self._rule(f"prices[{index}]", rule) for index, rule in enumerate(settings.prices)]
        self.rows = rows = [rate for card in cards for rate in card.rates]
        self.notes = [note for card in cards for note in card.notes]
        self.uses_list = LIST_CURRENCY in (settings.currency, *settings.exchange_rates)
        any_listed = self._listed(ListPrice(Decimal(0), ""))  # all change with the exchange rate
        self.changes_ms = changes_ms([*self.rules, *rows, *any_listed])
        self._rules = RateIndex(self.rules, lambda match: frozenset(match.items()))
        self._rows = RateIndex(rows, loose_facts)

    def price(self, labels: Mapping[str, str], cards: int, time_ms: int) -> Price | None:
        return self._choose(self._matching(labels, cards), purchase_of(labels), cards, time_ms)

    def timeline(self, labels: Mapping[str, str], cards: int, since_ms: int) -> Timeline:
        found, bought = self._matching(labels, cards), purchase_of(labels)
        later_ms = sorted({time_ms for series in found for time_ms in series.changes_after(since_ms)})
        return Timeline(since_ms, later_ms, lambda time_ms: self._choose(found, bought, cards, time_ms))

    def origins_for(self, labels: Mapping[str, str]) -> set[str]:
        """The rules and rate cards that could price a GPU node with these labels, at any time."""
        return {series.first.origin for series in self._matching(labels, 1)}

    def label_keys(self) -> set[str]:
        """Those that some rate looks at."""
        keys = {key for rate in (*self.rules, *self.rows) for key in rate.match}
        return keys.union(*(TRAITS.get(key, ()) for key in keys))

    def _rule(self, origin: str, rule: PriceRule) -> Rate:
        try:
            return rate_of(rule, "config", origin, self._settings)
        except ValueError as error:
            raise FallowError(f"{origin}: {error}") from None

    def _matching(self, labels: Mapping[str, str], cards: int) -> list[RateSeries]:
        model = labels.get(EXPORTER_MODEL)
        product = {f"{GPU}.product": product_label(model)} if model else {}
        found = self._rules.matching(frozenset({*labels.items(), *product.items()})) if self.rules else []
        found += self._rows.matching(node_facts({**product, **labels})) if self.rows else []
        found += [RateSeries(frozenset(), [rate]) for rate in self._listed(estimate(labels, cards))]
        return [
            series
            for series in found
            if (cards or series.first.per == "node")
            and (series.first.purchase != "spot" or purchase_of(labels) == "spot")
        ]

    def _listed(self, listed: ListPrice | None) -> list[Rate]:
        """It names no purchase, so that a spot node too takes any price of its own first."""
        if not (listed and self.uses_list):
            return []
        rule = PriceRule(node_hour=listed.node_hour, currency=LIST_CURRENCY, name=listed.name)
        return [rate_of(rule, "list", "", self._settings)]

    def _choose(self, matching: list[RateSeries], bought: Purchase, cards: int, time_ms: int) -> Price | None:
        found = [(series.wants, rate) for series in matching if (rate := series.at(time_ms))]
        if bought == "spot":
            found = [(wants, rate) for wants, rate in found if rate.is_for_spot] or found
        if not found:
            return None
        first_wants, first = found[0]
        alike = [rate for wants, rate in found if (wants, rate.source) == (first_wants, first.source)]
        if first.purchase:  # a price list gives one machine a rate for each way to buy it
            wanted = "committed" if bought == "committed" else "on-demand"
            first = next((rate for rate in alike if rate.purchase == wanted), first)
        rate = max((each for each in alike if each.kind == first.kind), key=lambda each: each.from_ms)
        stands_in = bought == "spot" and not rate.is_for_spot
        return Price(
            node_hour=rate.node_hour(cards),
            currency=self._settings.currency,
            source=rate.source,
            purchase="committed" if rate.purchase == "committed" and not stands_in else bought,
            list_price=stands_in or rate.source == "list",
            name=rate.name,
        )
